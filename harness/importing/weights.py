"""Copies the weights of an ML-Agents checkpoint into our networks and critics."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.poca import TeamNetwork
from harness.algorithms.registry import algorithm_class
from harness.algorithms.sac import TwinCritics
from harness.errors import InputError
from harness.importing.checkpoint import MlAgentsCheckpoint, Tensors, under
from harness.policy.description import VARIANCE_FLOOR, PolicyDescription
from harness.policy.network import PolicyNetwork, Trunk, arrays_of
from harness.recipes.mlagents import Encoder
from harness.spec.blocks.algorithm import AlgorithmSpec
from harness.store.checkpoints import PolicyState


class _MisfitError(Exception):
    """Their tensors have other shapes than our layers."""


def convert_actor(checkpoint: MlAgentsCheckpoint, description: PolicyDescription) -> PolicyNetwork:
    """Return a network that acts as the checkpoint's does, or raise `InputError`."""
    codec, policy = description.codec(), checkpoint.policy
    if (checkpoint.continuous, checkpoint.branches) != (codec.continuous, codec.branches):
        raise InputError(
            f"{checkpoint.path} has {checkpoint.continuous} continuous actions and the branches "
            f"{checkpoint.branches}, but the game has {codec.continuous} and {codec.branches}."
        )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = PolicyNetwork(description)
    heads = [f"branches.{index}." for index in range(len(codec.branches))]
    heads += ["mu.", "log_sigma."][: (1 + (network.log_std is None)) * bool(codec.continuous)]
    try:
        _copy_trunk(network.trunk, policy)
        _copy(network.action_head, _stacked(under(f"actions.{head}", policy) for head in heads))
        if network.log_std is not None:
            network.log_std.data.copy_(policy["actions.log_sigma"][0])
        if network.normalizer is not None:
            means, variances, counts = zip(*_statistics(policy).values(), strict=True)
            variance = torch.cat(variances) - VARIANCE_FLOOR
            _copy(network.normalizer, [torch.cat(means), variance, counts[0].view(1)])
    except _MisfitError as error:
        parts = (part for part in description.observations if part.kind != "mask")
        shapes = ", ".join("×".join(map(str, part.shape)) for part in parts)
        raise InputError(
            f"{checkpoint.path} was not trained on observations of {shapes}: {error}."
        ) from None
    return network


def convert(
    checkpoint: MlAgentsCheckpoint, description: PolicyDescription, settings: AlgorithmSpec
) -> tuple[PolicyState, bool]:
    """Return a policy's first state, and whether its critic could be taken over too."""
    network = convert_actor(checkpoint, description)
    aux = nn.Module()
    if settings.needs.central_critic or settings.needs.policy_style == "squashed":
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            learner = LearnerInfo(torch.device("cpu"))
            aux = algorithm_class(settings)(settings, {"": network}, learner).aux_modules
    try:
        if isinstance(aux, TeamNetwork):
            copy_team_network(aux, checkpoint.part("Optimizer:critic"))
        elif twins := [each for each in aux.children() if isinstance(each, TwinCritics)]:
            for each in twins:
                _copy_twins(each, checkpoint)
        else:
            aux = nn.Module()
            _copy_critic(network, checkpoint.part("Optimizer:critic"))
    except _MisfitError:
        return PolicyState(arrays_of(convert_actor(checkpoint, description))), False
    return PolicyState(arrays_of(network), aux_modules=arrays_of(aux)), True


def copy_team_network(ours: TeamNetwork, theirs: Tensors) -> None:
    """Copy POCA's critic. The heads of signals stay as they are."""
    if ours.memory_head is not None:
        raise _MisfitError
    for trunk, name in [(ours.observed, "obs_encoder"), (ours.acted, "obs_action_encoder")]:
        _copy_encoder(trunk, theirs)
        _copy(trunk.hidden, under(f"{name}.", theirs).values())
    # Theirs takes the continuous actions first, and ours the discrete ones.
    observed, acted = (next(each.hidden.parameters()) for each in (ours.observed, ours.acted))
    actions = acted.data[:, observed.shape[1] :]
    actions.copy_(actions.roll(-ours.continuous, 1))
    _copy(ours.attention, _stacked(under(f"self_attn.fc_{each}.", theirs) for each in "qkv"))
    _copy(ours.merge, under("self_attn.fc_out.", theirs).values())
    _copy(ours.hidden, under("body.", theirs).values())
    _copy_rows(ours.head, slice(1), under("values.extrinsic.", theirs))
    ours.most_members.fill_(theirs["_current_max_agents"])


