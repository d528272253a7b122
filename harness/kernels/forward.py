"""The forward pass for acting, through the kernels and without any call to torch."""

from collections.abc import Sequence

import numpy as np

from harness.kernels import calls
from harness.kernels.compiled.mlp import Mlp
from harness.kernels.packing import PackedNetwork, aligned
from harness.policy.actor import MEMBER
from harness.policy.description import RNN_STATE
from harness.policy.forward import Forward, NetworkOutput
from harness.policy.network import PolicyNetwork
from harness.store.formats import Arrays


class KernelForward(Forward):
    """`TorchForward` for a network that `has_kernels`. It reads the weights where they lie."""

    def __init__(self, network: PolicyNetwork, with_values: bool) -> None:
        super().__init__(network, with_values)
        self._packed = PackedNetwork(network)
        self._activations = np.empty(0, np.float32)
        self.refresh()

    def refresh(self) -> None:
        """Find the weights anew, in case any has moved in memory."""
        self._located = self._packed.located(self._packed.parameters())
        self.mlp = self._located.mlps[self.with_values]

    def __call__(self, inputs: Arrays) -> NetworkOutput:
        return self._run(self.mlp, inputs)

    def _run(self, mlp: Mlp, inputs: Arrays) -> NetworkOutput:
        packed, state = self._packed, inputs.get(RNN_STATE)
        seen = packed.observations(inputs.__getitem__, state)
        if (size := len(seen.pixel_rows) * packed.columns) > len(self._activations):
            self._activations = aligned(size)
        logits, values, after = outputs = packed.outputs(seen)
        work = packed.work(seen, 0, len(seen.memories))
        calls.forward(mlp, seen, *work, self._activations, outputs)
        return NetworkOutput(
            logits, None if state is None else after, values[:, 0] if self.with_values else None
        )


class EnsembleKernelForward(KernelForward):
    """The pass of an `Ensemble` of these frozen networks, which `has_kernels`, in one call."""

    def __init__(self, networks: Sequence[PolicyNetwork]) -> None:
        super().__init__(networks[0], False)
        self._members = [KernelForward(each, False) for each in networks]
        # Each member's transposed matrices, and its row of `Mlp.members`.
        self._matrices: list[np.ndarray] = []
        self._addresses = np.zeros((0, 0), np.int64)

    def __call__(self, inputs: Arrays) -> NetworkOutput:
        if not self._matrices:
            self._addresses = np.array([self._prepare(each, inputs) for each in self._members])
        # Each member's rows must be together.
        order = inputs[MEMBER].argsort()
        inputs = {name: each.take(order, 0) for name, each in inputs.items()}
        mlp = self.mlp._replace(members=self._addresses[inputs[MEMBER]])
        logits, state, _ = self._run(mlp, inputs)
        back = order.argsort()
        return NetworkOutput(logits[back], None if state is None else state[back], None)

    def _prepare(self, member: KernelForward, inputs: Arrays) -> list[int]:
        """Keep the matrices that a member's own pass transposes, and return its addresses."""
        member(inputs)
        seen = self._packed.observations(inputs.__getitem__, inputs.get(RNN_STATE))
        self._matrices.append(self._packed.last_transposed(seen))
        mlp = member.mlp
        arrays = self._matrices[-1], mlp.mean, mlp.variance
        return [*(each.ctypes.data for each in arrays), *mlp.weights]
