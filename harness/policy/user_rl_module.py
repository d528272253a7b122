"""Lets one of RLlib's `TorchRLModule`s stand where a `Network` does.

Only the user's module imports Ray. The keys of a batch are the values of RLlib's `Columns`.
"""

import sys
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tree
from torch import Tensor, nn

from envs.errors import EnvSetupError
from harness.policy.description import PREVIOUS_ACTION
from harness.policy.inputs import Spaces, short_name
from harness.policy.rllib_forms import logit_columns, nested, space_of
from harness.policy.spaces import Part

_LOGITS = "action_dist_inputs"
_USUAL_DISTRIBUTIONS = "ray.rllib.core.distribution."
_NOT_EXTRAS = (_LOGITS, "embeddings", "state_out")


def is_rl_module(found: object) -> bool:
    """Return whether this is a subclass of `TorchRLModule`. If it is, RLlib has been imported."""
    rllib = sys.modules.get("ray.rllib.core.rl_module.torch.torch_rl_module")
    return bool(rllib and isinstance(found, type) and issubclass(found, rllib.TorchRLModule))


class RLModuleNetwork(nn.Module):
    """Calls a module as RLlib's learner does, both for acting and for learning.

    Our memory is one vector that begins as zeros. So it holds the parts of the module's state side
    by side, less their initial values.
    """

    sees_global_state = False
    has_messages = False
    _columns: Tensor
    _initial: Tensor

    def __init__(self, module_class: Any, spaces: Spaces, model_config: dict[str, Any]) -> None:
        super().__init__()
        description = self._description = spaces.description
        spec = description.network
        if "max_seq_len" in model_config:
            raise EnvSetupError("max_seq_len is network.sequence_length here. Set that instead.")
        is_told = spec.agent_id or spec.previous_action or spec.previous_reward
        if not spec.flatten and (spec.normalize or is_told):
            raise EnvSetupError(
                "an RLlib module gets the game's own observations, which normalize, agent_id, "
                "previous_reward and previous_action do not change. Set network.flatten: true, or "
                "turn them off."
            )
        if not spec.flatten and description.preferences:
            raise EnvSetupError(
                "an RLlib module gets the game's own observations, which have no social "
                "preferences. Set network.flatten: true, or network.preferences: []."
            )
        observation_space = space_of(description.observations)
        if spec.flatten:
            size = spaces.observation_size + spaces.agents * spec.agent_id
            size += spaces.action_size * spec.previous_action
            observation_space = gym.spaces.Box(-np.inf, np.inf, (size,))
        self.rl_module = module_class(
            observation_space=observation_space,
            action_space=space_of(description.actions),
            inference_only=False,
            model_config={**model_config, "max_seq_len": spec.sequence_length},
        )
        self._check_module()
        self._first_state = self.rl_module.get_initial_state()
        leaves = [torch.as_tensor(each).float() for each in tree.flatten(self._first_state)]
        self._shapes = [each.shape for each in leaves]
        initial = torch.cat([torch.zeros(0), *(each.detach().flatten() for each in leaves)])
        self.state_size = len(initial)
        # Saved, because a module may draw its initial state.
        self.register_buffer("_initial", initial, persistent=bool(self.state_size))
        columns = torch.tensor(logit_columns(description.actions)).argsort()
        self.register_buffer("_columns", columns, persistent=False)

    def forward(self, inputs: dict[str, Tensor], state: Tensor | None) -> dict[str, Tensor]:
        """Do `Network.forward`. The logits end with the log deviations of continuous actions."""
        batch = {"obs": self._observations(inputs)}
        if state is None:
            batch = tree.map_structure(lambda each: each[:, 0], batch)
        else:
            parts = (state + self._initial).split([shape.numel() for shape in self._shapes], 1)
            shaped = [p.reshape(-1, *shape) for p, shape in zip(parts, self._shapes, strict=True)]
            batch["state_in"] = tree.unflatten_as(self._first_state, shaped)
        # `forward_train` would also switch to train mode, while a runner may be acting.
        given = self.rl_module._forward_train(batch)  # noqa: SLF001
        if getattr(given.get(_LOGITS), "shape", [0])[-1] != len(self._columns):
            raise EnvSetupError(
                f"'{self._description.network.module}' must return {len(self._columns)} "
                f"`{_LOGITS}` for each row. Train any other module with the algorithm rllib."
            )
        steps = given[_LOGITS].shape[:-1]
        outputs = {
            name: each
            for name, each in given.items()
            if name not in _NOT_EXTRAS
            and torch.is_tensor(each)
            and each.shape[: len(steps)] == steps
        }
        outputs["logits"] = given[_LOGITS].index_select(-1, self._columns)
        if hasattr(self.rl_module, "compute_values"):
            outputs["value"] = self.rl_module.compute_values(batch, given.get("embeddings"))
        else:
            outputs["value"] = outputs["logits"].amax(-1)
        if state is None:
            return {name: each[:, None] for name, each in outputs.items()}
        after = [each.flatten(1) for each in tree.flatten(given["state_out"])]
        return {**outputs, "state": torch.cat(after, 1) - self._initial}

    def critic(self, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> Tensor:
        """Do `Network.critic`."""
        return outputs["value"]

    def _observations(self, inputs: dict[str, Tensor]) -> Any:
        """Return one vector, or the observations in the game's form, each [batch, time, ...]."""
        if self._description.network.flatten:
            names = ("flat", "agent_id", PREVIOUS_ACTION)
            return torch.cat([inputs[name] for name in names if name in inputs], 2)
        return nested(self._description.observations, lambda part: _as_observed(part, inputs))

    def _check_module(self) -> None:
        name, module = f"'{self._description.network.module}'", self.rl_module
        if self._description.style != "greedy" and not hasattr(module, "compute_values"):
            raise EnvSetupError(f"{name} has no critic. Give it RLlib's `compute_values`.")
        try:
            kind = module.get_train_action_dist_cls()
        except ValueError:  # RLlib has no default for several branches.
            return
        if not kind.__module__.startswith(_USUAL_DISTRIBUTIONS) or "Squashed" in kind.__name__:
            raise EnvSetupError(
                f"{name} draws its actions from {kind.__name__}. Train it with the algorithm rllib."
            )


def _as_observed(part: Part, inputs: dict[str, Tensor]) -> Tensor:
    """Undo `inputs.encoded`. An exported network has only that form to start from."""
    if part.kind == "mask" or not part.size:  # Masks are applied to the logits afterwards.
        ones = torch.ones_like(inputs["flat"][..., :1]).expand(-1, -1, part.size)
        return ones.reshape(*ones.shape[:2], *part.shape)
    values = inputs[short_name(part)]
    if part.kind != "choices":
        return (values * 255 + 0.5).to(torch.uint8) if part.kind == "pixels" else values
    one_hots = zip(values.split(part.sizes, 2), part.starts, strict=True)
    chosen = torch.stack([each.argmax(2) + start for each, start in one_hots], 2)
    return chosen.reshape(*chosen.shape[:2], *part.shape)
