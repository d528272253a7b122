"""A run's saved policies in the form that Melting Pot's own evaluation takes."""

import math
import os
import random
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

import numpy as np

from envs.meltingpot import imports, pixels
from harness.errors import InputError
from harness.evaluation import targets
from harness.policy.actor import Actor, AgentState
from harness.policy.description import RNN_STATE
from harness.policy.distributions.numpy_form import sample
from harness.policy.saved import network_with
from harness.rollout.adapters.kind import kind_of
from harness.store import run_folder
from harness.usercode import session

if TYPE_CHECKING:
    import dm_env


class _State(NamedTuple):
    agent: AgentState
    # The two together choose the next action, so a step has no side effect.
    seed: int
    step: int


class _OfficialPolicy:
    """A `meltingpot.utils.policies.policy.Policy` that plays as one trained agent."""

    def __init__(self, actor: Actor, agent: str, greedy: bool) -> None:
        self._actor = actor
        self._agent = agent
        self._is_greedy = greedy or actor.description.style == "greedy"

    def initial_state(self) -> _State:
        """Return an episode's first state. Like DeepMind's bots, it takes a seed from `random`."""
        return _State(self._actor.initial_state(self._agent), random.getrandbits(32), 0)

    def step(self, timestep: "dm_env.TimeStep", prev_state: _State) -> tuple[int, _State]:
        """Return the action for one player's official timestep, and the next state."""
        actor, (before, seed, step) = self._actor, prev_state
        inputs = actor.inputs([self._as_trained(timestep.observation)], [before])
        if before.rnn_state is not None:
            inputs[RNN_STATE] = before.rnn_state[None]
        logits, memory, _ = actor.forward(inputs)
        rng = None if self._is_greedy else np.random.default_rng([seed, step])
        (action,) = sample(logits, actor.codec, rng)
        after = AgentState(before.index, action, None if memory is None else memory[0].copy())
        return int(action[0]), _State(after, seed, step + 1)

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
    weights: Literal["latest", "best"] = "latest",
    greedy: bool = False,
    *,
    trust_code: bool = False,
    accept_changes: bool = False,
) -> tuple[dict[str, _OfficialPolicy], dict[str, list[str]]]:
    """Return a Melting Pot run as the `population` and `names_by_role` of `evaluate_population`.

    The population has a Melting Pot `Policy` for each trained agent, named `<policy>/<agent>`.
    `trust_code` and `accept_changes` are the flags of those names.
    """
    if weights not in targets.SAVED_WEIGHTS:
        raise InputError(f"`weights` must be latest or best, not {weights!r}.")
    with session.for_loading(trust_code, accept_changes):
        (target,) = targets.from_run(run_folder.open_run(os.fspath(run)), "", weights, [])
        trained = target.policy_set
        if trained.policies is None or kind_of(trained.plan.spec.env).substrate is None:
            raise InputError(f"{run} was not trained on Melting Pot. Play it with load_policy.")
        networks = {n: network_with(p.description, p.weights) for n, p in trained.policies.items()}
    imports.module("utils.policies.policy").Policy.register(_OfficialPolicy)
    population = {}
    names_by_role: dict[str, list[str]] = {}
    for each in trained.cast:
        name = f"{each.policy}/{each.agent}"
        actor = Actor(trained.policies[each.policy].description, networks[each.policy], None)
        population[name] = _OfficialPolicy(actor, str(each.agent), greedy)
        names_by_role.setdefault(str(each.role), []).append(name)
    return population, names_by_role
