"""PPO's own terms and their gradient, computed by the kernels together with the network.

On a small minibatch, torch's operations for them take half as long as the network. Plain PPO
needs no autograd here, and a subclass needs it only for what it adds. Tests hold both equal to
`Ppo.loss`.
"""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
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
from harness.kernels.passes import NO_GRADIENT, Call, Passes, backward_in_torch
from harness.policy.distributions.torch_form import HybridDistribution
from harness.policy.network import NetworkOutputs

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

    def __call__(
        self, minibatch: Minibatch, schedules: Schedules, collect: Collect
    ) -> Outcome | None:
        """Set each `grad`. If only torch can take this step, do nothing and return None."""
        if not isinstance(passes := self._ppo.network.passes, Passes):
            return None
        read = minibatch.log_probs, minibatch.advantages, minibatch.value_targets
        if any(each.dtype is not torch.float32 or each.requires_grad for each in read):
            return None
        inputs = minibatch.observations, minibatch.rnn_state
        if self._is_plain:
            call = passes.prepare(*inputs, critic=True)
            return call and _Step(self._ppo, minibatch, schedules).alone(passes, call, collect)
        found = passes(*inputs, critic=True)
        return found and _Step(self._ppo, minibatch, schedules).with_autograd(found, collect)


class _Step:
    """One minibatch's forward and backward pass."""

    def __init__(self, ppo: Ppo, minibatch: Minibatch, schedules: Schedules) -> None:
        self._ppo, self._minibatch, self._schedules = ppo, minibatch, schedules
        self._weights, codec = minibatch.weights.numpy(), ppo.network.codec
        lines = LINES, codec.logit_count, codec.logit_count
        self._terms = Terms(*(np.empty((n, len(self._weights)), np.float32) for n in lines))
        ppo.last_clip = float(schedules.get("clip", math.inf))
        read = minibatch.log_probs, minibatch.advantages, minibatch.value_targets
        columns = *map(Tensor.numpy, read), self._weights, minibatch.new_log_probs.numpy()
        branches = np.array(codec.branches, np.int64)
        self._shared = branches, minibatch.actions.numpy(), columns, ppo.last_clip, self._terms

    def alone(self, passes: Passes, call: Call, collect: Collect) -> Outcome:
        """Backpropagate PPO's own loss, each part of the rows while it is in the CPU's cache."""
        outputs, factors = call.outputs, self._factors(TERMS)
        given = np.array([*factors, 0], np.float32)[:, None] * self._weights
        length = len(self._weights) // len(call.seen.memories)

        def before(start: int, stop: int) -> None:
            passes.forward_part(call, start, stop)
            calls.ppo_forward(outputs, rows := (start * length, stop * length), *self._shared)
            calls.ppo_backward(self._terms, rows, given, outputs)

        def backward() -> None:
            found = passes.backward(call, outputs.logits, outputs.values, before=before)
            for parameter, gradient in zip(call.parameters, found, strict=True):
                if gradient is not None:
                    parameter.grad = gradient

        collect(backward)
        return self._outcome(TERMS, factors, self._terms.table[: len(TERMS)])

    def with_autograd(self, found: NetworkOutputs, collect: Collect) -> Outcome:
        """Backpropagate the `loss_terms` of a subclass. Their weighted sum needs no graph.

        The graph leads from PPO's terms through the log-probabilities to the logits, as torch's
        does, so a subclass may take or hook a gradient at any of them.
        """
        minibatch, schedules, clip = self._minibatch, self._schedules, self._schedules.get("clip")
        logits, values, table = found.logits, found.values, self._terms.table
        arrays = mlp.Outputs(logits.detach().numpy(), values.detach().numpy()[:, None], NO_GRADIENT)
        calls.ppo_forward(arrays, (0, len(self._weights)), *self._shared)
        entropies, log_probs = _Known.apply(table[2:4], self._by_logits, self._distribution, logits)
        losses = _Known.apply(table[:2], self._by_outputs, self._losses, log_probs, values)
        own = *losses, entropies

        def own_terms(given: Minibatch, found: Outputs, now: Schedules) -> dict[str, Tensor] | None:
            is_same = all(map(operator.is_, _sources(given, found), sources))
            is_same = is_same and _versions(*watched) == versions and now.get("clip") == clip
            return dict(zip(TERMS, own, strict=True)) if is_same else None

        features = found.critic_features
        outputs = Outputs(logits, log_probs, entropies, values, features, {}, None, own_terms)
        sources = _sources(minibatch, outputs)
        versions = _versions(*(watched := (logits, *losses, *sources)))
        named = self._ppo.loss_terms(minibatch, outputs, schedules)
        is_kept = len(named) >= len(own) and all(map(operator.is_, named.values(), own))
        is_hooked = any(t._backward_hooks or t.retains_grad for t in (*own, log_probs))  # noqa: SLF001
        # Where nobody sees the gradient of PPO's terms, it can start at the network's outputs.
        skipped = len(own) if is_kept and not is_hooked and _versions(*watched) == versions else 0
        terms = [by_row(*each, minibatch) for each in [*named.items()][skipped:]]
        factors = self._factors(named)
        slopes = np.array(factors, np.float32)[:, None] * minibatch.weights.numpy()
        pairs = list(zip(terms, slopes[skipped:], strict=True))
        if skipped:
            ends = self._gradients(slopes[:skipped])
            pairs += (logits, ends.logits), (values, ends.values[:, 0])
        pairs = [pair for pair in pairs if pair[0].requires_grad] or pairs  # Or torch is to raise.
        roots = [(each, torch.from_numpy(slope)) for each, slope in pairs]
        collect(lambda: _run_backward(*zip(*roots, strict=True), False, False, (), True, True))
        lines = [*table[:skipped], *(term.detach().float().numpy() for term in terms)]
        return self._outcome(named, factors, np.array(lines))

    def _gradients(self, given: Iterable[Any], first: int = 0) -> mlp.Outputs:
        """Return the outputs' gradients, from any `given` for the table's lines from `first` on."""
        count, rows = self._terms.of_entropy.shape
        table = np.zeros((4, rows), np.float32)
        for line, each in enumerate(given, first):
            if each is not None:
                table[line] = each
        logits, values = (np.empty((rows, n), np.float32) for n in (count, 1))
        out = mlp.Outputs(logits, values, NO_GRADIENT)
        calls.ppo_backward(self._terms, (0, rows), table, out)
        return out

    def _distribution(self, logits: Tensor) -> list[Tensor]:
        distribution = HybridDistribution(logits, self._ppo.network.codec)
        return [distribution.entropy(), distribution.logp(self._minibatch.actions)]

    def _by_logits(self, *given: Tensor | None) -> list[Tensor]:
        """Return the gradient of the logits, from those `given` for the `_distribution`."""
        arrays = (None if each is None else each.numpy() for each in given)
        return [torch.from_numpy(self._gradients(arrays, TERMS.index("entropy")).logits)]

    def _losses(self, log_probs: Tensor, values: Tensor) -> list[Tensor]:
        unread = torch.empty(0)
        outputs = Outputs(unread, log_probs, unread, values, unread, {}, None)
        return [*Ppo.loss_terms(self._ppo, self._minibatch, outputs, self._schedules).values()][:2]

    def _by_outputs(self, *given: Tensor | None) -> list[Tensor | None]:
        """Return the gradients of the arguments of `_losses`, from those `given` for them."""
        pairs = zip(given, self._terms.table[4:], strict=True)
        return [None if a is None else torch.from_numpy(a.numpy() * slope) for a, slope in pairs]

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


