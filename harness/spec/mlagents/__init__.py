"""Reads an ML-Agents trainer configuration as a spec."""

from harness.spec.mlagents.reading import is_config
from harness.spec.mlagents.translating import translate

__all__ = ["is_config", "translate"]
