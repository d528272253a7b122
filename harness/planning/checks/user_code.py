"""Checks the user's code that a spec names: callbacks, encoders and shaping functions."""

import inspect
from collections.abc import Iterator
from pathlib import Path

from envs.errors import EnvSetupError, describe_exception, suggest
from envs.references import resolve
from harness.data.plan import Plan
from harness.rollout.hook_names import EPISODE_HOOKS, overrides_any
from harness.spec.model import Spec
from harness.spec.resolving import Phase

_FIRED_HOOKS = {
    *("on_algorithm_init", "on_train_result", "on_checkpoint_saved"),
    *("on_environment_created", "on_sample_end", *EPISODE_HOOKS),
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
    for reference in phase.spec.callbacks:
        # RLlib takes seconds to import, so only a spec with callbacks waits for it.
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


def watches_games(spec: Spec) -> bool:
    """Return whether a callback has a hook that takes a single game or its episode."""
    for reference in spec.callbacks:
        from ray.rllib.callbacks.callbacks import RLlibCallback

        hooks = ("on_environment_created", *EPISODE_HOOKS)
        if overrides_any(resolve(reference), RLlibCallback, hooks):
            return True
    return False


def encoder_and_shaping_problems(phase: Phase, plan: Plan) -> Iterator[str]:
    """Yield a problem for each encoder or shaping function that cannot be found or called.

    Each encoder is then built once. One that fails raises an `InputError` with the cause.
    """
    spec = plan.spec
    named = {f"{key}.encoder": each.encoder for key, each in spec.blocks("network").items()}
    named |= {f"{key}.function": each.function for key, each in spec.blocks("shaping").items()}
    for key, reference in named.items():
        if not reference:
            continue
        try:
            if not callable(found := resolve(reference)):
                raise EnvSetupError(f"'{reference}' must be a function or a class.")
            if key.endswith("function") and inspect.isfunction(found):
                inspect.signature(found).bind({}, {}, {})
        except EnvSetupError as error:
            yield phase.problem(key, str(error))
            return
        except TypeError:
            yield phase.problem(key, f"'{reference}' must take (rewards, observations, infos).")
    for description in plan.policies.values():
        if description.network.encoder:
            from harness.policy.user_encoder import UserEncoder  # It imports torch.

            UserEncoder(description)


def warnings_about(plan: Plan) -> Iterator[str]:
    """Yield a warning for each missing `python_path` folder, and each hook that is never called."""
    for folder in plan.spec.python_path:
        if not Path(folder).exists():
            yield f"python_path lists {folder}, which does not exist."
    for reference in plan.spec.callbacks:
        for hook in _defined_hooks(resolve(reference)):
            if hook not in _FIRED_HOOKS:
                nearest = suggest(hook, _FIRED_HOOKS)
                yield f"{reference} has {hook}, which is never called. {nearest}"


def _defined_hooks(callback: type) -> list[str]:
    """Return the `on_` methods that a callback has from classes other than RLlib's."""
    classes = [each for each in callback.__mro__ if not each.__module__.startswith("ray.")]
    return [name for each in classes for name in vars(each) if name.startswith("on_")]
