"""The `network` block."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from harness.spec.blocks.preferences import PREFERENCES
from harness.spec.quantities import Count, Flag, Number, OneOrMany, Text
from harness.spec.section import Reference, Section, one_of

ATTENTION_HEADS = 4
POOL_SIDE = 3

_Width = Annotated[Count, Field(gt=0, le=16384)]
_WidthOrNone = Annotated[Count, Field(ge=0, le=16384)]


class ConvLayer(Section):
    """One convolution, or with `residual_blocks`, one of IMPALA's stacks."""

    filters: _Width
    kernel: _Width
    stride: _Width = 1
    # A stack is a padded convolution, a 3×3 max-pool that has the stride, and then these blocks.
    residual_blocks: Annotated[Count, Field(ge=0, le=16)] = 0

    def output_side(self, side: int) -> int:
        """Return the height or width of the output, given that of the input."""
        return (side - (POOL_SIDE if self.residual_blocks else self.kernel)) // self.stride + 1

    @model_validator(mode="after")
    def _can_be_padded(self) -> Self:
        if self.residual_blocks and self.kernel % 2 == 0:
            raise ValueError("with residual_blocks, the kernel must be odd.")
        return self


_LAYER_KEYS = ["conv", "encoder", "hidden", "activation", "lstm", "shared_trunk", "attention"]
_LAYER_KEYS += ["cells", "min_gru", "layer_norm"]
_ADAPTIVE_KIND = "unity"
_NETWORK_KINDS: dict[str, dict[str, Any]] = {
    "mlp": {},
    "lstm": {"hidden": [128], "lstm": 128},
    "conv": {
        "conv": [{"filters": 16, "kernel": 3}, {"filters": 32, "kernel": 3, "stride": 2}],
        "hidden": [128],
    },
    "deepmind": {
        "conv": [{"filters": 16, "kernel": 8, "stride": 8}, {"filters": 32, "kernel": 4}],
        "hidden": [64, 64],
        "lstm": 128,
        "previous_action": True,
    },
    # This follows ML-Agents' defaults. It suits any sensors, as they are not known in advance.
    _ADAPTIVE_KIND: {
        "conv": [
            {"filters": 16, "kernel": 8, "stride": 4},
            {"filters": 32, "kernel": 4, "stride": 2},
        ],
        "activation": "swish",
        "attention": 64,
        "shared_trunk": False,
        "action_scale": 1 / 3,
    },
}


