"""A real Ray cluster on loopback, with a token, whose nodes have no checkout."""

import json
import re
import shlex

import pytest
import yaml

from harness.commands import job_entry
from harness.store import remote
from harness.store.run_folder import RunFolder
from tests.servers import TOKEN, Cluster, answering, free_port, s3_store
from tests.support import QUICK, ROOT, Command, assert_curves_are_whole, lines, summary

OWN_GAME = """
import time
import helper
from envs.probes import Identity

class Game(Identity):
    def step(self, actions):
        time.sleep(helper.PAUSE)
        return super().step(actions)
"""


@pytest.fixture
def store(monkeypatch):
    with s3_store() as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield variables


@pytest.fixture
def cluster(store, monkeypatch):
    with Cluster(store) as cluster:
        cluster.start_head(cpus=2)
        for name, value in cluster.token.items():
            monkeypatch.setenv(name, value)
        yield cluster


@pytest.fixture
def own_spec(tmp_path):
    folder = tmp_path / "my project"
    folder.mkdir()
    (folder / "game.py").write_text(OWN_GAME)
    (folder / "helper.py").write_text("PAUSE = 0.003")
    spec = {key: value for key, value in QUICK.items() if key != "python_path"}
    (folder / "mine.yaml").write_text(yaml.safe_dump(spec | {"env": "game:Game"}))
    return folder / "mine.yaml"


def run(folder, name, *flags):
    with Command(folder, *flags, name=name) as command:
        return command.finish(), command.output


@pytest.mark.system
def test_a_job_outlives_a_node_is_saved_when_stopped_and_resumes(
    cluster, own_spec, tmp_path, monkeypatch
):
    monkeypatch.setenv("WANDB_API_KEY", "a-wandb-secret")
    submit = ["--address", cluster.url]
    train = ["--exp", own_spec, "--results-dir", "s3://runs/r", "--run-id", "a", "--wandb"]
    train += ["--num-workers", 3, "--set", "stop.env_steps=1e9", "--set", "faults.max_restarts=1"]
    with Command(tmp_path, *submit, "--", *train, name="submit") as job:
        job.until(lambda: "asks for 4 CPU, but Ray has 2. Waiting" in job.output)
        worker = cluster.add_node(cpus=2)
        job.until(
            lambda: "The runners are on 2 nodes" in job.output and "env steps/s" in job.output
        )
        worker.kill()
        job.until(lambda: "env steps/s" in job.output.partition("The runners are on 1 node.")[2])
        name = re.search(r"Submitted the job (\S+)\.", job.output)[1]
        status, output = run(tmp_path, "submit", *submit, "--stop", name)
        assert (status, job.finish()) == (0, 143)
    assert "It is saved at" in output
    copy = remote.fetch(remote.locate("s3://runs/r/quick/a"), without=())
    stopped = summary(copy)
    assert (stopped["status"], stopped["restarts"], stopped["dropped_episodes"]) == (
        "interrupted",
        1,
        2,
    )
    assert (
        RunFolder(copy).checkpoints.latest()[0].snapshot.env_steps == lines(copy)[-1]["env_steps"]
    )
    assert list(copy.glob("wandb/offline-run-*/*.wandb"))
    assert not re.search(f"secret|{TOKEN}", cluster.jobs_answer() + job.output)

    budget = stopped["env_steps"] + 200
    printed = shlex.split(re.search(r"harness.submit (.*)", job.output)[1])
    more = ["--num-workers", 1, f"--set=stop.env_steps={budget}", "--wandb=false"]
    status, output = run(tmp_path, "submit", *printed, *more)
    assert status == 0, output
    monkeypatch.setattr(remote, "_root", None)
    copy = remote.fetch(remote.locate("s3://runs/r/quick/a"), without=())
    assert_curves_are_whole(copy, range(100, budget + 1, 100))
    assert re.findall(r"stopped|succeeded", run(tmp_path, "submit", *submit, "--list")[1]) == [
        "stopped",
        "succeeded",
    ]


