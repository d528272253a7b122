"""`Graphed` replays only what gives the bits of the work itself, on a stand-in or a real GPU."""

import contextlib
import random
import threading

import pytest
import torch

from harness.policy.graphs import Graphed
from harness.policy.lookup import Lookup
from tests.support.devices import needs_cuda
from tests.support.graphs import recording


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    with recording() if request.param == "cpu" else contextlib.nullcontext():
        yield torch.device(request.param)


class Summing:
    """Adds up the numbers that it is given, each times a factor."""

    def __init__(self, device, factor=lambda self: 2, is_users=False):
        self.given, self.total = torch.zeros(2, device=device)
        self.factor, self.kept, self.notes, self.calls = factor, {}, [], 0
        self.graphed = Graphed("Summing", device, self.notes, True, is_users)

    def work(self):
        self.calls += 1
        self.total += self.factor(self) * self.given
        return {"half": self.total / 2}

    def sums(self, numbers):
        found = []
        for self.number in numbers:
            self.given.fill_(self.number)
            results = self.graphed(self.work, lambda: (self.total, self.kept))
            found.append(2 * results["half"].item())
        return found


@pytest.mark.parametrize(("is_users", "calls", "further"), [(False, 3, 2), (True, 4, 4)])
def test_work_has_its_effect_once_for_each_call_and_is_then_only_replayed(
    device, is_users, calls, further
):
    summing = Summing(device, is_users=is_users)
    assert summing.sums(range(1, 7)) == [2, 6, 12, 20, 30, 42]
    assert summing.calls == calls
    summing.factor = lambda self: -1
    summing.graphed.renew()
    assert summing.sums(range(1, 7)) == [41, 39, 36, 32, 27, 21]
    assert (summing.calls, summing.notes) == (calls + further, [])


def counts(summing):
    summing.kept["count"] = summing.kept.get("count", 0) + 1
    return 1 if summing.kept["count"] < 5 else 0


@pytest.mark.parametrize(
    ("factor", "is_users", "expected", "words"),
    [
        (lambda self: self.number, False, [1, 5, 14, 30, 55], "its replay gave other numbers"),
        (lambda self: self.given.item(), False, [1, 5, 14, 30, 55], "capturing it raised"),
        # The next two would pass a comparison.
        (counts, True, [1, 3, 6, 10, 10], "it changes Python objects"),
        (lambda self: random.random() < 2, True, [1, 3, 6, 10, 15], "draws random numbers"),
    ],
)
def test_work_that_a_graph_would_get_wrong_goes_on_eagerly(
    device, factor, is_users, expected, words
):
    summing = Summing(device, factor, is_users)
    assert summing.sums(range(1, 6)) == expected
    summing.graphed.renew()
    summing.sums(range(4))
    (note,) = summing.notes
    assert note.startswith("Summing runs without a CUDA graph") and words in note
    # A capture that has failed must leave the device usable.
    assert torch.rand(9, device=device).sum() > 0
    assert Summing(device).sums([1, 2, 3]) == [2, 6, 12]


def test_so_does_work_whose_objects_cannot_be_looked_into(device):
    summing = Summing(device)
    summing.kept["lock"] = threading.Lock()
    assert summing.sums(range(1, 5)) == [2, 6, 12, 20]
    assert "looking into its objects raised TypeError" in summing.notes[0]


def test_a_later_comparison_finds_a_number_that_has_gone_stale(device):
    summing = Summing(device)
    assert summing.sums([1, 2, 3]) == [2, 6, 12]
    summing.factor = lambda self: 1
    summing.graphed.compare_again()
    assert summing.sums([4, 5]) == [16, 21]
    assert "its replay gave other numbers" in summing.notes[0]


def test_a_graph_outlives_another_that_has_shared_its_stream(device):
    """On a GPU, freeing a graph frees cuBLAS's workspace, which a long thin product uses."""
    given, notes = torch.rand(2**17, 16, device=device), []

    def work():
        return {"product": given.T @ given}

    kept, dropped = (Graphed("A product", device, notes, True, False) for _ in range(2))
    for graphed in (kept, dropped) * 2:
        expected = graphed(work, lambda: ())["product"].clone()
    del dropped, graphed
    torch.cuda.empty_cache()
    assert torch.equal(kept(work, lambda: ())["product"], expected)
    assert not notes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [0, 1e-20, 1, 1e20])
def test_the_lookup_of_tiles_is_an_embedding_whose_gradient_has_no_order(device, dtype, size):
    table = torch.randn(5, 16, device=device, dtype=dtype, requires_grad=True)
    indices = torch.randint(4, (300, 7), device=device, dtype=torch.int32)
    above = (size * torch.randn(300, 7, 16, device=device)).to(dtype)
    assert torch.equal(Lookup.apply(indices, table), table[indices])
    first, second = (
        torch.autograd.grad(Lookup.apply(indices[order], table), table, above[order])[0]
        for order in (slice(None), torch.randperm(300))
    )
    assert torch.equal(first, second)
    exact = torch.zeros_like(table).double().index_put_((indices.long(),), above.double(), True)
    torch.testing.assert_close(first, exact.to(dtype), rtol=torch.finfo(dtype).eps, atol=size / 1e9)


def test_a_cpu_just_does_the_work():
    summing = Summing(torch.device("cpu"), lambda self: self.number)
    assert (summing.sums([1, 2, 3]), summing.calls, summing.notes) == ([1, 5, 14], 3, [])
