"""Soft actor-critic (Haarnoja et al., 2018) for continuous, discrete and hybrid actions.

The discrete and the continuous part each have their own entropy and temperature, in that order.
Discrete actions are summed over exactly, and continuous ones are sampled.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from harness.algorithms.base import Loss, Schedules
from harness.algorithms.common.off_policy import OffPolicyAlgorithm, Transitions
from harness.algorithms.learner_info import LearnerInfo
from harness.policy.distributions.torch_form import HybridDistribution
from harness.policy.inputs import one_hot_actions
from harness.policy.layers import ACTIVATIONS, initialised
from harness.policy.network import PolicyNetwork, Trunk, TrunkInputs
from harness.spec.blocks.algorithms import SacSpec

# The target entropy of a branch is this share of the most that its allowed actions could have.
_DISCRETE_ENTROPY_SHARE = 0.2
# The target entropy of each continuous action.
_CONTINUOUS_ENTROPY = -1.0

Seen = TrunkInputs | Tensor


class TwinCritics(nn.Module):
    """Two Q-networks. Each takes the continuous actions, and adds a term for each discrete one.

    With a memory, the actions join after it, so that it remembers only what happened.
    """

    def __init__(self, network: PolicyNetwork, heads: int) -> None:
        """`heads` is the number of rewards that it values."""
        super().__init__()
        description, continuous = network.description, network.codec.continuous
        spec = description.network
        if not spec.hidden:
            description = description.with_network(hidden=[network.trunk.size])
        action_inputs = network.prev_action_size + (0 if spec.has_memory else continuous)
        trunks = [Trunk(description, network.vector_size, action_inputs) for _ in range(2)]
        self.trunks = nn.ModuleList(trunks)
        self._outputs = heads, 1 + sum(network.codec.branches)
        # Continuous actions learn only from Q's slope, which forms slowly behind a small head.
        gain = 1.0 if continuous else 0.1
        self.heads = nn.ModuleList(
            initialised(nn.Linear(trunk.size, math.prod(self._outputs)), gain) for trunk in trunks
        )
        self.after_memory = nn.ModuleList(
            nn.Sequential(
                initialised(nn.Linear(trunk.size + continuous, trunk.size)),
                ACTIVATIONS[spec.activation](),
            )
            for trunk in (trunks if spec.has_memory else ())
        )

    def see(self, network: PolicyNetwork, minibatch: Transitions, later: bool = False) -> Seen:
        """Return what `forward` takes, for the observations or the next ones.

        That is the inputs, or with a memory, each twin's features. Their memories begin empty.
        """
        if (windows := minibatch.windows) is None:
            return network.prepare(minibatch.next_observations if later else minibatch.observations)
        inputs, empty = network.prepare(windows.inputs), torch.zeros_like(windows.rnn_state)
        features = torch.stack([trunk(inputs, empty)[0] for trunk in self.trunks])
        return features.index_select(1, windows.later if later else windows.now)

    def forward(self, seen: Seen, continuous: Tensor, discrete: Tensor) -> Tensor:
        """Return Q [2, rows, heads] for the actions `continuous` [rows, n] and `discrete`.

        `discrete` is [rows, the branches' total size]. It holds one-hot actions, or their
        probabilities, which gives the expected Q.
        """
        if isinstance(seen, Tensor):
            pairs = zip(self.after_memory, seen, strict=True)
            features = [layer(torch.cat([own, continuous], dim=1)) for layer, own in pairs]
        else:
            # The trunk appends its `prev_action` to the observation, so the action goes there.
            actions = [continuous] if seen.prev_action is None else [seen.prev_action, continuous]
            inputs = seen._replace(prev_action=torch.cat(actions, dim=1))
            features = [trunk(inputs, None)[0] for trunk in self.trunks]
        outputs = torch.stack([head(own) for head, own in zip(self.heads, features, strict=True)])
        outputs = outputs.unflatten(2, self._outputs)
        return outputs[..., 0] + (outputs[..., 1:] * discrete[:, None]).sum(3)


class Sac(OffPolicyAlgorithm[SacSpec]):
    """Trains the actor, the critics and the temperatures with one optimiser."""

    Settings = SacSpec

    def __init__(
        self, spec: SacSpec, networks: Mapping[str, PolicyNetwork], learner: LearnerInfo
    ) -> None:
        super().__init__(spec, networks, learner)
        self.network.value_head.requires_grad_(False)
        self.critics = TwinCritics(self.network, 1 + len(spec.signals))
        self.target = self.make_target(self.critics)
        self._critic_weights = list(self.critics.parameters())
        self.log_temperatures = nn.Parameter(torch.full((2,), math.log(spec.temperature)))
        self.aux_modules = nn.ModuleDict({"critics": self.critics, "target": self.target})
        self.aux_modules.register_parameter("log_temperatures", self.log_temperatures)

    def loss(self, minibatch: Transitions, schedules: Schedules) -> Loss:
        """Return the sum of three losses, each a mean over rows. With α the temperatures:

        critics       (Q(s, a) − td_target)², for both twins and each head
        actor         −(min Q(s, π) + α · H(π)), with Q summed over the heads
        temperatures  log α · (H(π) − target entropy)
        """
        network = self.network
        codec = network.codec
        logits, _ = minibatch.run(network, critic=False)
        temperatures = self.log_temperatures.detach().exp()
        td_target = self.td_target(minibatch, temperatures)

        seen = self.critics.see(network, minibatch)
        actions = minibatch.actions
        discrete, continuous = one_hot_actions(actions, codec.branches).tensor_split(
            [sum(codec.branches)], dim=1
        )
        q = self.critics(seen, continuous, discrete)
        value_loss = (q - td_target).square().mean()

        # The actor's gradient passes through the critics, but must not train them.
        distribution = HybridDistribution(logits, codec)
        with _frozen(self._critic_weights):
            values, entropies = self._values_and_entropies(
                self.critics, seen.detach() if isinstance(seen, Tensor) else seen, distribution
            )
        policy_loss = -(values.sum(1) + entropies @ temperatures).mean()

        excess_entropies = entropies - self._target_entropies(distribution)
        temperature_loss = self.log_temperatures @ excess_entropies.detach().mean(0)
        return policy_loss + value_loss + temperature_loss, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropies.sum(1).mean(),
            "q": q[..., 0].mean(),
            "temperature": temperatures[1] if codec.continuous else temperatures[0],
        }

    @torch.no_grad()
    def td_target(self, minibatch: Transitions, temperatures: Tensor) -> Tensor:
        """Return reward + discount × (min Q_target(s', π) + α · H(π(s'))), as [rows, heads].

        Only the first head, that of the game's reward, has the entropy.
        """
        logits, _ = minibatch.run(self.network, later=True, critic=False)
        values, entropies = self._values_and_entropies(
            self.target,
            self.target.see(self.network, minibatch, later=True),
            HybridDistribution(logits, self.network.codec),
        )
        values[:, 0] += entropies @ temperatures
        streams = [(minibatch.rewards, minibatch.discounts), *minibatch.signals]
        rewards, discounts = map(torch.column_stack, zip(*streams, strict=True))
        return rewards + discounts * values

    def _values_and_entropies(
        self, critics: TwinCritics, seen: Seen, policy: HybridDistribution
    ) -> tuple[Tensor, Tensor]:
        """Return the policy's values by the lower twin [rows, heads], and entropies [rows, 2]."""
        no_columns = policy.mean[:, :0]
        log_probs = torch.cat([no_columns, *policy.branch_log_probs], dim=1)
        continuous, neg_log_prob = policy.rsample_squashed(self.generator)
        entropies = torch.stack([-(log_probs.exp() * log_probs).sum(1), neg_log_prob], dim=1)
        return critics(seen, continuous, log_probs.exp()).amin(0), entropies

    def _target_entropies(self, policy: HybridDistribution) -> Tensor:
        """Return the entropies [rows, 2] that the temperatures are tuned to reach."""
        targets = policy.mean.new_zeros(len(policy.mean), 2)
        for allowed in policy.allowed_counts():
            targets[:, 0] += _DISCRETE_ENTROPY_SHARE * allowed.log()
        targets[:, 1] = _CONTINUOUS_ENTROPY * self.network.codec.continuous
        return targets


@contextlib.contextmanager
def _frozen(weights: Sequence[Tensor]) -> Iterator[None]:
    """Treat these weights as constants in whatever the block computes."""
    trained = [each.requires_grad_(False) for each in weights if each.requires_grad]
    try:
        yield
    finally:
        for each in trained:
            each.requires_grad_()
