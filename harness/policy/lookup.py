"""Looks up rows of a small table millions of times, as a convolution over tiles does."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# Additions to one row wait for each other, so they go to so many copies of it.
_COPIES = 16
# The bits that an int64 has for a sum, and the largest power of two that is used as a factor.
_BITS, _MOST_DOUBLINGS = 62, 100


def look_up(indices: Tensor, table: Tensor) -> Tensor:
    """Return `table[indices]`, for a table [rows, width]."""
    if table.is_cpu or table.shape[1] * table.element_size() % 8:
        return functional.embedding(indices, table)
    return Lookup.apply(indices, table)


class Lookup(torch.autograd.Function):
    """An embedding for a GPU, where torch's own sorts all indices and takes ten times as long.

    The gradient is summed in whole numbers, so that the order of the threads changes no bit.
    """

    @staticmethod
    def forward(context: Any, indices: Tensor, table: Tensor) -> Tensor:
        context.save_for_backward(indices)
        context.rows = len(table)
        # Indexing by rows this short is many times slower than `take` on machine words.
        words = table.contiguous().view(torch.int64)
        width = words.shape[1]
        places = torch.arange(width, device=table.device).add(indices[..., None], alpha=width)
        return words.take(places).view(table.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        indices = context.saved_tensors[0].flatten()
        terms = gradient.reshape(len(indices), -1)
        largest = torch.linalg.vector_norm(terms, torch.inf).float()
        doublings = _BITS - len(indices).bit_length() - largest.log2().ceil()
        # A power of two, as a factor, is exact in any precision.
        factor = doublings.clamp(max=_MOST_DOUBLINGS).exp2()
        copies = torch.arange(len(indices), device=indices.device) % _COPIES
        sums = copies.new_zeros(_COPIES * context.rows, terms.shape[1])
        sums.index_add_(0, copies * context.rows + indices, (terms * factor).long())
        return None, (sums.view(_COPIES, context.rows, -1).sum(0) / factor).to(gradient.dtype)
