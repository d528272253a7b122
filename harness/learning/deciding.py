"""Gives every agent that waits its action, with one forward pass for each network."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ray.rllib.core.columns import Columns

from harness.learning.episode import Episode
from harness.learning.recorder import Recorder, Track
from harness.learning.simulator import Simulator
from harness.policy.actor import log_probs


def decide(simulators: Sequence[Simulator], keep_outputs: bool) -> list[dict[str, int]]:
    """Counts each simulator's decisions, by player. Only users' hooks need the outputs."""
    waiting: dict[Recorder, list[tuple[Episode, Any, Track, Any, int]]] = defaultdict(list)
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
    for recorder, entries in waiting.items():
        episodes, agents, their_tracks, observations, ticks = zip(*entries, strict=True)
        decisions, codec = recorder.decide(their_tracks, observations, ticks), recorder.actor.codec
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
    return counts
