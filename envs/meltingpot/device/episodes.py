"""Works out on a device what an episode's number decides, so that a start needs no host.

These are the very seeds and draws that Python gets from `hashlib`, `numpy.random` and `random`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy import uint64

from envs.compiling import compiled
from envs.errors import EnvSetupError
from envs.seeding import episode_seed

# The Mersenne Twister of 32 bits.
_WORDS, _AHEAD = 624, 397
_MASK = 2**32 - 1
# BLAKE2b hashes this many bytes at once, and a number has up to 19 digits.
_BLOCK = 128
_LONGEST_PREFIX = _BLOCK - 20
_STARTING_WORDS = np.array(
    [
        *(0x6A09E667F3BCC908, 0xBB67AE8584CAA73B, 0x3C6EF372FE94F82B, 0xA54FF53A5F1D36F1),
        *(0x510E527FADE682D1, 0x9B05688C2B3E6C1F, 0x1F83D9ABFB41BD6B, 0x5BE0CD19137E2179),
    ],
    uint64,
)
# For each round, the order of the message's words, as hexadecimal digits.
_SCHEDULE = np.array(
    [
        *(0x0123456789ABCDEF, 0xEA489FD61C02B753, 0xB8C052FDAE367194, 0x7931DCBE265A40F8),
        *(0x905724AFE1BC683D, 0x2C6A0B834D75FE19, 0xC51FED4A0763928B, 0xDB7EC13950F4862A),
        *(0x6FE9B308C2D714A5, 0xA2847615FB9E3CD0),
    ],
    uint64,
)
# No key, and a digest of 8 bytes.
_PARAMETERS = uint64(0x01010008)
_ZERO, _OPEN, _COMMA, _CLOSE = b"0(,)"


class Series(NamedTuple):
    """The episodes of a seed. Of N games, game g plays those numbered g, g + N, g + 2N and so on.

    So they do not depend on when each is started. All but the first two are for each game.
    """

    # What `derive_seed` hashes before an episode's number: its length, and then its bytes.
    prefix: np.ndarray
    # Those of `Substrate.draw_bounds`.
    bounds: np.ndarray
    # The number and the seed of the episode that is to be started next.
    numbers: np.ndarray
    next_seeds: np.ndarray
    # For the one that was last prepared: the two seeds of `frame.play`, and its `_draw_number`.
    play_seeds: np.ndarray
    draws: np.ndarray
    scratch: np.ndarray

    @classmethod
    def empty(cls, games: int, bounds: tuple[int, ...], device: torch.device) -> Self:
        """Return a series of tensors, which has yet to `begin`."""
        shapes = [(games,), (games,), (games, 2), (games,), (games, _WORDS)]
        tensors: list = [
            torch.zeros(_BLOCK, dtype=torch.int64),
            torch.tensor(bounds, dtype=torch.int64),
            *(torch.zeros(shape, dtype=torch.int64) for shape in shapes),
        ]
        return cls(*(each.to(device) for each in tensors))


def begin(series: Series, seed: int, played: Sequence[int] = ()) -> None:
    """Set a series of tensors to a seed's first episodes, or those after each game's `played`."""
    prefix = repr((seed, "episode", 0)).removesuffix("0)").encode()
    if len(prefix) > _LONGEST_PREFIX:
        raise EnvSetupError("On a GPU, a seed can have at most 90 digits.")
    count = len(series.numbers)
    numbers = [game + count * before for game, before in enumerate(played or [0] * count)]
    series.prefix[: 1 + len(prefix)] = torch.tensor([len(prefix), *prefix])
    series.numbers[:] = torch.tensor(numbers)
    series.next_seeds[:] = torch.tensor([episode_seed(seed, number) for number in numbers])


@compiled
def prepare(game: int, series: Series, is_due: np.ndarray) -> None:
    """If a game `is_due` [games], work out its next episode, and move on to the one after that."""
    if not is_due[game]:
        return
    scratch = series.scratch[game]
    # This is `env_seed`.
    length = _write_number(scratch, _write(scratch, 0, _OPEN), series.next_seeds[game])
    seed = _derived_seed(scratch, _write(scratch, _write(scratch, length, _COMMA), _CLOSE))
    series.play_seeds[game, 0] = seed
    # This is NumPy's `RandomState(seed).randint(0, 2**31)`.
    _seed_twister(scratch, seed)
    series.play_seeds[game, 1] = _output(scratch, 0) & 2**31 - 1
    if len(series.bounds):
        series.draws[game] = _draw_number(scratch, seed, series.bounds)
    # This is `episode_seed`.
    series.numbers[game] += len(series.numbers)
    for place in range(series.prefix[0]):
        _write(scratch, place, series.prefix[1 + place])
    length = _write_number(scratch, series.prefix[0], series.numbers[game])
    series.next_seeds[game] = _derived_seed(scratch, _write(scratch, length, _CLOSE))


@compiled
def _write(message: np.ndarray, place: int, byte: int) -> int:
    """Add a byte to a message of little-endian words, and return its length."""
    earlier = message[place >> 3] if place & 7 else 0
    message[place >> 3] = earlier | byte << 8 * (place & 7)
    return place + 1


@compiled
def _write_number(message: np.ndarray, place: int, number: int) -> int:
    power = 1
    while power <= number // 10:
        power *= 10
    while power:
        place = _write(message, place, _ZERO + number // power % 10)
        power //= 10
    return place


@compiled
def _derived_seed(words: np.ndarray, length: int) -> int:
    """Return `derive_seed` for the message in the first 16 words. The next 16 are BLAKE2b's."""
    for index in range(length + 7 >> 3, 16):
        words[index] = 0
    for index in range(16):
        words[16 + index] = _STARTING_WORDS[index & 7]
    words[16] = first = _STARTING_WORDS[0] ^ _PARAMETERS
    words[28] ^= length
    words[30] = ~words[30]
    for turn in range(12):
        # The four columns of a square of words are mixed, and then its diagonals.
        for line in range(8):
            slant = line >> 2
            a, b = 16 + (line & 3), 20 + (line + slant & 3)
            c, d = 24 + (line + 2 * slant & 3), 28 + (line + 3 * slant & 3)
            for half in range(2):
                chosen = _SCHEDULE[turn % 10] >> uint64(60 - 8 * line - 4 * half) & uint64(15)
                words[a] = uint64(words[a]) + uint64(words[b]) + uint64(words[chosen])
                words[d] = _rotated(words[d] ^ words[a], 16 if half else 32)
                words[c] = uint64(words[c]) + uint64(words[d])
                words[b] = _rotated(words[b] ^ words[c], 63 if half else 24)
    digest, remainder = np.int64(first) ^ words[16] ^ words[24], 0
    for place in range(8):
        remainder = (remainder << 8 | digest >> 8 * place & 255) % (2**31 - 1)
    return remainder + 1


