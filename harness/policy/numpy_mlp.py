"""A plain MLP's actor in NumPy. On a handful of rows it takes a third of torch's time."""

from collections.abc import Callable, Mapping

import numpy as np
from torch import Tensor

from harness.policy.description import (
    AGENT_INDEX,
    LOG_STD_RANGE,
    MASK_PENALTY,
    NORMALIZED_RANGE,
    VARIANCE_FLOOR,
    PolicyDescription,
)
from harness.policy.network import PolicyNetwork

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": lambda values: np.maximum(values, 0),
    "tanh": np.tanh,
    # The sigmoid through tanh, which cannot overflow.
    "swish": lambda values: values * (0.5 + 0.5 * np.tanh(0.5 * values)),
}


class NumpyMlp:
    """Its arrays share the network's memory, so weights that are loaded there are here too."""

    @staticmethod
    def suits(description: PolicyDescription) -> bool:
        special = [*description.images, *description.tables, *description.choices]
        spec = description.network
        return not (special or spec.lstm or spec.previous_action or spec.encoder)

    def __init__(self, description: PolicyDescription, network: PolicyNetwork) -> None:
        self._parts = [(part.name, part.kind == "pixels") for part in description.flat]
        self._mask = description.mask
        self._deviations = description.codec().numbers if description.style == "squashed" else 0
        self._activation = _ACTIVATIONS[description.network.activation]
        self._arrays = {name: _view(value) for name, value in network.state_dict().items()}
        hidden = [f"trunk.hidden.{depth}" for depth in range(len(network.trunk.hidden))]
        *self._hidden, self._head = (
            (self._arrays[f"{layer}.weight"].T, self._arrays[f"{layer}.bias"])
            for layer in [*hidden, "action_head"]
        )

    def logits(self, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        arrays, columns = self._arrays, []
        for name, is_pixels in self._parts:
            values = inputs[name].reshape(len(inputs[name]), -1)
            columns.append(values * np.float32(1 / 255) if is_pixels else values)
        features = columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1)
        if "normalizer.mean" in arrays:
            deviation = np.sqrt(arrays["normalizer.variance"] + VARIANCE_FLOOR)
            features = ((features - arrays["normalizer.mean"]) / deviation).clip(*NORMALIZED_RANGE)
        for depth, (weight, bias) in enumerate(self._hidden):
            features = features @ weight + bias
            if depth == 0 and AGENT_INDEX in inputs:
                features += arrays["trunk.agent_embedding.weight"][inputs[AGENT_INDEX]]
            features = self._activation(features)
        logits: np.ndarray = features @ self._head[0] + self._head[1]
        if self._mask is not None:
            logits[:, : self._mask.size] -= np.float32(MASK_PENALTY) * (
                inputs[self._mask.name] == 0
            )
        if self._deviations:
            logits[:, -self._deviations :] = logits[:, -self._deviations :].clip(*LOG_STD_RANGE)
        if "log_std" not in arrays:
            return logits
        log_std = np.tile(arrays["log_std"].clip(*LOG_STD_RANGE), (len(logits), 1))
        return np.concatenate([logits, log_std], axis=1)


def _view(value: Tensor) -> np.ndarray:
    return value.detach().numpy()
