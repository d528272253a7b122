"""The protocol's rules and failures, against players in other processes over real gRPC."""

import contextlib
import struct
import subprocess
import sys
import uuid

import numpy as np
import psutil
import pytest

from envs.unity import UnityError, schema, side_channels
from envs.unity.builds import find_program
from envs.unity.errors import PlayerError
from envs.unity.scene import Scene
from envs.unity.settings import Settings
from tests.players import wire
from tests.players.script import announcement, report
from tests.support import ROOT, wait_until
from tests.support.platforms import not_on_windows, not_under_wine
from tests.support.unity import PLAYERS, Echo, log_entries, orders_in, player, replaying

A, B = "A?team=0", "B?team=1"
OPENING = {"announce": [announcement(A, continuous=1)], "reports": {A: [report(0, [0])]}}


@pytest.fixture
def start(tmp_path):
    """Return a function that starts a `Scene`, which is closed after the test."""
    with contextlib.ExitStack() as stack:

        def start(game, channels=(), **settings):
            scene = Scene(Settings(**game, log_folder=str(tmp_path), **settings), channels)
            stack.callback(scene.close)
            return scene

        yield start


def outcomes(entries):
    """Return (agent, what happened, reward) for each entry."""
    endings = {(False, False): "asks", (True, False): "ends", (True, True): "is cut short"}
    return [(e.agent, endings[e.done, e.truncated], e.reward) for e in entries]


def sent(orders):
    """Return the one continuous action that was sent to each agent, by behaviour."""
    return {
        listed.name: [struct.unpack("<f", each.continuous)[0] for each in listed.agents.each]
        for listed in orders.behaviours
    }


