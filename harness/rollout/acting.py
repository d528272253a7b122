"""Chooses how a network acts in a game."""

from collections.abc import Mapping

import torch

from harness.policy.actor import Actor
from harness.policy.description import PolicyDescription
from harness.policy.ensemble import Ensemble, EnsembleActor
from harness.policy.forward import Forward, OnnxForward, TorchForward
from harness.policy.network import PolicyNetwork
from harness.policy.saved import network_with
from harness.rollout.game import Game
from harness.store.formats import Arrays


def make_actor(
    network: PolicyNetwork,
    seed: int,
    game: Game,
    is_greedy: bool = False,
    with_values: bool = False,
) -> Actor:
    """Return an actor with the quickest forward pass for this network and game.

    On few rows, and for convolutions, onnxruntime is several times as fast as torch. It takes
    neither tiles nor a user's layers, and on many rows the kernels spare it a session an update.
    """
    description = network.description
    forward: type[Forward] = OnnxForward
    if game.uses_tiles or description.network.users_class or not next(network.parameters()).is_cpu:
        forward = TorchForward
    elif game.is_arrays and description.has_kernels:
        from harness.kernels.forward import KernelForward  # Other games do without Numba.

        forward = KernelForward
    return Actor(network, seed, forward(network, with_values), is_greedy)


def make_ensemble(
    description: PolicyDescription,
    members: Mapping[str, Arrays],
    game: Game,
    device: torch.device | None,
    is_greedy: bool,
) -> EnsembleActor:
    """Return one actor for many frozen networks of one shape, whose weights these are by name.

    Without a `device` it acts on the host, where the kernels can take the place of torch.
    """
    # A guest has no use for its critic.
    description = description.with_network(shared_trunk=True)
    members = {
        name: {key: array for key, array in each.items() if not key.startswith("critic_trunk.")}
        for name, each in members.items()
    }
    if game.is_arrays and description.has_kernels and device is None:
        from harness.kernels.forward import EnsembleKernelForward

        networks = [network_with(description, each) for each in members.values()]
        return EnsembleActor(networks[0], members, EnsembleKernelForward(networks), is_greedy)
    network = Ensemble(description, list(members.values())).to(device)
    return EnsembleActor(network, members, TorchForward(network), is_greedy)