class _Known(torch.autograd.Function):
    """Joins the `lines` [results, rows] that the kernels have computed to their `inputs`.

    `slopes` takes the results' gradients to the inputs'. `in_torch` computes the same results
    from the inputs, for a gradient that is itself to be differentiated.
    """

    @staticmethod
    def forward(ctx: Any, lines: np.ndarray, slopes: Any, in_torch: Any, *inputs: Tensor) -> Any:
        ctx.known = slopes, in_torch, inputs
        ctx.set_materialize_grads(False)
        return tuple(map(torch.from_numpy, lines))

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        slopes, in_torch, inputs = ctx.known
        if not torch.is_grad_enabled():
            return None, None, None, *slopes(*given)
        views = [each.view_as(each) for each in inputs]  # So that their hooks are called only once.
        return None, None, None, *backward_in_torch(lambda: in_torch(*views), given, views)


def _sources(minibatch: Minibatch, outputs: Outputs) -> tuple[Tensor | None, ...]:
    """Return all the tensors that `Ppo.loss_terms` reads. A subclass may replace any."""
    read = minibatch.log_probs, minibatch.advantages, minibatch.value_targets, minibatch.mask
    return *read, minibatch.signal_targets, outputs.log_probs, outputs.entropies, outputs.values


def _versions(*tensors: Tensor | None) -> list[int]:
    """Return how often each has been written to."""
    return [each._version for each in tensors if each is not None]  # noqa: SLF001
