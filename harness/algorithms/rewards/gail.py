"""GAIL (Ho and Ermon, 2016), optionally with VAIL's bottleneck (Peng et al., 2019)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.algorithms.rewards.base import ROWS_PER_PASS, ObservationEncoder, RewardModel
from harness.algorithms.step_source import StepSource
from harness.algorithms.steps import Steps
from harness.data import demonstrations
from harness.policy.inputs import Spaces, TrunkInputs, as_floats
from harness.policy.layers import initialised
from harness.spec.blocks.rewards import GailSpec

# These are ML-Agents' values, which its users' settings are tuned for.
_PENALTY_WEIGHT = 10.0
_BOTTLENECK_WIDTH = 128
_BOTTLENECK_NATS = 0.5
_DUAL_RATE = 5e-4
_EPSILON = 1e-7


class Gail(RewardModel):
    """Pays −log(1 − D), where D is a discriminator's belief that a step is the expert's."""

    Settings = GailSpec

    # The weight of the bottleneck's loss.
    beta: Tensor

    def __init__(self, spec: GailSpec, spaces: Spaces) -> None:
        super().__init__(spec, spaces)
        self._expert = demonstrations.load(spec.demonstrations, spaces.description)
        self._expert_steps: Steps | None = None
        self.inputs = ObservationEncoder(spaces.description, spec.hidden)
        self.encoder = self.inputs.make_trunk(spaces.action_size + 1 if spec.use_actions else 0)
        width = self.encoder.size
        if spec.vail:
            self.code_mean = initialised(nn.Linear(width, _BOTTLENECK_WIDTH), gain=0.1)
            self.code_deviation = nn.Parameter(torch.ones(_BOTTLENECK_WIDTH))
            self.register_buffer("beta", torch.zeros(1))
            width = _BOTTLENECK_WIDTH
        self.head = initialised(nn.Linear(width, 1), gain=0.2)

    def reward(self, steps: Steps) -> Tensor:
        return torch.cat([self.replayed_reward(part) for part in steps.split(ROWS_PER_PASS)])

    def replayed_reward(self, steps: Steps) -> Tensor:
        self._expert_like(steps)
        logits, _ = self._judge(self._seen(steps), noisy=False)
        return -(1 - logits.sigmoid() * (1 - _EPSILON)).log()

    def loss(self, steps: Steps) -> Tensor:
        """Return the cross-entropy on these and as many expert's steps, with the penalties."""
        expert = self._expert_like(steps)
        theirs = self._seen(expert[self.rng.integers(len(expert), size=len(steps))])
        ours = self._seen(steps)
        (real, real_code), (fake, fake_code) = self._judge(theirs), self._judge(ours)
        self.log("expert_estimate", real.sigmoid())
        self.log("policy_estimate", fake.sigmoid())
        loss = (functional.softplus(-real) + functional.softplus(fake)).mean()
        loss = loss + _PENALTY_WEIGHT * self._gradient_penalty(ours, theirs)
        return loss + self._bottleneck_loss(real_code, fake_code) if self.spec.vail else loss

    def _expert_like(self, steps: Steps) -> Steps:
        """Return the expert's decisions on the learner of `steps`. They alone scale the inputs."""
        if self._expert_steps is None:
            source = StepSource(self._expert, self.inputs.description, steps.source.learner)
            self._expert_steps = Steps(source)
            if self.inputs.normalizer is not None and not self.inputs.normalizer.count:
                self.inputs.observe(self._expert_steps)
        return self._expert_steps

    def _seen(self, steps: Steps) -> TrunkInputs:
        """Return the discriminator's inputs, all as floats."""
        seen = self.inputs.prepare(steps.inputs)
        seen = seen._replace(images=[as_floats(each) for each in seen.images])
        if not self.spec.use_actions:
            return seen
        one_hots, continuous = steps.one_hot_actions.tensor_split([sum(self.spaces.branches)], 1)
        # As the game got them. Otherwise any action beyond the bounds would give the policy away.
        continuous = continuous.clamp(
            *continuous.new_tensor(self.spaces.description.codec().limits())
        )
        continuous = continuous * self.spaces.description.network.action_scale
        return seen._replace(
            prev_action=torch.cat([one_hots, continuous, steps.terminated[:, None]], dim=1)
        )

    def _judge(self, seen: TrunkInputs, noisy: bool = True) -> tuple[Tensor, Tensor]:
        """Return the logits of D [rows], and the features or the mean code that they are from."""
        features = code = self.encoder(seen, None)[0]
        if self.spec.vail:
            features = code = self.code_mean(features)
            if noisy:
                noise = self.rng.standard_normal(code.shape, np.float32)
                features = code + self.code_deviation * code.new_tensor(noise)
        return self.head(features)[:, 0], code

    def _gradient_penalty(self, ours: TrunkInputs, theirs: TrunkInputs) -> Tensor:
        """Return the mean of (‖∇D‖ − 1)², at random mixtures of the two."""
        mixtures: list[Tensor] = []

        def mix(first: Sequence[Tensor | None], second: Sequence[Tensor | None]) -> list[Tensor]:
            pairs = [
                (a, b)
                for a, b in zip(first, second, strict=True)
                if a is not None and b is not None
            ]
            mixed = [
                a.lerp(b, a.new_tensor(self.rng.random(a.shape, np.float32))) for a, b in pairs
            ]
            mixtures.extend(each.requires_grad_() for each in mixed)
            return mixed

        between = ours._replace(
            vector=next(iter(mix([ours.vector], [theirs.vector])), None),
            images=mix(ours.images, theirs.images),
            entities=mix(ours.entities, theirs.entities),
            prev_action=next(iter(mix([ours.prev_action], [theirs.prev_action])), None),
        )
        beliefs = self._judge(between)[0].sigmoid()
        gradients = torch.autograd.grad(beliefs.sum(), mixtures, create_graph=True)
        squares = torch.stack([each.square().flatten(1).sum(1) for each in gradients]).sum(0)
        return ((squares + _EPSILON).sqrt() - 1).square().mean()

    def _bottleneck_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        """Return β × (the codes' KL divergence − its target), and move β towards meeting that."""
        variance = self.code_deviation.square()
        terms = variance + (real.square() + fake.square()) / 2 - 1 - variance.log()
        excess = terms.sum(1).mean() - _BOTTLENECK_NATS
        loss = self.beta[0].clone() * excess
        self.beta.add_(_DUAL_RATE * excess.detach()).clamp_(min=0)
        self.log("beta", self.beta)
        return loss
