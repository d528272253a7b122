"""Turns a checkpoint of ML-Agents into a model for Unity, without the game."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import gymnasium as gym
import onnx
from google.protobuf.message import DecodeError

from envs.description import ACTION_MASK
from envs.unity.behaviours import action_space, sensor_key
from harness.errors import InputError
from harness.exporting import to_onnx
from harness.importing.checkpoint import MlAgentsCheckpoint, under
from harness.importing.weights import convert_actor
from harness.policy.description import PolicyDescription
from harness.policy.network import arrays_of
from harness.spec.blocks.network import NetworkSpec

Shapes = Sequence[tuple[int, ...]]
_MOST_VALUES = 10**7


def export_checkpoint(path: Path, observations: str | None) -> bytes:
    """Return the model. `observations` has the sensors' shapes, as in "84x84x3, 8"."""
    checkpoint = MlAgentsCheckpoint(path)
    shapes = next(_known_shapes(checkpoint), None) if observations is None else _parse(observations)
    if shapes is None:
        raise InputError(
            f"{path} does not say which sensors it was trained on. Add their shapes in the order "
            'of their names, as in --observations "84x84x3, 8". Or let the game say, with '
            "`train --exp CONFIG --initialize-from RUN --inference`, which also exports."
        )
    description = describe(checkpoint, shapes)
    return to_onnx(description, arrays_of(convert_actor(checkpoint, description)))


def describe(checkpoint: MlAgentsCheckpoint, shapes: Shapes) -> PolicyDescription:
    """Return the description of a checkpoint's actor, for sensors of these shapes."""
    parts = [(sensor_key(index), gym.spaces.Box(0, 1, shape)) for index, shape in enumerate(shapes)]
    if checkpoint.branches:
        parts.append((ACTION_MASK, gym.spaces.Box(0, 1, (sum(checkpoint.branches),))))
    keys = {"kind": "unity", "shared_trunk": True, **checkpoint.network_keys()}
    if checkpoint.style == "squashed":
        keys["action_scale"] = 1
    return PolicyDescription.for_spaces(
        NetworkSpec.model_validate(keys),
        gym.spaces.Dict(parts),
        action_space(checkpoint.continuous, checkpoint.branches),
        is_for_unity=True,
        style=checkpoint.style,
    )


def _parse(text: str) -> Shapes:
    words = re.split(r"[\s,;]+", re.sub(r"\s*[xX×*]\s*", "x", text.strip()))
    if all(re.fullmatch(r"\d{1,7}(x\d{1,7}){0,2}", word) for word in words):
        shapes = [tuple(map(int, word.split("x"))) for word in words]
        if 0 < sum(map(math.prod, shapes)) <= _MOST_VALUES:
            return shapes
    raise InputError(
        '--observations must list shapes, as in "84x84x3, 20x6, 8" for an image (height, width, '
        "channels), a buffer and a vector."
    )


def _known_shapes(checkpoint: MlAgentsCheckpoint) -> Iterator[Shapes]:
    """Yield the shapes that its normalisers have, and those of the behaviour's earlier models."""
    sensors = under("processors.", checkpoint.policy)
    if sensors and "encoder" not in checkpoint.network_keys():
        yield [tuple(each.shape) for key, each in sensors.items() if key.endswith("running_mean")]
    folder = checkpoint.path.absolute().parent
    for file in [*sorted(folder.glob("*.onnx")), folder.parent / f"{folder.name}.onnx"]:
        try:
            inputs = {
                each.name: each for each in onnx.load_from_string(file.read_bytes()).graph.input
            }
        except (OSError, DecodeError):
            continue
        names = [*itertools.takewhile(inputs.__contains__, map(sensor_key, itertools.count()))]
        # Older models join all vectors into one input, and do not say where an image belongs.
        if not (names or "visual_observation_0" in inputs):
            names = [*inputs.keys() & {"vector_observation"}]
        sizes = [[d.dim_value for d in inputs[n].type.tensor_type.shape.dim[1:]] for n in names]
        if sizes:  # A model's images have their channels first.
            yield [(*each[1:], each[0]) if len(each) == 3 else tuple(each) for each in sizes]