def _copy_critic(network: PolicyNetwork, theirs: Tensors) -> None:
    if network.critic_trunk is not None:
        _copy_trunk(network.critic_trunk, theirs)
    elif not under("actions.", theirs):  # Their critic did not share the actor's layers.
        raise _MisfitError
    _copy(network.value_head, under("values.extrinsic.", theirs).values())


def _copy_twins(ours: TwinCritics, checkpoint: MlAgentsCheckpoint) -> None:
    """Copy SAC's critics. Theirs have a Q for each discrete action, averaged over the branches."""
    if len(ours.after_memory):
        raise _MisfitError
    branches = checkpoint.branches
    for twin, (trunk, head) in enumerate(zip(ours.trunks, ours.heads, strict=True), 1):
        assert isinstance(trunk, Trunk) and isinstance(head, nn.Linear)
        theirs = checkpoint.part("Optimizer:q_network", f"q{twin}_network.")
        _copy_trunk(trunk, theirs)
        values = {
            k: v / max(1, len(branches)) for k, v in under("values.extrinsic.", theirs).items()
        }
        for parameter in head.parameters():
            nn.init.zeros_(parameter)
        _copy_rows(head, slice(1, 1 + sum(branches)) if branches else slice(1), values)


def _copy_trunk(ours: Trunk, theirs: Tensors) -> None:
    if not _copy_encoder(ours, theirs):
        _copy(ours.hidden, under("body.", theirs).values())
    _copy(ours.lstm or nn.Module(), under("lstm.", theirs).values())


def _copy_encoder(trunk: Trunk, theirs: Tensors) -> bool:
    """Copy the layers of the sensors, and return whether the hidden layers were among them."""
    if trunk.encoder is None:
        if trunk.conv or trunk.attention:
            raise _MisfitError("it has only vector sensors")
        return False
    ours = trunk.encoder.module
    assert isinstance(ours, Encoder)
    statistics = _statistics(theirs)
    buffers = dict(ours.attention.embed.items()) if ours.attention else {}
    for name, layers in {**dict(ours.sensors.items()), **buffers}.items():
        index = int(name.removeprefix("obs_")) if name.startswith("obs_") else 0
        if index in statistics:
            mean, variance, _ = statistics[index]
            _copy(layers, [mean, variance.sqrt()])
        else:
            own = under(f"processors.{index}.", theirs)
            _copy(layers, [own[key] for key in sorted(own, key=lambda key: "dense" in key)])
    if ours.attention is not None:
        _copy(ours.attention.own or nn.Module(), under("x_self_encoder.", theirs).values())
        _copy(ours.attention.projections, under("rsa.", theirs).values())
    if ours.conditioned is None:
        return False
    _copy(nn.Sequential(ours.body, ours.conditioned), under("body.", theirs).values())
    return True


def _statistics(theirs: Tensors) -> dict[int, tuple[Tensor, Tensor, Tensor]]:
    """Return each normalised sensor's mean, variance and count. Their `variance` is a sum."""
    keys = (key for key in theirs if key.endswith(".normalizer.running_mean"))
    found = {}
    for index in sorted(int(key.split(".")[1]) for key in keys):
        own = under(f"processors.{index}.normalizer.", theirs)
        count = own["normalization_steps"]
        found[index] = own["running_mean"], own["running_variance"] / count, count
    return found


def _stacked(layers: Iterable[Tensors]) -> list[Tensor]:
    """Return the weight and the bias of one layer that has all of these layers' outputs."""
    listed = list(layers)
    if not all("weight" in layer for layer in listed):
        raise _MisfitError("it lacks a layer")
    return [torch.cat([layer[key] for layer in listed]) for key in ("weight", "bias")]


@torch.no_grad()
def _copy_rows(ours: nn.Module, rows: slice, theirs: Tensors) -> None:
    _copy_all([each[rows] for each in ours.parameters()], list(theirs.values()))


def _copy(ours: nn.Module, theirs: Iterable[Tensor]) -> None:
    """Copy tensors into a module's, in their order."""
    _copy_all(list(ours.state_dict().values()), list(theirs))


def _copy_all(ours: list[Tensor], theirs: list[Tensor]) -> None:
    if len(ours) != len(theirs):
        raise _MisfitError("it has other kinds of sensors")
    for target, source in zip(ours, theirs, strict=True):
        if target.shape != source.shape:
            raise _MisfitError(
                f"a layer is {list(source.shape)} there, and {list(target.shape)} here"
            )
        target.copy_(source)
