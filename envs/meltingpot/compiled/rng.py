"""The 64-bit Mersenne Twister, with distributions that use its draws as libstdc++'s do.

DeepMind's engine takes every chance from one such generator, so a single draw more or less would
give another game.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy import uint64

from envs.compiling import compiled, inlined

_WORDS = 312
_HALF = _WORDS // 2
_LOW_31_BITS = uint64(2**31 - 1)
_LOW_32_BITS = uint64(2**32 - 1)

RNG = np.dtype([("used", np.int64), ("words", uint64, _WORDS)], align=True)
# A record of that type.
Rng: TypeAlias = Any


@compiled
def seed_rng(rng: Rng, seed: int) -> None:
    """Start the generator's sequence for a seed."""
    word = uint64(seed)
    for index in range(_WORDS):
        rng.words[index] = word
        word = uint64(6364136223846793005) * (word ^ (word >> uint64(62))) + uint64(index + 1)
    rng.used = _WORDS


@compiled
def _twisted(word: uint64, following: uint64) -> uint64:
    joined = (word & ~_LOW_31_BITS) | (following & _LOW_31_BITS)
    return (joined >> uint64(1)) ^ ((joined & uint64(1)) * uint64(0xB5026F5AA96619E9))


@compiled
def _refill(rng: Rng) -> None:
    words = rng.words
    for index in range(_HALF):
        words[index] = words[index + _HALF] ^ _twisted(words[index], words[index + 1])
    for index in range(_HALF, _WORDS - 1):
        words[index] = words[index - _HALF] ^ _twisted(words[index], words[index + 1])
    words[_WORDS - 1] = words[_HALF - 1] ^ _twisted(words[_WORDS - 1], words[0])
    rng.used -= _WORDS


@inlined
def draw(rng: Rng) -> uint64:
    """Return the next 64 random bits."""
    while rng.used >= _WORDS:
        _refill(rng)
    rng.used += 1
    return _tempered(rng.words[uint64(rng.used - 1)])


@inlined
def _tempered(bits: uint64) -> uint64:
    bits ^= (bits >> uint64(29)) & uint64(0x5555555555555555)
    bits ^= (bits << uint64(17)) & uint64(0x71D67FFFEDA60000)
    bits ^= (bits << uint64(37)) & uint64(0xFFF7EEE000000000)
    return bits ^ (bits >> uint64(43))


@inlined
def uniform(rng: Rng) -> float:
    """Return a number in [0, 1)."""
    return min(float(draw(rng)) * 2.0**-64, 1 - 2.0**-53)


@compiled
def below(rng: Rng, count: int) -> int:
    """Return a whole number in [0, count), for a count below 2³², by Lemire's method."""
    size = uint64(count)
    return int(np.int64(_scaled(_unbiased(rng, size), size)))


@inlined
def _unbiased(rng: Rng, size: uint64) -> uint64:
    """Return the next draw that is fit to be `_scaled` to this size."""
    bits = draw(rng)
    while bits * size < size and bits * size < (uint64(0) - size) % size:
        bits = draw(rng)
    return bits


@inlined
def _scaled(bits: uint64, size: uint64) -> uint64:
    """Return the upper half of the product, for a size below 2³²."""
    low_product = (bits & _LOW_32_BITS) * size
    return ((bits >> uint64(32)) * size + (low_product >> uint64(32))) >> uint64(32)


@compiled
def swap(items: np.ndarray, first: int | uint64, second: int | uint64) -> None:
    """Exchange two of the items."""
    items[first], items[second] = items[second], items[first]


@compiled
def shuffle(rng: Rng, items: np.ndarray) -> None:
    """Shuffle the items in place. Each draw places two of them."""
    is_even = len(items) % 2 == 0
    if len(items) and is_even:
        swap(items, 1, below(rng, 2))
    for index in range(2 if is_even else 1, len(items), 2):
        # This is the `divmod` of a number below both sizes' product, without a slow division.
        size, next_size = uint64(index + 1), uint64(index + 2)
        bits = _unbiased(rng, size * next_size)
        first = _scaled(bits, size)
        swap(items, uint64(index), first)
        swap(items, size, _scaled(bits, size * next_size) - first * next_size)


@inlined
def shuffle_tensor(rng: Rng, items: np.ndarray, first: int, count: int) -> None:
    """Shuffle `count` items from `first` on, as a Lua tensor does: from the last one backwards.

    For a few items, this leaves out `below`'s second tries, which one draw in 10¹⁷ needs.
    """
    while count > 1:
        while rng.used >= _WORDS:
            _refill(rng)
        used = rng.used
        run = min(count - 1, _WORDS - used)
        rng.used += run
        # Unsigned indices spare the test for counting from the end.
        for index in range(run):
            size = uint64(count - index)
            last = uint64(first + count - index - 1)
            other = uint64(first) + _scaled(_tempered(rng.words[uint64(used + index)]), size)
            items[last], items[other] = items[other], items[last]
        count -= run


@compiled
def skip_shuffle(rng: Rng, count: int) -> None:
    """Use up the draws of a `shuffle` of `count` items whose order makes no difference.

    This leaves out `below`'s second tries, which one draw in 10¹³ needs at the most.
    """
    rng.used += count // 2


@compiled
def sample(rng: Rng, items: np.ndarray, count: int) -> None:
    """Move `count` of the items, chosen at random, to the front."""
    if count >= len(items):
        shuffle(rng, items)
        return
    for index in range(count):
        swap(items, index, index + below(rng, len(items) - index))
