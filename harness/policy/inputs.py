"""Turns the arrays that a game gave into what layers take: scaled, one-hot and normalised."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from harness.policy.description import AGENT_INDEX, PREVIOUS_ACTION, PolicyDescription
from harness.policy.layers import Normalizer
from harness.policy.spaces import ActionCodec, Part

Inputs = Mapping[str, Tensor]


class History(NamedTuple):
    """The chunks of sequences that some rows lie in, over which a memory is unrolled."""

    # [chunks × chunk length, ...]
    inputs: Inputs
    # [chunks, rnn_state_size]: the memory that the agent had before each chunk.
    rnn_state: Tensor
    # [rows]: the place of each row in `inputs`.
    places: Tensor


class InputsWithHistory(dict[str, Tensor]):
    """The inputs of any rows, from which a network with a memory can find what led to them."""

    def __init__(self, inputs: Inputs, history: Callable[[], History]) -> None:
        super().__init__(inputs)
        self.history = history


class SelectedRows(MutableMapping[str, Tensor]):
    """Some `rows` of a batch's `columns`. Each is gathered when first read, or by the kernels."""

    def __init__(self, columns: Inputs, rows: Tensor) -> None:
        self.columns, self.rows = columns, rows
        self._gathered: dict[str, Tensor | None] = dict.fromkeys(columns)

    def is_untouched(self, name: str) -> bool:
        """Return whether an input has been neither read nor replaced."""
        return self._gathered[name] is None

    def __getitem__(self, name: str) -> Tensor:
        if (values := self._gathered[name]) is None:
            values = self._gathered[name] = self.columns[name].index_select(0, self.rows)
        return values

    def __setitem__(self, name: str, values: Tensor) -> None:
        self._gathered[name] = values

    def __delitem__(self, name: str) -> None:
        del self._gathered[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._gathered)

    def __len__(self) -> int:
        return len(self._gathered)


@dataclass(frozen=True)
class Spaces:
    """The sizes that a user's network or reward model is built for."""

    # Each part of an observation, by name. A discrete part has the size of its one-hot form.
    observations: dict[str, tuple[int, ...]]
    # The number of actions in each discrete branch, and the number of continuous actions.
    branches: tuple[int, ...]
    continuous: int
    # The number of agents that the game declares. Unity declares none.
    agents: int
    # None unless it was asked for.
    global_state: tuple[int, ...] | None
    description: PolicyDescription

    @classmethod
    def of(cls, description: PolicyDescription, global_state: tuple[int, ...] | None) -> Self:
        """Return the sizes of a policy's observations and actions."""
        codec = description.codec()
        shapes = {short_name(part): encoded_shape(part) for part in seen_parts(description)}
        agents = len(description.agents)
        return cls(
            shapes, tuple(codec.branches), codec.continuous, agents, global_state, description
        )

    @property
    def observation_size(self) -> int:
        """The length of all of an observation's parts, flattened and side by side."""
        return sum(torch.Size(shape).numel() for shape in self.observations.values())

    @property
    def action_size(self) -> int:
        """The length of an action whose discrete branches are one-hot."""
        return sum(self.branches) + self.continuous


class TrunkInputs(NamedTuple):
    """A network's inputs in the form that a `Trunk` takes. A part that it lacks is None or []."""

    # [rows, vector_size]: the flat parts, normalised, and then the discrete ones as one-hots.
    vector: Tensor | None
    # As they were observed: [rows, height, width, channels] and [rows, entities, features].
    images: list[Tensor]
    entities: list[Tensor]
    agent_index: Tensor | None
    # [rows, prev_action_size]: its branches as one-hots, and then its continuous actions.
    prev_action: Tensor | None
    # For a cell encoder: uint8 [rows, height, width, 3].
    view: Tensor | None = None


