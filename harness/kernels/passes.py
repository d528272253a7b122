"""The kernels as an autograd function inside a network's own forward pass."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from harness.kernels import calls
from harness.kernels.compiled.mlp import Mlp, Observations, Outputs
from harness.kernels.packing import (
    ACTION_HEAD,
    ACTOR,
    VALUE_HEAD,
    PackedNetwork,
    UnfitError,
    aligned,
)
from harness.policy.inputs import Inputs, SelectedRows
from harness.policy.network import NetworkOutputs, PolicyNetwork

# A gradient is summed in parts of at least so many rows and sequences. Their number does not
# depend on the threads that share them, so neither does the result.
_PART_ROWS, _PART_SEQUENCES, _MOST_PARTS = 512, 8, 8
# In rows times weights. Handing less to another thread takes longer than doing it.
_LEAST_SHARED_WORK = 20_000_000
_NONE = np.empty((0, 0), np.float32)


def use_kernels(network: PolicyNetwork, threads: int = 1) -> None:
    """Let the kernels compute a network, if it `has_kernels` and nobody has changed its layers."""
    if network.description.has_kernels:
        with torch.device("meta"):
            as_described = _structure(PolicyNetwork(network.description))
        network.passes = Passes(network, threads) if _structure(network) == as_described else None


def _structure(network: nn.Module) -> list[tuple[object, ...]]:
    """Return each layer's name and class, and its tables of hooks that are not empty."""
    return [
        (name, type(each), [key for key, own in vars(each).items() if "hooks" in key and own])
        for name, each in network.named_modules()
    ]


class _Call(NamedTuple):
    """The arguments of `PolicyNetwork.outputs`, and the same for the kernels."""

    inputs: Inputs
    rnn_state: Tensor | None
    critic: bool
    mlp: Mlp
    seen: Observations


