"""Fires users' `RLlibCallback` hooks in the runner, with the arguments that RLlib gives."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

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
from harness.policy.actor import log_probs
from harness.rollout.adapters.one_by_one import OneByOne
from harness.rollout.episode import Episode
from harness.rollout.hook_names import EPISODE_HOOKS, overrides_any
from harness.rollout.listener import Listener
from harness.rollout.loop import Loop
from harness.rollout.seats import Group


class UserHooks(Listener):
    """Passes a runner's events on to users' callbacks."""

    def __init__(self, contexts: Contexts, plan: Plan, runner: EnvRunner) -> None:
        self._contexts = contexts
        self._callbacks = contexts.make_callbacks(plan.spec)
        self._runner = runner
        self._has_logged = False
        self._sees_samples = self._has_any(["on_sample_end"])

    def listeners_for(self, loop: Loop) -> list[Listener]:
        """Return what fires the hooks for a loop.

        RLlib's episodes cost more than the game, so they are built only if a hook takes them.
        """
        if not self._has_any(EPISODE_HOOKS):
            return [self]
        fire = functools.partial(self._fire, rl_module=self._runner.module)
        follows_steps = self._has_any(["on_episode_step", "on_episode_end"])
        return [self, (_StepHooks if follows_steps else _EpisodeHooks)(loop, fire)]

    def on_env_created(self, game: int, env: Any, env_args: dict[str, Any]) -> None:
        context = EnvContext(env_args, worker_index=self._runner.worker_index, vector_index=game)
        self._fire("on_environment_created", env=env, env_context=context)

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

    def _has_any(self, hooks: Sequence[str]) -> bool:
        return any(overrides_any(type(each), RLlibCallback, hooks) for each in self._callbacks)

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


class _EpisodeHooks(Listener):
    """Makes RLlib's object for each episode of games that speak in dicts, and fires its start."""

    def __init__(self, loop: Loop, fire: Callable[..., None]) -> None:
        self._loop = loop
        self._fire_hook = fire
        self._episodes: dict[Episode, MultiAgentEpisode] = {}
        # Those of each seat's last decision, until its episode has taken the step.
        self._outputs: dict[int, dict[str, Any]] = {}

    def on_start(self, episode: Episode) -> None:
        players, env = episode.players, self._env_of(episode)

        def policy_for(agent: AgentId, _: object) -> str:
            return players[agent].name if agent in players else self._loop.game.policy_for(agent)

        self._episodes[episode] = MultiAgentEpisode(
            observation_space=getattr(env, "observation_spaces", None),
            action_space=getattr(env, "action_spaces", None),
            agent_to_module_mapping_fn=policy_for,
        )
        self._fire("on_episode_created", episode)
        observations, infos = episode.result
        self._episodes[episode].add_env_reset(observations=observations, infos=infos)
        self._fire("on_episode_start", episode)

    def on_end(self, episode: Episode) -> None:
        self._episodes.pop(episode, None)

    on_drop = on_end

    def _env_of(self, episode: Episode) -> Any:
        assert isinstance(self._loop.adapter, OneByOne)
        return self._loop.adapter.env_of(episode.game)

    def _fire(self, hook: str, episode: Episode, **arguments: Any) -> None:
        env, own = self._env_of(episode), self._episodes[episode]
        self._fire_hook(hook, episode=own, env=env, env_index=episode.game, **arguments)


class _StepHooks(_EpisodeHooks):
    """Also adds each step to those objects, and fires the hooks that see steps."""

    def before_step(self, groups: Sequence[Group]) -> None:
        for group in groups:
            columns = group.behaviour.columns
            for actor, seats in group.numbers_by_actor.items():
                logits = columns["logits"].take(seats, 0)
                drawn = columns["drawn" if actor.is_squashed else "action"].take(seats, 0)
                for seat, logp, row in zip(
                    seats, log_probs(actor, logits, drawn), logits, strict=True
                ):
                    self._outputs[seat] = {
                        Columns.ACTION_LOGP: logp,
                        Columns.ACTION_DIST_INPUTS: row,
                    }

    def after_step(self) -> None:
        # In Unity, an episode that has just begun is among them.
        for episode in filter(lambda each: each.length, self._loop.stepped):
            observations, rewards, terminated, truncated, infos = episode.result
            actions = episode.last_actions
            try:
                self._episodes[episode].add_env_step(
                    observations,
                    actions,
                    {**dict.fromkeys(actions.keys() & observations.keys(), 0.0), **rewards},
                    infos,
                    terminateds=terminated,
                    truncateds=truncated,
                    extra_model_outputs={a: self._outputs.pop(episode.seats[a]) for a in actions},
                )
            except Exception as error:
                raise RunError(
                    "Episode hooks need RLlib's own episode object, which refuses this "
                    f"environment: {describe_exception(error)}. Mend the environment, or train "
                    "without the hooks."
                ) from error
            self._fire("on_episode_step", episode)
            if episode.is_over:
                # RLlib's episode is never cut, so it has no earlier chunks.
                self._fire("on_episode_end", episode, prev_episode_chunks=[])
