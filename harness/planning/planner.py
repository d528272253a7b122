"""Everything that can be refused or warned about before Ray starts."""

import contextlib
import dataclasses
import math
import random
import sys
from collections.abc import Iterator
from pathlib import Path

from envs.description import EnvDescription
from envs.errors import EnvSetupError, describe_exception, suggest
from envs.references import extend_search_path, resolve
from harness.data.plan import Plan
from harness.errors import InputError, refuse
from harness.metrics.counters import Counters
from harness.metrics.env_settings import env_settings_at
from harness.planning.assignment import assign, describe_policies
from harness.planning.checks import algorithm as algorithm_checks
from harness.planning.checks import evaluation as evaluation_checks
from harness.rollout.adapters.kind import kind_of
from harness.spec.criteria import BEHAVIOUR
from harness.spec.machine import available_cores
from harness.spec.model import FaultsSpec
from harness.spec.network import NetworkSpec
from harness.spec.patterns import matching
from harness.spec.resolving import Phase
from harness.spec.yaml_text import dotted

_FIRED_HOOKS = {
    *("on_algorithm_init", "on_train_result", "on_checkpoint_saved"),
    *("on_environment_created", "on_sample_end"),
    *("on_episode_created", "on_episode_start", "on_episode_step", "on_episode_end"),
}


def make_plan(phase: Phase, local: bool) -> Plan:
    spec = phase.spec
    refuse(list(_placement_problems(phase, local)))
    extend_search_path(spec.python_path)
    # What users' modules print as they load must not mix with the output of --dry-run.
    with contextlib.redirect_stdout(sys.stderr):
        refuse(list(kind_of(spec.env).problems(phase)))
        env = _inspect(phase)
        assignment = {} if spec.env.has_late_spaces else assign(phase, env)
        plan = Plan(
            spec,
            describe_policies(phase, env, assignment),
            assignment,
            env.teams,
            env.event_names,
            env.episode_length,
            env.roles,
            env.global_state_shape,
        )
        problems = [*_callback_problems(phase), *algorithm_checks.problems(phase, plan)]
        problems += evaluation_checks.problems(phase, plan)
    refuse([*problems, *_unknown_events(phase, plan), *_unknown_policies(phase, plan)])
    search_path = tuple(str(Path(folder).absolute()) for folder in sys.path)
    return dataclasses.replace(plan, search_path=search_path)


def with_default_resources(phase: Phase, has_the_machine: bool) -> Phase:
    """Return a new run's phase with the `resources` that its kind of environment chooses."""
    resources = kind_of(phase.spec.env).default_resources(phase.spec, has_the_machine)
    return dataclasses.replace(phase, spec=phase.spec.model_copy(update={"resources": resources}))


def missing_program(phase: Phase) -> str | None:
    """Return the problem with `env.path`, if this machine cannot start the game's program."""
    missing = kind_of(phase.spec.env).missing_program()
    return phase.problem("env.path", missing) if missing else None


def warnings_about(
    phase: Phase, plan: Plan, local: bool, on_cluster: bool = False
) -> Iterator[str]:
    spec = plan.spec
    kind = kind_of(spec.env)
    yield from kind.warnings(plan)
    if not plan.has_late_spaces:
        yield from _budget_warnings(plan)
    yield from _shadowed_flags(phase)
    yield from evaluation_checks.warnings_about(plan)
    yield from algorithm_checks.warnings_about(phase, plan)
    if not (local or on_cluster) and spec.resources.runners > available_cores():
        yield (
            f"{spec.resources.runners} runners share {available_cores()} cores. "
            "They all run, but fewer would be as fast."
        )
    if not spec.network.lstm and spec.network.sequence_length != NetworkSpec().sequence_length:
        yield "network.sequence_length has no effect without network.lstm."
    cannot_see_hangs = (local or not spec.resources.runners) and not kind.runs_in_own_process
    if cannot_see_hangs and spec.faults.hang_timeout != FaultsSpec().hang_timeout:
        yield "faults.hang_timeout has no effect unless runners have processes of their own."
    for folder in spec.python_path:
        if not Path(folder).exists():
            yield f"python_path lists {folder}, which does not exist."
    for reference in spec.callbacks:
        for ancestor in resolve(reference).__mro__:
            own = [] if ancestor.__module__.startswith("ray.") else vars(ancestor)
            for hook in [
                name for name in own if name.startswith("on_") and name not in _FIRED_HOOKS
            ]:
                nearest = suggest(hook, _FIRED_HOOKS)
                yield f"{reference} has {hook}, which is never called. {nearest}"


