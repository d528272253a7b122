"""Translation of an ML-Agents trainer configuration into a spec."""

from harness.spec.mlagents.reading import is_config
from harness.spec.mlagents.translating import translate

__all__ = ["is_config", "translate"]
