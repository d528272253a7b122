"""Describes a torch `PolicyNetwork` and its inputs as the kernels take them. No weight is copied.

The kernels check nothing, so all that could lead them outside an array is refused here.
"""

import functools
import itertools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from harness.kernels.compiled import activations, cells, lstm, min_gru, mlp
from harness.kernels.compiled.mlp import LAYER, LOGITS, NONE, VALUES, Mlp, Observations, Outputs
from harness.policy.description import AGENT_INDEX, CELL_WAVES, CELL_WIDTH, PREVIOUS_ACTION
from harness.policy.layers import CellEncoder
from harness.policy.network import PolicyNetwork, Trunk

# The sections of a network, as bits. A pass leaves out those that it does not need.
ACTOR, ACTION_HEAD, CRITIC, VALUE_HEAD = 1, 2, 4, 8
# A block has so many rows, or for an LSTM at least so many sequences.
_BLOCK_ROWS, _BLOCK_SEQUENCES = 264, 18
_CACHE_LINE = 16
_NO_NUMBERS = np.zeros(0, np.float32)
_NO_AGENTS = np.zeros(0, np.int64)
_of_thread = threading.local()


class UnfitError(ValueError):
    """A weight or an input is not of the kind that the network's description gives it."""


class Located(NamedTuple):
    """A network as it lies in memory. The addresses are valid for as long as this is kept."""

    # For a forward pass without values, and for one with them.
    mlps: list[Mlp]
    addresses: list[int]
    memory: list[Tensor]