class NetworkSpec(Section):
    """The `network` block: a policy's layers, and what it is given besides observations."""

    # A set of defaults for the keys below.
    kind: Annotated[Text, one_of(*_NETWORK_KINDS)] = "mlp"
    # Applied to each image. Without them, images are flattened.
    conv: list[ConvLayer] = Field(default_factory=list)
    # The features that one small network gives each cell of a view, beside its flattened pixels.
    cells: Annotated[Count, Field(ge=0, le=64)] = 0
    # The row and column of the cell that all others are shown. By default Melting Pot's player's.
    own_cell: tuple[_WidthOrNone, _WidthOrNone] | None = None
    # The user's torch module, in place of `conv`, `attention` and flattening, and its arguments.
    encoder: Reference | None = None
    encoder_args: dict[Text, Any] | None = None
    # The user's whole network, in place of all layers, and its arguments.
    module: Reference | None = None
    module_args: dict[Text, Any] | None = None
    # Give an RLlib module one vector, in place of the game's own observations.
    flatten: Flag | None = None
    hidden: Annotated[list[_Width], OneOrMany] = Field(default=[128, 128])
    activation: Annotated[Text, one_of("relu", "tanh", "swish")] = "relu"
    # Standardise each hidden layer's outputs before its activation, so that they cannot all die.
    layer_norm: Flag = False
    # The size of the LSTM that follows the hidden layers, or 0 for none.
    lstm: _WidthOrNone = 0
    # A cheaper memory, which adds to the first hidden layer's output.
    min_gru: Flag = False
    # Agent steps through which gradients flow back in a memory.
    sequence_length: _Width = 32
    # Tell the network which agent it plays, so that agents who share it can take different jobs.
    agent_id: Flag = False
    previous_action: Flag = False
    previous_reward: Flag = False
    # The agent's own social preferences that it is shown. By default, those that are drawn.
    preferences: Annotated[list[Annotated[Text, one_of(*PREFERENCES)]], OneOrMany] | None = None
    # Scale flat inputs by their running mean and deviation.
    normalize: Flag = False
    # Whether the critic shares the actor's layers, or has separate ones.
    shared_trunk: Flag = True
    # The width of the attention over each observation of rows × features. 0 flattens them.
    attention: _WidthOrNone = 0
    # Whether to obey an observation's `action_mask`.
    action_masks: Flag = True
    # Continuous actions are drawn with a deviation of 1 at first, and then multiplied by this.
    action_scale: Annotated[Number, Field(gt=0)] = 1.0

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"kind": value} if isinstance(value, str) else value

    @classmethod
    def with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        return {**_NETWORK_KINDS.get(str(data.get("kind")).lower(), {}), **data}

    @property
    def is_adaptive(self) -> bool:
        """Whether `conv` and `attention` may go unused, as the observations are not yet known."""
        return self.kind == _ADAPTIVE_KIND

    @property
    def has_memory(self) -> bool:
        """Whether it has one of the built-in memories."""
        return bool(self.lstm or self.min_gru)

    @property
    def users_class(self) -> str | None:
        """The user's encoder or whole network, as `module:Class`, if it has one."""
        return self.module or self.encoder

    @model_validator(mode="after")
    def _module_stands_alone(self) -> Self:
        if self.module_args and not self.module:
            raise ValueError("module_args need a module.")
        if self.flatten and not self.module:
            raise ValueError("flatten is for a module of RLlib's. Remove it.")
        if not self.module:
            return self
        usual = NetworkSpec(kind=_ADAPTIVE_KIND if self.is_adaptive else "mlp")
        if given := [key for key in _LAYER_KEYS if getattr(self, key) != getattr(usual, key)]:
            raise ValueError(
                f"a module takes the place of all layers. Remove {' and '.join(given)}, and give "
                "it what it needs as module_args."
            )
        return self

    @model_validator(mode="after")
    def _is_of_its_kind(self) -> Self:
        # A resolved spec states every key, so changing only its kind would change nothing.
        for key in ("conv", "lstm"):
            if key in _NETWORK_KINDS[self.kind] and not getattr(self, key) and not self.is_adaptive:
                raise ValueError(f"kind {self.kind} needs {key}. Set it to null for the default.")
        if self.kind == "mlp" and self.conv:
            raise ValueError("kind mlp has no conv layers. Remove them, or set kind: conv.")
        if self.encoder and not self.is_adaptive and (self.conv or self.attention):
            raise ValueError("an encoder takes the place of conv and attention. Remove them.")
        if self.cells and (self.conv or self.encoder):
            raise ValueError("cells does not go with conv or an encoder. Set it to 0.")
        if self.own_cell and not self.cells:
            raise ValueError("own_cell needs cells.")
        if self.min_gru and (self.lstm or not self.hidden):
            raise ValueError("min_gru needs a hidden layer, and takes the place of an lstm.")
        if not self.hidden and (self.agent_id or not self.encoder):
            raise ValueError("hidden needs a layer, unless there is an encoder and no agent_id.")
        if self.layer_norm and min(self.hidden, default=0) < 3:  # Of two, only a sign is left.
            raise ValueError("layer_norm needs hidden layers of at least three units.")
        if self.encoder_args and not self.encoder:
            raise ValueError("encoder_args need an encoder.")
        if self.attention % ATTENTION_HEADS:
            raise ValueError(
                f"attention must be a multiple of {ATTENTION_HEADS}, one for each head."
            )
        return self
