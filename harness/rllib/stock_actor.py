"""Plays a policy that a stock `Algorithm` has trained, through its own connectors."""

import math
import threading
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from envs.description import AgentId
from envs.errors import describe_exception
from harness.errors import HarnessError, InputError, RunError
from harness.policy.actor import BaseActor, PolicyOutput, uniform_logits
from harness.policy.description import RETURN_SO_FAR, PolicyDescription
from harness.policy.rllib_forms import logit_columns
from harness.policy.scripted import SCRIPT
from harness.policy.spaces import unstack_observations
from harness.rllib import stock
from harness.store.formats import Arrays

# RLlib's distributions draw from torch's global generator, which runners' threads share.
_DRAWING = threading.Lock()


class _Life:
    """One agent's episode as connectors take it. It has no other agent."""

    def __init__(self, agent: AgentId, policy: stock.StockPolicy) -> None:
        self.agent = agent
        self.episode = MultiAgentEpisode(
            observation_space={agent: policy.observation_spaces[agent]},
            action_space={agent: policy.action_spaces[agent]},
            agent_to_module_mapping_fn=lambda *_: policy.name,
        )
        # Of the last decision.
        self.outputs: dict[str, Any] = {}
        self._return = 0.0

    def observe(self, observation: Any, return_so_far: float) -> None:
        agent, outputs = self.agent, self.outputs
        if not outputs:
            self.episode.add_env_reset(observations={agent: observation})
        else:
            self.episode.add_env_step(
                {agent: observation},
                {agent: outputs.pop(Columns.ACTIONS)},
                {agent: return_so_far - self._return},
                extra_model_outputs={agent: outputs},
            )
        self._return = return_so_far


class StockActor(BaseActor):
    """Calls `forward_inference`, and draws from any distribution that this gives, unless greedy."""

    def __init__(
        self, description: PolicyDescription, weights: Arrays, seed: int | None, is_greedy: bool
    ) -> None:
        super().__init__(description, seed)
        self.is_greedy = is_greedy
        self._policy = policy = stock.StockPolicy(description)
        policy.load(weights)
        self.network = policy.modules[policy.name]
        self._connectors = stock.from_array(weights[stock.CONNECTORS])
        self._is_restored = False
        agents = stock.agents_of(description).items()
        self._agents = {str(agent): agent for agent, name in agents if name == policy.name}
        self._columns = np.argsort(logit_columns(description.actions))

    def first_state(self, agent: object, team: int = 0, seed: int = 0) -> Arrays:
        """An agent that the policy was not trained for is shown as the first that it was."""
        shown = self._agents.get(str(agent), next(iter(self._agents.values())))
        self._is_restored = False
        lives = np.array([_Life(shown, self._policy)])
        return {SCRIPT: lives, RETURN_SO_FAR: np.array([math.nan])}

    def act(self, inputs: Arrays) -> PolicyOutput:
        parts = {name: inputs[name].copy() for name in self.input_names}
        observations = unstack_observations(self.description.observations, parts)
        lives, returns = inputs[SCRIPT].tolist(), inputs[RETURN_SO_FAR].tolist()
        for life, observation, so_far in zip(lives, observations, returns, strict=True):
            life.observe(observation, so_far)
        try:
            with _DRAWING, torch.random.fork_rng([]), torch.no_grad():
                torch.default_generator.manual_seed(int(self.rng.integers(2**63)))
                outputs = self._decide([life.episode for life in lives], math.isnan(returns[0]))
        except HarnessError:
            raise
        except Exception as error:
            name, cause = self.description.network.module, describe_exception(error)
            raise RunError(f"A module or a connector of '{name}' raised {cause}.") from error
        played = outputs.pop(Columns.ACTIONS_FOR_ENV, outputs[Columns.ACTIONS])
        actions, logits = [], uniform_logits(self, inputs)
        for row, life in enumerate(lives):
            life.outputs = {name: each[row][life.agent] for name, each in outputs.items()}
            actions.append(self.codec.encode(played[row][life.agent]))
            if np.shape(given := life.outputs.get(Columns.ACTION_DIST_INPUTS)) == logits.shape[1:]:
                logits[row] = np.asarray(given)[self._columns]
        return PolicyOutput(np.array(actions), logits)

    def _decide(self, episodes: list[MultiAgentEpisode], lacks_rewards: bool) -> dict[str, Any]:
        """Return each column as a list with a dict by agent for each episode."""
        policy = self._policy
        if not self._is_restored:  # A filter goes on learning, which later episodes must not see.
            self._is_restored = True
            pipelines = policy.to_module, policy.to_env
            for pipeline, name in zip(pipelines, stock.CONNECTOR_COMPONENTS, strict=True):
                pipeline.set_state(self._connectors[name])
        given = {"rl_module": policy.modules, "episodes": episodes, "shared_data": {}}
        batch = policy.to_module(explore=not self.is_greedy, **given)
        tensors = filter(torch.is_tensor, tree.flatten(batch) if lacks_rewards else ())
        if any(each.isnan().any() for each in tensors):
            raise InputError(
                "This policy's connectors take its rewards, which observations alone do not give. "
                "Play it with `evaluate`."
            )
        batch = policy.modules.forward_inference(batch)
        return dict(policy.to_env(batch=batch, explore=not self.is_greedy, **given))
