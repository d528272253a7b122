"""Runs one instance of an algorithm: its gradient steps, and saving and restoring its state."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harness.algorithms.base import Schedules
from harness.algorithms.common.replay import Ring
from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.logs import Statistics, take_means
from harness.algorithms.muon import Muon
from harness.algorithms.registry import AnyAlgorithm, algorithm_class
from harness.policy.network import PolicyNetwork, arrays_of, load_arrays
from harness.spec.blocks.algorithm import AlgorithmSpec
from harness.store.checkpoints import AUX_PREFIX, PolicyState
from harness.store.formats import Arrays
from harness.training import gradients
from harness.training.graphed_steps import GraphedSteps


class Updater:
    """An instance of an algorithm with its optimiser, on one worker.

    If the instance trains several policies, its `aux_modules` are saved with the first of them.
    """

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
            network.trains_in_bfloat16 = spec.precision == "bfloat16"
        self.algorithm = algorithm_class(spec)(spec, networks, learner)
        _adopt_modules(self.algorithm)

        aux_modules = self.algorithm.aux_modules.to(learner.device)
        first = states[self.policies[0]]
        if gradients.fits(aux_modules, first.aux_modules):
            load_arrays(aux_modules, first.aux_modules)
        elif first.optimizer:  # With `init_from` there is none, and the modules may be another's.
            raise gradients.other_layers(f"The algorithm {spec.name}")
        gradients.load_state(self.algorithm.state, first.user_state, learner.device)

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
        self._gradient = gradients.FlatGradient(self.parameters, learner.peers)
        # A user's optimiser may also have parameters that are frozen at first.
        self._others = set(gradients.all_parameters(self.optimizer)) - set(self.parameters)
        # That of the present minibatch, which the algorithm's own optimisers use too.
        self._share: float | None = None
        # It gives the loss and its gradient sooner, for those minibatches that it takes.
        self._shortcut: Callable[..., Any] | None = None
        # Lines for the user, which the caller takes out.
        self.notes: list[str] = []
        if self.algorithm.spec.optimizer == "muon" and not isinstance(self.optimizer, Muon):
            self.notes.append("algorithm.optimizer has no effect with your own `build_optimizer`.")
        self._graphs = GraphedSteps(self.algorithm, self.optimizer, self.notes)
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
        owner = self.algorithm.learner.key(self.policies[0])
        members = _members(self.algorithm)
        return {f"{owner}, {name}": each for name, each in members if isinstance(each, Ring)}

    def sgd_epochs(
        self, data: object, trained: Collection[str], count: int, schedules: Schedules, seed: int
    ) -> Statistics:
        """Take an update's gradient steps on `data`, and return this worker's statistics.

        Only the networks of the policies in `trained` change. A joint loss may involve frozen ones.
        """
        algorithm = self.algorithm
        frozen = [own for name, own in algorithm.networks.items() if name not in trained]
        held = {id(each) for network in frozen for each in network.parameters()}
        self.optimizer.param_groups[0]["lr"] = schedules["learning_rate"]
        losses, reported = [], defaultdict(list)
        is_graphed = self._graphs.begin(data, count, schedules, held)
        for minibatch in algorithm.minibatches(data, count, seed):
            algorithm.learner.on_step()
            loss, statistics = self.step(minibatch, schedules, held, is_graphed)
            if share := self._share:
                losses.append((loss, share))
                for name, value in statistics.items():
                    kept = value.detach() if isinstance(value, Tensor) else value
                    reported[name].append((kept, share))
        self._share = None
        if losses and not _weighted_mean(losses).isfinite():
            raise gradients.not_finite(f"The loss of policy {', '.join(trained)}")
        for name, pairs in reported.items():
            algorithm.log(name, _weighted_mean(pairs))
        gradients.drop_negligible_moments(self.optimizer)
        if algorithm.spec.is_users:
            gradients.average_buffers(algorithm.aux_modules, algorithm.learner.peers)
        for network in algorithm.networks.values():
            if network.description.network.users_class:
                gradients.average_buffers(network, algorithm.learner.peers)
        return algorithm.batch_statistics(data) | take_means(algorithm.logged)

    def step(
        self,
        minibatch: Any,
        schedules: Schedules,
        held: Collection[int] = (),
        is_graphed: bool = False,
    ) -> tuple[Any, Mapping[str, Any]]:
        """Take one gradient step, and return its loss and statistics. It never waits for a GPU."""
        algorithm, shortcut = self.algorithm, self._shortcut
        share = self._share = algorithm.gradient_share(minibatch)

        def collect(backward: Callable[[], object]) -> None:
            for each in self._others:
                each.grad = None
            self._gradient.collect(backward)

        def backpropagate(minibatch: Any) -> tuple[Any, Any]:
            given = algorithm.loss(minibatch, schedules)
            loss, statistics = (given, {"loss": given}) if isinstance(given, Tensor) else given
            collect(loss.backward)
            return loss.detach(), statistics

        def descend() -> None:
            self._gradient.average(share, algorithm.spec.max_gradient_norm, held)
            gradients.step(self.optimizer)

        if is_graphed:
            result = self._graphs.step(minibatch, backpropagate, descend)
        else:
            quick = shortcut and shortcut(minibatch, schedules, collect)
            result = quick or backpropagate(minibatch)
            descend()
        algorithm.after_step()
        return result

    def use_kernels(self, threads: int) -> None:
        """Let the compiled passes compute those of its networks that they can, targets too."""
        from harness.algorithms import compiled_ppo  # Numba is slow to import.
        from harness.kernels import passes

        algorithm = self.algorithm
        for each in [*algorithm.networks.values(), *algorithm.aux_modules.modules()]:
            if isinstance(each, PolicyNetwork):
                passes.use_kernels(each, threads)
        if compiled_ppo.serves(algorithm):
            self._shortcut = compiled_ppo.Shortcut(algorithm)

    def _own_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """Return the optimisers in the algorithm's attributes, set to average their gradients."""
        learner = self.algorithm.learner

        def average(gradient: gradients.FlatGradient, *_: object) -> None:
            gradient.average(learner.share(*self.policies) if self._share is None else self._share)

        members = _members(self.algorithm)
        found = {f"{n}:": each for n, each in members if isinstance(each, torch.optim.Optimizer)}
        for optimizer in found.values() if learner.count > 1 else ():
            gradient = gradients.FlatGradient(gradients.all_parameters(optimizer), learner.peers)
            optimizer.register_step_pre_hook(functools.partial(average, gradient))
        return found


def _weighted_mean(pairs: Sequence[tuple[Any, float]]) -> Tensor:
    """Return the mean of some numbers or tensors, each of which comes with its weight."""
    values, weights = zip(*pairs, strict=True)
    has_tensors = any(isinstance(each, Tensor) for each in values)
    table = torch.stack([*map(torch.as_tensor, values)]) if has_tensors else torch.tensor(values)
    means = table.double().reshape(len(values), -1).mean(1)
    return means @ means.new_tensor(weights) / sum(weights)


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
