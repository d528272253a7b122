"""Evaluates a run's policies at intervals while it trains."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

from harness.data.job import Job
from harness.data.plan import FrozenPolicy
from harness.errors import InputError, RunError
from harness.evaluation.matches import in_scenarios
from harness.evaluation.records import Match, Rules, Side
from harness.evaluation.scheduler import Scheduler
from harness.evaluation.worker import make_pool
from harness.metrics import scores
from harness.metrics.env_settings import EnvSettings
from harness.planning.scenarios import with_bots_in
from harness.policy.description import PolicyDescription
from harness.rollout.adapters.kind import kind_of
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
        plan, resources = job.plan, job.plan.spec.resources
        assert plan.spec.evaluation is not None
        self._spec = plan.spec.evaluation
        logs = plan.log_folder and f"{plan.log_folder}/evaluation"
        self._plan = dataclasses.replace(plan, log_folder=logs, guests={})
        flags = self._spec.model_dump(include={"episodes", "greedy", "video", "max_length"})
        self._rules = Rules(seed=plan.spec.seed, **flags)
        playable, _ = self._matches(self._spec.scenarios, {}, EnvSettings())
        self._names = [match.name for match in playable]
        self._seconds: float | None = None  # Of the last evaluation.
        self._stop_requested = stop_requested
        # The workers reserve no cores. They use those of the runners, which wait meanwhile.
        is_alone = job.local or (resources.runner_count == 1 and not resources.runners)
        self._pool = make_pool(0 if is_alone else plan.playing_cores, 0, stop_requested)

    def notice(self) -> str | None:
        """Return a line that explains the coming wait, unless the last one was short."""
        last = self._seconds
        if last is not None and last < _LONG_SECONDS:
            return None
        episodes = counted(len(self._names) * self._rules.episodes, "episode")
        took = "" if last is None else f" The last one took {format_duration(last)}."
        return f"An evaluation of {episodes} begins.{took}"

    def evaluate(self, saved: TrainingState, settings: EnvSettings) -> PeriodicResult:
        """Play the policies in `saved`. A failure only gives a note, and training goes on."""
        start = time.monotonic()
        done = PeriodicResult()
        policies = {
            name: FrozenPolicy(
                PolicyDescription.model_validate(saved.descriptions[name]), state.weights
            )
            for name, state in saved.policies.items()
        }
        where = f"Evaluation at {saved.env_steps:,} env steps"
        try:
            matches, skipped = self._matches(self._names, policies, settings)
            done.notes += [f"{where} skips {name}. {reason}" for name, reason in skipped.items()]
            scheduler = Scheduler(matches, self._pool.count, done.notes.append)
            for result in filter(None, scheduler.play(self._pool, self._stop_requested)):
                name = result.match.name
                done.entries[name] = scores.summarise(name, result.records)
                done.videos |= {name: result.video} if result.video else {}
        except (InputError, RunError) as error:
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

    def _matches(
        self, names: Sequence[str], policies: dict[str, FrozenPolicy], settings: EnvSettings
    ) -> tuple[list[Match], dict[str, str]]:
        """Return `in_scenarios` for these policies, in the game of the lesson in `settings`."""
        env = kind_of(settings.env or self._plan.spec.env).for_evaluation()
        plan = with_bots_in(self._spec.bots, self._plan.in_game(env))
        side = Side("", plan, settings.parameters, policies, plan.trained_agents)
        return in_scenarios(side, names, self._rules)
