"""Builds a phase's `Plan`, and runs every check that is possible before Ray starts."""

import contextlib
import dataclasses
import random
import sys
from collections.abc import Iterator
from pathlib import Path

from envs.description import EnvDescription
from envs.errors import EnvSetupError, describe_exception
from envs.references import extend_search_path, resolve
from harness.data.plan import Plan
from harness.errors import InputError, refuse
from harness.metrics.counters import Counters
from harness.metrics.env_settings import env_settings_at
from harness.planning import devices, stock
from harness.planning.assignment import assign, describe_policies
from harness.planning.checks import (
    algorithm,
    budget,
    evaluation,
    keys,
    methods,
    names,
    partners,
    resources,
    user_code,
)
from harness.planning.path import with_path
from harness.planning.room import Room
from harness.planning.sizing import Sizing
from harness.rollout.adapters.kind import ParameterSets, kind_of
from harness.spec.blocks.environment import EnvSpec
from harness.spec.blocks.resources import ResourcesSpec
from harness.spec.model import Spec
from harness.spec.resolving import Phase


def make_plan(phase: Phase, local: bool, room: Room | None = None, is_new: bool = False) -> Plan:
    """Inspect the environment and return the phase's plan, or raise `InputError`.

    A new run gets the `resources` that its spec leaves out, to fit `room`. Problems are reported
    together, except where a later check needs an earlier one to pass.
    """
    spec = phase.spec
    refuse([*keys.problems(phase), *user_code.import_problems(phase, local)])
    extend_search_path(spec.python_path)
    # What users' modules print as they load must not mix with the output of --dry-run.
    with contextlib.redirect_stdout(sys.stderr):
        refuse([*stock.problems(phase), *kind_of(spec.env).problems(phase)])
        env = _inspect(phase)
        assignment, pools = ({}, {}) if spec.env.has_late_spaces else assign(phase, env)
        policies = describe_policies(phase, env, assignment, pools)
        if spec.algorithm.is_stock:
            policies = stock.described(phase, policies, assignment, env)
        plan = Plan(
            spec,
            policies,
            assignment,
            pools,
            teams=env.teams,
            event_names=env.event_names,
            episode_length=env.episode_length,
            mean_episode_length=env.mean_episode_length,
            roles=env.roles,
            global_state_shape=env.global_state_shape,
            engine=env.engine,
            engine_note=env.engine_note,
            tile_side=env.tile_side,
            is_batch=env.is_batch,
            batch_device=env.batch_device,
            bot_slots=env.bot_slots,
            needs_pixels=bool(spec.population and spec.population.scripts),
        )
        refuse(list(_problems(phase, plan)))
        search_path = tuple(str(Path(folder).absolute()) for folder in sys.path)
        plan = dataclasses.replace(plan, search_path=search_path)
        if spec.algorithm.is_stock:
            return stock.with_resources(phase, plan)
    room = room or Room.here()
    sizing = Sizing(plan, room)
    if is_new:
        spec, sizing = _sized(plan, sizing, room)
    spec, merged = devices.with_one_runner_each(dataclasses.replace(plan, spec=spec), room)
    spec = resources.without_threads(spec)[0]
    refuse(list(resources.problems(phase, spec)))
    plan = dataclasses.replace(
        plan,
        spec=spec,
        workers_note=sizing.why_so_many_workers() if is_new else None,
        idle_note=None if spec.is_group else merged or sizing.advice(spec.resources),
    )
    plan = with_path(plan, room, local)
    if plan.path.kernels:
        from harness.kernels import calls

        calls.compile_missing()  # Here, the user sees why the first start takes longer.
    return plan


def _sized(plan: Plan, sizing: Sizing, room: Room) -> tuple[Spec, Sizing]:
    """Return a new run's spec with its `resources`, which leave out a GPU that would slow it."""

    def changed(resources: ResourcesSpec) -> Plan:
        return dataclasses.replace(plan, spec=plan.spec.model_copy(update={"resources": resources}))

    sized = changed(sizing.resources())
    if plan.spec.resources.gpus:
        on_cpu = Sizing(changed(plan.spec.resources.model_copy(update={"gpus": 0.0})), room)
        if devices.is_faster_without_gpu(sized, room, on_cpu.speed):
            return changed(on_cpu.resources()).spec, on_cpu
    return sized.spec, sizing