class InputLayer(nn.Module):
    """The part of a network that has no parameters: it sorts, encodes and normalises its inputs."""

    def __init__(self, description: PolicyDescription) -> None:
        super().__init__()
        spec = description.network
        self.description = description
        codec = self.codec = ActionCodec(description.actions)
        self._images = description.images
        self._entity_parts = description.entity_parts
        self._view = description.pixel_images[0].name if spec.cells else None
        self._flat = description.flat
        self._discrete_parts = description.discrete_parts
        self._has_previous_action = spec.previous_action
        flat_size = sum(part.size for part in self._flat)
        self.normalizer = Normalizer(flat_size) if spec.normalize and flat_size else None
        self.vector_size = flat_size + sum(sum(part.sizes) for part in self._discrete_parts)
        self.action_size = sum(codec.branches) + codec.continuous
        self.prev_action_size = self.action_size if spec.previous_action else 0

    def flat_inputs(self, inputs: Inputs) -> Tensor:
        """Return what the normaliser scales: the flat parts side by side, as [rows, size]."""
        return join([_scaled(part, inputs).flatten(1) for part in self._flat])

    def prepare(self, inputs: Inputs) -> TrunkInputs:
        """Return the inputs for the trunks: normalised, one-hot encoded and sorted by kind."""
        vectors = []
        if self._flat:
            flat = self.flat_inputs(inputs)
            vectors.append(flat if self.normalizer is None else self.normalizer(flat))
        vectors += [encoded(part, inputs) for part in self._discrete_parts]
        previous = None
        if self._has_previous_action and PREVIOUS_ACTION in inputs:
            previous = one_hot_actions(inputs[PREVIOUS_ACTION], self.codec.branches)
        images = [inputs[part.name] for part in self._images]
        entities = [inputs[part.name] for part in self._entity_parts]
        vector = join(vectors) if vectors else None
        view = inputs[self._view] if self._view else None
        return TrunkInputs(vector, images, entities, inputs.get(AGENT_INDEX), previous, view)


def seen_parts(description: PolicyDescription) -> list[Part]:
    """Return the observation's parts without its mask: the arrays, and then the discrete ones."""
    arrays = [p for p in description.parts if p.kind in ("numbers", "pixels") and p.size]
    return [*arrays, *description.discrete_parts]


def short_name(part: Part) -> str:
    """Return the name that users' code knows a part by: its key, or else `observation`."""
    return part.name.removeprefix("observation/")


def encoded_shape(part: Part) -> tuple[int, ...]:
    """Return the shape of one row of `encoded`."""
    return (sum(part.sizes),) if part.kind == "choices" else part.shape


def encoded(part: Part, inputs: Inputs) -> Tensor:
    """Return a part as floats [rows, ...]: pixels from 0 to 1, and discrete values one-hot."""
    if part.kind != "choices":
        return as_floats(inputs[part.name])
    chosen = inputs[part.name].reshape(-1, part.size).long()
    starts = zip(chosen.unbind(1), part.starts, strict=True)
    return join(_one_hots([column - start for column, start in starts], part.sizes))


def one_hot_actions(actions: Tensor, branches: Sequence[int]) -> Tensor:
    """Return `actions` [rows, width] with their discrete branches as one-hots."""
    return join([*_one_hots(actions.unbind(1), branches), actions[:, len(branches) :]])


def as_floats(values: Tensor) -> Tensor:
    """Return pixels scaled to [0, 1], and other values as they are."""
    return values.float().mul_(1 / 255) if values.dtype == torch.uint8 else values


def join(parts: list[Tensor], dim: int = 1) -> Tensor:
    """Return the parts side by side, without a copy if there is only one."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _scaled(part: Part, inputs: Inputs) -> Tensor:
    """Return a flat part as floats, with at least two axes."""
    values = as_floats(inputs[part.name])
    return values if part.shape else values[:, None]


def _one_hots(columns: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    """Return a one-hot [rows, size] for each size. The index -1, for no action, gives zeros."""
    return [
        (indices[:, None] == torch.arange(size, device=indices.device)).float()
        for indices, size in zip(columns, sizes, strict=False)
    ]
