"""RLlib's PPO learner, fed with fragments. The loss, clipping and gradient sync are RLlib's."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core.columns import Columns
from ray.rllib.utils.schedules.scheduler import Scheduler

from envs.seeding import derive_seed
from harness.errors import RunError
from harness.learning.fragment import Fragment
from harness.learning.module import PolicyModule
from harness.learning.plan import Plan
from harness.learning.training_set import TrainingSet
from harness.metrics.timers import Stopwatch
from harness.store.checkpoints import PolicyState

# Ours, and RLlib's names for them.
_LOSS_TERMS = {"policy_loss": "policy_loss", "value_loss": "vf_loss", "entropy": "entropy"}


@dataclass(frozen=True)
class Shard:
    """One learner's part of an update."""

    fragments: dict[str, Fragment]
    # For each epoch, by policy. The same on every learner, as they step together.
    minibatches: dict[str, int]
    learning_rate: float
    entropy: float
    seed: int
    threads: int


@dataclass(frozen=True)
class Learned:
    statistics: dict[str, dict[str, float | None]]
    seconds: dict[str, float]
    # From the first learner only: all hold the same.
    states: dict[str, PolicyState] | None


class FragmentLearner(PPOTorchLearner):
    def build(self) -> None:
        self._plan: Plan = self.config.plan
        torch.manual_seed(derive_seed(self._plan.spec.seed, "weights"))
        super().build()

    def _make_module(self) -> Any:
        if self.config.gpu_without_ray:
            self._device = torch.device("cuda")
        return super()._make_module()

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        parameters = self.get_parameters(self.module[module_id])
        optimizer = torch.optim.Adam(parameters, eps=1e-5, fused=True)
        self.register_optimizer(module_id=module_id, optimizer=optimizer, params=parameters)

    def compute_gradients(self, loss_per_module: Mapping[str, Any], **kwargs: Any) -> Any:
        gradients = super().compute_gradients(loss_per_module, **kwargs)
        # A policy that is frozen, or has had all its minibatches, has none.
        return {name: gradient for name, gradient in gradients.items() if gradient is not None}

    def postprocess_gradients_for_module(self, *, module_gradients_dict: Any, **kwargs: Any) -> Any:
        if not module_gradients_dict:
            return {}
        return super().postprocess_gradients_for_module(
            module_gradients_dict=module_gradients_dict, **kwargs
        )

    def update(self, *, training_data: Any, **kwargs: Any) -> Learned:
        shard: Shard = training_data.batch or training_data.batches[0]
        spec = self._plan.spec.algorithm
        torch.set_num_threads(shard.threads)
        stopwatch = Stopwatch()
        with stopwatch.timing("advantages"):
            sets = {
                name: TrainingSet(fragment, self._policy(name), spec, self.device)
                for name, fragment in shard.fragments.items()
            }
        with stopwatch.timing("gradients"):
            rng = np.random.default_rng(shard.seed)
            streams = {
                name: data.minibatches(shard.minibatches[name], spec.epochs, rng)
                for name, data in sets.items()
            }
            statistics = self._descend(streams, shard)
        for name, fragment in shard.fragments.items():
            statistics[name]["explained_variance"] = sets[name].explained_variance
            self._update_normalizer(name, fragment)
        self.metrics.reduce()  # Empties the logger.
        states = self.policy_states() if self._learner_index == 0 else None
        return Learned(statistics, stopwatch.take(), states)

    def policy_states(self) -> dict[str, PolicyState]:
        states = {}
        for name in self._plan.policies:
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

    def _descend(self, streams: dict[str, Iterator[dict]], shard: Shard) -> dict[str, Any]:
        """Takes the gradient steps, for all policies side by side. Gives their mean statistics."""
        for name in streams:
            self.get_optimizer(name).param_groups[0]["lr"] = shard.learning_rate
            self.entropy_coeff_schedulers_per_module[name] = Scheduler(
                shard.entropy, framework="torch", device=self.device
            )
        rows: dict[str, list[dict[str, float]]] = {name: [] for name in streams}
        for minibatches in itertools.zip_longest(*streams.values()):
            batch = {name: data for name, data in zip(streams, minibatches, strict=True) if data}
            outputs, losses, _ = self._update(batch)
            for name in batch:
                rows[name].append(self._measure(name, batch[name], outputs[name], losses[name]))
        return {
            name: {key: float(np.mean([row[key] for row in steps])) for key in steps[0]}
            for name, steps in rows.items()
        }

    @torch.no_grad()
    def _measure(self, name: str, batch: Any, outputs: Any, loss: torch.Tensor) -> dict[str, float]:
        distribution = self._policy(name).action_dist_cls(outputs[Columns.ACTION_DIST_INPUTS])
        log_ratio = distribution.logp(batch[Columns.ACTIONS]) - batch[Columns.ACTION_LOGP]
        if Columns.LOSS_MASK in batch:
            log_ratio = log_ratio[batch[Columns.LOSS_MASK]]
        change = log_ratio.expm1()
        row = {ours: float(self.metrics.peek((name, key))) for ours, key in _LOSS_TERMS.items()}
        row["kl"] = (change - log_ratio).mean().item()
        row["clipped"] = (change.abs() > self.config.clip_param).float().mean().item()
        if not all(map(math.isfinite, [loss.item(), *row.values()])):
            raise not_finite(f"The loss of policy {name}")
        return row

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
