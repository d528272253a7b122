"""Times a forward and a backward pass of several networks on a substrate's views, in CPU time."""

import argparse
import statistics
import time

import gymnasium as gym
import numpy as np
import torch

from envs.meltingpot import MeltingPotVectorEnv
from harness.kernels.passes import use_kernels
from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork
from harness.spec.blocks.network import NetworkSpec

ROWS, STEPS, ROUNDS = 2048, 32, 5
NETWORKS: dict[str, dict[str, object]] = {
    "mlp": {},
    "cells: 2": {"cells": 2},
    "cells: 4": {"cells": 4},
    "cells: 4, in torch": {"cells": 4},
    "conv": {"kind": "conv"},
    "min_gru": {"min_gru": True},
    "lstm: 128": {"lstm": 128},
}


def random_views(substrate: str) -> torch.Tensor:
    """Return the views [ROWS, height, width, 3] of random play, from many games and times."""
    env, rng = MeltingPotVectorEnv(substrate, games=16), np.random.default_rng(0)
    env.reset(seed=0)
    actions = rng.integers(env.action_space.n, size=(200, env.games, env.players))
    views = np.concatenate([env.step(each).observations["RGB"].copy() for each in actions])
    return torch.from_numpy(rng.permutation(views.reshape(-1, *views.shape[2:]))[:ROWS])


def seconds_of(network: PolicyNetwork, views: torch.Tensor) -> float:
    """Return the time of one pass each way."""
    size = network.rnn_state_size
    state, start = torch.zeros(ROWS // STEPS, size) if size else None, time.process_time()
    outputs = network.outputs({"observation": views}, state)
    (outputs.logits.sum() + outputs.values.sum()).backward()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("substrates", nargs="+")
    torch.set_num_threads(1)
    for substrate in parser.parse_args().substrates:
        views, networks = random_views(substrate), {}
        space = gym.spaces.Box(0, 255, views.shape[1:], np.uint8)
        for name, keys in NETWORKS.items():
            spec = NetworkSpec.model_validate(keys | {"normalize": True})
            description = PolicyDescription.for_spaces(spec, space, gym.spaces.Discrete(8))
            networks[name] = PolicyNetwork(description)
            if "torch" not in name:
                use_kernels(networks[name])
        rounds = [[seconds_of(each, views) for each in networks.values()] for _ in range(ROUNDS)]
        for name, seconds in zip(networks, zip(*rounds, strict=True), strict=True):
            print(f"{substrate:32}{name:20}{1e6 * statistics.median(seconds) / ROWS:6.2f} µs a row")


if __name__ == "__main__":
    main()
