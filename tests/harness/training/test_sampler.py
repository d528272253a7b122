"""The two samplers and the restart budget, against a scripted pool of runners."""

import math
import random
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.cluster.worker_pool import WorkerFailure
from harness.data.messages import Fault, Reply, Rollout, SampleRequest
from harness.errors import RunError, StopRequestedError
from harness.metrics.counters import Counters
from harness.metrics.env_settings import EnvSettings
from harness.training.async_sampler import AsyncSampler
from harness.training.sampler import Sampler, episodes_in_order
from tests.support import spec_of
from tests.support.fake_pool import FakeClock, FakePool

DEATH = WorkerFailure("died")


class Runners:
    """A started `Sampler` whose runners fill their quotas, unless `script` has other results.

    `script` has, by runner, the results of its next calls of `sample`.
    """

    def __init__(self, count=2, overrides=None, rng=None):
        self.script = {runner: [] for runner in range(count)}
        self.spec = spec_of({"resources.runners": count, **(overrides or {})})
        self.pool = FakePool(count, self._answer, rng)
        self.clock = FakeClock()
        self.counters = Counters()
        self.is_stopping = False
        self.version = 0
        self.policies = {}
        self.sampler = Sampler(
            self.pool, self.spec, self.counters, lambda: self.is_stopping, self.clock
        )
        self.sampler.wait_until_started()

    def make_request(self, missing_policies):
        self.policies |= missing_policies
        return SampleRequest(self.version, {}, EnvSettings(), dict(self.policies))

    def collect(self, env_steps=10, deadline=math.inf, build_ahead=False):
        return self.sampler.collect(self.make_request, env_steps, deadline, build_ahead)

    def _answer(self, runner, method, request, quota=None):
        if method == "start":
            return Reply()
        if self.script[runner]:
            return self.script[runner].pop(0)
        metrics = {"runner": runner, "version": request.version}
        return Reply(True, Rollout(quota, {}, {}, [], metrics=metrics))


@given(st.integers(1, 5), st.integers(0, 50), st.randoms())
def test_the_batch_is_the_same_in_whatever_order_runners_reply(count, env_steps, rng):
    runners = Runners(count, rng=rng)
    for script in runners.script.values():
        script += [Reply()] * rng.randrange(3)
    rollouts = runners.collect(env_steps)
    assert [rollout.metrics["runner"] for rollout in rollouts] == list(range(count))
    expected = [len(range(runner, env_steps, count)) for runner in range(count)]
    assert [rollout.env_steps for rollout in rollouts] == expected


def test_after_the_deadline_a_runner_is_asked_only_for_what_it_has():
    runners = Runners()
    runners.script[1] = [Reply()]
    runners.clock.now = 5
    assert [rollout.env_steps for rollout in runners.collect(deadline=4)] == [5, 0]


def test_runners_build_ahead_only_when_asked_to():
    runners = Runners()
    runners.collect()
    assert runners.pool.built_ahead == []
    runners.collect(build_ahead=True)
    assert runners.pool.built_ahead == [0, 1]


def test_a_runner_gets_the_policy_that_it_asks_for():
    runners = Runners()
    runners.script[0] = [Reply(missing_policies={"Goalie": "its description"})]
    runners.collect()
    requests = [request for runner, request, _ in runners.pool.calls_of("sample") if runner == 0]
    assert [request.descriptions for request in requests] == [{}, {"Goalie": "its description"}]


def test_a_dead_runner_is_started_with_another_seed_and_plays_its_whole_quota():
    runners = Runners(overrides={"resources.envs_per_runner": 3})
    runners.counters.iterations = 7
    runners.script[1] = [DEATH]
    assert [rollout.env_steps for rollout in runners.collect()] == [5, 5]
    assert runners.pool.calls_of("start") == [(0, (0, 0)), (1, (0, 0)), (1, (7, 1))]
    assert runners.counters.restarts == 1
    assert runners.counters.dropped_episodes == 3
    assert runners.sampler.take_notes() == ["Runner 2 died. Restart 1 of the 3 allowed in 1h."]
    assert runners.sampler.take_notes() == []


def test_a_runner_that_dies_before_the_first_update_keeps_its_seed_once():
    runners = Runners(1)
    runners.script[0] = [DEATH, DEATH]
    runners.collect()
    assert [key for _, key in runners.pool.calls_of("start")] == [(0, 0), (0, 0), (0, 2)]
    assert (runners.counters.restarts, runners.counters.dropped_episodes) == (2, 0)


def test_dead_runners_and_crashed_games_share_one_budget():
    runners = Runners(overrides={"faults.max_restarts": 2})
    crash = Reply(faults=(Fault("The player exited.\nits log", 1),))
    runners.script[0] = [DEATH, crash, crash]
    with pytest.raises(RunError) as failure:
        runners.collect()
    assert str(failure.value) == (
        "The player exited. No restart is left of the 2 allowed in 1h (faults.max_restarts).\n"
        "its log"
    )
    assert runners.counters.restarts == 2


