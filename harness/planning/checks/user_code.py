"""Checks the user's code that a spec names: callbacks, encoders and shaping functions."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from envs.errors import EnvSetupError, describe_exception, suggest
from envs.references import resolve, searchable
from harness.data.context import CONTEXT, Contexts, takes_context
from harness.data.plan import Plan
from harness.metrics.counters import Counters
from harness.metrics.env_settings import ShapingWeights, env_settings_at
from harness.planning.hooks import GAME_HOOKS
from harness.spec.model import Spec
from harness.spec.resolving import Phase

_FIRED_HOOKS = {
    *("on_algorithm_init", "on_train_result", "on_checkpoint_saved"),
    *("on_evaluate_start", "on_evaluate_end", "on_checkpoint_loaded", "on_env_runners_recreated"),
    *("on_sample_end", *GAME_HOOKS),
}
# For the hooks of RLlib's old API stack.
_INSTEAD = {
    "on_sub_environment_created": "Use on_environment_created.",
    "on_postprocess_trajectory": "Use on_sample_end.",
    "on_create_policy": "Use on_algorithm_init.",
    "on_learn_on_batch": "Use on_sample_end or on_train_result.",
    "on_workers_recreated": "Use on_env_runners_recreated.",
}


def import_problems(phase: Phase, local: bool) -> Iterator[str]:
    """Yield a problem for each reference that Ray's workers could not import."""
    for reference in phase.spec.references():
        if reference.startswith("__main__:") and not local:
            yield (
                f"Ray's workers cannot import '{reference}' from a script or notebook. "
                "Move it into a module, or train in one process with local=True."
            )


def callback_problems(phase: Phase) -> Iterator[str]:
    """Yield a problem for each callback that is no `RLlibCallback`, or that cannot be created."""
    for callback in phase.spec.callbacks:
        reference = callback.name
        # RLlib takes seconds to import, so only a spec with callbacks waits for it.
        from ray.rllib.callbacks.callbacks import RLlibCallback

        try:
            found = resolve(reference)
            if not (isinstance(found, type) and issubclass(found, RLlibCallback)):
                raise EnvSetupError(f"'{reference}' must be a subclass of RLlibCallback.")
            _check_arguments(reference, found, callback.args, "args")
            Contexts().bind(reference, callback.args)()
        except EnvSetupError as error:
            yield phase.problem("callbacks", str(error))
        except Exception as error:
            yield phase.problem("callbacks", f"{reference}() raised {describe_exception(error)}.")


def encoder_problems(phase: Phase, plan: Plan) -> Iterator[str]:
    """Yield a problem for each encoder or network that cannot be found.

    Each encoder is then built once. One that fails raises an `InputError` with the cause.
    """
    for key, network in plan.spec.blocks("network").items():
        try:
            if network.users_class and not callable(resolve(network.users_class)):
                raise EnvSetupError(f"'{network.users_class}' must be a function or a class.")
        except EnvSetupError as error:
            yield phase.problem(f"{key}.{'module' if network.module else 'encoder'}", str(error))
            return
    for description in plan.policies.values():
        if description.network.encoder:
            from harness.policy.user_encoder import UserEncoder  # It imports torch.

            UserEncoder(description)


def shaping_problems(phase: Phase) -> Iterator[str]:
    """Yield a problem for each shaping function that cannot be called with its arguments."""
    blocks = phase.spec.blocks("shaping")
    for weights in _shapings(phase.spec):
        named = [key for key, each in blocks.items() if each.function == weights.function]
        key = f"{(named or ['shaping'])[0]}.function"
        if (reference := weights.function) is None:
            if weights.function_args:
                yield phase.problem(f"{key}_args", "need a `function`. Name one.")
            continue
        try:
            if not callable(found := resolve(reference)):
                raise EnvSetupError(f"'{reference}' must be a function or a class.")
            given = () if isinstance(found, type) else ("rewards", "observations", "infos")
            _check_arguments(reference, found, weights.function_args, "function_args", *given)
        except EnvSetupError as error:
            yield phase.problem(key, str(error))


def _shapings(spec: Spec) -> Iterator[ShapingWeights]:
    """Yield the shaping of every policy in every lesson."""
    curricula = spec.curricula().items()
    stages = [{name: index} for name, lessons in curricula for index in range(len(lessons))]
    for indices in stages or [{}]:
        settings = env_settings_at(spec, indices, Counters())
        yield from (settings.shaping, *settings.policy_shaping.values())


def _check_arguments(
    reference: str, code: Callable[..., Any], args: Mapping[str, Any], key: str, *given: str
) -> None:
    """Raise `EnvSetupError` unless `code` takes the `given` arguments and the spec's `args`."""
    try:
        signature = inspect.signature(code)
    except ValueError:  # It is built in, and says nothing about its parameters.
        return
    if CONTEXT in args:
        raise EnvSetupError(f"{key} cannot have `{CONTEXT}`, which the run gives. Rename it.")
    try:
        signature.bind_partial(*given)
    except TypeError:
        raise EnvSetupError(f"'{reference}' must take ({', '.join(given)}).") from None
    own = [name for name in list(signature.parameters)[len(given) :] if name != CONTEXT]
    try:
        signature.bind(*given, **args, **({CONTEXT: None} if takes_context(code) else {}))
    except TypeError as error:
        if unknown := [name for name in args if name not in own]:
            problem = f"takes no `{unknown[0]}`. {suggest(unknown[0], own)}"
        else:
            problem = f"is {error}. Give it under {key}."
        raise EnvSetupError(f"'{reference}' {problem}") from None


def warnings_about(plan: Plan) -> Iterator[str]:
    """Yield a warning for each missing `python_path` folder, and each hook that is never called."""
    for folder in searchable(plan.spec.python_path):
        if not Path(folder).exists():
            yield f"python_path lists {folder}, which does not exist."
    for reference in (callback.name for callback in plan.spec.callbacks):
        for hook in _defined_hooks(resolve(reference)):
            if hook not in _FIRED_HOOKS:
                nearest = _INSTEAD.get(hook) or suggest(hook, _FIRED_HOOKS)
                yield f"{reference} has {hook}, which is never called. {nearest}"
            elif reason := _why_idle(hook, plan):
                yield f"{reference} has {hook}, which is never called, as {reason}."


def _why_idle(hook: str, plan: Plan) -> str | None:
    """Return why this run has no occasion for a hook that others have."""
    spec = plan.spec
    if hook.startswith("on_evaluate") and not (spec.evaluation or spec.algorithm.is_stock):
        return "the spec has no `evaluation`"
    if hook == "on_env_runners_recreated" and not plan.path.runner_processes:
        return "a lost process starts this whole run again, which calls on_checkpoint_loaded"
    return None


def _defined_hooks(callback: type) -> list[str]:
    """Return the `on_` methods that a callback has from classes other than `RLlibCallback`."""
    classes = [each for each in callback.__mro__ if each.__name__ != "RLlibCallback"]
    return [name for each in classes for name in vars(each) if name.startswith("on_")]
