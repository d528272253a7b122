"""Gets a process ready to train on a GPU. Ray also counts those that torch cannot use."""

import os

import torch

from envs.cuda.cards import problem_for_torch
from harness.errors import RunError


def require_cuda() -> None:
    """Raise `RunError` with the cause and the remedy, unless torch can compute on a GPU."""
    if problem := problem_for_torch():
        raise RunError(f"{problem} For the CPU, set --num-gpus 0.")
    # Without these, the gradients of convolutions and LSTMs depend on the timing of threads.
    torch.backends.cudnn.deterministic = True
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
