"""The actor and critic. A saved policy's weights are this module's `state_dict`."""

import math
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.errors import RunError
from harness.policy.description import (
    LAYER_NORM_FLOOR,
    LOG_STD_RANGE,
    MASK_PENALTY,
    PolicyDescription,
)
from harness.policy.inputs import (
    InputLayer,
    Inputs,
    InputsWithHistory,
    TrunkInputs,
    as_floats,
    join,
)
from harness.policy.layers import (
    ACTIVATIONS,
    CellEncoder,
    MinGru,
    SetAttention,
    convolutions,
    initialised,
)
from harness.policy.lookup import look_up
from harness.policy.tiles import TiledImages
from harness.policy.user_encoder import UserEncoder
from harness.policy.user_network import UserNetwork
from harness.store.formats import Arrays

_VALUES_PER_PASS = 2_000_000

# While a learner backpropagates: by a parameter's id, zeros that compiled passes may add its
# gradient to, and make its `grad`. That spares a small network a sixth of its step.
GRADIENT_ROOM: ContextVar[Mapping[int, Tensor]] = ContextVar("gradient room")


class NetworkOutputs(NamedTuple):
    """What a network computes for some rows."""

    # [rows, logit_count]
    logits: Tensor
    # [rows, features]: what `PolicyNetwork.values` takes.
    critic_features: Tensor
    # [sequences, rnn_state_size]: the memory after each sequence's last row.
    rnn_state: Tensor | None
    # The further outputs of a user's network, each [rows, ...].
    extras: dict[str, Tensor]
    # [rows]. None if the critic was not asked for.
    values: Any


