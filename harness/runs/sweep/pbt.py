"""Population-based training (Jaderberg et al., 2017), one whole generation at a time.

Every trial trains to the generation's end and then gives up its cores. So a population can be
larger than the machine, and what is copied does not depend on which trial was quicker.
"""

import contextlib
import dataclasses
import math
import random
import statistics
from collections.abc import Mapping, Sequence

from envs.seeding import derive_seed
from harness.data.experience import Experience, ExperienceCopy
from harness.data.trial_result import RunOutcome
from harness.errors import InputError
from harness.metrics.records import RunStateData
from harness.runs.sweep.search import round_and_clip
from harness.runs.sweep.state import (
    CopyRecord,
    SweepRun,
    SweepState,
    TrialParams,
    present_phase,
    stage_of,
)
from harness.spec.blocks.sweep import Axis, SweepSpec
from harness.store.run_folder import RunFolder

PAUSED = RunOutcome("interrupted", "waiting for the rest of its generation", "generation")
# What a mutation multiplies a log-uniform setting by.
_FACTORS = (0.8, 1.25)


class Population:
    """Pauses each run at the end of a generation, and then copies the best over the worst."""

    def __init__(self, state: SweepState) -> None:
        sweep = state.spec.sweep
        assert sweep and sweep.scheduler
        self._state = state
        self._sweep = sweep
        self._generation_env_steps = sweep.scheduler.env_steps

    @property
    def generation_end(self) -> int:
        """The env steps at which the current generation ends."""
        return self._generation_env_steps * (self._state.generations + 1)

    def is_waiting(self, run: RunFolder) -> bool:
        """Return whether an earlier attempt has trained the run to the generation's end."""
        phase, earlier = present_phase(run)
        last = phase.checkpoints.latest()[0]
        return last is not None and earlier + last.snapshot.env_steps >= self.generation_end

    def end_generation(self, paused: Sequence[SweepRun]) -> list[CopyRecord]:
        """Copy states and mutate settings among the paused runs, and return the copies made.

        The copies are made before trials.json records them. The random numbers depend only on the
        seed and the generation, so after a crash the same copies are made again.
        """
        state = self._state
        rng = random.Random(derive_seed(state.spec.seed, "generation", state.generations))
        # A trial takes part if all its seeds are paused, and is known by the name of its first.
        trials = [state.runs_of(trial) for trial in sorted({run.trial for run in paused})]
        runs = {own[0].name: own for own in trials if set(own) <= set(paused)}
        # Scores from different phases or lessons say nothing about one another.
        by_stages: dict[tuple[str, ...], dict[str, float | None]] = {}
        for name, own in runs.items():
            stages = tuple(stage_of(len(state.folder(r).phases()), state.summary(r)) for r in own)
            by_stages.setdefault(stages, {})[name] = _mean([state.score(run) for run in own])
        pairs = [pair_up(self._sweep, scores, rng) for scores in by_stages.values()]
        state.generations += 1
        copies: list[CopyRecord] = []
        for target, source in (pair for found in pairs for pair in found.items()):
            copied = [
                (ours.name, theirs.name)
                for ours, theirs in zip(runs[target], runs[source], strict=True)
                if copy_state(state.folder(theirs), state.folder(ours))
            ]
            if not copied:
                continue
            params = mutate(self._sweep, state.trial_params[runs[source][0].trial], rng)
            state.trial_params[runs[target][0].trial] = params
            copies += [
                {"generation": state.generations, "trial": ours, "from": theirs, "settings": params}
                for ours, theirs in copied
            ]
        state.copies += copies
        state.save()
        return copies


def pair_up(
    sweep: SweepSpec, scores: Mapping[str, float | None], rng: random.Random
) -> dict[str, str]:
    """Return, for each of the worst runs, one of the best that it is to copy.

    A run without a score is neither, and no run copies one that is no better.
    """
    assert sweep.scheduler and sweep.scheduler.share
    known = {name: sweep.sign * score for name, score in scores.items() if score is not None}
    ranked = sorted(known, key=known.__getitem__)
    count = min(len(ranked) // 2, math.ceil(len(ranked) * sweep.scheduler.share))
    pairs = {worse: rng.choice(ranked[-count:]) for worse in ranked[:count]}
    return {worse: better for worse, better in pairs.items() if known[better] > known[worse]}


def mutate(sweep: SweepSpec, params: TrialParams, rng: random.Random) -> TrialParams:
    """Return settings near `params`: each moves at most a step, or to a neighbouring choice."""
    return {key: _nearby(axis, params[key], rng) for key, axis in sweep.parameters.items()}


def copy_state(source: RunFolder, target: RunFolder) -> bool:
    """Make `target` resume from the networks of `source`, and return whether it could.

    The target keeps its counters, checkpoints and games. It gets the replay buffers of `source`.
    Both must be in the same phase and lessons.
    """
    source, target = present_phase(source)[0], present_phase(target)[0]
    copied = source.checkpoints.latest()[0]
    kept = target.checkpoints.latest()[0]
    if copied is None or kept is None:
        return False
    own, other = kept.snapshot.progress, copied.snapshot.progress
    progress: RunStateData = {
        **own,
        "recent": other["recent"],
        "window": {**own["window"], "blocks": other["window"]["blocks"]},
        "curricula": other["curricula"],
        "user_state": other.get("user_state", {}),
    }
    target.storage.remove("inherited")
    files = {}
    with contextlib.suppress(InputError):  # The run says that it starts without.
        theirs, ours = (Experience.from_files(each.experience()) for each in (copied, kept))
        in_play = theirs.in_play and {**theirs.in_play, "runners": ours.in_play.get("runners", [])}
        files = ExperienceCopy(Experience(in_play, theirs.replay)).files()
    snapshot = dataclasses.replace(copied.snapshot, progress=progress)
    target.inherited.save(snapshot, kept.spec, experience=files)
    return True


def _mean(scores: Sequence[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return statistics.fmean(known) if len(known) == len(scores) else None


def _nearby(axis: Axis, value: float, rng: random.Random) -> object:
    if axis.choices:
        index = axis.choices.index(value) + rng.choice((-1, 0, 1))
        return axis.choices[min(max(index, 0), len(axis.choices) - 1)]
    if axis.log_uniform:
        return round_and_clip(axis, value * rng.choice(_FACTORS))
    step = (axis.bounds[1] - axis.bounds[0]) / 10
    return round_and_clip(
        axis, value + rng.choice((-1, 1)) * (max(1, step) if axis.integers else step)
    )
