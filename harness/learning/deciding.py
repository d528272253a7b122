"""Gives every agent that waits its action, with one forward pass for each network."""

from collections.abc import Sequence
from typing import Any

from ray.rllib.core.columns import Columns

from harness.learning.episode import Episode
from harness.learning.recorder import Recorder, Track
from harness.learning.simulator import Simulator


def decide(simulators: Sequence[Simulator], keep_outputs: bool) -> list[dict[str, int]]:
    """Counts each simulator's decisions, by player. Only users' hooks need the outputs."""
    waiting: dict[Recorder, list[tuple[Episode, Any, Track, Any, int]]] = {}
    counts: list[dict[str, int]] = [{} for _ in simulators]
    for simulator, count in zip(simulators, counts, strict=True):
        for episode in simulator.episodes:
            for agent, observation in episode.deciding.items():
                tally, track = episode.tallies[agent], episode.tracks[agent]
                tally.agent_steps += 1
                count[tally.seat.player] = count.get(tally.seat.player, 0) + 1
                entry = (episode, agent, track, observation, episode.length)
                waiting.setdefault(track.recorder, []).append(entry)
            episode.deciding = {}
    for recorder, entries in waiting.items():
        episodes, agents, tracks, observations, ticks = zip(*entries, strict=True)
        decisions = recorder.decide(tracks, observations, ticks)
        for row, action in enumerate(recorder.actor.codec.decode(decisions.actions)):
            episodes[row].actions[agents[row]] = action
            if keep_outputs:
                episodes[row].outputs[agents[row]] = {
                    Columns.ACTION_LOGP: decisions.log_probs[row],
                    Columns.ACTION_DIST_INPUTS: decisions.logits[row],
                }
    return counts
