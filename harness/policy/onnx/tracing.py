"""Exports a user's encoder or whole network to ONNX, by tracing it."""

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from harness.errors import InputError
from harness.policy.description import (
    AGENT_INDEX,
    PREVIOUS_ACTION,
    RNN_STATE,
    TEAM,
    PolicyDescription,
)
from harness.policy.inputs import Spaces, TrunkInputs
from harness.policy.onnx.builder import OPSET
from harness.policy.onnx.runtime import session_for
from harness.policy.user_encoder import UserEncoder
from harness.policy.user_network import UserNetwork
from harness.store.checkpoints import with_prefix
from harness.store.formats import Arrays

# A model is traced with the first number of rows, and checked with the second.
_TRACED_ROWS, _CHECKED_ROWS = 2, 5


def trace_encoder(description: PolicyDescription, weights: Arrays, opset: int) -> bytes:
    """Return the actor's encoder as a serialised model, from `vector` to its features."""
    encoder = _loaded(UserEncoder(description), with_prefix("trunk.encoder.", weights))
    size = Spaces.of(description, None).observation_size
    return _trace(description, encoder, lambda rows: {"vector": torch.rand(rows, size)}, opset)


def trace_network(description: PolicyDescription, weights: Arrays, opset: int) -> bytes:
    """Return one step of a whole network as a serialised model: its logits, and any next state."""
    spec, traits = description.network, description.traits
    spaces = Spaces.of(description, None)

    def example(rows: int) -> dict[str, Tensor]:
        inputs = {
            "vector": (True, torch.rand(rows, spaces.observation_size)),
            AGENT_INDEX: (spec.agent_id, torch.arange(rows) % (spaces.agents + 1)),
            PREVIOUS_ACTION: (spec.previous_action, torch.rand(rows, spaces.action_size)),
            TEAM: (traits.has_messages, torch.arange(rows) // 2),
            RNN_STATE: (traits.state_size, torch.rand(rows, traits.state_size)),
        }
        return {name: tensor for name, (is_used, tensor) in inputs.items() if is_used}

    network = _loaded(UserNetwork(description), with_prefix("own.", weights))
    return _trace(description, _OneStep(network, list(example(1))), example, opset)


class _OneStep(nn.Module):
    """Calls a `UserNetwork` with inputs that come by position, as a trace's do."""

    def __init__(self, network: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.network = network
        self._names = names

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self._names, tensors, strict=True))
        prepared = TrunkInputs(
            given["vector"], [], [], given.get(AGENT_INDEX), given.get(PREVIOUS_ACTION)
        )
        logits, _, state, _ = self.network(prepared, given, given.get(RNN_STATE), False)
        return (logits,) if state is None else (logits, state)


def _loaded(module: nn.Module, weights: Arrays) -> nn.Module:
    module.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return module


def _trace(
    description: PolicyDescription,
    module: nn.Module,
    example: Callable[[int], dict[str, Tensor]],
    opset: int,
) -> bytes:
    """Return the module's trace. Raise `InputError` unless it computes what the module does."""
    file = io.BytesIO()
    with torch.random.fork_rng(devices=[]):
        traced, checked = example(_TRACED_ROWS), example(_CHECKED_ROWS)
    try:
        with warnings.catch_warnings(action="ignore"), _without_native_output():
            # Only this older exporter reaches down to Unity's opsets.
            torch.onnx.export(
                module.eval(),
                tuple(traced.values()),
                file,  # type: ignore[arg-type]
                input_names=list(traced),
                dynamic_axes={name: {0: "batch"} for name in traced},
                opset_version=opset,
                dynamo=False,
            )
            _compare(module, file.getvalue(), checked)
    except Exception as error:
        cause = " ".join(str(error).split("\n")[0].split())[:300].rstrip(".")
        needed = ", which Unity needs" if opset == OPSET else ""
        raise InputError(
            f"'{description.network.users_class}' cannot be exported to ONNX opset {opset}"
            f"{needed}: {cause}. Write that part with simpler operators."
        ) from None
    return file.getvalue()


@torch.no_grad()
def _compare(module: nn.Module, model: bytes, inputs: dict[str, Tensor]) -> None:
    """Raise `ValueError` if the trace has taken anything for fixed that depends on the inputs."""
    session = session_for(model)
    got = session.run(None, {each.name: inputs[each.name].numpy() for each in session.get_inputs()})
    expected = module(*inputs.values())
    for ours, theirs in zip(
        got, [expected] if torch.is_tensor(expected) else expected, strict=True
    ):
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-3, atol=1e-3):
            raise ValueError("its trace gives other results, as after an `if` on a tensor or len()")


@contextlib.contextmanager
def _without_native_output() -> Iterator[None]:
    """Discard what C++ code prints: after an error, the exporter prints the whole graph."""
    sys.stdout.flush()
    kept = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
