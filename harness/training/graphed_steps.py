"""Takes the gradient steps of an on-policy update as replays of one CUDA graph."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.algorithms.base import Schedules
from harness.algorithms.common.minibatches import Minibatch, OnPolicyData
from harness.algorithms.ppo import Ppo
from harness.algorithms.registry import AnyAlgorithm
from harness.algorithms.team_ppo import TeamData
from harness.policy.graphs import Graphed, Results, copied
from harness.policy.inputs import SelectedRows
from harness.policy.tiles import TiledImages
from harness.training import gradients

# With fewer steps in an update, capturing one takes longer than the replays save.
_LEAST_STEPS = 6
# These attributes of an algorithm are not watched, and in its class and module only these types.
_NO_STATE = ("learner", "logged", "spec")
_PLAIN = (int, float, list, dict, set, Tensor)

# A step's loss and its statistics.
Outcome = tuple[Any, dict[str, Any]]


class GraphedSteps:
    """One algorithm's steps. A graph holds every number that is not in a tensor.

    So built-in PPO keeps its graph until a shape changes, or a schedule other than the learning
    rate. Any other step may read its update's data too, and is captured anew in each. A short
    update captures only what has lasted since the update before.

    A lone worker's graph has the whole step. With peers or users' code it ends with the gradients,
    and averaging them, the optimiser and `after_step` follow eagerly.
    """

    def __init__(
        self, algorithm: AnyAlgorithm, optimizer: torch.optim.Optimizer, notes: list[str]
    ) -> None:
        self._algorithm, self._optimizer = algorithm, optimizer
        learner = algorithm.learner
        networks = [each.description.network for each in algorithm.networks.values()]
        is_users = learner.has_users_code or any(each.users_class for each in networks)
        self._is_whole = learner.count == 1 and not is_users
        self._lasts = type(algorithm) is Ppo and not is_users
        name = f"A gradient step of {', '.join(algorithm.networks)}"
        self._graphed = Graphed(name, learner.device, notes, learner.may_capture, is_users)
        # Only these minibatches are known to differ in nothing but their tensors.
        is_known = isinstance(algorithm, Ppo) and type(algorithm).minibatches is Ppo.minibatches
        self._is_in_use = is_known and self._graphed.is_on
        # What the graph reads in place of each minibatch's own tensors, and as the learning rate.
        self._inputs: list[Tensor] = []
        self._rate = torch.zeros((), device=learner.device)
        self._constants: object = None
        self._updates = 0
        # Whether this update has too few steps for a graph of its own, and so goes without one.
        self._is_short = self._is_eager = False

    def begin(self, data: object, count: int, schedules: Schedules, held: Collection[int]) -> bool:
        """Return whether it takes the steps of an update that has `count` in each epoch."""
        if not (self._is_in_use and type(data) in (OnPolicyData, TeamData)):
            return False
        self._rate.fill_(schedules["learning_rate"])
        constants = {**schedules, "learning_rate": None}, set(held)
        earlier, self._constants = self._constants, constants
        self._updates += 1
        self._is_short, self._is_eager = count * self._algorithm.spec.epochs < _LEAST_STEPS, False
        if not (self._lasts and constants == earlier):
            self._renew()
        elif self._updates.bit_count() == 1:  # A number that has gone stale would show.
            self._graphed.compare_again()
        # Steps that may be replayed later all take this way, so that a resume changes no bit.
        return self._lasts or not self._is_short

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
        if [each.shape for each in own] != [each.shape for each in self._inputs]:
            self._inputs = list(map(torch.empty_like, own))
            self._renew()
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
                self._descend(descend)
            return {
                "loss": loss,
                "log_probs": placed.new_log_probs,
                **{("statistic", name): _detached(each) for name, each in statistics.items()},
                **{("log", n, i): each for n in logged for i, each in enumerate(logged[n])},
                **{("gradient", place): each.grad for place, each in enumerate(parameters)},
            }

        results = dict(work() if self._is_eager else graphed(work, self._state, self._inputs))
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

    def _renew(self) -> None:
        self._graphed.renew()
        self._is_eager = self._is_short

    def _descend(self, descend: Callable[[], None]) -> None:
        group = self._optimizer.param_groups[0]
        usual = {key: group[key] for key in ("lr", "capturable")}
        group.update(lr=self._rate, capturable=self._graphed.is_capturing)
        try:
            descend()
        finally:
            group.update(usual)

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
    if isinstance(value, TiledImages):
        return TiledImages(convert(value.indices), convert(value.tiles))
    if isinstance(value, SelectedRows):  # Its columns last for only one update.
        rows = SelectedRows({}, convert(value.rows))
        rows.update({name: _mapped(each, convert) for name, each in value.items()})
        return rows
    return value
