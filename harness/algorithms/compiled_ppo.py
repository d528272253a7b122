"""PPO's own terms and their gradient, computed by the kernels together with the network.

On a small minibatch, torch's operations for them take half as long as the network. Plain PPO
needs no autograd here, and a subclass needs it only for what it adds. Tests hold both equal to
`Ppo.loss`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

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
Shortcut = Callable[[Minibatch, Schedules, Collect], Outcome | None]

# `torch.autograd.backward` without its checks in Python, which the engine repeats.
_run_backward = torch.autograd.Variable._execution_engine.run_backward  # noqa: SLF001

_NOT_SERVED = ("prepare_batch", "minibatches", "outputs", "loss")
# All but the first may give the weights hooks, which only autograd calls.
_NEED_AUTOGRAD = ("loss_terms", "__init__", "build_optimizer", "before_steps", "after_step")


def shortcut_for(algorithm: object) -> Shortcut | None:
    """Return what takes the place of this algorithm's `loss` and of `backward`, if anything can.

    That sets each `grad`, or returns None for a minibatch that the kernels cannot take.
    """
    if not isinstance(algorithm, Ppo) or algorithm.replaces_any(*_NOT_SERVED):
        return None
    spec = algorithm.spec
    if spec.signals or spec.needs.joint_loss or spec.precision != "float32":
        return None
    take = _Step.with_autograd if algorithm.replaces_any(*_NEED_AUTOGRAD) else _Step.alone

    def shortcut(minibatch: Minibatch, schedules: Schedules, collect: Collect) -> Outcome | None:
        if not isinstance(passes := algorithm.network.passes, Passes):
            return None
        call = passes.prepare(minibatch.observations, minibatch.rnn_state, critic=True)
        return call and take(_Step(algorithm, passes, call, minibatch, schedules), collect)

    return shortcut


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

    def with_autograd(self, collect: Collect) -> Outcome:
        """Backpropagate the `loss_terms` of a subclass. Their weighted sum needs no graph."""
        minibatch, schedules = self._minibatch, self._schedules
        logits, features, values, *own, log_probs = _Function.apply(self, *self.call.parameters)

        def own_terms(*arguments: Any) -> dict[str, Tensor] | None:
            is_same = _fingerprint(own, *arguments) == expected
            return dict(zip(TERMS, own, strict=True)) if is_same else None

        outputs = Outputs(logits, log_probs, own[2], values, features, {}, None, own_terms)
        # This keeps the tensors, so that no other can get the id of one.
        read = vars(minibatch).copy()  # noqa: F841
        expected = _fingerprint(own, minibatch, outputs, schedules)
        named = self._ppo.loss_terms(minibatch, outputs, schedules)
        terms, factors = [by_row(*each, minibatch) for each in named.items()], self._factors(named)
        weights = minibatch.weights.numpy()
        roots = [
            (term, torch.from_numpy(weights * factor))
            for term, factor in zip(terms, factors, strict=True)
            if term.requires_grad
        ]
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

    def _factors(self, names: Any) -> list[float]:
        weights = self._ppo.loss_weights(self._schedules)
        return [float(weights.get(name, 1)) for name in names]

    def _outcome(self, names: Any, factors: Sequence[float], table: np.ndarray) -> Outcome:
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


def _fingerprint(
    terms: Sequence[Tensor], minibatch: Minibatch, outputs: Outputs, schedules: Schedules
) -> list[object]:
    """Return what changes if a subclass replaces or writes to anything that the terms come from."""
    read = minibatch.log_probs, minibatch.advantages, minibatch.value_targets, minibatch.mask
    tensors = *terms, *read, outputs.log_probs, outputs.entropies, outputs.values
    versions = [(id(each), getattr(each, "_version", 0)) for each in tensors]
    return [*versions, minibatch.signal_targets is None, schedules.get("clip")]
