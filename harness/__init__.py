"""Multi-agent reinforcement learning on Ray RLlib and Tune.

The names in `__all__` are the public interface. Each is imported on first use, so that commands
start at once and a saved policy loads without Ray.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.errors import InputError, RunError
    from harness.evaluation.official import load_population
    from harness.policy.saved import Policy, load_policies, load_policy
    from harness.reporting.results import Results, load_results
    from harness.runs.api import run
    from harness.runs.setup.request import RunResult
    from harness.runs.tuning import trainable

__all__ = [
    "InputError",
    "Policy",
    "Results",
    "RunError",
    "RunResult",
    "load_policies",
    "load_policy",
    "load_population",
    "load_results",
    "run",
    "trainable",
]

# The module that defines each public name.
_MODULES = {
    "InputError": "errors",
    "RunError": "errors",
    "Policy": "policy.saved",
    "load_policies": "policy.saved",
    "load_policy": "policy.saved",
    "load_population": "evaluation.official",
    "load_results": "reporting.results",
    "Results": "reporting.results",
    "run": "runs.api",
    "RunResult": "runs.setup.request",
    "trainable": "runs.tuning",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module("harness.errors").check_envs_is_ours()
    return getattr(importlib.import_module(f"harness.{_MODULES[name]}"), name)
