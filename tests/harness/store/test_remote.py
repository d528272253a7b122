"""Runs in a real S3 server."""

import random
import tracemalloc

import pytest
from pyarrow import fs

import harness
from harness.runs.setup import resuming
from harness.store import object_server, remote, uploads
from harness.store.run_folder import RunFolder
from tests.support import Command, assert_curves_are_whole, game, summary
from tests.support.servers import free_port, gcs_store

pytestmark = pytest.mark.system


@pytest.fixture
def url(s3_url):
    """Return a place on the S3 server, whose name needs quoting."""
    return f"{s3_url} é"


@pytest.fixture
def elsewhere(monkeypatch):
    """Return a function that forgets the local copies, as if on another machine.

    Given a run's URL, the function downloads that run and returns the new copy.
    """

    def elsewhere(url=None):
        monkeypatch.setattr(remote, "_root", None)
        monkeypatch.setattr(remote, "known", {})
        return url and remote.fetch(remote.locate(url), without=())

    return elsewhere


@pytest.fixture
def gs_url(monkeypatch, tmp_path_factory):
    """Return a place on an emulator of Google Cloud Storage."""
    with gcs_store(tmp_path_factory.mktemp("gcs")) as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield "gs://runs/mine"


def test_every_command_works_from_s3_alone(url, cli, elsewhere, tmp_path):
    assert_every_command_works(url, cli, elsewhere, tmp_path)


def test_every_command_works_from_gcs_alone(gs_url, cli, elsewhere, tmp_path):
    assert_every_command_works(gs_url, cli, elsewhere, tmp_path)


def test_a_pruned_checkpoint_leaves_no_folder_in_the_bucket(url, train):
    options = {"checkpoints": {"keep": 1}}
    train(options, results_dir=url, run_id="a")
    run = train(options | {"stop.env_steps": 600}, results_dir=url, run_id="a", resume=True).folder
    store = object_server._filesystem.__wrapped__("s3", "runs", None)
    stored = store.get_file_info(
        fs.FileSelector(f"{url.removeprefix('s3://')}/quick/a/checkpoints")
    )
    assert sorted(each.base_name for each in stored) == sorted(RunFolder(run).checkpoints.names())


def assert_every_command_works(url, cli, elsewhere, tmp_path):
    run = f"{url}/quick/a"
    train = ["train", "--exp=quick.yaml", "--local", f"--results-dir={url}"]
    steps = [
        [*train, "--run-id=a", "--set=checkpoints={every_env_steps: 100, keep: 1}"],
        [*train, "--resume", "--set=stop.env_steps=400"],
        ["train", "--local", "--resume", run, "--set=stop.env_steps=500"],
        [*train, "--run-id=b", "--init-from", run, "--seeds=2"],
        ["evaluate", run, "--episodes=3"],
        ["export", run],
        ["report", run],
    ]
    for step in steps:
        elsewhere()
        status, out, err = cli(*step)
        assert status == 0, out + err
        assert url in out
        assert "harness-copies" not in out
    copy = elsewhere(run)
    assert_curves_are_whole(copy, range(100, 501, 100))
    assert len(RunFolder(copy).checkpoints.names()) <= 2
    assert "Evaluation" in (copy / "report.html").read_text()
    assert (copy / "exports" / "shared.onnx").exists()
    assert run in (elsewhere(f"{url}/quick/b") / "seed-1" / "spec.yaml").read_text()
    assert harness.load_policy(f"{run}/policies/shared").act({"agent_0": [1, 0, 0, 0]})
    assert not (tmp_path / "results").exists()

    elsewhere()
    assert "already exists" in cli(*train, "--run-id=a")[2]
    assert cli(*train, "--run-id=a", "--force")[0] == 0
    assert [summary(elsewhere(each))["env_steps"] for each in (run, f"{run}.old-1")] == [300, 500]


