"""A run's saved policies in the form that Melting Pot's own evaluation takes."""

import copy
import math
import os
import random
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from envs.meltingpot import imports, pixels
from harness.errors import InputError
from harness.evaluation import sides
from harness.policy.actor import Actor, next_state
from harness.policy.description import PREVIOUS_REWARD
from harness.policy.saved import actor_with
from harness.policy.spaces import stack_observations
from harness.rollout.adapters.kind import kind_of
from harness.spec.quantities import ALL, parse_weights
from harness.store import run_folder
from harness.store.formats import Arrays
from harness.store.weights import find
from harness.usercode import session

if TYPE_CHECKING:
    import dm_env


class _State(NamedTuple):
    # The network's inputs besides the observation.
    inputs: Arrays
    # The two together choose the next action, so a step has no side effect.
    seed: int
    step: int


class _OfficialPolicy:
    """A `meltingpot.utils.policies.policy.Policy` that plays as one trained agent."""

    def __init__(self, actor: Actor, agent: str) -> None:
        self._actor = actor
        self._agent = agent

    def initial_state(self) -> _State:
        """Return an episode's first state. Like DeepMind's bots, it takes a seed from `random`."""
        seed = random.getrandbits(32)
        return _State(self._actor.first_state(self._agent, seed=seed), seed, 0)

    def step(self, timestep: "dm_env.TimeStep", prev_state: _State) -> tuple[int, _State]:
        """Return the action for one player's official timestep, and the next state."""
        actor, (before, seed, step) = self._actor, prev_state
        seen = [self._as_trained(timestep.observation)]
        if PREVIOUS_REWARD in before:
            before = before | {PREVIOUS_REWARD: np.full((1, 1), timestep.reward or 0, np.float32)}
        actor.rng = np.random.default_rng([seed, step])
        output = actor.act(stack_observations(actor.description.observations, seen) | before)
        after = {name: next_state(output).get(name, values) for name, values in before.items()}
        return int(output.actions[0, 0]), _State(after, seed, step + 1)

    def close(self) -> None:
        """Do nothing, as it holds only memory."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def _as_trained(self, official: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the observations that it was trained on, with the view downsampled if it was."""
        seen = {}
        for part in self._actor.description.observations:
            name = str(part.path[0])
            values = np.asarray(official[name])
            if name == "RGB" and values.shape != part.shape:
                values = pixels.downsample(values[None], max(1, len(values) // part.shape[0]))
            if values.size != math.prod(part.shape):
                raise InputError(
                    f"The policy was trained on {name} of the shape {part.shape}, but this game "
                    f"gives {np.shape(official[name])}. Play it in the game of its run."
                )
            seen[name] = values.reshape(part.shape)
        return seen


def load_population(
    run: str | os.PathLike[str],
    weights: str | int = "latest",
    greedy: bool = False,
    *,
    trust_code: bool = False,
    accept_changes: bool = False,
) -> tuple[dict[str, _OfficialPolicy], dict[str, list[str]]]:
    """Return Melting Pot runs as the `population` and `names_by_role` of `evaluate_population`.

    The population has a Melting Pot `Policy` for each trained agent, named `<policy>/<agent>`. With
    `all` or a folder of runs, each name begins with its run and any checkpoint, as `seed-0@1000/`.
    `trust_code` and `accept_changes` are the flags of those names.
    """
    population = {}
    names_by_role: dict[str, list[str]] = {}
    with session.for_loading(trust_code, accept_changes):
        for saved in find(run_folder.open_run(os.fspath(run)).path, weights):
            (trained,) = sides.from_run(saved.run, "", saved.which, [], None)
            if trained.policies is None or kind_of(trained.plan.spec.env).substrate is None:
                raise InputError(f"{run} was not trained on Melting Pot. Play it with load_policy.")
            actors = {
                name: actor_with(each.description, each.weights, None, greedy)
                for name, each in trained.policies.items()
            }
            is_of_many = saved.is_of_several or parse_weights(weights) == ALL
            prefix = f"{saved.name}/" if is_of_many else ""
            for each in trained.cast or ():
                name = f"{prefix}{each.policy}/{each.agent}"
                population[name] = _OfficialPolicy(copy.copy(actors[each.policy]), str(each.agent))
                names_by_role.setdefault(str(each.role), []).append(name)
    imports.module("utils.policies.policy").Policy.register(_OfficialPolicy)
    return population, names_by_role
