"""Where a key gets to, when a spec names its variable and when it is written out."""

import sys

import pytest
import yaml

import harness
from harness.errors import InputError, RunError
from tests.support import QUICK, summary
from tests.support.wandb_files import Recorded

KEY = "Made-Up-7q1z"
VARIABLE = {"from_env": "SIMULATOR"}
# It knows the key only backwards, so that the run's copy of it holds none.
MODULE = f"""
import os
import torch
from ray.rllib.callbacks.callbacks import RLlibCallback
from envs.probes import Identity

def check(given):
    if given[::-1] != {KEY[::-1]!r}:
        raise PermissionError(f"the server refuses {{given}}")

class Game(Identity):
    played = 0

    def __init__(self, api_key, lasts=10**9, **others):
        check(api_key)
        self.given, self.lasts = [api_key], lasts
        super().__init__()

    def step(self, actions):
        self.played += 1
        if self.played > self.lasts:
            raise TimeoutError(f"{{self.given[0]}} has expired")
        return super().step(actions)

class Callback(RLlibCallback):
    def __init__(self, login):
        check(login["tokens"][0])

def encoder(shapes, api_key):
    check(api_key)
    return Encoder()

class Encoder(torch.nn.Module):
    def forward(self, observations):
        return torch.cat(list(observations.values()), 1)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "logs_in.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delitem(sys.modules, "logs_in", raising=False)
    monkeypatch.setattr("harness.redaction._known", set())


def spec_with(key, **args):
    return QUICK | {
        "env": {"factory": "logs_in:Game", "args": {"api_key": key, **args}},
        "callbacks": [{"name": "logs_in:Callback", "args": {"login": {"tokens": [key]}}}],
        "network": {"encoder": "logs_in:encoder", "encoder_args": {"api_key": key}},
        "python_path": [],
    }


def files_with(text, folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.name for path in found if text.encode() in path.read_bytes()}


def test_only_a_variables_name_is_stored_and_each_command_reads_it_again(
    cli, tmp_path, monkeypatch
):
    monkeypatch.setenv("SIMULATOR", KEY)
    (tmp_path / "keyed.yaml").write_text(yaml.safe_dump(spec_with(VARIABLE) | {"report": True}))
    run = tmp_path / "results" / "quick" / "a"
    later = [
        ["train", "--local", "--resume", run, "--set=stop.env_steps=400"],
        ["evaluate", run, "--episodes=2"],
        ["export", run],
    ]
    for command in [["train", "--local", "--exp=keyed.yaml", "--run-id=a"], *later]:
        status, output, errors = cli(*command)
        assert status == 0, errors
        assert KEY not in output + errors
    assert not files_with(KEY, run)
    assert files_with("SIMULATOR", run) >= {"spec.yaml", "policy.json"}
    monkeypatch.delenv("SIMULATOR")
    for command in later:
        status, _, errors = cli(*command)
        assert status == 2 and "SIMULATOR is not set" in errors, errors


@pytest.mark.parametrize("text", ["${SIMULATOR}", "$SIMULATOR", "env:SIMULATOR", "from_env: A"])
def test_a_text_stays_a_text(train, monkeypatch, text):
    monkeypatch.setenv("SIMULATOR", KEY)
    with pytest.raises(InputError, match="the server refuses"):
        train(spec=spec_with(text))


@pytest.mark.parametrize(
    ("setting", "explanation"),
    [
        ("seed={from_env: HOME}", "only the arguments of your own code"),
        ("algorithm.learning_rate={from_env: HOME}", "only the arguments of your own code"),
        (f"env.args.login={{from_env: {KEY}}}", "takes a variable's name"),
        ("env.args.api_key=<hidden>", "left out when this spec was printed"),
    ],
)
def test_a_variable_that_cannot_be_read_is_explained(cli, setting, explanation):
    status, _, errors = cli("train", "--exp=quick.yaml", "--dry-run", "--set", setting)
    assert status == 2 and explanation in errors, errors
    assert KEY not in errors


def test_an_error_that_quotes_a_key_is_shown_and_stored_without_it(train, monkeypatch, capfd):
    monkeypatch.setenv("SIMULATOR", KEY)
    with pytest.raises(RunError, match="<hidden> has expired") as failed:
        train({"faults.max_restarts": 0}, spec_with(VARIABLE, lasts=80))
    assert not files_with(KEY, failed.value.result.folder)
    assert KEY not in "".join(capfd.readouterr())


def test_a_written_key_is_not_printed_and_can_move_into_a_variable(cli, tmp_path, monkeypatch):
    (tmp_path / "keyed.yaml").write_text(yaml.safe_dump(spec_with(KEY) | {"report": True}))
    run = tmp_path / "results" / "quick" / "a"
    start = ["--exp=keyed.yaml", "--local", "--run-id=a", "--set", f"env.args.password={KEY}"]
    monkeypatch.setenv("SIMULATOR", KEY)
    moved = ["--set=env.args.api_key={from_env: SIMULATOR}", "--set=stop.env_steps=400"]
    for command in (
        ["train", *start, "--dry-run"],
        ["train", *start],
        ["train", "--local", "--resume", run, *moved],
        ["report", run],
    ):
        status, output, errors = cli(*command)
        assert status == 0, errors
        assert KEY not in output + errors
    assert summary(run)["env_steps"] == 400
    assert files_with(KEY, run) <= {"spec.yaml", "source.yaml", "policy.json", "state.json"}
    keeping = [path for path in run.rglob("*.*") if KEY.encode() in path.read_bytes()]
    assert sys.platform == "win32" or {path.stat().st_mode & 0o077 for path in keeping} == {0}
    assert "report.html" not in files_with(str(tmp_path), run)


@pytest.mark.system
def test_wandb_gets_no_written_key_and_no_local_folder(tmp_path, monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    spec = spec_with(KEY, maps=str(tmp_path / "maps")) | {"wandb": True}
    run = harness.run(spec, local=True).folder
    assert not files_with(KEY, run / "wandb")
    recorded = Recorded(run)
    assert recorded.config["env"]["args"] == {"api_key": "<hidden>", "maps": ".../maps"}
    assert str(tmp_path) not in repr([recorded.config, recorded.summary, recorded.runs])
    (policy,) = recorded.artifacts
    assert "policy.json" in {entry.path for entry in policy.manifest.contents}
