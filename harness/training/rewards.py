"""Makes the reward that a policy learns from: normalised, and with its intrinsic rewards added."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from envs.seeding import derive_seed
from harness.algorithms.base import Schedules
from harness.algorithms.common.returns import gae
from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.logs import Statistics, take_means
from harness.algorithms.rewards.base import RewardModel
from harness.algorithms.step_source import StepSource
from harness.algorithms.steps import Steps
from harness.data.trajectories import Fragment, signal_column
from harness.errors import RunError
from harness.policy.inputs import Spaces
from harness.policy.network import arrays_of, load_arrays
from harness.spec.blocks.algorithm import AlgorithmSpec
from harness.spec.blocks.rewards import RewardSpec, by_label
from harness.store.checkpoints import with_prefix
from harness.store.formats import Arrays
from harness.training import gradients

# A normalised reward is clipped to this, since the first of a rare kind would be huge.
_NORMALIZED_LIMIT = 10.0
# No label of a reward model can be this.
_NORMALIZER = "return scale"


class RunningScale(nn.Module):
    """The root mean square of all the values that it has been given, on any worker."""

    totals: Tensor

    def __init__(self) -> None:
        super().__init__()
        # The number of values and the sum of their squares.
        self.register_buffer("totals", torch.zeros(2, dtype=torch.float64))

    def add(self, values: np.ndarray, source: StepSource) -> float:
        """Count in every worker's `values`, and return the factor that scales all so far to 1."""
        own = np.array([values.size, np.square(values, dtype=float).sum()]) * bool(source.share)
        self.totals += self.totals.new_tensor(source.learner.total(own))
        return self.factor()

    def factor(self) -> float:
        """Return the factor that scales all values so far to 1."""
        count, squares = self.totals.tolist()
        return math.sqrt(count / squares) if squares else 1.0


class ModelTrainer:
    """One reward model of one policy, with its optimiser."""

    def __init__(
        self, spec: RewardSpec, spaces: Spaces, learner: LearnerInfo, saved: Arrays
    ) -> None:
        self._spec = spec
        self._learner = learner
        self.model: RewardModel = spec.load_class()(spec, spaces)
        self._modules = nn.ModuleDict({"model": self.model, "scale": RunningScale()})
        self._modules.to(learner.device)
        # The factors of the last update: the normalising one, and its weight.
        self._factor = self.weight = 1.0
        self._named = gradients.trainable(self.model)
        self._optimizer = torch.optim.Adam([{"params": list(self._named.values())}])
        self._gradient = gradients.FlatGradient(self._named.values(), learner.peers)
        moments = with_prefix("optimizer/", saved)
        if gradients.fits(self._modules, weights := with_prefix("weights/", saved)):
            load_arrays(self._modules, weights)
            gradients.load_optimizer(self._optimizer, self._named, moments)
            gradients.load_state(self.model.state, with_prefix("state/", saved), learner.device)
        elif moments:  # With `init_from` there are none, and the model may be another.
            raise gradients.other_layers(f"The reward model {spec.name}")

    def to_arrays(self) -> Arrays:
        """Return a copy of all that the constructor restores."""
        tables = {
            "weights": arrays_of(self._modules),
            "optimizer": gradients.optimizer_arrays(self._optimizer, self._named),
            "state": gradients.state_arrays(self.model.state, self._spec.name),
        }
        return {f"{kind}/{key}": each for kind, own in tables.items() for key, each in own.items()}

    @torch.no_grad()
    def rewards(self, steps: Steps) -> np.ndarray:
        """Return the model's rewards [rows] for new steps: normalised, weighted and limited."""
        name = self._spec.name
        given = torch.as_tensor(self.model.eval().reward(steps))
        if given.shape != (len(steps),):
            raise RunError(
                f"The reward of {name} must have the shape [{len(steps)}], with a value for each "
                f"step, not {list(given.shape)}."
            )
        if not steps.source.share:
            given = torch.zeros_like(given)
        if not given.isfinite().all():
            raise RunError(f"The reward of {name} is NaN or infinite. Mend it, and resume.")
        rewards = given.float().cpu().numpy()
        if self._spec.normalize:
            scale = self._modules["scale"]
            assert isinstance(scale, RunningScale)
            self._factor = scale.add(rewards, steps.source)
        return self._weighted(rewards)

    @torch.no_grad()
    def replayed_rewards(self, steps: Steps) -> np.ndarray | None:
        """Return the same for steps from a replay buffer, if the model can judge those."""
        given = self.model.eval().replayed_reward(steps)
        return None if given is None else self._weighted(given.float().cpu().numpy())

    def _weighted(self, rewards: np.ndarray) -> np.ndarray:
        if self._spec.normalize:
            rewards = (rewards * self._factor).clip(-_NORMALIZED_LIMIT, _NORMALIZED_LIMIT)
        limit = self._spec.limit or np.inf
        return (self.weight * rewards).clip(-limit, limit)

    def train(self, steps: Steps, agent_steps: int, learning_rate: float, seed: int) -> None:
        """Take the gradient steps for an update that has `agent_steps` on all learners together."""
        model, share = self.model.train(), steps.source.share
        model.rng = self._learner.rng(derive_seed(seed, "model"))
        self._optimizer.param_groups[0]["lr"] = learning_rate
        losses = []
        for rows in self._minibatches(len(steps), agent_steps, seed):
            self._learner.on_step()
            loss = model.loss(steps[rows]).mean()
            self._optimizer.zero_grad()
            if loss.requires_grad:
                loss.backward()
            self._gradient.average(share)
            self._optimizer.step()
            model.log("loss", loss)
            losses.append(loss.detach())
        if share and losses and not torch.stack(losses).isfinite().all():
            raise RunError(f"The loss of {self._spec.name} is not finite. Lower its learning_rate.")
        if self._spec.is_users or losses:
            gradients.average_buffers(model, self._learner.peers)

    def _minibatches(self, rows: int, agent_steps: int, seed: int) -> Iterator[np.ndarray]:
        spec = self._spec
        if not (self._named and spec.epochs):
            return
        count = math.ceil(spec.epochs * agent_steps / spec.minibatch_size)
        size = math.ceil(spec.epochs * agent_steps / count / self._learner.count)
        rng = self._learner.rng(seed)
        orders = [rng.permutation(rows) for _ in range(math.ceil(count * size / rows))]
        yield from np.concatenate(orders)[: count * size].reshape(count, size)


