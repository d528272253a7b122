"""The animations of tokens and machines, each of which counts the frames down to its end."""

from collections.abc import Mapping
from typing import Any

from envs.compiling import compiled
from envs.meltingpot.compiled.component import Argument
from envs.meltingpot.compiled.config import ComponentConfig
from envs.meltingpot.compiled.rules import set_state
from envs.meltingpot.compiled.world import INDEX, NONE, Fields, Piece, Settings, World

_LONGEST = 16


def countdown_settings(key: str, default: int) -> Fields:
    """Return the settings of an animation whose number of frames is this argument."""
    return {"frames": Argument(key, "whole", default), "states": (INDEX, _LONGEST)}


def countdown_states(config: ComponentConfig, keys: Mapping[int, str]) -> dict[str, Any]:
    """Return the setting `states`, from the argument that names the state for each count."""
    states = {left: config.name(config[key]) for left, key in keys.items()}
    return {"states": [states.get(left, NONE) for left in range(_LONGEST)]}


@compiled
def count_down(world: World, piece: Piece, settings: Settings, left: int) -> int:
    """Enter the state, if any, for the frames that are left. Return the next count, down to -1."""
    if left < 0:
        return left
    if left < _LONGEST and settings.states[left] != NONE:
        set_state(world, piece, settings.states[left])
    return left - 1
