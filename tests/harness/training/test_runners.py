"""A worker's runners and the count of their faults, against scripted runners."""

import math
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.data.messages import Orders, Rollout
from harness.data.plan import Plan, RunPath
from harness.errors import RunError
from harness.metrics.counters import Counters
from harness.metrics.env_settings import EnvSettings
from harness.metrics.run_state import RunState
from harness.training import runners
from harness.training.ahead import RunnersAhead
from harness.training.faults import FaultCounter, Loss
from harness.training.rounds import episodes_in_order
from harness.training.runners import Handout, Origin, Progress, Runners
from tests.support import spec_of

DEATH = Progress(faults=[Loss("Runner 1 died", 0)])


class Scripted:
    """A runner that fills its quota, unless `script` has other results or errors for its calls."""

    def __init__(self, worker_index, finished):
        self.worker_index = worker_index
        self.script = []
        self.handouts = []
        self._finished = finished

    def start(self, handout, origin):
        self.started_with = origin
        return Progress(notes=["Press Play."])

    def play(self, handout, env_steps, seconds):
        self.handouts.append(handout)
        if self.script:
            if isinstance(result := self.script.pop(0), Exception):
                raise result
            return result
        metrics = {"runner": self.worker_index, "version": handout.orders.version}
        self._finished.release()
        return Progress(True, Rollout(env_steps, {}, {}, [], metrics=metrics))

    def stop(self):
        pass


class Team:
    """The started `runners` of one worker. `finished` counts their rollouts."""

    def __init__(self, count=2, overrides=None, rank=0, threads=True, saved=(), progress=None):
        spec = spec_of({"resources.runners": count, **(overrides or {})})
        numbers = spec.resources.runners_of(rank)
        plan = Plan(spec, path=RunPath(playing_threads=len(numbers) if threads else 1))
        self.version, self.policies, self.finished = 0, {}, threading.Semaphore(0)
        self.members = [Scripted(number + 1, self.finished) for number in numbers]
        kind = RunnersAhead if spec.algorithm.max_lag else Runners
        self.runners = kind(plan, self.members, self.handout, lambda: False)
        self.runners.start(self.handout(), RunState(spec, [], progress), saved)

    def handout(self, missing=()):
        self.policies |= dict(missing)
        return Handout(Orders(self.version, EnvSettings()), dict(self.policies), {})

    def collect(self, env_steps=10, left=math.inf, seconds=math.inf):
        return self.runners.collect(self.handout(), env_steps, left, seconds)


@given(st.integers(1, 5), st.integers(1, 5), st.integers(0, 50), st.booleans(), st.randoms())
def test_each_runner_has_the_same_quota_however_they_are_spread(
    count, workers, steps, threads, rng
):
    workers, rollouts = min(workers, count), []
    for rank in range(workers):
        team = Team(count, {"resources.learners": workers}, rank, threads)
        for member in team.members:
            member.script += [Progress()] * rng.randrange(3)
        rollouts += team.collect(steps)
        team.runners.close()
    assert [rollout.metrics["runner"] for rollout in rollouts] == list(range(1, count + 1))
    expected = [len(range(runner, steps, count)) for runner in range(count)]
    assert [rollout.env_steps for rollout in rollouts] == expected


@pytest.mark.parametrize(("iterations", "restarts"), [(0, 0), (7, 2)])
def test_a_runner_starts_from_its_own_games_and_state(iterations, restarts):
    counters = {"iterations": iterations, "restarts": 2}
    progress = {"counters": counters, "user_state": {"4": {"code": "its state"}}}
    team = Team(4, {"resources.learners": 2}, rank=1, saved=["its games"], progress=progress)
    assert [member.started_with for member in team.members] == [
        Origin(restarts, None, "its games"),
        Origin(restarts, {"code": "its state"}, None),
    ]


def test_what_a_runner_says_as_it_starts_is_there_before_it_plays():
    assert Team(1).runners.take_notes() == ["Press Play."]


def test_after_the_deadline_a_runner_is_asked_only_for_what_it_has(monkeypatch):
    monkeypatch.setattr(runners, "_LEAST_SECONDS", 0)
    assert [rollout.env_steps for rollout in Team().collect(seconds=0)] == [0, 0]


