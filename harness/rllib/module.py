"""A policy that we have trained, as an `RLModule` that stock RLlib can run and train."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.catalog import Catalog
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor

from harness.errors import InputError
from harness.policy.description import AGENT_INDEX, PREVIOUS_ACTION, RNN_STATE, PolicyDescription
from harness.policy.network import NetworkOutputs, PolicyNetwork, arrays_of, load_arrays
from harness.policy.rllib_forms import logit_columns, space_of
from harness.policy.spaces import Part

Batch = dict[str, Any]


def module_for(network: PolicyNetwork, agent_index: int) -> "TrainedModule":
    """Return a module with a copy of the network, which plays as the agent of this index."""
    description = network.description
    if description.traits.has_messages:
        raise InputError("RLlib does not tell a module who are teammates, as messages need.")
    if any(start for part in description.actions for start in part.starts):
        raise InputError("RLlib counts discrete actions from 0, and this policy's game does not.")
    return TrainedModule(
        observation_space=space_of(description.observations),
        action_space=space_of(description.actions),
        inference_only=False,
        model_config={
            "description": description.model_dump_json(),
            "weights": arrays_of(network),
            "agent_index": agent_index,
            "max_seq_len": description.network.sequence_length,
        },
    )


class TrainedModule(TorchRLModule, ValueFunctionAPI):
    """Takes the game's own observations, and gives actions as RLlib's `normalize_actions` wants.

    Its `model_config` has the weights, so RLlib can build it anew in any process. It draws its own
    actions, because the last one may be a part of its state.
    """

    def setup(self) -> None:
        description = PolicyDescription.model_validate_json(self.model_config["description"])
        self.network = PolicyNetwork(description)
        load_arrays(self.network, self.model_config["weights"])
        self._columns = logit_columns(description.actions)
        catalog = Catalog(gym.spaces.Box(0, 1, (1,)), self.action_space, {})
        self.action_dist_cls = catalog.get_action_dist_cls("torch")

    def get_initial_state(self) -> dict[str, np.ndarray]:
        network, state = self.network, {}
        if network.rnn_state_size:
            state[RNN_STATE] = np.zeros(network.rnn_state_size, np.float32)
        if network.description.network.previous_action:
            no_action = [-1] * len(network.codec.branches) + [0] * network.codec.continuous
            state[PREVIOUS_ACTION] = np.array(no_action, np.float32)
        return state

    def compute_values(self, batch: Batch, embeddings: Any = None) -> Tensor:
        """Return the critic's values [batch], or with a state [batch, time]."""
        values: Tensor = self._outputs(batch, True)[0].values
        return values.reshape(self._steps(batch))

    def _forward_inference(self, batch: Batch, **kwargs: Any) -> Batch:
        return self._act(batch, is_greedy=True)

    def _forward_exploration(self, batch: Batch, **kwargs: Any) -> Batch:
        return self._act(batch, is_greedy=self.network.description.style == "greedy")

    def _forward_train(self, batch: Batch, **kwargs: Any) -> Batch:
        if self.network.description.style != "stochastic":
            raise InputError("RLlib can play a policy of dqn, sac, vdn or qmix, but not train it.")
        return {Columns.ACTION_DIST_INPUTS: self._outputs(batch, False)[1]}

    @torch.no_grad()
    def _act(self, batch: Batch, is_greedy: bool) -> Batch:
        outputs, logits = self._outputs(batch, False)
        distribution = self.action_dist_cls.from_logits(logits)
        actions = (distribution.to_deterministic() if is_greedy else distribution).sample()
        result = {
            Columns.ACTION_DIST_INPUTS: logits,
            Columns.ACTION_LOGP: distribution.logp(actions),
        }
        if self.network.description.style == "squashed":
            actions = tree.map_structure(
                lambda a: a.tanh() if a.is_floating_point() else a, actions
            )
        if names := self.get_initial_state():
            last = self._rows_of(actions, self._steps(batch))[:, -1]
            state = {RNN_STATE: outputs.rnn_state, PREVIOUS_ACTION: last}
            result[Columns.STATE_OUT] = {name: state[name] for name in names}
        return {**result, Columns.ACTIONS: actions}

    def _outputs(self, batch: Batch, critic: bool) -> tuple[NetworkOutputs, Tensor]:
        """Return the network's outputs by row, and its logits in RLlib's order and shape."""
        description, steps = self.network.description, self._steps(batch)
        rows, state = math.prod(steps), batch.get(Columns.STATE_IN, {})
        inputs = {
            part.name: _part(batch[Columns.OBS], part)
            .reshape(rows, *part.shape)
            .to(getattr(torch, part.dtype))
            for part in description.observations
        }
        device = next(iter(inputs.values())).device
        inputs[AGENT_INDEX] = torch.full((rows,), self.model_config["agent_index"], device=device)
        if PREVIOUS_ACTION in state:
            previous = [state[PREVIOUS_ACTION][:, None]]
            if steps[1] > 1:
                previous.append(self._rows_of(batch[Columns.ACTIONS], steps)[:, :-1])
            inputs[PREVIOUS_ACTION] = torch.cat(previous, 1).flatten(0, 1)
        outputs = self.network.outputs(inputs, state.get(RNN_STATE), critic)
        sizes = sum(self.network.codec.branches), *[self.network.codec.continuous] * 2
        branches, means, log_stds = outputs.logits.split(sizes, 1)
        scale = description.network.action_scale
        logits = torch.cat([branches, means * scale, log_stds + math.log(scale)], 1)
        return outputs, logits[:, self._columns].unflatten(0, steps)

    def _steps(self, batch: Batch) -> tuple[int, ...]:
        """Return the sizes of a batch's first axis, and with a state of its second."""
        first = _part(batch[Columns.OBS], self.network.description.observations[0])
        return tuple(first.shape[: 1 + (Columns.STATE_IN in batch)])

    def _rows_of(self, actions: Any, steps: tuple[int, ...]) -> Tensor:
        """Return RLlib's actions in the layout of `ActionCodec`, as [batch, time, width]."""
        description = self.network.description
        scales = {"choices": 1, "numbers": description.network.action_scale}
        parts = sorted(description.actions, key=lambda part: part.kind)
        return torch.cat([_part(actions, p).reshape(*steps, -1) / scales[p.kind] for p in parts], 2)


def _part(nested: Any, part: Part) -> Tensor:
    for key in part.path:
        nested = nested[key]
    return nested
