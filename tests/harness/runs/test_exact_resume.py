"""A run that is stopped and resumed ends with the weights and episodes of one that never was."""

import functools
import shutil
import signal

import pytest
import yaml

import harness
from harness.data.experience import Experience
from harness.runs.output.attempt import Attempt
from harness.store.run_folder import RunFolder
from tests.support import Command, lines, same_arrays, summary, weights
from tests.support.commands import LEARNER_TITLE, RUNNER_TITLE

MATRIX = "prisoners_dilemma_in_the_matrix__repeated"
BASE = {
    "env": {"substrate": "commons_harvest__open", "players": 3, "max_length": 45},
    "network": {"hidden": [16]},
    "algorithm": {"env_steps_per_update": 130, "minibatch_size": 64},
    "resources": {"runners": 2, "envs_per_runner": 4},
    "stop": {"env_steps": 780},
    "report": False,
}
OFF_POLICY = {"algorithm.warmup": 200, "algorithm.replay_size": 700}
OFF_POLICY |= {"algorithm.agent_steps_per_gradient": 100}
MEMORY = {"network.lstm": 8, "network.sequence_length": 4, "network.previous_action": True}
CELLS_AND_MIN_GRU = MEMORY | {"network.lstm": 0, "network.min_gru": True, "network.cells": 2}
REWARDS = {"network.previous_reward": True}
OWN_GAME = {"env": {"factory": "tests.saved_games:Walk"}, "resources.envs_per_runner": 2}
WEAK_PARTNERS = {
    "population": {
        "mix": {"learner": 1, "noisy": 1, "past": 1},
        "share": 0.3,
        "save_every": 200,
        "window": 2,
    },
    "curriculum": [
        {
            "name": "few",
            "until": {"target": {"metric": "reward_density", "at_least": 0.9}, "env_steps": 390},
        },
        {"name": "many", "population": {"share": 0.8}},
    ],
    "algorithm.optimizer": "muon",
    "network.hidden": [32],
}
CASES = {
    "ppo": {},
    "weak partners and muon": WEAK_PARTNERS,
    "memory and inequity": MEMORY | {"shaping.inequity": {"envy": 1}, "network.normalize": True},
    "cells and min_gru": CELLS_AND_MIN_GRU | {"policies.sharing": {"player_0": "one", "*": "rest"}},
    "sac with min_gru": OFF_POLICY | CELLS_AND_MIN_GRU | {"algorithm.name": "sac"},
    "waiting samples": {
        "algorithm": {"agent_steps_per_update": 300},
        "policies.sharing": {"player_0": "one", "*": "others"},
    },
    "self-play": {
        "env": {"substrate": MATRIX, "max_length": 60},
        "self_play": {"save_every": 100, "window": 2, "team_change": 200, "latest": 0.2},
    },
    "population": REWARDS
    | {"population.mix": {"learner": 0.5, "random": 0.5}, "algorithm.name": "mappo"},
    "curriculum": {
        "curriculum": [
            {"name": "short", "until": {"env_steps": 390}},
            {"name": "long", "env": {"max_length": 70}},
        ]
    },
    "users' code": {
        "shaping.function": "tests.saved_games:Streaks",
        "population.guests.moody": {"script": "tests.saved_games:Moody"},
        "population.mix": {"learner": 0.5, "moody": 0.5},
        "algorithm.intrinsic_rewards": "rnd",
        "resources.runners": 1,  # Runners in one process share NumPy's global generator.
    },
    "full views": {"env.downsample": False, "network": {"kind": "deepmind", "lstm": 8}},
    "dqn": OFF_POLICY | {"algorithm.name": "dqn"},
    "sac with memory": OFF_POLICY | MEMORY | {"algorithm.name": "sac"},
    "qmix with memory": OFF_POLICY | MEMORY | {"algorithm.name": "qmix"},
    "a user's game": OWN_GAME | MEMORY | REWARDS,
}


def interrupted(train, monkeypatch, settings, at):
    """Train with Ctrl-C after each of these env steps, and return the run's folder."""
    receive = Attempt.receive

    def receive_and_stop(attempt, result):
        receive(attempt, result)
        if result.lines and result.lines[-1]["iterations"] in at:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(Attempt, "receive", receive_and_stop)
        for number in range(len(at)):
            with pytest.raises(KeyboardInterrupt):
                train(settings, BASE, run_id="broken", resume=number > 0)
    return train(settings, BASE, run_id="broken", resume=True).folder


def assert_same(first, second):
    for policy in (first / "policies").iterdir():
        assert same_arrays(weights(first, policy.name), weights(second, policy.name))
    assert lines(first, "episodes.jsonl")
    assert lines(first, "episodes.jsonl") == lines(second, "episodes.jsonl")


@pytest.mark.parametrize("case", CASES)
def test_an_interrupted_run_ends_as_an_unbroken_one(train, monkeypatch, case):
    whole = train(CASES[case], BASE, run_id="whole").folder
    assert_same(whole, interrupted(train, monkeypatch, CASES[case], at=(2, 3)))


