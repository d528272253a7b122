"""Computes the reward that agents learn from. Returns are reported in the unshaped reward."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from envs.description import GROUP_REWARD, AgentId
from envs.errors import describe_exception
from envs.references import resolve
from harness.data.context import Contexts
from harness.data.trajectories import labels, positions
from harness.errors import RunError
from harness.metrics.env_settings import EnvSettings, ShapingWeights
from harness.rollout.columns import where
from harness.rollout.episode import AgentDict, Episode
from harness.rollout.seats import IDENTITIES, Seats, Totals


class Teams:
    """Who are teammates among some seats. Any other seat is alone."""

    def __init__(self, seats: np.ndarray, teams: np.ndarray, count: int) -> None:
        """`teams` number the teams of `seats` from 0, in rising order. There are `count` seats."""
        self._seats = seats
        self._teams = teams
        self._sizes = np.bincount(teams)
        # [count]: the size of each seat's team, and its number of teammates or else 1.
        self.sizes = np.ones(count)
        self.sizes[seats] = self._sizes[teams]
        self.others = np.maximum(self.sizes - 1, 1)

    def totals(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of `values` [count] over each seat's team."""
        totals = values.copy()
        totals[self._seats] = np.bincount(self._teams, values[self._seats])[self._teams]
        return totals

    def gaps(self, values: np.ndarray) -> np.ndarray:
        """Return for every ordered pair in a team the second's value less the first's."""
        ours, theirs = self._pairs
        return values[theirs] - values[ours]

    def sums(self, by_pair: np.ndarray) -> np.ndarray:
        """Return for each seat [count] the sum over the pairs in which it is the first."""
        return np.bincount(self._pairs[0], by_pair, len(self.sizes))

    @functools.cached_property
    def _pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The two seats of every ordered pair in a team."""
        sizes = self._sizes[self._teams]
        firsts = (self._sizes.cumsum() - self._sizes)[self._teams]
        return self._seats.repeat(sizes), self._seats[firsts.repeat(sizes) + positions(sizes)]


def shaped_rewards(
    rewards: np.ndarray,
    events: Mapping[str, np.ndarray],
    traces: np.ndarray | None,
    teams: Teams | None,
    weights: ShapingWeights,
) -> np.ndarray:
    """Return one step's `rewards` [seats] under these weights. `events` are [seats] by name.

    With r as a seat's reward, that is:

        cos(svo) r + sin(svo) × the others' mean reward
        + sharing × (the team's mean reward − r)
        + (1 − sharing) × ((r + altruism × the others' sum) / (1 + altruism × their number) − r)
        − envy × mean(max(e_other − e, 0)) − guilt × mean(max(e − e_other, 0))
        + with `adds_teammates`, the sum of the others' rewards without their group's part
        + Σ bonus × its events

    The others are its teammates, and e is in `traces`: each step makes it memory × e + r. A seat
    with no teammate has only r and its bonuses.
    """
    shaped, own_value = rewards, weights.by_seat.get
    if teams and weights.has("svo", "sharing", "altruism"):
        totals = teams.totals(rewards)
        if weights.has("svo"):
            lib: Any = np if "svo" in weights.by_seat else math
            angle = lib.radians(own_value("svo", weights.svo))
            turned = lib.cos(angle) * rewards + lib.sin(angle) * (totals - rewards) / teams.others
            shaped = where(teams.sizes > 1, turned, rewards)
        sharing = own_value("sharing", weights.sharing)
        if weights.has("altruism"):  # It pools a share of the rest, which grows with the team.
            altruism = own_value("altruism", weights.altruism)
            sharing = 1 - (1 - sharing) * (1 - altruism) / (1 + altruism * (teams.sizes - 1))
        shaped = shaped + sharing * (totals / teams.sizes - rewards)
    if teams and traces is not None:
        gaps = teams.gaps(traces)
        costs = own_value("envy", weights.envy) * teams.sums(gaps.clip(min=0))
        costs = costs - own_value("guilt", weights.guilt) * teams.sums(gaps.clip(max=0))
        shaped = shaped - costs / teams.others
    if teams and weights.adds_teammates:
        own = rewards - events.get(GROUP_REWARD, 0)
        shaped = shaped + (teams.totals(own) - own)
    for name, bonus in weights.bonuses.items():
        if name in events:
            shaped = shaped + bonus * events[name]
    return shaped


def shaped_step(
    seats: Totals, uses: Sequence[tuple[ShapingWeights, Any]], teams: Teams | None
) -> Any:
    """Return the last step's shaped rewards [seats], as an array or a tensor, and move `traces` on.

    Each of the `uses` has weights, and a mask [seats] of those that they are for.
    """
    shaped = rewards = seats.rewards
    if not uses:
        return shaped
    for memory in {each.memory for each, _ in uses if each.has("envy", "guilt")}:
        before = seats.traces.get(memory, 0)
        seats.traces[memory] = where(seats.has_stepped, memory * before + rewards, before)
    events = dict(zip(seats.event_names, seats.events.T, strict=True))
    for weights, is_used in uses:
        traces = seats.traces[weights.memory] if weights.has("envy", "guilt") else None
        own = shaped_rewards(rewards, events, traces, teams, weights)
        shaped = where(is_used & seats.has_stepped, own, shaped)
    return shaped


class Shaper:
    """Shapes the rewards of all seats, step by step. Those of agents out of play stay as given."""

    def __init__(self, seats: Seats, contexts: Contexts) -> None:
        self._seats = seats
        self._contexts = contexts
        # These follow from the settings and the seating that `_prepare` saw.
        self._settings = EnvSettings()
        self._version = -1
        self._uses: list[tuple[ShapingWeights, np.ndarray]] = []
        self._teams: Teams | None = None

    def shape(self, settings: EnvSettings) -> np.ndarray:
        """Return the last step's rewards [seats] after the built-in shaping."""
        seats = self._seats
        if settings is not self._settings or (self._uses and seats.version != self._version):
            self._prepare(settings)
        return shaped_step(seats, self._uses, self._teams)

    def apply_functions(
        self,
        episode: Episode,
        shaped: np.ndarray,
        settings: EnvSettings,
        step: Callable[[Episode], tuple[AgentDict, AgentDict]],
    ) -> None:
        """Pass an episode's part of `shaped` through the users' functions, in place.

        `step` returns its observations and infos. Each function sees the reward of every agent in
        play, but changes only those of the agents that use it.
        """
        in_play = self._seats.in_play
        seats = {agent: seat for agent, seat in episode.seats.items() if in_play[seat]}
        by_policy = defaultdict(list)
        for agent in seats:
            by_policy[episode.players[agent].slot.policy].append(agent)
        # By text that is the same wherever one function is used with the same arguments.
        uses: dict[str, tuple[ShapingWeights, set[AgentId]]] = {}
        for policy, agents in by_policy.items():
            if (weights := settings.shaping_for(policy)).function:
                use = f"{weights.function} {weights.function_args or ''}"
                uses.setdefault(use, (weights, set()))[1].update(agents)
        if not uses:
            return
        rewards = {agent: shaped.item(seat) for agent, seat in seats.items()}
        seen = step(episode)
        for use, (weights, users) in uses.items():
            for agent, reward in self._call(episode, use, weights, dict(rewards), *seen).items():
                if agent in users:
                    shaped[seats[agent]] = reward

    def _prepare(self, settings: EnvSettings) -> None:
        seats = self._seats
        self._settings, self._version = settings, seats.version
        every = settings.shapings_in_use
        self._uses = [(weights, seats.in_play.copy()) for weights in every]
        playing = np.flatnonzero(seats.in_play)
        if settings.policy_shaping and self._uses:
            policies = [seats.players[seat].slot.policy for seat in playing.tolist()]
            chosen = {policy: settings.shaping_for(policy) for policy in set(policies)}
            for weights, is_used in self._uses:
                is_used[playing] = [chosen[policy] is weights for policy in policies]
        self._teams = None
        if any(each.is_social for each in every):
            # Agents without a team form one together. Sums go in the order of joining, since a
            # resumed run may number the seats otherwise.
            column = dict(zip(IDENTITIES, seats.identities[playing].T, strict=True))
            teams = labels(column["episode_id"], column["team"])
            order = np.lexsort((column["track"], teams))
            self._teams = Teams(playing[order], teams[order], len(seats.in_play))

    def _call(
        self, episode: Episode, use: str, weights: ShapingWeights, *arguments: object
    ) -> dict[AgentId, float]:
        """Return a shaping function's checked result."""
        reference = str(weights.function)
        try:
            if use not in episode.functions:
                bound = self._contexts.bind(reference, weights.function_args)
                episode.functions[use] = bound() if isinstance(resolve(reference), type) else bound
            given = episode.functions[use](*arguments)
        except Exception as error:
            raise RunError(f"'{reference}' raised {describe_exception(error)}.") from error
        try:
            rewards = {agent: float(reward) for agent, reward in given.items()}
            if all(map(math.isfinite, rewards.values())):
                return rewards
        except (AttributeError, TypeError, ValueError):
            pass
        raise RunError(f"'{reference}' must return a dict from agents to finite numbers.")
