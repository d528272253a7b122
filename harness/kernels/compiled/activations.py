"""The hidden layers' activations, and their slopes."""

import numpy as np

from envs.compiling import compiled, inlined

CODES = {"relu": 0, "tanh": 1, "swish": 2}
RELU, TANH, SWISH = CODES.values()

_ONE = np.float32(1)
# Beyond this, a sigmoid is 0 or 1 in float32.
_REACH = np.float32(20)
_SQUARINGS = 6


@inlined
def sigmoid(value: np.float32) -> np.float32:
    """Return 1 / (1 + exp(−value)) within 1e-5. Unlike `math.exp`, a series can be vectorised."""
    value = _REACH if value > _REACH else value
    value = -_REACH if value < -_REACH else value
    small = value * np.float32(-1 / 2**_SQUARINGS)
    power = _ONE
    for order in range(6, 0, -1):
        power = _ONE + power * small * np.float32(1 / order)
    for _ in range(_SQUARINGS):
        power *= power
    return _ONE / (_ONE + power)


@inlined
def tanh(value: np.float32) -> np.float32:
    """Return the hyperbolic tangent within 2e-5."""
    share = sigmoid(value + value)
    return share + share - _ONE


@compiled
def apply(code: int, values: np.ndarray, slopes: np.ndarray) -> None:
    """Apply an activation to flat `values` in place. All but ReLU write their derivative too."""
    if code == RELU:
        for index in range(len(values)):
            values[index] = np.float32(0) if values[index] < 0 else values[index]
    elif code == TANH:
        for index in range(len(values)):
            result = tanh(values[index])
            values[index], slopes[index] = result, _ONE - result * result
    else:
        for index in range(len(values)):
            share = sigmoid(values[index])
            result = values[index] * share
            values[index], slopes[index] = result, share + result * (_ONE - share)


@compiled
def through(code: int, deltas: np.ndarray, kept: np.ndarray) -> None:
    """Multiply flat `deltas` by the derivative. `kept` are the slopes, or a ReLU's outputs."""
    if code == RELU:
        for index in range(len(deltas)):
            deltas[index] = deltas[index] if kept[index] > 0 else np.float32(0)
    else:
        for index in range(len(deltas)):
            deltas[index] *= kept[index]
