"""Runs one instance of an algorithm: its gradient steps, and saving and restoring its state."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from harness.algorithms.base import Schedules
from harness.algorithms.common.replay import Ring
from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.registry import AnyAlgorithm, algorithm_class
from harness.data.trajectories import Fragment
from harness.policy.layers import Normalizer
from harness.policy.network import PolicyNetwork, arrays_of, load_arrays
from harness.spec.blocks.algorithm import AlgorithmSpec
from harness.store.checkpoints import AUX_PREFIX, PolicyState
from harness.store.formats import Arrays
from harness.training import gradients


class Updater:
    """An instance of an algorithm with its optimiser, on one learner.

    If the instance trains several policies, its `aux_modules` are saved with the first of them.
    """

    # Whether it shares each gradient step between threads by itself.
    has_own_threads = False

    def __init__(
        self,
        spec: AlgorithmSpec,
        networks: Mapping[str, PolicyNetwork],
        states: Mapping[str, PolicyState],
        learner: LearnerInfo,
    ) -> None:
        """Build the algorithm, and restore what `states` hold of it. Both are by policy."""
        self.policies = tuple(networks)
        for name, network in networks.items():
            load_arrays(network, states[name].weights)  # First, so that targets are their copies.
            network.uses_bfloat16 = spec.precision == "bfloat16"
        self.algorithm = algorithm_class(spec)(spec, networks, learner)
        _adopt_modules(self.algorithm)

        aux_modules = self.algorithm.aux_modules.to(learner.device)
        first = states[self.policies[0]]
        if gradients.fits(aux_modules, first.aux_modules):
            load_arrays(aux_modules, first.aux_modules)
        elif first.optimizer:  # With `init_from` there is none, and the modules may be another's.
            raise gradients.other_layers(f"The algorithm {spec.name}")
        gradients.load_state(self.algorithm.state, first.user_state)

        # By policy, then by the name that the optimisers' state is stored under.
        self._named = {name: gradients.trainable(network) for name, network in networks.items()}
        in_networks = {id(each) for named in self._named.values() for each in named.values()}
        aux = gradients.trainable(aux_modules, AUX_PREFIX).items()
        self._named[self.policies[0]] |= {n: each for n, each in aux if id(each) not in in_networks}
        # By the prefix of their stored state. The algorithm steps all but the main one itself.
        self._optimizers = self._own_optimizers()
        taken = {id(p) for own in self._optimizers.values() for p in gradients.all_parameters(own)}
        self.parameters = [
            each
            for named in self._named.values()
            for each in named.values()
            if id(each) in in_networks or id(each) not in taken
        ]
        self.optimizer = self._optimizers[""] = self.algorithm.build_optimizer(self.parameters)
        for prefix, optimizer in self._optimizers.items():
            for name, named in self._named.items():
                gradients.load_optimizer(optimizer, named, states[name].optimizer, prefix)

    def states(self) -> dict[str, PolicyState]:
        """Return a copy of each policy's weights and optimiser state, and of the `aux_modules`."""
        algorithm = self.algorithm
        states = {}
        for name, named in self._named.items():
            moments: Arrays = {}
            for prefix, optimizer in self._optimizers.items():
                moments |= gradients.optimizer_arrays(optimizer, named, prefix)
            aux, kept = {}, {}
            if name == self.policies[0]:
                aux = arrays_of(algorithm.aux_modules)
                kept = gradients.state_arrays(algorithm.state, algorithm.spec.name)
            weights = arrays_of(algorithm.networks[name])
            states[name] = PolicyState(weights, moments, aux, user_state=kept)
        return states

    def replay_buffers(self) -> dict[str, Ring]:
        """Return the algorithm's buffers, under keys that differ between instances and learners."""
        learner = self.algorithm.learner
        owner = f"{self.policies[0]}, learner {learner.rank + 1} of {learner.count}"
        members = _members(self.algorithm)
        return {f"{owner}, {name}": each for name, each in members if isinstance(each, Ring)}

    def sgd_epochs(
        self, data: object, trained: Collection[str], count: int, schedules: Schedules, seed: int
    ) -> dict[str, float | None]:
        """Take an update's gradient steps on `data`, and return its statistics.

        Only the networks of the policies in `trained` change. A joint loss may involve frozen ones.
        """
        algorithm = self.algorithm
        losses = []
        logged: dict[str, list[Tensor]] = {}
        networks = algorithm.networks.items()
        held = [each for name, own in networks if name not in trained for each in own.parameters()]
        self.optimizer.param_groups[0]["lr"] = schedules["learning_rate"]
        for minibatch in algorithm.minibatches(data, count, seed):
            result = algorithm.loss(minibatch, schedules)
            loss, statistics = (result, {"loss": result}) if isinstance(result, Tensor) else result
            self._step(loss, held)
            algorithm.after_step()
            losses.append(loss.detach())
            for name, value in statistics.items():
                logged.setdefault(name, []).append(torch.as_tensor(value).detach())
        if losses and not torch.stack(losses).isfinite().all():
            raise gradients.not_finite(f"The loss of policy {', '.join(trained)}")
        for name, values in logged.items():
            algorithm.log(name, torch.stack(values))
        if algorithm.spec.is_users:
            gradients.average_buffers(algorithm.aux_modules, algorithm.learner.count)
        return algorithm.batch_statistics(data) | gradients.means_of(algorithm.logged)

    @torch.no_grad()
    def update_normalizer(self, policy: str, fragment: Fragment) -> None:
        """Add a fragment's observations, from all learners, to its policy's running statistics."""
        network = self.algorithm.networks[policy]
        learner = self.algorithm.learner
        if network.normalizer is None:
            return
        sums = []
        for rows in np.array_split(np.flatnonzero(fragment.is_decision()), 16):
            inputs = {key: learner.tensor(column[rows]) for key, column in fragment.inputs.items()}
            flat = network.flat_inputs(inputs).double()
            sums.append(
                torch.stack([torch.ones_like(flat).sum(0), flat.sum(0), flat.square().sum(0)])
            )
        total = torch.stack(sums).sum(0)
        if learner.count > 1:
            distributed.all_reduce(total)
        add_moments(network.normalizer, int(total[0, 0]), total[1:])

    def _step(self, loss: Tensor, held: Sequence[nn.Parameter]) -> None:
        self.optimizer.zero_grad()
        loss.backward()
        gradients.average_gradients(self.parameters, self.algorithm.learner.count)
        for parameter in held:
            parameter.grad = None
        if limit := self.algorithm.spec.max_gradient_norm:
            nn.utils.clip_grad_norm_(self.parameters, limit, foreach=True)
        self.optimizer.step()

    def _own_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """Return the optimisers in the algorithm's attributes, set to average their gradients."""
        learners = self.algorithm.learner.count

        def average(optimizer: torch.optim.Optimizer, *_: object) -> None:
            gradients.average_gradients(list(gradients.all_parameters(optimizer)), learners)

        members = _members(self.algorithm)
        found = {f"{n}:": each for n, each in members if isinstance(each, torch.optim.Optimizer)}
        for optimizer in found.values():
            optimizer.register_step_pre_hook(average)
        return found


def _members(algorithm: AnyAlgorithm) -> Iterator[tuple[str, Any]]:
    """Yield the algorithm's attributes, and the members of those that are lists or dicts."""
    for name, value in vars(algorithm).items():
        yield name, value
        if isinstance(value, dict | list | tuple):
            members = value.values() if isinstance(value, dict) else value
            yield from ((f"{name}_{index}", each) for index, each in enumerate(members))


def _adopt_modules(algorithm: AnyAlgorithm) -> None:
    """Add to `aux_modules` each module and parameter of the algorithm that nothing else holds."""
    aux = algorithm.aux_modules
    for name, value in list(_members(algorithm)):
        if not isinstance(value, nn.Module | nn.Parameter):
            continue
        owners = [aux, *algorithm.networks.values()]
        if not any(value is each for own in owners for each in (*own.modules(), *own.parameters())):
            setattr(aux, f"own_{name}", value)


def add_moments(normalizer: Normalizer, count: int, sums: Tensor) -> None:
    """Add `count` rows to a normaliser. `sums` [2, size] are of their values and their squares."""
    mean, square = sums / count
    variance = (square - mean**2).clamp(min=0)
    normalizer.add(count, mean.float(), variance.float())
