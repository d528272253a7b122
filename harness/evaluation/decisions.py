"""Records an evaluation's decisions, with a row for each, and hands them on in pieces."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from envs.description import AgentId
from envs.games import Games
from harness.policy.spaces import part_of
from harness.rollout.episode import Episode
from harness.store.trajectories import Piece

_NOWHERE = -1
# A recorder hands its rows on once they take this much memory.
_MOST_BYTES = 16 * 2**20
# What a row's Python objects take, beside its arrays.
_ROW_BYTES = 1000

# Takes each piece.
Sink = Callable[[Piece], None]


class BatchRecorder:
    """Records games that step together. Call `before` and `after` around each step."""

    def __init__(
        self, games: Games, event_names: Sequence[str], with_observations: bool, sink: Sink
    ) -> None:
        self._sink = sink
        self._games = games
        self._event_names = event_names
        self._with_observations = with_observations
        self._first_step = 0
        # For each step from there on: its columns, each [games, players, ...].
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

    def end(self, game: int, episode: Episode) -> None:
        """Hand on the rest of a game whose episode has just ended."""
        self._hand_on(game, episode, is_over=True)

    def make_room(self, running: Mapping[int, Episode]) -> None:
        """Hand on the rows of the games that go on, if there are many. Call it after `end`."""
        step_bytes = sum(column.nbytes for column in self._steps[0].values())
        if len(self._steps) * (step_bytes + _ROW_BYTES) >= _MOST_BYTES:
            for game, episode in running.items():
                self._hand_on(game, episode, is_over=False)
            self._first_step += len(self._steps)
            self._steps = []

    def _hand_on(self, game: int, episode: Episode, is_over: bool) -> None:
        steps = self._steps
        agents = list(episode.agent_stats)
        columns = _identities(episode, agents * len(steps))
        offsets = np.arange(len(steps)).repeat(len(agents))
        columns["step"] = self._first_step + offsets
        columns["is_last"] = (offsets == len(steps) - 1) & is_over
        for name in steps[0]:
            values = np.concatenate([step[name][game] for step in steps])
            is_position = name in ("x", "y")
            columns[name] = pa.array(values, mask=values == _NOWHERE) if is_position else values
            if values.ndim > 1:
                columns[name] = _lists(values)
        self._sink(Piece.of(pa.table(columns), game, game if is_over else None))


@dataclass
class _Rows:
    """The rows of an episode that have not been handed on."""

    key: int
    rows: list[dict[str, Any]] = field(default_factory=list)
    # By agent: its latest row, which lacks what the agent gets until its next decision.
    open: dict[AgentId, dict[str, Any]] = field(default_factory=dict)
    size: int = 0


class EpisodeRecorder:
    """Records any game's episodes. Call `before` and `after` around choosing the actions."""

    def __init__(self, with_observations: bool, sink: Sink) -> None:
        self._with_observations = with_observations
        self._sink = sink
        self._keys = itertools.count()
        self._episodes: dict[Episode, _Rows] = {}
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
            held = self._held(episode)
            if agent in held.open:
                _close(held.open[agent], row["totals"], is_last=False)
            held.open[agent] = row
            held.rows.append(row)
            held.size += _ROW_BYTES + sum(getattr(each, "nbytes", 0) for each in row.values())
        if sum(held.size for held in self._episodes.values()) >= _MOST_BYTES:
            for episode in self._episodes:
                self._hand_on(episode, None)

    def end(self, episode: Episode, number: int) -> None:
        """Hand on the rest of an episode, which is the job's episode of this number."""
        for agent, row in self._held(episode).open.items():
            _close(row, _totals(episode, agent), is_last=True)
        self._hand_on(episode, number)
        del self._episodes[episode]

    def _held(self, episode: Episode) -> _Rows:
        if episode not in self._episodes:
            self._episodes[episode] = _Rows(next(self._keys))
        return self._episodes[episode]

    def _hand_on(self, episode: Episode, number: int | None) -> None:
        """Hand on the rows that are complete."""
        held = self._episodes[episode]
        rows = [row for row in held.rows if "is_last" in row]
        held.rows, held.size = [row for row in held.rows if "is_last" not in row], 0
        if not rows:
            return
        columns = _identities(episode, [row.pop("agent") for row in rows])
        for name in dict.fromkeys(name for row in rows for name in row):
            columns[name] = pa.array([row.get(name) for row in rows])
        self._sink(Piece.of(pa.table(columns), held.key, number))


def _close(row: dict[str, Any], later: Mapping[str, float], is_last: bool) -> None:
    """Add to a row what its agent got between that decision and these `later` totals."""
    totals = row.pop("totals")
    row |= {name: total - totals.get(name, 0) for name, total in later.items()}
    row["is_last"] = is_last


def _identities(episode: Episode, agents: Sequence[AgentId]) -> dict[str, Any]:
    """Return the columns that say whose decisions these are."""
    assignments = [episode.agent_stats[agent].assignment for agent in agents]
    return {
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
