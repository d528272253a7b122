"""The spec's game as the environment of a stock `Algorithm`. It logs all that it plays."""

import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from envs.description import AgentId
from envs.references import extend_search_path
from envs.seeding import derive_seed
from harness.data.plan import Plan
from harness.rollout.adapters.kind import kind_of
from harness.rollout.episode import AgentDict, Step
from harness.rollout.game import Game
from harness.training.rllib.stock.records import EpisodeLog, GameLog
from harness.training.rllib.stock.unity import LoggedUnityEnv

# RLlib gives all the games of a runner the same `vector_index`, so we count them, by `GameOrder`.
_made: dict[str, Iterator[int]] = defaultdict(itertools.count)


@dataclass(frozen=True)
class GameOrder:
    """What a runner needs to make its games. It is the `order` in RLlib's `env_config`."""

    plan: Plan
    seed: int
    # Unique, so that two runs in one process count their games apart.
    key: str

    def __deepcopy__(self, memo: object) -> Self:
        return self  # RLlib copies its config many times.


class LoggedGame(MultiAgentEnv):
    """Gives each episode its own seed and parameters. Other attributes are the game's own."""

    def __init__(self, config: EnvContext) -> None:
        order: GameOrder = config["order"]
        self._plan = plan = order.plan
        extend_search_path(plan.search_path)
        count = plan.spec.resources.envs_per_runner
        runner, made = max(1, config.worker_index), next(_made[order.key])
        self._series = derive_seed(order.seed, config.worker_index, made)
        self._numbers = itertools.count()
        self.log = GameLog()
        self._policy_for: Callable[[Any], str] = plan.policy_for
        if plan.has_late_spaces:
            number = (runner - 1) * count + made % count
            self.game: Any = LoggedUnityEnv(plan, number, self._series, self.log)
            self._policy_for = self.game.policies.__getitem__
        else:
            self.game = kind_of(plan.spec.env).make_env(Game.of(plan), runner, made % count)
        self.possible_agents = list(plan.assignment or self.game.possible_agents)
        self.agents = list(self.possible_agents)
        self.observation_spaces = {a: self.game.get_observation_space(a) for a in self.agents}
        self.action_spaces = {a: self.game.get_action_space(a) for a in self.agents}
        self.metadata = dict(self.game.metadata)
        # Unity's game logs its own episodes, which are not those that RLlib sees.
        self._episode: EpisodeLog | None = None
        super().__init__()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "game":
            raise AttributeError(name)
        return getattr(self.game, name)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Step:
        """Start the next episode. RLlib's `seed` would have neighbouring runners play the same."""
        episode = EpisodeLog(self._series, next(self._numbers))
        if not self._plan.has_late_spaces:
            self._episode, draw = episode, random.Random(episode.seed)
            for name, parameter in self._plan.spec.env.game_parameters().items():
                episode.parameters[name] = parameter.draw(draw)
            if episode.parameters:
                self.game.set_parameters(dict(episode.parameters))
        observations, infos = self.game.reset(seed=episode.seed)
        self._meet(observations)
        return observations, infos

    def step(self, action_dict: Mapping[AgentId, Any]) -> Step:
        """Play and log one step."""
        self.log.count_step(map(self._policy_for, action_dict))
        step: Step = self.game.step(action_dict)
        observations, rewards, terminated, truncated, _ = step
        self._meet({**observations, **{agent: r for agent, r in rewards.items() if r}})
        if episode := self._episode:
            episode.decisions.update(action_dict.keys())
            episode.add(step)
            if terminated["__all__"] or truncated.get("__all__"):
                self.log.end(episode, step)
        return step

    def render(self) -> Any:
        """Return the game's picture."""
        return self.game.render()

    def close(self) -> None:
        """End the game."""
        self.game.close()

    def _meet(self, agents: AgentDict) -> None:
        self.agents = self.game.agents
        if episode := self._episode:
            episode.policies |= {
                a: self._policy_for(a) for a in agents if a not in episode.policies
            }
