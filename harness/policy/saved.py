"""Plays a saved policy. Loading it needs neither Ray nor pickle."""

import math
import numbers
import os
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError
from torch import nn
from torch.nn import functional

from envs.references import resolve
from harness.errors import InputError
from harness.policy.actor import Actor, next_state
from harness.policy.description import (
    PREVIOUS_REWARD,
    RNN_STATE,
    PolicyDescription,
    preference_inputs,
)
from harness.policy.forward import NetworkOutput, TorchForward
from harness.policy.network import PolicyNetwork
from harness.policy.spaces import Action, Observation, part_of, stack_observations
from harness.spec.blocks.algorithms import settings_class
from harness.spec.blocks.preferences import PREFERENCES, draw_preferences
from harness.spec.draft import Draft
from harness.spec.patterns import first_match
from harness.store import remote
from harness.store.formats import Arrays
from harness.store.policies import DESCRIPTION, PolicyFiles
from harness.store.run_folder import RunFolder
from harness.store.storage import Storage
from harness.store.weights import SavedWeights, choices_in, find, only
from harness.usercode import admitting, grants, session


class Policy:
    """Acts for any number of agents, and keeps each one's memory until `reset`.

    Only `act` moves the memories on. Observations are dicts by agent, as a game gives them.
    """

    def __init__(self, actor: Actor, has_own_critic: bool = True) -> None:
        self._actor = actor
        self._has_own_critic = has_own_critic
        # Each agent's inputs besides its observation, each [1, ...].
        self._states: dict[Hashable, Arrays] = {}
        # The social preferences that have been chosen or drawn for each agent.
        self._preferences: dict[Hashable, dict[str, float]] = {}
        # Whether it takes the previous reward, and has been given none since it last acted.
        self._awaits_rewards = False

    @property
    def module(self) -> nn.Module:
        """The torch module that holds its weights. A change to those changes how it acts."""
        return self._actor.network

    @property
    def memory(self) -> dict[Any, np.ndarray]:
        """A copy of the memory of each agent that has acted, if the network has a memory."""
        size = self._actor.description.actor_state_size
        states = self._states.items()
        return {a: each[RNN_STATE][0, :size].copy() for a, each in states if RNN_STATE in each}

    @property
    def preferences(self) -> dict[Any, dict[str, float]]:
        """A copy of the social preferences that each agent is shown in this episode."""
        return {agent: dict(own) for agent, own in self._preferences.items()}

    def reset(self, preferences: Mapping[Any, Mapping[str, float]] | None = None) -> None:
        """Forget all agents' states. Call this when an episode begins.

        `preferences` are by agent and then by name. Any that are left out are drawn.
        """
        for agent, own in (preferences or {}).items():
            if not (isinstance(own, Mapping) and own.keys() <= self._actor.preferences.keys()):
                shown = ", ".join(self._actor.preferences) or "none"
                raise InputError(
                    f"preferences[{agent!r}] must be a dict of those that this policy is shown, "
                    f"which are: {shown}."
                )
            for name, value in own.items():
                lowest, highest, wording, _ = PREFERENCES[name]
                is_number = isinstance(value, numbers.Real) and math.isfinite(value)
                if not (is_number and lowest <= value <= highest):
                    raise InputError(f"The {name} of {agent!r} must {wording}, not {value!r}.")
        self._states.clear()
        self._awaits_rewards = False
        self._preferences = {a: self._drawn() | dict(own) for a, own in (preferences or {}).items()}

    def act(
        self, observations: Mapping[Any, Observation], greedy: bool = False
    ) -> dict[Any, Action]:
        """Return an action for each agent in `observations`: the likeliest one if `greedy`."""
        if not observations:
            return {}
        inputs, states = self._inputs(observations)
        self._actor.is_greedy = greedy
        output = self._actor.act(inputs)
        later = next_state(output)
        for row, (agent, state) in enumerate(zip(observations, states, strict=True)):
            self._states[agent] = state | {n: later[n][[row]] for n in later.keys() & state.keys()}
        self._awaits_rewards = self._actor.description.network.previous_reward
        return dict(zip(observations, self._actor.codec.decode(output.actions), strict=True))

    def add_rewards(self, rewards: Mapping[Any, float]) -> None:
        """Take in a step's rewards by agent. Only `network.previous_reward` has a use for them."""
        self._awaits_rewards = False
        for agent in rewards.keys() & self._states.keys():
            if PREVIOUS_REWARD in (state := self._states[agent]):
                state[PREVIOUS_REWARD] += rewards[agent]

    def logits(self, observations: Mapping[Any, Observation]) -> dict[Any, np.ndarray]:
        """Return each branch's logits, then the continuous actions' means and log deviations."""
        if not observations:
            return {}
        return dict(zip(observations, self._run(observations, False).logits, strict=True))

    def probabilities(self, observations: Mapping[Any, Observation]) -> dict[Any, np.ndarray]:
        """Return the chance of each discrete action, with the branches one after another."""
        if not (sizes := self._actor.codec.branches):
            raise InputError("This policy has only continuous actions. Its `logits` describe them.")
        probabilities = {}
        for agent, logits in self.logits(observations).items():
            branches = torch.from_numpy(logits[: sum(sizes)]).split(sizes)
            if self._actor.description.style == "greedy":
                parts = [functional.one_hot(each.argmax(), len(each)).float() for each in branches]
            else:
                parts = [each.softmax(0) for each in branches]
            probabilities[agent] = torch.cat(parts).numpy()
        return probabilities

    def values(self, observations: Mapping[Any, Observation]) -> dict[Any, float]:
        """Return the critic's estimate of each agent's discounted, scaled and shaped return."""
        description = self._actor.description
        is_partial = description.style == "squashed" or description.traits.global_state_shape
        if is_partial or not self._has_own_critic:
            raise InputError(
                "This policy's critic sees more than an agent's observation, or its actions too, "
                "so the policy alone has no values."
            )
        values = self._run(observations, True).values if observations else None
        return dict(zip(observations, () if values is None else values.tolist(), strict=True))

    def as_rl_module(self, agent: object = None) -> Any:
        """Return it as an RLlib `RLModule`. With `network.agent_id`, it plays as `agent`."""
        description = self._actor.description
        if description.traits.stock:
            return self.module
        if description.shown:
            raise InputError(
                "This policy is shown its social preferences or its rewards, and an RLModule gets "
                "only the game's observations. Use `act`, or export it."
            )
        if description.network.agent_id and str(agent) not in description.agents:
            raise InputError(
                "This policy is told which agent it plays, and an RLModule is not. Give `agent`: "
                f"one of {', '.join(description.agents)}."
            )
        module_for = resolve("harness.rllib.module:module_for")
        return module_for(self._actor.network, self._actor.index_of(agent))

    def _drawn(self) -> dict[str, float]:
        return draw_preferences(self._actor.preferences, int(self._actor.rng.integers(2**63)))

    def _run(self, observations: Mapping[Any, Observation], with_values: bool) -> NetworkOutput:
        if self._actor.description.traits.stock:
            raise InputError(
                "RLlib's connectors give this policy its inputs, so it can only `act`. Its "
                "`module` is the RLModule."
            )
        return TorchForward(self._actor.network, with_values)(self._inputs(observations)[0])

    def _inputs(self, observations: Mapping[Any, Observation]) -> tuple[Arrays, list[Arrays]]:
        """Return the network's inputs and the agents' states. Refuse what does not fit."""
        actor, description = self._actor, self._actor.description
        if self._awaits_rewards and observations.keys() & self._states.keys():
            raise InputError(
                "This policy is shown its previous reward. Call `add_rewards` after each step."
            )
        for agent, observation in observations.items():
            try:
                for part in description.observations:
                    part_of(observation, part)
            except ValueError as error:
                raise InputError(f"observations[{agent!r}]{error}.") from None
        for agent in observations if actor.preferences else ():
            self._preferences[agent] = self._preferences.get(agent) or self._drawn()
        teams = dict(enumerate(description.traits.teams))
        states = [
            self._states.get(agent)
            or actor.first_state(agent, teams.get(actor.index_of(agent), -1))
            | preference_inputs(self._preferences.get(agent, {}))
            for agent in observations
        ]
        inputs = stack_observations(description.observations, list(observations.values()))
        return inputs | {n: np.concatenate([each[n] for each in states]) for n in states[0]}, states


