"""Many frozen networks of one shape as a single one, in which each row has its own weights."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.policy.actor import MEMBER, Actor
from harness.policy.description import PolicyDescription
from harness.policy.forward import Forward
from harness.policy.inputs import Inputs, TrunkInputs, as_floats
from harness.policy.layers import CellEncoder
from harness.policy.network import NetworkOutputs, PolicyNetwork
from harness.policy.tiles import TiledImages
from harness.store.formats import Arrays


class _Rows:
    """The member that each row of the present pass has, int64 [rows]."""

    members: Tensor


class _Stacked(nn.Module):
    """A layer's arrays for all members, each [members, ...]."""

    weight: Tensor

    def __init__(self, rows: _Rows, **arrays: Tensor) -> None:
        super().__init__()
        self._rows = rows
        for name, each in arrays.items():
            self.register_parameter(name, nn.Parameter(each.contiguous(), requires_grad=False))

    def own(self, name: str) -> Tensor:
        """Return each row's array, [rows, ...]."""
        return self._parameters[name].index_select(0, self._rows.members)  # type: ignore[union-attr]


class _Linear(_Stacked):
    def __init__(self, layer: object, rows: _Rows, weight: Tensor, bias: Tensor) -> None:
        members, _, inputs = weight.shape
        places = torch.arange(members * inputs).view(members, inputs)
        super().__init__(rows, weight=weight.transpose(1, 2), bias=bias, places=places)

    def forward(self, values: Tensor) -> Tensor:
        """Return [rows, ..., outputs] for `values` [rows, ..., inputs]."""
        if values.ndim > 2:
            bias, lines = self.own("bias")[:, None], values.flatten(1, -2)
            return bias.baddbmm(lines, self.own("weight")).unflatten(1, values.shape[1:-1])
        # A product is a weighted sum of a matrix's rows, which this takes without copying them.
        matrices = self.weight.flatten(0, 1)
        sums = functional.embedding_bag(
            self.own("places"), matrices, mode="sum", per_sample_weights=values.contiguous()
        )
        return sums.add_(self.own("bias"))


