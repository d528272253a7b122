"""Cooking: players carry tomatoes to a pot, and the soup on a dish to the delivery counter."""

from typing import Any

import numpy as np

from envs.compiling import compiled
from envs.meltingpot.compiled import sprites
from envs.meltingpot.compiled.component import Argument, Component, Level
from envs.meltingpot.compiled.components import COMMON
from envs.meltingpot.compiled.components.avatar import (
    add_reward,
    attach,
    avatar_argument,
)
from envs.meltingpot.compiled.components.zapping import (
    BEAM_SETTINGS,
    fire_if_cool,
)
from envs.meltingpot.compiled.config import ComponentConfig, check_limit
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.rng import shuffle
from envs.meltingpot.compiled.rules import (
    avatar_of,
    emit,
    items,
    piece_at,
    player_of,
    prefab_of,
    set_state,
    show_state,
    state_of,
    state_row,
)
from envs.meltingpot.compiled.world import (
    FLAG,
    INDEX,
    NONE,
    NUMBER,
    Piece,
    Settings,
    World,
    indices,
)

DELIVERED = declare_event(
    "receiver_accepted_item", player_index="player", receiver="name", item="name"
)
DROPPED = declare_event("item_dropped_into_pot", player_index="player", pot="name", item="name")
COLLECTED = declare_event(
    "cooked_food_collected_from_pot", player_index="player", pot="name", cooked_item="name"
)

_CARRIED = "_offset"
_POT_SIZE = 3
# A pot's contents are a number with one digit in this base for each ingredient, from the first on.
_BASE = 4
_BAR_STEPS = 10


