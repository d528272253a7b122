"""The supervisor and its attempts, against a scripted executor, queue and writer."""

import dataclasses
import signal
import time
from types import SimpleNamespace

import pytest

from harness.console.display import Display, RunLogger
from harness.console.signals import Interrupts
from harness.data.experience import Experience, ExperienceCopy
from harness.data.job import Job
from harness.data.trial_result import RunOutcome, TrialResult
from harness.errors import RunError
from harness.runs.execution.supervisor import Supervisor
from harness.runs.output.attempt import Attempt
from harness.runs.output.context import RunContext
from harness.store.checkpoints import TrainingState
from harness.store.run_folder import RunFolder
from tests.support import plan_of

FINISHED = RunOutcome("finished", "the budget was met", "env_steps")
STATE = TrainingState({}, {"counters": {"restarts": 0, "dropped_episodes": 0}}, {}, {})


class FakeWriter:
    """Keeps the last state, and records what was saved. With `error`, adding a result fails."""

    experience = ExperienceCopy(Experience())

    def __init__(self):
        self.snapshot = None
        self.saved = None
        self.outcome = None
        self.error = None

    def begin(self):
        pass

    def add(self, result):
        if self.error:
            raise self.error
        self.snapshot = result.snapshot or self.snapshot

    def checkpoint_is_due(self):
        return False

    def checkpoint(self, is_final):
        self.saved = self.snapshot

    def end(self, outcome):
        self.outcome = outcome


class FakeQueue:
    """Hands out `count` attempts. `writers` has the writers of those that were started."""

    cpus = 1

    def __init__(self, folder, context, count, on_cluster):
        self.run = RunFolder(folder)
        self.writers = []
        self.outcomes = []
        self._context = context
        self._count = count
        self._job = Job(dataclasses.replace(plan_of(), on_cluster=on_cluster), local=True)

    def next_attempt(self):
        if len(self.writers) == self._count:
            return None
        self.writers.append(FakeWriter())
        logger = RunLogger(self._context.display)
        return Attempt(self._job, self.run, self.writers[-1], self._context, logger, None)

    def done(self, attempt):
        self.outcomes.append(attempt.outcome)

    def conclude(self, cause):
        return self.outcomes[-1] if len(self.outcomes) == self._count else cause


@pytest.fixture
def supervise(tmp_path):
    """A function that supervises `executor(source, queue)`, and returns the outcome and queue."""

    def supervise(executor, count=1, on_cluster=False, uploader=None):
        with Display() as display, Interrupts(owns_process=False) as interrupts:
            tracker = SimpleNamespace(release=lambda path: None)
            context = RunContext(display, interrupts, tracker, uploader, on_cluster)
            queue = FakeQueue(tmp_path, context, count, on_cluster)
            supervisor = Supervisor(
                queue, lambda source, scratch: executor(source, queue), context, None, lambda: None
            )
            with interrupts.deferred():
                return supervisor.run(), queue

    return supervise


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def finish_all(source, queue):
    while attempt := source.next_attempt():
        source.receive(attempt, TrialResult(STATE, outcome=FINISHED))
        source.retire(attempt)


def test_each_attempt_is_saved_and_reported_once(supervise):
    outcome, queue = supervise(finish_all, count=3)
    assert outcome == FINISHED
    assert queue.outcomes == [FINISHED] * 3
    assert [writer.saved for writer in queue.writers] == [STATE] * 3


def test_a_trial_that_ends_without_an_outcome_has_failed(supervise):
    outcome, _ = supervise(lambda source, queue: source.retire(source.next_attempt()))
    assert outcome == RunOutcome("failed", "The trial ended without a reason.")


@pytest.mark.parametrize(
    ("error", "reason"),
    [(RunError("Tune is gone."), "Tune is gone."), (KeyError("x"), "Running the trial raised")],
)
def test_if_the_executor_fails_every_attempt_under_way_is_saved(supervise, error, reason):
    def fail(source, queue):
        for attempt in [source.next_attempt(), source.next_attempt()]:
            source.receive(attempt, TrialResult(STATE))
        raise error

    outcome, queue = supervise(fail, count=3)
    assert outcome.status == "failed"
    assert outcome.reason.startswith(reason)
    assert [(writer.saved, writer.outcome) for writer in queue.writers] == [(STATE, outcome)] * 2


def test_a_fault_in_one_runs_files_ends_only_that_run(supervise):
    def spoil_the_first(source, queue):
        queue.writers[0].error = RunError("The disk is full.")
        finish_all(source, queue)

    _, queue = supervise(spoil_the_first, count=2)
    assert queue.outcomes == [RunOutcome("failed", "The disk is full."), FINISHED]


@pytest.mark.usefixtures("default_signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_run_while_the_executor_is_blocked(supervise, number):
    def block(source, queue):
        attempt = source.next_attempt()
        source.receive(attempt, TrialResult(STATE))
        signal.raise_signal(number)
        wait_until(lambda: queue.writers[0].outcome)
        source.retire(attempt, "The trial died of the same signal.", may_restart=True)
        finish_all(source, queue)

    outcome, queue = supervise(block, count=2, on_cluster=True)
    assert outcome == RunOutcome("interrupted", f"interrupted by {number.name}")
    assert queue.outcomes == [outcome]
    assert [writer.saved for writer in queue.writers] == [STATE]


def test_a_run_that_another_process_has_taken_over_stops(supervise):
    uploader = SimpleNamespace(lease=SimpleNamespace(is_lost=True))
    outcome, _ = supervise(lambda source, _: wait_until(source.stop_requested), uploader=uploader)
    assert outcome == RunOutcome("failed", "Another process has taken over this run.")


def test_a_trainer_that_dies_before_its_first_result_is_counted_too(supervise):
    started_with = []

    def die(source, queue):
        while attempt := source.next_attempt():
            counters = attempt.job.counters()
            started_with.append((counters.restarts, counters.dropped_episodes))
            source.retire(attempt, "It died.", may_restart=True)

    supervise(die)
    assert started_with == [(0, 0), (1, 0), (2, 0), (3, 0)]


def test_deaths_between_two_reports_all_count(supervise):
    started_with = []

    def die_after_one_report(source, queue):
        while attempt := source.next_attempt():
            if not started_with:
                source.receive(attempt, TrialResult(STATE))
            started_with.append(attempt.job.counters().restarts)
            source.retire(attempt, "It died.", may_restart=True)

    supervise(die_after_one_report)
    assert started_with == [0, 1, 2, 3]


@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_dead_trainer_goes_on_from_its_last_update(supervise, on_cluster):
    started_with = []

    def die_after_an_update(source, queue):
        while attempt := source.next_attempt():
            progress = attempt.job.progress
            started_with.append(progress and progress["counters"]["restarts"])
            state = dataclasses.replace(STATE, progress=progress or STATE.progress)
            source.receive(attempt, TrialResult(state))
            source.retire(attempt, "It died.", may_restart=True)

    outcome, queue = supervise(die_after_an_update, on_cluster=on_cluster)
    assert started_with == [None, 1, 2, 3]
    assert queue.outcomes == [outcome] == [RunOutcome("failed", "It died.")]