class PolicyNetwork(InputLayer):
    """A trunk with a head for actions and one for values, and optionally the critic's trunk.

    With `network.module`, the user's network takes the place of all these. Inputs are [rows, ...].
    With a memory, the rows are sequences of equal length, one after another, and `rnn_state`
    [sequences, rnn_state_size] is the state before each one's first row. `InputsWithHistory` need
    no state. Checkpoints store the names of the modules' attributes, so those must not change.
    """

    def __init__(self, description: PolicyDescription) -> None:
        super().__init__(description)
        spec, codec = description.network, self.codec
        self._mask = description.mask
        self._log_std_outputs = codec.continuous if description.outputs_log_std else 0
        self.own = UserNetwork(description) if spec.module else None
        if self.own is None:
            sizes = self.vector_size, self.prev_action_size
            self.trunk = Trunk(description, *sizes)
            self.critic_trunk = None if spec.shared_trunk else Trunk(description, *sizes)
            outputs = self.action_size + self._log_std_outputs
            # A small gain makes the first policy nearly uniform.
            self.action_head = _linear(description, self.trunk.size, outputs, gain=0.01)
            self.value_head = _linear(description, self.trunk.size, 1, gain=1)
        has_log_std_parameter = codec.continuous and not self._log_std_outputs
        self.log_std = (
            nn.Parameter(torch.zeros(codec.continuous)) if has_log_std_parameter else None
        )
        self.rnn_state_size = description.rnn_state_size
        # Whether the trunks compute in bfloat16 in train mode. Weights and heads stay in float32.
        self.trains_in_bfloat16 = False
        # `outputs` in compiled code, which `harness.kernels.passes.use_kernels` provides.
        self.passes: Callable[[Inputs, Tensor | None, bool], NetworkOutputs | None] | None = None

    def forward(
        self, inputs: Inputs, rnn_state: Tensor | None = None, critic: bool = True
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the first three of `outputs`."""
        return self.outputs(inputs, rnn_state, critic)[:3]

    def outputs(
        self, inputs: Inputs, rnn_state: Tensor | None = None, critic: bool = True
    ) -> NetworkOutputs:
        """Return all that it computes. Without `critic`, the features are not to be used."""
        if rnn_state is None and self.rnn_state_size:
            return self._unrolled(inputs, critic)
        outputs = None
        if self.passes is not None and not self._uses_bfloat16:
            outputs = self.passes(inputs, rnn_state, critic)
        return outputs or self.outputs_in_torch(inputs, rnn_state, critic)

    def outputs_in_torch(
        self, inputs: Inputs, rnn_state: Tensor | None, critic: bool
    ) -> NetworkOutputs:
        """Return `outputs` from torch's own layers, which define them."""
        prepared = self.prepare(inputs)
        if self.own is None:
            features, critic_features, rnn_state = self._trunks(prepared, rnn_state, critic)
            logits, extras = self.action_head(features), {}
        else:
            with torch.autocast(self._device_type, torch.bfloat16, self._uses_bfloat16):
                logits, values, rnn_state, extras = self.own(prepared, inputs, rnn_state, critic)
            critic_features = values[:, None]
        if self._mask is not None:
            penalty = MASK_PENALTY * (inputs[self._mask.name] == 0)
            logits = logits - functional.pad(penalty, (0, logits.shape[1] - self._mask.size))
        if self._log_std_outputs:
            others, log_std = logits.tensor_split([-self._log_std_outputs], dim=1)
            logits = torch.cat([others, log_std.clamp(*LOG_STD_RANGE)], dim=1)
        if self.log_std is not None:
            logits = torch.cat(
                [logits, self.log_std.clamp(*LOG_STD_RANGE).expand(len(logits), -1)], dim=1
            )
        values = self.values(critic_features) if critic else None
        return NetworkOutputs(logits, critic_features, rnn_state, extras, values)

    def values(self, critic_features: Tensor) -> Tensor:
        """Return the values [rows] for the critic features that `forward` returned."""
        values = critic_features if self.own else self.value_head(critic_features)
        return values[:, 0]

    @property
    def _uses_bfloat16(self) -> bool:
        return self.trains_in_bfloat16 and self.training

    @property
    def _device_type(self) -> str:
        return next(self.parameters()).device.type

    def _unrolled(self, inputs: Inputs, critic: bool) -> NetworkOutputs:
        """Return the outputs for any rows, by running the memory over the rows before them."""
        if not isinstance(inputs, InputsWithHistory):
            raise RunError(
                "This network has a memory, but was given no state. Call it with `steps.inputs` "
                "itself, and not a copy, or give it the state before the rows."
            )
        chunks, rnn_state, places = inputs.history()
        # The caller may have changed its rows, as by adding noise.
        chunks = {name: each.index_copy(0, places, inputs[name]) for name, each in chunks.items()}
        logits, features, _, extras, values = self.outputs(chunks, rnn_state, critic)
        extras = {name: each[places] for name, each in extras.items()}
        values = values[places] if critic else None
        return NetworkOutputs(logits[places], features[places], None, extras, values)

    def _trunks(
        self, inputs: TrunkInputs, rnn_state: Tensor | None, critic: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the actor's features, the critic's, and the next state."""
        if self.critic_trunk is None or (not critic and rnn_state is None):
            features, rnn_state = self._run(self.trunk, inputs, rnn_state)
            return features, features, rnn_state
        actor_state, critic_state = (None, None) if rnn_state is None else rnn_state.chunk(2, dim=1)
        features, actor_state = self._run(self.trunk, inputs, actor_state)
        critic_features, critic_state = self._run(self.critic_trunk, inputs, critic_state)
        rnn_state = None if rnn_state is None else torch.cat([actor_state, critic_state], dim=1)
        return features, critic_features, rnn_state

    def _run(
        self, trunk: "Trunk", inputs: TrunkInputs, rnn_state: Tensor | None
    ) -> tuple[Tensor, Any]:
        if not self._uses_bfloat16:
            return trunk(inputs, rnn_state)
        with torch.autocast(self._device_type, torch.bfloat16):
            features, rnn_state = trunk(inputs, rnn_state)
        return features.float(), None if rnn_state is None else rnn_state.float()


class Trunk(nn.Module):
    """Convolutions, attention and a cell encoder, then the hidden layers, then the LSTM.

    A minGRU follows the first hidden layer, so the others can combine its memory with the view.
    The previous action goes into the LSTM, or without one into the hidden layers.
    """

    def __init__(
        self, description: PolicyDescription, vector_size: int, prev_action_size: int
    ) -> None:
        super().__init__()
        spec = description.network
        activation = ACTIVATIONS[spec.activation]
        self.activation = activation()
        self._has_layer_norm = spec.layer_norm
        self.conv = nn.ModuleList()
        self.encoder = UserEncoder(description) if spec.encoder else None
        size = self.encoder.size if self.encoder else vector_size
        if not spec.lstm:
            size += prev_action_size
        for image in description.images:
            self.conv.append(convolutions(spec, image.shape[2]))
            size += spec.conv[-1].filters * math.prod(description.convolved_size(image))
        self.attention = nn.ModuleList(
            SetAttention(part.shape[1], vector_size, spec.attention, activation())
            for part in description.entity_parts
        )
        size += spec.attention * len(self.attention)
        self.cells = None
        if spec.cells:
            self.cells = CellEncoder(spec.cells, description.own_cell, activation())
            size += spec.cells * description.cell_count
        self.hidden = nn.ModuleList()
        for width in spec.hidden:
            self.hidden.append(_linear(description, size, width, gain=math.sqrt(2)))
            size = width
        self.agent_embedding = None
        if spec.agent_id:
            self.agent_embedding = nn.Embedding(len(description.agents) + 1, spec.hidden[0])
            nn.init.normal_(self.agent_embedding.weight, std=0.5)
        self.lstm = (
            nn.LSTM(size + prev_action_size, spec.lstm, batch_first=True) if spec.lstm else None
        )
        self.min_gru = MinGru(spec.hidden[0]) if spec.min_gru else None
        self.size = spec.lstm or size

    def forward(
        self, inputs: TrunkInputs, rnn_state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the features [rows, size], and any memory's next state [sequences, its size]."""
        encoded = [] if inputs.vector is None else [inputs.vector]
        if self.encoder is not None:
            encoded = [self.encoder(inputs.vector)]
        for layers, image in zip(self.conv, inputs.images, strict=True):
            encoded.append(_convolved(layers, image))
        for attention, entities in zip(self.attention, inputs.entities, strict=True):
            encoded.append(attention(entities, inputs.vector))
        prev_action = [] if inputs.prev_action is None else [inputs.prev_action]
        cells = [] if self.cells is None else [self.cells(inputs.view)]
        features = join([*encoded, *(prev_action if self.lstm is None else []), *cells])
        for depth, layer in enumerate(self.hidden):
            features = layer(features)
            if depth == 0 and self.agent_embedding is not None:
                features = features + self.agent_embedding(inputs.agent_index)
            if self._has_layer_norm:
                features = functional.layer_norm(features, features.shape[1:], eps=LAYER_NORM_FLOOR)
            features = self.activation(features)
            if depth == 0 and self.min_gru is not None:
                features, rnn_state = self.min_gru(features, rnn_state)
        if self.lstm is None:
            return features, None if self.min_gru is None else rnn_state
        assert rnn_state is not None
        sequences = join([features, *prev_action]).unflatten(0, (len(rnn_state), -1))
        state = tuple(half.contiguous() for half in rnn_state[None].chunk(2, dim=2))
        # On a GPU, autocast gives an LSTM float16, in which its gradients would underflow.
        with torch.autocast("cuda", enabled=False):
            outputs, state = self.lstm(sequences.float() if sequences.is_cuda else sequences, state)
        return outputs.flatten(0, 1), torch.cat(state, dim=2)[0]


def tensor_of(array: Any, device: torch.device) -> Any:
    """Return an array, a tensor or `TiledImages` on a device. It may share their memory."""
    if isinstance(array, Tensor):
        return array.to(device)
    if isinstance(array, TiledImages):
        return TiledImages(tensor_of(array.indices, device), tensor_of(array.tiles, device))
    # Arrays from Ray's object store are read-only, which torch cannot express.
    values = torch.from_numpy(np.require(array, requirements="W"))
    # From pinned memory a GPU fetches it by itself, while the host goes on.
    is_gpu = device.type == "cuda"
    return values.pin_memory().to(device, non_blocking=True) if is_gpu else values.to(device)


def arrays_of(module: nn.Module) -> Arrays:
    """Return a copy of a module's parameters and buffers, by name."""
    return {name: value.cpu().numpy().copy() for name, value in module.state_dict().items()}


def load_arrays(module: nn.Module, arrays: Arrays) -> None:
    """Load `arrays` into a module. Layers that are not given stay as they are."""
    given = {name: torch.tensor(array) for name, array in arrays.items()}
    module.load_state_dict({**module.state_dict(), **given})


def _linear(description: PolicyDescription, inputs: int, outputs: int, gain: float) -> nn.Module:
    """Return a layer with orthogonal weights, or with torch's own for a network of action values.

    From orthogonal weights, VDN's greedy policy stays erratic for about twice as many steps.
    """
    layer = nn.Linear(inputs, outputs)
    return layer if description.style == "greedy" else initialised(layer, gain)


def _convolved(layers: Any, images: Tensor | TiledImages) -> Tensor:
    """Return the flattened output [rows, features] of `layers` for images with channels last.

    A CPU takes the batch in parts, as allocating for a whole one costs more than the arithmetic.
    """
    if isinstance(images, TiledImages):
        # As a product, since torch would generate a convolution's code for each number of tiles.
        kernel = layers[0].weight.permute(0, 2, 3, 1).flatten(1)
        tiles = as_floats(images.tiles).flatten(1)
        by_tile = layers[1](functional.linear(tiles, kernel, layers[0].bias))
        first = look_up(images.indices, by_tile).permute(0, 3, 1, 2)
        if len(layers) == 2:
            return first.flatten(1)
        # Flattening reorders memory. After it, the activation's gradient has its input's order.
        return layers[-1](layers[2:-1](first).flatten(1))
    rows = max(1, _VALUES_PER_PASS // math.prod(images.shape[1:])) if images.is_cpu else len(images)
    parts = [layers(as_floats(part).permute(0, 3, 1, 2)) for part in images.split(rows)]
    return join([part.flatten(1) for part in parts], dim=0)
