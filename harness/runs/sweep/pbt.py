"""Population-based training (Jaderberg et al., 2017), one whole generation at a time.

Every trial trains to the generation's end and then gives up its cores. So a population can be
larger than the machine, and what is copied does not depend on which trial was quicker.
"""

import dataclasses
import math
import random
from collections.abc import Mapping

from harness.data.trial_result import RunOutcome
from harness.metrics.records import RunStateData
from harness.runs.sweep.checks import TrialParams
from harness.runs.sweep.search import within
from harness.spec.sweep import Axis, SweepSpec
from harness.store.run_folder import RunFolder

PAUSED = RunOutcome("interrupted", "waiting for the rest of its generation", "generation")
_FACTORS = (0.8, 1.25)


def pair_up(
    sweep: SweepSpec, scores: Mapping[str, float | None], rng: random.Random
) -> dict[str, str]:
    """Gives each of the worst one of the best to copy. Those without a score are neither."""
    assert sweep.scheduler and sweep.scheduler.share
    known = {name: sweep.sign * score for name, score in scores.items() if score is not None}
    ranked = sorted(known, key=known.__getitem__)
    count = min(len(ranked) // 2, math.ceil(len(ranked) * sweep.scheduler.share))
    pairs = {worse: rng.choice(ranked[-count:]) for worse in ranked[:count]}
    return {worse: better for worse, better in pairs.items() if known[better] > known[worse]}


def mutate(sweep: SweepSpec, params: TrialParams, rng: random.Random) -> TrialParams:
    return {key: _nearby(axis, params[key], rng) for key, axis in sweep.parameters.items()}


def copy_state(source: RunFolder, target: RunFolder) -> bool:
    """The heir keeps its own counters and checkpoints, and resumes from the donor's networks."""
    theirs, own = source.checkpoints.latest()[0], target.checkpoints.latest()[0]
    if theirs is None or own is None:
        return False
    progress: RunStateData = {**own.snapshot.progress, "recent": theirs.snapshot.progress["recent"]}
    target.storage.remove("inherited")
    target.inherited.save(dataclasses.replace(theirs.snapshot, progress=progress), own.spec)
    return True


def _nearby(axis: Axis, value: float, rng: random.Random) -> object:
    if axis.choices:
        index = axis.choices.index(value) + rng.choice((-1, 0, 1))
        return axis.choices[min(max(index, 0), len(axis.choices) - 1)]
    if axis.log_uniform:
        return within(axis, value * rng.choice(_FACTORS))
    step = (axis.bounds[1] - axis.bounds[0]) / 10
    return within(axis, value + rng.choice((-1, 1)) * (max(1, step) if axis.integers else step))
