"""The configs that a substrate's episodes can have, and worlds that are just large enough."""

import itertools
import math
import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from envs.compiling import compiled
from envs.errors import EnvSetupError
from envs.meltingpot.compiled.blueprint import Blueprint
from envs.meltingpot.compiled.games import CompiledGames
from envs.meltingpot.compiled.world import record

Shapes = Mapping[str, tuple[int, ...]]


def all_blueprints(engine: CompiledGames) -> list[Blueprint]:
    """Return a blueprint for each number that `episodes` can draw, in their order."""
    if (bounds := engine.substrate.draw_bounds) is None:
        raise EnvSetupError(
            f"{engine.substrate.name} draws its settings in Python for each episode, which a GPU "
            "cannot do. Let its config draw nothing, or set the device to cpu."
        )
    examples: dict[tuple[int, ...], int] = {}
    for seed in itertools.count(1):
        examples.setdefault(tuple(map(random.Random(seed).randrange, bounds)), seed)
        if len(examples) == math.prod(bounds):
            break
    return [engine.blueprint_for(examples[draws]) for draws in sorted(examples)]


def fitted(world: np.dtype, blueprints: list[Blueprint]) -> np.dtype:
    """Return a type of world whose arrays are just long enough for these blueprints.

    Their lengths are powers of two, so that similar substrates share their machine code. Each has
    a spare item, which the index NONE reads.
    """
    needs = [each.lengths() for each in blueprints]
    longest = {path: np.max([each[path] for each in needs], axis=0).tolist() for path in needs[0]}
    shapes = {path: tuple(2 ** n.bit_length() for n in shape) for path, shape in longest.items()}
    return _resized(world, shapes, "")


def _resized(dtype: np.dtype, shapes: Shapes, path: str) -> np.dtype:
    fields = {}
    for name in dtype.names or ():
        item, shape = dtype[name].base, dtype[name].shape
        if any(key.startswith(f"{path}{name}.") for key in shapes):
            item = _resized(item, shapes, f"{path}{name}.")
        fields[name] = item, tuple(map(min, shape, shapes.get(path + name, shape)))
    return record(fields)


def copy_records(source: np.ndarray, target: np.ndarray) -> None:
    """Copy between records that differ in the lengths of their arrays, as far as both have room."""
    shared: Any = (*map(slice, map(min, source.shape, target.shape)), ...)
    if source.dtype == target.dtype:
        target[shared] = source[shared]
    else:
        for name in source.dtype.names or ():
            copy_records(source[shared][name], target[shared][name])


@compiled
def copy_level_part(
    index: int,
    levels: np.ndarray,
    draws: np.ndarray,
    is_due: np.ndarray,
    worlds: np.ndarray,
    places: np.ndarray,
    offset: int,
    parts: int,
) -> None:
    """If a game `is_due`, copy one of `parts` parts of the level that it has drawn into a world.

    `levels` and `worlds` are int64 [number, words], and a world's level begins at `offset`.
    """
    game, part = divmod(index, parts)
    if is_due[game]:
        for word in range(part, levels.shape[1], parts):
            worlds[places[game], offset + word] = levels[draws[game], word]
