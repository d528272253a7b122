"""What the workers of a run get from each exchange, on one machine and on several."""

import functools
import mmap
import sys
import threading
import types
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.errors import RunError
from harness.peers import PeerLostError, Peers, join, links
from harness.peers.leaders import Leaders
from harness.peers.machine import SLOT_BYTES
from tests.support.peers import run_peers

LAYOUTS = [[0, 0], [0, 0, 0, 0, 0], [0, 1], [1, 0, 1, 2, 0]]


def summed(tensors, machines=None):
    def work(peers):
        peers.sum(own := tensors[peers.rank].clone())
        return own

    return run_peers(len(tensors), work, machines=machines)


def test_a_lone_worker_keeps_what_it_has():
    peers, tensor = join(b"", "127.0.0.1", 1), torch.tensor([3.0])
    peers.sum(tensor)
    peers.average(tensor)
    assert (type(peers), peers.rank, peers.count, tensor.item()) == (Peers, 0, 1, 3.0)
    assert (peers.gather("a"), peers.all_gather("a"), peers.broadcast("a")) == (["a"], ["a"], "a")


@settings(max_examples=20)
@given(
    machines=st.lists(st.integers(0, 2), min_size=2, max_size=5),
    shape=st.lists(st.integers(0, 5), max_size=3),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8]),
)
def test_any_shape_and_type_is_added_up(machines, shape, dtype):
    tensors = [torch.randint(20, shape).to(dtype) for _ in machines]
    for total in summed(tensors, machines):
        assert total.dtype == dtype and torch.equal(total, sum(tensors))


