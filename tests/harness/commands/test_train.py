"""The `train` command: its flags, its refusals and what it prints."""

import os
import signal
import subprocess
import sys
import zipfile

import pytest
import yaml

from harness.spec import sources
from harness.spec.blocks.algorithms import ALGORITHMS
from tests.support import QUICK, ROOT, Command, game, summary


@pytest.fixture
def command(cli):
    """A function that runs `train` with a line of flags, and any more that hold spaces."""
    return lambda line, *more: cli("train", *line.split(), *more)


def test_the_contest_baselines_flags(command):
    status, out, _ = command(
        "--num_workers 3 --num_gpus 0 --no-tune --algo ppo --framework torch --exp pd_arena "
        "--seed 123 --results_dir ./my_results --logging INFO --wandb False "
        "--downsample False --dry-run"
    )
    assert status == 0
    spec = yaml.safe_load(out)
    assert (spec["seed"], spec["resources"]["runners"]) == (123, 3)
    assert spec["env"]["downsample"] is False


@pytest.mark.parametrize(
    ("line", "explanation"),
    [
        ("", "Say what to train"),
        ("--exp cleanup", "Did you mean 'clean_up'"),
        ("--exp missing.yaml", "Cannot read missing.yaml"),
        ("clean_up", "named with --exp"),
        ("--exp coins --framework tf", "only torch"),
        ("--exp coins --wandb maybe", "must be true or false"),
        ("--exp coins --resume-or-start", "needs --exp and --run-id"),
        ("--exp coins --local --address auto", "takes no --address"),
        ("--exp coins --algo icm", "--algo: algorithm.name: 'icm' is not known"),
        ("--exp coins --as-test", "needs a target"),
        ("--exp coins --num-worker 2", "Did you mean '--num-workers'"),
        ("--exp coins --num-workers -1", "must be at least 0"),
        ("--exp coins --set stop.env_steps", "has no value"),
        ("--exp coins --run-id ../up", "cannot name a folder"),
        ("--exp coins --resume", "no run to resume"),
        ("--exp coins --init-from nowhere", "is not a run's folder"),
        ("--exp coins --results-dir quick.yaml/x", "--results-dir chooses another"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(command, tmp_path, line, explanation):
    status, out, err = command(line)
    assert explanation in err
    assert status == 2
    assert out == ""
    assert [path.name for path in tmp_path.iterdir()] == ["quick.yaml"]


@pytest.mark.parametrize(("target", "status"), [(0, 0), (11, 1)])
def test_as_test(command, target, status):
    flags = "--exp quick.yaml --local --as-test --set stop.env_steps=200"
    assert command(flags, f"--set=stop.target.at_least={target}")[0] == status


def test_the_help_lists_every_algorithm(command, monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "new", ALGORITHMS["dqn"])
    status, out, _ = command("--help")
    assert status == 0
    assert f"{', '.join(ALGORITHMS)} or your own" in " ".join(out.split())


def test_list(command):
    status, out, _ = command("--list")
    assert status == 0
    assert {"clean_up", "pd_arena", "al_harvest", "cooking", "coop_mining"} <= set(out.split())


def test_a_module_beside_the_spec_is_found_from_anywhere(command, tmp_path):
    home = tmp_path / "my café"
    home.mkdir()
    (home / "game_beside.py").write_text("print('hello')\nfrom envs.probes import Identity as make")
    (home / "x.yaml").write_text("env: game_beside:make\nstop: {episodes: 1}")
    status, out, _ = command("--dry-run --exp", str(home / "x.yaml"))
    assert status == 0
    assert yaml.safe_load(out)["python_path"] == [str(home)]


def test_users_text_cannot_steer_the_terminal(command):
    lessons = 'curriculum=[{name: "\\e[2J[red]x"}]'
    status, out, _ = command("--exp quick.yaml --local --set stop.env_steps=20 --set", lessons)
    assert status == 0
    assert "lesson \\x1b[2J[red]x" in out


@pytest.mark.system
def test_a_wrong_spec_is_refused_without_importing_ray_or_torch(tmp_path):
    flags = ["-X", "importtime", "-m", "harness.train", "--exp", "clean_up", "--set", "x=1"]
    done = subprocess.run([sys.executable, *flags], cwd=tmp_path, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 2
    assert "pydantic" in imported
    assert not imported & {"ray", "torch", "tensorflow"}


@pytest.mark.system
def test_a_users_own_envs_package_is_detected(tmp_path):
    (tmp_path / "envs").mkdir()
    (tmp_path / "envs" / "__init__.py").write_text("raise SystemExit('imported')")
    with Command(tmp_path, "--dry-run") as command:
        assert command.finish() == 2
    assert "hides the package `envs`" in command.output


@pytest.mark.system
@pytest.mark.usefixtures("default_signals")
def test_the_live_view_on_a_terminal_and_a_hang_up(tmp_path):
    spec = {**QUICK, **game("Faulty", delay=0.002), "stop": {"time": "1h"}}
    (tmp_path / "x.yaml").write_text(yaml.safe_dump(spec))
    ours, theirs = os.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "harness.train", "--exp=x.yaml", "--run-id=run", "--num-workers=0"],
        cwd=tmp_path,
        env={**os.environ, "TERM": "xterm", "COLUMNS": "120"},
        stdout=theirs,
        stderr=theirs,
    )
    os.close(theirs)
    try:
        shown = b""
        while b"agent steps/s" not in shown:
            shown += os.read(ours, 65536)
    finally:
        os.close(ours)
        process.send_signal(signal.SIGHUP)
    assert process.wait(timeout=120) == 129
    for part in [b"\x1b[?25l", b" left", b"shared", b"scored", b"env steps/s"]:
        assert part in shown
    assert summary(tmp_path / "results/quick/run")["status"] == "interrupted"


@pytest.mark.system
def test_the_wheel_holds_what_a_run_needs(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    needed = {f"harness/experiments/{name}.yaml" for name in sources.shipped_experiments()}
    needed |= {
        f"envs/meltingpot/{n}"
        for n in (
            "pinned/meltingpot.txt",
            "pinned/dmlab2d.txt",
            "lua/level.lua",
            "lua/ordered_pairs.lua",
        )
    }
    assert needed <= set(zipfile.ZipFile(wheel).namelist())
