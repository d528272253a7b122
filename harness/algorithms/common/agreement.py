"""How workers, each with its own rows, agree on what an update is and on its statistics."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from harness.algorithms.common.minibatches import unit_count
from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.logs import Statistics
from harness.data.trajectories import Fragment


class Round(NamedTuple):
    """What an update learns from. All is by policy, for those that any worker has rows of."""

    # This worker's, which may be borrowed.
    fragments: dict[str, Fragment]
    # Of all workers together: the decisions, and their `unit_count`.
    agent_steps: dict[str, int]
    units: dict[str, int]


def agree(fragments: Mapping[str, Fragment], order: Sequence[str], learner: LearnerInfo) -> Round:
    """Return the round with its policies in this `order`, and set `learner.agent_steps`.

    A worker that has no rows of a policy borrows a sequence, which has the share 0. It then runs
    the same code as the others, a user's too, and so takes part in every exchange.
    """
    peers = learner.peers
    own = {name: each for name, each in fragments.items() if each.agent_steps}
    sizes = peers.all_gather({name: (f.agent_steps, unit_count(f)) for name, f in own.items()})
    agent_steps, units, lenders = {}, {}, {}
    learner.agent_steps.clear()
    for name in order:
        if held := {rank: each[name] for rank, each in enumerate(sizes) if name in each}:
            agent_steps[name], units[name] = map(sum, zip(*held.values(), strict=True))
            learner.agent_steps[name] = held.get(peers.rank, [0])[0], agent_steps[name]
            if len(held) < peers.count:
                lenders[name] = min(held)
    if lenders:
        lent = {n: _longest_sequence(own[n]) for n, rank in lenders.items() if rank == peers.rank}
        for offered in peers.all_gather(lent):
            own = offered | own
    return Round({name: own[name] for name in agent_steps}, agent_steps, units)


def mean_statistics(own: Mapping[str, Statistics], learner: LearnerInfo) -> dict[str, Statistics]:
    """Return each policy's statistics, as the workers' means, weighted by their rows."""
    reports = learner.peers.all_gather({n: (each, learner.share(n)) for n, each in own.items()})
    return {name: _means([each[name] for each in reports]) for name in own}


def _longest_sequence(fragment: Fragment) -> Fragment:
    return fragment.select(np.array([fragment.sequences["length"].argmax()])).on_host()


def _means(reports: Sequence[tuple[Statistics, float]]) -> Statistics:
    means: Statistics = dict.fromkeys(key for own, _ in reports for key in own)
    for key in means:
        if known := [(own[key], w) for own, w in reports if w and own.get(key) is not None]:
            values, weights = np.transpose(np.array(known))
            # Measured from one of them, equal values keep their every bit.
            means[key] = float(values[0] + np.average(values - values[0], weights=weights))
    return means
