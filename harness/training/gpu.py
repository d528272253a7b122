"""The check that torch can use a GPU. Ray also counts those that it cannot use."""

import sys

import torch

from harness.errors import RunError


def require_cuda() -> None:
    """Raise `RunError` with the cause and the remedy, unless torch finds a CUDA device."""
    if torch.cuda.is_available():
        return
    if sys.platform == "darwin":
        cause = "Apple's GPU is not used."
    elif torch.backends.cuda.is_built():
        cause = "Check NVIDIA's driver and CUDA_VISIBLE_DEVICES."
    else:
        cause = "This build of torch has no CUDA: install one that has, as pytorch.org describes."
    raise RunError(f"torch finds no GPU on this machine. {cause} For the CPU, set --num-gpus 0.")
