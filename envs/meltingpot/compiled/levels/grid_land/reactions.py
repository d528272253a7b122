"""Chemistry's molecules: which reactions there are, and how neighbours take part in one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envs.compiling import compiled
from envs.meltingpot.compiled.component import BASE_LAYERS, Argument, Component
from envs.meltingpot.compiled.config import (
    ComponentConfig,
    NotCompilableError,
    check_limit,
)
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.queries import FOUND, MAX_RADIUS, query_diamond, query_disc
from envs.meltingpot.compiled.rng import below, shuffle_tensor, swap
from envs.meltingpot.compiled.rules import append, emit, items, prefab_of, set_state, state_of
from envs.meltingpot.compiled.world import (
    FLAG,
    INDEX,
    MAX_EVENTS,
    MAX_KEYS,
    NONE,
    Piece,
    Settings,
    World,
    indices,
    list_of,
    record,
)

REACTION = declare_event("reaction", name="name")

_MAX_REACTANTS = 4
_MAX_LAYERS = 3
# Each of the first `size` reactants turns into the product in the same place.
_REACTION = record(
    indices("name", "priority", "size"),
    dict.fromkeys(["reactants", "products"], (INDEX, _MAX_REACTANTS)),
)


class ReactionAlgebra(Component):
    """Lists the reactions. Each has the number that its name has among the level's keys."""

    settings = {"reactions": (_REACTION, MAX_KEYS)}
    scene_fields = {
        "reactions": (_REACTION, MAX_KEYS),
        # How many reactions have each priority, from 1 up.
        "bands": list_of(INDEX, MAX_KEYS),
    }

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        reactions = np.zeros(MAX_KEYS, _REACTION)
        for name, given in config["reactions"].items():
            size = len(given["reactants"])
            check_limit(size, _MAX_REACTANTS, "molecules in one reaction")
            if not given.get("fixedSwapOrder") or given["priority"] not in range(1, MAX_KEYS + 1):
                raise NotCompilableError(f"its reaction {name} has no fixed order or priority")
            entry = reactions[config.vocabulary.keys[name]]
            entry["name"], entry["priority"] = config.name(name), given["priority"]
            entry["size"] = size
            for key in ("reactants", "products"):
                entry[key][:size] = [config.name(each) for each in given[key]]
        return {"reactions": reactions}

    @staticmethod
    def start(world: World, scene: Piece, settings: Settings) -> None:
        bands = world.scene.bands
        for number in items(world.key_order):
            reaction = settings.reactions[number]
            world.scene.reactions[number] = reaction
            bands.size = max(bands.size, reaction.priority)
            bands.items[reaction.priority - 1] += 1


class GlobalMetricTracker(Component):
    """Counts reactions for nobody. `Reactant` logs them."""


class Cell(Component):
    """Holds a molecule as its state, and says how far each kind of molecule reaches."""

    settings = {"layers": (INDEX, _MAX_LAYERS), **indices("layer_count")}
    state_fields = {"reach": INDEX, "reaches_a_diamond": FLAG, "is_immovable": FLAG}
    ignored = ("numCellStates", "statesToProperties")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        usual = {"radius": config["radius"], "queryType": config.get("queryType", "disc")}
        special = config.get("stateSpecificQueryConfig", {})
        for name, state in config.prefab.states.items():
            query = special.get(name, usual)
            check_limit(query["radius"], MAX_RADIUS, "cells between molecules that react")
            state["reach"] = query["radius"]
            state["reaches_a_diamond"] = query["queryType"] == "diamond"
            state["is_immovable"] = "immovables" in state.get("groups", ())
        named = [BASE_LAYERS.index(n) for n in config["interactionLayers"] if n in BASE_LAYERS]
        check_limit(len(named), _MAX_LAYERS, "layers of molecules")
        return {"layers": [*named, *[NONE] * (_MAX_LAYERS - len(named))], "layer_count": len(named)}


