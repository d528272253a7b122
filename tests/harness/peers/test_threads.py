"""Workers that are threads of one process."""

import random
import threading

import numpy as np
import pytest
import torch

from harness.errors import RunError
from harness.peers import PeerLostError, ThreadGroup
from tests.support.peers import run_peers

either_way = pytest.mark.parametrize("take_turns", [False, True])


@either_way
def test_threads_get_what_processes_get_to_the_bit(take_turns):
    gradients = torch.randn(3, 400_000)

    def work(peers):
        peers.average(mean := gradients[peers.rank].clone())
        own = {"rank": peers.rank}
        objects = peers.gather(own), peers.all_gather(own), peers.broadcast(own)
        own.clear()
        return mean.numpy().tobytes(), objects

    group, expected = ThreadGroup(3, take_turns), run_peers(3, work)
    for _ in range(2):
        assert group.run(lambda rank: work(group.peers[rank])) == expected


def test_turns_go_round_in_order_and_each_worker_keeps_its_thread():
    group, order = ThreadGroup(3, take_turns=True), []

    def work(rank):
        for _ in range(2):
            order.append(rank)
            group.peers[rank].gather(None)
        order.append(rank)
        return threading.current_thread()

    threads = group.run(work)
    assert order == [0, 1, 2] * 3
    assert threads[0] is threading.current_thread() and len(set(threads)) == 3
    assert group.run(work) == threads


def test_workers_that_take_turns_each_have_their_own_generators():
    def seed(rank):
        random.seed(rank), np.random.seed(rank), torch.manual_seed(rank)

    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def draw_twice(rank):
        first = draw()
        group.peers[rank].gather(None)
        return [first, draw()]

    expected = [(seed(rank), [draw() for _ in range(3)])[1] for rank in range(3)]
    group = ThreadGroup(3, take_turns=True)
    group.run(seed)
    assert group.run(draw_twice) == [draws[:2] for draws in expected]
    assert draw() == expected[0][2]


@either_way
@pytest.mark.parametrize("failing", [0, 1, 2])
def test_a_workers_own_error_is_the_one_raised(take_turns, failing):
    group = ThreadGroup(3, take_turns)

    def work(rank):
        group.peers[rank].gather(None)
        if rank == failing:
            raise KeyError(rank)
        group.peers[rank].sum(torch.zeros(1))

    with pytest.raises(KeyError):
        group.run(work)
    assert group.run(lambda rank: group.peers[rank].broadcast(rank)) == [0, 0, 0]


@either_way
def test_nobody_waits_for_a_worker_that_has_returned_or_closed(take_turns):
    group = ThreadGroup(2, take_turns)
    with pytest.raises(PeerLostError, match="Worker 1 has left"):
        group.run(lambda rank: rank or group.peers[rank].gather(None))
    group.peers[0].close()
    with pytest.raises(PeerLostError, match="Worker 0 has left"):
        group.run(lambda rank: group.peers[rank].gather(None))


@either_way
def test_threads_that_make_different_calls_are_told_so(take_turns):
    group = ThreadGroup(2, take_turns)
    with pytest.raises(RunError, match="out of step"):
        group.run(lambda rank: group.peers[rank].sum(torch.zeros(1 + rank)))
