"""PPO's own terms and their gradient, computed by the kernels together with the network.

On a small minibatch, torch's operations for them take half as long as the network. Plain PPO
needs no autograd here, and a subclass needs it only for what it adds. Tests hold both equal to
`Ppo.loss`.
"""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from harness.algorithms.base import Schedules
from harness.algorithms.common.minibatches import Minibatch
from harness.algorithms.ppo import Outputs, Ppo, by_row
from harness.kernels import calls
from harness.kernels.compiled import mlp
from harness.kernels.compiled.ppo import LINES, TERMS, Terms
from harness.kernels.passes import NO_GRADIENT, Call, Passes, as_rows, backward_in_torch

# A step's loss and its statistics.
Outcome = tuple[float, dict[str, float]]
# It is `FlatGradient.collect`.
Collect = Callable[[Callable[[], Any]], Any]

# `torch.autograd.backward` without its checks in Python, which the engine repeats.
_run_backward = torch.autograd.Variable._execution_engine.run_backward  # noqa: SLF001

_NOT_SERVED = ("prepare_batch", "minibatches", "outputs", "loss")
# All but the first may give the weights hooks, which only autograd calls.
_NEED_AUTOGRAD = ("loss_terms", "__init__", "build_optimizer", "before_steps", "after_step")


def serves(algorithm: object) -> TypeGuard[Ppo]:
    """Return whether a `Shortcut` can take the place of this algorithm's `loss`."""
    if not isinstance(algorithm, Ppo) or algorithm.replaces_any(*_NOT_SERVED):
        return False
    spec = algorithm.spec
    return not (spec.signals or spec.needs.joint_loss) and spec.precision == "float32"


class Shortcut:
    """Does the work of `Ppo.loss` and of its `backward`."""

    def __init__(self, ppo: Ppo) -> None:
        self._ppo = ppo
        self._is_plain = not ppo.replaces_any(*_NEED_AUTOGRAD)
        self._has_given_up = False

    def __call__(
        self, minibatch: Minibatch, schedules: Schedules, collect: Collect
    ) -> Outcome | None:
        """Set each `grad`, or return None if only torch can take this step."""
        if self._has_given_up or not isinstance(passes := self._ppo.network.passes, Passes):
            return None
        read = minibatch.log_probs, minibatch.advantages, minibatch.value_targets
        if any(each.dtype is not torch.float32 or each.requires_grad for each in read):
            return None
        if not (call := passes.prepare(minibatch.observations, minibatch.rnn_state, critic=True)):
            return None
        step = _Step(self._ppo, passes, call, minibatch, schedules)
        outcome = step.alone(collect) if self._is_plain else step.with_autograd(collect)
        self._has_given_up = outcome is None
        return outcome


