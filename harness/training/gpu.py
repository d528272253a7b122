"""The check that torch can use a GPU. Ray also counts those that it cannot use."""

from envs.cuda.cards import problem_for_torch
from harness.errors import RunError


def require_cuda() -> None:
    """Raise `RunError` with the cause and the remedy, unless torch can compute on a GPU."""
    if problem := problem_for_torch():
        raise RunError(f"{problem} For the CPU, set --num-gpus 0.")
