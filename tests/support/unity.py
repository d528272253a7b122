"""Specs for the stand-in Unity players, readers of their logs, and Unity's real files."""

import json
from pathlib import Path

import onnx
import pytest

from envs.unity import SideChannel, schema
from harness.exporting import contract, to_onnx
from harness.planning import warm_start
from harness.store.run_folder import RunFolder
from tests.players.academy import ECHO
from tests.players.script import announcement, report, write_messages
from tests.support import ROOT, weights

PLAYERS = ROOT / "tests" / "players"
# Unity's recordings, models and configurations, which are not ours to ship.
DATA = ROOT.parent / "shared" / "data" / "unity"


def unity_file(name):
    """Return the path of one of Unity's real files, or skip the test if the file is missing."""
    if not (DATA / name).exists():
        pytest.skip(f"Unity's {name} is not in {DATA}")
    return DATA / name


def player(name, *args):
    """Return the `env` block that starts a stand-in player with these arguments."""
    return {"path": str(PLAYERS / name), "args": list(map(str, args))}


def replaying(folder, messages, *args):
    """Return the `env` block of a player that sends `messages`, which are saved in `folder`."""
    return player("replay", write_messages(folder, messages), *args)


def two_behaviour_messages(late_at=30):
    """Return the messages of a game with two behaviours. The last four can be repeated.

    Early has two agents from the start. Late has one, which first asks for a decision on exchange
    `late_at`, and then on every other exchange.
    """
    announcements = {
        0: [announcement("Early?team=0", 1)],
        late_at: [announcement("Late?team=1", 0, [3])],
    }

    def message(tick):
        reports = {"Early?team=0": [report(n, [tick % 3], reward=1) for n in (0, 1)]}
        if tick >= late_at and tick % 2 == 0:
            ending = [report(2, [0, 0], done=True, reward=1)] if tick % 4 == 0 else []
            reports["Late?team=1"] = [*ending, report(2, [1, tick % 3])]
        return {"reports": reports, "announce": announcements.get(tick, [])}

    return [message(tick) for tick in range(late_at + 5)]


def two_behaviours(folder, late_at=30):
    """Return the `env` block of a player that plays `two_behaviour_messages` for ever."""
    return replaying(folder, two_behaviour_messages(late_at), "--loop-from", late_at + 1)


def unity_spec(env, steps=600, per_update=200):
    """Return a small spec. `steps` and `per_update` count each policy's agent steps."""
    return {
        "name": "quick",
        "env": env,
        "network": {"hidden": [16]},
        "algorithm": {"agent_steps_per_update": per_update, "minibatch_size": 100, "epochs": 1},
        "stop": {"policy_agent_steps": steps},
        "python_path": [str(ROOT)],
        "report": False,
    }


def log_entries(log, event):
    """Return the details of each line of a stand-in player's log that records `event`."""
    lines = map(json.loads, Path(log).read_text().splitlines())
    return [details for name, *details in lines if name == event]


def orders_in(log):
    """Return the trainer's answers that the `replay` player has logged."""
    orders = schema.message_class("Orders")
    return [orders.FromString(bytes.fromhex(text)) for (text,) in log_entries(log, "orders")]


def assert_exported(folder, policy):
    """Check that a run's ONNX model keeps Unity's contract and holds the latest weights."""
    model = (folder / "exports" / f"{policy}.onnx").read_bytes()
    assert contract.breaches(onnx.load_from_string(model)) == []
    description = warm_start.stored_policies(RunFolder(folder))[policy]
    assert model == to_onnx(description, weights(folder, policy))


class Echo(SideChannel):
    """A side channel that sends one message, and keeps the answers in `Echo.received`."""

    channel_id = ECHO
    received = []  # noqa: RUF012 - a test reads it

    def __init__(self):
        self.send(b"hello")

    def on_message(self, message):
        self.received.append(message.payload)
