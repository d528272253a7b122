"""How a runner process is replaced, against scripted replies in the place of Ray's."""

import dataclasses
from types import SimpleNamespace

import pytest

from harness.cluster.worker_pool import WorkerFailure
from harness.data.messages import Orders, Rollout
from harness.data.plan import Plan, RunPath
from harness.errors import RunError, StopRequestedError
from harness.metrics.env_settings import EnvSettings
from harness.training.faults import Loss
from harness.training.rllib.runner_process import RunnerProcess
from harness.training.runners import Handout, Origin, Progress
from tests.support import spec_of

DEATH = WorkerFailure("died")


class Scripted(RunnerProcess):
    """Its actor gives a rollout with the games `saves`, unless `script` has other results."""

    def __init__(self, version=7, saved=None, overrides=None, build_ahead=False):
        spec = spec_of({"resources.envs_per_runner": 3, **(overrides or {})})
        plan = Plan(spec, path=RunPath(build_ahead=build_ahead))
        self.script, self.starts, self.built, self.saves = [], [], [], None
        super().__init__(SimpleNamespace(plan=plan, nodes={}, reference_to=lambda h: h), 2)
        self.handout = Handout(Orders(version, EnvSettings()), {}, {})
        self.start(self.handout, Origin(0, None, saved))

    def losses_in_a_rollout(self, *script):
        self.script, losses = list(script), []
        while not (progress := self.play(self.handout, 5, 60)).is_done:
            losses += progress.faults
        return losses

    def call(self, worker, timeout, method, handout, *arguments):
        if method == "start":
            self.starts.append(dataclasses.astuple(*arguments))
            self._result = Progress()
            return
        self.timeout = timeout
        rollout = Rollout(5, {}, {}, [], {"transfer": 0}, user_state={"2": {"code": "its state"}})
        played = Progress(True, rollout), self.saves, 0.0
        self._result = self.script.pop(0) if self.script else played

    def poll(self):
        return [(0, self._result)]

    def _start_actor(self, worker):
        return SimpleNamespace(build_ahead=SimpleNamespace(remote=lambda: self.built.append(1)))


def test_a_dead_runner_is_started_with_another_seed():
    runner = Scripted()
    assert runner.losses_in_a_rollout(DEATH) == [Loss("Runner 2 died", 3, runner=2)]
    assert runner.starts == [(0, None, None), (1, None, None)]


def test_a_runner_that_dies_before_the_first_update_keeps_its_seed_once():
    runner = Scripted(version=0)
    assert runner.losses_in_a_rollout(DEATH, DEATH) == [Loss("Runner 2 died", 0, runner=2)] * 2
    assert [restarts for restarts, *_ in runner.starts] == [0, 0, 2]


def test_a_runner_goes_on_twice_from_its_last_rollout_and_then_begins_anew():
    runner = Scripted(saved="older games")
    runner.saves = "its games"
    runner.losses_in_a_rollout()
    losses = runner.losses_in_a_rollout(DEATH, DEATH, DEATH)
    assert [loss.dropped_episodes for loss in losses] == [0, 0, 3]
    assert [start[1:] for start in runner.starts[1:]] == [
        ({"code": "its state"}, games) for games in ("its games", "its games", None)
    ]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (RunError("The game raised KeyError."), "The game raised KeyError."),
        (OSError(1), "A runner could not start: OSError(1)."),
    ],
)
def test_a_failure_that_would_recur_ends_the_run_without_a_restart(error, message):
    runner = Scripted()
    with pytest.raises(RunError) as failure:
        runner.losses_in_a_rollout(dataclasses.replace(DEATH, exception=error))
    assert (str(failure.value), len(runner.starts)) == (message, 1)


def test_a_runner_that_dies_of_the_users_signal_is_not_restarted():
    runner = Scripted()
    runner.must_stop = lambda: True
    with pytest.raises(StopRequestedError):
        runner.losses_in_a_rollout(DEATH)


def test_a_call_may_take_as_long_as_the_hang_timeout_after_its_second_of_play():
    runner = Scripted(overrides={"faults.hang_timeout": 7})
    runner.losses_in_a_rollout()
    assert runner.timeout == 1 + 7 + 1


@pytest.mark.parametrize("build_ahead", [False, True])
def test_it_builds_ahead_only_where_the_plan_says_so(build_ahead):
    runner = Scripted(build_ahead=build_ahead)
    runner.losses_in_a_rollout()
    assert len(runner.built) == build_ahead
