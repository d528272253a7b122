"""One of a runner's environments, and the episode that it is playing."""

import random
import traceback
from collections.abc import Mapping
from time import perf_counter
from typing import Any

from ray.rllib.env.env_context import EnvContext

from envs.errors import describe_exception
from envs.seeding import derive_seed
from harness.errors import RunError
from harness.learning.environments import KINDS
from harness.learning.episode import Episode
from harness.learning.plan import Plan
from harness.learning.recorder import Recorder
from harness.learning.user_hooks import UserHooks
from harness.metrics.conditions import Conditions
from harness.metrics.timers import Stopwatch


class SimulatorError(Exception):
    """An environment broke. It has been closed, and is made anew for its next episode."""


class Simulator:
    def __init__(
        self,
        plan: Plan,
        place: tuple[int, int],
        seed: int,
        recorders: Mapping[str, Recorder],
        hooks: UserHooks,
        stopwatch: Stopwatch,
    ) -> None:
        self.env: Any = None
        self.episode: Episode | None = None
        self._plan = plan
        self._runner_index, self.index = place
        self._seed = seed
        self._recorders = recorders
        self._hooks = hooks
        self._stopwatch = stopwatch

    def begin_episode(self, conditions: Conditions) -> Episode:
        self._seed = derive_seed(self._seed)
        rng = random.Random(self._seed)
        parameters = {name: source.draw(rng) for name, source in conditions.parameters.items()}
        episode = Episode(self._plan, self._recorders, self._seed, conditions.lesson, parameters)
        try:
            with self._stopwatch.timing("reset"):
                if self.env is None:
                    self._make_env()
                if parameters:
                    self.env.set_parameters(dict(parameters))
                observations, infos = self.env.reset(seed=self._seed)
            episode.begin(observations)
        except (Exception, SystemExit) as error:
            raise self._failure(error) from error
        self.episode = episode
        if self._hooks.watch_episodes:
            self._hooks.began(self.index, self.env, observations, infos)
        return episode

    def step(self, actions: dict[Any, Any], outputs: Any, conditions: Conditions) -> None:
        assert self.episode is not None
        try:
            start = perf_counter()
            step = self.env.step(actions)
            self._stopwatch.seconds["simulator"] += perf_counter() - start
            self.episode.advance(step, conditions)
        except (Exception, SystemExit) as error:
            raise self._failure(error) from error
        if self._hooks.watch_episodes:
            self._hooks.stepped(self.index, self.env, actions, outputs, step)

    def close(self) -> None:
        env, self.env = self.env, None
        if env is not None:
            try:
                env.close()
            except Exception:
                traceback.print_exc()

    def _make_env(self) -> None:
        spec = self._plan.spec.env
        self.env = KINDS[spec.kind].make(spec, self._runner_index, self.index)
        context = EnvContext(
            getattr(spec, "args", {}), worker_index=self._runner_index, vector_index=self.index
        )
        self._hooks.fire("on_environment_created", env=self.env, env_context=context)

    def _failure(self, error: BaseException) -> Exception:
        if isinstance(error, RunError):
            return RunError(*error.args)
        traceback.print_exception(error)
        if self.episode is not None:
            for recorder in self._recorders.values():
                recorder.discard(self.episode.seed)
        self.episode = None
        self.close()
        return SimulatorError(f"The environment crashed with {describe_exception(error)}")