class PackedNetwork:
    """The layout of a network that `has_kernels`."""

    def __init__(self, network: PolicyNetwork) -> None:
        self._network = network
        description, codec = network.description, network.codec
        spec = self._spec = description.network
        self._activation = activations.CODES[spec.activation]
        self._inputs = network.vector_size + (0 if spec.lstm else network.prev_action_size)
        self._input_columns = _whole_lines(self._inputs)
        self._moments = ["mean", "variance"] if spec.normalize else []
        self._located: Located | None = None
        self._layers: list[tuple[int, dict[str, int]]] = []
        self._chosen: dict[int, np.ndarray] = {}
        # For each parameter: its module and name, its shape, and its section.
        self._places: list[tuple[Any, str]] = []
        self.shapes: list[tuple[int, ...]] = []
        self.sections: list[int] = []
        # Of all activations of one row, with any slopes, and of all transposed matrices.
        self.columns = self._transposed = self._state_size = 0
        self._scratch = cells.room(spec.cells) if spec.cells else 0

        self.width = spec.lstm or spec.hidden[-1]
        critic, features = actor = ACTOR, self._add_trunk(network.trunk, ACTOR)
        sizes = self.width, network.action_size
        self._add_linear(network.action_head, ACTION_HEAD, sizes, features, LOGITS)
        if network.critic_trunk is not None:
            critic, features = CRITIC, self._add_trunk(network.critic_trunk, CRITIC)
        sizes = self.width, 1
        self._add_linear(network.value_head, VALUE_HEAD, sizes, features, VALUES)
        if codec.continuous:
            self._add_parameters(network, ACTION_HEAD, log_std=(codec.continuous,))
        self._logit_count, self._continuous = codec.logit_count, codec.continuous
        # These are by whether a pass gives values. First its sections, which have every memory.
        acting = ACTOR | ACTION_HEAD | (critic if spec.has_memory else 0)
        self._forward = acting, acting | critic | VALUE_HEAD
        # Then the section that gives its features, and their column.
        self.features = (critic, features) if spec.has_memory else actor, (critic, features)

        parts = description.flat
        self._mask = description.mask
        self.pixels = next((part for part in parts if part.kind == "pixels"), None)
        self._numbers = [(part.name, part.size) for part in parts if part.kind != "pixels"]
        earlier = itertools.takewhile(lambda part: part.kind != "pixels", parts)
        self._pixel_start = sum(part.size for part in earlier)
        self._flat_size, self._agents = network.vector_size, len(description.agents) + 1

    def parameters(self) -> list[Tensor]:
        """Return the tensors that the network's layers hold now."""
        return list(itertools.starmap(getattr, self._places))

    def located(self, parameters: list[Tensor]) -> Located:
        """Return where these `parameters` and the normaliser lie."""
        addresses = [each.data_ptr() if type(each) is nn.Parameter else 0 for each in parameters]
        moments = [getattr(self._network.normalizer, name) for name in self._moments]
        addresses += [each.data_ptr() for each in moments]
        if (known := self._located) is not None and known.addresses == addresses:
            return known
        for each, shape in zip(parameters, self.shapes, strict=True):
            is_plain = type(each) is nn.Parameter and each.is_cpu and each.is_contiguous()
            if not is_plain or each.dtype is not torch.float32 or each.shape != shape:
                raise UnfitError(f"The kernels take a float32 weight {shape} on the CPU.")
        arrays = [_fitted("a normaliser", each.numpy(), 1, self._flat_size)[0] for each in moments]
        weights = np.array(addresses[: len(parameters)], np.int64)
        rest = weights, self._activation, self._continuous, self._input_columns
        mlps = [Mlp(self.layers(own), *rest, *arrays or [_NO_NUMBERS] * 2) for own in self._forward]
        known = self._located = Located(mlps, addresses, [each.detach() for each in parameters])
        return known

    def layers(self, sections: int) -> np.ndarray:
        """Return the layers of these sections."""
        if sections not in self._chosen:
            chosen = [layer for section, layer in self._layers if section & sections]
            rows = [tuple(each.get(name, 0) for name in LAYER.names or ()) for each in chosen]
            self._chosen[sections] = np.array(rows, LAYER)
        return self._chosen[sections]

    def observations(
        self,
        read: Callable[[str], np.ndarray],
        memories: np.ndarray | None,
        pixel_rows: np.ndarray | None = None,
    ) -> Observations:
        """Return the inputs [rows, ...] that `read` gives by name, in the kernels' form.

        With `pixel_rows`, it gives the pixels of a whole batch, and these are the rows to take.
        """
        first = read(self.pixels.name if self.pixels else self._numbers[0][0])
        if pixel_rows is None:
            pixel_rows = _first_rows(len(first))
        else:
            _check_range("the rows", pixel_rows, len(first))
        rows = len(pixel_rows)
        empty, pixels, forbidden = _without_columns(rows)
        if self.pixels:
            pixels = _fitted(self.pixels.name, first, len(first), self.pixels.size, np.uint8)
        parts = [_fitted(name, read(name), rows, size) for name, size in self._numbers] or [empty]
        numbers = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        agents, previous = _NO_AGENTS, empty
        if self._spec.agent_id:
            agents = _fitted(AGENT_INDEX, read(AGENT_INDEX), 1, rows, np.int64)[0]
            _check_range(AGENT_INDEX, agents, self._agents)
        if mask := self._mask:
            forbidden = _fitted(mask.name, read(mask.name) == 0, rows, mask.size, np.bool_)
        if self._spec.previous_action:
            codec = self._network.codec
            actions = _fitted(PREVIOUS_ACTION, read(PREVIOUS_ACTION), rows, codec.width)
            chosen = [actions[:, at, None] == np.arange(n) for at, n in enumerate(codec.branches)]
            previous = np.concatenate([*chosen, actions[:, len(chosen) :]], 1, dtype=np.float32)
        memories = empty if memories is None else memories
        if not rows or not len(memories) or rows % len(memories):
            raise UnfitError(f"{rows} rows are no sequences for {len(memories)} memories.")
        memories = _fitted("the memory", memories, len(memories), self._state_size)
        start = self._pixel_start
        return Observations(
            pixels, pixel_rows, start, numbers, agents, forbidden, previous, memories
        )

    def outputs(self, seen: Observations) -> Outputs:
        """Return new arrays for the results of a forward pass."""
        rows = len(seen.pixel_rows)
        logits = np.empty((rows, self._logit_count), np.float32)
        return Outputs(logits, np.empty((rows, 1), np.float32), np.empty_like(seen.memories))

    def work(self, seen: Observations, start: int, stop: int) -> tuple[tuple[int, ...], np.ndarray]:
        """Return a kernel's `sequences` and its `work`, which belongs to the calling thread."""
        length = len(seen.pixel_rows) // len(seen.memories)
        size = min(stop - start, max(_BLOCK_SEQUENCES, _BLOCK_ROWS // length))
        room = (size * length + 1) * (self._input_columns + self.columns) + self._transposed
        room = _whole_lines(room) + self._scratch
        if len(getattr(_of_thread, "work", ())) < room:
            _of_thread.work = aligned(room)
        return (start, stop, size), _of_thread.work

    def last_transposed(self, seen: Observations) -> np.ndarray:
        """Return a copy of the matrices that this thread's last pass, of one step, transposed."""
        (_, _, size), work = self.work(seen, 0, len(seen.memories))
        kept = aligned(self._transposed)
        kept[:] = work[(size + 1) * self._input_columns :][: self._transposed]
        return kept

    def _add_trunk(self, trunk: Trunk, section: int) -> int:
        """Add a trunk's layers, and return where the last one writes."""
        spec, source, inputs = self._spec, NONE, self._inputs
        places = self._add_cells(trunk.cells, section) if trunk.cells else {}
        for depth, (layer, width) in enumerate(zip(trunk.hidden, spec.hidden, strict=True)):
            if depth == 0 and spec.agent_id:
                shape = len(self._network.description.agents) + 1, width
                embeddings = self._add_parameters(trunk.agent_embedding, section, weight=shape)
                places["embeddings"] = embeddings
            target = self.columns
            self.columns += width if self._activation == activations.RELU else 2 * width
            if spec.layer_norm:
                places["standardised"] = self.columns
                self.columns += _whole_lines(width + 1)
            self._add_linear(layer, section, (inputs, width), source, target, **places)
            source, inputs, places = target, width, {}
            if depth == 0 and trunk.min_gru:
                gates = min_gru.GATES * width
                shapes = {"weight": (gates, width), "bias": (gates,)}
                first = self._add_parameters(trunk.min_gru.gates, section, **shapes)
                own = {"kind": mlp.MIN_GRU, "source": source, "parameter": first, "inputs": width}
                source = self._add_memory(section, own, width, gates * width, 1, min_gru.KEPT)
        if not (width := spec.lstm):
            return source
        previous, gates = self._network.prev_action_size, lstm.GATES * width
        first = self._add_parameters(
            trunk.lstm,
            section,
            weight_ih_l0=(gates, inputs + previous),
            weight_hh_l0=(gates, width),
            bias_ih_l0=(gates,),
            bias_hh_l0=(gates,),
        )
        own = {"kind": mlp.LSTM, "source": source, "parameter": first, "inputs": inputs}
        weights = gates * (inputs + previous + width)
        return self._add_memory(section, own | {"previous": previous}, width, weights, 2, lstm.KEPT)

    def _add_cells(self, encoder: CellEncoder, section: int) -> dict[str, int]:
        """Add a cell encoder, and return the fields by which a linear layer reads it."""
        features, description = self._spec.cells, self._network.description
        shapes = {"weight": (CELL_WIDTH, 6 * len(CELL_WAVES)), "bias": (CELL_WIDTH,)}
        first = self._add_parameters(encoder.hidden, section, **shapes)
        self._add_parameters(encoder.out, section, weight=(features, CELL_WIDTH), bias=(features,))
        size, target = description.cell_count * features, self.columns
        layer = {"kind": mlp.CELLS, "inputs": self._inputs, "outputs": size, "target": target}
        layer |= {"parameter": first, "own_cell": description.own_cell}
        self._layers.append((section, layer))
        self.columns += size
        return {"further": size, "beside": target}

    def _add_memory(
        self, section: int, layer: dict[str, int], width: int, weights: int, state: int, kept: int
    ) -> int:
        """Add a memory, and return where it writes. `state` and `kept` are multiples of `width`."""
        layer = layer | {"outputs": width, "target": self.columns, "memory": self._state_size}
        self._layers.append((section, layer | {"transpose": self._transposed}))
        self._transposed += _whole_lines(weights)
        self._state_size += state * width
        self.columns += kept * width
        return layer["target"]

    def _add_linear(
        self,
        module: nn.Module,
        section: int,
        sizes: tuple[int, int],
        source: int,
        target: int,
        **places: int,
    ) -> None:
        inputs, outputs = sizes
        shape = outputs, inputs + places.get("further", 0)
        first = self._add_parameters(module, section, weight=shape, bias=(outputs,))
        layer = {"kind": mlp.LINEAR, "inputs": inputs, "outputs": outputs, "embeddings": NONE}
        layer |= {"source": source, "target": target, "parameter": first}
        self._layers.append((section, layer | places | {"transpose": self._transposed}))
        self._transposed += _whole_lines(math.prod(shape))

    def _add_parameters(self, module: Any, section: int, **shapes: tuple[int, ...]) -> int:
        """Add a module's parameters with these names, and return the index of the first."""
        self._places += [(module, name) for name in shapes]
        self.shapes += shapes.values()
        self.sections += [section] * len(shapes)
        return len(self.shapes) - len(shapes)


def aligned(size: int) -> np.ndarray:
    """Return a new flat float32 array that begins a cache line, as torch's memory does."""
    return torch.empty(size, dtype=torch.float32, device="cpu").numpy()


def _whole_lines(size: int) -> int:
    return -(-size // _CACHE_LINE) * _CACHE_LINE


@functools.lru_cache(256)
def _first_rows(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.int64)


@functools.lru_cache(256)
def _without_columns(rows: int) -> tuple[np.ndarray, ...]:
    return tuple(np.empty((rows, 0), kind) for kind in (np.float32, np.uint8, np.bool_))


def _fitted(name: str, values: np.ndarray, rows: int, size: int, kind: type = np.float32) -> Any:
    """Return `values` as a contiguous array [rows, size], or raise if they are not that."""
    if values.size != rows * size or values.dtype != kind:
        raise UnfitError(
            f"The network takes {rows} × {size} {kind.__name__} values of {name}, but was given "
            f"an array of the shape {values.shape}, of {values.dtype}."
        )
    # Arrays from Ray's object store are read-only, which is another type to Numba.
    return (values if values.flags.carray else values.copy()).reshape(rows, size)


def _check_range(name: str, indices: np.ndarray, count: int) -> None:
    if indices.view(np.uint64).max(initial=0) >= count:
        raise UnfitError(f"The values of {name} must lie between 0 and {count - 1}.")
