"""The RLlib learner: holds every policy's network, and runs the algorithms that train them."""

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import torch
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from envs.errors import describe_exception
from envs.references import extend_search_path
from envs.seeding import derive_seed, seeded_globals
from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.registry import policies_by_instance
from harness.data.experience import ReplayRows
from harness.data.learning import LearnerReply, LearnerRequest
from harness.data.plan import Plan
from harness.errors import HarnessError, RunError
from harness.metrics.timers import Stopwatch
from harness.policy.description import PolicyDescription
from harness.policy.inputs import Spaces
from harness.policy.network import PolicyNetwork
from harness.spec.blocks.algorithm import AlgorithmSpec
from harness.store.checkpoints import PolicyState
from harness.training.cloning import Cloner
from harness.training.gpu import require_cuda
from harness.training.optimization import Updater
from harness.training.rewards import PolicyRewards
from harness.training.rllib.rl_module import policy_spec


class FragmentLearner(TorchLearner):
    """Trains on fragments. It is built without policies, since a game may report them later.

    RLlib places the learners and joins them in a process group. Its own update step is not used:
    it visits every policy's parameters, which costs more than a small network's loss.
    """

    def build(self) -> None:
        self._plan: Plan = self.config.plan
        extend_search_path(self._plan.search_path)
        # By the policies that each one trains.
        self._updaters: dict[tuple[str, ...], Updater] = {}
        # By policy, for those whose rewards are normalised or added to.
        self._rewards: dict[str, PolicyRewards] = {}
        self._cloners: dict[str, Cloner] = {}
        if self._plan.spec.resources.gpus:
            require_cuda()
        super().build()
        count = self._plan.spec.resources.learner_count
        rank = torch.distributed.get_rank() if count > 1 else 0
        plan = self._plan
        self._info = LearnerInfo(
            self.device, rank, count, plan.global_state_shape, plan.agent_teams
        )

    def add_policies(
        self, descriptions: Mapping[str, PolicyDescription], states: Mapping[str, PolicyState]
    ) -> dict[str, PolicyState]:
        """Create these policies and their algorithms, and return their whole first states.

        Whatever `states` lack is initialised from the run's seed.
        """
        self._info.descriptions.update(descriptions)
        with self._running_users_code(derive_seed(self._plan.spec.seed, *descriptions)):
            self._build_policies(descriptions, states)
        return self.policy_states(descriptions)

    def _build_policies(
        self, descriptions: Mapping[str, PolicyDescription], states: Mapping[str, PolicyState]
    ) -> None:
        spec = self._plan.spec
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
        for name, description in descriptions.items():
            settings = spec.algorithm_for(name)
            if settings.intrinsic_rewards or settings.normalize_rewards:
                spaces = Spaces.of(description, self._info.global_state_shape)
                seed = derive_seed(spec.seed, "rewards", name)
                self._rewards[name] = PolicyRewards(
                    settings, spaces, self._info, states[name].rewards, seed
                )
                self._info.rewards_anew[name] = self._rewards[name].rewards_anew
            if settings.cloning:
                network = self.module[name].unwrapped().network
                self._cloners[name] = Cloner(
                    settings.cloning, network, self._info, states[name].rewards
                )

    def policy_states(self, names: Iterable[str]) -> dict[str, PolicyState]:
        """Return a copy of these policies' weights and optimiser states."""
        wanted = list(names)
        owners = [each for own, each in self._updaters.items() if set(own).intersection(wanted)]
        states = {name: state for each in owners for name, state in each.states().items()}
        for name in wanted:
            for part in filter(None, [self._rewards.get(name), self._cloners.get(name)]):
                rewards = states[name].rewards | part.to_arrays()
                states[name] = dataclasses.replace(states[name], rewards=rewards)
        return {name: states[name] for name in wanted}

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        """Do nothing, as `add_policies` registers each algorithm's own optimiser."""

    def compute_loss_for_module(self, **kwargs: Any) -> NoReturn:
        """Refuse RLlib's own update step, which is the only caller of this abstract method."""
        raise TypeError("This learner trains through `update`, with each `Algorithm`'s own loss.")

    def update(self, *, training_data: Any, **kwargs: Any) -> LearnerReply:
        """Run one update. `training_data` is RLlib's wrapper around a `LearnerRequest`."""
        request: LearnerRequest = training_data.batch or training_data.batches[0]
        torch.set_num_threads(request.threads)
        with self._running_users_code(derive_seed(request.seed, self._info.rank)):
            return self._update(request)

    def _update(self, request: LearnerRequest) -> LearnerReply:
        stopwatch = Stopwatch()
        updaters = [self._updaters[policies] for policies in request.minibatches]
        of_rewards = {}
        for name in [name for name in request.batch.fragments if name in self._rewards]:
            with stopwatch.timing("rewards"):
                request, of_rewards[name] = self._with_rewards(request, name)
        with stopwatch.timing("advantages"):
            prepared = self._prepare(request, updaters)
        with stopwatch.timing("gradients"):
            statistics = self._train(request, prepared)
        statistics = {name: own | of_rewards.get(name, {}) for name, own in statistics.items()}
        # This comes after the gradient steps, so that those see inputs scaled as the actor did.
        owners = {name: updater for updater in updaters for name in updater.policies}
        for name, fragment in request.batch.fragments.items():
            owners[name].update_normalizer(name, fragment)
            if cloner := self._cloners.get(name):
                rate = request.schedules[name]["cloning_learning_rate"]
                with stopwatch.timing("cloning"):
                    statistics[name] |= cloner.train(rate, derive_seed(request.seed, "clone", name))
        states = self.policy_states(owners) if self._info.rank == 0 else {}
        buffers = (item for updater in updaters for item in updater.replay_buffers().items())
        replay = {key: buffer.take_changes() for key, buffer in buffers}
        return LearnerReply(statistics, stopwatch.take(), states, replay)

    def restore_replay(self, replay: Mapping[str, ReplayRows]) -> list[str]:
        """Fill each replay buffer that has rows here, and return the keys of those."""
        buffers = {
            k: b for each in self._updaters.values() for k, b in each.replay_buffers().items()
        }
        restored = [key for key in buffers if key in replay]
        for key in restored:
            buffers[key].restore(replay[key])
        return restored

    def _with_rewards(
        self, request: LearnerRequest, policy: str
    ) -> tuple[LearnerRequest, dict[str, float | None]]:
        """Return the request with the rewards that a policy learns from, and their statistics."""
        batch = request.batch
        fragment, statistics = self._rewards[policy].apply(
            batch.fragments[policy],
            batch.everyone,
            request.agent_steps[policy],
            request.schedules[policy],
            derive_seed(request.seed, policy),
        )
        batch = dataclasses.replace(batch, fragments={**batch.fragments, policy: fragment})
        return dataclasses.replace(request, batch=batch), statistics

    @contextlib.contextmanager
    def _running_users_code(self, seed: int) -> Iterator[None]:
        """Seed the global generators for the block, and report its exception as a `RunError`.

        What users' code draws is then the same in any process, and leaves the games' draws alone.
        """
        try:
            if not self._has_users_code:
                yield
                return
            torch.manual_seed(seed)
            with seeded_globals(seed):
                yield
        except HarnessError:
            raise
        except Exception as error:
            if isinstance(error, torch.distributed.DistError) or "gloo" in str(error):
                raise  # Another learner has died, which the trainer recovers from.
            traceback.print_exc()
            raise RunError(f"Training raised {describe_exception(error)}.") from None

    @functools.cached_property
    def _has_users_code(self) -> bool:
        spec = self._plan.spec
        networks = spec.blocks("network").values()
        return bool(spec.learner_code()) or any(each.users_class for each in networks)

    def _make_module(self) -> Any:
        """Choose the device, which RLlib offers no public way to do, and build the module."""
        if self.config.gpu_without_ray:
            self._device = torch.device("cuda")
        return super()._make_module()

    def _updater_class(
        self, spec: AlgorithmSpec, networks: Mapping[str, PolicyNetwork]
    ) -> type[Updater]:
        if not self._plan.uses_kernels:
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
        # Learners must exchange gradients in one order, and a user's code may draw from torch's
        # one generator.
        is_alone = self._info.count == 1 and self.device.type == "cpu"
        has_own_threads = any(each.has_own_threads for each in updaters)
        return is_alone and not (self._has_users_code or has_own_threads)
