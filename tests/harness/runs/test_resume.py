"""A resumed run goes on from its last checkpoint, or is refused and left as it is."""

import shutil

import pytest
import yaml

import harness
from harness.store.run_folder import RunFolder
from harness.store.storage import Storage
from tests.games import Spy
from tests.support import (
    QUICK,
    assert_curves_are_whole,
    fingerprint,
    last_checkpoint,
    lines,
    same_arrays,
    score,
    summary,
    weights,
)
from tests.support.stored_runs import copy_stored


@pytest.fixture
def finished(tmp_path):
    """A run that has finished at 1,000 env steps."""
    return copy_stored(tmp_path / "stored" / "run")


def test_resuming_restores_everything_and_trains_on(train):
    overrides = {
        "network.normalize": True,
        "algorithm.learning_rate": {"start": 0.006, "end": 0.001, "over": 1000},
        "curriculum": [{"name": "a", "until": {"env_steps": 200}}, {"name": "b"}],
        "callbacks": "tests.games:Spy",
    }
    first = train(overrides)
    before = last_checkpoint(first.folder).policies["shared"]
    Spy.calls.clear()
    second = train({"stop.env_steps": 400}, resume=True)

    on_runners = [value for hook, value in Spy.calls if hook == "start"]
    assert [version for version, _ in on_runners] == [3] * 10
    assert all(same_arrays(held, before.weights) for _, held in on_runners)
    after = last_checkpoint(second.folder).policies["shared"]
    assert before.optimizer["value_head.bias/step"] == 24
    assert after.optimizer["value_head.bias/step"] == 32
    assert after.weights["normalizer.count"] == 800
    update = lines(second.folder)[-1]
    assert update["policies"]["shared"]["schedules"]["learning_rate"] == pytest.approx(0.0045)
    assert (update["iterations"], update["episodes"], update["lesson"]) == (4, 40, "b")
    assert update["seconds"] == pytest.approx(first.seconds + update["update_seconds"]["total"])
    assert_curves_are_whole(second.folder, [100, 200, 300, 400])
    assert len({episode["seed"] for episode in lines(second.folder, "episodes.jsonl")}) == 40


@pytest.mark.learning
def test_a_resumed_run_learns_the_game(train):
    train({"network.normalize": True})
    result = train({"stop.env_steps": 2000}, resume=True)
    assert score(result.policies["shared"], "envs.probes:Identity") == 10


def test_a_finished_run_says_that_it_is_done_and_is_left_alone(train, capsys):
    folder = train().folder
    before = fingerprint(folder)
    assert train(resume=True).status == "finished"
    assert "already done" in capsys.readouterr().out
    assert fingerprint(folder) == before


@pytest.mark.parametrize("shape", [{}, {"seeds": 2}, {"phases": [{"name": "a"}, {"name": "b"}]}])
def test_a_resume_replaces_a_report_only_after_more_training(train, shape):
    first = train({"report": True, "stop.env_steps": 100}, QUICK | shape)

    def report_after(overrides=None):
        return train(overrides, None, resume=first.folder).report.read_text()

    first.report.write_text("the user's own")
    assert report_after() == "the user's own"
    assert "<html" in report_after({"stop.env_steps": 200})
    first.report.unlink()
    assert "<html" in report_after()


def test_a_schedule_keeps_its_length_when_the_budget_grows(train, capsys):
    train({"algorithm.learning_rate": {"start": 0.01, "end": 0}})
    result = train({"stop.env_steps": 400}, resume=True)
    assert lines(result.folder)[-1]["policies"]["shared"]["schedules"]["learning_rate"] == 0
    assert "learning_rate has reached 0" in capsys.readouterr().err


def test_edits_to_the_spec_file_count_and_earlier_flags_stay(simulate, tmp_path, capsys):
    path = tmp_path / "mine.yaml"
    path.write_text(yaml.safe_dump(QUICK))
    simulate({"algorithm.entropy": 0.5}, spec=path)
    path.write_text(yaml.safe_dump({**QUICK, "stop": {"env_steps": "0.4k"}}))
    result = simulate(spec=path, resume=True)
    assert "stop.env_steps changes from 300 to 400" in capsys.readouterr().out
    assert result.env_steps == 400
    assert yaml.safe_load((result.folder / "spec.yaml").read_text())["algorithm"]["entropy"] == 0.5


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("network.hidden", [8]),
        ("seed", 5),
        ("env.args.players", 3),
        ("policies.sharing", "independent"),
        ("init_from.run", "x"),
    ],
)
def test_a_change_that_cannot_be_honoured_is_refused_by_name(train, finished, key, value):
    before = fingerprint(finished)
    with pytest.raises(harness.InputError, match=f"{key}: cannot change"):
        train({key: value, "stop.env_steps": 1100}, spec=None, resume=finished)
    assert fingerprint(finished) == before


