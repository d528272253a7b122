"""Several equal workers, as threads of the test's process, and what they report to the driver."""

import signal

import pytest
from ray.rllib.callbacks.callbacks import RLlibCallback

import harness
from envs.probes import Identity
from harness.data.job import LearnerLostError
from harness.data.trial_result import INTERRUPTED, TrialResult
from harness.runs.output.attempt import Attempt
from harness.store.run_folder import RunFolder
from harness.training import ledger
from harness.training.rllib import learner_group
from harness.training.rllib.learner import Failure
from harness.training.worker import Worker
from tests.support import (
    Command,
    assert_curves_are_whole,
    last_checkpoint,
    lines,
    same_arrays,
    scored_game,
    summary,
    weights,
)
from tests.support.unity import two_behaviours, unity_spec

TWO = {"resources.learners": 2}
SMALL = {"algorithm.env_steps_per_update": 20, "algorithm.epochs": 1}
# These differ from run to run.
TIMED = ("seconds", "update_seconds", "evaluation_seconds")
TIMED += ("env_steps_per_second", "agent_steps_per_second")


@pytest.fixture
def reports(monkeypatch):
    """A function that makes reports come after every update, or only when one must.

    It returns a list that gets the number of updates in each.
    """
    sizes, receive = [], Attempt.receive

    def count(attempt, result):
        sizes.append(len(result.updates))
        receive(attempt, result)

    def reports(seldom):
        monkeypatch.setattr(ledger, "REPORT_SECONDS", 1e9 if seldom else 0)
        monkeypatch.setattr(ledger, "_REPORTED_SHARE", 1e-9)
        sizes.clear()
        return sizes

    monkeypatch.setattr(Attempt, "receive", count)
    return reports


def untimed(run):
    return [{k: v for k, v in line.items() if k not in TIMED} for line in lines(run)]


def assert_equal_runs(first, second):
    assert untimed(first) == untimed(second)
    assert lines(first, "episodes.jsonl") == lines(second, "episodes.jsonl")
    for which in ("latest", "best"):
        assert same_arrays(weights(first, which=which), weights(second, which=which))


def test_the_games_do_not_depend_on_the_number_of_workers(train):
    settings = {"resources.runners": 3, "algorithm.learning_rate": 0, "stop.env_steps": 250}
    runs = [train(settings | {"resources.learners": count}).folder for count in (1, 2, 3)]
    for run in runs:
        assert_curves_are_whole(run, [100, 200, 250])
        assert lines(run, "episodes.jsonl") == lines(runs[0], "episodes.jsonl")


def test_callbacks_reach_every_learner_and_every_runner(train):
    settings = TWO | {"resources.runners": 3, "callbacks": "tests.games:Agreement"}
    checks = [line["custom"] for line in lines(train(settings).folder)[1:]]
    assert {(c["learner_count"], c["learner_gap"], c["runners"]) for c in checks} == {(2, 0, 3)}
    assert min(check["change"] for check in checks) > 0


class Peak(Identity):
    """Pays more in each of its first 20 episodes, and from then on far less."""

    episodes = 0

    def reset(self, **options):
        self.episodes += 1
        return super().reset(**options)

    def step(self, action_dict):
        observations, rewards, *rest = super().step(action_dict)
        pay = self.episodes if self.episodes <= 20 else -100
        return observations, {agent: own + pay for agent, own in rewards.items()}, *rest


@pytest.mark.parametrize("learners", [1, 2])
def test_nothing_that_is_stored_depends_on_when_reports_come(train, reports, learners):
    lessons = [{"name": "first", "until": {"env_steps": 60}}, {"name": "second"}]
    settings = SMALL | {"resources.learners": learners, "curriculum": lessons}
    settings |= {"checkpoints.every_env_steps": 250, "stop.env_steps": 800}
    settings |= {"evaluation": {"every_env_steps": 330, "episodes": 1}}
    settings["env"] = {"factory": f"{__name__}:Peak"}
    sizes = reports(seldom=False)
    often = train(settings).folder
    assert max(sizes) == 1
    reports(seldom=True)
    seldom = train(settings).folder
    assert [size for size in sizes if size] == [13, 4, 8, 8, 5, 2]
    assert_equal_runs(often, seldom)
    assert [line["env_steps"] for line in lines(seldom) if "evaluation" in line] == [340, 660, 800]
    assert list(map(int, RunFolder(seldom).checkpoints.names())) == [260, 500, 760, 800]
    assert RunFolder(seldom).policy("shared").read_weights("best").notes["env_steps"] == 400


def test_only_the_first_updates_are_reported_before_their_time(train, reports, monkeypatch):
    sizes = reports(seldom=True)
    monkeypatch.setattr(ledger, "_REPORTED_SHARE", 10)
    monkeypatch.setattr(ledger, "_EARLY_ENV_STEPS", 50)
    train(SMALL | {"stop.env_steps": 200, "checkpoints.every": 1e9})
    assert [size for size in sizes if size] == [1, 1, 1, 7]


@pytest.mark.parametrize("name", ["asha", "pbt"])
def test_a_scheduler_decides_on_the_same_update_whenever_reports_come(train, reports, name):
    """No episode has ended at ASHA's first rung, so it asks again after each update."""
    sweep = {"parameters": {"env.parameters.wage": [5, 1]}}
    sweep["scheduler"] = {"name": name, "env_steps": 30 if name == "asha" else 130}
    settings = SMALL | scored_game("Wage", length=25) | {"sweep": sweep}
    runs = []
    for seldom in (False, True):
        sizes = reports(seldom)
        runs.append([run.folder for run in train(settings).runs])
    assert max(sizes) > 1
    for often, seldom in zip(*runs, strict=True):
        assert_equal_runs(often, seldom)
    assert summary(runs[1][1])["env_steps"] == (60 if name == "asha" else 300)


