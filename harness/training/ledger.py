"""The first worker's records: it counts each update, and decides when the driver hears of them.

A report has the updates since the last one, and the state after them. So the driver's logs never
run ahead of what it can save. Whatever must fall on one particular update, such as a checkpoint by
step or an evaluation, forces a report. Timing only decides when the other reports come.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence

from harness.data.job import Job, Update
from harness.data.trial_result import INTERRUPTED, RunOutcome, TrialResult, outcome_of
from harness.errors import RunError
from harness.metrics.counters import Counters, passes_milestone, passes_multiple
from harness.metrics.env_settings import EnvSettings, env_settings_at
from harness.metrics.records import EpisodeRecord
from harness.metrics.run_state import RunState
from harness.policy.description import PolicyDescription
from harness.store.checkpoints import PolicyState, TrainingState
from harness.store.formats import Arrays
from harness.text import counted
from harness.training.faults import FaultCounter, Loss
from harness.training.rounds import Round, Tally, means
from harness.training.self_play import SelfPlay
from harness.training.stall import StallDetector

# The most training time between two reports, for each so many workers.
REPORT_SECONDS = 2.0
_WORKERS_PER_REPORT = 8
# At first a report holds at most one in so many of an attempt's updates, so that an early failure
# loses little. After so many env steps that ends, as it would take a tenth of a fast run's time.
_REPORTED_SHARE = 10
_EARLY_ENV_STEPS = 10_000
# A GPU's games wait while a report copies them, so this many count as a full group of workers.
_GPU_GAMES_PER_REPORT = 2048
# A GPU ends a million episodes in 10⁹ env steps, whose lines would take more than a gigabyte.
LOGGED_ON_A_GPU = 20_000


class Ledger:
    """Adds each update to `run_state`, and keeps its records until the next report."""

    def __init__(
        self, job: Job, run_state: RunState, self_play: SelfPlay, stop_requested: Callable[[], bool]
    ) -> None:
        self._spec = spec = job.plan.spec
        self._run_state = run_state
        self._stop_requested = stop_requested
        self._stall_detector = StallDetector(job.plan)
        self._faults = FaultCounter(spec.faults)
        self._self_play = self_play
        groups = math.ceil(spec.resources.learner_count / _WORKERS_PER_REPORT)
        self._logged_episodes = spec.log_episodes
        if job.plan.path.device_games:
            groups = max(groups, math.ceil(spec.resources.envs_per_runner / _GPU_GAMES_PER_REPORT))
            self._logged_episodes = spec.log_episodes or LOGGED_ON_A_GPU
        self._report_seconds = min(REPORT_SECONDS * groups, spec.checkpoints.every)
        self._update_count = 0
        self._early_until = run_state.counters.env_steps + _EARLY_ENV_STEPS
        # When the run would have begun if it had never paused. None during a pause.
        self._clock_origin: float | None = None
        self._notes_seen: set[str] = set()
        self._node_count = 0
        # By policy: its best score in this attempt and this final window.
        self._best_scores: dict[str, float] = {}
        self._best_since = run_state.window["since"]
        self._outcome: RunOutcome | None = None
        # These wait for the next report.
        self._updates: list[Update] = []
        self._notes: list[str] = []
        self._peaks: dict[str, TrainingState] = {}
        self._evaluation: EnvSettings | None = None
        if job.unevaluated:
            self._evaluation = env_settings_at(spec, run_state.lesson_indices, run_state.counters)

    def begin_update(self) -> None:
        """Let training time run, if start-up or an evaluation has paused it."""
        if self._clock_origin is None:
            self._clock_origin = time.monotonic() - self._run_state.counters.seconds

    def count(self, played: Round, tallies: Sequence[Tally], judged_at: float) -> Update:
        """Add an update to the run's state, and move lessons and self-play on."""
        assert self._clock_origin is not None
        state = self._run_state
        before = Counters.from_data(state.counters.to_data())
        were_learning = [name for name in state.policies if not state.budget_exhausted(name)]
        played.seconds = time.monotonic() - self._clock_origin - before.seconds
        times = means([tally.times for tally in tallies])

        state.counters.add_update(
            played.env_steps, played.player_steps, state.policies, played.seconds
        )
        for rollout in played.rollouts:
            state.user_state.update({k: v for k, v in rollout.user_state.items() if v})
        state.add_times(times)
        state.add_episodes(played.episodes)
        self._take_notes(tallies)
        self._notes += state.advance_lessons()
        self._self_play.take_snapshots()
        self._notes += self._self_play.count(played.rollouts, played.player_steps)
        self._outcome = self._outcome_now()
        if self._outcome is None:
            for name in filter(state.budget_exhausted, were_learning):
                self._notes.append(f"{name} has had its budget, and plays on without learning.")
        is_last = self._outcome is not None and self._outcome.status == "finished"
        try:
            for fault in (fault for tally in tallies for fault in tally.faults):
                self._notes += self._faults.count(fault, state.counters)
            if played.env_steps:
                self._stall_detector.check(played, state, is_last)
        except RunError as error:
            self._outcome, is_last = outcome_of(error), False

        update = Update(env_steps=state.counters.env_steps)
        update.replaced_runners = sorted({f.runner for t in tallies for f in t.faults if f.runner})
        if played.env_steps:
            update.metrics = played.metrics_line(state.statistics(), times, tallies)
            update.episodes = self._to_log(played.episodes, before.episodes)
            update.runner_metrics = [each.metrics for each in played.rollouts if each.metrics]
            if (rule := self._spec.evaluation) and (is_last or self._outcome is None):
                is_due = passes_multiple(rule.every_env_steps, before.env_steps, update.env_steps)
                self._evaluation = played.settings if is_due or is_last else None
        self._updates.append(update)
        self._update_count += 1
        update.is_awaited = bool(self._outcome or self._evaluation or update.env_steps >= judged_at)
        is_due = self._is_report_due(before, played.seconds) or any(t.faults for t in tallies)
        update.is_reported = update.is_awaited or is_due
        return update

    def keep_peaks(self, weights_of: Callable[[str], Arrays]) -> None:
        """Copy the weights of each policy that scores its best so far, which may be its `best`."""
        state = self._run_state
        if state.window["since"] != self._best_since:
            self._best_since, self._best_scores = state.window["since"], {}
        for name, score in state.scores().items():
            if score is not None and score >= self._best_scores.get(name, score):
                self._best_scores[name] = score
                self._peaks[name] = TrainingState(
                    {name: PolicyState(weights_of(name))},
                    {"counters": state.counters.to_data(), "window": state.window},
                    {name: score},
                )

    def report(
        self,
        policies: dict[str, PolicyState],
        descriptions: Mapping[str, PolicyDescription],
        notes: Sequence[str],
    ) -> TrialResult:
        """Return all that has happened since the last report, with the policies as they are now."""
        state = self._run_state
        snapshot = None
        if policies:  # A game may have shown no behaviour so far.
            described = {name: each.model_dump(mode="json") for name, each in descriptions.items()}
            snapshot = TrainingState(policies, state.to_data(), state.scores(), described)
        result = TrialResult(
            snapshot,
            state.statistics(),
            state.final_statistics(),
            self._updates,
            sorted(self._peaks.values(), key=lambda peak: peak.env_steps),
            [*self._unseen(notes), *self._notes],
            self._outcome if self._updates else self._outcome_now(),
            self._evaluation,
        )
        if self._evaluation:
            self._clock_origin = None
        self._updates, self._notes, self._peaks, self._evaluation = [], [], {}, None
        return result

    def failure(
        self, outcome: RunOutcome, faults: Sequence[Loss], notes: Sequence[str]
    ) -> TrialResult:
        """Return the result of an update that has failed. Those since the last report go too."""
        counters, lines = self._run_state.counters, self._unseen(notes)
        try:
            for fault in faults:
                lines += self._faults.count(fault, counters)
        except RunError as error:
            outcome = outcome_of(error)
        losses = {"restarts": counters.restarts, "dropped_episodes": counters.dropped_episodes}
        return TrialResult(notes=[*self._notes, *lines], outcome=outcome, losses=losses)

    def _to_log(self, records: list[EpisodeRecord], before: int) -> list[EpisodeRecord]:
        """Return those to log, which beyond the limit are equally many in each doubling."""
        if (limit := self._logged_episodes) is None or before + len(records) <= limit:
            return records
        note = (
            f"Beyond {limit:,} episodes, episodes.jsonl has only a sample. All of them still "
            "count in the statistics. For more lines, raise log_episodes."
        )
        self._notes += self._unseen([note])
        kept: list[EpisodeRecord] = []
        for number, record in enumerate(records, before):
            if number % (stride := 2 ** (number // limit).bit_length()) == 0:
                kept.append({**record, "stands_for": stride} if stride > 1 else record)
        return kept

    def _outcome_now(self) -> RunOutcome | None:
        if stop := self._run_state.stop():
            return RunOutcome("finished", stop.reason, stop.criterion)
        return INTERRUPTED if self._stop_requested() else None

    def _is_report_due(self, before: Counters, seconds: float) -> bool:
        """Return whether to report after an update that has taken `seconds` since `before`."""
        counters = self._run_state.counters
        if len(self._updates) == 1:
            self._reported_seconds = before.seconds
        is_early = before.env_steps < self._early_until
        return (
            passes_milestone(self._spec.checkpoints, before, counters)
            or (is_early and len(self._updates) >= self._update_count // _REPORTED_SHARE)
            or counters.seconds + seconds - self._reported_seconds > self._report_seconds
        )

    def _take_notes(self, tallies: Sequence[Tally]) -> None:
        self._notes += self._unseen([note for tally in tallies for note in tally.notes])
        nodes = {node for tally in tallies for node in tally.nodes}
        if len(nodes) != self._node_count:
            self._node_count = len(nodes)
            self._notes.append(f"The runners are on {counted(len(nodes), 'node')}.")

    def _unseen(self, notes: Sequence[str]) -> list[str]:
        """Return the notes that are new. Many runners may have the same thing to say."""
        new = [note for note in dict.fromkeys(notes) if note not in self._notes_seen]
        self._notes_seen.update(new)
        return new
