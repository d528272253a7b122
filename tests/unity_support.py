"""What the tests of Unity games share."""

import json
import socket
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
# Unity's own recordings, models and configurations, which are not ours to ship.
DATA = ROOT.parent / "shared" / "data" / "unity"


def unitys(name):
    if not (DATA / name).exists():
        pytest.skip(f"Unity's {name} is not in {DATA}")
    return DATA / name


def player(name, *args):
    return {"path": str(PLAYERS / name), "args": list(map(str, args))}


def replaying(folder, messages, *args):
    return player("replay", write_messages(folder, messages), *args)


def two_behaviours(tmp_path, late_at=30):
    """Early has two agents from the start. Late has one, which asks on every other exchange."""

    def message(tick):
        reports = {"Early?team=0": [report(n, [tick % 3], reward=1) for n in (0, 1)]}
        if tick >= late_at and tick % 2 == 0:
            outcome = [report(2, [0, 0], done=True, reward=1)] * (tick % 4 == 0)
            reports["Late?team=1"] = [*outcome, report(2, [1, tick % 3])]
        new = {0: [announcement("Early?team=0", 1)], late_at: [announcement("Late?team=1", 0, [3])]}
        return {"reports": reports, "announce": new.get(tick, [])}

    messages = [message(tick) for tick in range(late_at + 5)]
    return replaying(tmp_path, messages, "--loop-from", late_at + 1)


def unity_spec(env, steps=600, per_update=200):
    return {
        "name": "quick",
        "env": env,
        "network": {"hidden": [16]},
        "algorithm": {"agent_steps_per_update": per_update, "minibatch_size": 100, "epochs": 1},
        "stop": {"policy_agent_steps": steps},
        "python_path": [str(ROOT)],
        "report": False,
    }


def heard(log, event):
    """The details of each line of that kind in a stand-in's log."""
    lines = map(json.loads, Path(log).read_text().splitlines())
    return [details for name, *details in lines if name == event]


def orders_in(log):
    orders = schema.message_class("Orders")
    return [orders.FromString(bytes.fromhex(text)) for (text,) in heard(log, "orders")]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def assert_exported(folder, policy):
    model = (folder / "exports" / f"{policy}.onnx").read_bytes()
    assert contract.breaches(onnx.load_from_string(model)) == []
    description = warm_start.stored_policies(RunFolder(folder))[policy]
    assert model == to_onnx(description, weights(folder, policy))


class Echo(SideChannel):
    channel_id = ECHO
    received = []  # noqa: RUF012 - a test reads it

    def __init__(self):
        self.send(b"hello")

    def on_message(self, message):
        self.received.append(message.payload)
