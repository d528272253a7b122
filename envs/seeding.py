"""Seeds that do not overlap."""

import hashlib


def derive_seed(*parts: object) -> int:
    """Return a seed in [1, 2**31) that depends on every part.

    Counting up from a base seed would make neighbouring workers replay each other's episodes.
    """
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") % (2**31 - 1) + 1
