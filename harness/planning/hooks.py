"""Finds out which of the user's code runs while games are played."""

from collections.abc import Iterable

from envs.references import resolve
from harness.rollout.hook_names import EPISODE_HOOKS, overrides_any
from harness.spec.model import Spec

# These take a single game or its episode.
GAME_HOOKS = ("on_environment_created", *EPISODE_HOOKS)


def callback_with(spec: Spec, hooks: Iterable[str]) -> str | None:
    """Return the name of the first callback that has any of these hooks, if one does."""
    return next((each.name for each in spec.callbacks if _has_hook(each.name, hooks)), None)


def runner_code(spec: Spec) -> str | None:
    """Return the first of the user's code that runs while games are played, if there is any."""
    hooks = ["on_sample_end", *GAME_HOOKS]
    idle = [each.name for each in spec.callbacks if not _has_hook(each.name, hooks)]
    return next((name for name in spec.runner_code() if name not in idle), None)


def _has_hook(callback: str, hooks: Iterable[str]) -> bool:
    # RLlib takes seconds to import, so only a spec with callbacks waits for it.
    from ray.rllib.callbacks.callbacks import RLlibCallback

    return overrides_any(resolve(callback), RLlibCallback, hooks)
