"""Muon (Jordan et al., 2024), with the step size of Liu et al. (2025).

`torch.optim.Muon` takes nothing but matrices, and computes in bfloat16, which most CPUs lack.
"""

import inspect
import math
from typing import Any

import torch
from torch import Tensor

# A weight with fewer rows or columns is a head or an embedding, and is left to Adam.
LEAST_SIDE = 32
_MOMENTUM = 0.95
# The quintic that takes all singular values near 1 in so many rounds.
_QUINTIC, _ROUNDS = (3.4445, -4.7750, 2.0315), 5
# Adam's steps have about this root mean square, so one learning rate serves both.
_STEP_SIZE = 0.2


def orthogonalised(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, and singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = _QUINTIC
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_ROUNDS):
        gram = matrix @ matrix.T
        factor = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, factor, matrix, beta=linear)
    return matrix


class Muon(torch.optim.Adam):
    """Steps each large matrix along its orthogonalised momentum, and all else as Adam does.

    A convolution counts as a matrix with a row for each filter.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Take one step, from the gradients that the parameters have."""
        taken = []
        for group in self.param_groups:
            for weight in filter(_is_large_matrix, group["params"]):
                if weight.grad is not None:
                    self._step_matrix(weight, group["lr"])
                    taken.append((weight, weight.grad))
                    weight.grad = None  # So that Adam passes over it.
        # torch wraps each class's `step` to call the hooks, which must run only once.
        inspect.unwrap(torch.optim.Adam.step)(self)
        for weight, gradient in taken:
            weight.grad = gradient

    def _step_matrix(self, weight: Any, learning_rate: float) -> None:
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        momentum = state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
        direction = orthogonalised(weight.grad.lerp(momentum, _MOMENTUM).flatten(1))
        size = learning_rate * _STEP_SIZE * math.sqrt(max(direction.shape))
        weight.sub_(direction.reshape(weight.shape) * size)  # In a graph, the rate is a tensor.


def _is_large_matrix(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(len(weight), math.prod(weight.shape[1:])) >= LEAST_SIDE
