"""What a substrate's players observe: the names, and the shapes that its settings give them."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from envs.errors import EnvSetupError, suggest
from envs.meltingpot.checks.placed import is_whole
from envs.meltingpot.components import arguments_of
from envs.meltingpot.names import PERMITTED_OBSERVATIONS

Shape = tuple[int, ...]

# Among `observations`, this stands for all that the game has of those that scenarios permit.
ALL_PERMITTED = "permitted"
# The other observations that the 49 substrates give a player. They are for the bots' puppeteers.
PUPPETEERS_OBSERVATIONS = (
    "INTERACTION_INVENTORIES",
    "MISMATCHED_COIN_COLLECTED_BY_PARTNER",
    "NUM_OTHERS_WHO_CLEANED_THIS_STEP",
)

MAX_VIEW_REACH = 100
MAX_SPRITE_SIZE = 256
_REACHES = ("left", "right", "forward", "backward")
_LUA_SPRITE_SIZE = 16


def sprite_size(settings: Mapping[str, Any], level_folder: Path) -> int:
    """Return the side of a cell in pixels: the config's, or else the level's own."""
    if (size := settings.get("spriteSize")) is None:
        entry = (level_folder / "init.lua").read_text(encoding="utf-8")
        own = re.search(r"^\s*spriteSize\s*=\s*(\d+)", entry, re.MULTILINE)
        return int(own[1]) if own else _LUA_SPRITE_SIZE
    if not is_whole(size, 1, MAX_SPRITE_SIZE):
        raise EnvSetupError(f"spriteSize must be from 1 to {MAX_SPRITE_SIZE}, not {size!r}.")
    return int(size)


def view_cells(view: Mapping[str, Any]) -> tuple[int, int]:
    """Return the rows and columns of an avatar's `view`. A centred one is a square around it."""
    is_valid = all(is_whole(view.get(key), 0, MAX_VIEW_REACH) for key in _REACHES)
    if not is_valid or not isinstance(view.get("centered", False), bool):
        raise EnvSetupError(
            f"Avatar.view must have {', '.join(_REACHES)} as whole numbers from 0 to "
            f"{MAX_VIEW_REACH}, and centered as true or false, not {dict(view)}."
        )
    left, right, forward, backward = (int(view[key]) for key in _REACHES)
    if view.get("centered"):
        return (2 * max(left, right, forward, backward) + 1,) * 2
    return forward + backward + 1, left + right + 1


def official_shapes(
    specs: Mapping[str, Any], simulation: Mapping[str, Any], side: int
) -> dict[str, Shape]:
    """Return each observation's shape in the engine, for cells of `side` pixels.

    A config's `specs` are written by hand, so they count only where the settings say nothing.
    """
    shapes = {name: tuple(spec.shape) for name, spec in specs.items()}
    reporters = arguments_of("AvatarMetricReporter", simulation)
    for metric in (metric for each in reporters for metric in each.get("metrics", ())):
        shapes.setdefault(metric.get("name"), tuple(metric.get("shape", ())))
    views = [
        view_cells(each["view"]) for each in arguments_of("Avatar", simulation) if "view" in each
    ]
    if views:
        rows, columns = _the_same("Avatar.view", views)
        shapes["RGB"] = rows * side, columns * side, 3
    inventories = arguments_of("Inventory", simulation)
    if grades := [(each["numTokenTypes"],) for each in inventories if "numTokenTypes" in each]:
        shapes["INVENTORY"] = tuple(map(int, _the_same("Inventory.numTokenTypes", grades)))
    observers = arguments_of("AllOffersObserver", simulation)
    if offers := list(map(_offers_shape, arguments_of("Trading", simulation), observers)):
        shapes["OFFERS"] = _the_same("Trading.radius or AllOffersObserver", offers)
    for game in arguments_of("TheMatrix", simulation):
        size = len(game["matrix"])
        shapes |= {"INVENTORY": (size,), "INTERACTION_INVENTORIES": (2, size)}
    for voters in (each["num_players"] for each in arguments_of("Progress", simulation)):
        shapes["VOTING"] = int(voters), int(voters) + 2
    return shapes


def _offers_shape(trading: Mapping[str, Any], observer: Mapping[str, Any]) -> Shape:
    """Return the shape of the offers that a player sees, with two fruits for each cell."""
    shape = math.ceil(math.pi * trading["radius"] * trading["radius"]), 2
    return (math.prod(shape),) if observer.get("flatten") else shape


def _the_same(key: str, shapes: Sequence[Shape]) -> Shape:
    if len(different := sorted(set(shapes))) > 1:
        raise EnvSetupError(
            f"{key} gives the players observations of the shapes {different[0]} and "
            f"{different[1]}, but they share one space. Give them all the same size."
        )
    return shapes[0]


def chosen_names(
    game: str, individual: Sequence[str], wanted: Sequence[str] | None, is_users: bool
) -> list[str]:
    """Return the observations of a policy: those `wanted`, or all that the game gives a player.

    Those that Melting Pot keeps for its bots' puppeteers must be asked for, in a user's own game.
    """
    offered = ["COLLECTIVE_REWARD", *individual]
    usual = [name for name in offered if name not in PUPPETEERS_OBSERVATIONS]
    if wanted is None:
        return usual
    allowed = offered if is_users else usual
    names = []
    for name in [wanted] if isinstance(wanted, str) else wanted:
        if name not in (*allowed, ALL_PERMITTED):
            raise EnvSetupError(
                f"{game} has no observation '{name}' that a policy may see. "
                + suggest(name, allowed)
            )
        is_all = name == ALL_PERMITTED
        names += [each for each in PERMITTED_OBSERVATIONS if each in offered] if is_all else [name]
    if not names:
        raise EnvSetupError(f"observations is empty. Choose from: {', '.join(sorted(allowed))}.")
    return names


def space_of(name: str, shape: Shape, spec: Any, scale: int) -> gym.spaces.Box:
    """Return the space of an observation with this official shape. A view shrinks by `scale`."""
    if name == "RGB":
        return gym.spaces.Box(0, 255, (shape[0] // scale, shape[1] // scale, 3), np.uint8)
    dtype = np.dtype(getattr(spec, "dtype", float))
    if dtype.kind not in "biuf":
        raise EnvSetupError(f"{name} is not numbers. List the others in `observations`.")
    if dtype == np.uint8 and len(shape) == 3:
        return gym.spaces.Box(0, 255, shape, np.uint8)
    return gym.spaces.Box(-np.inf, np.inf, shape or (1,), np.float32)
