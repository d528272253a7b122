"""The evaluation's scheduler, against a scripted pool of workers."""

import random

import pytest

from harness.cluster.worker_pool import WorkerFailure
from harness.errors import RunError, StopRequestedError
from harness.evaluation.scheduler import EvalCallbacks, play
from harness.evaluation.tasks import EvalReply, EvalTask, PolicySet
from tests.support import plan_of
from tests.support.fake_pool import FakePool

TASKS = [EvalTask("first", episodes=5, seed=0), EvalTask("second", episodes=2, seed=0)]


class Evaluation:
    """Workers that take two calls for an episode. `script` replaces the first results."""

    def __init__(self, script=(), workers=3, seed=0):
        self.notes = []
        self.progress = []
        self.is_stopping = False
        self.pool = FakePool(workers, self._answer, random.Random(seed))
        self._script = list(script)
        self._jobs = {}

    def results(self):
        callbacks = EvalCallbacks(lambda: self.is_stopping, self.notes.append, self.progress.append)
        return play(TASKS, [PolicySet(plan_of(), None)], self.pool, callbacks)

    def _answer(self, worker, method, job=None, *policy_sets):
        if self._script:
            return self._script.pop(0)
        if method == "begin":
            self._jobs[worker] = job
            return EvalReply(notes=("Loading the bots.",))
        job = self._jobs.pop(worker)
        return EvalReply(1, [(job.task.name, job.number)], video=bytes([job.number]))


def assert_is_whole(results):
    records = {result.task.name: result.records for result in results}
    assert records == {task.name: [(task.name, n) for n in range(task.episodes)] for task in TASKS}


@pytest.mark.parametrize("seed", range(5))
def test_results_are_in_order_whichever_worker_ends_first(seed):
    evaluation = Evaluation(seed=seed)
    results = list(evaluation.results())
    assert_is_whole(results)
    assert [result.video for result in results] == [b"\0", b"\0"]
    assert evaluation.progress == sorted(evaluation.progress)
    assert evaluation.progress[-1] == 7
    assert evaluation.notes == ["Loading the bots."]


def test_an_episode_whose_worker_or_game_crashes_is_played_again():
    evaluation = Evaluation([WorkerFailure("died"), EvalReply(fault="The game crashed.\nits log")])
    assert_is_whole(evaluation.results())
    assert len(evaluation.pool.calls_of("begin")) == 7 + 2
    assert evaluation.notes[:2] == [
        "A worker died. What it was playing is played again.",
        "The game crashed. What it was playing is played again.",
    ]


def test_a_crash_that_recurs_ends_the_evaluation_with_its_log():
    with pytest.raises(RunError) as failure:
        list(Evaluation([EvalReply(fault="The game crashed.\nits log")] * 4).results())
    assert str(failure.value) == (
        "The game crashed. No restart is left of the 3 allowed (faults.max_restarts).\nits log"
    )


def test_a_completed_task_is_given_before_a_stop():
    evaluation = Evaluation(workers=1)
    results = evaluation.results()
    assert next(results).task.name == "first"
    evaluation.is_stopping = True
    with pytest.raises(StopRequestedError):
        next(results)
