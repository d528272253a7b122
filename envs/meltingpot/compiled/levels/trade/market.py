"""How players offer fruit to those around them, and how offers that match become a trade.

An offer has a number for each fruit: positive for what its player wants, negative for the most
that it gives.
"""

import math
from typing import Any

from envs.compiling import compiled
from envs.meltingpot.compiled.component import Argument, Component
from envs.meltingpot.compiled.config import ComponentConfig, check_limit
from envs.meltingpot.compiled.event_log import FieldKind, declare_event
from envs.meltingpot.compiled.levels.trade.farming import FRUIT_COUNT, FRUITS
from envs.meltingpot.compiled.queries import FOUND, MAX_RADIUS, Found, query_disc
from envs.meltingpot.compiled.rng import below, swap
from envs.meltingpot.compiled.rules import (
    avatar_of,
    emit,
    is_alive,
    is_pressed,
    items,
    player_of,
    prefab_of,
)
from envs.meltingpot.compiled.world import (
    INDEX,
    MAX_PLAYERS,
    NONE,
    Piece,
    Player,
    Settings,
    World,
    indices,
)

_AMOUNTS: dict[str, FieldKind] = {
    f"player_{side}_{what}_item_{fruit}": "number"
    for side in "ab"
    for what in ("offered", "traded")
    for fruit in range(FRUIT_COUNT)
}
TRADE = declare_event(
    "trade",
    item_0="name",
    item_1="name",
    player_a_index="player",
    player_b_index="player",
    **_AMOUNTS,
)

_OFFER = ("int64", FRUIT_COUNT)


class Trading(Component):
    """Keeps an avatar's offer until it makes another, withdraws it, or trades."""

    settings = {
        "radius": Argument("radius", "whole"),
        "controls": (INDEX, FRUIT_COUNT),
        **indices("cancel", "layer"),
    }
    player_fields = {"offer": _OFFER}
    # The actions decide how much can be offered.
    ignored = ("maxOfferQuantity",)

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.require("itemTypes", list(FRUITS))
        check_limit(config["radius"], MAX_RADIUS, "cells as the radius of trade")
        config.add_updater(cls.make_offer, 250, is_unordered=True)
        return {
            "controls": [config.control(f"offer_{fruit}") for fruit in FRUITS],
            "cancel": config.control("offer_cancel"),
            "layer": config.vocabulary.layers["upperPhysical"],
        }

    @staticmethod
    def make_offer(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        for fruit in range(FRUIT_COUNT):
            amount = player.controls[settings.controls[fruit]]
            if amount and is_alive(world, avatar):
                player.offer[fruit] = amount
            if is_pressed(world, avatar, settings.cancel) and is_alive(world, avatar):
                player.offer[fruit] = 0


@compiled
def _is_public(player: Player) -> bool:
    """Return whether a player's offer both takes and gives, and it has what it would give."""
    offer, held = player.offer, player.fruit
    return offer[0] * offer[1] < 0 and offer[0] + held[0] >= 0 and offer[1] + held[1] >= 0


@compiled
def _satisfies(other: Player, player: Player) -> bool:
    """Return whether another's offer is public, and each of the two gives what is asked of it."""
    theirs, own = other.offer, player.offer
    return theirs[0] + own[0] <= 0 and theirs[1] + own[1] <= 0 and _is_public(other)


@compiled
def _outbids(rival: Player, other: Player) -> bool:
    """Return whether an offer asks for less or gives more than another, and is nowhere worse."""
    apples, bananas = rival.offer[0] - other.offer[0], rival.offer[1] - other.offer[1]
    return apples <= 0 and bananas <= 0 and apples + bananas < 0


@compiled
def _find_neighbours(world: World, found: Found, index: int) -> None:
    """Set `found` to the indices of the other players within a player's radius, in Lua's order."""
    avatar = avatar_of(world, index)
    settings = prefab_of(world, avatar).trading
    query_disc(world, found, settings.layer, avatar.x, avatar.y, settings.radius)
    count = 0
    for piece in items(found):
        other = world.pieces[piece].player
        if other != NONE and other != index:
            found.items[count] = other
            count += 1
    found.size = count


@compiled
def _accepts(world: World, neighbours: Found, index: int, other: int) -> bool:
    """Return whether another is among a player's neighbours with one of the best offers for it."""
    player, bidder = world.players[index], world.players[other]
    if not _satisfies(bidder, player):
        return False
    is_near = False
    for each in items(neighbours):
        is_near |= each == other
        if _satisfies(world.players[each], player) and _outbids(world.players[each], bidder):
            return False
    return is_near


class TradeManager(Component):
    """Lets the players, in random order, each trade with a neighbour if both accept the other."""

    settings = {"names": (INDEX, FRUIT_COUNT)}
    scene_fields = {"traders": (INDEX, MAX_PLAYERS), "neighbours": FOUND, "their_neighbours": FOUND}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.match, 2)
        return {"names": [config.name(fruit) for fruit in FRUITS]}

    @staticmethod
    def match(world: World, scene: Piece, settings: Settings) -> None:
        count, traders = world.level.player_count, world.scene.traders
        for index in range(count):
            traders[index] = index
        for index in range(count - 1):
            swap(traders, index, index + below(world.rng, count - index))
        for index in range(count):
            if _is_public(world.players[traders[index]]):
                _seek_trade(world, settings, traders[index])


