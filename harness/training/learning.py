"""One worker's policies, and how it updates them from its own rows together with its peers."""

import contextlib
import dataclasses
import random
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from envs.seeding import derive_seed, seeded_globals
from harness.algorithms.common import agreement, normalizing
from harness.algorithms.common.replay import Ring
from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.logs import Statistics
from harness.algorithms.ppo import Ppo
from harness.algorithms.registry import policies_by_instance
from harness.algorithms.step_source import StepSource
from harness.algorithms.steps import Steps
from harness.data.experience import ReplayRows
from harness.data.plan import Plan
from harness.data.trajectories import TrainBatch
from harness.errors import HarnessError, RunError, StopRequestedError, describe_failure
from harness.metrics.counters import Counters
from harness.metrics.records import LearningStatistics
from harness.metrics.timers import Stopwatch
from harness.peers import PeerLostError, Peers
from harness.policy.description import PolicyDescription
from harness.policy.inputs import Spaces
from harness.policy.network import PolicyNetwork, arrays_of
from harness.store.checkpoints import PolicyState
from harness.store.formats import Arrays
from harness.training import gradients
from harness.training.cloning import Cloner
from harness.training.optimization import Updater
from harness.training.rewards import PolicyRewards

# With fewer weights outside the kernels, torch has no use for a second thread.
_LEAST_WEIGHTS_FOR_THREADS = 10_000


