"""One real Ray cluster on loopback, with a token, whose nodes have no checkout.

The tests share its head. Each leaves the cluster with no other node and no running job.
"""

import json
import re
import shlex
import shutil

import pytest
import yaml

from envs.unity.builds import build_identity
from harness.store import remote
from tests.harness.cluster.test_parcels import make_build
from tests.own_methods import EVERYTHING
from tests.support import (
    QUICK,
    ROOT,
    Command,
    assert_curves_are_whole,
    last_checkpoint,
    lines,
    same_arrays,
    score,
    summary,
    weights,
)
from tests.support.commands import TRAINER_TITLE
from tests.support.forks import make_fork
from tests.support.ray_cluster import Cluster
from tests.support.wandb_files import Recorded

pytestmark = pytest.mark.system

USERS_GAME = """
import time
import helper
from envs.probes import Identity

class Game(Identity):
    def step(self, actions):
        time.sleep(helper.PAUSE)
        return super().step(actions)
"""
LOGS_IN = """
from envs.probes import Identity

def make(mode):
    assert mode == "token"
    return Identity()
"""


@pytest.fixture(scope="module")
def cluster(s3_server):
    """Start a head with two CPUs, which can use the S3 server."""
    with Cluster(s3_server) as cluster:
        cluster.start_head(cpus=2)
        yield cluster


@pytest.fixture
def submit(cluster, cli):
    """Return a function that runs `submit` in this process, and gives (status, all output)."""

    def submit(*arguments):
        status, output, errors = cli("submit", "--address", cluster.url, *arguments)
        return status, output + errors

    return submit


@pytest.fixture
def users_spec(tmp_path):
    """Return the path of a spec whose game and that game's helper lie beside the spec."""
    folder = tmp_path / "my project"
    folder.mkdir()
    (folder / "game.py").write_text(USERS_GAME)
    (folder / "helper.py").write_text("PAUSE = 0.003")
    spec = {key: value for key, value in QUICK.items() if key != "python_path"}
    (folder / "mine.yaml").write_text(yaml.safe_dump(spec | {"env": "game:Game"}))
    return folder / "mine.yaml"


def run(folder, name, *flags):
    """Run a command in a subprocess to its end, and return its status and output."""
    with Command(folder, *flags, name=name) as command:
        return command.finish(), command.output


def download(url, monkeypatch):
    """Return a new local copy of a run in the S3 store."""
    monkeypatch.setattr(remote, "_root", None)
    return remote.fetch(remote.locate(url), without=())


def test_a_job_outlives_a_node_is_saved_when_stopped_and_resumes(
    cluster, submit, s3_url, users_spec, tmp_path, monkeypatch
):
    monkeypatch.setenv("WANDB_API_KEY", "a-wandb-secret")
    train = ["--exp", users_spec, "--results-dir", s3_url, "--run-id", "a", "--wandb"]
    train += ["--num-workers", 3, "--set", "stop.env_steps=1e9", "--set", "faults.max_restarts=1"]
    with Command(tmp_path, "--address", cluster.url, "--", *train, name="submit") as job:

        def trains_after(note):
            return "env steps/s" in job.output.partition(note)[2]

        job.until(lambda: "asks for 4 CPU, but Ray has 2. Waiting" in job.output)
        with cluster.extra_node(cpus=2):
            job.until(lambda: trains_after("The runners are on 2 nodes."))
        job.until(lambda: trains_after("The runners are on 1 node."))
        name = re.search(r"Submitted the job (\S+)\.", job.output)[1]
        with Command(tmp_path, "--address", cluster.url, "--follow", name, name="submit") as other:
            other.until(lambda: "env steps/s" in other.output)
            other.process.terminate()
            assert other.finish() == 143
        assert "The job goes on." in other.output
        status, output = submit("--stop", name)
        assert status == 0, output
        assert job.finish() == 143
    assert "Uploading package" not in job.output
    assert "It is saved at" in output
    copy = download(f"{s3_url}/quick/a", monkeypatch)
    stopped = summary(copy)
    assert stopped["status"] == "interrupted"
    assert stopped["restarts"] == 1
    assert stopped["dropped_episodes"] == 2
    assert last_checkpoint(copy).env_steps == lines(copy)[-1]["env_steps"]
    assert list(copy.glob("wandb/offline-run-*/*.wandb"))
    assert not re.search(f"secret|{cluster.token}", cluster.job_listing() + job.output)

    budget = stopped["env_steps"] + 200
    printed = shlex.split(re.search(r"harness.submit (.*)", job.output)[1])
    more = ["--num-workers", 0, f"--set=stop.env_steps={budget}", "--wandb=false"]
    status, output = run(tmp_path, "submit", *printed, *more)
    assert status == 0, output
    copy = download(f"{s3_url}/quick/a", monkeypatch)
    assert_curves_are_whole(copy, range(100, budget + 1, 100))
    listing = submit("--list")[1]
    assert re.findall("stopped|succeeded", listing.partition(name)[2]) == ["stopped", "succeeded"]


