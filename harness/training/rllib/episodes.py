"""Builds RLlib's episode objects for users' hooks, at the cost of only what a hook reads.

Adding a step to a `MultiAgentEpisode` takes far longer than playing it. So while all of an
episode's agents act at every step, its steps are only noted, and its buffers are filled when read.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ray.rllib.core.columns import Columns
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

from envs.description import AgentId
from envs.errors import describe_exception
from envs.games import event_infos
from harness.cluster import ray_private
from harness.errors import RunError
from harness.policy.actor import BaseActor, log_probs
from harness.policy.spaces import unstack_observations
from harness.policy.tiles import TiledImages
from harness.rollout.episode import AgentDict, Episode
from harness.rollout.loop import Loop
from harness.rollout.seats import Behaviour


class Snapshot:
    """A copy of what a loop's seats held after one step."""

    def __init__(self, loop: Loop, behaviours: Iterable[Behaviour]) -> None:
        seats, is_arrays = loop.seats, loop.game.is_arrays
        self.columns: dict[Behaviour, dict[str, Any]] = {}
        for behaviour in behaviours:
            seen = [part.name for part in behaviour.description.observations if is_arrays]
            names = behaviour.columns.keys() & {"action", "drawn", "logits", *seen}
            own = self.columns[behaviour] = {name: behaviour.columns[name].copy() for name in names}
            own |= {name: TiledImages(own[name], each()) for name, each in behaviour.tiles.items()}
        if is_arrays:
            self.rewards, self.events = seats.rewards.tolist(), seats.events.copy()
        self._log_probs: dict[BaseActor, np.ndarray] = {}

    def log_probs(self, behaviour: Behaviour, actor: BaseActor) -> np.ndarray:
        """Return the log-probabilities [seats] of the last actions, for an actor's seats."""
        if actor not in self._log_probs:
            own = self.columns[behaviour]
            drawn = own["drawn" if actor.is_squashed else "action"]
            self._log_probs[actor] = log_probs(actor, own["logits"], drawn)
        return self._log_probs[actor]


@dataclass
class _Agent:
    """Reads one agent's part of the noted steps. Each method begins at the step `start`."""

    name: AgentId
    seat: int
    behaviour: Behaviour
    actor: BaseActor
    event_names: Sequence[str]
    snapshots: list[Snapshot]
    # Only from a game that speaks in dicts: each step's observations, actions, rewards and infos.
    dicts: Sequence[tuple[AgentDict, ...]] = ()

    def observations(self, start: int) -> Iterable[Any]:
        if self.dicts:
            return self._given(0, start)
        parts = self.behaviour.description.observations
        return unstack_observations(parts, {p.name: self._rows(p.name, start) for p in parts})

    def actions(self, start: int) -> Iterable[Any]:
        if self.dicts:
            return self._given(1, start)
        return self.actor.codec.decode(self._rows("action", start))

    def rewards(self, start: int) -> Iterable[Any]:
        if self.dicts:
            return [reward or 0.0 for reward in self._given(2, start)]
        return [each.rewards[self.seat] for each in self.snapshots[start:]]

    def infos(self, start: int) -> Iterable[Any]:
        if self.dicts:
            return [info or {} for info in self._given(3, start)]
        counts = np.array([each.events[self.seat] for each in self.snapshots[start:]])
        counts = counts if (counts % 1).any() else counts.astype(int)
        return event_infos(range(len(counts)), self.event_names, counts).values()

    def logits(self, start: int) -> Iterable[Any]:
        return self._rows("logits", start)

    def log_probs(self, start: int) -> Iterable[Any]:
        return [s.log_probs(self.behaviour, self.actor)[self.seat] for s in self.snapshots[start:]]

    def times(self, start: int) -> Iterable[int]:
        return range(start + 1, len(self.snapshots) + 1)

    def _given(self, part: int, start: int) -> list[Any]:
        return [step[part].get(self.name) for step in self.dicts[start:]]

    def _rows(self, name: str, start: int) -> np.ndarray:
        rows = [each.columns[self.behaviour][name][self.seat] for each in self.snapshots[start:]]
        return np.array([row.pixels() if isinstance(row, TiledImages) else row for row in rows])


class _LazyBuffer(InfiniteLookbackBuffer):
    """Has the items of `first`, then one for each of the `steps`, then any that are appended."""

    def __init__(
        self, steps: Sequence[Any], read: Callable[[int], Iterable[Any]], first: Any = None
    ) -> None:
        self._steps, self._read, self._taken = steps, read, 0
        self._later: list[Any] = []
        data, space = (None, None) if first is None else (first.data, first.space)
        super().__init__(data, space=space)

    @property
    def data(self) -> Any:
        if self._taken < len(self._steps):
            self._data += [*self._read(self._taken), *self._later]
            self._taken, self._later = len(self._steps), []
        return self._data

    @data.setter
    def data(self, data: Any) -> None:
        self._data = data

    def append(self, item: Any) -> None:
        if self._taken < len(self._steps):
            self._later.append(item)
        else:
            super().append(item)

    def len_incl_lookback(self) -> int:
        waiting = len(self._steps) - self._taken + len(self._later)
        return len(self._data) + waiting if waiting else int(super().len_incl_lookback())

    def __reduce__(self) -> tuple[Any, ...]:
        return InfiniteLookbackBuffer, (self.data, self.lookback, self.space)


