"""Several small policies that differ only in their weights, acting in one pass.

With a few rows each, seven passes cost more in calls than in arithmetic. It follows
`PolicyNetwork`, and tests hold the two equal.
"""

from collections.abc import Callable, Sequence

import numpy as np

from harness.policy.actor import Actor
from harness.policy.description import (
    AGENT_INDEX,
    NORMALIZED_RANGE,
    VARIANCE_FLOOR,
    PolicyDescription,
)
from harness.policy.forward import WeightWatch
from harness.store.formats import Arrays

# Rows times weights of one layer. For more, NumPy wakes threads, which take other games' cores.
_MAX_PRODUCTS = 2**18
_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": lambda values: np.maximum(values, 0, out=values),
    "tanh": np.tanh,
    "swish": lambda values: values * (0.5 + 0.5 * np.tanh(0.5 * values)),
}


def is_plain(description: PolicyDescription) -> bool:
    """Return whether a policy is only hidden layers between flat inputs and sampled branches."""
    spec = description.network
    return (
        description.flat == list(description.observations)
        and description.style == "stochastic"
        and not (spec.users_class or spec.lstm or spec.previous_action)
        and not description.codec().continuous
    )


class Ensemble:
    """The forward pass of several actors that have one description, which `is_plain`."""

    def __init__(self, actors: Sequence[Actor]) -> None:
        self._count = len(actors)
        self._spec = actors[0].description.network
        self._parts = [(part.name, part.kind == "pixels") for part in actors[0].description.flat]
        self._states = [actor.network.state_dict() for actor in actors]
        self._watch = WeightWatch(self._states)
        hidden = [f"trunk.hidden.{depth}" for depth in range(len(self._spec.hidden))]
        self._layer_names = [*hidden, "action_head"]
        largest = max(self._states[0][f"{name}.weight"].numel() for name in self._layer_names)
        # The most rows that each actor may have in one pass.
        self.max_rows = _MAX_PRODUCTS // largest

    def logits(self, inputs: Arrays) -> np.ndarray:
        """Return logits [rows, logit_count]. Each actor has equally many rows, in turn."""
        if self._watch.has_changed():
            self._stack_weights()
        columns = []
        for name, is_pixels in self._parts:
            values = inputs[name].reshape(self._count, len(inputs[name]) // self._count, -1)
            columns.append(values * np.float32(1 / 255) if is_pixels else values)
        features = columns[0] if len(columns) == 1 else np.concatenate(columns, axis=2)
        if self._spec.normalize:
            features = ((features - self._mean) / self._deviation).clip(*NORMALIZED_RANGE)
        for depth, (matrices, biases) in enumerate(self._layers):
            if depth:
                features = _ACTIVATIONS[self._spec.activation](features)
            features = features @ matrices
            features += biases
            if depth == 0 and self._spec.agent_id:
                agents = inputs[AGENT_INDEX].reshape(self._count, -1, 1)
                features += np.take_along_axis(self._embeddings, agents, axis=1)
        return features.reshape(-1, features.shape[2])

    def _stack_weights(self) -> None:
        def stacked(name: str) -> np.ndarray:
            return np.stack([state[name].numpy() for state in self._states])

        self._layers = [
            (stacked(f"{name}.weight").swapaxes(1, 2).copy(), stacked(f"{name}.bias")[:, None])
            for name in self._layer_names
        ]
        if self._spec.normalize:
            self._mean = stacked("normalizer.mean")[:, None]
            self._deviation = np.sqrt(stacked("normalizer.variance") + VARIANCE_FLOOR)[:, None]
        if self._spec.agent_id:
            self._embeddings = stacked("trunk.agent_embedding.weight")