def test_melting_pot_is_shipped_with_a_detached_job(submit, tmp_path):
    coins = ["--exp", "coins", "--num-workers", 1, "--set", "stop.env_steps=200"]
    status, output = submit("--detach", "--", *coins, "--results-dir", tmp_path)
    assert status == 0, output
    name = re.search(r"--follow (\S+)", output)[1]
    status, output = submit("--follow", name)
    assert status == 0, output
    assert [summary(each)["env_steps"] for each in tmp_path.glob("coins/*")] == [200]
    assert "succeeded" in submit("--show", name)[1]


def test_a_job_plays_the_fork_in_its_submitters_folder(submit, tmp_path):
    make_fork(tmp_path, pay=1)
    short = ["--set=env.max_length=10", "--set=stop.env_steps=40", "--num-workers", 1]
    place = ["--results-dir", tmp_path / "runs", "--run-id", "a", "--set=report=false"]
    status, output = submit("--detach", "--", "--exp", "clean_up", *short, *place)
    assert status == 0, output
    shutil.rmtree(tmp_path / "meltingpot")  # As on another machine.
    status, output = submit("--follow", re.search(r"--follow (\S+)", output)[1])
    assert status == 0, output
    assert summary(tmp_path / "runs" / "clean_up" / "a")["return_per_capita"] >= 8


def test_a_job_reads_its_variables_on_the_nodes(submit, tmp_path, monkeypatch):
    monkeypatch.setenv("ONLY_HERE", "Made-Up-7q1z")
    (tmp_path / "logs_in.py").write_text(LOGS_IN)
    train = ["--", "--exp", "logs_in:make", "--set=stop.env_steps=10", "--num-workers", 1]
    train += ["--results-dir", tmp_path / "runs", "--set=report=false"]
    status, output = submit(*train, "--set=env.args.mode={from_env: ONLY_HERE}")
    assert status == 2 and "ONLY_HERE is not set" in output, output
    status, output = submit(*train, "--set=env.args.mode={from_env: RAY_AUTH_MODE}")
    assert status == 0, output


def test_a_job_ships_a_users_methods_and_trains_as_local_does(submit, tmp_path, train):
    spec = tmp_path / "methods.yaml"
    spec.write_text(yaml.safe_dump(QUICK))
    sets = [f"--set={key}={json.dumps(value)}" for key, value in EVERYTHING.items()]
    place = ["--results-dir", tmp_path, "--run-id", "job", "--num-workers", 1]
    status, output = submit("--", "--exp", spec, *place, *sets)
    assert status == 0, output
    local = train(EVERYTHING | {"resources.runners": 1})
    assert same_arrays(weights(tmp_path / "quick" / "job"), weights(local.folder))


def test_a_job_trains_rllibs_own_algorithm_with_a_runner_and_is_tracked(submit, tmp_path):
    shutil.copy(ROOT / "tests/rllib_project.py", tmp_path / "project.py")
    spec = {
        "env": "envs.probes:Identity",
        "algorithm": {
            "name": "rllib",
            "config": "project:ppo",
            "config_args": {"connector": "filter"},
        },
        "callbacks": "project:Hooks",
        "resources": {"runners": 1},
        "stop": {"env_steps": 300},
        "wandb": True,
        "report": False,
    }
    (tmp_path / "stock.yaml").write_text(yaml.safe_dump(spec))
    flags = ["--exp", tmp_path / "stock.yaml", "--results-dir", tmp_path, "--run-id", "a"]
    status, output = submit("--", *flags)
    assert status == 0, output
    logged, history = lines(tmp_path / "stock/a"), Recorded(tmp_path / "stock/a").history
    assert [(each["env_steps"], each["custom"]["ends"]) for each in logged] == [
        (steps, 10) for steps in (100, 200, 300)
    ]
    assert history[-1]["returns/policy/shared"] == logged[-1]["return_per_capita"]
    assert logged[-1]["policies"]["shared"]["policy_loss"] in history[-1].values()
    assert score(tmp_path / "stock/a/policies/shared", "envs.probes:Identity", episodes=3) > 4.5