@pytest.mark.usefixtures("default_signals")
@pytest.mark.parametrize("learners", [1, 2])
def test_ctrl_c_loses_none_of_the_updates_since_the_last_report(
    train, reports, monkeypatch, tmp_path, learners
):
    reports(seldom=True)
    update = Worker.update

    def update_and_interrupt(worker, judged_at):
        if (done := update(worker, judged_at)).env_steps == 100:
            signal.raise_signal(signal.SIGINT)
        return done

    monkeypatch.setattr(Worker, "update", update_and_interrupt)
    monkeypatch.setattr("harness.training.worker._FINISHING_SECONDS", 1e9)
    with pytest.raises(KeyboardInterrupt):
        train(SMALL | {"resources.learners": learners}, run_id="run")
    run = tmp_path / "quick" / "run"
    assert_curves_are_whole(run, range(20, 121, 20))
    assert last_checkpoint(run).env_steps == 120


class FailsInTheSecondRunner(RLlibCallback):
    def on_sample_end(self, *, env_runner, samples, **kwargs):
        version = samples.fragments["shared"].steps["weight_version"][0]
        assert (env_runner.worker_index, version) != (2, 7)


def test_one_workers_failure_gives_its_cause_and_logs_that_end_with_the_checkpoint(train, reports):
    reports(seldom=True)
    settings = SMALL | TWO | {"checkpoints.every_env_steps": 100}
    with pytest.raises(harness.RunError, match="on_sample_end raised AssertionError") as failure:
        train(settings | {"callbacks": f"{__name__}:FailsInTheSecondRunner"})
    run = failure.value.result.folder
    assert_curves_are_whole(run, range(20, 101, 20))
    assert last_checkpoint(run).env_steps == summary(run)["env_steps"] == 100


class FailsAfterTheFifthUpdate(RLlibCallback):
    def on_train_result(self, *, result, **kwargs):
        assert result["training_iteration"] < 5


def test_a_failure_between_updates_loses_none(train, reports):
    reports(seldom=True)
    with pytest.raises(harness.RunError, match="AssertionError") as failure:
        train(SMALL | TWO | {"callbacks": f"{__name__}:FailsAfterTheFifthUpdate"})
    assert last_checkpoint(failure.value.result.folder).env_steps == 100


class Brittle(Identity):
    """Raises on its 75th step. So each of two workers needs two restarts for 400 env steps."""

    age = 0

    def step(self, action_dict):
        self.age += 1
        if self.age == 75:
            raise OSError("worn out")
        return super().step(action_dict)


def test_all_workers_share_one_budget_of_restarts(train):
    settings = TWO | {"env": {"factory": f"{__name__}:Brittle"}, "stop.env_steps": 400}
    with pytest.raises(harness.RunError, match=r"runner 2\. No restart is left") as failure:
        train(settings)
    assert summary(failure.value.result.folder)["restarts"] == 3


@pytest.mark.parametrize("algorithm", ["ppo", "appo"])
def test_a_behaviour_that_only_one_workers_game_has_shown_is_trained_by_all(
    train, tmp_path, algorithm
):
    """The first runner takes two steps in each round, and the second only one."""
    spec = unity_spec(two_behaviours(tmp_path, late_at=4), {"Early": 100, "Late": 12})
    spec["algorithm"] = {"name": algorithm, "env_steps_per_update": 3, "minibatch_size": 100}
    settings = TWO | {"callbacks": "tests.method_games:LearnersAgree"}
    run = train(settings, spec).folder
    assert {line["custom"]["gap"] for line in lines(run)[1:]} == {0}
    assert last_checkpoint(run).policies["Late"].optimizer


@pytest.mark.parametrize("order", [1, -1])
def test_the_cause_is_reported_whichever_worker_answers_first(order):
    lost, cause = (
        Failure(TrialResult(), is_secondary=True),
        Failure(TrialResult(outcome=INTERRUPTED)),
    )
    with pytest.raises(learner_group.WorkerFailedError) as raised:
        learner_group._checked([lost, cause][::order])
    assert raised.value.result is cause.result
    with pytest.raises(LearnerLostError, match="A learner died"):
        learner_group._checked([lost, "a result"][::order])


class FailsWhileWatching(RLlibCallback):
    def on_episode_start(self, **_):
        raise ValueError("its own fault")

    def on_train_result(self, **_):
        pass


def test_a_workers_failure_keeps_its_cause_under_a_callback_for_each_update(train):
    with pytest.raises(harness.RunError, match="on_episode_start raised ValueError: its own fault"):
        train({"callbacks": f"{__name__}:FailsWhileWatching"})


@pytest.mark.system
def test_a_callback_that_only_python_path_leads_to_is_found_under_ray(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "watching.py").write_text(
        "from ray.rllib.callbacks.callbacks import RLlibCallback\n"
        "class Watch(RLlibCallback):\n"
        "    def on_train_result(self, **_): pass\n"
    )
    overrides = {"python_path": [str(tmp_path / "mine")], "callbacks": "watching:Watch"}
    with Command(tmp_path, "--num-workers=0", overrides=overrides) as command:
        assert command.finish() == 0, command.output
