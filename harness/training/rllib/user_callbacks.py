"""Fires users' own `RLlibCallback` hooks in the runner, with the arguments that RLlib gives."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from envs.errors import describe_exception
from envs.references import resolve
from harness.data.plan import Plan
from harness.errors import RunError
from harness.rollout.episode import Episode

_EPISODE_HOOKS = ("on_episode_created", "on_episode_start", "on_episode_step", "on_episode_end")


def load_callbacks(plan: Plan) -> list[RLlibCallback]:
    return [resolve(reference)() for reference in plan.spec.callbacks]


class UserHooks:
    """RLlib's episode objects cost more than the game, so they are kept only if a hook looks."""

    def __init__(self, callbacks: Sequence[RLlibCallback], plan: Plan, runner: Any) -> None:
        self._callbacks = callbacks
        self._plan = plan
        self._runner = runner
        self._episodes: WeakKeyDictionary[Episode, MultiAgentEpisode] = WeakKeyDictionary()
        self.watch_episodes = any(
            getattr(type(callback), hook) is not getattr(RLlibCallback, hook)
            for callback in callbacks
            for hook in _EPISODE_HOOKS
        )

    def fire(self, hook: str, **arguments: Any) -> None:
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

    def began(self, index: int, env: Any, episode: Episode, observations: Any, infos: Any) -> None:
        agent_stats = episode.agent_stats

        def policy_for(agent: Any, _: object) -> str:
            return (
                agent_stats[agent].assignment.player
                if agent in agent_stats
                else self._plan.policy_for(agent)
            )

        self._episodes[episode] = MultiAgentEpisode(
            observation_space=getattr(env, "observation_spaces", None),
            action_space=getattr(env, "action_spaces", None),
            agent_to_module_mapping_fn=policy_for,
        )
        self._fire_for_episode("on_episode_created", index, env, episode)
        self._episodes[episode].add_env_reset(observations=observations, infos=infos)
        self._fire_for_episode("on_episode_start", index, env, episode)

    def stepped(self, index: int, env: Any, episode: Episode, step: Any) -> None:
        observations, rewards, terminated, truncated, infos = step
        try:
            self._episodes[episode].add_env_step(
                observations,
                episode.actions,
                {**dict.fromkeys(episode.actions.keys() & observations.keys(), 0.0), **rewards},
                infos,
                terminateds=terminated,
                truncateds=truncated,
                extra_model_outputs=episode.outputs,
            )
        except Exception as error:
            raise RunError(
                "Episode hooks need RLlib's own episode object, which refuses this environment: "
                f"{describe_exception(error)}. Mend the environment, or train without the hooks."
            ) from error
        self._fire_for_episode("on_episode_step", index, env, episode)

    def ended(self, index: int, env: Any, episode: Episode) -> None:
        # The episode is never cut, so it has no earlier chunks.
        self._fire_for_episode("on_episode_end", index, env, episode, prev_episode_chunks=[])

    def _fire_for_episode(
        self, hook: str, index: int, env: Any, ours: Episode, **more: Any
    ) -> None:
        episode, module = self._episodes[ours], self._runner.module
        self.fire(hook, episode=episode, env=env, env_index=index, rl_module=module, **more)
