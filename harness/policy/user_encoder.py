"""The torch module in `network.encoder`, as the first part of a network."""

import functools
from collections.abc import Mapping
from types import FunctionType

import torch
from torch import Tensor, nn

from envs.errors import EnvSetupError, describe_exception
from envs.references import resolve
from harness.errors import InputError
from harness.policy.description import PolicyDescription
from harness.policy.inputs import Spaces
from harness.spec.variables import with_values


class UserEncoder(nn.Module):
    """Splits the scaled and normalised input vector into its parts, for the user's module."""

    def __init__(self, description: PolicyDescription) -> None:
        """Build the user's module and try it once. Raise `InputError` if that fails."""
        super().__init__()
        spec = description.network
        self._reference = str(spec.encoder)
        self._shapes = Spaces.of(description, None).observations
        self._sizes = [torch.Size(shape).numel() for shape in self._shapes.values()]
        try:
            make = resolve(self._reference)
            is_module = isinstance(make, type) and issubclass(make, nn.Module)
            if not (is_module or isinstance(make, FunctionType | functools.partial)):
                raise EnvSetupError(f"'{self._reference}' must make a torch.nn.Module.")
            self.module = make(dict(self._shapes), **with_values(spec.encoder_args))
            if not isinstance(self.module, nn.Module):
                raise EnvSetupError(f"'{self._reference}' must make a torch.nn.Module.")
            with torch.no_grad():
                features = self.eval()(self.example())
            if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
                raise EnvSetupError(f"'{self._reference}' must give a tensor [batch, features].")
        except EnvSetupError as error:
            raise InputError(f"network.encoder: {error}") from None
        except Exception as error:
            raise InputError(
                f"network.encoder: '{self._reference}' raised {describe_exception(error)}. It is "
                f"made from the shapes {self._shapes}, and called with a dict of such tensors."
            ) from error
        self.size = features.shape[1]
        self.train()

    def example(self) -> Tensor:
        """Return an input [2, vector size] of zeros."""
        return torch.zeros(2, sum(self._sizes))

    def forward(self, vector: Tensor) -> Tensor:
        """Return the module's features [rows, size] for `vector` [rows, vector size]."""
        parts: Mapping[str, Tensor] = {
            name: columns.reshape(-1, *shape)
            for (name, shape), columns in zip(
                self._shapes.items(), vector.split(self._sizes, dim=1), strict=True
            )
        }
        return self.module(parts)