class Passes:
    """Computes `PolicyNetwork.outputs`, and later their gradient, on so many `threads`."""

    def __init__(self, network: PolicyNetwork, threads: int) -> None:
        self._network = network
        self._packed = PackedNetwork(network)
        self._threads = threads
        # Where each parameter begins in a flat gradient, and where the last one ends.
        self._starts = np.cumsum([0, *map(math.prod, self._packed.shapes)], dtype=np.int64)
        self._slices = list(itertools.starmap(slice, itertools.pairwise(self._starts.tolist())))

    def __call__(
        self, inputs: Inputs, rnn_state: Tensor | None, critic: bool
    ) -> NetworkOutputs | None:
        """Return the outputs, or None if only torch takes such inputs or weights."""
        packed, parameters = self._packed, self._packed.parameters()
        columns, rows = inputs, None
        pixels = packed.pixels.name if packed.pixels else ""
        if pixels and isinstance(inputs, SelectedRows) and inputs.is_untouched(pixels):
            columns, rows = inputs.columns, inputs.rows

        def read(name: str) -> np.ndarray:
            return _array((columns if name == pixels else inputs)[name])

        try:
            mlp = packed.mlp(parameters, critic)
            others = (None if each is None else _array(each) for each in (rnn_state, rows))
            seen = packed.observations(read, *others)
        except UnfitError:
            return None
        call = _Call(inputs, rnn_state, critic, mlp, seen)
        if torch.is_grad_enabled():
            logits, features, state, values = _Function.apply(self, call, *parameters)
        else:
            logits, features, state, values = self.forward(call, self.room_for(call))
        return NetworkOutputs(logits, features, state, {}, values)

    def forward(self, call: _Call, kept: np.ndarray) -> tuple[Tensor | None, ...]:
        """Return the logits, features, state and values, and fill `kept` for `backward`."""
        packed, seen, rows = self._packed, call.seen, len(call.seen.pixel_rows)
        outputs = packed.outputs(seen)

        def compute(_: int, start: int, stop: int) -> None:
            calls.forward(call.mlp, seen, *packed.work(seen, start, stop), kept, outputs)

        self._share(compute, seen, min(self._threads, _part_count(seen)))
        _, column = packed.features[call.critic]
        features = kept[column * rows : (column + packed.width) * rows].reshape(rows, -1)
        state = None if call.rnn_state is None else torch.from_numpy(outputs.memories)
        values = torch.from_numpy(outputs.values[:, 0]) if call.critic else None
        return torch.from_numpy(outputs.logits), torch.from_numpy(features), state, values

    def backward(
        self, call: _Call, kept: np.ndarray, given: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """Return each parameter's gradient, from those for the results of `forward`."""
        packed, seen = self._packed, call.seen
        logits, features, _, values = (
            _NONE if each is None else each.contiguous().numpy().reshape(len(each), -1)
            for each in given
        )
        trunk, column = packed.features[call.critic]
        reached = (logits, ACTOR | ACTION_HEAD), (features, trunk), (values, trunk | VALUE_HEAD)
        sections = functools.reduce(int.__or__, (own for each, own in reached if len(each)), 0)
        mlp = call.mlp._replace(layers=packed.layers(sections))
        shared = kept, Outputs(logits, values, _NONE), features, column
        parts = torch.empty(_part_count(seen), self._starts[-1], dtype=torch.float32)
        first, *others = arrays = parts.numpy()

        def compute(part: int, start: int, stop: int) -> None:
            arrays[part].fill(0)
            addresses = parts.data_ptr() + 4 * part * len(first) + 4 * self._starts[:-1]
            calls.backward(mlp, seen, *packed.work(seen, start, stop), *shared, addresses)

        self._share(compute, seen, len(arrays))
        for other in others:
            first += other
        return [
            torch.from_numpy(first[place].reshape(shape)) if section & sections else None
            for place, shape, section in zip(
                self._slices, packed.shapes, packed.sections, strict=True
            )
        ]

    def backward_in_torch(
        self, call: _Call, parameters: Sequence[Tensor], given: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """Do as `backward`, if the result is to be differentiated or the state has a gradient."""
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad():
            again = self._network.outputs_in_torch(*call[:3])
        pairs = zip((*again[:3], again.values), given, strict=True)
        results, slopes = zip(
            *((a, b) for a, b in pairs if b is not None and a.requires_grad), strict=True
        )
        trained = [each for each in parameters if each.requires_grad]
        found = iter(
            torch.autograd.grad(
                results, trained, slopes, create_graph=is_differentiated, allow_unused=True
            )
        )
        return [next(found) if each.requires_grad else None for each in parameters]

    def room_for(self, call: _Call) -> np.ndarray:
        """Return a new array for a call's activations."""
        return aligned(len(call.seen.pixel_rows) * self._packed.columns)

    def _share(
        self, compute: Callable[[int, int, int], None], seen: Observations, parts: int
    ) -> None:
        """Call `compute(part, first sequence, end)` for each part. Idle threads sleep."""
        count, work = len(seen.memories), len(seen.pixel_rows) * self._slices[-1].stop
        threads = min(parts, self._threads) if work >= _LEAST_SHARED_WORK else 1

        def run(thread: int) -> None:
            for part in range(thread, parts, threads):
                compute(part, part * count // parts, (part + 1) * count // parts)

        running = [_pool(self._threads).submit(run, thread) for thread in range(1, threads)]
        run(0)
        for each in running:
            each.result()


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, call: _Call, *parameters: Tensor) -> Any:
        ctx.passes, ctx.call, ctx.kept = passes, call, passes.room_for(call)
        results = passes.forward(call, ctx.kept)
        # Autograd refuses to go on if any of these is changed meanwhile.
        ctx.save_for_backward(results[1], *parameters)
        ctx.memory_in_use = [each.data for each in parameters]
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        _, *parameters = ctx.saved_tensors
        if torch.is_grad_enabled() or given[2] is not None:
            return None, None, *ctx.passes.backward_in_torch(ctx.call, parameters, given)
        return None, None, *ctx.passes.backward(ctx.call, ctx.kept, given)


def _array(values: Tensor) -> np.ndarray:
    if values.requires_grad or not values.is_cpu or values.dtype is torch.bfloat16:
        raise UnfitError("The kernels take constant inputs on the CPU.")
    return values.numpy()


def _part_count(seen: Observations) -> int:
    """Return a power of two, so that the usual numbers of threads get equal shares."""
    most = min(len(seen.pixel_rows) // _PART_ROWS, len(seen.memories) // _PART_SEQUENCES)
    return min(1 << (most // 2).bit_length(), _MOST_PARTS)


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads - 1, "learner")
