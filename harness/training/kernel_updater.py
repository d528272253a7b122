"""PPO's gradient steps for a plain network, through the compiled kernels instead of autograd."""

import math
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from harness.algorithms.base import Schedules
from harness.algorithms.common.minibatches import OnPolicyData
from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.ppo import Ppo
from harness.algorithms.registry import algorithm_class
from harness.data.trajectories import Fragment
from harness.kernels import blas, calls, ppo
from harness.kernels.packing import PackedNetwork, flatten, unflatten
from harness.policy.network import PolicyNetwork
from harness.spec.blocks.algorithm import AlgorithmSpec
from harness.store.checkpoints import PolicyState
from harness.training.gradients import not_finite
from harness.training.optimization import Updater, add_moments

# A minibatch is cut into parts of about this many rows, whatever the number of threads, so that
# the threads do not change the result.
_ROWS_PER_PART = 256
# An LSTM multiplies one row of each chunk at a time, which is slow for fewer than this.
_LEAST_UNITS_PER_PART = 16
_MIN_PARTS, _MAX_PARTS = 2, 8
# In rows times weights. Handing less to another thread takes longer than doing it.
_LEAST_SHARED_WORK = 5_000_000
_MOMENTS = ("exp_avg", "exp_avg_sq")


class KernelUpdater(Updater):
    """Trains as `Updater` does. Between updates, torch's network and optimiser hold the state."""

    has_own_threads = True

    @staticmethod
    def can_train(
        spec: AlgorithmSpec, networks: Iterable[PolicyNetwork], learner: LearnerInfo
    ) -> bool:
        """Return whether the kernels compute what this algorithm would on these networks."""
        return (
            algorithm_class(spec) is Ppo
            and not spec.signals
            and spec.precision == "float32"
            and (learner.count, learner.device.type) == (1, "cpu")
            and all(network.description.has_kernels for network in networks)
        )

    def __init__(
        self,
        spec: AlgorithmSpec,
        networks: Mapping[str, PolicyNetwork],
        states: Mapping[str, PolicyState],
        learner: LearnerInfo,
    ) -> None:
        super().__init__(spec, networks, states, learner)
        blas.use_one_thread()
        self._packed = PackedNetwork(self.algorithm.network)

    def sgd_epochs(
        self, data: object, trained: Collection[str], count: int, schedules: Schedules, seed: int
    ) -> dict[str, float | None]:
        assert isinstance(data, OnPolicyData)
        spec = self.algorithm.spec
        network = self._packed.mlp()
        moments, step = self._optimizer_state()
        group = self.optimizer.param_groups[0]
        group["lr"] = schedules["learning_rate"]
        adam = ppo.AdamSettings(
            *map(float, (group["lr"], *group["betas"], group["eps"], spec.max_gradient_norm))
        )
        weights = schedules.get("clip", math.inf), spec.value_weight, schedules["entropy"]
        actions = data.fragment.steps["action"]
        columns = actions, data.log_probs, data.standardised_advantages(), data.value_targets
        shared = (
            network,
            self._packed.observations(data.fragment.inputs, data.fragment.memories),
            ppo.Targets(*(np.require(each, np.float32, ["C", "W"]) for each in columns)),
            ppo.LossWeights(*map(float, weights)),
            ppo.Units(np.require(data.unit_rows, np.int64, "C"), data.unit_is_trained),
        )
        rng = self.algorithm.learner.rng(seed)
        minibatches = [
            data.trained_units[part] for part in data.shuffled_parts(count, spec.epochs, rng)
        ]

        units, length = len(minibatches[0]), data.unit_rows.shape[1]
        size = units * length
        wanted_parts = min(size // _ROWS_PER_PART, units // _LEAST_UNITS_PER_PART)
        part_count = min(max(wanted_parts, _MIN_PARTS), _MAX_PARTS)
        part_size = math.ceil(units / part_count) * length
        gradient = np.empty((part_count, len(network.weights)), np.float32)
        statistics = np.zeros((part_count, len(ppo.STATISTICS)))
        results = gradient, statistics
        scratch_shape = 2, part_size * self._packed.columns
        is_small = size * len(network.weights) < _LEAST_SHARED_WORK
        threads = 1 if is_small else min(part_count, torch.get_num_threads())
        # For each thread: its parts, and the arrays that it works in.
        first, *others = [
            (parts, np.empty(part_size, np.int64), np.empty(scratch_shape, np.float32), *results)
            for parts in np.array_split(np.arange(part_count), threads)
        ]
        with ThreadPoolExecutor(max(1, len(others)), "learner") as pool:
            for chosen in minibatches:
                running = [pool.submit(calls.gradients, *shared, chosen, *own) for own in others]
                calls.gradients(*shared, chosen, *first)
                for future in running:
                    future.result()
                step += 1
                calls.adam_step(network.weights, gradient, moments, step, adam)

        means = statistics.sum(axis=0) / len(minibatches)
        if not np.isfinite(means).all():
            raise not_finite(f"The loss of policy {', '.join(trained)}")
        self._store(network.weights, moments, step)
        named: dict[str, float | None] = dict(zip(ppo.STATISTICS, means.tolist(), strict=True))
        return named | self.algorithm.batch_statistics(data)

    def update_normalizer(self, policy: str, fragment: Fragment) -> None:
        network = self.algorithm.network
        if network.normalizer is None:
            return
        rows = np.flatnonzero(fragment.is_decision())
        sums = np.zeros((2, network.vector_size))
        scratch = np.empty(network.vector_size, np.float32)
        calls.sum_inputs(self._packed.observations(fragment.inputs), rows, scratch, sums)
        add_moments(network.normalizer, len(rows), torch.from_numpy(sums))

    def _optimizer_state(self) -> tuple[np.ndarray, int]:
        """Return a copy of Adam's moments [2, weights], and the number of steps so far."""
        parameters = self._packed.parameters
        for parameter in parameters:
            if not self.optimizer.state[parameter]:
                moments = {name: torch.zeros_like(parameter) for name in _MOMENTS}
                self.optimizer.state[parameter] = {"step": torch.tensor(0.0), **moments}
        states = [self.optimizer.state[each] for each in parameters]
        flat = np.array([flatten(state[name] for state in states) for name in _MOMENTS])
        return flat, int(states[0]["step"])

    def _store(self, weights: np.ndarray, moments: np.ndarray, step: int) -> None:
        states = [self.optimizer.state[each] for each in self._packed.parameters]
        unflatten(weights, self._packed.parameters)
        for name, values in zip(_MOMENTS, moments, strict=True):
            unflatten(values, (state[name] for state in states))
        for state in states:
            state["step"].fill_(step)
