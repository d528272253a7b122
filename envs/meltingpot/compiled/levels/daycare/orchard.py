"""Daycare's trees and shrubs, and the fruit that grows on them."""

import itertools
from typing import Any

from envs.compiling import compiled
from envs.meltingpot.compiled.component import Component
from envs.meltingpot.compiled.config import ComponentConfig
from envs.meltingpot.compiled.rng import uniform
from envs.meltingpot.compiled.rules import face, piece_at, set_state, teleport
from envs.meltingpot.compiled.world import (
    FLAG,
    INDEX,
    NONE,
    NUMBER,
    Piece,
    Settings,
    World,
    indices,
    record,
)

# The roles that a fruit remembers.
NOBODY, CHILD, PARENT = range(3)

# In the order of Lua's draw.
_KINDS = [(fruit, height) for height in ("Tree", "Shrub") for fruit in ("apple", "banana")]
_KIND_COUNT = len(_KINDS)
# Names: the state of the tree, that of its fruit, and the two words for events.
_KIND = record(indices("tree", "hanging", "fruit", "height"))


class TreeType(Component):
    """Draws what grows in its cell, if anything."""

    settings = {"bare": NUMBER, "chances": (NUMBER, _KIND_COUNT), "states": (INDEX, _KIND_COUNT)}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        weights = config["probabilities"]
        states = [fruit + height for fruit, height in _KINDS]
        total = sum(weights[each] for each in ["empty", *states])
        return {
            "bare": weights["empty"] / total,
            "chances": [weights[each] / total for each in states],
            "states": list(map(config.name, states)),
        }

    @staticmethod
    def start(world: World, tree: Piece, settings: Settings) -> None:
        left = uniform(world.rng) - settings.bare
        kind = NONE
        while left > 0 and kind + 1 < _KIND_COUNT:
            kind += 1
            left -= settings.chances[kind]
        if kind != NONE:
            set_state(world, tree, settings.states[kind])


class FruitType(Component):
    """Grows on the tree in its cell, and again some time after it has been eaten."""

    settings = {
        "kinds": (_KIND, _KIND_COUNT),
        # The words that events have for each role, and for False and True.
        "roles": (INDEX, 3),
        "truths": (INDEX, 2),
        **indices("eaten", "tree_layer", "crown_layer"),
    }
    # `picker` and `dropper` are the roles of the first players who did so.
    piece_fields = {**indices("kind", "home_x", "home_y", "picker", "dropper"), "was_tried": FLAG}
    state_fields = {
        **dict.fromkeys(["is_in_tree", "is_in_shrub", "is_banana"], FLAG),
        # The state that picking it leads to, or NONE.
        "picked": INDEX,
    }

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.appear, 200, state="fruitWait", is_unordered=True)
        delay = config["framesTillAppleRespawn"]
        config.add_updater(cls.regrow, 180, state="fruitEaten", start_frame=delay)
        picked = {f"{fruit}In{height}": config.name(f"{fruit}Picked") for fruit, height in _KINDS}
        for name, state in config.prefab.states.items():
            state["is_in_tree"], state["is_in_shrub"] = map(name.endswith, ("Tree", "Shrub"))
            state["is_banana"] = name.startswith("banana")
            state["picked"] = picked.get(name, NONE)

        def names_of(fruit: str, height: str) -> tuple[int, ...]:
            return tuple(map(config.name, (fruit + height, f"{fruit}In{height}", fruit, height)))

        return {
            "kinds": list(itertools.starmap(names_of, _KINDS)),
            "roles": list(map(config.name, ("nil", "child", "parent"))),
            "truths": list(map(config.name, ("false", "true"))),
            "eaten": config.name("fruitEaten"),
            "tree_layer": config.vocabulary.layers["lowerPhysical"],
            "crown_layer": config.vocabulary.layers["upperPhysical"],
        }

    @staticmethod
    def appear(world: World, fruit: Piece, settings: Settings) -> None:
        tree = piece_at(world, fruit.x, fruit.y, settings.tree_layer)
        if tree == NONE:
            return
        for kind in range(_KIND_COUNT):
            if world.pieces[tree].state == settings.kinds[kind].tree:
                fruit.kind, fruit.home_x, fruit.home_y = kind, fruit.x, fruit.y
                _hang(world, fruit, settings)

    @staticmethod
    def regrow(world: World, fruit: Piece, settings: Settings) -> None:
        _hang(world, fruit, settings)
        teleport(world, fruit, fruit.home_x, fruit.home_y)
        face(world, fruit, 0)


@compiled
def _hang(world: World, fruit: Piece, settings: Settings) -> None:
    set_state(world, fruit, settings.kinds[fruit.kind].hanging)
    fruit.picker = fruit.dropper = NOBODY
    fruit.was_tried = False