class _Step:
    """One minibatch's forward and backward pass."""

    def __init__(
        self, ppo: Ppo, passes: Passes, call: Call, minibatch: Minibatch, schedules: Schedules
    ) -> None:
        self.passes, self.call = passes, call
        self._ppo, self._minibatch, self._schedules = ppo, minibatch, schedules
        rows, logits = call.outputs.logits.shape
        self.terms = Terms(*(np.empty((n, rows), np.float32) for n in (LINES, logits, logits)))
        self._length = rows // len(call.seen.memories)
        self._weights = minibatch.weights.numpy()
        ppo.last_clip = float(schedules.get("clip", math.inf))
        read = minibatch.log_probs, minibatch.advantages, minibatch.value_targets
        columns = *map(Tensor.numpy, read), self._weights, minibatch.new_log_probs.numpy()
        branches = np.array(ppo.network.codec.branches, np.int64)
        self._shared = branches, minibatch.actions.numpy(), columns, ppo.last_clip, self.terms

    def alone(self, collect: Collect) -> Outcome:
        """Backpropagate PPO's own loss, each part of the rows while it is in the CPU's cache."""
        call, outputs, factors = self.call, self.call.outputs, self._factors(TERMS)
        given = np.array([*factors, 0], np.float32)[:, None] * self._weights

        def before(start: int, stop: int) -> None:
            self.forward_part(start, stop)
            self.backward_part(start, stop, given, outputs)

        def backward() -> None:
            found = self.passes.backward(call, outputs.logits, outputs.values, before=before)
            for parameter, gradient in zip(call.parameters, found, strict=True):
                if gradient is not None:
                    parameter.grad = gradient

        collect(backward)
        return self._outcome(TERMS, factors, self.terms.table[: len(TERMS)])

    def with_autograd(self, collect: Collect) -> Outcome | None:
        """Backpropagate the `loss_terms` of a subclass. Their weighted sum needs no graph.

        No gradient passes between the outputs and PPO's terms, as all are of one function. Return
        None if the subclass has looked for one there.
        """
        minibatch, schedules, clip = self._minibatch, self._schedules, self._schedules.get("clip")
        results = _Function.apply(self, *self.call.parameters)
        logits, features, values, *own, log_probs = results

        def own_terms(given: Minibatch, found: Outputs, now: Schedules) -> dict[str, Tensor] | None:
            is_same = all(map(operator.is_, _sources(given, found), sources))
            is_same = is_same and _versions(*own, *sources) == versions and now.get("clip") == clip
            return dict(zip(TERMS, own, strict=True)) if is_same else None

        outputs = Outputs(logits, log_probs, own[2], values, features, {}, None, own_terms)
        sources = _sources(minibatch, outputs)
        versions = _versions(*own, *sources)
        try:
            named = self._ppo.loss_terms(minibatch, outputs, schedules)
        except RuntimeError as error:
            if "used in the graph" not in str(error):
                raise
            return None
        if any(each._backward_hooks or each.retains_grad for each in results):  # noqa: SLF001
            return None
        terms, factors = [by_row(*each, minibatch) for each in named.items()], self._factors(named)
        weights = minibatch.weights.numpy()
        roots = [
            (term, torch.from_numpy(weights * factor))
            for term, factor in zip(terms, factors, strict=True)
            if term.requires_grad
        ]
        if not roots:
            return None
        collect(lambda: _run_backward(*zip(*roots, strict=True), False, False, (), True, True))
        table = np.array([term.detach().float().numpy() for term in terms])
        return self._outcome(named, factors, table)

    def forward_part(self, start: int, stop: int) -> None:
        """Compute the network and the terms for the sequences from `start` to `stop`."""
        self.passes.forward_part(self.call, start, stop)
        rows = start * self._length, stop * self._length
        calls.ppo_forward(self.call.outputs, rows, *self._shared)

    def backward_part(self, start: int, stop: int, given: np.ndarray, out: mlp.Outputs) -> None:
        """Write these sequences' gradients for the network's outputs."""
        calls.ppo_backward(self.terms, (start * self._length, stop * self._length), given, out)

    def in_torch(self) -> list[Tensor]:
        """Return what `_Function` does, from the code that defines it."""
        outputs = self._ppo.outputs(self._minibatch)
        terms = Ppo.loss_terms(self._ppo, self._minibatch, outputs, self._schedules).values()
        return [outputs.logits, outputs.features, outputs.values, *terms, outputs.log_probs]

    def _factors(self, names: Collection[str]) -> list[float]:
        weights = self._ppo.loss_weights(self._schedules)
        return [float(weights.get(name, 1)) for name in names]

    def _outcome(
        self, names: Collection[str], factors: Sequence[float], table: np.ndarray
    ) -> Outcome:
        """Return the loss and the terms' means, from the `table` [terms, rows]."""
        if (mask := self._minibatch.mask) is not None:
            table = np.where(mask.numpy(), table, 0)
        means = np.einsum("tr,r->t", table, self._minibatch.weights.numpy()).tolist()
        loss = sum(factor * mean for factor, mean in zip(factors, means, strict=True))
        return loss, dict(zip(names, means, strict=True))


class _Function(torch.autograd.Function):
    """From the parameters to the logits, features and values, the `TERMS` and the log-probs."""

    @staticmethod
    def forward(ctx: Any, step: _Step, *parameters: Tensor) -> Any:
        passes, outputs = step.passes, step.call.outputs
        passes.forward(step.call, step.forward_part)
        arrays = outputs.logits, passes.features(step.call), outputs.values[:, 0]
        results = tuple(map(torch.from_numpy, (*arrays, *step.terms.table[:4])))
        ctx.step = step
        ctx.save_for_backward(results[1], *parameters)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        _ = ctx.saved_tensors  # This raises if any of them has been changed since.
        step, call = ctx.step, ctx.step.call
        if torch.is_grad_enabled():
            return None, *backward_in_torch(step.in_torch, given, call.parameters)
        of_logits, of_features, of_values, *of_terms = given
        table = np.zeros((4, len(call.outputs.logits)), np.float32)
        for line, each in enumerate(of_terms):
            if each is not None:
                table[line] = each.numpy()
        out = mlp.Outputs(*map(np.empty_like, call.outputs))
        step.backward_part(0, len(call.seen.memories), table, out)
        logits = _added(out.logits, of_logits, [of_terms[0], *of_terms[2:]])
        values = _added(out.values, of_values, of_terms[1:2])
        return None, *step.passes.backward(call, logits, values, as_rows(of_features))


def _added(found: np.ndarray, direct: Tensor | None, sources: list[Tensor | None]) -> np.ndarray:
    """Return an output's whole gradient: that `found` from its `sources`, and its `direct` one."""
    if direct is not None:
        return np.add(found, as_rows(direct), found)
    return found if any(each is not None for each in sources) else NO_GRADIENT


def _sources(minibatch: Minibatch, outputs: Outputs) -> tuple[Tensor | None, ...]:
    """Return all the tensors that `Ppo.loss_terms` reads. A subclass may replace any."""
    read = minibatch.log_probs, minibatch.advantages, minibatch.value_targets, minibatch.mask
    return *read, minibatch.signal_targets, outputs.log_probs, outputs.entropies, outputs.values


def _versions(*tensors: Tensor | None) -> list[int]:
    """Return how often each has been written to."""
    return [each._version for each in tensors if each is not None]  # noqa: SLF001
