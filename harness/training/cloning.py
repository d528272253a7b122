"""Behavioural cloning: supervised steps that make a policy act as an expert did."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from harness.algorithms.learner_info import LearnerInfo
from harness.data import demonstrations
from harness.policy.distributions.torch_form import HybridDistribution
from harness.policy.network import PolicyNetwork
from harness.spec.blocks.algorithm import CloningSpec
from harness.store.checkpoints import with_prefix
from harness.store.formats import Arrays
from harness.training import gradients

# Its state is stored with the reward models', whose labels have no spaces.
_PREFIX = "behavioural cloning/optimizer/"


class Cloner:
    """One policy's demonstrations and optimiser, on one worker."""

    def __init__(
        self, spec: CloningSpec, network: PolicyNetwork, learner: LearnerInfo, saved: Arrays
    ) -> None:
        self._spec = spec
        self._network = network
        self._learner = learner
        expert = self._expert = demonstrations.load(spec.demonstrations, network.description)
        # Both are [units, rows in each]. A unit is one decision, or with a memory a chunk of them.
        is_decision = expert.is_decision()
        rows, is_real = np.flatnonzero(is_decision)[:, None], np.ones((1, 1), bool)
        if network.rnn_state_size:
            rows, is_real = expert.chunk_rows()
        is_trained = is_real & is_decision[rows]
        self._rows, self._is_trained = rows[is_trained.any(1)], is_trained[is_trained.any(1)]
        self._named = gradients.trainable(network)
        self._optimizer = torch.optim.Adam(self._named.values(), fused=True)
        self._gradient = gradients.FlatGradient(self._named.values(), learner.peers)
        gradients.load_optimizer(self._optimizer, self._named, with_prefix(_PREFIX, saved))

    def to_arrays(self) -> Arrays:
        """Return a copy of all that the constructor restores."""
        moments = gradients.optimizer_arrays(self._optimizer, self._named)
        return {_PREFIX + key: each for key, each in moments.items()}

    def train(self, learning_rate: float, seed: int) -> dict[str, float | None]:
        """Take one update's gradient steps, and return their mean loss."""
        if not learning_rate:
            return {}
        spec, learners = self._spec, self._learner.count
        self._optimizer.param_groups[0]["lr"] = learning_rate
        share = min(1, (spec.samples or math.inf) / self._expert.agent_steps)
        size = math.ceil(share * len(self._rows) / learners)
        count = min(size, math.ceil(share * self._expert.agent_steps / spec.minibatch_size))
        rng = self._learner.rng(seed)
        losses = []
        for _ in range(spec.epochs):
            for units in np.array_split(rng.permutation(len(self._rows))[:size], count):
                self._learner.on_step()
                loss = self.loss(units)
                self._gradient.collect(loss.backward)
                self._gradient.average()
                self._optimizer.step()
                losses.append(loss.detach())
        return {"cloning_loss": float(torch.stack(losses).mean())}

    def loss(self, units: np.ndarray) -> Tensor:
        """Return the branches' mean cross-entropy, plus a sampled action's mean squared error.

        A chunk begins with an empty memory.
        """
        network, tensor = self._network, self._learner.tensor
        rows = self._rows[units].ravel()
        kept = tensor(np.flatnonzero(self._is_trained[units]))
        inputs = {name: tensor(column[rows]) for name, column in self._expert.inputs.items()}
        if mask := network.description.mask:  # A person can take what a mask forbids.
            inputs[mask.name] = torch.ones_like(inputs[mask.name])
        actions = tensor(self._expert.steps["action"][rows])[kept]
        memory = actions.new_zeros(len(units), size) if (size := network.rnn_state_size) else None
        policy = HybridDistribution(network(inputs, memory, critic=False)[0][kept], network.codec)
        branches = policy.branch_log_probs
        loss = actions.new_zeros(())
        for index, log_probs in enumerate(branches):
            loss = loss + functional.nll_loss(log_probs, actions[:, index].long()) / len(branches)
        if not network.codec.continuous:
            return loss
        wanted = actions[:, len(branches) :]
        if network.description.style == "squashed":
            return loss + functional.mse_loss(policy.mean.tanh(), wanted)
        return loss + ((policy.mean - wanted).square() + (2 * policy.log_std).exp()).mean()
