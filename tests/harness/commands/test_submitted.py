"""What a job is told about the command that submitted it."""

import pytest

from harness.commands.submitted import bundle_of
from harness.commands.train_flags import parse_flags
from harness.runs import closing
from harness.runs.setup.request import Request
from harness.store.run_folder import RunFolder


@pytest.mark.parametrize("flag", ["--env-args", "--env_args"])
def test_a_jobs_resume_command_ends_with_the_players_arguments(monkeypatch, tmp_path, flag):
    ours = ["--exp", "unity", "--results-dir", str(tmp_path), "--run-id", "a"]
    bundle = bundle_of([*ours, flag, "--run-id", "7"], ["harness", "submit", "--"])
    for name, value in bundle.variables.items():
        monkeypatch.setenv(name, value)
    run = RunFolder(tmp_path / "a")
    words = closing._resume_command(run, Request("unity")).split()
    assert words[:3] == ["harness", "submit", "--"]
    flags = parse_flags(words[3:])
    assert (flags.run_id, flags.env_args) == (None, ["--run-id", "7"])
    assert flags.resume == str(run.path)
