"""Unity ML-Agents games. `UnityEnv` is imported on first use, because it brings in RLlib."""

import importlib
from typing import Any

from envs.unity.errors import UnityError
from envs.unity.payloads import Reader, pack
from envs.unity.side_channels import SideChannel

__all__ = ["Reader", "SideChannel", "UnityEnv", "UnityError", "pack"]


def __getattr__(name: str) -> Any:
    if name != "UnityEnv":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("envs.unity.env").UnityEnv
