"""DeepMind's Melting Pot. `MeltingPotEnv` is imported on first use, because it brings in RLlib."""

import importlib
from typing import Any

from envs.meltingpot.names import SUBSTRATES

__all__ = ["SUBSTRATES", "MeltingPotEnv"]


def __getattr__(name: str) -> Any:
    if name != "MeltingPotEnv":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("envs.meltingpot.env").MeltingPotEnv