def load_policy(
    folder: str | os.PathLike[str],
    weights: str | int = "latest",
    seed: int | None = None,
    *,
    import_code: bool = True,
    trust_code: bool = False,
    accept_changes: bool = False,
) -> Policy:
    """Load the policy in `<run>/policies/<policy>`, or a run's only one.

    `weights` is `latest`, `best` or a checkpoint's env steps. `seed` is for sampling its actions.
    Without `import_code`, a policy that needs any code but ours raises `InputError`, even the
    user's own. `trust_code` and `accept_changes` are the flags of those names.
    """
    found = _find(folder, weights)
    saved = only(list(found), "load_policies loads them all.")
    files, *others = found[saved]
    if others:
        raise InputError(
            f"{folder} has several policies. Name one, such as {files.storage.root}, or use "
            "load_policies."
        )
    with session.for_loading(trust_code, accept_changes):
        return _load(saved, files, seed, import_code)


def load_policies(
    folder: str | os.PathLike[str],
    weights: str | int = "latest",
    seed: int | None = None,
    *,
    import_code: bool = True,
    trust_code: bool = False,
    accept_changes: bool = False,
) -> dict[str, Policy]:
    """Load all the policies in a policy's folder, a run or a folder of runs.

    Their names are such as `seed-0/shared`, or for a checkpoint `seed-0@128000/shared`. `weights`
    may also be `all`. The other arguments are those of `load_policy`.
    """
    with session.for_loading(trust_code, accept_changes):
        return {
            f"{saved.name}/{files.storage.root.name}": _load(saved, files, seed, import_code)
            for saved, policies in _find(folder, weights).items()
            for files in policies
        }


