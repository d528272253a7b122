"""The evaluation's scheduler, against a scripted pool of workers."""

import dataclasses
import random
from collections import deque

import pytest

from harness.cluster.worker_pool import WorkerFailure
from harness.errors import RunError, StopRequestedError
from harness.evaluation import evaluate
from harness.evaluation.records import Match, Reply, Rules, Side
from harness.evaluation.scheduler import Scheduler
from tests.support import plan_of


class Pool:
    """Workers that take two calls for an episode. `script` replaces the first replies.

    Each `poll` ends any one of the calls in flight.
    """

    def __init__(self, count=3, script=(), seed=0):
        self.count = count
        self.begun = []
        self._script = list(script)
        self._rng = random.Random(seed)
        self._calls = deque()
        self._matches = {}
        self._batches = {}

    def call(self, worker, timeout, method, *arguments):
        assert worker not in [call[0] for call in self._calls], "A worker has two calls."
        self._calls.append((worker, *arguments))

    def poll(self):
        self._calls.rotate(self._rng.randrange(len(self._calls)))
        worker, *arguments = self._calls.popleft()
        if arguments:
            match, self._batches[worker] = arguments
            self._matches[worker] = match or self._matches[worker]
            self.begun.append(match)
        if self._script:
            del self._matches[worker]  # As with a new process.
            return [(worker, self._script.pop(0))]
        if arguments:
            return [(worker, Reply(0.5, notes=("Loading the bots.",)))]
        (number,) = self._batches.pop(worker)
        records = [(self._matches[worker].name, number)]
        return [(worker, Reply(1, records=records, video=bytes([number])))]


@pytest.fixture(scope="module")
def matches():
    side = Side("random", plan_of())
    sizes = {"first": 5, "second": 2}
    return [Match(name, Rules(count, 0), side.plan, {}, (side,)) for name, count in sizes.items()]


def results_of(scheduler, pool, stop_requested=lambda: False):
    return filter(None, scheduler.play(pool, stop_requested))


def assert_is_whole(results):
    assert {result.match.name: result.records for result in results} == {
        name: [(name, n) for n in range(count)] for name, count in [("first", 5), ("second", 2)]
    }


@pytest.mark.parametrize("seed", range(5))
def test_results_are_in_order_whichever_worker_ends_first(matches, seed):
    notes, progress, results = [], [], []
    scheduler = Scheduler(matches, 3, notes.append)
    for result in scheduler.play(Pool(seed=seed), lambda: False):
        progress.append(scheduler.progress)
        results += filter(None, [result])
    assert_is_whole(results)
    assert [result.video for result in results] == [b"\0", b"\0"]
    assert progress == sorted(progress)
    assert progress[-1] == 7
    assert notes == ["Loading the bots."]


def test_a_worker_is_sent_each_match_once(matches):
    pool = Pool(1)
    assert_is_whole(results_of(Scheduler(matches, 1, print), pool))
    assert list(filter(None, pool.begun)) == matches


def test_an_episode_whose_worker_or_game_crashes_is_played_again(matches):
    notes = []
    pool = Pool(script=[WorkerFailure("died"), Reply(fault="The game crashed.\nits log")])
    assert_is_whole(results_of(Scheduler(matches, 3, notes.append), pool))
    assert len(pool.begun) == 7 + 2
    assert notes[:2] == [
        "A worker died. What it was playing is played again.",
        "The game crashed. What it was playing is played again.",
    ]


def test_a_crash_that_recurs_ends_the_evaluation_with_its_log(matches):
    pool = Pool(script=[Reply(fault="The game crashed.\nits log")] * 4)
    with pytest.raises(RunError) as failure:
        list(results_of(Scheduler(matches, 3, print), pool))
    assert str(failure.value) == (
        "The game crashed. No restart is left of the 3 allowed (faults.max_restarts).\nits log"
    )


def test_a_completed_match_is_given_before_a_stop(matches):
    given = []
    results = results_of(Scheduler(matches, 1, print), Pool(1), lambda: bool(given))
    given.append(next(results).match.name)
    assert given == ["first"]
    with pytest.raises(StopRequestedError):
        next(results)


@pytest.mark.parametrize("polls", [1, 4, 11])
def test_another_pool_can_take_over_at_any_time(matches, polls):
    scheduler = Scheduler(matches, 1, print)
    first = scheduler.play(Pool(1), lambda: False)
    results = [result for _ in range(polls) if (result := next(first))]
    assert_is_whole([*results, *results_of(scheduler, Pool())])


@pytest.mark.parametrize(
    ("cores", "episodes", "stretches", "gains"),
    [
        (16, 100, [0.25] * 3, True),
        (2, 100, [0.25] * 3, True),
        (1, 100, [0.25] * 3, False),
        (16, 30, [0.25] * 3, False),
        (16, 40, [0.25] * 3, True),
        (2, 40, [0.25] * 3, False),
        (16, 30, [9, 0.25, 9], False),  # A pause or a slow start is not the pace.
        (16, 100, [9, 9], False),
    ],
)
def test_workers_are_started_once_they_would_gain(
    matches, monkeypatch, cores, episodes, stretches, gains
):
    """Each stretch is the seconds that an episode takes."""
    now = 0
    monkeypatch.setattr(evaluate.time, "monotonic", lambda: now)
    monkeypatch.setattr(evaluate, "available_cores", lambda: cores)
    scheduler = Scheduler([dataclasses.replace(matches[0], rules=Rules(episodes, 0))], 1, print)
    polls, pace = scheduler.play(Pool(1), lambda: False), evaluate._Pace(scheduler, episodes)
    for seconds in stretches:
        next(polls), next(polls)
        now += seconds
        verdict = pace.workers_would_gain()
    assert verdict == gains