def test_a_plain_ray_job_needs_lasting_storage_and_is_warned_about_stopping(cluster, s3_url):
    code = json.dumps({"py_modules": [str(ROOT / "harness"), str(ROOT / "envs")]})
    plain = ["--address", cluster.url, "--runtime-env-json", code, "--working-dir", ROOT / "docs"]
    probe = ["--exp", "envs.probes:Identity", "--set", "stop.env_steps=10", "--num-workers", "0"]
    probe += ["--set", "report=false"]
    entry = ["job", "submit", *plain, "--", "python", "-m", "harness.train", *probe]
    assert "is in the job's own folder" in cluster.ray(*entry).stdout
    done = cluster.ray(*entry, "--results-dir", s3_url)
    assert done.returncode == 0, done.stdout
    assert "RAY_JOB_STOP_WAIT_TIME_S=120" in done.stdout


def test_each_node_is_checked_for_the_build_and_the_storage(cluster, submit, s3_url):
    with cluster.extra_node(cpus=1, AWS_SECRET_ACCESS_KEY="wrong"):
        status, output = submit("--", "--env", "gone", "--results-dir", s3_url)
    assert status == 2, output
    assert output.count("It was not sent") == 2
    assert output.count("fails to use the results' storage") == 1


def test_a_build_that_only_the_submitter_has_is_played_on_the_nodes(
    cluster, submit, s3_url, tmp_path, monkeypatch
):
    """Its files are too many bytes for the Jobs API. The included ones fit a package."""
    player = ROOT / "tests" / "players" / "balance.x86_64"
    script = f'#!/bin/sh\ntest -s "${{0%.*}}_Data/level0" && ./tools/run && exec {player} "$@"'
    build = make_build(tmp_path / "build", script, 101 * 2**20)
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "run").write_text("#!/bin/sh\ntest -s tools/b -a -s tools/a")
    (tmp_path / "tools" / "run").chmod(0o755)
    for name in "ab":
        with (tmp_path / "tools" / name).open("wb") as file:
            file.truncate(51 * 2**20)
    identity = build_identity(str(build))
    train = ["--env", build, "--results-dir", s3_url, "--run-id=a", "--set=report=false"]
    status, output = submit("--detach", "--include=tools", "--", *train, "--set=stop.env_steps=20")
    assert status == 0, output
    shutil.rmtree(build.parent)
    status, output = submit("--follow", re.search(r"--follow (\S+)", output)[1])
    assert status == 0, output
    copy = download(f"{s3_url}/game/a", monkeypatch)
    assert summary(copy)["attempts"][0]["game"] == identity
    assert yaml.safe_load((copy / "spec.yaml").read_text())["env"]["path"] == str(build)


def test_a_wrong_token_is_explained(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "another")  # Ray reads it once in each process.
    status, output = run(tmp_path, "submit", "--address", cluster.url, "--list")
    assert status == 2, output
    assert "without its token" in output


def test_a_node_can_train_and_evaluate_and_a_lost_trainer_starts_again(
    cluster, users_spec, tmp_path
):
    flags = ["--exp", users_spec, "--run-id", "run", "--address", cluster.address]
    overrides = {"stop.env_steps": 1500, "evaluation": {"every_env_steps": 2000, "episodes": 2}}
    with Command(tmp_path, *flags, "--num-workers", 1, overrides=overrides) as command:
        command.until_updates(2)
        (trainer,) = cluster.titled(TRAINER_TITLE)
        trainer.kill()
        assert command.finish() == 0, command.output
    assert_curves_are_whole(command.run, range(100, 1501, 100))
    assert summary(command.run)["restarts"] == 1
    assert "evaluation" in lines(command.run)[-1]
    flags = ["--address", cluster.address, "--episodes", 4]
    status, output = run(tmp_path, "evaluate", command.run, *flags)
    assert status == 0, output


def test_a_sweep_goes_on_after_a_trial_that_the_cluster_is_too_small_for(cluster, tmp_path):
    overrides = {"sweep.parameters": {"resources.runners": [9, 0]}, "resources.wait": "1s"}
    with Command(tmp_path, "--address", cluster.address, overrides=overrides) as command:
        assert command.finish() == 1, command.output
    assert "but Ray has 2, also after 1s" in command.output
    assert [trial["status"] for trial in summary(command.run)["runs"]] == ["failed", "finished"]
