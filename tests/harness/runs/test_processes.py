"""Real Ray, real signals and real processes."""

import json
import os
import pickle
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from harness.cluster import reaper
from harness.data.trial_result import ResultPayload, TrialResult
from harness.store.checkpoints import PolicyState, TrainingState
from tests.support import (
    QUICK,
    Command,
    assert_curves_are_whole,
    game,
    last_checkpoint,
    lines,
    same_arrays,
    score,
    summary,
    weights,
)
from tests.support.commands import LEARNER_TITLE, RUNNER_TITLE, TRAINER_TITLE

ENDLESS = {"stop.env_steps": 10**9}


def assert_nothing_is_lost(command):
    """Check that the checkpoint and the policy hold the last update, and return its env steps."""
    env_steps = lines(command.run)[-1]["env_steps"]
    assert last_checkpoint(command.run).env_steps == summary(command.run)["env_steps"] == env_steps
    assert same_arrays(
        weights(command.run), last_checkpoint(command.run).policies["shared"].weights
    )
    return env_steps


def assert_resumes(command, train, overrides=None):
    """Check that the command's run goes on for two more updates in this process."""
    budget = lines(command.run)[-1]["env_steps"] + 200
    overrides = {"stop.env_steps": budget, "resources.learners": 1, **(overrides or {})}
    train(overrides, spec=None, resume=command.run)
    assert_curves_are_whole(command.run, range(100, budget + 1, 100))


