"""Records an evaluation's decisions as a table, with a row for each."""

import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from envs.description import AgentId
from envs.games import Games
from harness.policy.spaces import part_of
from harness.rollout.episode import Episode

_NOWHERE = -1


class BatchRecorder:
    """Records games that step together. Call `before` and `after` around each step."""

    def __init__(self, games: Games, event_names: Sequence[str], with_observations: bool) -> None:
        self._games = games
        self._event_names = event_names
        self._with_observations = with_observations
        # For each step: its columns, each [games, players, ...].
        self._steps: list[dict[str, np.ndarray]] = []

    def before(self, actions: np.ndarray) -> None:
        """Note the `actions` [games, players], and where and on what they were chosen."""
        games = self._games
        cells = np.full((*actions.shape, 2), _NOWHERE, np.int16)
        for game in np.flatnonzero(games.is_running).tolist():
            for player, (left, top, side) in games.player_boxes(game).items():
                cells[game, player] = left // side, top // side
        step = {"action": actions.astype(np.int16), "x": cells[..., 0], "y": cells[..., 1]}
        if self._with_observations:
            step |= {f"observation/{k}": v for k, v in games.observations(slice(None)).items()}
        self._steps.append(step)

    def after(self) -> None:
        """Note the rewards and events that followed."""
        counts = enumerate(self._event_names)
        events = {f"event/{name}": self._games.event_counts[..., i].copy() for i, name in counts}
        self._steps[-1] |= {"reward": self._games.rewards.copy(), **events}

    def table(self, game: int, episode: Episode) -> pa.Table:
        """Return the decisions of a game whose episode has ended."""
        steps = self._steps[: episode.length]
        agents = list(episode.agent_stats)
        columns = _identities(episode, game, agents * len(steps))
        columns["step"] = np.arange(len(steps)).repeat(len(agents))
        columns["is_last"] = columns["step"] == len(steps) - 1
        for name in steps[0]:
            values = np.concatenate([step[name][game] for step in steps])
            is_position = name in ("x", "y")
            columns[name] = pa.array(values, mask=values == _NOWHERE) if is_position else values
            if values.ndim > 1:
                columns[name] = _lists(values)
        return pa.table(columns)


class EpisodeRecorder:
    """Records any game's episodes. Call `before` and `after` around choosing the actions."""

    def __init__(self, with_observations: bool) -> None:
        self._with_observations = with_observations
        self._rows: dict[Episode, list[dict[str, Any]]] = {}
        self._waiting: list[tuple[Episode, AgentId, Any]] = []

    def before(self, episodes: Iterable[Episode]) -> None:
        """Note who is to decide."""
        self._waiting = [(e, agent, seen) for e in episodes for agent, seen in e.deciding.items()]

    def after(self) -> None:
        """Note their actions, and their totals so far."""
        for episode, agent, observation in self._waiting:
            stats = episode.agent_stats[agent]
            description = stats.assignment.buffer.actor.description
            row: dict[str, Any] = {
                "agent": agent,
                "step": episode.length,
                "totals": _totals(episode, agent),
            }
            for part in description.actions:
                name = part.name.replace("observation", "action", 1)
                row[name] = part_of(episode.actions[agent], part).ravel()
            for part in description.observations:
                if self._with_observations:
                    row[part.name] = np.array(_at(observation, part.path), part.dtype).ravel()
            self._rows.setdefault(episode, []).append(row)

    def table(self, episode: Episode, number: int) -> pa.Table:
        """Return an episode's decisions. Each has all that came before that agent's next one."""
        rows = self._rows.pop(episode, [])
        later = {agent: _totals(episode, agent) for agent in episode.agent_stats}
        seen = set()
        for row in reversed(rows):
            agent, totals = row["agent"], row.pop("totals")
            row |= {name: total - totals.get(name, 0) for name, total in later[agent].items()}
            row["is_last"] = agent not in seen
            later[agent] = dict.fromkeys(later[agent], 0) | totals
            seen.add(agent)
        columns = _identities(episode, number, [row.pop("agent") for row in rows])
        for name in dict.fromkeys(name for row in rows for name in row):
            values = [row.get(name, 0.0 if name.startswith("event/") else None) for row in rows]
            columns[name] = pa.array(values)
        return pa.table(columns)


def as_parquet(parts: Iterable[tuple[int, pa.Table]]) -> bytes:
    """Return one file for several jobs' tables, each with the number of its first episode.

    An action that is always one number becomes a plain column.
    """
    tables = [each.set_column(0, "episode", [each["episode"].to_numpy() + n]) for n, each in parts]
    table = pa.concat_tables(tables, promote_options="permissive")
    for index, name in enumerate(table.column_names):
        column = table[name]
        if name.startswith("event/"):
            table = table.set_column(index, name, column.fill_null(0))
        elif name.startswith("action") and pa.types.is_list(column.type):
            values = column.combine_chunks().flatten()
            if len(values) == len(column) and not column.null_count:
                table = table.set_column(index, name, values)
    file = io.BytesIO()
    parquet.write_table(table, file, compression="zstd")
    return file.getvalue()


def _identities(episode: Episode, number: int, agents: Sequence[AgentId]) -> dict[str, Any]:
    """Return the columns that say whose decisions these are."""
    assignments = [episode.agent_stats[agent].assignment for agent in agents]
    return {
        "episode": np.full(len(agents), number),
        "agent": pa.array(map(str, agents), pa.string()),
        "policy": pa.array((each.player for each in assignments), pa.string()),
        "is_focal": np.array([not each.is_guest for each in assignments], bool),
    }


def _totals(episode: Episode, agent: AgentId) -> Mapping[str, float]:
    stats = episode.agent_stats[agent]
    return {"reward": stats.reward, **{f"event/{k}": float(v) for k, v in stats.behaviour.items()}}


def _at(value: Any, path: Sequence[str | int]) -> Any:
    return _at(value[path[0]], path[1:]) if path else value


def _lists(values: np.ndarray) -> pa.Array:
    """Return a column in which each row holds its array, flattened."""
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values[0].size)
