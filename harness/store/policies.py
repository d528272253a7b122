"""`policies/<policy>/`: a description, and the latest and best weights."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from harness.errors import InputError
from harness.metrics.episodes import RETURN
from harness.spec.blocks.criteria import ELO
from harness.store import formats, remote, soundness
from harness.store.checkpoints import EXPERIENCE, Checkpoints, name_of
from harness.store.formats import ArrayFile, Arrays, DamagedError
from harness.store.storage import Storage

DESCRIPTION = "policy.json"
# Ends the name of the array that has a packed matrix's unit for each row.
_UNIT = "/unit"
_REMEDY = "Copy it again from its source, or resume its run, which rewrites it from a checkpoint."


class PolicyFiles:
    """One policy's folder. In its methods, `which` is "latest" or "best"."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def has_weights(self, which: str) -> bool:
        """Return whether these weights have been saved."""
        return self.storage.exists(f"{which}.safetensors")

    def write_description(self, description: Mapping[str, Any]) -> None:
        """Write policy.json, which describes the network and the spaces."""
        self.storage.write(DESCRIPTION, formats.encode_json(description))

    def write_weights(self, which: str, weights: ArrayFile) -> None:
        """Replace these weights atomically."""
        content = formats.encode_arrays(weights.arrays, weights.notes)
        self.storage.write(f"{which}.safetensors", content)

    def read_description(self) -> dict[str, Any]:
        """Return the contents of policy.json. Raise `InputError` if it is missing or damaged."""
        if not self.storage.exists(DESCRIPTION):
            raise InputError(
                f"{self.storage.root} holds no policy. Name a folder inside a run's `policies`."
            )
        return formats.decode_json(self.storage.read(DESCRIPTION), self.storage.root / DESCRIPTION)

    def read_weights(self, which: str) -> ArrayFile:
        """Return these weights, or those of the run's checkpoint at so many env steps.

        Raise `InputError` if they are missing or damaged.
        """
        if which.isdecimal():
            return ArrayFile(self._in("checkpoints", int(which))[0], {"env_steps": int(which)})
        name = f"{which}.safetensors"
        path = self.storage.root / name
        try:
            weights = _unpacked(formats.decode_arrays(self.storage.read(name), path))
            problem = soundness.non_finite(weights.arrays)
            if problem or (not weights.is_verified and (problem := self._unseen_damage(weights))):
                raise DamagedError(path, problem)
        except DamagedError as error:
            error.args = (f"{error} {_REMEDY}",)
            raise
        return weights

    def _unseen_damage(self, weights: ArrayFile) -> str | None:
        """Return what is wrong with weights that have no checksum of their own.

        A checkpoint of the same update has them under one. Without that, only zeros show.
        """
        if twins := list(self._in_checkpoints(weights)):
            is_whole = any(_are_equal(weights.arrays, twin) for twin in twins)
            return None if is_whole else "it differs from the same weights in the run's checkpoint"
        with contextlib.suppress(InputError):
            network = self.read_description().get("network", {})
            own = network.get("encoder") or network.get("module")
            if own and not own.startswith("harness.recipes."):
                return None  # A user's layers may begin at zero.
        return soundness.wiped(weights.arrays)

    def _in_checkpoints(self, weights: ArrayFile) -> Iterator[Arrays]:
        """Yield the weights that the run's checkpoints hold of the same update."""
        env_steps = weights.notes.get("env_steps")
        if self.storage.root.resolve().parent.name != "policies" or not isinstance(env_steps, int):
            return
        for kind in ("checkpoints", "inherited"):
            with contextlib.suppress(InputError):
                arrays, score = self._in(kind, env_steps)
                # A run that went back may have come to these env steps twice.
                if score == weights.notes.get(RETURN, weights.notes.get(ELO)):
                    yield arrays

    def _in(self, kind: str, env_steps: int) -> tuple[Arrays, float | None]:
        """Return the policy's weights and score in one of its run's checkpoints of this kind."""
        folder = self.storage.root.resolve()
        checkpoints = Storage(folder.parent.parent / kind)
        remote.fetch(checkpoints.root / name_of(env_steps), without=[EXPERIENCE])
        return Checkpoints(checkpoints).policy_at(env_steps, folder.name)


def packed(weights: ArrayFile, dtype: str) -> ArrayFile:
    """Return the weights with each layer's matrix as float16 or int8, scaled row by row.

    Biases and the statistics of a normaliser are few, and stay as they are.
    """
    arrays = dict(weights.arrays)
    for name, array in weights.arrays.items():
        if array.dtype == np.float32 and array.ndim > 1 and "weight" in name.rpartition(".")[2]:
            largest = np.abs(array).max(tuple(range(1, array.ndim)), keepdims=True, initial=1e-30)
            scaled = array / (unit := largest / 127)
            arrays[name] = (scaled.round() if dtype == "int8" else scaled).astype(dtype)
            arrays[name + _UNIT] = unit
    return ArrayFile(arrays, weights.notes | {"packed": dtype})


def _unpacked(weights: ArrayFile) -> ArrayFile:
    """Return the weights as a network takes them, whether they were `packed` or not."""
    if "packed" not in weights.notes:
        return weights
    stored = weights.arrays
    arrays = {
        name: array.astype(np.float32) * stored[name + _UNIT] if name + _UNIT in stored else array
        for name, array in stored.items()
        if not name.endswith(_UNIT)
    }
    return dataclasses.replace(weights, arrays=arrays)


def _are_equal(ours: Arrays, theirs: Arrays) -> bool:
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[k], theirs[k]) for k in ours)