class _Conv2d(_Linear):
    def __init__(self, layer: nn.Conv2d, rows: _Rows, weight: Tensor, bias: Tensor) -> None:
        super().__init__(layer, rows, weight.permute(0, 1, 3, 4, 2).flatten(2), bias)
        side = self._side = layer.kernel_size[0]
        self._stride = layer.stride[0]
        self._padding = ((side - 1) // 2, side // 2) * 2 if layer.padding == "same" else None

    def forward(self, values: Tensor) -> Tensor:
        """Convolve images [rows, channels, height, width], as a product with their patches."""
        images = functional.pad(values, self._padding) if self._padding else values
        patches = images.unfold(2, self._side, self._stride).unfold(3, self._side, self._stride)
        return super().forward(patches.permute(0, 2, 3, 4, 5, 1).flatten(3)).permute(0, 3, 1, 2)


class _Lstm(nn.Module):
    def __init__(self, layer: nn.LSTM, rows: _Rows, **arrays: Tensor) -> None:
        super().__init__()
        weight = torch.cat([arrays["weight_ih_l0"], arrays["weight_hh_l0"]], dim=2)
        self.gates = _Linear(layer, rows, weight, arrays["bias_ih_l0"] + arrays["bias_hh_l0"])

    def forward(self, step: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Take one `step` [rows, 1, inputs] from the outputs and cells, each [1, rows, width]."""
        gates = self.gates(torch.cat([step[:, 0], state[0][0]], dim=1))
        admit, keep, _, show = gates.sigmoid().chunk(4, dim=1)
        cells = keep * state[1][0] + admit * gates.chunk(4, dim=1)[2].tanh()
        outputs = show * cells.tanh()
        return outputs[:, None], (outputs[None], cells[None])


class _Embedding(_Stacked):
    def __init__(self, layer: nn.Embedding, rows: _Rows, weight: Tensor) -> None:
        super().__init__(rows, weight=weight)

    def forward(self, indices: Tensor) -> Tensor:
        return self.weight[self._rows.members, indices]


class _Cells(nn.Module):
    """A `CellEncoder` that calls its first layer, as a stacked one cannot be taken apart."""

    def __init__(self, encoder: CellEncoder, own_cell: int) -> None:
        super().__init__()
        self.encoder, self._own_cell = encoder, own_cell

    def forward(self, view: Tensor) -> Tensor:
        encoder = self.encoder
        waves = functional.embedding(view.flatten(1, 2).int(), encoder.waves).flatten(2)
        pairs = torch.cat([waves, waves[:, self._own_cell, None].expand_as(waves)], dim=2)
        return encoder.out(encoder.activation(encoder.hidden(pairs))).flatten(1)


_STACKED: dict[type, Any] = {
    nn.Linear: _Linear,
    nn.Conv2d: _Conv2d,
    nn.LSTM: _Lstm,
    nn.Embedding: _Embedding,
}
_VECTORS = ("normalizer.mean", "normalizer.variance", "log_std")


class Ensemble(PolicyNetwork):
    """The actors of many networks. The input `MEMBER` says whose weights each row has.

    It is a `PolicyNetwork` whose layers hold all members' weights, so a pass takes as many
    operations for a hundred as for two. It takes single steps, and gives no values.
    """

    def __init__(self, description: PolicyDescription, members: Sequence[Arrays]) -> None:
        """`members` has each one's weights. The network must have no layers of a user's."""
        super().__init__(description)
        self._last = len(members) - 1
        self._rows = _Rows()

        def stacked(key: str) -> Tensor:
            return torch.from_numpy(np.stack([each[key] for each in members]))

        for name, layer in list(self.named_modules()):
            if kind := _STACKED.get(type(layer)):
                arrays = {key: stacked(f"{name}.{key}") for key in layer.state_dict()}
                self.set_submodule(name, kind(layer, self._rows, **arrays))
        # These are only ever broadcast over the rows, so a pass can give each row its own.
        self._broadcast: list[tuple[Any, str]] = []
        vectors = {}
        for key in filter(self.state_dict().__contains__, _VECTORS):
            path, _, name = key.rpartition(".")
            delattr(owner := self.get_submodule(path), name)
            self._broadcast.append((owner, name))
            vectors[name] = stacked(key)
        self._vectors = _Stacked(self._rows, **vectors)
        if self.trunk.cells:
            self.set_submodule("trunk.cells", _Cells(self.trunk.cells, description.own_cell))
        # A trunk would take the images in parts, and so lose track of their members.
        self._convolutions = self.trunk.conv
        self.trunk.conv = nn.ModuleList(nn.Identity() for _ in self._convolutions)

    def outputs(
        self, inputs: Inputs, rnn_state: Tensor | None = None, critic: bool = False
    ) -> NetworkOutputs:
        """Return each row's logits and next state, by the weights of its member."""
        # On a GPU it also computes for the rows of other actors, which may have more members.
        self._rows.members = inputs[MEMBER].clamp(max=self._last)
        for owner, name in self._broadcast:
            vars(owner)[name] = self._vectors.own(name)
        return self.outputs_in_torch(inputs, rnn_state, False)

    def prepare(self, inputs: Inputs) -> TrunkInputs:
        """Return the trunk's inputs, with images that are already convolved."""
        prepared, images = super().prepare(inputs), []
        for layers, image in zip(self._convolutions, prepared.images, strict=True):
            pixels: Any = image.pixels() if isinstance(image, TiledImages) else image
            images.append(layers(as_floats(pixels).permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
        return prepared._replace(images=images)


class EnsembleActor(Actor):
    """Acts for all of a guest's members of one shape, with a `forward` that takes `MEMBER`."""

    def __init__(
        self, network: PolicyNetwork, names: Iterable[str], forward: Forward, is_greedy: bool
    ) -> None:
        super().__init__(network, None, forward, is_greedy)
        self.members = {name: index for index, name in enumerate(names)}
        self.input_names = [*self.input_names, MEMBER]

    def seeded(self, seed: int) -> Self:
        """Return another actor for the same members, which has a generator of its own."""
        actor = copy.copy(self)
        actor.rng = np.random.default_rng(seed)
        return actor