@pytest.mark.parametrize(
    "case",
    [
        "waiting samples",
        "self-play",
        "weak partners and muon",
        "curriculum",
        "users' code",
        "qmix with memory",
    ],
)
def test_so_does_a_run_of_several_workers(train, monkeypatch, case):
    settings = CASES[case] | {"resources.learners": 2, "resources.runners": 2}
    whole = train(settings, BASE, run_id="whole").folder
    assert_same(whole, interrupted(train, monkeypatch, settings, at=(3,)))


def test_another_number_of_workers_keeps_the_games_and_the_waiting_samples(train, capsys):
    """Nothing is learned, so the games must go as in an unbroken run."""
    settings = CASES["waiting samples"] | {"algorithm.learning_rate": 0, "resources.runners": 3}
    settings |= {"algorithm.epochs": 1, "algorithm.minibatch_size": 10**4}
    whole = train(settings, BASE, run_id="whole").folder
    for learners, env_steps in [(3, 130), (2, 260), (1, 390), (2, 780)]:
        changes = {"resources.learners": learners, "stop.env_steps": 780, "stop.iterations": None}
        stop = {"stop.iterations": env_steps // 130} if env_steps < 780 else {}
        run = train(settings | changes | stop, BASE, run_id="run", resume=env_steps > 130).folder
    assert "With 2 learners in place of 3, other minibatches" in capsys.readouterr().out
    assert_same(whole, run)


def test_another_number_of_workers_begins_its_replay_buffers_anew(train, capsys):
    run = train(CASES["dqn"] | {"stop.env_steps": 260, "resources.learners": 2}, BASE).folder
    train({"stop.env_steps": 520, "resources.learners": 1}, None, resume=run)
    assert "these start empty, and warm up again" in capsys.readouterr().out
    (rows,) = Experience.from_files(
        RunFolder(run).checkpoints.latest()[0].experience()
    ).replay.values()
    assert 3 * 260 < rows.added < 2 * 3 * 260


def test_a_run_that_lost_its_last_checkpoints_ends_the_same(train):
    settings = CASES["dqn"] | {"checkpoints.every_env_steps": 130}
    whole = train(settings, BASE, run_id="whole").folder
    copy = shutil.copytree(whole, whole.with_name("copy"))
    shutil.rmtree(max((copy / "checkpoints").iterdir()))
    harness.run(resume=copy, local=True, quiet=True)
    assert_same(whole, copy)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("--set=seeds=null", "The games go on where they were."),
        ("--set=resources.envs_per_runner=3", "The games begin new episodes. All else goes on"),
        ("damage", "does not match its checksum"),
    ],
)
def test_a_resume_says_what_becomes_of_the_games(train, cli, change, said):
    run = train(CASES["dqn"] | {"stop.env_steps": 260}, BASE).folder
    if change == "damage":
        (max((run / "checkpoints").iterdir()) / "experience" / "state.json").write_text("{}")
        change = "--local"
    status, out, _ = cli("train", "--resume", run, "--local", "--set=stop.env_steps=390", change)
    assert status == 0
    assert said in out


def test_a_run_that_lost_all_its_steps_begins_as_it_first_did(train):
    whole = train(CASES["dqn"], BASE, run_id="whole").folder
    copy = shutil.copytree(whole, whole.with_name("copy"))
    for name in ("checkpoints", "policies"):
        shutil.rmtree(copy / name)
    harness.run(resume=copy, local=True, quiet=True)
    assert_same(whole, copy)


@pytest.mark.system
def test_a_learner_that_dies_as_it_starts_is_replaced(tmp_path):
    with Command(tmp_path, "--num-learners", 2, "--num-workers", 0) as command:
        command.until(lambda: command.titled(LEARNER_TITLE))
        command.titled(LEARNER_TITLE)[0].kill()
        assert command.finish() == 0, command.output
    assert "A learner died" in command.output
    assert summary(command.run)["restarts"] == 1


@pytest.mark.system
def test_a_run_on_ray_ends_the_same_after_losing_a_runner_a_learner_and_its_driver(tmp_path, train):
    """The unbroken run is local, so this also holds threads and processes to the same bits."""
    settings = CASES["dqn"] | {"stop.env_steps": 10**9, "checkpoints.every_env_steps": 260}
    settings |= {"checkpoints.keep": 2, "algorithm.exploration": 0.3}
    settings |= {"resources": {"runners": 3, "envs_per_runner": 2, "learners": 2}}
    settings["resources.runner_threads"] = False
    (tmp_path / "base.yaml").write_text(yaml.safe_dump(BASE | {"name": "quick"}))

    def command(*flags):
        return Command(tmp_path, "--exp", "base.yaml", *flags, overrides=settings)

    with command("--run-id", "run") as broken:
        for title, said in [(RUNNER_TITLE, "Restart 1 of"), (LEARNER_TITLE, "A learner died")]:
            broken.until_updates(1)
            broken.until(functools.partial(broken.titled, title))[0].kill()
            broken.until(lambda said=said: said in broken.output)
        broken.until_updates(len(lines(broken.run)) + 5)
        listening = {each.laddr.ip for each in broken.sockets() if each.status == "LISTEN"}
        broken.process.kill()
    assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    settings["stop.env_steps"] = summary(broken.run)["env_steps"] + 20 * 130
    train(settings, None, resume=broken.run)
    assert summary(broken.run)["restarts"] == 2
    assert_same(train(settings, BASE, run_id="whole").folder, broken.run)
