"""Evaluates a run's policies at intervals while it trains."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from harness.data.job import Job
from harness.data.plan import FrozenPolicy
from harness.errors import RunError
from harness.evaluation import scheduler
from harness.evaluation.actors import eval_pool
from harness.evaluation.tasks import EvalTask, PolicySet, for_playing
from harness.metrics import scores
from harness.metrics.env_settings import EnvSettings
from harness.planning import scenarios as scenario_choice
from harness.policy.description import PolicyDescription
from harness.spec.quantities import format_duration
from harness.store.checkpoints import TrainingState
from harness.text import counted

# An evaluation is announced if it is the first, or if the one before took this long.
_LONG_SECONDS = 10.0


@dataclasses.dataclass
class PeriodicResult:
    """The results of one evaluation. `entries` and `videos` are by scenario."""

    entries: dict[str, Any] = dataclasses.field(default_factory=dict)
    videos: dict[str, bytes] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    seconds: float = 0.0


class PeriodicEvaluation:
    """Plays the spec's `evaluation`, always with the same seeds, so that scores are comparable."""

    def __init__(self, job: Job, stop_requested: Callable[[], bool]) -> None:
        plan = job.plan
        rule = plan.spec.evaluation
        assert rule is not None
        logs = plan.log_folder and f"{plan.log_folder}/evaluation"
        playing = scenario_choice.with_bots_in(rule.bots, for_playing(plan))
        self._plan = dataclasses.replace(playing, log_folder=logs)
        self._bots = rule.bots
        self._cast = plan.trained_agents
        self._every = rule.every_env_steps
        self._last = job.counters().env_steps
        self._seconds: float | None = None  # Of the last evaluation.
        self._stop_requested = stop_requested
        chosen = scenario_choice.choose(rule.scenarios, plan)
        shared = rule.model_dump(include={"episodes", "greedy", "video", "max_length"})
        self._tasks = [
            EvalTask(name, seed=plan.spec.seed, scenario=scenario, **shared)
            for name, scenario in chosen.items()
            if not scenario_choice.why_skipped(scenario, playing, self._cast, "evaluation.bots")
        ]
        runners = 0 if job.local else plan.spec.resources.runners
        # The workers reserve no cores. They use those of the runners, which wait meanwhile.
        self._pool = eval_pool(runners, 0, stop_requested)

    def is_due(self, env_steps: int, is_last: bool) -> bool:
        """Return whether to evaluate after an update that has brought the run to `env_steps`."""
        return is_last or env_steps // self._every > self._last // self._every

    def notice(self) -> str | None:
        """Return a line that explains the coming wait, unless the last one was short."""
        last = self._seconds
        if not self._tasks or (last is not None and last < _LONG_SECONDS):
            return None
        episodes = counted(sum(task.episodes for task in self._tasks), "episode")
        took = "" if last is None else f" The last one took {format_duration(last)}."
        return f"An evaluation of {episodes} begins.{took}"

    def evaluate(self, saved: TrainingState, settings: EnvSettings) -> PeriodicResult:
        """Play the policies in `saved`. A failure only gives a note, and training goes on."""
        self._last = saved.env_steps
        start = time.monotonic()
        done = PeriodicResult()
        policies = {
            name: FrozenPolicy(
                PolicyDescription.model_validate(saved.descriptions[name]), state.weights
            )
            for name, state in saved.policies.items()
        }
        plan = self._plan
        if settings.env:
            plan = scenario_choice.with_bots_in(self._bots, plan.in_game(settings.env))
        policy_set = PolicySet(plan, policies, settings.parameters, self._cast)
        callbacks = scheduler.EvalCallbacks(self._stop_requested, done.notes.append)
        where = f"Evaluation at {saved.env_steps:,} env steps"
        try:
            for result in scheduler.play(self._tasks, [policy_set], self._pool, callbacks):
                name = result.task.name
                done.entries[name] = scores.summarise(name, result.records)
                done.videos |= {name: result.video} if result.video else {}
        except RunError as error:
            self._pool.stop()
            done.notes.append(f"{where} failed, and training goes on. {error}")
        if returns := [
            f"{name} {entry[scores.FOCAL]:.4g}"
            for name, entry in done.entries.items()
            if entry[scores.FOCAL] is not None
        ]:
            done.notes.append(f"{where}: return {', '.join(returns)}")
        done.seconds = self._seconds = time.monotonic() - start
        return done

    def close(self) -> None:
        """Stop the workers."""
        self._pool.stop()
