"""Gives every agent that waits its action, with as few forward passes as it can."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from ray.rllib.core.columns import Columns

from harness.policy.actor import Actor, Decisions, log_probs
from harness.policy.ensemble import Ensemble, is_plain
from harness.policy.spaces import ActionCodec
from harness.rollout.adapters.base import Simulator
from harness.rollout.buffer import Recorder, Track
from harness.rollout.episode import Episode

# An agent that waits: its episode, id and track, what it sees, and the episode's step.
Entry = tuple[Episode, Any, Track, Any, int]

_FEWEST_IN_A_COMPANY = 3


class Company:
    """Policies that decide together whenever each has as many agents waiting as the others."""

    def __init__(self, actors: dict[Recorder, Actor]) -> None:
        self.recorders = list(actors)
        self._first = actors[self.recorders[0]]
        self._ensemble = Ensemble(list(actors.values()))

    def decide(self, waiting: dict[Recorder, list[Entry]], keep_outputs: bool) -> None:
        """Takes those that it has served out of `waiting`."""
        count, *others = {len(waiting.get(recorder, ())) for recorder in self.recorders}
        if others or not 0 < count <= self._ensemble.most_rows:
            return
        entries = [entry for recorder in self.recorders for entry in waiting.pop(recorder)]
        episodes, agents, tracks, observations, ticks = zip(*entries, strict=True)
        inputs = self._first.inputs(observations, [track.mind for track in tracks])
        decisions = self._first.choose(self._ensemble.logits(inputs), self.recorders[0].is_greedy)
        for index, recorder in enumerate(self.recorders):
            rows = slice(index * count, (index + 1) * count)
            recorder.record(
                tracks[rows],
                {name: column[rows] for name, column in inputs.items()},
                Decisions(decisions.actions[rows], decisions.logits[rows]),
                ticks[rows],
            )
        _hand_out(decisions, self._first.codec, episodes, agents, keep_outputs)


def companies_of(recorders: Iterable[Recorder]) -> list[Company]:
    alike: dict[str, dict[Recorder, Actor]] = defaultdict(dict)
    for recorder in recorders:
        if isinstance(actor := recorder.actor, Actor) and is_plain(actor.description):
            alike[actor.description.model_dump_json()][recorder] = actor
    return [Company(actors) for actors in alike.values() if len(actors) >= _FEWEST_IN_A_COMPANY]


def decide(
    simulators: Sequence[Simulator], keep_outputs: bool, companies: Sequence[Company] = ()
) -> list[dict[str, int]]:
    """Counts each simulator's decisions, by player. Only users' hooks need the outputs."""
    waiting: dict[Recorder, list[Entry]] = defaultdict(list)
    counts: list[dict[str, int]] = [defaultdict(int) for _ in simulators]
    for simulator, count in zip(simulators, counts, strict=True):
        for episode in simulator.episodes:
            tallies, tracks, tick = episode.tallies, episode.tracks, episode.length
            for agent, observation in episode.deciding.items():
                tally, track = tallies[agent], tracks[agent]
                tally.agent_steps += 1
                count[tally.seat.player] += 1
                waiting[track.recorder].append((episode, agent, track, observation, tick))
            episode.deciding = {}
    for company in companies:
        company.decide(waiting, keep_outputs)
    for recorder, entries in waiting.items():
        episodes, agents, their_tracks, observations, ticks = zip(*entries, strict=True)
        decisions = recorder.decide(their_tracks, observations, ticks)
        _hand_out(decisions, recorder.actor.codec, episodes, agents, keep_outputs)
    return counts


def _hand_out(
    decisions: Decisions,
    codec: ActionCodec,
    episodes: Sequence[Episode],
    agents: Sequence[Any],
    keep_outputs: bool,
) -> None:
    for episode, agent, action in zip(
        episodes, agents, codec.decode(decisions.actions), strict=True
    ):
        episode.actions[agent] = action
    if keep_outputs:
        for row, log_prob in enumerate(log_probs(decisions, codec)):
            episodes[row].outputs[agents[row]] = {
                Columns.ACTION_LOGP: log_prob,
                Columns.ACTION_DIST_INPUTS: decisions.logits[row],
            }
