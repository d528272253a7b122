"""Refuses what is wrong with a sweep before its first trial."""

import itertools
from collections.abc import Iterator

from envs.errors import suggest
from harness.errors import InputError, refuse
from harness.runs.setup.preparing import PreparedRun
from harness.runs.sweep import differences
from harness.runs.sweep.state import source_of
from harness.spec import resolving
from harness.spec.blocks.criteria import BEHAVIOUR, ELO, REWARD_DENSITY
from harness.spec.blocks.sweep import SweepSpec
from harness.spec.draft import Setting
from harness.spec.model import Spec
from harness.spec.patterns import is_pattern, matches

_MOST_CHECKED = 200
# The keys that PBT can change in the middle of a run, and the exceptions among them.
_MUTABLE = ("algorithm.*", "shaping.*", "env.parameters.*", "policies.overrides.*")
_IMMUTABLE = ("*algorithm.name", "*algorithm.optimizer", "*.network*")


def possible_specs(prepared: PreparedRun) -> list[Spec]:
    """Check a sweep, and return the specs of every choice and of both ends of every range.

    One key is varied at a time, and all of those specs must be valid.
    """
    phases, sweep = prepared.phases, prepared.phases[0].spec.sweep
    if any((p.spec.seeds, p.spec.sweep) != (phases[0].spec.seeds, sweep) for p in phases):
        raise InputError("seeds and sweep hold for all phases. Move them to the top of the spec.")
    if prepared.request.inference:
        raise InputError("--inference plays one run. Name one, and leave out seeds and sweep.")
    if sweep is None:
        return [phase.spec for phase in phases]
    refuse([phases[0].problem(key, text) for key, text in _problems(prepared, sweep)])
    values = {key: axis.choices or list(axis.bounds) for key, axis in sweep.parameters.items()}
    first = {key: choices[0] for key, choices in values.items()}
    trial_params = [{**first, key: value} for key in values for value in values[key][1:]]
    specs, problems = [], []
    for params in itertools.islice([first, *trial_params], _MOST_CHECKED):
        try:
            specs += [each.spec for each in resolving.resolve(source_of(phases, params, None))]
        except InputError as error:
            problems.append(str(error))
    refuse(problems)
    if prepared.run is None:  # A sweep that has begun can no longer change its keys.
        idle = differences.problems(prepared, values)
        refuse([phases[0].problem("sweep.parameters", text) for text in idle])
    return specs


def _problems(prepared: PreparedRun, sweep: SweepSpec) -> Iterator[tuple[str, str]]:
    """Yield the key and the text of each problem with the sweep's parameters and metric."""
    spec = prepared.phases[0].spec
    plan = prepared.prepared_phases[-1].plan
    for setting in prepared.request.settings:
        for key in sweep.parameters:
            if Setting.of(key, None, "").path == setting.path:
                yield "sweep.parameters", f"has {key}, which {setting.origin} sets. Drop one."
    if "seed" in sweep.parameters and spec.seeds:
        yield "sweep.parameters", "has seed, which `seeds` sets. Drop one."
    event = sweep.metric.removeprefix(BEHAVIOUR)
    if sweep.metric.startswith(BEHAVIOUR) and event not in plan.event_names:
        yield "sweep.metric", f"the game has no event '{event}'. {suggest(event, plan.event_names)}"
    if sweep.metric == ELO and not plan.spec.self_play:
        yield "sweep.metric", "there is no elo without self_play. Choose another."
    watched = [each.metric for each in plan.spec.statistics().values()]
    if sweep.metric == REWARD_DENSITY and REWARD_DENSITY not in watched:
        yield "sweep.metric", "is measured only if a stop rule or a lesson has it. Choose another."
    if sweep.policy and is_pattern(sweep.policy):
        yield "sweep.policy", "must name one policy, not a pattern."
    yield from _scheduler_problems(prepared, sweep)


def _scheduler_problems(prepared: PreparedRun, sweep: SweepSpec) -> Iterator[tuple[str, str]]:
    spec = prepared.phases[0].spec
    if (scheduler := sweep.scheduler) is None:
        return
    if scheduler.env_steps >= sum(p.spec.stop.env_steps or float("inf") for p in prepared.phases):
        yield "sweep.scheduler.env_steps", "would never be reached. Put it below stop.env_steps."
    if scheduler.name != "pbt":
        return
    if sweep.search == "optuna" or sweep.size < 2 or spec.self_play:
        text = "pbt needs two trials or more, from a grid or at random, and no self_play."
        yield "sweep.scheduler", text
    plan = prepared.prepared_phases[0].plan
    least = plan.episode_length * plan.spec.resources.env_count
    if max(scheduler.env_steps, plan.spec.algorithm.env_steps_per_update or 0) < least:
        text = f"no episode can end in so short a generation. Raise it to at least {least:,}."
        yield "sweep.scheduler.env_steps", text
    for key in sweep.parameters:
        if not any(matches(p, key) for p in _MUTABLE) or any(matches(p, key) for p in _IMMUTABLE):
            text = f"pbt cannot change {key} in a run. Sweep algorithm, shaping or env.parameters."
            yield "sweep.parameters", text