def is_gone(pid):
    """Return whether a process has ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_lives_and_actions_follow_the_rules_of_stepping(start, tmp_path):
    def end(unity_id, **fields):
        return report(unity_id, [0], done=True, **fields)

    def ask(unity_id, **fields):
        return report(unity_id, [0], **fields)

    messages = [
        {"announce": [announcement(A, continuous=1)], "reports": {A: [end(9)], B: []}},
        {"reports": {A: [ask(0, reward=0.5), ask(1), ask(2)]}},
        {"reports": {A: [end(1, reward=1), ask(1), ask(0, reward=2), end(2, cut_short=True)]}},
        {"reports": {A: [end(0, reward=3)]}},
        # 1 changes its behaviour. 3 asks, and is ended before the message leaves.
        {
            "announce": [announcement(B, continuous=1)],
            "reports": {B: [ask(1)], A: [ask(3), end(3), end(1), ask(4)]},
        },
        {"reports": {A: [ask(4, reward=1), end(4, reward=2)], B: [ask(1)]}},
        # After a reset: a terminal that was already queued, then the same id's new life.
        {"reports": {B: [end(1), ask(1)]}},
    ]
    scene = start(replaying(tmp_path, messages))
    steps = [scene.reset()]
    for _ in range(4):
        steps.append(scene.step({e.agent: [e.unity_id + 0.5] for e in steps[-1] if not e.done}))
    assert list(map(outcomes, [*steps, scene.reset()])) == [
        [("A_0", "asks", 0.5), ("A_1", "asks", 0), ("A_2", "asks", 0)],
        [("A_1", "ends", 1), ("A_3", "asks", 0), ("A_0", "asks", 2), ("A_2", "is cut short", 0)],
        [("A_0", "ends", 3)],
        [("A_3", "ends", 0), ("A_5", "asks", 0), ("B_6", "asks", 0)],
        [("A_5", "ends", 3), ("B_6", "asks", 0)],
        [("B_7", "asks", 0)],
    ]
    *answers, reset = orders_in(tmp_path / "player.log")
    assert list(map(sent, answers)) == [
        {},
        {A: [0.5, 1.5, 2.5]},
        {A: [1.5, 0.5]},
        {},
        {A: [0, 4.5], B: [1.5]},
    ]
    assert reset.command == schema.RESET


@pytest.mark.parametrize(("version", "legacy"), [("1.5.0", ()), ("1.2.0", (0.25, 2, 1))])
def test_only_old_players_get_the_legacy_actions(start, tmp_path, version, legacy):
    opening = {**OPENING, "announce": [announcement(A, 1, [3, 2])]}
    scene = start(replaying(tmp_path, [opening, {}], "--protocol", version))
    (entry,) = scene.reset()
    for wrong in ([2, 2], [1.7, 1]):
        with pytest.raises(UnityError, match="not in its space"):
            scene.send({entry.agent: {"continuous": [0.25], "discrete": wrong}})
    scene.step({entry.agent: {"continuous": [0.25], "discrete": [2, 1]}})
    (action,) = orders_in(tmp_path / "player.log")[0].behaviours[0].agents.each
    assert (action.continuous, action.discrete) == (struct.pack("<f", 0.25), [2, 1])
    assert action.legacy == struct.pack(f"<{len(legacy)}f", *legacy)


def test_a_message_above_4_mib_arrives(start, tmp_path):
    values = np.arange(1_200_000, dtype=np.float32)
    big = {"shape": [len(values)], "floats": {"packed": values.tobytes()}}
    (entry,) = start(replaying(tmp_path, [{**OPENING, "reports": {A: [report(0, big)]}}])).reset()
    assert np.array_equal(entry.observation, values)


def test_settings_parameters_and_users_channels_reach_the_game(start, tmp_path, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:9")
    Echo.received.clear()
    scene = start(
        player("balance", "--steps", 2), [Echo()], seed=5, num_areas=2, width=320, time_scale=3
    )
    parameters = {"mass": {"uniform": [2, 3]}, "scale": 1, "a": {"ranges": [[0, 1], [4, 5]]}}
    scene.channels.set_parameters(parameters)
    assert len(scene.reset()) == 24
    scene.channels.set_parameters({**parameters, "scale": {"gaussian": [1, 0.5]}})
    for _ in range(4):
        scene.step({})
    log = tmp_path / "player.log"
    assert log_entries(log, "welcome") == [[5, 2]]
    assert log_entries(log, "engine") == [[0, 320, 84], [1, 5], [2, 3], [3, -1], [4, 60]]
    assert log_entries(log, "parameter") == [
        ["mass", "uniform", [2, 3]],
        ["scale", "constant", [1]],
        ["a", "ranges", [0, 1, 4, 5]],
        ["scale", "gaussian", [1, 0.5]],
    ]
    assert 2.2 < scene.channels.statistics.values()["Balance/Mass"] < 2.8
    assert Echo.received == [b"olleh"]
    assert "HTTP_PROXY" not in psutil.Process(scene.connection.player.pid).environ()
    scene.close()
    assert log_entries(log, "quit") == [[]]


def test_a_channel_that_nothing_reads_is_reported_once(start, tmp_path):
    frames = side_channels.join_frames([(uuid.UUID(int=7), b"x")] * 2)
    scene = start(replaying(tmp_path, [{**OPENING, "side_channel": frames}]))
    scene.reset()
    (note,) = scene.notes
    assert str(uuid.UUID(int=7)) in note


@not_under_wine
def test_players_get_separate_ports_on_loopback_only(start):
    scenes = [start(player("duel")) for _ in range(2)]
    ports = {scene.connection.port for scene in scenes}
    sockets = psutil.Process().net_connections()
    hosts = [
        each.laddr.ip for each in sockets if each.status == "LISTEN" and each.laddr.port in ports
    ]
    assert [host.removeprefix("::ffff:") for host in hosts] == ["127.0.0.1"] * 2
    assert [len(scene.reset()) for scene in scenes] == [16, 16]
    with pytest.raises(UnityError, match=f"Cannot listen on port {min(ports)}"):
        start(player("duel"), port=min(ports))


@not_under_wine
def test_the_editor_dials_in_and_a_second_one_is_turned_away(start):
    scene = start({}, port=0)
    command = [find_program(str(PLAYERS / "duel")), "--mlagents-port", str(scene.connection.port)]
    with contextlib.ExitStack() as stack:

        def press_play():
            editor = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(editor.kill)
            return editor

        press_play()
        assert len(scene.reset()) == 16
        second = psutil.Process(press_play().pid)
        wait_until(second.net_connections)
        assert all(len(scene.step({})) in (16, 32) for _ in range(300))


@not_under_wine
def test_the_editor_is_waited_for_on_loopback_or_on_the_address_given(start):
    for given, address in [({}, "127.0.0.1"), ({"editor_address": "127.0.0.2"}, "127.0.0.2")]:
        port = start({}, port=0, **given).connection.port
        sockets = [each.laddr for each in psutil.Process().net_connections()]
        assert [each.ip.removeprefix("::ffff:") for each in sockets if each.port == port] == [
            address
        ]


@pytest.mark.parametrize(("package", "warnings"), [("1.0.8", 1), ("2.0.1", 0), ("10.0.0", 0)])
def test_a_package_that_will_refuse_the_model_is_named_at_the_start(start, package, warnings):
    scene = start(player("duel", "--package", package))
    scene.reset()
    assert sum("refuse the exported model" in note for note in scene.notes) == warnings


def test_a_player_gets_time_to_quit(start, tmp_path):
    scene = start(player("duel", "--quit-takes", 2.5))
    scene.reset()
    scene.close()
    assert log_entries(next(tmp_path.rglob("player*.log")), "quit")


NAN = {"reports": {A: [report(0, [np.nan])]}}


@pytest.mark.parametrize(
    ("messages", "args", "problem"),
    [
        ([], ["--never-connect"], r"never connected to port \d+ in 5s(.|\n)*playing alone"),
        ([], [], "connected, but no agent asked for a decision(.|\n)*welcome"),
        ([{"reports": {A: []}}], ["--loop-from", 0], "No agent has asked for a decision"),
        ([OPENING], [], "No agent has asked for a decision in 5s"),
        ([], ["--wrong"], "exited with status 2 before it connected(.|\n)*unrecognized arguments"),
        ([], ["--protocol", "2.0.0"], "speaks version 2.0.0 .* this trainer speaks 1.5.0"),
        ([OPENING, {"status": 400}], [], "player quit"),
        ([OPENING, b"\xff\xff"], [], "not of ML-Agents' protocol"),
        ([OPENING, NAN], [], "NaN or infinity in the sensor VectorSensor of A"),
        ([OPENING, {"reports": {A: [report(0, [0], reward=np.inf)]}}], [], "as a reward of A"),
        ([OPENING, {"reports": {A: [report(0, [0, 0])]}}], [], "2 numbers for the shape"),
        ([OPENING, {"reports": {A: [report(0, [0], [0])]}}], [], "2 observations for an agent"),
        ([OPENING, {"reports": {B: [report(0, [0])]}}], [], "never announced"),
        ([OPENING, {"side_channel": b"123"}], [], "side channel's message that is cut short"),
    ],
)
@pytest.mark.system
def test_each_failure_names_its_cause_and_leaves_no_player(
    start, tmp_path, messages, args, problem
):
    waits = problem.startswith(("never connected", "connected, but", "No agent"))
    scene = start(replaying(tmp_path, messages, *args), timeout=5 if waits else 60)
    # On a busy machine, the player's start can take longer than the wait that is tested.
    wait_until(lambda: (tmp_path / "player.log").exists() or scene.connection.player.ending())
    with pytest.raises(UnityError, match=problem) as raised:
        scene.reset()
        scene.step({})
    assert "\nThe end of " in str(raised.value)
    assert isinstance(raised.value, PlayerError) == ("--protocol" not in args)
    scene.close()
    assert is_gone(scene.connection.player.pid)


@not_on_windows("its builds end in .exe")
def test_a_file_that_is_no_program_is_explained(start, tmp_path):
    (tmp_path / "game").write_bytes(b"\0\1\2")
    (tmp_path / "game").chmod(0o755)
    with pytest.raises(UnityError, match="could not be started: Exec format error"):
        start({"path": str(tmp_path / "game")})


def test_blank_cameras_fail_under_no_graphics_and_are_otherwise_reported(start, tmp_path):
    def play(scene):
        scene.reset()
        for _ in range(30):
            scene.step({})
        return scene.notes

    with pytest.raises(UnityError, match=r"camera CameraSensor of Maze was blank.*xvfb-run"):
        play(start(player("maze"), no_graphics=True))
    assert "was blank" in play(start(player("maze", "-nographics")))[0]
    assert play(start(player("maze"))) == []
    empty_grid = {A: [report(0, wire.floats([0] * 8, [2, 2, 2], "Surroundings"))]}
    board = replaying(tmp_path, [{**OPENING, "reports": empty_grid}], "--loop-from", 0)
    assert play(start(board, no_graphics=True)) == []


def test_a_users_log_flag_is_kept(start, tmp_path):
    scene = start(player("duel", "-logfile", tmp_path / "mine.txt", "--crash-after", 1))
    scene.reset()
    with pytest.raises(PlayerError, match=r"status 3(.|\n)*mine.txt(.|\n)*NullReference"):
        scene.step({})
    assert not (tmp_path / "player.log").exists()


TRAINER = """
import sys, time
from envs.unity.scene import Scene
from envs.unity.settings import Settings
scene = Scene(Settings(sys.argv[1], sys.argv[3:], log_folder=sys.argv[2]))
print(scene.connection.player.pid, flush=True)
if not sys.argv[3:]:
    scene.reset()
    sys.exit()
