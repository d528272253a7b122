"""Workers that die, fall silent or never come, and callers that are no workers."""

import contextlib
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from torch import distributed

from harness.errors import RunError
from harness.peers import Group, PeerLostError
from harness.peers.links import Links
from tests.support.peers import outcomes, run_peers

# Longer than a test may take, so a test that ends has not waited for it.
FOR_EVER = 3600
CALLS = {
    "sum": lambda peers: peers.sum(torch.zeros(5)),
    "all_gather": lambda peers: peers.all_gather(1),
}
VICTIM = """
import sys, torch
from harness.peers import Group
store = torch.distributed.FileStore(sys.argv[1], -1)
peers = Group(store, 0, 3, b"secret", "127.0.0.1", 3600)
while True:
    peers.sum(torch.zeros(1_500_000))
"""


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("machines", [[0, 0, 0], [0, 0, 1, 1, 2, 3]], ids=str)
@pytest.mark.parametrize("leaver", [0, 1, 2])
def test_all_notice_a_worker_that_leaves(call, machines, leaver):
    # Nobody returns, and is closed for that reason, before all have noticed.
    noticed = threading.Barrier(len(machines))

    def work(peers):
        if peers.rank == leaver:
            peers.close()
        for _ in range(2):
            with pytest.raises(PeerLostError):
                CALLS[call](peers)
        noticed.wait()

    run_peers(len(machines), work, machines=machines, timeout=FOR_EVER)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the mappings in /proc")
def test_a_killed_leader_is_noticed_and_had_no_file_to_leave(tmp_path):
    path = str(tmp_path / "store")
    victim = psutil.Popen([sys.executable, "-c", VICTIM, path], stdin=subprocess.DEVNULL)
    seen = {}

    def work(rank):
        store = distributed.FileStore(path, -1)
        peers = Group(store, rank, 3, b"secret", f"127.0.0.{rank}", FOR_EVER)
        peers.sum(torch.zeros(1_500_000))
        if rank == 1:
            maps = Path(f"/proc/{victim.pid}/maps").read_text().splitlines()
            seen["shared"] = [line.split(maxsplit=5)[5] for line in maps if " rw-s " in line]
            seen["unix"] = {each.laddr[:1] for each in victim.net_connections("unix")}
            seen["inet"] = {each.laddr.ip for each in victim.net_connections("inet")}
            victim.kill()
        with pytest.raises(PeerLostError):
            while True:
                peers.sum(torch.zeros(1_500_000))

    try:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(work, [1, 2]))
    finally:
        victim.kill()
        victim.wait()
    assert seen == {"shared": ["/memfd:peers (deleted)"], "unix": {"@"}, "inet": {"127.0.0.1"}}


@pytest.mark.parametrize(
    ("machines", "silent", "named"),
    [([0, 0], 1, "Worker 1"), ([0, 0], 0, "Worker 0"), ([0, 1], 0, "A worker on another machine")],
)
@pytest.mark.parametrize("call", CALLS)
def test_a_silent_worker_is_given_up(call, machines, silent, named):
    def attempt(timeout):
        met, over = threading.Barrier(2), threading.Event()

        def work(peers):
            met.wait(timeout)
            if peers.rank == silent:
                return over.wait()
            with pytest.raises(PeerLostError) as loss, contextlib.ExitStack() as stack:
                stack.callback(over.set)
                CALLS[call](peers)
            return str(loss.value)

        return timeout, outcomes(2, work, machines=machines, timeout=timeout)[1 - silent]

    # On a busy machine, a short time may not even be enough to meet.
    attempts = map(attempt, [0.25, 2, 16])
    timeout, message = next(each for each in attempts if isinstance(each[1], str))
    assert message == f"{named} has not answered for {timeout} seconds."


def test_a_worker_that_never_comes_is_given_up():
    with pytest.raises(PeerLostError, match="could not meet"):
        Group(distributed.HashStore(), 0, 2, b"secret", "127.0.0.1", 0.05)


def test_a_value_that_cannot_be_pickled_does_not_leave_the_others_waiting():
    errors = outcomes(
        2, lambda peers: peers.gather(peers.rank and threading.Lock()), timeout=FOR_EVER
    )
    assert [type(error) for error in errors] == [PeerLostError, TypeError]


def test_a_message_without_the_runs_signature_is_not_unpickled():
    def work(peers):
        peers._secret += bytes([peers.rank + 1])
        return peers.broadcast("value")

    first, second = outcomes(2, work, machines=[0, 1])
    assert first == "value" and isinstance(second, RunError) and "signed" in str(second)


def test_the_leader_admits_only_callers_that_know_the_secret():
    leader, follower, callers = Links(FOR_EVER), Links(FOR_EVER), []

    def call(address):
        family = socket.AF_INET if sys.platform == "win32" else socket.AF_UNIX
        callers.append(silent := socket.socket(family))
        silent.connect(address)
        callers.append(wrong := Links(FOR_EVER))
        wrong.connect(0, address, 1, b"another secret")
        follower.connect(0, address, 1, b"secret")

    leader.accept([1], b"secret", call)
    leader.send([1], 7, 8)
    assert follower.receive([0]) == [(7, 8)]
    assert callers[0].recv(1) == b""
    with pytest.raises(PeerLostError):
        callers[1].receive([0])
    for each in (leader, follower, *callers):
        each.close()
