"""Errors whose message alone tells a user the cause and the remedy."""

import importlib.util
from pathlib import Path
from typing import Any


class HarnessError(Exception):
    exit_status = 1


class InputError(HarnessError):
    """A spec, flag or folder was refused. Nothing has been changed."""

    exit_status = 2


class RunError(HarnessError):
    """A run ended for a reason other than its stop criteria."""

    # From `harness.run`, the failed run's `RunResult`.
    result: Any = None


class StopRequestedError(Exception):
    """Sampling was abandoned, because the run is to stop."""


def refuse(problems: list[str]) -> None:
    """Raises all the problems together, if there are any."""
    problems = list(dict.fromkeys(problems))
    if len(problems) == 1:
        raise InputError(problems[0])
    if problems:
        shown = [f"  {problem}" for problem in problems[:30]]
        more = [f"  ... and {len(problems) - 30} more"] if len(problems) > 30 else []
        raise InputError("\n".join([f"{len(problems)} problems:", *shown, *more]))


def check_envs_is_ours() -> None:
    """Under `python -m`, a user's own `envs` in the working directory comes before ours."""
    found = importlib.util.find_spec("envs")
    place = Path(found.origin) if found and found.origin else None
    if place is not None and not place.with_name("description.py").exists():
        hider = place.parent if place.name == "__init__.py" else place
        raise InputError(
            f"{hider} hides the package `envs` that is part of marl-harness. Rename it (to "
            "my_envs, say). If training does not need it, `python -P -m harness.train` works too."
        )