time.sleep(600)
"""


@pytest.mark.parametrize("victims", ["trainer", "guard and trainer", "nobody"])
@pytest.mark.system
def test_no_player_outlives_its_trainer(tmp_path, victims):
    args = [] if victims == "nobody" else ["--never-connect"]
    command = [sys.executable, "-c", TRAINER, PLAYERS / "duel", tmp_path, *args]
    with psutil.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as trainer:
        pid = int(trainer.stdout.readline())
        if victims == "nobody":  # It exits with a call held open, and without closing.
            assert trainer.wait(60) == 0
        else:
            wait_until((tmp_path / "player.log").exists)
            guards = trainer.children() if "guard" in victims else []
            for process in [*guards, trainer]:
                process.kill()
    assert wait_until(lambda: is_gone(pid), seconds=20)


@pytest.mark.system
def test_what_a_wrapper_script_starts_is_ended_too(start, tmp_path):
    script = tmp_path / "wrapper"
    script.write_text(f'#!/bin/sh\n"{PLAYERS}/duel.x86_64" "$@" --never-connect &\nwait\n')
    script.chmod(0o755)
    scene = start({"path": str(script)})
    wait_until((tmp_path / "player.log").exists)
    (real,) = psutil.Process(scene.connection.player.pid).children()
    scene.close()
    assert wait_until(lambda: is_gone(real.pid), seconds=20)
