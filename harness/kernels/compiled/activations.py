"""The hidden layers' activations, and their slopes."""

import math

import numpy as np

from envs.compiling import compiled, inlined

CODES = {"relu": 0, "tanh": 1, "swish": 2}
RELU, TANH, SWISH = CODES.values()

_ONE = np.float32(1)
# Beyond this, a sigmoid is 0 or 1 in float32.
_REACH = np.float32(20)
_SQUARINGS = 6
_LOG_2, _HALF = np.float32(math.log(2)), np.float32(0.5)
# Below the first, `exp` gives 0, so that no subnormal number slows what follows.
_LEAST, _MOST = np.float32(-60), np.float32(88)


@inlined
def exp(value: np.float32) -> np.float32:
    """Return e^value, as 2^n times a series. Unlike `math.exp`, that can be vectorised."""
    limited = _MOST if value > _MOST else value
    limited = _LEAST if limited < _LEAST else limited
    doublings = np.floor(limited * (_ONE / _LOG_2) + _HALF)
    rest, power = limited - doublings * _LOG_2, _ONE
    for order in range(7, 0, -1):
        power = _ONE + power * rest * np.float32(1 / order)
    scale = np.int32(np.int32(doublings) + 127 << 23).view(np.float32)
    return np.float32(0) if value < _LEAST else power * scale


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
