"""The forward pass for acting, through the kernels. New weights cost it only a copy."""

import numpy as np

from harness.kernels import blas, calls
from harness.kernels.packing import PackedNetwork
from harness.policy.description import RNN_STATE
from harness.policy.forward import NetworkOutput, WeightWatch
from harness.policy.network import PolicyNetwork
from harness.store.formats import Arrays


class KernelForward:
    """`TorchForward` for a network that `has_kernels`."""

    def __init__(self, network: PolicyNetwork, with_values: bool) -> None:
        blas.use_one_thread()
        self._packed = PackedNetwork(network)
        self._logit_count = network.codec.logit_count
        self._state_size = network.rnn_state_size
        self.with_values = with_values
        self._watch = WeightWatch([network.state_dict()])
        self._rows = np.arange(0)
        self._scratch = np.empty(0, np.float32)

    def __call__(self, inputs: Arrays) -> NetworkOutput:
        if self._watch.has_changed():
            # A critic with its own LSTM needs its state in any case, for learning.
            self._mlp = self._packed.mlp(self.with_values or self._state_size > 0)
        seen = self._packed.observations(inputs, inputs.get(RNN_STATE))
        count = len(seen.pixels)
        if seen.memories.shape != (count, self._state_size):
            raise ValueError(f"Each of {count} rows needs a memory of {self._state_size} numbers.")
        if count > len(self._rows):
            self._rows = np.arange(count)
            self._scratch = np.empty(count * self._packed.columns, np.float32)
        logits = np.empty((count, self._logit_count), np.float32)
        values = np.empty(count, np.float32)
        state = np.empty((count, self._state_size), np.float32)
        calls.predict(self._mlp, seen, self._rows[:count], self._scratch, logits, values, state)
        return NetworkOutput(
            logits, state if self._state_size else None, values if self.with_values else None
        )