def test_a_restart_stops_counting_after_faults_within():
    runners = Runners(overrides={"faults": {"max_restarts": 1, "within": 60}})
    for now in (0, 60, 120):
        runners.clock.now = now
        runners.script[0] = [DEATH]
        runners.collect()
    runners.clock.now = 179
    runners.script[0] = [DEATH]
    with pytest.raises(RunError, match="No restart is left of the 1 allowed in 1m"):
        runners.collect()


@pytest.mark.parametrize(("nodes", "restarts"), [("aaa", 1), ("aba", 2), ([None] * 3, 3)])
def test_runners_that_are_lost_with_one_node_cost_one_restart(nodes, restarts):
    runners = Runners(3, {"resources.envs_per_runner": 2})
    runners.counters.iterations = 1
    for runner, node in enumerate(nodes):
        runners.script[runner] = [WorkerFailure("died", node)]
    runners.collect()
    assert runners.counters.restarts == restarts
    assert runners.counters.dropped_episodes == 6


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (Reply(failure="The game raised KeyError."), "The game raised KeyError."),
        (WorkerFailure("raised", exception=OSError(1)), "A runner could not start: OSError(1)."),
    ],
)
def test_a_failure_that_would_recur_ends_the_run_without_a_restart(result, message):
    runners = Runners()
    runners.script[0] = [result]
    with pytest.raises(RunError) as failure:
        runners.collect()
    assert str(failure.value) == message
    assert runners.counters.restarts == 0


def test_a_runner_that_dies_of_the_users_signal_is_not_restarted():
    runners = Runners()
    runners.script[0] = [DEATH]
    runners.is_stopping = True
    with pytest.raises(StopRequestedError):
        runners.collect()
    assert runners.counters.restarts == 0


def test_a_note_that_every_runner_gives_is_shown_once():
    runners = Runners()
    for script in runners.script.values():
        script.append(Reply(notes=("Press Play.", "Press Play.")))
    runners.collect()
    assert runners.sampler.take_notes() == ["Press Play."]


def test_a_call_may_take_as_long_as_the_hang_timeout():
    runners = Runners(overrides={"faults.hang_timeout": 7})
    runners.collect()
    assert runners.pool.timeouts["sample"] == 8


def test_episodes_end_as_if_runners_had_stepped_in_turn():
    first = Rollout(4, {}, {}, [{"env_steps": 1, "seed": "a"}, {"env_steps": 4, "seed": "c"}])
    second = Rollout(2, {}, {}, [{"env_steps": 2, "seed": "b"}])
    ends = [(each["seed"], each["env_steps"]) for each in episodes_in_order([first, second], 100)]
    assert ends == [("a", 101), ("b", 104), ("c", 106)]


# Sampling ahead


def sample_ahead(runners, updates, before_each=lambda: None):
    """Return each update's rollouts from an `AsyncSampler`. The version counts the updates."""
    sampler = AsyncSampler(runners.sampler, runners.spec, runners.counters)
    batches = []
    try:
        for runners.version in range(updates):
            before_each()
            batches.append(sampler.collect(runners.make_request, 12, math.inf))
    finally:
        sampler.close()
    return batches


@pytest.mark.parametrize("max_lag", [1, 3])
@pytest.mark.parametrize("count", [1, 3])
def test_runners_go_ahead_of_a_slow_learner_by_max_lag_and_no_further(count, max_lag):
    overrides = {"algorithm.max_lag": max_lag, "stop.env_steps": 10**6}
    runners = Runners(count, overrides, random.Random(0))

    def wait_for_a_full_queue():
        expected = (runners.version + max_lag) * count if runners.version else 0
        deadline = time.monotonic() + 60
        while len(runners.pool.calls_of("sample")) < expected and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(0.005)  # In which a faulty sampler would go further.
        assert len(runners.pool.calls_of("sample")) == expected

    batches = sample_ahead(runners, 8, wait_for_a_full_queue)
    lags = [
        {update - each.metrics["version"] for each in batch} for update, batch in enumerate(batches)
    ]
    assert lags == [{min(update, max_lag)} for update in range(8)]


def test_sampling_ahead_meets_the_budget_exactly_despite_a_short_rollout_and_a_death():
    runners = Runners(2, {"algorithm.max_lag": 2, "stop.env_steps": 41}, random.Random(1))
    runners.script[0] = [Reply(), DEATH, Reply(True, Rollout(2, {}, {}, []))]
    batches = sample_ahead(runners, 5)
    assert sum(rollout.env_steps for batch in batches for rollout in batch) == 41
    assert batches[-1] == []
    assert runners.counters.restarts == 1


def test_a_failure_in_the_sampling_thread_reaches_the_trainer():
    runners = Runners(overrides={"algorithm.max_lag": 1})
    runners.script[1] = [Reply(failure="The game raised KeyError.")]
    with pytest.raises(RunError, match="raised KeyError"):
        sample_ahead(runners, 1)