class InteractBeam(Component):
    """Reaches for whatever is in front of the avatar."""

    settings = {**BEAM_SETTINGS, **indices("length", "radius")}
    player_fields = {"interact_timer": NUMBER}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.interact, 140)
        name = f"interact_{avatar_argument(config, 'index')}"
        look = sprites.from_text(config["shapes"][0], config["palettes"][0], rotates=False)
        hit = config.add_beam(name, name, name, look, is_touch=True)
        return {"hit": hit, "control": config.control("interact"), "length": 1}

    @staticmethod
    def interact(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        player.interact_timer = fire_if_cool(world, avatar, settings, player.interact_timer)


class AvatarCumulants(Component):
    """In Lua, this keeps statistics that nothing observes."""


class Inventory(Component):
    """A piece whose state is the item that lies on a counter, or that an avatar carries."""

    settings = {
        "first_state": Argument("emptyState", "name"),
        **indices("player", "holder_layer", "empty"),
    }
    # On an avatar or a counter: the piece that has this component.
    piece_fields = indices("inventory")
    # The item that a state shows, and the state that shows it in an avatar's hands.
    state_fields = indices("item", "carried_state")
    ignored = ("waitState",)

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        for name, state in config.prefab.states.items():
            state["item"] = config.name(name.removesuffix(_CARRIED))
            state["carried_state"] = config.name(name + _CARRIED)
        return {
            "player": max(NONE, config["playerIndex"] - 1),
            "holder_layer": config.vocabulary.layers["upperPhysical"],
            "empty": config.name("empty"),
        }

    @staticmethod
    def post_start(world: World, inventory: Piece, settings: Settings) -> None:
        if settings.player != NONE:
            attach(world, inventory, settings.player, settings.first_state)
            avatar_of(world, settings.player).inventory = inventory.id
            return
        set_state(world, inventory, settings.first_state)
        counter = world.pieces[piece_at(world, inventory.x, inventory.y, settings.holder_layer)]
        counter.inventory = inventory.id
        _give(world, counter, prefab_of(world, counter).container.first_item)


@compiled
def _held_by(world: World, holder: Piece) -> int:
    """Return the item that an avatar or a counter holds, or NONE."""
    inventory = world.pieces[holder.inventory]
    item = state_of(world, inventory).item
    return NONE if item == prefab_of(world, inventory).inventory.empty else item


@compiled
def _give(world: World, holder: Piece, item: int) -> None:
    """Let an avatar or a counter hold an item, or NONE."""
    inventory = world.pieces[holder.inventory]
    state = prefab_of(world, inventory).inventory.empty if item == NONE else item
    if holder.player != NONE:
        state = world.level.states[state_row(world, inventory, state)].carried_state
    set_state(world, inventory, state)


class Container(Component):
    """A counter on which one item can lie, or a dispenser that never runs out."""

    settings = {
        "first_item": Argument("startingItem", "name", "empty"),
        "is_endless": Argument("infinite", "flag", False),
    }
    piece_fields = {"used_in": np.int32}
    ignored = ("reward",)

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.add_updater(None, 140)

    @staticmethod
    def on_hit(world: World, counter: Piece, settings: Settings, cook: Piece, hit: int) -> bool:
        if counter.used_in == world.frame:
            return False
        counter.used_in = world.frame
        lying, carried = _held_by(world, counter), _held_by(world, cook)
        if (lying == NONE) != (carried == NONE):
            _give(world, cook, lying)
            if lying == NONE or not settings.is_endless:
                _give(world, counter, carried)
        return False


class Receiver(Component):
    """Takes the finished item, and pays the cook or everyone."""

    settings = {
        "item": Argument("acceptedItems", "name", "onion"),
        "reward": Argument("reward", default=0),
        "pays_all": Argument("globalReward", "flag", False),
        **indices("name", "players"),
    }

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        return {"name": config.name(cls.__name__), "players": config.vocabulary.groups["players"]}

    @staticmethod
    def on_hit(world: World, _: Piece, settings: Settings, cook: Piece, hit: int) -> bool:
        if _held_by(world, cook) != settings.item:
            return False
        if settings.pays_all:
            avatars = items(world.groups[settings.players])
            shuffle(world.rng, avatars)
            for avatar in avatars:
                add_reward(world, world.pieces[avatar], settings.reward)
        else:
            add_reward(world, cook, settings.reward)
        _give(world, cook, NONE)
        emit(world, DELIVERED, cook.player, settings.name, settings.item)
        return False


class CookingPot(Component):
    """Cooks three ingredients into a soup, which a cook collects with a dish."""

    settings = {
        "reward": Argument("reward", default=0),
        "time": Argument("cookingTime", default=20),
        "ingredients": (INDEX, _BASE - 1),
        # The state that shows each of the possible contents.
        "looks": (INDEX, _BASE**_POT_SIZE),
        **indices("cooked", "name", "dish", "soup"),
    }
    piece_fields = {**indices("contents", "fill"), "time_cooked": np.int32, "is_cooked": FLAG}
    ignored = ("yieldedItems",)

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        def state_with(text: str) -> int:
            states = (state for state in config["customStateNames"] if text in state)
            return next(map(config.name, states), NONE)

        config.add_updater(cls.simmer, 140, is_unordered=True)
        accepted = list(config.get("acceptedItems", ("onion", "tomato")))
        check_limit(len(accepted), _BASE - 1, "ingredients")
        digits = ["empty", *accepted, *["-"] * _BASE]
        looks = [
            state_with(
                "_".join(digits[number // _BASE**place % _BASE] for place in range(_POT_SIZE))
            )
            for number in range(_BASE**_POT_SIZE)
        ]
        return {
            "ingredients": list(map(config.name, digits[1:_BASE])),
            "looks": looks,
            "cooked": state_with("cooked"),
            **{key: config.name(key) for key in ("dish", "soup")},
            "name": config.name(cls.__name__),
        }

    @staticmethod
    def on_hit(world: World, pot: Piece, settings: Settings, cook: Piece, hit: int) -> bool:
        item = _held_by(world, cook)
        digit = 0
        for index, ingredient in enumerate(settings.ingredients):
            if item == ingredient:
                digit = index + 1
        if digit and pot.fill < _POT_SIZE:
            pot.contents += digit * _BASE**pot.fill
            pot.fill += 1
            add_reward(world, cook, settings.reward)
            _give(world, cook, NONE)
            emit(world, DROPPED, cook.player, settings.name, item)
        elif item == settings.dish and pot.is_cooked:
            pot.contents = pot.fill = pot.time_cooked = 0
            pot.is_cooked = False
            add_reward(world, cook, settings.reward)
            _give(world, cook, settings.soup)
            emit(world, COLLECTED, cook.player, settings.name, settings.soup)
        if not pot.is_cooked:
            set_state(world, pot, settings.looks[pot.contents])
        return False

    @staticmethod
    def simmer(world: World, pot: Piece, settings: Settings) -> None:
        if pot.fill == _POT_SIZE and not pot.is_cooked:
            if pot.time_cooked == settings.time:
                pot.is_cooked = True
                set_state(world, pot, settings.cooked)
            pot.time_cooked += 1


class LoadingBarVisualiser(Component):
    """Shows how long the pot beneath it has cooked."""

    settings = {
        "time": Argument("totalTime", default=10),
        "looks": (INDEX, _BAR_STEPS + 2),
        **indices("pot_layer"),
    }

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.show, 140, is_unordered=True)
        looks = [*map(config.name, config["customStateNames"]), NONE]
        return {"looks": looks, "pot_layer": config.vocabulary.layers["upperPhysical"]}

    @staticmethod
    def show(world: World, bar: Piece, settings: Settings) -> None:
        pot = world.pieces[piece_at(world, bar.x, bar.y, settings.pot_layer)]
        progress = int(pot.time_cooked / (settings.time / _BAR_STEPS))
        show_state(world, bar, settings.looks[min(progress, _BAR_STEPS + 1)])


LEVEL = Level(
    [
        *(*COMMON, InteractBeam, AvatarCumulants, Inventory),
        *(Container, Receiver, CookingPot, LoadingBarVisualiser),
    ]
)
