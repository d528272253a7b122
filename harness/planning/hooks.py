"""Finds out which of the user's code runs while games are played."""

import dis
import inspect
from collections.abc import Iterable
from typing import Any

from envs.references import resolve
from harness.rollout.hook_names import EPISODE_HOOKS, overrides_any
from harness.spec.model import Spec

# These take a single game or its episode.
GAME_HOOKS = ("on_environment_created", *EPISODE_HOOKS)


def callback_with(spec: Spec, hooks: Iterable[str]) -> str | None:
    """Return the name of the first callback that has any of these hooks, if one does."""
    return next((each.name for each in spec.callbacks if _has_hook(each.name, hooks)), None)


def why_single_games(spec: Spec) -> str | None:
    """Return which hook needs each game as an object of its own, if any does."""
    for name in (each.name for each in spec.callbacks):
        if _has_hook(name, ["on_environment_created"]):
            return f"{name} has on_environment_created"
        for hook in EPISODE_HOOKS:
            if _has_hook(name, [hook]) and _may_read_env(getattr(resolve(name), hook)):
                return f"{name}.{hook} uses its `env` or its further keywords"
    return None


def runner_code(spec: Spec) -> str | None:
    """Return the first of the user's code that runs while games are played, if there is any."""
    hooks = ["on_sample_end", *GAME_HOOKS]
    idle = [each.name for each in spec.callbacks if not _has_hook(each.name, hooks)]
    return next((name for name in spec.runner_code() if name not in idle), None)


def _has_hook(callback: str, hooks: Iterable[str]) -> bool:
    # RLlib takes seconds to import, so only a spec with callbacks waits for it.
    from ray.rllib.callbacks.callbacks import RLlibCallback

    return overrides_any(resolve(callback), RLlibCallback, hooks)


def _may_read_env(hook: Any) -> bool:
    """Return false only if a hook's code cannot get at its argument `env`.

    Naming the parameter does not count, as RLlib's examples name all. A decorator hands on its
    `**kwargs`, and so does count.
    """
    if not inspect.isfunction(hook) or {"locals", "vars", "eval"} & {*hook.__code__.co_names}:
        return True
    used = {*hook.__code__.co_cellvars}
    for each in dis.get_instructions(hook):
        if "LOAD_FAST" in each.opname:  # From Python 3.13, one instruction may have two names.
            used.update(each.argval if isinstance(each.argval, tuple) else [each.argval])
    return bool(used & {"env", inspect.getargs(hook.__code__).varkw})
