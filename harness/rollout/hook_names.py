"""The hooks of users' callbacks that need an object for each episode."""

from collections.abc import Iterable

EPISODE_HOOKS = ("on_episode_created", "on_episode_start", "on_episode_step", "on_episode_end")


def overrides_any(callback: type, base: type, hooks: Iterable[str]) -> bool:
    """Return whether a callback's class has any of these hooks of its own."""
    return any(getattr(callback, hook) is not getattr(base, hook) for hook in hooks)
