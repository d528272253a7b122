"""A spec as the trainable of a user's own Tuner."""

from pathlib import Path

import pytest
from ray import tune

import harness
from tests.support import QUICK, lines, same_arrays, summary, weights


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Return a function that makes a trial in this process, as Tune does in an actor."""
    monkeypatch.setattr(tune.Trainable, "_setup_logdir", lambda self: None)
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    kind = harness.trainable(QUICK, report_every=200, results_dir=tmp_path)
    return lambda config: kind({"stop": {"env_steps": 500}, **config})


def test_a_trial_reports_and_goes_on_after_a_pause_as_a_resumed_run_does(make, train, tmp_path):
    trial = make({"algorithm": {"entropy": 0.1}})
    first = trial.train()
    trial.save(str(tmp_path / "paused"))
    trial.stop()
    trial = make({"algorithm": {"entropy": 0.1}})
    trial.restore(str(tmp_path / "paused"))
    reports = [first, trial.train(), trial.train()]
    trial.stop()
    assert [(each["env_steps"], each["done"]) for each in reports] == [
        (200, False),
        (400, False),
        (500, True),
    ]
    (folder,) = {Path(each["run_folder"]) for each in reports}
    begun = train({"algorithm.entropy": 0.1, "stop.env_steps": 200})
    alone = train({"stop.env_steps": 500}, None, resume=begun.folder)
    assert same_arrays(weights(folder), weights(alone.folder))
    assert reports[-1]["return_per_capita"] == alone.return_per_capita
    assert "policies/shared/policy_loss" in first


def test_a_trial_takes_over_anothers_state_with_its_own_config(make, tmp_path):
    good, poor = make({}), make({"algorithm.learning_rate": 0})
    good.train()
    good.save(str(tmp_path / "good"))
    donor = weights(tmp_path / "good" / "run")
    good.train()
    good.stop()
    poor.restore(str(tmp_path / "good"))
    report = poor.train()
    poor.stop()
    folder = Path(report["run_folder"])
    assert (report["env_steps"], summary(folder)["stop_criterion"]) == (400, "scheduler")
    assert same_arrays(weights(folder), donor)
    assert len(list(folder.parent.iterdir())) == 2


def test_bad_input_is_refused(make):
    with pytest.raises(harness.InputError, match=r"algorithm\.entropi: unknown key"):
        make({"algorithm.entropi": 1}).train()
    with pytest.raises(harness.InputError, match="A trial is one run"):
        harness.trainable(QUICK | {"seeds": 2})
    with pytest.raises(harness.InputError, match="report_every"):
        harness.trainable(QUICK, report_every=0)


@pytest.mark.system
@pytest.mark.usefixtures("private_ray")
def test_the_users_searcher_and_scheduler_decide(tmp_path):
    from ray.tune.search.optuna import OptunaSearch

    key, stop = "algorithm.learning_rate", {"stop.env_steps": 900}
    tuner = tune.Tuner(
        harness.trainable(QUICK, overrides=stop, report_every=300, results_dir=tmp_path),
        param_space={key: tune.uniform(0, 0.02)},
        tune_config=tune.TuneConfig(
            metric="return_per_capita",
            mode="max",
            search_alg=OptunaSearch(points_to_evaluate=[{key: 0.02}, {key: 0.0}]),
            scheduler=tune.schedulers.ASHAScheduler("env_steps", max_t=10**6, grace_period=600),
            num_samples=2,
            max_concurrent_trials=1,
        ),
        run_config=tune.RunConfig(storage_path=str(tmp_path / "tune"), verbose=0),
    )
    results = tuner.fit()
    assert results.get_best_result().config == {key: 0.02}
    folders = [Path(each.metrics["run_folder"]) for each in results]
    assert [lines(each)[-1]["env_steps"] for each in folders] == [900, 600]
    assert [summary(each)["status"] for each in folders] == ["finished", "interrupted"]