@pytest.mark.parametrize("size", [1000, 250_001, SLOT_BYTES // 4, SLOT_BYTES // 4 + 1])
def test_one_machine_adds_in_order_of_rank_however_many_workers_help(size):
    tensors = [torch.randn(size) for _ in range(5)]
    in_order = functools.reduce(torch.add, tensors)
    assert not torch.equal(in_order, functools.reduce(torch.add, tensors[::-1]))
    assert all(torch.equal(total, in_order) for total in summed(tensors))


@pytest.mark.parametrize("size", [1, 1000, 1001])
def test_a_machine_for_each_worker_gives_the_bits_of_one_machine(size):
    tensors = [torch.randn(size) for _ in range(4)]
    in_order = functools.reduce(torch.add, tensors)
    assert all(torch.equal(total, in_order) for total in summed(tensors, range(4)))


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback")
def test_machines_talk_on_the_interface_that_the_user_names(monkeypatch):
    def addresses():
        before = set(psutil.Process().net_connections())

        def work(peers):
            now = set(psutil.Process().net_connections())
            peers.all_gather(None)
            return {each.laddr.ip for each in now - before if each.status == "LISTEN"}

        return run_peers(2, work, machines=[1, 2])[0]

    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    assert addresses() == {"127.0.0.2", "127.0.0.3"}
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert addresses() == {"127.0.0.1"}


def test_several_machines_get_the_same_bits_in_every_run():
    machines = [1, 0, 1, 2, 0, 3]
    tensors = [torch.randn(SLOT_BYTES // 4 + 77) for _ in machines]
    first, *others = summed(tensors, machines) + summed(tensors, machines)
    assert all(torch.equal(first, other) for other in others)
    torch.testing.assert_close(first, sum(tensors))


def test_a_parameter_and_a_strided_view_are_averaged_in_place():
    def work(peers):
        parameter = torch.nn.Parameter(torch.full([2], 1.0 + peers.rank))
        table = torch.full([2, 2], 2.0 * peers.rank)
        peers.average(parameter)
        peers.average(table[:, 0])
        return parameter.tolist(), table.tolist()

    assert run_peers(2, work) == [([1.5, 1.5], [[1, 0]] * 2), ([1.5, 1.5], [[1, 2]] * 2)]


@pytest.mark.parametrize("machines", LAYOUTS, ids=str)
def test_calls_in_quick_succession_never_see_each_others_data(machines):
    ranks = range(len(machines))

    def work(peers):
        for turn in range(15):
            peers.sum(tensor := torch.full([200_000 if turn % 5 == 0 else 3], turn + peers.rank))
            assert (tensor == sum(turn + rank for rank in ranks)).all()
            assert peers.broadcast((turn, peers.rank)) == (turn, 0)
            everyone = [(turn, rank) for rank in ranks]
            assert peers.all_gather((turn, peers.rank)) == everyone
            assert peers.gather((turn, peers.rank)) == ([] if peers.rank else everyone)
        return peers.rank, peers.count

    assert run_peers(len(ranks), work, machines=machines) == [(r, len(ranks)) for r in ranks]


def test_a_pair_adds_up_many_long_vectors_in_a_row():
    tensors = torch.randn(2, SLOT_BYTES // 4 + 1000)
    sizes = [1000, 1000, 1000, len(tensors[0]), 7] * 4

    def work(peers):
        totals = [(turn + tensors[peers.rank, :size]) for turn, size in enumerate(sizes)]
        for total in totals:
            peers.sum(total)
        return totals

    expected = [(turn + tensors[:, :size]).sum(0) for turn, size in enumerate(sizes)]
    torch.testing.assert_close(run_peers(2, work), [expected] * 2, rtol=0, atol=0)


def test_objects_of_unequal_sizes_arrive_whole():
    sizes = [0, 2 * SLOT_BYTES + 5, 3]
    values = [np.random.default_rng(size).bytes(size) for size in sizes]
    results = run_peers(3, lambda peers: peers.all_gather(values[peers.rank]), machines=[0, 1, 1])
    assert all(result == values for result in results)


def test_bytes_that_fill_a_slot_exactly_arrive_whole():
    data = np.random.default_rng(0).bytes(SLOT_BYTES)

    def work(peers):
        return peers._machine.broadcast(data) == data, peers._machine.gather(data) == [data] * 2

    assert run_peers(2, work) == [(True, True), (True, False)]


@pytest.mark.parametrize(
    "other",
    [
        lambda peers: peers.sum(torch.zeros(4)),
        lambda peers: peers.sum(torch.zeros(3, dtype=torch.int32)),
        lambda peers: peers.gather(None),
    ],
)
@pytest.mark.parametrize(("count", "odd"), [(3, 2), (2, 0), (2, 1)])
def test_workers_that_make_different_calls_are_told_so(other, count, odd):
    with pytest.raises(RunError, match="out of step"):
        run_peers(count, lambda own: other(own) if own.rank == odd else own.sum(torch.zeros(3)))


@pytest.mark.skipif(sys.platform != "linux", reason="stands in for the other systems")
@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_the_sockets_of_the_other_systems_serve_too(platform, monkeypatch):
    monkeypatch.setattr(links, "sys", types.SimpleNamespace(platform=platform))
    if platform == "win32":
        named = {}

        def by_name(descriptor, size, tagname):
            return named.setdefault(tagname, mmap.mmap(descriptor, size))

        monkeypatch.setattr(links, "mmap", types.SimpleNamespace(mmap=by_name))
    totals = summed([torch.tensor(2**rank) for rank in range(4)], [0, 0, 1, 1])
    assert [total.item() for total in totals] == [15] * 4


@pytest.mark.parametrize(("gpus", "groups"), [("abc", 3), ("aba", 0)])
def test_nccl_serves_workers_with_a_gpu_each_and_is_not_entered_after_a_loss(
    gpus, groups, monkeypatch
):
    own, made = threading.local(), []

    def gloo_for_nccl(store, rank, count, timeout):
        gloo = Leaders(store, rank, count, "127.0.0.1", timeout.total_seconds())._gloo
        made.append(nccl := mock.Mock(allreduce=mock.Mock(wraps=gloo.allreduce)))
        return nccl

    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: own)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", gloo_for_nccl, raising=False)

    def work(peers):
        own.uuid = gpus[peers.rank]
        peers.average(tensor := torch.tensor([float(peers.rank)]))
        if peers.rank != 1:
            with pytest.raises(PeerLostError):
                peers.average(tensor)
        return tensor.item()

    assert run_peers(3, work) == [1, 1, 1]
    assert [(each.allreduce.call_count, each.abort.call_count) for each in made] == [
        (1, 1)
    ] * groups
