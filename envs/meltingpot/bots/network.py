"""The network of DeepMind's bots, in NumPy, for many players at once."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import safetensors.numpy
from numpy.lib.stride_tricks import sliding_window_view

from envs.meltingpot.pixels import SPRITE

# Among `BotNetwork.appended`, it stands for the one-hot previous action, which begins as 0.
PREVIOUS_ACTION = "previous action"
GOAL = "GOAL"


class Layer(NamedTuple):
    """A dense layer with a kernel [in, out], or a convolution with one [height, width, in, out]."""

    kernel: np.ndarray
    bias: np.ndarray
    stride: int = 1

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Return the output for `rows` [rows, in], before any activation."""
        output = rows @ self.kernel.reshape(-1, len(self.bias))
        output += self.bias
        return output

    def convolve(self, images: np.ndarray) -> np.ndarray:
        """Return the output after ReLU, for float32 `images` [rows, height, width, in]."""
        windows = sliding_window_view(images, self.kernel.shape[:3], axis=(1, 2, 3))
        windows = windows[:, :: self.stride, :: self.stride, 0]
        output = _relu(self(windows.reshape(-1, self.kernel[..., 0].size)))
        return output.reshape(*windows.shape[:3], -1)


@dataclass(frozen=True, eq=False)
class BotNetwork:
    """Convolutions, dense layers, an LSTM and a head. All hidden layers have ReLU."""

    convolutions: list[Layer]
    # The names of what joins the convolutions' output, flat and unscaled.
    appended: list[str]
    torso: list[Layer]
    # On [input, hidden]. Its gates are input, candidate, forget and output.
    lstm: Layer
    head: list[Layer]
    # A puppet's head gives several rows of logits. This layer weighs them by the goal.
    goal: Layer | None

    @property
    def memory_size(self) -> int:
        """The size of the LSTM's hidden and cell state together."""
        return len(self.lstm.bias) // 2

    @property
    def action_count(self) -> int:
        """The number of logits."""
        return len(self.head[-1].bias) // (len(self.goal.bias) if self.goal else 1)

    @property
    def observation_names(self) -> list[str]:
        """The observations that it reads besides the view and the goal."""
        return [name for name in self.appended if name != PREVIOUS_ACTION]

    @property
    def sees_by_tile(self) -> bool:
        """Whether the first convolution sees each sprite of a view by itself."""
        first = self.convolutions[0]
        return (*first.kernel.shape[:2], first.stride) == (SPRITE, SPRITE, SPRITE)

    def see(self, views: np.ndarray) -> np.ndarray:
        """Return the first convolution's output for uint8 `views` [rows, height, width, 3]."""
        return self.convolutions[0].convolve(views / np.float32(255))

    def step(
        self,
        seen: np.ndarray,
        observations: Mapping[str, np.ndarray],
        previous_actions: np.ndarray,
        memory: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the logits [rows, actions] and the next memory [rows, memory_size].

        `seen` is from `see`. An episode begins with zeros as its memory and previous action.
        """
        for layer in self.convolutions[1:]:
            seen = layer.convolve(seen)
        one_hot = np.eye(self.action_count, dtype=np.float32)[previous_actions]
        parts = [one_hot if n == PREVIOUS_ACTION else observations[n] for n in self.appended]
        flat = [part.reshape(len(seen), -1) for part in [seen, *parts]]
        features = np.concatenate(flat, axis=1, dtype=np.float32)
        for layer in self.torso:
            features = _relu(layer(features))
        size = self.memory_size // 2
        gates = self.lstm(np.concatenate([features, memory[:, :size]], axis=1))
        admit, candidate, forget, emit = gates.reshape(-1, 4, size).swapaxes(0, 1)
        cell = _sigmoid(forget + 1) * memory[:, size:] + _sigmoid(admit) * np.tanh(candidate)
        features = hidden = _sigmoid(emit) * np.tanh(cell)
        for layer in self.head[:-1]:
            features = _relu(layer(features))
        logits = self.head[-1](features)
        if self.goal:
            weights = softmax(self.goal(observations[GOAL].astype(np.float32)))
            logits = (weights[:, None] @ logits.reshape(*weights.shape, -1))[:, 0]
        return logits, np.concatenate([hidden, cell], axis=1)

    def to_bytes(self) -> bytes:
        """Return the network as a safetensors file."""
        groups = {
            "convolutions": self.convolutions,
            "torso": self.torso,
            "lstm": [self.lstm],
            "head": self.head,
            "goal": [self.goal] if self.goal else [],
        }
        arrays = {
            f"{group}/{index}/{name}": np.array(value)
            for group, layers in groups.items()
            for index, layer in enumerate(layers)
            for name, value in layer._asdict().items()
        }
        arrays["appended"] = np.frombuffer(json.dumps(self.appended).encode(), np.uint8)
        return bytes(safetensors.numpy.save(arrays))

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Return the network that `to_bytes` gave this file for."""
        arrays = safetensors.numpy.load(content)

        def layers(group: str) -> list[Layer]:
            count = sum(key.startswith(f"{group}/") for key in arrays) // len(Layer._fields)
            parts = [[arrays[f"{group}/{i}/{n}"] for n in Layer._fields] for i in range(count)]
            return [Layer(kernel, bias, int(stride)) for kernel, bias, stride in parts]

        return cls(
            layers("convolutions"),
            json.loads(arrays["appended"].tobytes()),
            layers("torso"),
            layers("lstm")[0],
            layers("head"),
            next(iter(layers("goal")), None),
        )


def softmax(scores: np.ndarray) -> np.ndarray:
    """Return the probabilities for `scores` [rows, choices]."""
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def _relu(values: np.ndarray) -> np.ndarray:
    return np.maximum(values, 0, out=values)


def _sigmoid(values: np.ndarray) -> np.ndarray:
    # NumPy's tanh is vectorised and cannot overflow.
    return 0.5 + 0.5 * np.tanh(0.5 * values)
