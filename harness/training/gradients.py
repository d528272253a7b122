"""What every optimiser on a learner needs: agreement between the learners, and a stored form."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, distributed, nn

from harness.data.user_state import decode_state, encode_state
from harness.errors import RunError
from harness.store.formats import Arrays

_STATE_KEY = "json"


def trainable(module: nn.Module, prefix: str = "") -> dict[str, nn.Parameter]:
    """Return the parameters that require gradients, by name."""
    return {name: each for name, each in module.named_parameters(prefix) if each.requires_grad}


def average_gradients(parameters: Sequence[Tensor], learners: int) -> None:
    """Replace each gradient by its mean over the learners. One that all of them lack stays None.

    torch's DDP allows one forward pass of one module for each backward pass, which would rule out
    a loss over several policies.
    """
    if learners == 1:
        return
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
    has_one = gradients[0].new_tensor([each.grad is not None for each in parameters])
    flat = torch.cat([*(gradient.flatten() for gradient in gradients), has_one]).div_(learners)
    distributed.all_reduce(flat)
    *means, has_one = flat.split([*(each.numel() for each in parameters), len(parameters)])
    for each, gradient, mean, is_used in zip(
        parameters, gradients, means, has_one.tolist(), strict=True
    ):
        each.grad = gradient.copy_(mean.view_as(gradient)) if is_used else None


def average_buffers(module: nn.Module, learners: int) -> None:
    """Give every learner the mean of a module's running statistics."""
    if learners == 1:
        return
    for buffer in module.buffers():
        total = buffer.double()
        distributed.all_reduce(total)
        buffer.copy_(total / learners)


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


def load_state(state: dict[object, object], saved: Arrays) -> None:
    """Undo `state_arrays`, in place."""
    if _STATE_KEY in saved:
        state.update(decode_state(saved[_STATE_KEY].tobytes().decode()))


def fits(module: nn.Module, saved: Arrays) -> bool:
    """Return whether `saved` has exactly the module's arrays, in their shapes."""
    shapes = {key: tuple(value.shape) for key, value in module.state_dict().items()}
    return shapes == {key: array.shape for key, array in saved.items()}


def means_of(logged: dict[str, list[float]]) -> dict[str, float | None]:
    """Empty `logged`, and return each name's mean, or None where that is not finite."""
    means = {name: float(np.mean(values)) for name, values in logged.items()}
    logged.clear()
    return {name: mean if np.isfinite(mean) else None for name, mean in means.items()}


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
