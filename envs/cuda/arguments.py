"""A kernel's arguments: whole numbers, contiguous tensors, `Records`, and tuples of those."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

import numba
import numpy as np
import torch
from numba.core import types
from numba.core.types.containers import BaseTuple


@dataclass(frozen=True)
class Records:
    """An array of NumPy records, kept in a tensor `data`, uint8 [..., bytes of a record]."""

    data: torch.Tensor
    dtype: np.dtype

    @classmethod
    def of(cls, records: np.ndarray, device: torch.device) -> Self:
        """Return a contiguous array of records on a device."""
        data = records.view(np.uint8).reshape(*records.shape, records.itemsize)
        return cls(torch.from_numpy(data).to(device), records.dtype)

    def __getitem__(self, name: str) -> Any:
        """Return a field of every record, as a tensor or as `Records`, without copying it."""
        field, offset = self.dtype[name], self.offset_of(name)
        data = self.data[..., offset : offset + field.itemsize]
        if field.base.names:
            return Records(data.unflatten(-1, (*field.shape, -1)), field.base)
        values = data.view(_torch_type(field.base))
        return values.unflatten(-1, field.shape) if field.shape else values[..., 0]

    def offset_of(self, name: str) -> int:
        """Return the place of a field in a record, in bytes."""
        fields: Any = self.dtype.fields
        return fields[name][1]

    def numpy(self) -> np.ndarray:
        """Return them on the host. If they are there already, they are not copied."""
        return self.data.cpu().numpy().view(self.dtype)[..., 0]


def mapped(convert: Callable[[Any], Any], argument: Any) -> Any:
    """Return an argument with `convert` applied to all in it that is no tuple."""
    if not isinstance(argument, tuple):
        return convert(argument)
    parts = [mapped(convert, each) for each in argument]
    return type(argument)(*parts) if hasattr(argument, "_fields") else tuple(parts)


def type_of(argument: Any) -> types.Type:
    """Return the type that an argument has in compiled code."""
    if isinstance(argument, tuple):
        return BaseTuple.from_types(list(map(type_of, argument)), type(argument))
    if isinstance(argument, Records):
        return _array_type(argument.dtype, argument.data.ndim - 1, "A")
    if isinstance(argument, torch.Tensor):
        if not argument.is_contiguous():
            raise ValueError("A kernel's tensors must be contiguous.")
        return _array_type(_numpy_type(argument.dtype), argument.ndim, "C")
    return types.int64


def words_of(argument: Any) -> list[int]:
    """Return the 64-bit words as which a kernel takes an argument."""
    if isinstance(argument, tuple):
        return [word for each in argument for word in words_of(each)]
    if isinstance(argument, Records):
        data, size = argument.data, argument.dtype.itemsize
        shape, strides = data.shape[:-1], data.stride()[:-1]
    elif isinstance(argument, torch.Tensor):
        data, size = argument, argument.element_size()
        shape, strides = data.shape, tuple(size * each for each in data.stride())
    else:
        return [argument]
    # The first two would say who owns the memory.
    return [0, 0, shape.numel(), size, data.data_ptr(), *shape, *strides]


@functools.cache
def _array_type(dtype: np.dtype, dimensions: int, layout: Literal["A", "C"]) -> types.Type:
    return types.Array(numba.from_dtype(dtype), dimensions, layout)


@functools.cache
def _torch_type(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


@functools.cache
def _numpy_type(dtype: torch.dtype) -> np.dtype:
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
