"""The RLlib learner: holds every policy's network, and runs the algorithms that train them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import torch
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from envs.seeding import derive_seed
from harness.algorithms.base import LearnerInfo
from harness.algorithms.registry import policies_by_instance
from harness.data.learning import LearnerReply, LearnerRequest
from harness.data.plan import Plan
from harness.metrics.timers import Stopwatch
from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork
from harness.spec.blocks.algorithm import AlgorithmSpec
from harness.store.checkpoints import PolicyState
from harness.training.optimization import Updater
from harness.training.rllib.rl_module import policy_spec


class FragmentLearner(TorchLearner):
    """Trains on fragments. It is built without policies, since a game may report them later.

    RLlib places the learners and joins them in a process group. Its own update step is not used:
    it visits every policy's parameters, which costs more than a small network's loss.
    """

    def build(self) -> None:
        self._plan: Plan = self.config.plan
        # By the policies that each one trains.
        self._updaters: dict[tuple[str, ...], Updater] = {}
        super().build()
        count = self._plan.spec.resources.learner_count
        rank = torch.distributed.get_rank() if count > 1 else 0
        self._info = LearnerInfo(self.device, rank, count, self._plan.global_state_shape)

    def add_policies(
        self, descriptions: Mapping[str, PolicyDescription], states: Mapping[str, PolicyState]
    ) -> dict[str, PolicyState]:
        """Create these policies and their algorithms, and return their whole first states.

        Whatever `states` lack is initialised from the run's seed.
        """
        spec = self._plan.spec
        created: dict[str, PolicyState] = {}
        torch.set_num_threads(1)  # The first weights' last digits depend on it.
        for policies in policies_by_instance(spec, descriptions):
            networks = {}
            for name in policies:
                torch.manual_seed(derive_seed(spec.seed, "weights", name))
                self.add_module(module_id=name, module_spec=policy_spec(descriptions[name]))
                networks[name] = self.module[name].unwrapped().network
            settings = spec.algorithm_for(policies[0])
            updater = self._updater_class(settings, networks)(
                settings, networks, states, self._info
            )
            self._updaters[policies] = updater
            self.register_optimizer(
                module_id=policies[0], optimizer=updater.optimizer, params=updater.parameters
            )
            created |= updater.states()
        return created

    def policy_states(self, names: Iterable[str]) -> dict[str, PolicyState]:
        """Return a copy of these policies' weights and optimiser states."""
        states = {
            n: state for each in self._updaters.values() for n, state in each.states().items()
        }
        return {name: states[name] for name in names}

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        """Do nothing, as `add_policies` registers each algorithm's own optimiser."""

    def compute_loss_for_module(self, **kwargs: Any) -> NoReturn:
        """Refuse RLlib's own update step, which is the only caller of this abstract method."""
        raise TypeError("This learner trains through `update`, with each `Algorithm`'s own loss.")

    def update(self, *, training_data: Any, **kwargs: Any) -> LearnerReply:
        """Run one update. `training_data` is RLlib's wrapper around a `LearnerRequest`."""
        request: LearnerRequest = training_data.batch or training_data.batches[0]
        torch.set_num_threads(request.threads)
        stopwatch = Stopwatch()
        updaters = [self._updaters[policies] for policies in request.minibatches]
        with stopwatch.timing("advantages"):
            prepared = self._prepare(request, updaters)
        with stopwatch.timing("gradients"):
            statistics = self._train(request, prepared)
        # This comes after the gradient steps, so that those see inputs scaled as the actor did.
        owners = {name: updater for updater in updaters for name in updater.policies}
        for name, fragment in request.batch.fragments.items():
            owners[name].update_normalizer(name, fragment)
        states = {}
        if self._info.rank == 0:
            states = {name: state for each in updaters for name, state in each.states().items()}
        return LearnerReply(statistics, stopwatch.take(), states)

    def _make_module(self) -> Any:
        """Choose the device, which RLlib offers no public way to do, and build the module."""
        if self.config.gpu_without_ray:
            self._device = torch.device("cuda")
        return super()._make_module()

    def _updater_class(
        self, spec: AlgorithmSpec, networks: Mapping[str, PolicyNetwork]
    ) -> type[Updater]:
        if not self._plan.is_dense:  # Other games are too slow to repay loading Numba.
            return Updater
        from harness.training.kernel_updater import KernelUpdater

        return (
            KernelUpdater
            if KernelUpdater.can_train(spec, networks.values(), self._info)
            else Updater
        )

    def _prepare(
        self, request: LearnerRequest, learning: Sequence[Updater]
    ) -> dict[Updater, object]:
        """Return the prepared data of each algorithm in `learning`."""
        prepared: dict[object, object] = {}
        for kind in dict.fromkeys(type(updater.algorithm) for updater in learning):
            batches = {
                updater.algorithm: request.batch.select(policies)
                for policies, updater in self._updaters.items()
                if type(updater.algorithm) is kind
            }
            prepared.update(kind.prepare_batches(batches).items())
        return {updater: prepared[updater.algorithm] for updater in learning}

    def _train(
        self, request: LearnerRequest, prepared: Mapping[Updater, object]
    ) -> dict[str, dict[str, float | None]]:
        """Take every algorithm's gradient steps, and return the statistics by policy."""

        def train(updater: Updater) -> dict[str, dict[str, float | None]]:
            trained = [name for name in updater.policies if name in request.batch.fragments]
            statistics = updater.sgd_epochs(
                prepared[updater],
                trained,
                request.minibatches[updater.policies],
                request.schedules[trained[0]],
                derive_seed(request.seed, updater.policies[0]),
            )
            return dict.fromkeys(trained, statistics)

        # Small networks gain more from a thread each than from sharing each operation.
        if 1 < request.threads <= len(prepared) and self._can_train_in_parallel(prepared):
            torch.set_num_threads(1)
            with ThreadPoolExecutor(
                request.threads, "learner", torch.set_num_threads, (1,)
            ) as pool:
                results = list(pool.map(train, prepared))
        else:
            results = [train(updater) for updater in prepared]
        return {name: statistics for result in results for name, statistics in result.items()}

    def _can_train_in_parallel(self, updaters: Collection[Updater]) -> bool:
        # Learners must exchange gradients in one order, and a user's encoder may draw from torch's
        # one generator.
        networks = [network for each in updaters for network in each.algorithm.networks.values()]
        has_users_code = any(network.trunk.encoder for network in networks)
        is_alone = self._info.count == 1 and self.device.type == "cpu"
        return (
            is_alone and not has_users_code and not any(each.has_own_threads for each in updaters)
        )
