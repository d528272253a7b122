"""Errors whose message alone tells a user the cause and the remedy."""

import importlib.util
import re
from pathlib import Path
from typing import Any

from harness.redaction import redact_message


class HarnessError(Exception):
    """Base class of the errors that a command prints without a traceback."""

    exit_status = 1

    def __init__(self, message: str = "") -> None:
        super().__init__(redact_message(message))

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy it without its constructor, which in a subclass may take other arguments."""
        return Exception.__new__, (type(self), *self.args), vars(self)


class InputError(HarnessError):
    """A spec, flag or folder was refused. Nothing has been changed."""

    exit_status = 2


class RunError(HarnessError):
    """A run ended for a reason other than its stop criteria."""

    # From `harness.run`, the failed run's `RunResult`. That class lies in a higher layer.
    result: Any = None


class StopRequestedError(Exception):
    """Sampling was abandoned, because the run is to stop."""


def describe_failure(activity: str, error: Exception) -> str:
    """Return the sentence for an unexpected error in an `activity`, such as "Training"."""
    from envs.errors import describe_exception  # Not before `check_envs_is_ours` has run.

    # Only torch's own allocator has a class for it, and not CUDA's start or NVIDIA's libraries.
    is_named = (type(error).__module__, type(error).__name__) == ("torch", "OutOfMemoryError")
    if is_named or re.search("CUDA error: out of memory|_STATUS_ALLOC_FAILED", str(error)):
        return (
            "The GPU has too little free memory. Lower algorithm.env_steps_per_update, "
            "algorithm.minibatch_size or resources.envs_per_runner, or end other programs that "
            "use it."
        )
    return f"{activity} raised {describe_exception(error)}."


def refuse(problems: list[str]) -> None:
    """Raise one `InputError` that lists all the problems, if there are any."""
    problems = list(dict.fromkeys(problems))
    if len(problems) == 1:
        raise InputError(problems[0])
    if problems:
        shown = [f"  {problem}" for problem in problems[:30]]
        more = [f"  ... and {len(problems) - 30} more"] if len(problems) > 30 else []
        raise InputError("\n".join([f"{len(problems)} problems:", *shown, *more]))


def check_envs_is_ours() -> None:
    """Raise `InputError` if another package named `envs` hides ours.

    Under `python -m`, a user's `envs` in the working directory comes first on the search path.
    """
    module_spec = importlib.util.find_spec("envs")
    origin = Path(module_spec.origin) if module_spec and module_spec.origin else None
    if origin is not None and not origin.with_name("description.py").exists():
        other = origin.parent if origin.name == "__init__.py" else origin
        raise InputError(
            f"{other} hides the package `envs` that is part of marl-harness. Rename it (to "
            "my_envs, say). If training does not need it, `python -P -m harness.train` works too."
        )
