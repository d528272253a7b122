"""Everything that can be refused or warned about before Ray starts."""

import contextlib
import math
import random
import sys
from collections.abc import Iterator
from pathlib import Path

from envs.description import EnvDescription
from envs.errors import EnvSetupError, describe_exception, suggest
from envs.references import extend_search_path, resolve
from harness.errors import InputError, refuse
from harness.learning.environments import KINDS
from harness.learning.job import available_cores
from harness.learning.plan import Plan
from harness.metrics.conditions import conditions_at
from harness.metrics.targets import matching
from harness.runs.assignment import assign, describe_policies
from harness.spec.criteria import BEHAVIOUR
from harness.spec.learning import NetworkSpec
from harness.spec.model import FaultsSpec
from harness.spec.resolving import Phase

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
        env = _inspect(phase)
        problems = list(_callback_problems(phase))
    assignment = assign(phase, env)
    plan = Plan(
        spec,
        describe_policies(phase, env, assignment),
        assignment,
        env.teams,
        env.event_names,
        env.episode_length,
        search_path=tuple(str(Path(folder).absolute()) for folder in sys.path),
    )
    refuse([*problems, *_unknown_names(phase, plan)])
    return plan


def warnings_about(plan: Plan, local: bool) -> Iterator[str]:
    spec, stop = plan.spec, plan.spec.stop
    env_steps = min(
        stop.env_steps or math.inf,
        (stop.iterations or math.inf) * spec.algorithm.env_steps_per_update,
        (stop.agent_steps or math.inf) / len(plan.assignment),
    )
    episodes = min(env_steps / plan.episode_length, stop.episodes or math.inf)
    if (each := env_steps / spec.resources.env_count) < plan.episode_length:
        yield (
            "The budget is too small for an episode to end, so there will be no return. Each "
            f"environment gets {each:,.0f} env steps, and an episode lasts "
            f"{plan.episode_length:,} or more."
        )
    else:
        for key, statistic in spec.statistics().items():
            if statistic.over_episodes > episodes:
                yield (
                    f"{key} needs {statistic.over_episodes:,} episodes, but the budget holds "
                    f"at most {int(episodes):,}."
                )
    if not local and spec.resources.runners > available_cores():
        yield (
            f"{spec.resources.runners} runners share {available_cores()} cores. "
            "They all run, but fewer would be as fast."
        )
    if not spec.network.lstm and spec.network.sequence_length != NetworkSpec().sequence_length:
        yield "network.sequence_length has no effect without network.lstm."
    if (
        local or not spec.resources.runners
    ) and spec.faults.hang_timeout != FaultsSpec().hang_timeout:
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


def _placement_problems(phase: Phase, local: bool) -> Iterator[str]:
    spec = phase.spec
    if local and spec.resources.learner_count > 1:
        yield "--local is one process, so it has one learner. Drop it, or the other learners."
    if spec.algorithm.env_steps_per_update < spec.resources.env_count:
        yield phase.problem(
            "algorithm.env_steps_per_update",
            f"must be at least {spec.resources.env_count}, one for each environment.",
        )
    for reference in [*spec.callbacks, getattr(spec.env, "factory", "")]:
        if reference.startswith("__main__:") and not local:
            yield (
                f"Ray's workers cannot import '{reference}' from a script or notebook. "
                "Move it into a module, or train in one process with local=True."
            )


def _inspect(phase: Phase) -> EnvDescription:
    spec, rng = phase.spec, random.Random(0)
    lessons = [conditions_at(spec, index, 0) for index in range(len(spec.curriculum) or 1)]
    parameter_sets = [
        {name: source.draw(rng) for name, source in lesson.parameters.items()} for lesson in lessons
    ]
    try:
        return KINDS[spec.env.kind].inspect(spec.env, parameter_sets)
    except EnvSetupError as error:
        raise InputError(phase.problem("env", str(error))) from None
    except (Exception, SystemExit) as error:
        problem = f"checking the environment raised {describe_exception(error)}."
        raise InputError(phase.problem("env", problem)) from error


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


def _unknown_names(phase: Phase, plan: Plan) -> Iterator[str]:
    spec = plan.spec
    events = [(f"shaping.bonuses.{name}", name) for name in spec.shaping.bonuses]
    for index, lesson in enumerate(spec.curriculum):
        events += [(f"curriculum.{index}.shaping.bonuses.{e}", e) for e in lesson.shaping.bonuses]
    policies = [("policies.frozen", pattern) for pattern in spec.policies.frozen]
    for key, statistic in spec.statistics().items():
        if statistic.metric.startswith(BEHAVIOUR):
            events.append((f"{key}.metric", statistic.metric.removeprefix(BEHAVIOUR)))
        if statistic.policy is not None:
            policies.append((f"{key}.policy", statistic.policy))
    declare = " List rare events in its `event_names`." if spec.env.kind == "custom" else ""
    for key, name in events:
        if name not in plan.event_names:
            nearest = suggest(name, plan.event_names)
            yield phase.problem(key, f"the game has no event '{name}'. {nearest}{declare}")
    for key, pattern in policies:
        if not matching(pattern, plan.policies):
            yield phase.problem(
                key, f"there is no policy '{pattern}'. {suggest(pattern, plan.policies)}"
            )
    if plan.frozen == set(plan.policies):
        yield phase.problem("policies.frozen", "freezes every policy. Leave one to learn.")