@pytest.mark.system
def test_two_learners_agree_and_neither_ctrl_c_nor_the_death_of_one_loses_work(tmp_path, train):
    overrides = ENDLESS | {"callbacks": "tests.games:Agreement", "network.normalize": True}
    with Command(tmp_path, "--num-learners", 2, overrides=overrides) as command:
        command.until_updates(25)
        assert not command.titled("ray::IDLE")  # Those that started with Ray have become actors.
        os.killpg(command.process.pid, signal.SIGINT)
        assert command.finish() == 130
    env_steps = assert_nothing_is_lost(command)
    assert summary(command.run)["status"] == "interrupted"
    assert int((tmp_path / "references").read_text()) < 15  # Not one for each update.
    assert score(command.run / "policies/shared", "envs.probes:Identity") == 10

    printed = shlex.split(command.output.splitlines()[-1])
    flags = printed[printed.index("harness.train") + 1 :]
    with Command(tmp_path, "--exp", "quick.yaml", *flags, "--set=faults.max_restarts=0") as resumed:
        resumed.until_updates(env_steps // 100 + 3)
        resumed.titled(LEARNER_TITLE)[0].kill()
        assert resumed.finish() == 1
    assert re.search("Failed: .*A learner died", resumed.output)
    assert_nothing_is_lost(resumed)
    checks = [line["custom"] for line in lines(command.run) if "custom" in line]
    assert len(checks) >= env_steps // 100
    assert {
        (c["learner_count"], c["learner_gap"], c["runners"], c["runner_gap"]) for c in checks
    } == {(2, 0, 2, 0)}
    assert min(check["change"] for check in checks) > 0
    assert lines(command.run)[env_steps // 100 + 1]["return_per_capita"] > 8
    assert_resumes(resumed, train, {"callbacks": []})


@pytest.mark.system
def test_sigterm_to_every_process_saves(tmp_path, train):
    with Command(tmp_path, "--num-workers", 1, overrides=ENDLESS) as command:
        command.until_updates(3)
        # Ray would lower their priority, so that any busy program starved them.
        assert {p.nice() for p in command.titled((*TRAINER_TITLE, RUNNER_TITLE))} == {os.nice(0)}
        for process in [command.process, *command.family()]:
            process.terminate()
        assert command.finish() == 143
    assert_nothing_is_lost(command)
    assert summary(command.run)["stop_reason"] == "interrupted by SIGTERM"
    assert_resumes(command, train)


def test_a_report_leaves_nothing_in_the_object_store():
    """Ray would keep out-of-band buffers there, and end their holder when the store dies."""
    snapshot = TrainingState({"p": PolicyState({"w": np.ones(10**5)})}, {}, {})
    buffers = []
    content = pickle.dumps(ResultPayload(TrialResult(snapshot)), 5, buffer_callback=buffers.append)
    assert buffers == []
    assert pickle.loads(content).open().snapshot.policies["p"].weights["w"].sum() == 10**5


@pytest.mark.system
def test_a_stop_is_heard_in_the_middle_of_sampling(tmp_path):
    overrides = ENDLESS | {"algorithm.env_steps_per_update": 10**7}
    overrides |= game("Faulty", at=20, once=str(tmp_path / "sampling"), delay=0.01)
    with Command(tmp_path, "--num-workers", 1, overrides=overrides) as command:
        command.until((tmp_path / "sampling").exists)
        command.process.terminate()
        assert command.finish() == 143
    assert last_checkpoint(command.run).env_steps == 0
    assert any("Asked to stop" in log.read_text() for log in command.run.glob("logs/ray-1/*.err"))


@pytest.mark.system
def test_a_second_ctrl_c_exits_even_from_a_hang_and_damages_nothing(tmp_path, train):
    overrides = ENDLESS | game("Faulty", fault="hang", at=125, once=str(tmp_path / "hung"))
    with Command(tmp_path, "--local", overrides=overrides) as command:
        command.until((tmp_path / "hung").exists)
        command.process.send_signal(signal.SIGINT)
        command.until(lambda: "Ctrl-C again" in command.output)
        command.process.send_signal(signal.SIGINT)
        assert command.process.wait(timeout=15) == 130  # It would give up by itself after 20.
    assert assert_nothing_is_lost(command) == 200
    assert_resumes(command, train)


@pytest.mark.system
def test_kill_9_leaves_no_process_and_no_lock_and_spares_a_neighbour(tmp_path, train):
    (tmp_path / "other").mkdir()
    # A slow game leaves the cores to the run that is still starting.
    overrides = ENDLESS | game("Faulty", delay=0.003) | {"checkpoints.every_env_steps": 300}
    with (
        Command(tmp_path, "--num-workers", 1, overrides=overrides) as command,
        Command(tmp_path / "other", "--num-workers", 0, overrides=overrides) as neighbour,
    ):
        command.until_updates(5)
        neighbour.until_updates(1)
        command.process.kill()
        assert command.finish() == -9
        neighbour.until_updates(len(lines(neighbour.run)) + 3)
        [raylet] = [process for process in neighbour.family() if process.name() == "raylet"]
        raylet.kill()
        assert neighbour.finish() == 1
    assert lines(command.run)[-1]["env_steps"] - last_checkpoint(command.run).env_steps <= 300
    assert_resumes(command, train)
    assert neighbour.output.splitlines()[-1].startswith("Failed: ")
    assert_nothing_is_lost(neighbour)


@pytest.mark.system
def test_hung_and_killed_runners_are_replaced_in_their_lesson_until_the_budget_ends(tmp_path):
    overrides = ENDLESS | {"faults": {"max_restarts": 2, "hang_timeout": 8}}
    overrides |= game("Faulty", fault="hang", at=125, once=str(tmp_path / "hung"))
    paid = {"name": "paid", "shaping": {"bonuses": {"scored": 1}}}
    overrides["curriculum"] = [{"name": "plain", "until": {"env_steps": 100}}, paid]
    with Command(tmp_path, overrides=overrides) as command:
        for restarts in (1, 2):
            command.until(lambda n=restarts: f"Restart {n} of the 2 allowed" in command.output)
            command.titled(RUNNER_TITLE)[0].kill()
        assert command.finish() == 1
    assert "Runner 1 hung for" in command.output
    assert re.search(r"Failed: Runner \d died .* No restart is left", command.output)
    assert summary(command.run)["restarts"] == 2
    assert summary(command.run)["dropped_episodes"] in (1, 2)  # One may not have started yet.
    assert_curves_are_whole(command.run, range(100, assert_nothing_is_lost(command) + 1, 100))
    for episode in lines(command.run, "episodes.jsonl")[10:]:
        agent = episode["agents"]["agent_0"]
        assert (episode["lesson"], agent["shaped_return"]) == ("paid", 2 * agent["return"])
    seeds = [episode["seed"] for episode in lines(command.run, "episodes.jsonl")]
    assert len(set(seeds)) == len(seeds)


@pytest.mark.system
def test_a_frozen_worker_is_replaced_and_ctrl_c_loses_no_update(tmp_path, train):
    overrides = ENDLESS | {"faults.hang_timeout": 8, "resources.learners": 2}
    with Command(tmp_path, overrides=overrides) as command:
        command.until_updates(3)
        command.titled(LEARNER_TITLE)[0].suspend()
        command.until(lambda: "A worker hung for longer than faults.hang_timeout" in command.output)
        command.until_updates(len(lines(command.run)) + 22)
        os.killpg(command.process.pid, signal.SIGINT)
        assert command.finish() == 130
    env_steps = assert_nothing_is_lost(command)
    assert summary(command.run)["restarts"] == 1, command.output
    assert_curves_are_whole(command.run, range(100, env_steps + 1, 100))


@pytest.mark.system
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has such turns.")
def test_rays_own_processes_take_no_core_from_several_workers(tmp_path):
    if (ours := os.sched_getscheduler(0)) not in (os.SCHED_OTHER, os.SCHED_BATCH):
        pytest.skip("The tests run under another scheduling policy.")
    with Command(tmp_path, "--num-learners", 2, "--num-workers", 0, overrides=ENDLESS) as command:
        command.until_updates(1)
        services = [each for each in command.family() if each.name() in ("raylet", "gcs_server")]
        processes = [*services, *command.titled(LEARNER_TITLE)]
        assert [os.sched_getscheduler(each.pid) for each in processes] == [os.SCHED_BATCH] * 4
        assert os.sched_getscheduler(command.process.pid) == ours
        os.killpg(command.process.pid, signal.SIGINT)
        assert command.finish() == 130


@pytest.mark.system
def test_a_killed_trainer_without_restarts_fails_the_run_and_loses_nothing(tmp_path, train):
    overrides = ENDLESS | {"faults.max_restarts": 0}
    with Command(tmp_path, "--num-workers", 0, overrides=overrides) as command:
        command.until_updates(3)
        command.titled(TRAINER_TITLE)[0].kill()
        assert command.finish() == 1
    assert re.search(r"Failed: .*holds the learner, died \(a crash in native code", command.output)
    assert_nothing_is_lost(command)
    assert_resumes(command, train)


@pytest.mark.system
def test_resources_that_ray_can_never_grant_fail_the_run(tmp_path):
    with Command(tmp_path, "--num-gpus", 32, "--num-workers", 0) as command:
        assert command.finish() == 1
    assert "can never grant" in summary(command.run)["stop_reason"]


@pytest.mark.system
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_that_ray_counts_and_torch_cannot_use_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
    with Command(tmp_path, "--num-gpus", 1, "--num-workers", 0) as command:
        assert command.finish() == 1
    assert "torch finds no GPU" in summary(command.run)["stop_reason"]


@pytest.mark.system
def test_tunes_folders_leave_room_in_a_path_on_windows(tmp_path):
    with Command(tmp_path, "--num-workers", 0, overrides={"stop.env_steps": 10**9}) as command:
        command.until_updates(1)
        (raylet,) = [each for each in command.family() if each.name() == "raylet"]
        folder = Path(raylet.environ()[reaper.MARK])
        paths = [each.relative_to(folder.parent) for each in folder.glob("**/driver_artifacts/*/")]
    # Windows makes no folder past 248 characters, and a user's temporary folder takes about 50.
    assert max(len(str(path)) for path in paths) < 150


@pytest.mark.system
def test_evaluate_says_that_ray_has_died(tmp_path, train):
    run = train(game("Faulty", delay=0.003)).folder
    flags = run, "--num-workers", 1, "--episodes", 100_000
    with Command(tmp_path, *flags, name="evaluate") as command:
        command.until(lambda: command.titled("ray::EvalActor"))
        next(each for each in command.family() if each.name() == "raylet").kill()
        assert command.finish() == 1
    assert "process died" in command.output


REPEATED = """
import json, logging, os, signal, sys, threading
import psutil
import harness

def held():
    me = psutil.Process()
    loggers = [logging.root, logging.getLogger("ray"), logging.getLogger("ray.rllib")]
    return {
        "children": len(me.children(recursive=True)),
        "files": sorted(file.path for file in me.open_files() if "results" in file.path),
        "listening": len([s for s in me.net_connections() if s.status == "LISTEN"]),
        "threads": sorted(t.name for t in threading.enumerate() if "Dummy" not in t.name),
        "handlers": [len(logger.handlers) for logger in loggers],
        "signals": [repr(signal.getsignal(n)) for n in (signal.SIGINT, signal.SIGTERM)],
        "streams": sys.stdout is sys.__stdout__ and sys.stderr is sys.__stderr__,
        "variables": sorted(name for name in os.environ if name.startswith(("TUNE_DIS", "GLOO"))),
    }

states = []
for name, runners in [("first", 0), ("second", 1)]:
    harness.run(json.loads(sys.argv[1]), run_id=name, overrides={"resources.runners": runners})
    states.append(held())
print(json.dumps(states))
"""


@pytest.mark.system
def test_the_api_can_be_called_again_and_again(tmp_path, default_signals):
    command = [sys.executable, "-c", REPEATED, json.dumps(QUICK)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert done.stderr == ""
    assert done.returncode == 0
    *printed, states = done.stdout.splitlines()
    first, second = json.loads(states)
    assert first == second
    assert first["children"] == 0
    assert first["files"] == []
    assert first["listening"] == 0
    assert first["variables"] == []
    assert first["streams"]
    assert "default_int_handler" in first["signals"][0]
    assert len([line for line in printed if line.startswith("Stopped because")]) == 2
    for name in ("first", "second"):
        assert_curves_are_whole(tmp_path / "results/quick" / name, [100, 200, 300])
