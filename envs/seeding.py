"""Seeds that do not overlap."""

import contextlib
import hashlib
import random
import threading
from collections.abc import Iterator

import numpy as np

_global_random_lock = threading.RLock()


def derive_seed(*parts: object) -> int:
    """Return a seed in [1, 2**31) that depends on every part.

    Counting up from a base seed would make neighbouring workers replay each other's episodes.
    """
    return _hash(parts) % (2**31 - 1) + 1


def episode_seed(seed: int, number: int) -> int:
    """Return the seed of the episode that has this number, from 0, in the series of `seed`.

    Deriving each seed from the one before would fall into a loop of some ten thousand seeds.
    """
    # The first has no number in its hash, so that evaluations keep their published seeds.
    return derive_seed(seed, "episode", number) if number else derive_seed(seed)


def episode_id(seed: int, number: int) -> int:
    """Return an id for that episode. With 53 bits, it is unique in a run and exact in JSON."""
    return _hash((seed, "id", number)) >> 11


@contextlib.contextmanager
def borrowed_global_random() -> Iterator[None]:
    """Let the block seed the `random` module, for code that draws from it. Restore it afterwards.

    Runners can be threads of one process, so only one thread is in such a block at a time.
    """
    with _global_random_lock:
        callers_state = random.getstate()
        try:
            yield
        finally:
            random.setstate(callers_state)


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed Python's and NumPy's global generators for the block, and restore them afterwards."""
    callers_states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(callers_states[0])
        np.random.set_state(callers_states[1])


def _hash(parts: tuple[object, ...]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big")
