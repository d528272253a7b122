"""The whole network in `network.module`: the class that users extend, and what calls it."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from envs.errors import EnvSetupError, describe_exception
from envs.references import resolve
from harness.errors import InputError
from harness.policy.description import (
    GLOBAL_STATE,
    PREVIOUS_ACTION,
    TEAM,
    ModuleTraits,
    PolicyDescription,
)
from harness.policy.inputs import Inputs, Spaces, TrunkInputs, as_floats
from harness.policy.user_rl_module import RLModuleNetwork, is_rl_module
from harness.spec.variables import with_values

# The sizes of the trial input. They differ from each other, so that swapped axes are noticed.
_TRIAL_BATCH, _TRIAL_TIME = 3, 2


class Network(nn.Module):
    """Base class of a user's whole network. Its constructor takes `Spaces`, then `module_args`."""

    # Whether `critic` is given the game's global state.
    sees_global_state: ClassVar[bool] = False
    # Whether teammates exchange messages. The inputs then have `team`.
    has_messages: bool = False
    # The length of one agent's memory, which is zeros when its episode begins.
    state_size: int = 0

    def forward(self, inputs: dict[str, Tensor], state: Tensor | None) -> dict[str, Tensor]:
        """Return `logits`, `value` and any others, each [batch, time, ...], and the next `state`.

        The inputs are [batch, time, ...] too, and a state is [batch, state_size].
        """
        raise NotImplementedError

    def critic(self, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> Tensor:
        """Return the values [batch, time]. Only learning calls it, after `forward`."""
        return outputs["value"]


def teammate_mask(team: Tensor) -> Tensor:
    """Return [time, batch, batch] for `team` [batch, time]: true for two different teammates."""
    by_time = team.transpose(0, 1)
    index = torch.arange(team.shape[0], device=team.device)
    return (by_time[:, :, None] == by_time[:, None]) & (index[:, None] != index)


def teammate_mean(messages: Tensor, team: Tensor) -> Tensor:
    """Return the mean of each agent's teammates' `messages` [batch, time, size], or zeros."""
    if torch.jit.is_tracing():  # ONNX has no sum by index in the opsets that are exported.
        mask = teammate_mask(team).to(messages.dtype)
        means = mask @ messages.transpose(0, 1) / mask.sum(2, keepdim=True).clamp(min=1)
        return means.transpose(0, 1)
    _, places, counts = team.flatten().unique(return_inverse=True, return_counts=True)
    flat = messages.flatten(0, 1)
    totals = flat.new_zeros(len(counts), flat.shape[1]).index_add(0, places, flat)
    others = functional.embedding(places, totals) - flat
    return (others / (counts[places, None] - 1).clamp(min=1)).view_as(messages)


def network_class(reference: str) -> Any:
    """Import and return the class in `network.module`, or raise `EnvSetupError`."""
    found = resolve(reference)
    if not (is_rl_module(found) or (isinstance(found, type) and issubclass(found, Network))):
        raise EnvSetupError(
            f"'{reference}' must be a subclass of harness.methods.Network, or of RLlib's "
            "TorchRLModule."
        )
    return found


class UserNetwork(nn.Module):
    """Gives the user's module its inputs as sequences, and returns its outputs as rows."""

    def __init__(self, description: PolicyDescription) -> None:
        super().__init__()
        spec = description.network
        self._spaces = Spaces.of(description, description.traits.global_state_shape)
        self._sizes = [torch.Size(shape).numel() for shape in self._spaces.observations.values()]
        self._has_agent_id = spec.agent_id
        found, args = network_class(str(spec.module)), with_values(spec.module_args)
        if is_rl_module(found):
            self.module: Any = RLModuleNetwork(found, self._spaces, args)
        elif spec.flatten:
            raise EnvSetupError("flatten is for a module of RLlib's. Yours has the input `flat`.")
        else:
            self.module = found(self._spaces, **args)

    def forward(
        self, prepared: TrunkInputs, raw: Inputs, state: Tensor | None, critic: bool
    ) -> tuple[Tensor, Tensor, Tensor | None, dict[str, Tensor]]:
        """Return the logits, the values [rows], the next state and the other outputs."""
        inputs = self.sequences(prepared, raw.get(TEAM), state)
        outputs = self.module(inputs, state)
        logits = outputs["logits"].flatten(0, 1).float()
        values = logits[:, 0]
        if critic:
            if self.module.sees_global_state:
                steps = outputs["logits"].shape[:2]
                inputs = {**inputs, GLOBAL_STATE: as_floats(raw[GLOBAL_STATE]).unflatten(0, steps)}
            values = self.module.critic(inputs, outputs).flatten().float()
        extras = {
            name: each.flatten(0, 1).float()
            for name, each in outputs.items()
            if name not in ("logits", "value", "state")
        }
        return logits, values, None if state is None else outputs["state"].float(), extras

    def sequences(
        self, prepared: TrunkInputs, team: Tensor | None, state: Tensor | None
    ) -> dict[str, Tensor]:
        """Return the module's inputs, each [batch, time, ...]. Without a memory, time is 1."""
        assert prepared.vector is not None
        rows = {"flat": prepared.vector}
        parts = prepared.vector.split(self._sizes, dim=1)
        for (name, shape), part in zip(self._spaces.observations.items(), parts, strict=True):
            rows[name] = part.reshape(-1, *shape)
        if self._has_agent_id and prepared.agent_index is not None:
            agents = torch.arange(self._spaces.agents, device=prepared.vector.device)
            rows["agent_id"] = (prepared.agent_index[:, None] == agents).float()
        if prepared.prev_action is not None:
            rows[PREVIOUS_ACTION] = prepared.prev_action
        if team is not None:
            rows[TEAM] = team
        if state is None:
            return {name: each[:, None] for name, each in rows.items()}
        batch = state.shape[0]
        return {name: each.reshape(batch, -1, *each.shape[1:]) for name, each in rows.items()}


def with_traits(
    description: PolicyDescription,
    global_state_shape: tuple[int, ...] | None = None,
    teams: Sequence[int] = (),
) -> PolicyDescription:
    """Build and try the user's network, and return the description with what it says of itself.

    Raise `InputError` if it fails. The global generator is left as it was.
    """
    reference = str(description.network.module)
    hint = (
        "It is made from a `Spaces`, and called with a dict of tensors [batch, time, ...] and its "
        "state."
    )
    try:
        if is_rllibs := is_rl_module(found := network_class(reference)):
            hint = "If it takes a flat observation, set network.flatten: true."
        sees_state = getattr(found, "sees_global_state", False) and not is_rllibs
        if sees_state and global_state_shape is None:
            raise EnvSetupError(f"'{reference}' sees a global state, but this game has none.")
        traits = ModuleTraits(global_state_shape=global_state_shape if sees_state else None)
        with torch.random.fork_rng(devices=[]):
            network = UserNetwork(description.model_copy(update={"traits": traits}))
            module = network.module
            traits = ModuleTraits(
                state_size=module.state_size,
                has_messages=module.has_messages,
                global_state_shape=traits.global_state_shape,
                teams=tuple(teams) if module.has_messages else (),
                has_log_std=is_rllibs,
            )
            description = description.model_copy(update={"traits": traits})
            _try(network, description)
    except EnvSetupError as error:
        raise InputError(str(error)) from None
    except Exception as error:
        raise InputError(f"'{reference}' raised {describe_exception(error)}. {hint}") from error
    return description


def _try(network: UserNetwork, description: PolicyDescription) -> None:
    """Raise `EnvSetupError` unless the module's outputs have the right shapes."""
    module, traits = network.module, description.traits
    spaces = Spaces.of(description, traits.global_state_shape)
    name = f"'{description.network.module}'"
    for taken in spaces.observations.keys() & {"flat", "agent_id", PREVIOUS_ACTION, GLOBAL_STATE}:
        raise EnvSetupError(f"{name} has an input `{taken}` besides. Rename that observation.")
    if traits.has_messages and TEAM in spaces.observations:
        raise EnvSetupError(f"{name} has an input `{TEAM}` besides. Rename that observation.")
    steps = _TRIAL_BATCH, _TRIAL_TIME if traits.state_size else 1
    rows = steps[0] * steps[1]
    prepared = TrunkInputs(
        torch.rand(rows, spaces.observation_size),
        [],
        [],
        torch.zeros(rows, dtype=torch.int64),
        torch.zeros(rows, spaces.action_size) if description.network.previous_action else None,
    )
    state = torch.zeros(_TRIAL_BATCH, traits.state_size) if traits.state_size else None
    team = torch.arange(rows) % steps[1] if traits.has_messages else None
    inputs = network.sequences(prepared, team, state)
    outputs: Any = module(inputs, state)
    if not isinstance(outputs, Mapping):
        raise EnvSetupError(f"{name} must return a dict, with at least `logits`.")
    columns = spaces.action_size + spaces.continuous * traits.has_log_std
    expected: dict[str, tuple[int, ...]] = {"logits": (*steps, columns)}
    if state is not None:
        expected["state"] = tuple(state.shape)
    elif "state" in outputs and outputs["state"] is not None:
        raise EnvSetupError(f"{name} returns a state. Set its `state_size` to that one's length.")
    if type(module).critic is Network.critic and "value" not in outputs:
        raise EnvSetupError(f"{name} must return a `value`, or have a method `critic`.")
    for key in outputs.keys() - {"value", "state", *expected}:
        expected[key] = (*steps, *getattr(outputs[key], "shape", ())[2:])
    for key, shape in expected.items():
        if (given := tuple(getattr(outputs.get(key), "shape", ()))) != shape:
            raise EnvSetupError(
                f"for a batch of {steps[0]} and a time of {steps[1]}, {name} must return `{key}` "
                f"of shape {list(shape)}, not {list(given) or outputs.get(key)}."
            )
    if spaces.global_state is not None:
        inputs = {**inputs, GLOBAL_STATE: torch.zeros(*steps, *spaces.global_state)}
    if (values := module.critic(inputs, dict(outputs))).numel() != rows:
        raise EnvSetupError(
            f"the values of {name} must be {list(steps)}, not {list(values.shape)}."
        )
    if not any(each.requires_grad for each in module.parameters()):
        raise EnvSetupError(f"{name} has no parameters to train. Keep its layers in attributes.")
