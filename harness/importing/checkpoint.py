"""One `.pt` file of ML-Agents: its tensors, and the network that they belong to."""

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.errors import InputError
from harness.spec.blocks.algorithm import PolicyStyle

Tensors = dict[str, Tensor]

ENCODER = "harness.recipes.mlagents:Encoder"
_MOST_BYTES = 2 * 2**30
# Their keys and ours. Older releases have other names for the same layers.
_RENAMED = {
    r"^network_body\.": "",
    r"^observation_encoder\.": "",
    r"^(_body_endoder|linear_encoder)\.": "body.",
    r"^action_model\._(continuous|discrete)_distribution\.": "actions.",
    r"^value_heads\.value_heads\.": "values.",
}
# By the shape of the first kernel: its filters and its side.
_IMAGE_ENCODERS = {(16, 8): "simple", (32, 8): "nature_cnn", (35, 3): "match3", (16, 3): "resnet"}


class MlAgentsCheckpoint:
    """`policy` has the actor's tensors under short names, and `part` gives any other network's."""

    def __init__(self, path: Path) -> None:
        """Read the file as weights only, or raise `InputError`."""
        self.path = path
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} is larger than 2 GB, so it is no checkpoint of ML-Agents.")
        try:
            _check_crcs(path)
            self._parts = torch.load(path, map_location="cpu", weights_only=True)
            self.policy = self._tensors("Policy")
            (steps,) = self._parts["global_step"].values()
            self.steps = int(steps)
        except Exception:
            raise InputError(
                f"{path} is damaged, or holds more than the weights that ML-Agents saves. "
                "Name an earlier checkpoint of that run."
            ) from None
        if not under("body.", self.policy):
            raise InputError(f"{path} is from before ML-Agents 0.26, whose layers are not known.")
        if not under("actions.", self.policy):
            raise InputError(
                f"{path} has no layer that chooses actions. Its behaviour had none in Behavior "
                "Parameters, or it is from before ML-Agents 0.26. Train that behaviour afresh."
            )
        self._check_finite(self.policy)

    def part(self, name: str, prefix: str = "") -> Tensors:
        """Return the tensors of one of its networks, or none if it lacks that."""
        tensors = self._tensors(name, prefix)
        self._check_finite(tensors)
        return tensors

    def _check_finite(self, tensors: Tensors) -> None:
        if not all(each.isfinite().all() for each in tensors.values()):
            raise InputError(
                f"{self.path} has weights that are NaN or infinite. Name an earlier checkpoint."
            )

    def _tensors(self, name: str, prefix: str = "") -> Tensors:
        renamed = {}
        for key, tensor in under(prefix, self._parts.get(name, {})).items():
            for pattern, replacement in _RENAMED.items():
                key = re.sub(pattern, replacement, key)
            renamed[key] = tensor.float()
        return renamed

    @property
    def style(self) -> PolicyStyle:
        """How it draws its actions."""
        return "squashed" if "Optimizer:q_network" in self._parts else "stochastic"

    @property
    def branches(self) -> list[int]:
        """The number of actions in each discrete branch."""
        return [len(each) for each in _biases(under("actions.branches.", self.policy))]

    @property
    def continuous(self) -> int:
        """The number of continuous actions."""
        return len(self.policy.get("actions.mu.bias", ()))

    def network_keys(self) -> dict[str, Any]:
        """Return the keys of the `network` block that its layers decide."""
        sensors = under("processors.", self.policy)
        body = under("body.", self.policy)
        widths = [len(bias) for key, bias in body.items() if re.fullmatch(r"\w+\.\d+\.bias", key)]
        normalize = any(".normalizer." in key for key in sensors)
        keys: dict[str, Any] = {
            "hidden": widths,
            "activation": "swish",
            "lstm": len(self.policy.get("lstm.lstm.bias_hh_l0", ())) // 4,
            "normalize": normalize,
        }
        goal = next((each for key, each in body.items() if "hypernet.0.weight" in key), None)
        if goal is None and all(".normalizer." in key for key in sensors):
            return keys
        arguments: dict[str, Any] = {"width": widths[0], "normalize": normalize}
        if kernels := [each.shape for each in sensors.values() if each.ndim == 4]:
            arguments["images"] = _IMAGE_ENCODERS.get((kernels[0][0], kernels[0][2]))
        elif any(".dense." in key for key in sensors):
            arguments["images"] = "fully_connected"
        if goal is not None:
            arguments |= {"layers": len(widths), "goal_size": goal.shape[1]}
            keys["hidden"] = []
        return keys | {"normalize": False, "encoder": ENCODER, "encoder_args": arguments}


def _check_crcs(path: Path) -> None:
    """Raise if a record does not match its CRC, which torch ignores. Before 1.6 it wrote none."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if record := archive.testzip():
                raise zipfile.BadZipFile(record)


def under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """Return the tensors whose keys begin with `prefix`, without it."""
    return {k.removeprefix(prefix): each for k, each in tensors.items() if k.startswith(prefix)}


def _biases(tensors: Tensors) -> list[Tensor]:
    return [each for key, each in tensors.items() if key.endswith("bias")]