def _find(folder: str | os.PathLike[str], weights: object) -> dict[SavedWeights, list[PolicyFiles]]:
    """Return the weights that are named, each with the folders of its policies."""
    path = remote.fetch(remote.locate(folder)).resolve()
    if path.parent.name == "policies" or (path / DESCRIPTION).exists():
        run, files = RunFolder(path.parent.parent), PolicyFiles(Storage(path))
        files.read_description()  # It says if there is no such policy.
        return {
            SavedWeights(run, run.path.name, each): [files] for each in choices_in(run, weights)
        }
    return {each: list(map(each.run.policy, each.policy_names())) for each in find(folder, weights)}


def _load(saved: SavedWeights, files: PolicyFiles, seed: int | None, import_code: bool) -> Policy:
    folder = files.storage.root
    try:
        description = PolicyDescription.model_validate(files.read_description())
        reference = description.network.users_class
        if not import_code and reference and not grants.is_ours(reference):
            raise InputError(
                f"{folder} needs the code {reference!r}. If you trust it, allow import_code."
            )
        admitting.admit_policies(saved.run, [description.model_dump()])
        actor = actor_with(description, files.read_weights(saved.which).arrays, seed)
    except (ValidationError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{folder} is damaged: {cause}. Resuming its run rewrites it.") from None
    return Policy(actor, _has_own_critic(saved.run, folder.name))


def _has_own_critic(run: RunFolder, policy: str) -> bool:
    """Return false if the run's spec says that a central critic adds to the policy's values."""
    draft = Draft(run.spec_data())
    override = first_match(draft.get("policies", "overrides") or {}, policy) or {}
    name = override.get("algorithm", {}).get("name") or draft.get("algorithm", "name")
    # Loading a policy must not import a user's algorithm.
    return ":" in str(name) or not settings_class(name).needs.central_critic


def actor_with(
    description: PolicyDescription, weights: Arrays, seed: int | None, is_greedy: bool = False
) -> Actor:
    """Return an actor with a new network that holds `weights`. Only RLlib's own imports Ray."""
    if description.traits.stock:
        stock_actor = resolve("harness.rllib.stock_actor:StockActor")
        return stock_actor(description, weights, seed, is_greedy)
    return Actor(network_with(description, weights), seed, is_greedy=is_greedy)


def network_with(description: PolicyDescription, weights: Arrays) -> PolicyNetwork:
    """Return a new network that holds `weights`, which must have every layer."""
    network = PolicyNetwork(description)
    network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return network
