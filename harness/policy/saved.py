"""Plays a saved policy. Loading it needs neither Ray nor pickle."""

import os
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import ValidationError

from envs.references import extend_search_path
from harness.errors import InputError
from harness.policy.actor import Actor, AgentState
from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork
from harness.policy.spaces import Action, Observation
from harness.store import remote
from harness.store.formats import Arrays
from harness.store.policies import PolicyFiles
from harness.store.run_folder import RunFolder
from harness.store.storage import Storage


class Policy:
    """Acts for any number of agents, and keeps each one's LSTM state until `reset`."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._states: dict[Hashable, AgentState] = {}

    def reset(self) -> None:
        """Forget all agents' states. Call this when an episode begins."""
        self._states.clear()

    def act(
        self, observations: Mapping[Any, Observation], greedy: bool = False
    ) -> dict[Any, Action]:
        """Return an action for each agent in `observations`: the likeliest one if `greedy`."""
        if not observations:
            return {}
        for agent in observations.keys() - self._states.keys():
            self._states[agent] = self._actor.initial_state(agent)
        states = [self._states[agent] for agent in observations]
        inputs = self._actor.inputs(list(observations.values()), states)
        actions = self._actor.codec.decode(
            self._actor.compute_actions(inputs, states, greedy).actions
        )
        return dict(zip(observations, actions, strict=True))


def load_policy(
    folder: str | os.PathLike[str],
    weights: Literal["latest", "best"] = "latest",
    seed: int | None = None,
) -> Policy:
    """Load the policy in `<run>/policies/<policy>`. `seed` is for sampling its actions."""
    folder = remote.fetch(remote.locate(folder)) if remote.is_url(folder) else folder
    files = PolicyFiles(Storage(Path(folder)))
    try:
        description = PolicyDescription.model_validate(files.read_description())
        if description.network.encoder:
            extend_search_path(RunFolder(Path(folder).resolve().parent.parent).python_path())
        actor = actor_with(description, files.read_weights(weights).arrays, seed)
    except (ValidationError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{folder} is damaged: {cause}. Resuming its run rewrites it.") from None
    return Policy(actor)


def actor_with(description: PolicyDescription, weights: Arrays, seed: int | None) -> Actor:
    """Return an actor with a new network that holds `weights`."""
    return Actor(description, network_with(description, weights), seed)


def network_with(description: PolicyDescription, weights: Arrays) -> PolicyNetwork:
    """Return a new network that holds `weights`, which must have every layer."""
    network = PolicyNetwork(description)
    network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return network