def test_resume_takes_the_named_run_or_else_the_latest(simulate):
    older, newer = (simulate(run_id=name).folder for name in "za")
    assert simulate(resume=True).folder == newer
    assert simulate(resume=True, run_id="z").folder == older
    assert simulate(spec=None, resume="z").folder == older
    assert simulate(spec=older / "spec.yaml", resume=True).folder == older
    with pytest.raises(harness.InputError, match="no run 'y' to resume"):
        simulate(resume="y")
    with pytest.raises(harness.InputError, match="never overwritten"):
        simulate(run_id="z")


def test_a_copied_folder_resumes_by_itself(simulate, tmp_path):
    original = simulate().folder
    before = fingerprint(original)
    copy = shutil.copytree(original, tmp_path / "else where" / "café")
    simulate({"stop.env_steps": 400}, spec=None, resume=copy)
    assert_curves_are_whole(copy, [100, 200, 300, 400])
    assert fingerprint(original) == before


def test_a_run_has_one_writer(train, finished):
    with RunFolder(finished).locked(), pytest.raises(harness.InputError, match="Another process"):
        train(spec=None, resume=finished)


def test_logs_are_trimmed_to_the_last_whole_checkpoint(train, capsys):
    folder = train({"checkpoints.every_env_steps": 100}).folder
    dropped = {e["seed"] for e in lines(folder, "episodes.jsonl") if e["env_steps"] > 200}
    (folder / "checkpoints/000000000300/shared.safetensors").write_bytes(b"rot")
    with (folder / "metrics.jsonl").open("a") as log:
        log.write('{"format_version": 1, "env_st')
    train(resume=True)
    assert "000000000300 is damaged: shared.safetensors" in capsys.readouterr().err
    assert_curves_are_whole(folder, [100, 200, 300])
    assert not dropped & {episode["seed"] for episode in lines(folder, "episodes.jsonl")}


def test_with_no_whole_checkpoint_nothing_is_overwritten(train, finished):
    for state in finished.glob("checkpoints/*/state.json"):
        state.write_text("{}")
    before = fingerprint(finished)
    with pytest.raises(harness.InputError, match="--init-from"):
        train(spec=None, resume=finished)
    assert fingerprint(finished) == before


@pytest.mark.system
def test_a_kill_between_any_two_writes_costs_at_most_one_interval(train, tmp_path, monkeypatch):
    """Each state that the folder passes through is copied, and resumed."""
    folder = tmp_path / "quick" / "run"
    copies = []

    def copying(write):
        def then_copy(*arguments):
            write(*arguments)
            if folder.exists():
                copies.append(shutil.copytree(folder, tmp_path / "killed" / str(len(copies))))

        return then_copy

    small = {"checkpoints.keep": 1, "algorithm.env_steps_per_update": 20, "stop.env_steps": 40}
    with monkeypatch.context() as patch:
        for method in ("write", "append", "remove", "rename", "truncate"):
            patch.setattr(Storage, method, copying(getattr(Storage, method)))
        train(small | {"checkpoints.every_env_steps": 20}, run_id="run")
    assert len(copies) > 25
    for copy in copies:
        updates = lines(copy) if (copy / "metrics.jsonl").exists() else []
        logged = updates[-1]["env_steps"] if updates else 0
        checkpoint, _ = RunFolder(copy).checkpoints.latest()
        assert logged - (checkpoint.snapshot.env_steps if checkpoint else 0) <= 20
        assert train(spec=None, resume=copy).status == summary(copy)["status"] == "finished"
        assert_curves_are_whole(copy, [20, 40])
        assert same_arrays(weights(copy), last_checkpoint(copy).policies["shared"].weights)


def test_every_stored_file_has_a_format_version(train):
    folder = train({"stop.env_steps": 20}).folder
    stored = [
        p for p in folder.rglob("*") if p.suffix in (".json", ".jsonl", ".yaml", ".safetensors")
    ]
    assert len(stored) >= 13
    assert [path.name for path in stored if b"format_version" not in path.read_bytes()] == []


@pytest.mark.parametrize(
    "name", ["summary.json", "metrics.jsonl", "spec.yaml", "policies/shared/policy.json"]
)
def test_a_newer_format_is_refused(train, finished, name):
    text = (finished / name).read_text()
    (finished / name).write_text(
        text.replace('version": 1', 'version": 7').replace("version: 1", "version: 7")
    )
    before = fingerprint(finished)
    with pytest.raises(harness.InputError, match=r"7.*Upgrade marl-harness"):
        train({"stop.env_steps": 1100}, spec=None, resume=finished)
    assert fingerprint(finished) == before
