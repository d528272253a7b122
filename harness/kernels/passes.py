"""The kernels as an autograd function inside a network's own forward pass."""

import functools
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
    Located,
    PackedNetwork,
    UnfitError,
    aligned,
)
from harness.policy.inputs import Inputs, SelectedRows
from harness.policy.network import GRADIENT_ROOM, NetworkOutputs, PolicyNetwork

# A gradient is summed in parts of at least so many rows and sequences. Their number does not
# depend on the threads that share them, so neither does the result.
_PART_ROWS, _PART_SEQUENCES, _MOST_PARTS = 512, 8, 8
# In rows times weights. Handing less to another thread takes longer than doing it.
_LEAST_SHARED_WORK = 20_000_000
NO_GRADIENT = np.empty((0, 0), np.float32)


def use_kernels(network: PolicyNetwork, threads: int = 1) -> None:
    """Let the kernels compute a network, if it `has_kernels` and nobody has changed its layers."""
    if network.description.has_kernels:
        with torch.device("meta"):
            as_described = _structure(PolicyNetwork(network.description))
        network.passes = Passes(network, threads) if _structure(network) == as_described else None


def _structure(network: nn.Module) -> list[tuple[object, ...]]:
    """Return each layer's name, class and settings, and its tables of hooks that are not empty."""
    return [
        (
            name,
            type(each),
            each.extra_repr(),
            [key for key, own in vars(each).items() if "hooks" in key and own],
        )
        for name, each in network.named_modules()
    ]


class Call(NamedTuple):
    """One pass: the arguments of `PolicyNetwork.outputs`, and the same for the kernels."""

    inputs: Inputs
    rnn_state: Tensor | None
    critic: bool
    parameters: list[Tensor]
    located: Located
    seen: Observations
    # What `forward` writes: the activations, for `backward`, and its results.
    kept: np.ndarray
    outputs: Outputs