def test_a_runner_gets_the_policy_that_it_asks_for():
    team = Team()
    team.members[0].script = [Progress(missing_policies={"Goalie": "its description"})]
    team.collect()
    described = [handout.descriptions for handout in team.members[0].handouts]
    assert described == [{}, {"Goalie": "its description"}]


def test_a_rollout_that_fails_for_ever_ends_with_the_budget_of_restarts():
    team = Team(overrides={"faults.max_restarts": 2})
    crash = Progress(faults=[Loss("The player exited", 1, "its log")])
    team.members[0].script = [DEATH, crash, crash]
    with pytest.raises(RunError) as failure:
        team.collect()
    assert str(failure.value) == (
        "The player exited. No restart is left of the 2 allowed in 1h (faults.max_restarts).\n"
        "its log"
    )
    assert len(team.runners.take_faults()) == 3


@pytest.mark.parametrize("max_lag", [0, 1])
def test_one_runners_error_ends_the_round_while_another_plays_on(max_lag):
    team = Team(overrides={"algorithm.max_lag": max_lag})
    has_stopped = threading.Event()

    def play_until_stopped(*_):
        while not team.members[0].must_stop():
            has_stopped.wait(0.001)
        has_stopped.set()
        raise RunError("Stopped.")

    team.members[0].play = play_until_stopped
    team.members[1].script = [RunError("The game raised KeyError.")]
    with pytest.raises(RunError, match="raised KeyError"):
        team.collect()
    team.runners.close()
    assert has_stopped.wait(60)


def test_a_restart_stops_counting_after_faults_within():
    now, counters = 0, Counters()
    faults = FaultCounter(
        spec_of({"faults": {"max_restarts": 1, "within": 60}}).faults, lambda: now
    )
    for step in (0, 60, 60):
        now += step
        notes = faults.count(Loss("Runner 2 died", 3), counters)
    assert notes == ["Runner 2 died. Restart 1 of the 1 allowed in 1m."]
    now += 59
    with pytest.raises(RunError, match="No restart is left of the 1 allowed in 1m"):
        faults.count(Loss("Runner 2 died", 3), counters)
    assert (counters.restarts, counters.dropped_episodes) == (3, 9)


@pytest.mark.parametrize(("nodes", "restarts"), [("aaa", 1), ("aba", 2), ([None] * 3, 3)])
def test_runners_that_are_lost_with_one_node_cost_one_restart(nodes, restarts):
    faults, counters = FaultCounter(spec_of().faults, lambda: 0), Counters()
    for node in nodes:
        faults.count(Loss("It died", 2, node=node), counters)
    assert (counters.restarts, counters.dropped_episodes) == (restarts, 6)


def test_episodes_end_as_if_runners_had_stepped_in_turn():
    first = Rollout(4, {}, {}, [{"env_steps": 1, "seed": "a"}, {"env_steps": 4, "seed": "c"}])
    second = Rollout(2, {}, {}, [{"env_steps": 2, "seed": "b"}])
    ends = [(each["seed"], each["env_steps"]) for each in episodes_in_order([first, second], 100)]
    assert ends == [("a", 101), ("b", 104), ("c", 106)]


@pytest.mark.parametrize("max_lag", [1, 3])
@pytest.mark.parametrize("count", [1, 3])
def test_runners_go_ahead_of_a_slow_learner_by_max_lag_and_no_further(count, max_lag):
    team = Team(count, {"algorithm.max_lag": max_lag})
    for team.version in range(8):
        versions = {rollout.metrics["version"] for rollout in team.collect(12)}
        assert versions == {max(0, team.version - max_lag)}
        assert team.runners.pipeline["max_policy_lag"] == min(team.version, max_lag)
        for _ in range(count * (1 if team.version else 1 + max_lag)):
            assert team.finished.acquire(timeout=60)
    team.runners.close()
    assert sum(len(member.handouts) for member in team.members) == (8 + max_lag) * count


def test_playing_ahead_meets_the_budget_exactly_despite_a_short_rollout_and_a_death():
    team = Team(2, {"algorithm.max_lag": 2})
    team.members[0].script = [Progress(), DEATH, Progress(True, Rollout(2, {}, {}, []))]
    left = 41
    while left > 0:
        left -= sum(rollout.env_steps for rollout in team.collect(12, left))
    team.runners.close()
    assert left == 0
    assert team.runners.take_faults() == DEATH.faults
