"""Draws the sprites that a substrate's config describes, as RGBA pictures of 8×8 pixels."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from envs.meltingpot.pixels import SPRITE

Colour = Sequence[int]
# The picture for each orientation, as the bytes of uint8 [4, 8, 8, 4].
Facings = bytes

INVISIBLE = bytes(4 * SPRITE * SPRITE * 4)


def filled(colour: Colour) -> Facings:
    """Return a sprite of one colour."""
    return _rgba(colour) * (4 * SPRITE * SPRITE)


def from_text(shape: str | Sequence[str], palette: Mapping[str, Colour], rotates: bool) -> Facings:
    """Return the sprite that one text describes, or four texts, one for each orientation."""
    colours = tuple((character, _rgba(colour)) for character, colour in palette.items())
    return _from_text(shape if isinstance(shape, str) else tuple(shape), colours, rotates)


@functools.cache
def _from_text(
    shape: str | tuple[str, ...], colours: tuple[tuple[str, bytes], ...], rotates: bool
) -> Facings:
    if not isinstance(shape, str):
        return np.array([_picture(text, dict(colours)) for text in shape]).tobytes()
    picture = _picture(shape, dict(colours))
    return np.array([np.rot90(picture, -turns if rotates else 0) for turns in range(4)]).tobytes()


def _picture(text: str, colours: Mapping[str, bytes]) -> np.ndarray:
    """Return uint8 [8, 8, 4]. A wider picture, or one of a multiple height, is averaged down."""
    rows = text.lstrip("\n").replace(" ", "").rstrip("\n").split("\n")
    height, width = len(rows), max(map(len, rows))
    if height == width == 1:
        rows, height, width = [rows[0] * SPRITE] * SPRITE, SPRITE, SPRITE
    if height not in (SPRITE, 2 * SPRITE, 4 * SPRITE) or width < SPRITE:
        raise ValueError(f"a sprite has {height}×{width} pixels")
    lines = [b"".join(map(colours.__getitem__, row)).ljust(4 * width, b"\0") for row in rows]
    pixels = np.frombuffer(b"".join(lines), np.uint8)
    # Cut into eighths, any number of columns can be shared out evenly.
    eighths = pixels.reshape(height, width, 4).repeat(SPRITE, axis=1)
    blocks = eighths.reshape(SPRITE, height // SPRITE, SPRITE, width, 4)
    return blocks.mean(axis=(1, 3)).astype(np.uint8)


def _rgba(colour: Colour) -> bytes:
    return bytes([*map(int, colour), 255][:4])