@compiled
def _rotated(word: int, places: int) -> uint64:
    return uint64(word) >> uint64(places) | uint64(word) << uint64(64 - places)


@compiled
def _seed_twister(state: np.ndarray, seed: int) -> None:
    state[0] = seed
    for index in range(1, _WORDS):
        state[index] = 1812433253 * (state[index - 1] ^ state[index - 1] >> 30) + index & _MASK


@compiled
def _output(state: np.ndarray, number: int) -> int:
    """Return one of the first 227 outputs of a twister that has just been seeded."""
    joined = state[number] & 2**31 | state[number + 1] & 2**31 - 1
    bits = state[number + _AHEAD] ^ joined >> 1 ^ (joined & 1) * 0x9908B0DF
    bits ^= bits >> 11
    bits ^= bits << 7 & 0x9D2C5680
    bits ^= bits << 15 & 0xEFC60000
    return bits ^ bits >> 18


@compiled
def _draw_number(state: np.ndarray, seed: int, bounds: np.ndarray) -> int:
    """Return what `random.Random(seed).randrange` gives for the bounds, as digits of a number."""
    _seed_twister(state, 19650218)
    index = 1
    for step in range(2 * _WORDS - 1):
        spread = state[index - 1] ^ state[index - 1] >> 30
        if step < _WORDS:
            state[index] = (state[index] ^ spread * 1664525) + seed & _MASK
        else:
            state[index] = (state[index] ^ spread * 1566083941) - index & _MASK
        index += 1
        if index == _WORDS:
            state[0], index = state[_WORDS - 1], 1
    state[0] = 2**31
    number = used = 0
    for bound in bounds:
        unwanted = 32
        while bound >> 32 - unwanted:
            unwanted -= 1
        while _output(state, used) >> unwanted >= bound:
            used += 1
        number = number * bound + (_output(state, used) >> unwanted)
        used += 1
    return number