@compiled
def _seek_trade(world: World, settings: Settings, index: int) -> None:
    neighbours, theirs = world.scene.neighbours, world.scene.their_neighbours
    _find_neighbours(world, neighbours, index)
    for other in items(neighbours):
        if _accepts(world, neighbours, index, other):
            _find_neighbours(world, theirs, other)
            if _accepts(world, theirs, other, index):
                _trade(world, settings, other, index)
                return


@compiled
def _trade(world: World, settings: Settings, first: int, second: int) -> None:
    """Give each of two players what it asks for, and withdraw their offers."""
    one, other = world.players[first], world.players[second]
    values = emit(world, TRADE, settings.names[0], settings.names[1], first).values
    values[3] = second
    for fruit in range(FRUIT_COUNT):
        gain = max(one.offer[fruit], 0) - max(other.offer[fruit], 0)
        one.fruit[fruit] += gain
        other.fruit[fruit] -= gain
        values[4 + fruit], values[6 + fruit] = one.offer[fruit], gain
        values[8 + fruit], values[10 + fruit] = other.offer[fruit], -gain
        one.offer[fruit] = other.offer[fruit] = 0


class InventoryObserver(Component):
    """Shows a player its fruit."""

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.require("order", list(FRUITS))
        config.prefab.observations["INVENTORY"] = "fruit"


class MyOfferObserver(Component):
    """Shows a player its own offer, if that is public."""

    player_fields = {"public_offer": _OFFER}

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.require("order", list(FRUITS))
        config.prefab.observations["MY_OFFER"] = "public_offer"

    @staticmethod
    def observe(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        for fruit in range(FRUIT_COUNT):
            player.public_offer[fruit] = player.offer[fruit] * _is_public(player)


class AllOffersObserver(Component):
    """Shows a player its neighbours' public offers, one after another."""

    player_fields = {"offers": ("int64", FRUIT_COUNT * math.ceil(math.pi * MAX_RADIUS**2))}

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.require("order", list(FRUITS))
        if config.get("flatten", False):
            config.prefab.observations["OFFERS"] = "offers"

    @staticmethod
    def observe(world: World, avatar: Piece, settings: Settings) -> None:
        offers, neighbours = player_of(world, avatar).offers, world.scene.neighbours
        for place in range(FRUIT_COUNT * world.level.player_count):
            offers[place] = 0
        _find_neighbours(world, neighbours, avatar.player)
        for place, each in enumerate(items(neighbours)):
            other = world.players[each]
            for fruit in range(FRUIT_COUNT):
                offers[FRUIT_COUNT * place + fruit] = other.offer[fruit] * _is_public(other)


MARKET = (Trading, TradeManager, InventoryObserver, MyOfferObserver, AllOffersObserver)
