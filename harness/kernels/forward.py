"""The forward pass for acting, through the kernels and without any call to torch."""

import numpy as np

from harness.kernels import calls
from harness.kernels.packing import PackedNetwork, aligned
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

    def __call__(self, inputs: Arrays) -> NetworkOutput:
        packed, state = self._packed, inputs.get(RNN_STATE)
        seen = packed.observations(inputs.__getitem__, state)
        if (size := len(seen.pixel_rows) * packed.columns) > len(self._activations):
            self._activations = aligned(size)
        logits, values, after = outputs = packed.outputs(seen)
        work = packed.work(seen, 0, len(seen.memories))
        calls.forward(self._located.mlps[self.with_values], seen, *work, self._activations, outputs)
        return NetworkOutput(
            logits, None if state is None else after, values[:, 0] if self.with_values else None
        )