def _budget_warnings(plan: Plan) -> Iterator[str]:
    spec, stop = plan.spec, plan.spec.stop
    env_steps = min(
        stop.env_steps or math.inf,
        (stop.iterations or math.inf) * (spec.algorithm.env_steps_per_update or math.inf),
        (stop.agent_steps or math.inf) / len(plan.assignment),
    )
    episodes = min(env_steps / plan.episode_length, stop.episodes or math.inf)
    if (each := env_steps / spec.resources.env_count) < plan.episode_length:
        yield (
            "The budget is too small for an episode to end, so there will be no return. Each "
            f"environment gets {each:,.0f} env steps, and an episode lasts "
            f"{plan.episode_length:,} or more."
        )
        return
    for key, statistic in spec.statistics().items():
        if statistic.over_episodes > episodes:
            yield (
                f"{key} needs {statistic.over_episodes:,} episodes, but the budget holds "
                f"at most {int(episodes):,}."
            )


def _shadowed_flags(phase: Phase) -> Iterator[str]:
    for pattern, blocks in phase.spec.to_data()["policies"]["overrides"].items():
        for block, key in [(name, key) for name, keys in blocks.items() for key in keys]:
            own = ("policies", "overrides", pattern, block, key)
            by_flag = [phase.draft.origin(path).startswith("--") for path in [(block, key), own]]
            if by_flag == [True, False] and phase.draft.get(block, key) is not None:
                yield f"{block}.{key} does not reach {pattern}, which has {dotted(own)}."


def _placement_problems(phase: Phase, local: bool) -> Iterator[str]:
    spec = phase.spec
    if local and spec.resources.learner_count > 1:
        yield "--local is one process, so it has one learner. Drop it, or the other learners."
    if (spec.algorithm.env_steps_per_update or math.inf) < spec.resources.env_count:
        yield phase.problem(
            "algorithm.env_steps_per_update",
            f"must be at least {spec.resources.env_count}, one for each environment.",
        )
    for reference in spec.references():
        if reference.startswith("__main__:") and not local:
            yield (
                f"Ray's workers cannot import '{reference}' from a script or notebook. "
                "Move it into a module, or train in one process with local=True."
            )


def _inspect(phase: Phase) -> EnvDescription:
    spec, rng = phase.spec, random.Random(0)
    later = [{name: i} for name, own in spec.curricula().items() for i in range(1, len(own))]
    lessons = [env_settings_at(spec, indices, Counters()) for indices in [{}, *later]]
    parameter_sets = [
        {name: source.draw(rng) for name, source in lesson.parameters.items()} for lesson in lessons
    ]
    with_global_state = any(each.needs.global_state for each in spec.blocks("algorithm").values())
    try:
        env = kind_of(spec.env).inspect(parameter_sets, with_global_state)
    except EnvSetupError as error:
        raise InputError(phase.problem("env", str(error))) from None
    except (Exception, SystemExit) as error:
        problem = f"checking the environment raised {describe_exception(error)}."
        raise InputError(phase.problem("env", problem)) from error
    return env if with_global_state else dataclasses.replace(env, global_state_shape=None)


def _callback_problems(phase: Phase) -> Iterator[str]:
    for reference in phase.spec.callbacks:
        from ray.rllib.callbacks.callbacks import RLlibCallback

        try:
            found = resolve(reference)
            if not (isinstance(found, type) and issubclass(found, RLlibCallback)):
                raise EnvSetupError(f"'{reference}' must be a subclass of RLlibCallback.")
            found()
        except EnvSetupError as error:
            yield phase.problem("callbacks", str(error))
        except Exception as error:
            yield phase.problem("callbacks", f"{reference}() raised {describe_exception(error)}.")


def _unknown_events(phase: Phase, plan: Plan) -> Iterator[str]:
    spec = plan.spec
    blocks = spec.blocks("shaping").items()
    events = [(f"{key}.bonuses.{name}", name) for key, own in blocks for name in own.bonuses]
    for key, statistic in spec.statistics().items():
        if statistic.metric.startswith(BEHAVIOUR):
            events.append((f"{key}.metric", statistic.metric.removeprefix(BEHAVIOUR)))
    declare = kind_of(spec.env).unknown_event_remedy
    for key, name in events:
        if name not in plan.event_names:
            nearest = suggest(name, plan.event_names)
            yield phase.problem(key, f"the game has no event '{name}'. {nearest}{declare}")


def _unknown_policies(phase: Phase, plan: Plan) -> Iterator[str]:
    names = kind_of(plan.spec.env).possible_policies(plan)
    if names is None:
        return  # The trial says which match nothing, once the game has connected.
    for key, pattern in plan.spec.policy_patterns():
        if not matching(pattern, names) and pattern not in plan.spec.guest_names(names):
            yield phase.problem(key, f"there is no policy '{pattern}'. {suggest(pattern, names)}")
    if all(map(plan.is_frozen, names)) and not plan.spec.inference:
        text = "freezes every policy. Leave one to learn, or use --inference."
        yield phase.problem("policies.frozen", text)
