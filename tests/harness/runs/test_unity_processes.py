"""Unity runs in subprocesses: the Editor, signals, and several learners."""

import signal
import subprocess

import psutil
import pytest
import yaml

from tests.players.script import write_messages
from tests.support import Command, lines, summary
from tests.support.commands import title_of
from tests.support.servers import free_port
from tests.support.unity import (
    PLAYERS,
    assert_exported,
    player,
    two_behaviour_messages,
    two_behaviours,
    unity_spec,
)

pytestmark = pytest.mark.system


def unity_command(tmp_path, spec, *flags):
    """Start `train` on a spec."""
    (tmp_path / "game.yaml").write_text(yaml.safe_dump(spec))
    return Command(tmp_path, "--exp", "game.yaml", "--run-id", "run", *flags)


def players_of(command):
    """Return the stand-in players that a command has running."""
    return [each for each in command.family() if "tests.players." in title_of(each)]


def test_the_editor_dials_once_and_leaving_play_mode_keeps_the_model(tmp_path):
    port = free_port()
    with unity_command(
        tmp_path, unity_spec({"kind": "unity", "editor_port": port}, "1M")
    ) as command:
        command.until(lambda: f"Listening on port {port}. Press Play" in command.output)
        leaving = {"status": 400}
        messages = write_messages(tmp_path, [*two_behaviour_messages(late_at=150), leaving])
        editor = [PLAYERS / "replay.x86_64", messages, "--mlagents-port", str(port)]
        subprocess.run(editor, check=True, capture_output=True, timeout=120)
        assert command.finish() == 1
        assert command.output.endswith("Failed: The Unity Editor left Play mode.\n")
    assert summary(command.run)["agent_steps"] == 200
    assert_exported(command.run, "Early")


def test_several_learners_and_runners_take_a_late_behaviour_and_export_on_ctrl_c(tmp_path):
    spec = unity_spec(two_behaviours(tmp_path, late_at=150), "1M")
    with unity_command(tmp_path, spec, "--num-workers", 2, "--num-learners", 2) as command:
        command.until_updates(1)
        command.until(lambda: "policy_loss" in lines(command.run)[-1]["policies"].get("Late", {}))
        players_of(command)[0].kill()
        command.until(lambda: "was killed by SIGKILL" in command.output)
        command.process.send_signal(signal.SIGINT)
        assert command.finish() == 130
        assert "ONNX model:" in command.output
    for policy in ("Early", "Late"):
        assert_exported(command.run, policy)


@pytest.mark.parametrize(("flags", "name"), [([], "SIGKILL"), (["--local"], "SIGINT")])
def test_a_player_that_never_connects_does_not_outlive_the_run(tmp_path, flags, name):
    spec = unity_spec({**player("duel", "--never-connect"), "timeout": "1h"})
    with unity_command(tmp_path, spec, "--num-envs", 2, *flags) as command:
        command.until(lambda: len(players_of(command)) == 2)
        command.process.send_signal(number := signal.Signals[name])
        assert command.finish() == (130 if flags else -number)
    assert not [
        each for each in psutil.process_iter(["cmdline"]) if str(tmp_path) in str(each.info)
    ]
