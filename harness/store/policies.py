"""`policies/<policy>/`: a description, and the latest and best weights."""

from collections.abc import Mapping
from typing import Any

from harness.errors import InputError
from harness.store import formats
from harness.store.formats import ArrayFile
from harness.store.storage import Storage

DESCRIPTION = "policy.json"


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
        """Return these weights. Raise `InputError` if they are missing or damaged."""
        if which not in ("latest", "best"):
            raise InputError(f"A policy's weights are 'latest' or 'best', not {which!r}.")
        name = f"{which}.safetensors"
        return formats.decode_arrays(self.storage.read(name), self.storage.root / name)
