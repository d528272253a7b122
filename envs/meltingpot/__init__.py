"""DeepMind's Melting Pot. The environments are imported on first use, as they are slow to load."""

import importlib
from typing import Any

from envs.meltingpot.names import COMPILED_SUBSTRATES, SUBSTRATES

__all__ = [
    "COMPILED_SUBSTRATES",
    "SUBSTRATES",
    "MeltingPotEnv",
    "MeltingPotVectorEnv",
    "VectorStep",
]

_MODULES = {"MeltingPotEnv": "env", "MeltingPotVectorEnv": "vector_env", "VectorStep": "vector_env"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
