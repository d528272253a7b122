"""Where runners live: in Ray actors, or in this process. Both are called in the same way."""

import time
from collections.abc import Callable
from typing import Any, Protocol

import ray
import torch
from ray.rllib.env.env_runner_group import EnvRunnerGroup

from harness.learning.messages import Reply
from harness.learning.runner import ArrayEnvRunner

_POLL_SECONDS = 0.1
_CLOSE_SECONDS = 2.0

# A runner's reply, or why there will never be one.
Answer = Reply | str


class RunnerPool(Protocol):
    """Runners are numbered from 0. Each has at most one call in flight."""

    def share(self, value: Any) -> Any:
        """A stand-in for an argument that many calls will take."""

    def call(self, runner: int, timeout: float, method: str, *arguments: Any) -> None: ...

    def answers(self) -> list[tuple[int, Answer]]:
        """Returns within a moment, maybe with none."""

    def replace(self, runner: int) -> None: ...

    def stop(self) -> None: ...


class RayRunners(EnvRunnerGroup):
    def __init__(self, config: Any) -> None:
        self._calls: dict[Any, tuple[int, float, float]] = {}
        super().__init__(config=config, local_env_runner=False)
        self._actor_ids: list[int] = sorted(self._worker_manager.actor_ids())

    def share(self, value: Any) -> Any:
        return ray.put(value)

    def call(self, runner: int, timeout: float, method: str, *arguments: Any) -> None:
        reference = getattr(self._actor(runner), method).remote(*arguments)
        self._calls[reference] = (runner, timeout, 0.0)

    def answers(self) -> list[tuple[int, Answer]]:
        start = time.monotonic()
        ready, _ = ray.wait(list(self._calls), timeout=_POLL_SECONDS)
        # A longer pause is ours, as after Ctrl-Z or a closed lid, and no runner's fault.
        pause = min(time.monotonic() - start, 10 * _POLL_SECONDS)
        answers: list[tuple[int, Answer]] = []
        for reference, (runner, timeout, waited) in list(self._calls.items()):
            del self._calls[reference]
            if reference in ready:
                answers.append((runner, self._fetch(reference)))
            elif waited + pause > timeout:
                answers.append((runner, "hung for longer than faults.hang_timeout"))
            else:
                self._calls[reference] = (runner, timeout, waited + pause)
        return answers

    def replace(self, runner: int) -> None:
        ray.kill(self._worker_manager.remove_actor(self._actor_ids[runner]))
        actor = self._make_worker(
            env_creator=None,
            validate_env=None,
            worker_index=runner + 1,
            num_workers=len(self._actor_ids),
            recreated_worker=True,
            config=self._remote_config_obj_ref,
        )
        self._worker_manager.add_actors([actor])
        self._actor_ids[runner] = max(self._worker_manager.actor_ids())

    def stop(self) -> None:
        """Lets the environments close, but does not wait for one that hangs."""
        closing = [actor.stop.remote() for actor in self._worker_manager.actors().values()]
        if closing:
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
        self._worker_manager.clear()

    def _actor(self, runner: int) -> Any:
        return self._worker_manager.actors()[self._actor_ids[runner]]

    @staticmethod
    def _fetch(reference: Any) -> Answer:
        try:
            reply: Reply = ray.get(reference)
        except ray.exceptions.OutOfMemoryError:
            return "was killed because the machine ran out of memory"
        except ray.exceptions.RayTaskError as error:
            return Reply(failure=f"A runner could not start: {error.cause!r}.")
        except ray.exceptions.RayError as error:
            print(error)
            return "died (a crash in native code, a signal, or too little memory)"
        return reply


class LocalRunners:
    """They take turns, and play just what they would play in processes of their own."""

    def __init__(self, config: Any, count: int, stop_requested: Callable[[], bool]) -> None:
        self._runners = [ArrayEnvRunner(config=config, worker_index=i + 1) for i in range(count)]
        for runner in self._runners:
            runner.stop_requested = stop_requested
        self._calls: list[tuple[int, str, tuple[Any, ...]]] = []
        self._callers_threads = torch.get_num_threads()
        self.local_env_runner = self._runners[0]

    def share(self, value: Any) -> Any:
        return value

    def call(self, runner: int, timeout: float, method: str, *arguments: Any) -> None:
        self._calls.append((runner, method, arguments))

    def answers(self) -> list[tuple[int, Answer]]:
        runner, method, arguments = self._calls.pop(0)
        return [(runner, getattr(self._runners[runner], method)(*arguments))]

    def replace(self, runner: int) -> None:
        raise AssertionError("A runner in this process cannot be lost.")

    def stop(self) -> None:
        torch.set_num_threads(self._callers_threads)
        for runner in self._runners:
            runner.stop()

    def foreach_env_runner(self, func: Callable[[ArrayEnvRunner], Any], **kwargs: Any) -> list[Any]:
        """As in RLlib's `EnvRunnerGroup`, for users' callbacks."""
        return [func(runner) for runner in self._runners]