def test_a_run_has_one_writer_and_outlives_its_machine(url, cli, elsewhere, tmp_path, monkeypatch):
    overrides = game("Faulty", delay=0.01) | {"stop.env_steps": 10**9, "checkpoints.every": 1}
    run = f"{url}/quick/run"
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    # We now watch a lease for 5.5 s, in which the command renews it at least once.
    monkeypatch.setattr(uploads, "_BEAT_SECONDS", 1.5)
    with Command(tmp_path, "--local", "--results-dir", url, overrides=overrides) as command:
        command.until(lambda: RunFolder(elsewhere(run)).checkpoints.latest()[0])
        assert cli("report", run, "--out", tmp_path / "live.html")[0] == 0
        elsewhere()
        assert "Another process is writing" in cli("train", "--local", "--resume", run)[2]
    monkeypatch.setattr(uploads, "_BEAT_SECONDS", 0.2)  # The dead writer renews nothing.
    budget = RunFolder(elsewhere(run)).checkpoints.latest()[0].snapshot.env_steps + 200
    elsewhere()
    assert cli("train", "--local", "--resume", run, f"--set=stop.env_steps={budget}")[0] == 0
    assert_curves_are_whole(elsewhere(run), range(100, budget + 1, 100))


@pytest.mark.parametrize("has_been_stored", [False, True])
def test_an_upload_that_is_cut_off_anywhere_leaves_a_run_to_resume(
    url, train, monkeypatch, tmp_path, has_been_stored
):
    options = {"checkpoints": {"every_env_steps": 100, "keep": 1}}
    if has_been_stored:
        train(options, results_dir=url, run_id="a")
    with monkeypatch.context() as offline:
        offline.setattr(uploads, "upload", lambda *_, **__: None)
        options["stop.env_steps"] = 600
        folder = train(options, results_dir=url, run_id="a", resume=has_been_stored).folder
    stored = {path: remote.get(path) for path in remote.listing(folder)}
    states = []

    def note(path, content=None):
        stored[path] = content
        states.append({path: content for path, content in stored.items() if content is not None})

    with monkeypatch.context() as watched:
        watched.setattr(remote, "put", note)
        watched.setattr(remote, "delete", note)
        uploads.upload(folder)
    reached = []
    for number, state in enumerate(states):
        copy = RunFolder(tmp_path / f"copy-{number}")
        for path, content in state.items():
            copy.storage.write(str(path.relative_to(folder)), content)
        checkpoint, _ = resuming.starting_point(copy)
        reached.append(checkpoint.snapshot.env_steps if checkpoint else 0)
        logged = [0, *(line["env_steps"] for line in copy.records("metrics.jsonl"))][-1]
        assert copy.summary().get("env_steps", 0) <= reached[-1] <= logged
    assert reached == sorted(reached)
    assert reached[0] == (300 if has_been_stored else 0)
    assert reached[-1] == 600


def test_work_that_cannot_be_uploaded_is_kept(url, cli, elsewhere, monkeypatch):
    put = remote.put

    def refuse_arrays(path, content):
        if path.suffix == ".safetensors":
            raise OSError("quota exceeded")
        put(path, content)

    elsewhere()
    monkeypatch.setattr(remote, "put", refuse_arrays)
    monkeypatch.setattr(remote, "_is_kept", False)
    status, _, err = cli("train", "--exp=quick.yaml", "--local", "--results-dir", url, "--run-id=a")
    remote.drop_copies()
    assert status == 1, err
    assert "quota exceeded" in err
    assert str(remote._root) in err
    assert summary(remote.locate(f"{url}/quick/a"))["env_steps"] == 300


@pytest.mark.parametrize(
    ("place", "explanation"),
    [
        ("s3://key:secret@runs/a", "cannot hold keys"),
        ("ftp://runs/a", "is not a place for runs"),
        ("s3://runs/../a", "is not a place for runs"),
        ("s3://runs/a", "Cannot reach s3://runs/a"),
    ],
)
def test_storage_is_checked_before_training(url, cli, monkeypatch, place, explanation):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    status, _, err = cli("train", "--exp=quick.yaml", "--local", "--results-dir", place)
    assert status == 2, err
    assert explanation in err
    assert "secret@" not in err


def test_a_large_file_goes_up_and_down_without_being_held_in_memory(url, elsewhere):
    folder = remote.locate(url)
    folder.mkdir(parents=True)
    content = random.Random(0).randbytes(40 * 2**20)
    (folder / "large").write_bytes(content)
    tracemalloc.start()
    try:
        uploads.upload(folder)
        copy = elsewhere(url)
        most = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert copy != folder and (copy / "large").read_bytes() == content
    assert most < 2**20