class Learning:
    """A worker's `networks`, with the algorithms, reward models and optimisers that train them.

    Every worker of a run holds the same weights. The networks stay the same objects, so games are
    played with them. They are in train mode only within `learn`.
    """

    def __init__(
        self,
        plan: Plan,
        device: torch.device,
        peers: Peers,
        on_step: Callable[[], object] = lambda: None,
    ) -> None:
        """`on_step` is called before each gradient step."""
        self._plan = plan
        self._spec = plan.spec
        self._peers = peers
        self.descriptions: dict[str, PolicyDescription] = {}
        self.networks: dict[str, PolicyNetwork] = {}
        # By the policies that each one trains, in an order that all workers share.
        self.updaters: dict[tuple[str, ...], Updater] = {}
        game = plan.global_state_shape, plan.agent_teams
        self._info = LearnerInfo(
            device,
            peers,
            *game,
            self.descriptions,
            on_step=on_step,
            may_capture=plan.spec.graphs_networks,
            has_users_code=bool(plan.spec.network_code()),
        )
        # By policy, for those that have them.
        self._rewards: dict[str, PolicyRewards] = {}
        self._cloners: dict[str, Cloner] = {}
        # The agent steps that each updater has been given on all workers. Warming up counts them.
        self._given: Counter[tuple[str, ...]] = Counter()
        self._torch_threads = 1
        # The networks' layers, without any that a user's code has left in eval mode.
        self._in_training: list[nn.Module] = []
        blocks = self._spec.blocks("network").values()
        self._has_users_code = self._spec.learner_code() or any(b.users_class for b in blocks)

    def add_policies(
        self, descriptions: Mapping[str, PolicyDescription], states: Mapping[str, PolicyState]
    ) -> None:
        """Create these policies and their algorithms. This waits for no other worker.

        Whatever `states` lack is initialised from the run's seed.
        """
        spec, info = self._spec, self._info
        self.descriptions.update(descriptions)
        states = {name: states.get(name) or PolicyState({}) for name in descriptions}
        torch.set_num_threads(1)  # The first weights' last digits depend on it.
        with self._running_users_code(derive_seed(spec.seed, *descriptions)):
            for policies in policies_by_instance(spec, descriptions):
                networks = {}
                for name in policies:
                    torch.manual_seed(derive_seed(spec.seed, "weights", name))
                    networks[name] = PolicyNetwork(descriptions[name]).to(info.device)
                settings = spec.algorithm_for(policies[0])
                updater = self.updaters[policies] = Updater(settings, networks, states, info)
                self.networks |= networks
                if self._plan.path.kernels and info.device.type == "cpu":
                    updater.use_kernels(self._plan.path.threads)
            for name, description in descriptions.items():
                settings, saved = spec.algorithm_for(name), states[name].rewards
                if settings.intrinsic_rewards or settings.normalize_rewards:
                    spaces = Spaces.of(description, info.global_state_shape)
                    seed = derive_seed(spec.seed, "rewards", name)
                    self._rewards[name] = PolicyRewards(settings, spaces, info, saved, seed)
                    info.rewards_anew[name] = self._rewards[name].rewards_anew
                if settings.cloning:
                    self._cloners[name] = Cloner(settings.cloning, self.networks[name], info, saved)
                self._in_training += filter(lambda m: m.training, self.networks[name].modules())
                self.networks[name].eval()
        self._torch_threads = self._threads_for_torch()
        # Workers may hear of a game's late behaviours in different orders.
        order = [*self._plan.policies, *sorted(self.networks)]
        self.updaters = dict(sorted(self.updaters.items(), key=lambda p: order.index(p[0][0])))

    def learn(
        self, batch: TrainBatch, counters: Counters, stopwatch: Stopwatch
    ) -> dict[str, LearningStatistics]:
        """Update each policy that any worker has a fragment of, and return the run's statistics.

        All workers call this together, each with the `batch` of its own games.
        """
        spec = self._spec
        order = [name for policies in self.updaters for name in policies]
        fragments, agent_steps, units = agreement.agree(batch.fragments, order, self._info)
        if not fragments:
            return {}
        critic_only = {
            name: [each.with_shown(self.descriptions[name]) for each in own]
            for name, own in batch.critic_only.items()
        }
        batch = TrainBatch(fragments, critic_only)
        if spec.aligns_all_agents:
            batch = dataclasses.replace(batch, everyone=batch.by_policy())
        schedules = {
            name: spec.algorithm_for(name).schedules_at(*counters.position_of(name))
            for name in agent_steps
        }
        seed = derive_seed(spec.seed, "minibatches", counters.iterations)
        statistics: dict[str, Statistics] = {name: {} for name in agent_steps}
        with self._training(derive_seed(seed, self._peers.rank)):
            for name in filter(self._rewards.__contains__, agent_steps):
                with stopwatch.timing("rewards"):
                    batch.fragments[name], statistics[name] = self._rewards[name].apply(
                        self._source(batch, name),
                        agent_steps[name],
                        schedules[name],
                        derive_seed(seed, name),
                    )
            with stopwatch.timing("advantages"):
                prepared = list(self._prepare(batch).items())
                self._estimate_guests(batch)
            if any(updater.algorithm.spec.needs.sequential for updater, _ in prepared):
                random.Random(seed).shuffle(prepared)
            for updater, data in prepared:
                policies = updater.policies
                trained = [name for name in policies if name in agent_steps]
                size = sum(agent_steps[name] for name in trained)
                count = updater.algorithm.count_minibatches(
                    size, sum(units[name] for name in trained), self._given[policies]
                )
                self._given[policies] += size
                with stopwatch.timing("advantages"):
                    updater.algorithm.before_steps(data, schedules[trained[0]])
                with stopwatch.timing("gradients"):
                    found = updater.sgd_epochs(
                        data, trained, count, schedules[trained[0]], derive_seed(seed, policies[0])
                    )
                statistics |= {name: found | statistics[name] for name in trained}
            # This comes after the gradient steps, so that those see inputs scaled as the actor did.
            for name in agent_steps:
                source = self._source(batch, name)
                normalizing.observe(self.networks[name], source, Steps(source).rows)
                if cloner := self._cloners.get(name):
                    rate = schedules[name]["cloning_learning_rate"]
                    with stopwatch.timing("cloning"):
                        statistics[name] |= cloner.train(rate, derive_seed(seed, "clone", name))
                if not all(w.isfinite().all() for w in self.networks[name].state_dict().values()):
                    raise gradients.not_finite(f"A weight of policy {name}")
        self._info.estimates.clear()
        self._info.carried.end_update()
        means = agreement.mean_statistics(statistics, self._info)
        return {name: {**own, "schedules": schedules[name]} for name, own in means.items()}

    def take_notes(self) -> list[str]:
        """Remove and return the lines for the user so far."""
        notes = [each.notes for each in self.updaters.values()]
        return [own.pop(0) for own in notes for _ in range(len(own))]

    def weights(self, policy: str) -> Arrays:
        """Return a copy of a policy's weights."""
        return arrays_of(self.networks[policy])

    def states(self) -> dict[str, PolicyState]:
        """Return a copy of every policy's weights, and of all else that its training needs."""
        states = {n: own for each in self.updaters.values() for n, own in each.states().items()}
        for parts in (self._rewards, self._cloners):
            for name, part in parts.items():
                states[name].rewards.update(part.to_arrays())
        return {name: states[name] for name in self.descriptions}

    def save(self) -> dict[str, Any]:
        """Return what `restore` needs of this worker besides the rows of `take_replay`."""
        filled = [key for key, buffer in self._buffers().items() if len(buffer)]
        # `states` has those of the first worker.
        states = self._users_states().items() if self._peers.rank else ()
        kept = [(key, gradients.state_arrays(state, key)) for key, state in states if state]
        own = {"buffers": sorted(filled), "kept": kept, "carried": self._info.carried.save()}
        return {"given": dict(self._given), **own}

    def take_replay(self) -> dict[str, ReplayRows]:
        """Return the rows that this worker's replay buffers have gained since the last call."""
        return {key: each.take_changes() for key, each in self._buffers().items() if len(each)}

    def restore(self, saved: Mapping[str, Any], replay: Mapping[str, ReplayRows]) -> bool:
        """Refill the replay buffers, and return whether all workers' were. If not, they warm up.

        All workers call this together. `saved["buffers"]` may also name other workers' buffers.
        """
        self._info.carried.restore(saved.get("carried", ()))
        kept = dict(saved.get("kept", ()))
        for key, state in self._users_states().items():
            if key in kept:
                state.clear()
                gradients.load_state(state, kept[key], self._info.device)
        restored = {key: each for key, each in self._buffers().items() if key in replay}
        for key, buffer in restored.items():
            buffer.restore(replay[key])
        reports = self._peers.all_gather((list(saved.get("buffers", ())), list(restored)))
        wanted, found = (set().union(*keys) for keys in zip(*reports, strict=True))
        if wanted == found:
            self._given.update(saved.get("given", {}))
        return wanted == found

    def _buffers(self) -> dict[str, Ring]:
        return {k: b for each in self.updaters.values() for k, b in each.replay_buffers().items()}

    def _users_states(self) -> dict[str, dict[Any, Any]]:
        """Return the `state` of each algorithm and reward model, which may differ by worker."""
        key = self._info.key
        states = {key(own[0]): each.algorithm.state for own, each in self.updaters.items()}
        for name, rewards in self._rewards.items():
            states |= {f"{key(name)}, {n}": own.model.state for n, own in rewards.models.items()}
        return states

    def _source(self, batch: TrainBatch, name: str) -> StepSource:
        fragment, description = batch.fragments[name], self.descriptions[name]
        return StepSource(fragment, description, self._info, batch.everyone, name)

    def _prepare(self, batch: TrainBatch) -> dict[Updater, object]:
        """Return the prepared data of each updater that has a fragment in the batch."""
        batches = {each: batch.select(policies) for policies, each in self.updaters.items()}
        for updater, own in batches.items():
            # A joint loss may need no borrowed rows beside the worker's own.
            if self._info.share(*own.fragments) and not updater.algorithm.takes_borrowed_rows:
                for name in [name for name in own.fragments if not self._info.share(name)]:
                    del own.fragments[name]
        learning = [each for each, own in batches.items() if own.fragments]
        prepared: dict[object, object] = {}
        for kind in dict.fromkeys(type(each.algorithm) for each in learning):
            alike = {u.algorithm: own for u, own in batches.items() if type(u.algorithm) is kind}
            prepared.update(kind.prepare_batches(alike).items())
        return {each: prepared[each.algorithm] for each in learning}

    def _estimate_guests(self, batch: TrainBatch) -> None:
        """Find the advantages of guests and frozen policies, if any method may read them."""
        kinds = [u.algorithm for u in self.updaters.values() if isinstance(u.algorithm, Ppo)]
        if not any(each.spec.sees_all_agents for each in kinds):
            return
        for ppo in (each for each in kinds if not each.spec.needs.central_critic):
            for name in ppo.networks:
                scaled = self._rewards[name].normalised if name in self._rewards else lambda f: f
                fragments = map(scaled, batch.critic_only.get(name, ()))
                for index, fragment in enumerate(fragments, int(name in batch.fragments)):
                    ppo.estimate_guest(fragment, name, index)

    def _threads_for_torch(self) -> int:
        """Return 1 where the kernels do nearly all the work, on threads of their own.

        Those sleep while they wait and leave every bit as it is. torch's do neither.
        """
        owners: list[nn.Module] = [*self.networks.values()]
        owners += [each.algorithm.aux_modules for each in self.updaters.values()]
        owners += [each.model for own in self._rewards.values() for each in own.models.values()]
        modules = nn.ModuleList(owners)
        compiled = [each for each in modules.modules() if getattr(each, "passes", None)]
        others = set(modules.parameters()) - set(nn.ModuleList(compiled).parameters())
        if compiled and sum(each.numel() for each in others) < _LEAST_WEIGHTS_FOR_THREADS:
            return 1
        return self._plan.threads_for(self.descriptions.values())

    @contextlib.contextmanager
    def _training(self, seed: int) -> Iterator[None]:
        torch.set_num_threads(self._torch_threads)
        for layer in self._in_training:
            layer.training = True
        try:
            with self._running_users_code(seed):
                yield
        finally:
            for layer in self._in_training:
                layer.training = False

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
        except (HarnessError, PeerLostError, StopRequestedError):
            raise
        except Exception as error:
            traceback.print_exc()
            raise RunError(describe_failure("Training", error)) from None
