"""What every optimiser on a learner needs: agreement between the learners, and a stored form."""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from harness.data.user_state import decode_state, encode_state
from harness.errors import RunError
from harness.peers import Peers
from harness.policy.network import GRADIENT_ROOM
from harness.store.formats import Arrays

T = TypeVar("T")

_ADAMS_STATE = operator.itemgetter("step", "exp_avg", "exp_avg_sq")
_STATE_KEY = "json"
# A dead unit's moments fade for ever, and many CPUs are very slow on the smallest numbers.
_NEGLIGIBLE = 1e-30


def trainable(module: nn.Module, prefix: str = "") -> dict[str, nn.Parameter]:
    """Return the parameters that require gradients, by name."""
    return {name: each for name, each in module.named_parameters(prefix) if each.requires_grad}


class FlatGradient:
    """The gradients of some parameters, as one tensor that the workers average and then clip.

    torch's DDP allows one forward pass of one module for each backward pass, which would rule out
    a loss over several policies.
    """

    def __init__(self, parameters: Iterable[Tensor], peers: Peers) -> None:
        self._parameters = list(parameters)
        self._peers = peers
        sizes = [each.numel() for each in self._parameters]
        self._flat = torch.zeros(sum(sizes), device=self._parameters[0].device if sizes else None)
        self._views = [
            part.as_strided(each.shape, torch.empty_like(each).stride())
            for part, each in zip(self._flat.split(sizes), self._parameters, strict=True)
        ]
        # A hook must be given its parameter's gradient by autograd.
        self._room = {
            id(each): view
            for each, view in zip(self._parameters, self._views, strict=True)
            if not each._backward_hooks  # noqa: SLF001
        }

    def collect(self, backpropagate: Callable[[], T]) -> T:
        """Forget the gradients, and return the result of a function that computes new ones."""
        for each in self._parameters:
            each.grad = None
        self._flat.zero_()
        token = GRADIENT_ROOM.set(self._room)
        try:
            return backpropagate()
        finally:
            GRADIENT_ROOM.reset(token)

    def average(self, share: float = 1, limit: float = 0, held: Collection[int] = ()) -> None:
        """Make each `grad` the workers' mean of `share` times theirs, with a norm up to `limit`.

        The parameters whose ids are `held` get None. For a lone worker, so do those without a
        gradient. Among several those count as zeros, since asking would wait for the device.
        """
        flat, is_alone = self._flat, self._peers.count == 1
        of_other_types = []
        for each, view in zip(self._parameters, self._views, strict=True):
            gradient = each.grad
            if not each.requires_grad or id(each) in held or (gradient is None and is_alone):
                view.zero_()
                each.grad = None
            elif gradient is not view:
                view.copy_(torch.zeros_like(view) if gradient is None else gradient)
                if each.dtype is view.dtype:
                    each.grad = view
                else:
                    of_other_types.append((each, view))
        if not share:  # The gradient of borrowed rows may even be NaN.
            flat.zero_()
        elif share != 1:
            flat.mul_(share)
        self._peers.average(flat)
        if limit:
            flat.div_(torch.linalg.vector_norm(flat).clamp_(min=limit).div_(limit))
        for each, view in of_other_types:
            each.grad = view.to(each.dtype)


def step(optimizer: torch.optim.Optimizer) -> None:
    """Do `optimizer.step()`. For the usual Adam on a CPU, leave out its Python but not its kernel.

    That Python takes twice as long as the kernel does on a small network.
    """
    group, *others = optimizer.param_groups
    weights = [each for each in group["params"] if each.grad is not None]
    states = [optimizer.state.get(each, {}) for each in weights]
    is_usual = type(optimizer) is torch.optim.Adam and group["fused"] and not others
    is_usual = is_usual and not (group["amsgrad"] or group["weight_decay"] or group["maximize"])
    is_hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks  # noqa: SLF001
    if is_hooked or not (is_usual and weights and weights[0].is_cpu and all(states)):
        optimizer.step()
        return
    counts, means, squares = zip(*map(_ADAMS_STATE, states), strict=True)
    slopes, (beta1, beta2) = [each.grad for each in weights], group["betas"]
    settings = {"lr": group["lr"], "beta1": beta1, "beta2": beta2, "eps": group["eps"]}
    settings |= {"weight_decay": 0.0, "amsgrad": False, "maximize": False}
    with torch.no_grad():
        torch._foreach_add_(counts, 1)
        torch._fused_adam_(weights, slopes, means, squares, [], counts, **settings)


