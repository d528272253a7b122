"""Takes the gradient steps of an on-policy update as replays of one CUDA graph."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.algorithms.common.minibatches import Minibatch, OnPolicyData
from harness.algorithms.ppo import Ppo
from harness.algorithms.registry import AnyAlgorithm
from harness.algorithms.team_ppo import TeamData
from harness.policy.graphs import Graphed, Results, copied
from harness.policy.inputs import SelectedRows
from harness.training import gradients

# With fewer steps in an update, capturing one takes longer than the replays save.
_LEAST_STEPS = 6
# These attributes of an algorithm are not watched, and in its class and module only these types.
_NO_STATE = ("learner", "logged", "spec")
_PLAIN = (int, float, list, dict, set, Tensor)

# A step's loss and its statistics.
Outcome = tuple[Any, dict[str, Any]]


class GraphedSteps:
    """One algorithm's steps. Each update has its own graph, which holds its batch and schedules.

    A lone worker's graph has the whole step. With peers or users' code it ends with the gradients,
    and averaging them, the optimiser and `after_step` follow eagerly.
    """

    def __init__(
        self, algorithm: AnyAlgorithm, optimizer: torch.optim.Optimizer, notes: list[str]
    ) -> None:
        self._algorithm, self._optimizer = algorithm, optimizer
        networks = [each.description.network for each in algorithm.networks.values()]
        is_users = algorithm.spec.is_users or any(each.users_class for each in networks)
        self._is_whole = algorithm.learner.count == 1 and not is_users
        name = f"A gradient step of {', '.join(algorithm.networks)}"
        self._graphed = Graphed(name, algorithm.learner.device, notes, is_users)
        # What the graph reads in place of each minibatch's own tensors.
        self._inputs: list[Tensor] = []

    def begin(self, data: object, count: int) -> bool:
        """Return whether it takes the steps of an update that has `count` in each epoch."""
        self._graphed.renew()
        self._inputs = []
        algorithm = self._algorithm
        # Only these minibatches are known to differ in nothing but their tensors' values.
        return (
            self._graphed.is_on
            and isinstance(algorithm, Ppo)
            and type(algorithm).minibatches is Ppo.minibatches
            and type(data) in (OnPolicyData, TeamData)
            and count * algorithm.spec.epochs >= _LEAST_STEPS
        )

    def step(
        self,
        minibatch: Minibatch,
        backpropagate: Callable[[Minibatch], Outcome],
        descend: Callable[[], None],
    ) -> Outcome:
        """Return the result of `backpropagate` for the minibatch, and then `descend`."""
        algorithm, graphed, is_whole = self._algorithm, self._graphed, self._is_whole
        own: list[Tensor] = []
        _mapped(minibatch, own.append)
        self._inputs = self._inputs or list(map(torch.empty_like, own))
        for fixed, each in zip(self._inputs, own, strict=True):
            fixed.copy_(each)
        parameters = [] if is_whole else self._parameters

        def work() -> Results:
            places = iter(self._inputs)
            placed = _mapped(minibatch, lambda _: next(places))
            earlier, algorithm.logged = algorithm.logged, {}
            try:
                loss, statistics = backpropagate(placed)
            finally:
                logged, algorithm.logged = algorithm.logged, earlier
            if "steps" in vars(placed):
                graphed.give_up("it reads minibatch.steps, which the host looks up")
            if is_whole:
                self._optimizer.param_groups[0]["capturable"] = graphed.is_capturing
                descend()
            return {
                "loss": loss,
                "log_probs": placed.new_log_probs,
                **{("statistic", name): _detached(each) for name, each in statistics.items()},
                **{("log", n, i): each for n in logged for i, each in enumerate(logged[n])},
                **{("gradient", place): each.grad for place, each in enumerate(parameters)},
            }

        try:
            results = dict(graphed(work, self._state, self._inputs))
        finally:
            if is_whole:
                self._optimizer.param_groups[0]["capturable"] = False
        minibatch.new_log_probs.copy_(results.pop("log_probs"))
        for place, each in enumerate(parameters):
            each.grad = results.pop(("gradient", place))
        results, statistics = copied(results), {}
        loss = results.pop("loss")
        for (kind, name, *_), value in results.items():
            if kind == "log":
                algorithm.logged.setdefault(name, []).append(value)
            else:
                statistics[name] = value
        if not is_whole:
            descend()
        return loss, statistics

    @functools.cached_property
    def _parameters(self) -> Sequence[Tensor]:
        """Those of the optimiser, and any that the algorithm steps itself."""
        modules = [*self._algorithm.networks.values(), self._algorithm.aux_modules]
        held = [each for module in modules for each in module.parameters()]
        return list(dict.fromkeys([*gradients.all_parameters(self._optimizer), *held]))

    def _state(self) -> object:
        """Return all that a step may change, with what a user's module and class keep."""
        algorithm, kind = self._algorithm, type(self._algorithm)
        own = {name: each for name, each in vars(algorithm).items() if name not in _NO_STATE}
        if self._is_whole:
            return own, self._optimizer.state
        outside = vars(sys.modules.get(kind.__module__, kind)) | vars(kind)
        return own, {
            n: each for n, each in outside.items() if isinstance(each, _PLAIN) and n[:2] != "__"
        }


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _mapped(value: Any, convert: Callable[[Tensor], Any]) -> Any:
    """Return a minibatch, or a part of one, with `convert` of each tensor that is its own."""
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, Minibatch):
        names = [field.name for field in dataclasses.fields(value)]
        return Minibatch(**{name: _mapped(getattr(value, name), convert) for name in names})
    if isinstance(value, functools.partial):
        arguments = [_mapped(each, convert) for each in value.args]
        return functools.partial(value.func, *arguments, **value.keywords)
    if isinstance(value, SelectedRows):
        rows = SelectedRows(value.columns, convert(value.rows))
        rows.update({n: convert(value[n]) for n in value if not value.is_untouched(n)})
        return rows
    return value
