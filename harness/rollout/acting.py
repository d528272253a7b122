"""Chooses how a network acts in a game."""

from harness.policy.actor import Actor
from harness.policy.forward import Forward, OnnxForward, TorchForward
from harness.policy.network import PolicyNetwork
from harness.rollout.game import Game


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
