"""Chooses each trial's settings: from a grid, at random, or with Optuna's TPE."""

import itertools
from collections.abc import Sequence
from typing import Any

from envs.seeding import derive_seed
from harness.runs.sweep.state import TrialParams
from harness.spec.blocks.sweep import Axis, SweepSpec

# TPE draws at random until so many trials have a score. Its default is most of a small sweep.
_RANDOM_TRIALS = 5


def next_params(
    sweep: SweepSpec, seed: int, earlier: Sequence[TrialParams], scores: Sequence[float | None]
) -> TrialParams:
    """Return the next trial's settings, given the `earlier` trials and their `scores`.

    The result depends only on the arguments, so a resumed sweep goes on as it would have.
    """
    axes = sweep.parameters
    if sweep.search == "grid":
        grid = itertools.product(*(axis.choices or () for axis in axes.values()))
        return dict(zip(axes, next(itertools.islice(grid, len(earlier), None)), strict=True))
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seed = derive_seed(seed, "search", len(earlier))
    sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(seed)
    spaces = {key: _distribution(axis) for key, axis in axes.items()}
    if sweep.search == "optuna":
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for params, score in zip(earlier, scores, strict=True):
        if sweep.search == "optuna" and score is not None:
            drawn = {key: _as_drawn(axis, params[key]) for key, axis in axes.items()}
            value = sweep.sign * score
            study.add_trial(
                optuna.trial.create_trial(params=drawn, distributions=spaces, value=value)
            )
    drawn = study.ask(spaces).params
    return {
        key: axis.choices[drawn[key]] if axis.choices else round_and_clip(axis, drawn[key])
        for key, axis in axes.items()
    }


def round_and_clip(axis: Axis, value: float) -> float:
    """Return a value within the axis's bounds, with few enough digits to read."""
    value = round(value) if axis.integers else float(f"{value:.4g}")
    return min(max(value, axis.bounds[0]), axis.bounds[1])


def _as_drawn(axis: Axis, value: Any) -> Any:
    return axis.choices.index(value) if axis.choices else value


def _distribution(axis: Axis) -> Any:
    """Return an axis as Optuna's. A choice may be a list or a mapping, so its index is drawn."""
    from optuna import distributions

    if axis.choices:
        return distributions.CategoricalDistribution(range(len(axis.choices)))
    if axis.integers:
        return distributions.IntDistribution(*axis.integers)
    return distributions.FloatDistribution(*axis.bounds, log=axis.log_uniform is not None)
