"""Runs whose folder, files or surroundings are not as they should be, and runs from strangers."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import harness
from harness.evaluation.periodic import PeriodicEvaluation
from harness.runs.output.attempt import Attempt
from harness.spec import yaml_text
from tests.support import QUICK, lines, summary
from tests.support.platforms import not_on_windows

TWO_UPDATES = {"algorithm.env_steps_per_update": 100, "stop.env_steps": 200}


def resume(cli, run, *flags):
    status, out, err = cli("train", "--resume", run, "--local", "--set=stop.env_steps=300", *flags)
    assert status == 0, err
    assert [line["env_steps"] for line in lines(run, "metrics.jsonl")][-2:] == [200, 300]
    return out + err


@not_on_windows("it does not move a folder with an open file")
def test_a_run_goes_on_where_its_folder_was_moved(train, monkeypatch, tmp_path):
    receive = Attempt.receive

    def receive_and_move(attempt, result):
        receive(attempt, result)
        if result.lines and result.lines[-1]["iterations"] == 1:
            next(tmp_path.rglob("r")).rename(tmp_path / "moved")

    monkeypatch.setattr(Attempt, "receive", receive_and_move)
    assert train(TWO_UPDATES, run_id="r").folder == tmp_path / "moved"
    assert not list(tmp_path.rglob("r"))
    assert [line["env_steps"] for line in lines(tmp_path / "moved", "metrics.jsonl")] == [100, 200]


def test_a_step_back_to_an_older_checkpoint_is_announced(train, cli):
    run = train(TWO_UPDATES | {"checkpoints.every_env_steps": 100}).folder
    shutil.rmtree(max((run / "checkpoints").iterdir()))
    assert "had come to 200 env steps. It goes back to 100" in resume(cli, run)


def test_an_empty_spec_is_restored(train, cli):
    run = train(TWO_UPDATES).folder
    (run / "spec.yaml").write_text("")
    assert "spec.yaml is empty, so it is restored" in resume(cli, run)


def test_a_line_of_metrics_without_its_step_is_left_out(train, cli):
    run = train(TWO_UPDATES).folder
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"format_version": 1}\n')
    assert "1 damaged line" in resume(cli, run, "--set=report=true")


def test_a_run_may_be_named_like_an_unfinished_file(train):
    run = train(TWO_UPDATES, run_id="x.partial").folder
    assert train({"stop.env_steps": 300}, resume=True).folder == run


def test_a_stored_spec_may_be_larger_than_the_limits_for_input(tmp_path):
    data = {"format_version": 1, "rows": [[0] * 100] * 600}
    (tmp_path / "spec.yaml").write_text(yaml_text.dump(data))
    assert (tmp_path / "spec.yaml").stat().st_size > yaml_text.MAX_BYTES
    assert yaml_text.read_file(tmp_path / "spec.yaml").data == data


@pytest.mark.parametrize("first_line", ["", "format_version: 1\n"])
def test_aliases_of_a_long_text_are_refused(first_line):
    with pytest.raises(harness.InputError, match="aliases may repeat at most"):
        yaml_text.parse(f"{first_line}a: [&s {'x' * 100_000}, *s, *s, *s]", "spec")


def test_an_interrupted_closing_evaluation_is_made_up_for(train, monkeypatch, tmp_path):
    settings = TWO_UPDATES | {"evaluation": {"every_env_steps": 1000, "episodes": 2}}
    evaluate = PeriodicEvaluation.evaluate

    def interrupt_and_evaluate(*arguments):
        signal.raise_signal(signal.SIGINT)
        return evaluate(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(PeriodicEvaluation, "evaluate", interrupt_and_evaluate)
        with pytest.raises(KeyboardInterrupt):
            train(settings, run_id="r")
    assert summary(next(tmp_path.rglob("r")))["status"] == "interrupted"
    logged = lines(train(settings, run_id="r", resume=True).folder, "metrics.jsonl")
    assert [(line["env_steps"], "evaluation" in line) for line in logged] == [(100, 0), (200, 1)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("where", "reaction"),
    [
        ("harness.commands.importlib.import_module", ImportError),
        ("harness.commands.importlib.import_module", None),
        ("harness.runs.setup.preparing.prepare", RuntimeError),
    ],
)
def test_a_signal_that_a_library_wraps_or_swallows_still_interrupts(
    cli, monkeypatch, number, where, reaction
):
    def library(*_):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(number)
        if reaction:
            raise reaction

    with monkeypatch.context() as patch:
        patch.setattr(where, library)
        status, _, err = cli("train", "--exp", "clean_up", "--local")
    assert status == 128 + number
    assert err == "Interrupted before training began. Nothing was changed.\n"


def test_a_local_run_leaves_its_callers_generators_alone(train):
    def draws_after(work):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        work()
        return random.random(), np.random.random(), torch.rand(1).item()

    assert draws_after(lambda: train(TWO_UPDATES)) == draws_after(lambda: None)


def test_a_start_from_weights_that_would_act_otherwise_is_warned_of(train, capsys):
    first = train(TWO_UPDATES | {"network.activation": "tanh"}).folder
    train(TWO_UPDATES | {"network.activation": "relu"}, init_from=first)
    assert "network.activation was tanh and is relu" in capsys.readouterr().err


def test_a_replay_buffer_that_cannot_fit_is_refused(train):
    settings = {"algorithm": {"name": "dqn", "replay_size": 10**9}, "env.downsample": False}
    with pytest.raises(harness.InputError, match=r"replay_size: the replay buffers need"):
        train(settings, "commons_harvest__open")


@pytest.mark.system
def test_a_run_needs_no_standard_output(tmp_path):
    (tmp_path / "quick.yaml").write_text(yaml.safe_dump(QUICK))
    command = [sys.executable, "-m", "harness.train", "--exp", "quick.yaml", "--local"]
    done = subprocess.run(command, cwd=tmp_path, preexec_fn=lambda: os.close(1))
    assert done.returncode == 0


@pytest.mark.parametrize("factory", ["os:mkdir", "tests.faulty_games:time.sleep"])
def test_a_spec_cannot_call_the_standard_library(train, factory, tmp_path):
    env = {"factory": factory, "args": {"path": str(tmp_path / "made")}}
    with pytest.raises(harness.InputError, match="standard library"):
        train({}, QUICK | {"env": env})
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("encoder", "options", "refusal"),
    [
        ("builtins:print", {}, "standard library"),
        ("numpy:ndarray", {}, "must make a torch.nn.Module"),
        ("theirs:Encoder", {"import_code": False}, "needs the code 'theirs:Encoder'"),
    ],
)
def test_a_policy_cannot_call_just_anything(train, encoder, options, refusal):
    folder = train(TWO_UPDATES).policies["shared"]
    description = json.loads(Path(folder, "policy.json").read_text())
    description["network"]["encoder"] = encoder
    Path(folder, "policy.json").write_text(json.dumps(description))
    with pytest.raises(harness.InputError, match=refusal):
        harness.load_policy(folder, trust_code=True, **options)
