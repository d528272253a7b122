"""Runs one instance of an algorithm: its gradient steps, and saving and restoring its state."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, distributed, nn

from harness.algorithms.base import LearnerInfo, Schedules
from harness.algorithms.registry import algorithm_class
from harness.data.trajectories import Fragment
from harness.errors import RunError
from harness.policy.layers import Normalizer
from harness.policy.network import PolicyNetwork, arrays_of, load_arrays
from harness.spec.blocks.algorithm import AlgorithmSpec
from harness.store.checkpoints import AUX_PREFIX, PolicyState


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

        aux_modules = self.algorithm.aux_modules.to(learner.device)
        saved = states[self.policies[0]].aux_modules
        shapes = {key: tuple(value.shape) for key, value in aux_modules.state_dict().items()}
        # With `init_from`, the saved modules may be another algorithm's.
        if shapes == {key: array.shape for key, array in saved.items()}:
            load_arrays(aux_modules, saved)

        # By policy, then by the name that the optimiser's state is stored under.
        self._named = {name: _trainable(network) for name, network in networks.items()}
        self._named[self.policies[0]] |= _trainable(aux_modules, AUX_PREFIX)
        self.parameters = [each for named in self._named.values() for each in named.values()]
        self.optimizer = self.algorithm.build_optimizer(self.parameters)
        for name, named in self._named.items():
            for key, array in states[name].optimizer.items():
                layer, _, moment = key.rpartition("/")
                value = torch.tensor(array, device=learner.device)
                self.optimizer.state[named[layer]][moment] = value

    def states(self) -> dict[str, PolicyState]:
        """Return a copy of each policy's weights and optimiser state, and of the `aux_modules`."""
        states = {}
        for name, named in self._named.items():
            moments = {
                f"{layer}/{moment}": value.cpu().numpy().copy()
                for layer, parameter in named.items()
                for moment, value in self.optimizer.state.get(parameter, {}).items()
            }
            aux = arrays_of(self.algorithm.aux_modules) if name == self.policies[0] else {}
            states[name] = PolicyState(arrays_of(self.algorithm.networks[name]), moments, aux)
        return states

    def sgd_epochs(
        self, data: object, trained: Collection[str], count: int, schedules: Schedules, seed: int
    ) -> dict[str, float | None]:
        """Take an update's gradient steps on `data`, and return its statistics.

        Only the networks of the policies in `trained` change. A joint loss may involve frozen ones.
        """
        algorithm = self.algorithm
        names: list[str] = []
        rows = []
        networks = algorithm.networks.items()
        held = [each for name, own in networks if name not in trained for each in own.parameters()]
        self.optimizer.param_groups[0]["lr"] = schedules["learning_rate"]
        for minibatch in algorithm.minibatches(data, count, seed):
            self.optimizer.zero_grad()
            loss, statistics = algorithm.loss(minibatch, schedules)
            self._step(loss, held)
            algorithm.after_step()
            names = list(statistics)
            rows.append(torch.stack(list(statistics.values()) or [loss]).detach())
        means = torch.stack(rows).mean(0) if rows else torch.empty(0)
        if not means.isfinite().all():
            raise not_finite(f"The loss of policy {', '.join(trained)}")
        return dict(zip(names, means.tolist(), strict=False)) | algorithm.batch_statistics(data)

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
        loss.backward()
        if self.algorithm.learner.count > 1:
            _average_gradients(self.parameters, self.algorithm.learner.count)
        for parameter in held:
            parameter.grad = None
        if limit := self.algorithm.spec.max_gradient_norm:
            nn.utils.clip_grad_norm_(self.parameters, limit, foreach=True)
        self.optimizer.step()


def add_moments(normalizer: Normalizer, count: int, sums: Tensor) -> None:
    """Add `count` rows to a normaliser. `sums` [2, size] are of their values and their squares."""
    mean, square = sums / count
    variance = (square - mean**2).clamp(min=0)
    normalizer.add(count, mean.float(), variance.float())


def not_finite(what: str) -> RunError:
    """Return the error for a loss or a weight that has become NaN or infinite."""
    return RunError(
        f"{what} is not finite. Lower algorithm.learning_rate, or look for huge rewards or "
        "observations. The last checkpoint is from before it."
    )


def _trainable(module: nn.Module, prefix: str = "") -> dict[str, nn.Parameter]:
    return {name: each for name, each in module.named_parameters(prefix) if each.requires_grad}


def _average_gradients(parameters: Sequence[nn.Parameter], learners: int) -> None:
    """Replace each gradient by its mean over the learners. A missing gradient counts as zero.

    torch's DDP allows one forward pass of one module for each backward pass, which would rule out
    a loss over several policies.
    """
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
    flat = torch.cat([gradient.flatten() for gradient in gradients]).div_(learners)
    distributed.all_reduce(flat)
    means = flat.split([each.numel() for each in parameters])
    for parameter, gradient, mean in zip(parameters, gradients, means, strict=True):
        parameter.grad = gradient.copy_(mean.view_as(gradient))
