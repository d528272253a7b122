"""One of a behaviour's sensors: its space, and its observations as arrays."""

import math
import re
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from envs.unity import pngs, schema
from envs.unity.errors import MalformedError

# An axis's properties, as Unity lists them for a picture.
_CHANNELS_FIRST, _CHANNELS_LAST = (1, 2, 2), (2, 2, 1)
_FIRST_PACKAGE_WITH_CHANNELS_FIRST = 3
# These packages name the channels first in a shape, but write an image's floats with them last.
_MISORDERED = re.compile(r"3\.|4\.0\.0(?!\d)")
_MOST_FILES_PER_FRAME = 100
# Unity's own names for a Grid Sensor.
_GRID = re.compile(r"GridSensor|-OneHot$")


class Sensor:
    """The decoder of one sensor. Images are [height, width, channels], whatever the game sends.

    A PNG is uint8, unless planes are averaged: then it is float32 from 0 to 1, which loses nothing.
    """

    def __init__(self, first: Any, index: int, package: str) -> None:
        """Take the layout from a first observation. `package` is the game's ML-Agents version."""
        self.name: str = first.name or f"number {index}"
        self._wire_shape = tuple(first.shape)
        self._compression = first.compression
        is_png = first.compression == schema.PNG
        if (
            not self._wire_shape
            or min(self._wire_shape) < 0
            or first.compression not in (0, schema.PNG)
            or (is_png and len(self._wire_shape) != 3)
        ):
            raise MalformedError(
                f"the shape {list(first.shape)} with the compression {first.compression}"
            )
        files = pngs.split_files(first.pngs) if is_png else []
        self._is_transposed = len(self._wire_shape) == 3 and _has_channels_first(
            first, pngs.size_of(files[0]) if files else None, package
        )
        self.shape = self._wire_shape
        if self._is_transposed:
            self.shape = (*self._wire_shape[1:], self._wire_shape[0])
        self._floats_need_transposing = self._is_transposed and not _MISORDERED.match(package)
        self._planes = 3 * len(files)
        if (mapped := len(first.channel_mapping)) % 3 == 0 and files:
            self._planes = max(self._planes, min(mapped, _MOST_FILES_PER_FRAME * self._planes))
        self._sources = (
            pngs.channel_sources(first.channel_mapping, self._planes, self.shape[2])
            if files
            else []
        )
        if _GRID.search(self.name):
            # A grid with one tag fills only the red plane, where a grey camera fills all three.
            self._sources = [sources[:1] * len(sources) for sources in self._sources]
        self.decode([first])  # A false shape must not get as far as a space of that size.
        self.space = self._make_space()

    @property
    def is_picture(self) -> bool:
        """Whether the observations are images."""
        return len(self.shape) == 3

    def decode(self, observations: Sequence[Any]) -> np.ndarray:
        """Return `Observation` messages as one array of [len(observations), *shape]."""
        if self._compression == schema.PNG:
            return self._decode_pngs(observations)
        size = 4 * math.prod(self.shape)
        pieces = [observation.floats.packed for observation in observations]
        for piece in pieces:
            if len(piece) != size:
                shape = list(self._wire_shape)
                raise MalformedError(f"{len(piece) / 4:g} numbers for the shape {shape}")
        values = np.frombuffer(bytearray().join(pieces), "<f4")
        if not np.isfinite(values).all():
            raise MalformedError("NaN or infinity")
        if not self._floats_need_transposing:
            return values.reshape(len(pieces), *self.shape)
        values = values.reshape(len(pieces), *self._wire_shape)
        return np.ascontiguousarray(values.transpose(0, 2, 3, 1))

    def _decode_pngs(self, observations: Sequence[Any]) -> np.ndarray:
        planes = np.stack(
            [pngs.decode_planes(each.pngs, self.shape[:2], self._planes) for each in observations]
        )
        if self._averages:
            means = [planes[..., sources].mean(3, np.float32) for sources in self._sources]
            return np.stack(means, axis=3) / np.float32(255)
        order = [source for (source,) in self._sources]
        return planes if order == list(range(self._planes)) else planes.take(order, axis=3)

    @property
    def _averages(self) -> bool:
        return any(len(sources) > 1 for sources in self._sources)

    def _make_space(self) -> gym.spaces.Box:
        if self._compression != schema.PNG:
            return gym.spaces.Box(-np.inf, np.inf, self.shape)
        if self._averages:
            return gym.spaces.Box(0, 1, self.shape)
        return gym.spaces.Box(0, 255, self.shape, np.uint8)


def _has_channels_first(first: Any, png_size: tuple[int, int] | None, package: str) -> bool:
    """Return whether the game sends an image as [channels, height, width].

    The order changed in package 3.0, with no change of the protocol's version.
    """
    if (properties := tuple(first.axis_properties)) in (_CHANNELS_FIRST, _CHANNELS_LAST):
        return properties == _CHANNELS_FIRST
    shape = tuple(first.shape)
    if (shape[1:] == png_size) != (shape[:2] == png_size):
        return shape[1:] == png_size
    major = package.partition(".")[0][:9]
    return major.isdecimal() and int(major) >= _FIRST_PACKAGE_WITH_CHANNELS_FIRST
