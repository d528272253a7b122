"""An RLlib learner that is fed with fragments, and runs each policy's own method."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
import torch
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from envs.seeding import derive_seed
from harness.algorithms.base import Algorithm
from harness.algorithms.registry import METHODS
from harness.data.messages import Shard
from harness.data.plan import Plan
from harness.data.trajectories import Fragment
from harness.errors import RunError
from harness.metrics.timers import Stopwatch
from harness.policy.description import PolicyDescription
from harness.store.checkpoints import PolicyState
from harness.training.rllib.rl_module import PolicyModule, arrays_of, load_arrays, policy_spec


@dataclass(frozen=True)
class Learned:
    statistics: dict[str, dict[str, float | None]]
    seconds: dict[str, float]
    # Of the policies that learned, from the first learner only: all hold the same.
    states: dict[str, PolicyState] | None


class FragmentLearner(TorchLearner):
    """It is built without policies, since a game may show them only later."""

    def build(self) -> None:
        self._plan: Plan = self.config.plan
        self._methods: dict[str, Algorithm] = {}
        # By policy, during its gradient steps.
        self._schedules: dict[str, Mapping[str, float]] = {}
        self._measured: dict[str, list[torch.Tensor]] = {}
        super().build()

    def add_policy(self, name: str, description: PolicyDescription, state: PolicyState) -> None:
        spec, learners = (
            self._plan.spec.algorithm_for(name),
            self._plan.spec.resources.learner_count,
        )
        kind = METHODS[spec.name]

        def make_helpers(network: Any, _: PolicyDescription) -> torch.nn.Module:
            load_arrays(network, state.weights)  # First, so that a target network is its copy.
            helpers = kind.make_helpers(spec, network, description)
            shapes = {key: tuple(value.shape) for key, value in helpers.state_dict().items()}
            # Inherited ones may be another algorithm's.
            if shapes == {key: array.shape for key, array in state.helpers.items()}:
                load_arrays(helpers, state.helpers)
            return helpers

        torch.manual_seed(derive_seed(self._plan.spec.seed, "weights", name))
        torch.set_num_threads(1)  # The first weights' last digits depend on it.
        self.add_module(module_id=name, module_spec=policy_spec(description, make_helpers))
        place = self._learner_index, learners
        self._methods[name] = kind(self._policy(name), spec, self.device, place)
        parameters, moments = self._parameters(name), self.get_optimizer(name).state
        for key, array in state.optimizer.items():
            layer, _, moment = key.rpartition("/")
            moments[parameters[layer]][moment] = torch.tensor(array, device=self.device)

    def _make_module(self) -> Any:
        if self.config.gpu_without_ray:
            self._device = torch.device("cuda")
        return super()._make_module()

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        parameters = list(self._parameters(module_id).values())
        optimizer = torch.optim.Adam(parameters, eps=1e-5, fused=True)
        self.register_optimizer(module_id=module_id, optimizer=optimizer, params=parameters)

    def compute_loss_for_module(self, *, module_id: str, batch: Any, fwd_out: Any, **_: Any) -> Any:
        loss, statistics = self._methods[module_id].loss(batch, fwd_out, self._schedules[module_id])
        self._measured[module_id].append(statistics)
        return loss

    def update(self, *, training_data: Any, **kwargs: Any) -> Learned:
        shard: Shard = training_data.batch or training_data.batches[0]
        torch.set_num_threads(shard.threads)
        stopwatch = Stopwatch()
        with stopwatch.timing("advantages"):
            for kind in dict.fromkeys(type(self._methods[name]) for name in shard.fragments):
                kind.take_in({n: m for n, m in self._methods.items() if type(m) is kind}, shard)
        with stopwatch.timing("gradients"):
            statistics = self._descend_all(shard)
        for name, fragment in shard.fragments.items():
            statistics[name] |= self._methods[name].finish()
            self._update_normalizer(name, fragment)
        states = self.policy_states(shard.fragments) if self._learner_index == 0 else None
        return Learned(statistics, stopwatch.take(), states)

    def policy_states(self, names: Iterable[str]) -> dict[str, PolicyState]:
        states = {}
        for name in names:
            module, moments = self._policy(name), self.get_optimizer(name).state
            optimizer = {
                f"{layer}/{moment}": value.cpu().numpy().copy()
                for layer, parameter in self._parameters(name).items()
                for moment, value in moments.get(parameter, {}).items()
            }
            states[name] = PolicyState(module.weights(), optimizer, arrays_of(module.helpers))
        return states

    def _policy(self, name: str) -> PolicyModule:
        module: PolicyModule = self.module[name].unwrapped()
        return module

    def _parameters(self, name: str) -> dict[str, torch.nn.Parameter]:
        module = self._policy(name)
        named = [*module.network.named_parameters(), *module.helpers.named_parameters("helpers")]
        return {layer: parameter for layer, parameter in named if parameter.requires_grad}

    def _descend_all(self, shard: Shard) -> dict[str, dict[str, float | None]]:
        """Small networks gain more from a thread each than from sharing each operation."""
        names = list(shard.minibatches)
        # Learners must exchange gradients in one order, and a user's encoder may draw random
        # numbers from torch's one generator.
        in_turn = (
            self.distributed
            or self.device.type != "cpu"
            or any(self._policy(name).network.trunk.encoder for name in names)
        )
        if in_turn or not 1 < shard.threads <= len(names):
            return {name: self._descend(name, shard) for name in names}
        torch.set_num_threads(1)
        with ThreadPoolExecutor(shard.threads, "learner", torch.set_num_threads, (1,)) as pool:
            return dict(zip(names, pool.map(self._descend, names, repeat(shard)), strict=True))

    def _descend(self, name: str, shard: Shard) -> dict[str, float | None]:
        """Takes the policy's gradient steps, and gives their mean statistics."""
        method, schedules = self._methods[name], shard.schedules[name]
        self.get_optimizer(name).param_groups[0]["lr"] = schedules["learning_rate"]
        self._schedules[name] = schedules
        rows = self._measured[name] = []
        for batch in method.minibatches(shard.minibatches[name], derive_seed(shard.seed, name)):
            self._step(name, batch)
        means = torch.stack(rows).mean(0) if rows else torch.empty(0)
        if not means.isfinite().all():
            raise not_finite(f"The loss of policy {name}")
        return dict(zip(method.statistics, means.tolist(), strict=bool(rows)))

    def _step(self, name: str, batch: Any) -> None:
        """RLlib's own step visits every policy's parameters, which costs more than a small loss.

        With several learners the module is RLlib's wrapper, which averages the gradients.
        """
        method, optimizer = self._methods[name], self.get_optimizer(name)
        optimizer.zero_grad()
        outputs = self.module[name].forward_train(batch)
        self.compute_loss_for_module(module_id=name, batch=batch, fwd_out=outputs).backward()
        if limit := method.spec.max_gradient_norm:
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], limit, foreach=True)
        optimizer.step()
        method.after_step()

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
