"""The order in which `lua/ordered_pairs.lua` visits a table's keys in one episode.

It decides the order of the avatars' creation, of updaters with equal priority, and of beam layers.
"""

from collections.abc import Callable

_MASK = 2**32 - 1


def key_rank(seed: int) -> Callable[[str], tuple[int, int]]:
    """Return the sort key of a table's string keys in the episode that has this seed."""
    salt = _mix(seed & _MASK)

    def rank(key: str) -> tuple[int, int]:
        high = salt
        low = 0
        for byte in key.encode():
            high = (high ^ (high >> 15) ^ byte) * 0x9E377 & _MASK
            low = (low * 31 + byte) & 0xFFFFF
        # Lua's numbers are signed, which puts the upper half of the hashes first.
        return _mix(_mix(high) ^ salt) ^ 2**31, low

    return rank


def _mix(bits: int) -> int:
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D & _MASK
    bits = (bits ^ (bits >> 15)) * 0x046CA68B & _MASK
    return bits ^ (bits >> 16)
