"""Fires users' `RLlibCallback` hooks in the runner, with the arguments that RLlib gives."""

import copy
import dataclasses
from typing import Any
from weakref import WeakKeyDictionary

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.columns import Columns
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from envs.description import AgentId
from envs.errors import describe_exception
from harness.data.context import Contexts
from harness.data.messages import Rollout
from harness.data.plan import Plan
from harness.errors import RunError
from harness.rollout.episode import AgentDict, Episode, Step
from harness.rollout.hook_names import EPISODE_HOOKS, overrides_any
from harness.rollout.hooks import EpisodeListener, Outputs


class UserHooks(EpisodeListener):
    """Passes a runner's events on to users' callbacks.

    RLlib's episode objects cost more than the game, so they are built only if a hook takes them.
    """

    def __init__(self, contexts: Contexts, plan: Plan, runner: EnvRunner) -> None:
        self._contexts = contexts
        callbacks = self._callbacks = contexts.make_callbacks(plan.spec)
        self._plan = plan
        self._runner = runner
        self._episodes: WeakKeyDictionary[Episode, MultiAgentEpisode] = WeakKeyDictionary()
        self._has_logged = False
        self._sees_samples = any(
            overrides_any(type(each), RLlibCallback, ["on_sample_end"]) for each in callbacks
        )
        self.watches_episodes = any(
            overrides_any(type(callback), RLlibCallback, EPISODE_HOOKS) for callback in callbacks
        )

    def on_env_created(self, index: int, env: Any, env_args: dict[str, Any]) -> None:
        context = EnvContext(env_args, worker_index=self._runner.worker_index, vector_index=index)
        self._fire("on_environment_created", env=env, env_context=context)

    def on_episode_start(
        self, index: int, env: Any, episode: Episode, observations: AgentDict, infos: AgentDict
    ) -> None:
        # `policy_for` must not hold the episode, which is the weak key of `_episodes`.
        players = episode.players

        def policy_for(agent: AgentId, _: object) -> str:
            return players[agent].name if agent in players else self._plan.policy_for(agent)

        self._episodes[episode] = MultiAgentEpisode(
            observation_space=getattr(env, "observation_spaces", None),
            action_space=getattr(env, "action_spaces", None),
            agent_to_module_mapping_fn=policy_for,
        )
        self._fire_for_episode("on_episode_created", index, env, episode)
        self._episodes[episode].add_env_reset(observations=observations, infos=infos)
        self._fire_for_episode("on_episode_start", index, env, episode)

    def on_episode_step(
        self, index: int, env: Any, episode: Episode, step: Step, outputs: Outputs
    ) -> None:
        observations, rewards, terminated, truncated, infos = step
        extras = {
            agent: {Columns.ACTION_LOGP: log_prob, Columns.ACTION_DIST_INPUTS: logits}
            for agent, (log_prob, logits) in outputs.items()
        }
        try:
            self._episodes[episode].add_env_step(
                observations,
                episode.actions,
                {**dict.fromkeys(episode.actions.keys() & observations.keys(), 0.0), **rewards},
                infos,
                terminateds=terminated,
                truncateds=truncated,
                extra_model_outputs=extras,
            )
        except Exception as error:
            raise RunError(
                "Episode hooks need RLlib's own episode object, which refuses this environment: "
                f"{describe_exception(error)}. Mend the environment, or train without the hooks."
            ) from error
        self._fire_for_episode("on_episode_step", index, env, episode)

    def on_episode_end(self, index: int, env: Any, episode: Episode) -> None:
        # RLlib's episode is never cut, so it has no earlier chunks.
        self._fire_for_episode("on_episode_end", index, env, episode, prev_episode_chunks=[])

    def on_sample_end(self, rollout: Rollout) -> dict[str, Any]:
        """Log the episodes under RLlib's usual names, fire the hook, and return all metrics."""
        if not (self._callbacks or self._contexts.logged or self._has_logged):
            return {}
        self._has_logged = True
        metrics = self._runner.metrics
        for record in rollout.episodes:
            total = sum(agent["return"] for agent in record["agents"].values())
            metrics.log_value("episode_return_mean", total, reduce="mean")
            metrics.log_value("episode_len_mean", record["length"], reduce="mean")
        if self._sees_samples:
            # The originals are logged, and stop criteria are judged on them.
            episodes = copy.deepcopy(rollout.episodes)
            self._fire("on_sample_end", samples=dataclasses.replace(rollout, episodes=episodes))
        for name, mean in self._contexts.take_means().items():
            metrics.log_value(name, mean, reduce="mean")
        reduced: dict[str, Any] = metrics.reduce()
        return reduced

    def _fire_for_episode(
        self, hook: str, index: int, env: Any, episode: Episode, **arguments: Any
    ) -> None:
        self._fire(
            hook,
            episode=self._episodes[episode],
            env=env,
            env_index=index,
            rl_module=self._runner.module,
            **arguments,
        )

    def _fire(self, hook: str, **arguments: Any) -> None:
        for callback in self._callbacks:
            try:
                getattr(callback, hook)(
                    env_runner=self._runner, metrics_logger=self._runner.metrics, **arguments
                )
            except Exception as error:
                name = f"{type(callback).__name__}.{hook}"
                raise RunError(
                    f"The callback {name} raised {describe_exception(error)}."
                ) from error