def average_buffers(module: nn.Module, peers: Peers) -> None:
    """Give every worker the mean of a module's running statistics."""
    for buffer in module.buffers() if peers.count > 1 else ():
        total = buffer.to(torch.float64, copy=True)
        peers.sum(total)
        buffer.copy_(total / peers.count)


def drop_negligible_moments(optimizer: torch.optim.Optimizer) -> None:
    """Set to 0 whatever in an optimiser's state is about to become a subnormal number."""
    for state in optimizer.state.values():
        for moment in state.values():
            if isinstance(moment, Tensor) and moment.ndim and moment.dtype is torch.float32:
                moment.copy_(nn.functional.hardshrink(moment, _NEGLIGIBLE))


def optimizer_arrays(
    optimizer: torch.optim.Optimizer, named: Mapping[str, Tensor], prefix: str = ""
) -> Arrays:
    """Return a copy of an optimiser's state for these parameters, as `<name>/<prefix><moment>`."""
    return {
        f"{layer}/{prefix}{moment}": torch.as_tensor(value).cpu().numpy().copy()
        for layer, parameter in named.items()
        for moment, value in optimizer.state.get(parameter, {}).items()
        if value is not None
    }


def load_optimizer(
    optimizer: torch.optim.Optimizer, named: Mapping[str, Tensor], saved: Arrays, prefix: str = ""
) -> None:
    """Undo `optimizer_arrays`. Arrays of other optimisers and of unknown parameters are left."""
    for key, array in saved.items():
        layer, _, stored = key.rpartition("/")
        owner, colon, moment = stored.rpartition(":")
        if layer in named and owner + colon == prefix:
            optimizer.state[named[layer]][moment] = torch.tensor(array, device=named[layer].device)


def state_arrays(state: dict[object, object], owner: str) -> Arrays:
    """Return a user's `state` as arrays. An empty one gives none."""
    if not state:
        return {}
    return {_STATE_KEY: np.frombuffer(encode_state(state, owner).encode(), np.uint8)}


def load_state(state: dict[object, object], saved: Arrays, device: torch.device) -> None:
    """Undo `state_arrays`, in place. Its tensors are put on `device`."""
    if _STATE_KEY in saved:
        state.update(decode_state(saved[_STATE_KEY].tobytes().decode(), device))


def fits(module: nn.Module, saved: Arrays) -> bool:
    """Return whether `saved` has exactly the module's arrays, in their shapes."""
    shapes = {key: tuple(value.shape) for key, value in module.state_dict().items()}
    return shapes == {key: array.shape for key, array in saved.items()}


def all_parameters(optimizer: torch.optim.Optimizer) -> Iterable[Tensor]:
    """Yield the parameters of all its groups."""
    return (each for group in optimizer.param_groups for each in group["params"])


def not_finite(what: str) -> RunError:
    """Return the error for a loss or a weight that has become NaN or infinite."""
    return RunError(
        f"{what} is not finite. Lower algorithm.learning_rate, or look for huge rewards or "
        "observations. The last checkpoint is from before it."
    )


def other_layers(owner: str) -> RunError:
    """Return the error for a checkpoint that does not fit the layers that `owner` builds now."""
    return RunError(
        f"{owner} has other layers than when this run was saved. Restore its code and its "
        "settings, or start a new run with --init-from."
    )
