"""Finds where each sequence of images first shows each colour."""

import numpy as np

from envs.compiling import Kernel

# Colours are counted in so many buckets. A view of tiles has only a few hundred colours in all.
BUCKETS = 2**16
# A colour times this, without its lowest bits, gives its bucket.
SCATTER, DROPPED_BITS = 2654435761, 13


def _first_sightings(
    pixels: np.ndarray, sequences: np.ndarray, seen_in: np.ndarray, out: np.ndarray
) -> int:
    """Write (row, bucket) into `out` [room, 2] for each colour that is new to its sequence.

    `pixels` is uint8 [rows, pixels, channels], `sequences` [rows] is sorted, and `seen_in`
    [BUCKETS] holds -1. Return the number of pairs, which may be more than there was room for.
    """
    count = 0
    for row in range(len(pixels)):
        for pixel in range(pixels.shape[1]):
            colour = 0
            for channel in range(pixels.shape[2]):
                colour = (colour * 256 + pixels[row, pixel, channel]) % 2**31
            bucket = (colour * SCATTER >> DROPPED_BITS) % BUCKETS
            if seen_in[bucket] != sequences[row]:
                seen_in[bucket] = sequences[row]
                if count < len(out):
                    out[count, 0] = row
                    out[count, 1] = bucket
                count += 1
    return count


_kernel = Kernel(_first_sightings)


def first_sightings(images: np.ndarray, sequences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and the bucket of each colour where it first appears in a sequence.

    `images` is uint8 [rows, height, width, channels], and `sequences` [rows] is sorted.
    """
    pixels = np.require(images.reshape(len(images), -1, images.shape[-1]), None, ["C", "W"])
    sequences = np.array(sequences, np.int64)
    if sequences.shape != (len(images),):
        raise ValueError(f"{len(images)} images cannot have the sequences {sequences.shape}.")
    room = len(images)
    while True:
        out = np.empty((room, 2), np.int64)
        if (count := _kernel(pixels, sequences, np.full(BUCKETS, -1), out)) <= room:
            return out[:count, 0], out[:count, 1]
        room = count
