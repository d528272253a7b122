"""Nothing that a run has made is deleted unasked."""

import shutil

import pytest

from harness.store import remote
from harness.store.evaluations import EvaluationFiles, evaluations_in
from harness.store.run_folder import RunFolder
from tests.support import assert_curves_are_whole, fingerprint, lines, summary, weights

BY_STEP = {"checkpoints.every_env_steps": 200, "stop.env_steps": 2000}


def rising(spec, env_steps):
    return env_steps


def kept_steps(folder):
    return list(map(int, RunFolder(folder).checkpoints.names()))


def test_checkpoints_that_were_asked_for_by_step_stay_unless_keep_is_given(simulate):
    often = BY_STEP | {"checkpoints.every": "1s"}
    assert kept_steps(simulate(often).folder) == sorted([*range(200, 2001, 200), 1900])
    assert kept_steps(simulate(often | {"checkpoints.keep": 2}).folder) == [1800, 1900, 2000]


def test_a_finished_runs_last_checkpoint_stays_when_it_is_trained_for_longer(simulate):
    folder = simulate({"checkpoints.every": "1s"}).folder
    simulate({"stop.env_steps": 1000}, None, resume=folder)
    assert kept_steps(folder) == [300, 800, 900, 1000]
    assert not (folder / "superseded").exists()


def test_a_checkpoint_whose_manifest_is_damaged_is_not_pruned(simulate):
    folder = simulate(BY_STEP | {"stop.env_steps": 400}).folder
    (folder / "checkpoints/000000000200/manifest.json").write_text("{")
    simulate({"stop.env_steps": 600}, None, resume=folder)
    assert kept_steps(folder) == [200, 400, 600]


@pytest.mark.parametrize(
    "lose",
    [
        shutil.rmtree,
        lambda checkpoint: (checkpoint / "manifest.json").unlink(),
        lambda checkpoint: (checkpoint / "state.json").write_text("rot"),
    ],
    ids=["removed", "incomplete", "damaged"],
)
def test_going_back_to_an_older_checkpoint_keeps_all_that_came_later(simulate, capsys, lose):
    folder = simulate(BY_STEP, returns=rising).folder
    storage = RunFolder(folder).storage
    storage.child("exports").write("shared.onnx", b"the model")
    for env_steps in (1000, 2000):
        storage.child("videos").write(f"{env_steps:012d}-own.mp4", b"%d" % env_steps)
        EvaluationFiles([folder]).write_results({"env_steps": {"shared": env_steps}})

    for number in ("1", "2"):
        for name in RunFolder(folder).checkpoints.names()[-2:]:
            lose(folder / "checkpoints" / name)
        before = fingerprint(folder)
        logs = {name: lines(folder, name) for name in ("metrics.jsonl", "episodes.jsonl")}
        final = weights(folder)["history"].tolist()
        simulate(spec=None, returns=lambda *_, earned=int(number): earned, resume=folder)

        kept = folder / "superseded" / number
        assert f"is kept in {kept}" in capsys.readouterr().out
        assert weights(kept)["history"].tolist() == final
        assert summary(kept)["env_steps"] == 2000
        for name, records in logs.items():
            assert lines(kept, name) == [each for each in records if each["env_steps"] > 1600]
        still_there = set(fingerprint(folder).values())
        gone = {path.name for path, digest in before.items() if digest not in still_there}
        assert {name for name in gone if not name.startswith("events.")} <= {
            *logs,
            "timers.json",
            "driver.log",
        }
        assert_curves_are_whole(folder, range(100, 2001, 100))
    assert storage.child("videos").names() == ["000000001000-own.mp4"]
    assert [each.data["env_steps"] for each in evaluations_in(folder)] == [{"shared": 1000}]


def test_damaged_best_weights_come_back_from_the_best_checkpoint(simulate):
    def peaked(spec, env_steps):
        return -abs(env_steps - 550)

    folder = simulate(BY_STEP, returns=peaked).folder
    (folder / "policies/shared/best.safetensors").write_bytes(b"rot")
    simulate(spec=None, returns=peaked, resume=folder)
    assert len(weights(folder, which="best")["history"]) == 6


@pytest.mark.system
def test_in_object_storage_what_came_later_is_kept_too(simulate, s3_url, monkeypatch):
    def fetched_anew():
        monkeypatch.setattr(remote, "_root", None)
        monkeypatch.setattr(remote, "known", {})
        return remote.fetch(remote.locate(url), without=())

    url = simulate(BY_STEP | {"stop.env_steps": 400}, returns=rising, results_dir=s3_url).url
    for earned in (1, 2):
        for file in remote.listing(fetched_anew() / "checkpoints" / "000000000400"):
            remote.delete(file)
        fetched_anew()
        simulate(spec=None, returns=lambda *_, earned=earned: earned, resume=url)
    copy = fetched_anew()
    for folder, returns in [("superseded/1", [300, 400]), ("superseded/2", [1, 1]), ("", [2, 2])]:
        assert weights(copy / folder)["history"].tolist() == [100, 200, *returns]
        assert [line["env_steps"] for line in lines(copy / folder)][-2:] == [300, 400]
