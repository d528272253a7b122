"""Runs in a real S3 server."""

import random
import tracemalloc

import pytest
from pyarrow import fs

import harness
from envs import scratch
from harness.errors import InputError
from harness.runs.setup import resuming
from harness.runs.setup.finding import find_run
from harness.runs.setup.request import Request
from harness.spec import sources
from harness.store import object_server, parts, remote, uploads
from harness.store.run_folder import RunFolder
from harness.store.storage import StorageError
from tests.support import QUICK, Command, assert_curves_are_whole, game, summary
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
    monkeypatch.setattr(uploads, "_PATIENT_SECONDS", 0)
    monkeypatch.setattr(uploads, "_behind", set())
    monkeypatch.setattr(scratch, "_locks", {})
    status, _, err = cli("train", "--exp=quick.yaml", "--local", "--results-dir", url, "--run-id=a")
    scratch.remove_all()
    assert status == 1, err
    assert "quota exceeded" in err
    assert str(remote._root) in err
    assert summary(remote.locate(f"{url}/quick/a"))["env_steps"] == 300
    scratch.remove(remote._root)


def test_a_run_that_ends_while_the_store_is_away_waits_for_it(url, cli, elsewhere, monkeypatch):
    upload, finish, refused = uploads.upload, uploads.Uploader.finish, []

    def away(*arguments):
        if len(refused) < 4:
            refused.extend(refused[:1])
            raise StorageError("It is away.")
        upload(*arguments)

    def finish_and_count(*arguments):
        refused.append(True)
        finish(*arguments)

    monkeypatch.setattr(uploads, "upload", away)
    monkeypatch.setattr(uploads.Uploader, "finish", finish_and_count)
    monkeypatch.setattr(uploads, "_RETRY_SECONDS", 0)
    status, _, err = cli("train", "--exp=quick.yaml", "--local", "--results-dir", url, "--run-id=a")
    assert status == 0, err
    assert "The last upload is tried again for 10 minutes" in err
    assert remote._root not in scratch._kept
    assert summary(elsewhere(f"{url}/quick/a"))["status"] == "finished"


def stored_copy(run, target):
    """Copy a run's objects as they are, as `aws s3 sync` does, and return the copy."""
    for path in remote.listing(run):
        remote.get_file(path, target / path.relative_to(run))
    return target


@pytest.mark.parametrize("store", ["url", "gs_url"])
def test_a_growing_log_is_sent_a_few_times_in_all_and_always_reads_back(
    store, request, elsewhere, monkeypatch, tmp_path
):
    url, draw, sent, put_file = (
        request.getfixturevalue(store),
        random.Random(0),
        [],
        remote.put_file,
    )

    def counted(path, file, start, end):
        sent.append(end - start)
        put_file(path, file, start, end)

    def assert_stored():
        uploads.upload(run.path)
        with monkeypatch.context() as reader:
            reader.setattr(remote, "_root", None)
            copy = remote.fetch(remote.locate(url), without=())
        assert (copy / log.name).read_bytes() == log.read_bytes()
        assert not parts.folder_of(copy / log.name).exists()

    monkeypatch.setattr(remote, "put_file", counted)
    monkeypatch.setattr(uploads, "_SMALL_LOG_BYTES", 0)
    run = RunFolder(remote.locate(url))
    log = run.path / "episodes.jsonl"
    run.storage.write("spec.yaml", b"")
    run.write_json("summary.json", {"status": "running"})
    for step in range(28):
        run.storage.append(log.name, draw.randbytes(5000))
        assert_stored() if step % 9 == 0 else uploads.upload(run.path)
    assert sum(sent) < 2.5 * log.stat().st_size  # Sent whole each time, it would be 14.5 times.
    by_hand = stored_copy(run.path, tmp_path / "by hand")
    assert (by_hand / log.name).stat().st_size < log.stat().st_size
    parts.join_all(by_hand)
    assert (by_hand / log.name).read_bytes() == log.read_bytes()

    # Another machine resumes, goes back, and is further on than before by its next upload.
    run = RunFolder(elsewhere(url))
    log = run.path / log.name
    for cut in (20_000, 0, 1000, 0):
        run.storage.truncate(log.name, log.stat().st_size - cut)
        run.storage.append(log.name, draw.randbytes(cut + 5000))
        assert_stored()
    run.write_json("summary.json", {"status": "finished"})
    uploads.upload(run.path)
    assert [path.name for path in remote.listing(run.path) if parts.log_of(path)] == []
    assert remote.get(log) == log.read_bytes()

    # A run that takes the name, and whose log begins alike, has nothing to add to.
    remote.move(run.path, run.path.with_name(f"{run.path.name}.old-1"))
    run.write_json("summary.json", {"status": "running"})
    run.storage.append(log.name, b"more")
    assert_stored()


def test_a_run_that_was_copied_with_its_logs_in_parts_resumes_whole(train):
    run = train().folder
    log = run / "metrics.jsonl"
    first, *others = log.read_bytes().splitlines(keepends=True)
    part = parts.after(log, len(first))
    part.parent.mkdir()
    part.write_bytes(b"".join(others))
    log.write_bytes(first)
    train({"stop.env_steps": 400}, spec=None, resume=run)
    assert_curves_are_whole(run, range(100, 401, 100))
    assert not part.parent.exists()


def test_finding_a_run_on_s3_lists_no_runs_files(url, train, elsewhere, monkeypatch):
    train(results_dir=url, run_id="a")
    monkeypatch.setattr(remote, "listing", None)
    for resume, source in [(True, sources.find(QUICK)), ("a", None)]:
        elsewhere()
        found = find_run(Request(None, results_dir=url, resume=resume), source)
        assert remote.url_of(found.path) == f"{url}/quick/a"
    with pytest.raises(InputError, match=r"no run 'aa' to resume .* from: a"):
        find_run(Request(None, results_dir=url, resume="aa"), None)
    monkeypatch.setattr(object_server, "listing", None)
    store, key = object_server._filesystem.__wrapped__("s3", "runs", None), url.partition("://")[2]
    assert object_server.folders(store, key) == [f"{key}/quick"]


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