class PolicyRewards:
    """One policy's reward normaliser and reward models, on one worker."""

    def __init__(
        self, spec: AlgorithmSpec, spaces: Spaces, learner: LearnerInfo, saved: Arrays, seed: int
    ) -> None:
        self._spec = spec
        self._learner = learner
        self._description = spaces.description
        self._scale = RunningScale().to(learner.device)
        load_arrays(self._scale, with_prefix(f"{_NORMALIZER}/", saved))
        self.models: dict[str, ModelTrainer] = {}
        for label, settings in by_label(spec.intrinsic_rewards).items():
            torch.manual_seed(derive_seed(seed, label))
            own = with_prefix(f"{label}/", saved)
            self.models[label] = ModelTrainer(settings, spaces, learner, own)

    def to_arrays(self) -> Arrays:
        """Return a copy of all that the constructor restores."""
        tables = {label: model.to_arrays() for label, model in self.models.items()}
        if self._spec.normalize_rewards:
            tables[_NORMALIZER] = arrays_of(self._scale)
        return {f"{name}/{key}": each for name, own in tables.items() for key, each in own.items()}

    def apply(
        self,
        source: StepSource,
        agent_steps: int,
        schedules: Schedules,
        seed: int,
    ) -> tuple[Fragment, Statistics]:
        """Return the fragment with the rewards to learn from, and statistics. Train the models."""
        fragment = source.fragment
        rewards = fragment.steps["reward"].copy()
        signals: Arrays = {}
        statistics: Statistics = {}
        if self._spec.normalize_rewards:
            statistics["reward_factor"] = self._normalising_factor(source)
            rewards = self.normalised(fragment).steps["reward"]
        for label, trainer in self.models.items():
            steps = Steps(source)
            prefix = f"{label}_"
            own = {k.removeprefix(prefix): v for k, v in schedules.items() if k.startswith(prefix)}
            trainer.model.schedules = own
            trainer.weight = own["weight"]
            if limit := trainer.model.spec.until_reward_density:
                paid = np.count_nonzero(fragment.steps["reward"][source.is_counted])
                density = float(self._learner.total(paid)) / agent_steps
                trainer.weight *= max(0, 1 - density / limit)
            added = trainer.rewards(steps)
            if label in self._spec.signals:
                signals[signal_column(label)] = np.zeros_like(rewards)
            signals.get(signal_column(label), rewards)[source.is_decision] += added
            # A user's model that only counts has no learning rate, but its counts are averaged.
            trainer.train(steps, agent_steps, own.get("learning_rate", 0), derive_seed(seed, label))
            logged = take_means(trainer.model.logged) | {"reward": float(added.mean())}
            statistics |= {prefix + name: value for name, value in logged.items()}
        steps_with_rewards = {**fragment.steps, **signals, "reward": rewards}
        return dataclasses.replace(fragment, steps=steps_with_rewards), statistics

    def normalised(self, fragment: Fragment) -> Fragment:
        """Return a fragment with its rewards at the present scale of `normalize_rewards`."""
        if not self._spec.normalize_rewards:
            return fragment
        rewards = fragment.steps["reward"] * self._scale.factor()
        rewards = rewards.clip(-_NORMALIZED_LIMIT, _NORMALIZED_LIMIT)
        return dataclasses.replace(fragment, steps={**fragment.steps, "reward": rewards})

    def rewards_anew(self, fragment: Fragment) -> Fragment:
        """Give a fragment from a replay buffer the rewards that its signals would give now."""
        steps = Steps(StepSource(fragment, self._description, self._learner))
        for label in self._spec.signals:
            if (rewards := self.models[label].replayed_rewards(steps)) is not None:
                fragment.steps[signal_column(label)][steps.rows] = rewards
        return fragment

    def _normalising_factor(self, source: StepSource) -> float:
        """Return one over the running deviation of the discounted returns within a rollout."""
        fragment, tensor = source.fragment, self._learner.tensor
        rewards = tensor(fragment.steps["reward"])
        lengths, terminated = fragment.sequences["length"], fragment.sequences["terminated"]
        _, returns = gae(rewards, 0 * rewards, lengths, terminated, self._spec.gamma, 1)
        mean, _ = self._learner.moments(returns, tensor(source.is_counted))
        return self._scale.add((returns - mean).cpu().numpy()[source.is_decision], source)
