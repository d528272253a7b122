"""Completes a config in the form of DeepMind's tutorial, with `lab2d_settings` and no `build`."""

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from envs.errors import EnvSetupError
from envs.meltingpot.components import arguments_of, plain_copy

# The defaults of the component `Avatar`.
_ORDER = ("move", "turn")
_RANGES = {"move": {"default": 0, "min": 0, "max": 4}, "turn": {"default": 0, "min": -1, "max": 1}}


def completed(module: str, config: Any) -> tuple[Any, Callable[..., Any]]:
    """Return the config with the keys that a substrate's has, and a `build` for its settings."""
    from ml_collections import ConfigDict  # The config has imported it, and others need not.

    settings = plain_copy(config.lab2d_settings)
    simulation, players = settings.get("simulation", {}), settings.get("numPlayers", 0)
    if not (players and (avatars := arguments_of("Avatar", simulation))):
        raise EnvSetupError(
            f"The game of {module} has no players. Give its lab2d_settings `numPlayers`, and a "
            "prefab `avatar` with the component Avatar."
        )

    def build(roles: Sequence[str], config: Any) -> Mapping[str, Any]:
        if len(roles) != players and "avatar" not in simulation.get("prefabs", ()):
            raise ValueError(f"its settings list the avatars of {players} players")
        return {**settings, "numPlayers": len(roles)}

    defaults = {
        "action_set": _actions_of(avatars[0]),
        "timestep_spec": types.SimpleNamespace(observation={}),
        "valid_roles": frozenset({"default"}),
        "default_player_roles": ("default",) * players,
    }
    return ConfigDict({**defaults, **config}), build


def _actions_of(avatar: Mapping[str, Any]) -> list[dict[str, int]]:
    """Return the action that does nothing, and one for each other value of each part."""
    declared = avatar.get("actionSpec", _RANGES)
    ranges = {name: declared[name] for name in avatar.get("actionOrder", _ORDER)}
    idle = {name: each["default"] for name, each in ranges.items()}
    values = (
        (name, v) for name, each in ranges.items() for v in range(each["min"], each["max"] + 1)
    )
    return [idle, *({**idle, name: value} for name, value in values if value != idle[name])]