class EpisodeBuilder:
    """Keeps RLlib's object for one of a loop's episodes. Call `start`, then `add_step` for each."""

    def __init__(self, loop: Loop, episode: Episode) -> None:
        self._loop, self._episode = loop, episode
        players, described = episode.players, loop.adapter.described(episode.game)

        def policy_for(agent: AgentId, _: object) -> str:
            return players[agent].name if agent in players else loop.game.policy_for(agent)

        self._built = MultiAgentEpisode(
            observation_space=getattr(described, "observation_spaces", None),
            action_space=getattr(described, "action_spaces", None),
            agent_to_module_mapping_fn=policy_for,
        )
        # The steps that are only noted. Once one does not fit, RLlib adds it and all later ones.
        self._snapshots: list[Snapshot] = []
        self._dicts: list[tuple[AgentDict, ...]] = []
        self._is_noting = True

    def start(self) -> None:
        """Add the first observations."""
        built, snapshots = self._built, self._snapshots
        observations, infos = self._loop.adapter.last_step(self._episode)
        built.add_env_reset(
            observations=observations, infos=None if self._loop.game.is_arrays else infos
        )
        lazy = functools.partial(_LazyBuffer, snapshots)
        for name, own in built.agent_episodes.items():
            agent = self._agent(name, snapshots, self._dicts)
            for part in ("observations", "actions", "rewards", "infos"):
                setattr(own, part, lazy(getattr(agent, part), getattr(own, part)))
            own.extra_model_outputs[Columns.ACTION_LOGP] = lazy(agent.log_probs)
            own.extra_model_outputs[Columns.ACTION_DIST_INPUTS] = lazy(agent.logits)
            built.env_t_to_agent_t[name] = lazy(agent.times, built.env_t_to_agent_t[name])

    def add_step(self, snapshot: Snapshot) -> None:
        """Add the step that the episode has just taken."""
        episode = self._episode
        if self._loop.game.is_arrays:
            if episode.is_over:
                self._add_in_full(snapshot, *self._last_step_of_arrays(snapshot))
            else:
                self._snapshots.append(snapshot)
            return
        observations, rewards, terminated, truncated, infos = episode.result
        actions, agents = episode.last_actions, self._built.agent_episodes.keys()
        if (
            self._is_noting
            and agents == observations.keys() == actions.keys() >= rewards.keys()
            and not (any(terminated.values()) or any(truncated.values()))
        ):
            self._snapshots.append(snapshot)
            # A game may fill the same dicts at every step.
            self._dicts.append((dict(observations), actions, dict(rewards), dict(infos)))
        else:
            self._add_in_full(snapshot, actions, *episode.result)

    def built(self) -> MultiAgentEpisode:
        """Return the episode so far. It is the same object each time."""
        built, length = self._built, len(self._snapshots)
        if self._is_noting and length > built.env_t:
            built.env_t = length
            for own in built.agent_episodes.values():
                own.t = length
            observations, *_, infos = self._dicts[-1] if self._dicts else ({}, {})
            ray_private.mark_last_step(built, observations, infos)
        return built

    def _agent(self, name: AgentId, *steps: Any) -> _Agent:
        seats, seat = self._loop.seats, self._episode.seats[name]
        actor = seats.players[seat].actor
        return _Agent(name, seat, seats.behaviours[seat], actor, seats.event_names, *steps)

    def _last_step_of_arrays(self, snapshot: Snapshot) -> tuple[AgentDict, ...]:
        """Return the actions and then the step, as a `MultiAgentEnv` would have them."""
        episode = self._episode
        observations, infos = self._loop.adapter.last_step(episode)
        actions, rewards = {}, {}
        for name in episode.seats:
            agent = self._agent(name, [snapshot])
            (actions[name],), (rewards[name],) = agent.actions(0), agent.rewards(0)
        flags: Any = {"__all__": not episode.truncated}, {"__all__": episode.truncated}
        return actions, observations, rewards, *flags, infos

    def _add_in_full(self, snapshot: Snapshot, actions: AgentDict, *step: AgentDict) -> None:
        built, self._is_noting = self.built(), False
        observations, rewards, terminated, truncated, infos = step
        outputs = {}
        for name in actions:
            agent = self._agent(name, [snapshot])
            (logp,), (logits,) = agent.log_probs(0), agent.logits(0)
            outputs[name] = {Columns.ACTION_LOGP: logp, Columns.ACTION_DIST_INPUTS: logits}
        try:
            built.add_env_step(
                observations,
                actions,
                {**dict.fromkeys(actions.keys() & observations.keys(), 0.0), **rewards},
                infos,
                terminateds=terminated,
                truncateds=truncated,
                extra_model_outputs=outputs,
            )
        except Exception as error:
            raise RunError(
                "Episode hooks need RLlib's own episode object, which refuses this "
                f"environment: {describe_exception(error)}. Mend the environment, or train "
                "without the hooks."
            ) from error
