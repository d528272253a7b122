"""An RLlib learner that is fed with fragments, and has settings of its own for each policy."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from envs.seeding import derive_seed
from harness.errors import RunError
from harness.learning.fragment import Fragment
from harness.learning.module import PolicyModule, policy_spec
from harness.learning.plan import Plan
from harness.learning.ppo_loss import STATISTICS, ppo_loss
from harness.learning.training_set import TrainingSet
from harness.metrics.timers import Stopwatch
from harness.policy.description import PolicyDescription
from harness.store.checkpoints import PolicyState


@dataclass(frozen=True)
class Shard:
    """One learner's part of an update."""

    fragments: dict[str, Fragment]
    # For each epoch, by policy. The same on every learner, as they step together.
    minibatches: dict[str, int]
    # By policy: `AlgorithmSpec.schedules_at` this update.
    schedules: dict[str, dict[str, float]]
    seed: int
    threads: int


@dataclass(frozen=True)
class Learned:
    statistics: dict[str, dict[str, float | None]]
    seconds: dict[str, float]
    # Of the policies that learned, from the first learner only: all hold the same.
    states: dict[str, PolicyState] | None


class FragmentLearner(TorchLearner):
    def build(self) -> None:
        self._plan: Plan = self.config.plan
        torch.manual_seed(derive_seed(self._plan.spec.seed, "weights"))
        super().build()

    def add_policy(self, name: str, description: PolicyDescription) -> None:
        torch.manual_seed(derive_seed(self._plan.spec.seed, "weights", name))
        self.add_module(module_id=name, module_spec=policy_spec(description))

    def _make_module(self) -> Any:
        if self.config.gpu_without_ray:
            self._device = torch.device("cuda")
        return super()._make_module()

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        parameters = self.get_parameters(self.module[module_id])
        optimizer = torch.optim.Adam(parameters, eps=1e-5, fused=True)
        self.register_optimizer(module_id=module_id, optimizer=optimizer, params=parameters)

    def compute_loss_for_module(
        self, *, module_id: str, config: Any, batch: Any, fwd_out: Any
    ) -> torch.Tensor:
        module, now = self._policy(module_id), self._schedules[module_id]
        distribution = module.action_dist_cls(fwd_out[Columns.ACTION_DIST_INPUTS])
        loss, statistics = ppo_loss(
            distribution.logp(batch[Columns.ACTIONS]),
            distribution.entropy(),
            module.compute_values(batch, fwd_out[Columns.EMBEDDINGS]),
            batch,
            now["clip"],
            self._settings[module_id].value_weight,
            now["entropy"],
        )
        self._statistics[module_id].append(statistics)
        return loss

    def postprocess_gradients(self, gradients_dict: Any) -> Any:
        """Clips in place. A policy that has had all its minibatches has no gradients."""
        for name, settings in self._settings.items():
            if settings.max_gradient_norm:
                parameters = self.get_optimizer(name).param_groups[0]["params"]
                torch.nn.utils.clip_grad_norm_(parameters, settings.max_gradient_norm)
        return {}

    def update(self, *, training_data: Any, **kwargs: Any) -> Learned:
        shard: Shard = training_data.batch or training_data.batches[0]
        settings = {name: self._plan.spec.algorithm_for(name) for name in shard.fragments}
        self._settings, self._schedules = settings, shard.schedules
        torch.set_num_threads(shard.threads)
        stopwatch = Stopwatch()
        with stopwatch.timing("advantages"):
            sets = {
                name: TrainingSet(fragment, self._policy(name), settings[name], self.device)
                for name, fragment in shard.fragments.items()
            }
        with stopwatch.timing("gradients"):
            rng = np.random.default_rng(shard.seed)
            streams = {
                name: data.minibatches(shard.minibatches[name], settings[name].epochs, rng)
                for name, data in sets.items()
            }
            statistics = self._descend(streams)
        for name, fragment in shard.fragments.items():
            statistics[name]["explained_variance"] = sets[name].explained_variance
            self._update_normalizer(name, fragment)
        self.metrics.reduce()  # Empties the logger.
        states = self.policy_states(shard.fragments) if self._learner_index == 0 else None
        return Learned(statistics, stopwatch.take(), states)

    def policy_states(self, names: Iterable[str]) -> dict[str, PolicyState]:
        states = {}
        for name in names:
            moments = self.get_optimizer(name).state
            optimizer = {
                f"{layer}/{moment}": value.cpu().numpy().copy()
                for layer, parameter in self._policy(name).network.named_parameters()
                for moment, value in moments.get(parameter, {}).items()
            }
            states[name] = PolicyState(self._policy(name).weights(), optimizer)
        return states

    def load_policy_states(self, states: Mapping[str, PolicyState]) -> None:
        for name, state in states.items():
            self._policy(name).load_weights(state.weights)
            parameters = dict(self._policy(name).network.named_parameters())
            moments = self.get_optimizer(name).state
            for key, array in state.optimizer.items():
                layer, _, moment = key.rpartition("/")
                moments[parameters[layer]][moment] = torch.tensor(array, device=self.device)

    def _policy(self, name: str) -> PolicyModule:
        module: PolicyModule = self.module[name].unwrapped()
        return module

    def _descend(self, streams: dict[str, Iterator[dict]]) -> dict[str, Any]:
        """Takes the gradient steps, for all policies side by side. Gives their mean statistics."""
        for name in streams:
            self.get_optimizer(name).param_groups[0]["lr"] = self._schedules[name]["learning_rate"]
        self._statistics: dict[str, list[torch.Tensor]] = {name: [] for name in streams}
        for minibatches in itertools.zip_longest(*streams.values()):
            self._update({n: data for n, data in zip(streams, minibatches, strict=True) if data})
        means = {name: torch.stack(rows).mean(0) for name, rows in self._statistics.items()}
        for name, mean in means.items():
            if not mean.isfinite().all():
                raise not_finite(f"The loss of policy {name}")
        return {n: dict(zip(STATISTICS, mean.tolist(), strict=True)) for n, mean in means.items()}

    @torch.no_grad()
    def _update_normalizer(self, name: str, fragment: Fragment) -> None:
        """After the gradient steps, so that they see inputs scaled as the actor saw them."""
        network = self._policy(name).network
        if network.normalizer is None:
            return
        sums = []
        for rows in np.array_split(np.flatnonzero(fragment.is_decision()), 16):
            inputs = {
                key: torch.tensor(c[rows], device=self.device) for key, c in fragment.inputs.items()
            }
            flat = network.flat_inputs(inputs).double()
            sums.append(
                torch.stack([torch.ones_like(flat).sum(0), flat.sum(0), flat.square().sum(0)])
            )
        total = torch.stack(sums).sum(0)
        if self.distributed:
            torch.distributed.all_reduce(total)
        mean, square = total[1:] / total[0]
        variance = (square - mean**2).clamp(min=0)
        network.normalizer.add(int(total[0, 0]), mean.float(), variance.float())


def not_finite(what: str) -> RunError:
    return RunError(
        f"{what} is not finite. Lower algorithm.learning_rate, or look for huge rewards or "
        "observations. The last checkpoint is from before it."
    )
