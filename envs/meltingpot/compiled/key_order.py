"""The order in which `lua/ordered_pairs.lua` visits a table's keys in one episode.

It decides the order of the avatars' creation, of updaters with equal priority, and of beam layers.
"""

from typing import Any

from envs.compiling import compiled
from envs.meltingpot.compiled.intrinsics import items
from envs.meltingpot.compiled.rules import append
from envs.meltingpot.compiled.world import NONE, World

_MASK = 2**32 - 1


@compiled
def write_orders(world: World, seed: int) -> None:
    """Fill in those lists of a world whose order depends on the episode's seed."""
    level = world.level
    salt = _mix(seed & _MASK)
    start = 0
    for text in range(level.text_ends.size):
        high, low = salt, 0
        for place in range(start, level.text_ends.items[text]):
            byte = level.letters[place]
            high = (high ^ (high >> 15) ^ byte) * 0x9E377 & _MASK
            low = (low * 31 + byte) & 0xFFFFF
        # Lua's numbers are signed, which puts the upper half of the hashes first.
        world.ranks[text] = (_mix(_mix(high) ^ salt) ^ 2**31) << 20 | low
        start = level.text_ends.items[text] + 0
    _arrange(world, level.orders.updaters, world.updater_order)
    _arrange(world, level.orders.keys, world.key_order)
    _arrange(world, level.orders.players, world.player_order)
    _arrange(world, level.orders.spawn_groups, world.spawn_group_order)
    _arrange(world, level.orders.layers, world.screen.layers)


@compiled
def _mix(bits: int) -> int:
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D & _MASK
    bits = (bits ^ (bits >> 15)) * 0x046CA68B & _MASK
    return bits ^ (bits >> 16)


@compiled
def _arrange(world: World, entries: Any, order: Any) -> None:
    """List the values of some `ENTRY`s by their rank. A value is listed only the first time."""
    order.size = 0
    while True:
        value, lowest = NONE, 2**63 - 1
        for entry in items(entries):
            rank = _rank(world, entry)
            if rank < lowest and not _holds(order, entry.value):
                value, lowest = entry.value + 0, rank
        if value == NONE:
            return
        append(order, value)


@compiled
def _rank(world: World, entry: Any) -> int:
    number = 0
    for rival in range(entry.first_rival, entry.first_rival + entry.rivals):
        number += world.ranks[rival] < world.ranks[entry.own]
    return (entry.band + 0) << 52 | world.ranks[entry.text + number]


@compiled
def _holds(order: Any, value: int) -> bool:
    count = 0
    for each in items(order):
        count += each == value
    return count > 0