class Reactant(Component):
    """By chance, starts the first reaction in its own order for which all reactants are near."""

    settings = {
        "shuffles": Argument("shuffleReactionCheckOrder", "flag", True),
        "has_priorities": Argument("priorityMode", "flag", False),
    }
    piece_fields = {"reaction_order": (np.int8, MAX_KEYS)}
    scene_fields = {
        "found": FOUND,
        "neighbours": list_of(INDEX, _MAX_LAYERS * FOUND["items"].shape[0]),
        # For each reactant, the place in `neighbours` of the molecule that stands for it.
        "matches": (INDEX, _MAX_REACTANTS),
    }

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        for group, rate in config["reactivities"].items():
            config.add_updater(cls.react, 10, group=group, probability=rate, start_frame=1)

    @classmethod
    def check_placed(cls, placed: Sequence[Mapping[str, Any]], players: int) -> None:
        check_limit(len(placed), MAX_EVENTS - players, "molecules that can react at once")

    @staticmethod
    def post_start(world: World, cell: Piece, settings: Settings) -> None:
        count = 0
        for band in range(world.scene.bands.size if settings.has_priorities else 1):
            for number in items(world.key_order):
                if (
                    world.scene.reactions[number].priority == band + 1
                    or not settings.has_priorities
                ):
                    cell.reaction_order[count] = number
                    count += 1

    @staticmethod
    def update(world: World, cell: Piece, settings: Settings) -> None:
        # Each shuffle starts from the last one's order, so none of them can be skipped.
        if not settings.shuffles:
            return
        order = cell.reaction_order
        if settings.has_priorities:
            first = 0
            for size in items(world.scene.bands):
                shuffle_tensor(world.rng, order, first, size)
                first += size
        else:
            count = world.key_order.size
            for index in range(count - 1):
                swap(order, index, index + below(world.rng, count - index))

    @staticmethod
    def react(world: World, cell: Piece, settings: Settings) -> None:
        _find_neighbours(world, cell)
        scene = world.scene
        for position in range(world.key_order.size):
            number = cell.reaction_order[position]
            reaction = scene.reactions[number]
            if _needs(reaction, cell.state) and _match(world, reaction):
                emit(world, REACTION, reaction.name, 0, 0)
                for part in range(reaction.size):
                    other = world.pieces[scene.neighbours.items[scene.matches[part]]]
                    set_state(world, other, prefab_of(world, other).product.activated)
                    other.is_activated = True
                    other.reaction = number
                    other.reactant = reaction.reactants[part]
                    other.product = reaction.products[part]
                return


@compiled
def _find_neighbours(world: World, cell: Piece) -> None:
    """List the molecules within reach that are free to react. The cell may be one of them."""
    settings, state = prefab_of(world, cell).cell, state_of(world, cell)
    found, neighbours = world.scene.found, world.scene.neighbours
    neighbours.size = 0
    for index in range(settings.layer_count):
        if state.reaches_a_diamond:
            query_diamond(world, found, settings.layers[index], cell.x, cell.y, state.reach)
        else:
            query_disc(world, found, settings.layers[index], cell.x, cell.y, state.reach)
        for other in items(found):
            if not is_reacting(world, world.pieces[other]):
                append(neighbours, other)


@compiled
def _needs(reaction: Any, molecule: int) -> bool:
    count = 0
    for part in range(reaction.size):
        count += reaction.reactants[part] == molecule
    return count > 0


@compiled
def _match(world: World, reaction: Any) -> bool:
    """Give each reactant the first neighbour of its kind that is left. Return if all got one."""
    neighbours, matches = world.scene.neighbours, world.scene.matches
    for part in range(reaction.size):
        kind = reaction.reactants[part]
        place = 0
        for earlier in range(part):
            if reaction.reactants[earlier] == kind:
                place = matches[earlier] + 1
        while place < neighbours.size and world.pieces[neighbours.items[place]].state != kind:
            place += 1
        if place == neighbours.size:
            return False
        matches[part] = place
    return True


class Product(Component):
    """Turns a molecule that has flashed for a frame into its product."""

    settings = indices("activated")
    # Whether it has begun a reaction in this frame, or finished one. The others describe that one.
    piece_fields = {
        "is_activated": FLAG,
        "has_reacted": FLAG,
        **indices("reaction", "reactant", "product"),
    }

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        return {"activated": config.name("activated")}

    @staticmethod
    def update(world: World, cell: Piece, settings: Settings) -> None:
        cell.is_activated = False
        cell.has_reacted = cell.state == settings.activated
        if cell.has_reacted:
            set_state(world, cell, cell.product)


@compiled
def is_reacting(world: World, cell: Piece) -> bool:
    """Return whether a molecule is in the middle of a reaction."""
    return cell.is_activated != 0 or cell.state == prefab_of(world, cell).product.activated


REACTIONS = (ReactionAlgebra, GlobalMetricTracker, Cell, Reactant, Product)