def warnings_about(
    phase: Phase, plan: Plan, local: bool, on_cluster: bool = False
) -> Iterator[str]:
    """Yield a sentence for each setting that is allowed but is unlikely to do what was meant."""
    yield from kind_of(plan.spec.env).warnings(plan)
    yield from budget.warnings_about(plan)
    yield from names.shadowed_flags(phase)
    yield from names.shadowed_by_lessons(plan.spec)
    yield from evaluation.warnings_about(plan)
    yield from algorithm.warnings_about(phase, plan)
    yield from partners.warnings_about(plan)
    yield from resources.warnings_about(plan, local, on_cluster)
    yield from resources.unused_gpu(phase, plan)
    yield from resources.without_threads(phase.spec)[1]
    yield from resources.slow_precision(plan, on_cluster)
    yield from user_code.warnings_about(plan)
    yield from stock.warnings_about(plan)
    yield from keys.warnings_about(phase)


def missing_program(phase: Phase) -> str | None:
    """Return the problem with `env.path`, if this machine cannot start the game's program."""
    missing = kind_of(phase.spec.env).missing_program()
    return phase.problem("env.path", missing) if missing else None


def _problems(phase: Phase, plan: Plan) -> Iterator[str]:
    yield from user_code.callback_problems(phase)
    yield from algorithm.problems(phase, plan)
    yield from user_code.shaping_problems(phase)
    yield from (unloadable := list(user_code.encoder_problems(phase, plan)))
    if not unloadable:
        yield from methods.problems(phase, plan)
        yield from methods.export_problems(phase, plan)
    yield from partners.problems(phase, plan)
    yield from evaluation.problems(phase, plan)
    yield from names.unknown_events(phase, plan)
    yield from names.unknown_policies(phase, plan)


def _inspect(phase: Phase) -> EnvDescription:
    """Return the environment's description, with a global state only if anything takes one."""
    spec = phase.spec
    parameter_sets = _parameter_sets(spec)
    key = "env"
    try:
        with_global_state = _takes_global_state(spec)
        kind = kind_of(spec.env)
        kind.hang_timeout = spec.faults.hang_timeout
        env = kind.inspect(parameter_sets, with_global_state)
        for lesson, changed in _changed_games(spec).items():
            key = lesson
            _check_same_kind(env, kind_of(changed).inspect([], with_global_state))
    except EnvSetupError as error:
        raise InputError(phase.problem(key, str(error))) from None
    except (Exception, SystemExit) as error:
        problem = f"checking the environment raised {describe_exception(error)}."
        raise InputError(phase.problem("env", problem)) from error
    return env if with_global_state else dataclasses.replace(env, global_state_shape=None)


def _changed_games(spec: Spec) -> dict[str, EnvSpec]:
    """Return the game of each lesson that changes it, by the key of those changes."""
    games = {}
    for name, lessons in spec.curricula().items():
        for index, lesson in enumerate(lessons):
            if lesson.env and (env := env_settings_at(spec, {name: index}, Counters()).env):
                games[".".join(filter(None, ["curriculum", name, str(index), "env"]))] = env
    return games


def _check_same_kind(first: EnvDescription, later: EnvDescription) -> None:
    """Raise `EnvSetupError` unless a run can go from one variant of a game to the other."""
    if later.observation_spaces != first.observation_spaces:
        raise EnvSetupError(
            "this changes what the players observe, so the policies would not fit. "
            "Keep the size of the view."
        )
    if later.engine != first.engine:
        raise EnvSetupError(f"{later.engine_note or first.engine_note} Set env.engine: lua.")
    if later.global_state_shape != first.global_state_shape:
        raise EnvSetupError("the global state is the whole map, so all maps must have one size.")
    if later.event_names != first.event_names:
        raise EnvSetupError("this map brings other events into the game. Use a phase for it.")


def _takes_global_state(spec: Spec) -> bool:
    if any(each.takes_global_state for each in spec.blocks("algorithm").values()):
        return True
    for reference in filter(None, (each.module for each in spec.blocks("network").values())):
        with contextlib.suppress(EnvSetupError):  # Building the network reports it.
            if getattr(resolve(reference), "sees_global_state", False):
                return True
    return False


def _parameter_sets(spec: Spec) -> ParameterSets:
    """Return one draw of the game's parameters for the start, and one for each later lesson."""
    rng = random.Random(0)
    later = [
        {curriculum: index}
        for curriculum, lessons in spec.curricula().items()
        for index in range(1, len(lessons))
    ]
    settings = [env_settings_at(spec, indices, Counters()) for indices in [{}, *later]]
    return [
        {name: parameter.draw(rng) for name, parameter in each.parameters.items()}
        for each in settings
    ]