@pytest.mark.system
def test_melting_pot_is_shipped_and_what_cannot_work_is_refused(cluster, tmp_path, monkeypatch):
    submit = ["submit", "--address", cluster.url]
    coins = ["--exp", "coins", "--num-workers", 1, "--set", "stop.env_steps=200"]
    status, output = run(tmp_path, *submit, "--detach", "--", *coins, "--results-dir", tmp_path)
    name = re.search(r"--follow (\S+)", output)[1]
    status, output = run(tmp_path, *submit, "--follow", name)
    assert status == 0, output
    assert [summary(each)["env_steps"] for each in tmp_path.glob("coins/*")] == [200]
    assert "succeeded" in run(tmp_path, *submit, "--show", name)[1]

    code = json.dumps({"py_modules": [str(ROOT / "harness"), str(ROOT / "envs")]})
    plain = ["--address", cluster.url, "--runtime-env-json", code, "--working-dir", ROOT / "docs"]
    probe = ["--exp", "envs.probes:Identity", "--set", "stop.env_steps=10", "--num-workers", "0"]
    entry = ["job", "submit", *plain, "--", "python", "-m", "harness.train", *probe]
    assert "is in the job's own folder" in cluster.ray(*entry).stdout
    done = cluster.ray(*entry, "--results-dir", "s3://runs/plain")
    assert (done.returncode, "RAY_JOB_STOP_WAIT_TIME_S=120" in done.stdout) == (0, True), (
        done.stdout
    )

    cluster.add_node(cpus=1, AWS_SECRET_ACCESS_KEY="wrong")
    status, output = run(tmp_path, *submit, "--", "--env", "gone", "--results-dir", "s3://runs/u")
    assert status == 2
    assert output.count("A Unity build is not shipped") == 2
    assert output.count("fails to use the results' storage") == 1
    monkeypatch.setenv("RAY_AUTH_TOKEN", "another")
    assert "without its token" in run(tmp_path, *submit, "--list")[1]


@pytest.mark.system
def test_a_node_can_train_and_evaluate_and_a_lost_learner_starts_again(cluster, own_spec, tmp_path):
    flags = ["--exp", own_spec, "--run-id", "run", "--address", cluster.address, "--num-workers", 1]
    overrides = {"stop.env_steps": 1500, "evaluation": {"every_env_steps": 2000, "episodes": 2}}
    with Command(tmp_path, *flags, overrides=overrides) as command:
        command.until_updates(2)
        (trial,) = cluster.titled(("ray::Trial", "ray::ResourceTrainable"))
        trial.kill()
        assert command.finish() == 0, command.output
    assert_curves_are_whole(command.run, range(100, 1501, 100))
    assert (summary(command.run)["restarts"], "evaluation" in lines(command.run)[-1]) == (1, True)
    status, output = run(
        tmp_path, "evaluate", command.run, "--address", cluster.address, "--episodes", 4
    )
    assert status == 0, output
    sweep = ["--set", "sweep.parameters={resources.runners: [9, 0]}", "--set", "resources.wait=1s"]
    status, output = run(tmp_path, "train", *flags[:-2], *sweep, "--run-id", "sweep")
    assert (status, "but Ray has 2, also after 1s" in output) == (1, True), output
    ends = [row["status"] for row in summary(command.run.with_name("sweep"))["runs"]]
    assert ends == ["failed", "finished"]


def test_what_is_refused_before_a_job_is_made(cli, tmp_path, monkeypatch):
    nobody = f"127.0.0.1:{free_port()}"
    train = ["--", "--exp", "quick.yaml", "--results-dir", "/shared"]
    (tmp_path / "env.yaml").write_text("env_vars: {WANDB_API_KEY: x}")

    def serving(version):
        return answering(lambda *_: (200, json.dumps({"ray_version": version}).encode()))

    with serving("2.40.0") as old, serving("2.61.0") as url:
        monkeypatch.setenv("RAY_ADDRESS", url)  # A flag goes before it.
        for arguments, explanation in [
            (["--address", f"http://{nobody}", *train], "Failed to connect"),
            (["--address", old, *train], "runs Ray 2.40.0"),
            (["--address", nobody, *train], "must be the cluster's dashboard"),
            (["--address", url, *train[:3]], "its results would go with it"),
            (["--address", url, *train, "--set", "sto.x=1"], "Did you mean 'stop'"),
            (["--address", url, *train, "--local"], "Drop --local"),
            (["--address", url, "--runtime-env", "env.yaml", *train], "anyone who lists"),
            (["--address", url, "--include", "gone", *train], "cannot be shipped"),
            (["--address", url], "Give either"),
        ]:
            status, _, err = cli("submit", *arguments)
            assert (status, explanation in err) == (2, True), err
    for address, explanation in [(nobody, "No Ray cluster answers"), (url, "harness submit")]:
        status, _, err = cli("train", "--exp", "quick.yaml", "--address", address)
        assert (status, explanation in err) == (2, True), err
    assert not (tmp_path / "results").exists()
    assert "Python 3.9" in job_entry.problem((3, 9))
    assert job_entry.problem((3, 11)) == ""