class Passes:
    """Computes `PolicyNetwork.outputs`, and later their gradient, on so many `threads`."""

    def __init__(self, network: PolicyNetwork, threads: int) -> None:
        self._network = network
        self._packed = PackedNetwork(network)
        self._threads = threads
        self._sizes = list(map(math.prod, self._packed.shapes))

    def __call__(
        self, inputs: Inputs, rnn_state: Tensor | None, critic: bool
    ) -> NetworkOutputs | None:
        """Return the outputs, or None if only torch takes such inputs or weights."""
        if (call := self.prepare(inputs, rnn_state, critic)) is None:
            return None
        tracked = call.parameters if torch.is_grad_enabled() else ()
        logits, features, state, values = _Function.apply(self, call, *tracked)
        return NetworkOutputs(logits, features, state, {}, values)

    def prepare(self, inputs: Inputs, rnn_state: Tensor | None, critic: bool) -> Call | None:
        """Return the pass for these arguments, or None if the kernels cannot take them."""
        packed, parameters = self._packed, self._packed.parameters()
        columns, rows = inputs, None
        pixels = packed.pixels.name if packed.pixels else ""
        if pixels and isinstance(inputs, SelectedRows) and inputs.is_untouched(pixels):
            columns, rows = inputs.columns, inputs.rows

        def read(name: str) -> Any:
            return _array((columns if name == pixels else inputs)[name])

        try:
            located = packed.located(parameters)
            seen = packed.observations(read, _array(rnn_state), _array(rows))
        except UnfitError:
            return None
        kept = aligned(len(seen.pixel_rows) * packed.columns)
        return Call(
            inputs, rnn_state, critic, parameters, located, seen, kept, packed.outputs(seen)
        )

    def forward(self, call: Call, compute: Callable[[int, int], None]) -> None:
        """Let the threads `compute` a pass, each for a range of sequences as in `forward_part`."""
        parts = min(self._threads, _part_count(call.seen))
        threads = self._threads_for(call.seen, parts)
        self._share(lambda _, start, stop: compute(start, stop), call.seen, parts, threads)

    def forward_part(self, call: Call, start: int, stop: int) -> None:
        """Compute the sequences from `start` to `stop`, in this thread."""
        work = self._packed.work(call.seen, start, stop)
        calls.forward(call.located.mlps[call.critic], call.seen, *work, call.kept, call.outputs)

    def features(self, call: Call) -> np.ndarray:
        """Return the critic's features [rows, width], after `forward`."""
        rows, (_, column) = len(call.seen.pixel_rows), self._packed.features[call.critic]
        return call.kept[column * rows : (column + self._packed.width) * rows].reshape(rows, -1)

    def backward(
        self,
        call: Call,
        logits: np.ndarray,
        values: np.ndarray,
        features: np.ndarray = NO_GRADIENT,
        before: Callable[[int, int], None] = lambda start, stop: None,
    ) -> list[Tensor | None]:
        """Return each parameter's gradient from those for the outputs, each [rows or 0, columns].

        Those that it puts into the `GRADIENT_ROOM` are None. `before` is called for each range of
        sequences, in the thread that takes it, and may write their gradients only then.
        """
        packed, seen, parameters = self._packed, call.seen, call.parameters
        trunk, column = packed.features[call.critic]
        sections = (ACTOR | ACTION_HEAD) * bool(len(logits)) | trunk * bool(len(features))
        sections |= (trunk | VALUE_HEAD) * bool(len(values))
        mlp = Mlp(packed.layers(sections), *call.located.mlps[0][1:])
        shared = call.kept, Outputs(logits, values, NO_GRADIENT), features, column

        def add_gradient(addresses: np.ndarray, start: int, stop: int) -> None:
            before(start, stop)
            calls.backward(mlp, seen, *packed.work(seen, start, stop), *shared, addresses)

        room, reached = GRADIENT_ROOM.get({}), [own & sections for own in packed.sections]
        if all(each.grad is None and id(each) in room for each in parameters):
            targets = [room[id(each)] for each in parameters]
            self._add_up(add_gradient, seen, targets)
            for each, target, is_reached in zip(parameters, targets, reached, strict=True):
                each.grad = target if is_reached else None
            return [None] * len(parameters)
        pieces = torch.zeros(sum(self._sizes), dtype=torch.float32).split(self._sizes)
        self._add_up(add_gradient, seen, pieces)
        found = zip(pieces, packed.shapes, reached, strict=True)
        return [piece.view(shape) if is_reached else None for piece, shape, is_reached in found]

    def in_torch(self, call: Call) -> list[Tensor | None]:
        """Return what `_Function` does, from torch's own layers."""
        outputs = self._network.outputs_in_torch(*call[:3])
        return [*outputs[:3], outputs.values]

    def _add_up(
        self,
        add_gradient: Callable[[np.ndarray, int, int], None],
        seen: Observations,
        targets: Sequence[Tensor],
    ) -> None:
        """Add the parts' gradients to `targets` in their order. Those are zeros in one tensor."""
        addresses, parts = np.array([each.data_ptr() for each in targets]), _part_count(seen)
        if parts == 1:
            add_gradient(addresses, 0, len(seen.memories))
            return
        offsets, last = addresses - addresses.min(), addresses.argmax()
        size = offsets[last] // 4 + self._sizes[last]
        total = targets[int(addresses.argmin())].as_strided([size], [1]).numpy()
        # A lone thread takes the parts in order, so they can share room that stays in its cache.
        threads = self._threads_for(seen, parts)
        others = aligned((parts - 1 if threads > 1 else 1) * size).reshape(-1, size)

        def compute(part: int, start: int, stop: int) -> None:
            if not part:
                add_gradient(addresses, start, stop)
                return
            (own := others[(part - 1) % len(others)]).fill(0)
            add_gradient(own.ctypes.data + offsets, start, stop)
            if threads == 1:
                np.add(total, own, total)

        self._share(compute, seen, parts, threads)
        for own in others if threads > 1 else ():
            total += own

    def _threads_for(self, seen: Observations, parts: int) -> int:
        work = len(seen.pixel_rows) * sum(self._sizes)
        return min(parts, self._threads) if work >= _LEAST_SHARED_WORK else 1

    def _share(
        self, compute: Callable[[int, int, int], None], seen: Observations, parts: int, threads: int
    ) -> None:
        """Call `compute(part, first sequence, end)` for each part. Idle threads sleep."""
        count = len(seen.memories)

        def run(thread: int) -> None:
            for part in range(thread, parts, threads):
                compute(part, part * count // parts, (part + 1) * count // parts)

        running = [_pool(self._threads).submit(run, thread) for thread in range(1, threads)]
        run(0)
        for each in running:
            each.result()


class _Function(torch.autograd.Function):
    """From the parameters to the logits, the features, the next state and the values."""

    @staticmethod
    def forward(ctx: Any, passes: Passes, call: Call, *parameters: Tensor) -> Any:
        passes.forward(call, functools.partial(passes.forward_part, call))
        outputs, features = call.outputs, torch.from_numpy(passes.features(call))
        ctx.passes, ctx.call = passes, call
        ctx.save_for_backward(features, *parameters)
        ctx.set_materialize_grads(False)
        state = None if call.rnn_state is None else torch.from_numpy(outputs.memories)
        values = torch.from_numpy(outputs.values[:, 0]) if call.critic else None
        return torch.from_numpy(outputs.logits), features, state, values

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        _ = ctx.saved_tensors  # This raises if any of them has been changed since.
        passes, call, (logits, features, state, values) = ctx.passes, ctx.call, given
        if torch.is_grad_enabled() or state is not None:
            again = functools.partial(passes.in_torch, call)
            return None, None, *backward_in_torch(again, given, call.parameters)
        return None, None, *passes.backward(call, *map(as_rows, (logits, values, features)))


def as_rows(gradient: Tensor | None) -> np.ndarray:
    """Return an output's gradient as `Passes.backward` takes it."""
    if gradient is None:
        return NO_GRADIENT
    return gradient.contiguous().numpy().reshape(gradient.shape[0], -1)


def backward_in_torch(
    compute: Callable[[], Sequence[Any]], given: Sequence[Tensor | None], parameters: list[Tensor]
) -> list[Tensor | None]:
    """Return each parameter's gradient, from those `given` for what `compute` returns.

    Unlike that of the kernels, it can be differentiated, and can begin at the memory.
    """
    is_differentiated = torch.is_grad_enabled()
    with torch.enable_grad():
        pairs = [(a, b) for a, b in zip(compute(), given, strict=True) if b is not None]
    results, slopes = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
    trained = [each for each in parameters if each.requires_grad]
    found = iter(
        torch.autograd.grad(
            results, trained, slopes, create_graph=is_differentiated, allow_unused=True
        )
    )
    return [next(found) if each.requires_grad else None for each in parameters]


def _array(values: Tensor | None) -> Any:
    if values is None:
        return None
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
