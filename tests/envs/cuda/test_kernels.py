"""Compiling a body for a GPU, and launching it on a stand-in for the driver."""

import importlib.metadata
import re
import tomllib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from envs.compiling import compiled
from envs.cuda import cubins, numba_private
from envs.cuda.arguments import Records, type_of
from envs.cuda.launching import Gpu
from tests.support import ROOT
from tests.support.devices import emulated_gpu, needs_cuda, needs_the_extra

pytestmark = needs_the_extra

H100 = 9, 0
POINT = np.dtype([("flag", "u1"), ("place", [("x", "i2"), ("ys", "f8", (2, 3))])], align=True)


@compiled
def multiply_and_add(index, numbers):
    numbers[index, 0] = numbers[index, 0] * numbers[index, 1] + numbers[index, 2]


@compiled
def count_visit(index, visits, forbidden):
    if index == forbidden:
        raise ValueError("This index is forbidden.")
    visits[index] += 1


@compiled
def move_point(index, places, step):
    places[index].x += step
    places[index].ys[1, 2] = index


def numbers():
    return (torch.zeros(1, 3, dtype=torch.float64),)


def no_error(device="cpu"):
    return torch.zeros(1, dtype=torch.int64, device=device)


def test_the_private_names_are_those_of_the_pinned_version_and_stand_in_one_file():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (requirement,) = project["optional-dependencies"]["gpu"]
    assert requirement.startswith(f"numba-cuda[cu13]=={numba_private.VERSION};")
    assert importlib.metadata.version("numba-cuda") == numba_private.VERSION
    sources = [path for package in ("envs", "harness") for path in (ROOT / package).rglob("*.py")]
    importing = re.compile(r"numba\.cuda|from numba import .*cuda")
    users = [path.name for path in sources if importing.search(path.read_text(encoding="utf-8"))]
    assert users == ["numba_private.py"]


def test_no_multiplication_is_fused_and_a_users_own_kernels_are_left_as_they_were():
    ptx, _ = numba_private.to_ptx(multiply_and_add, type_of(numbers()), H100)
    # Without `.rn`, NVIDIA's assembler would still be free to fuse them.
    assert re.findall(r"\b(?:mul|add|fma)\S*\.f64", ptx) == ["mul.rn.f64", "add.rn.f64"]

    from numba import cuda, float64

    def own(values):
        values[0] = values[0] * values[1] + values[2]

    assert "fma.rn.f64" in cuda.compile_ptx(own, (float64[::1],), cc=H100)[0]


def test_a_raise_stores_its_number_and_ends_the_thread_in_nvidias_own_code():
    ptx, _ = numba_private.to_ptx(count_visit, type_of((no_error(), 0)), H100)
    numbers_by_message = {text: number for number, text in numba_private.MESSAGES.items()}
    number = numbers_by_message["This index is forbidden."]
    assert re.search(rf"\b{number};\s+st\S*\.u64 [^;]+;\s+(//.*\s+)?exit;", ptx)


def test_numba_cuda_gets_the_function_that_numpy_has_dropped(monkeypatch):
    monkeypatch.delattr(np, "row_stack", raising=False)
    with numba_private._adapted(H100):
        assert np.row_stack is np.vstack
    assert not hasattr(np, "row_stack")


def test_a_kernel_that_takes_other_arguments_than_it_would_get_is_refused():
    ptx, _ = numba_private.to_ptx(multiply_and_add, type_of(numbers()), H100)
    with pytest.raises(RuntimeError, match="18 parameters, and not 19"):
        cubins.assemble(ptx, (*numbers(), 1), H100)


def test_a_cubin_is_kept_with_its_messages_for_each_card(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HARNESS_CACHE_DIR", str(tmp_path))

    def fetch(capability):
        cubin = cubins.cubin_for(count_visit, (no_error(), 0), capability, "a test")
        return cubin, "Compiling a test for the GPU" in capsys.readouterr().err

    first, was_compiled = fetch(H100)
    assert was_compiled
    assert "This index is forbidden." in first.messages.values()
    assert fetch(H100) == (first, False)
    (path,) = tmp_path.rglob("*.zip")
    path.write_bytes(path.read_bytes().replace(b"\x7fELF", b"\0\0\0\0"))
    assert fetch(H100)[1]
    assert not fetch(H100)[1]
    for capability in (7, 5), (12, 0):
        other, was_compiled = fetch(capability)
        assert was_compiled
        assert other.code != first.code


def test_a_cache_that_cannot_be_written_is_named(monkeypatch, capsys):
    monkeypatch.setenv("HARNESS_CACHE_DIR", __file__)
    assert cubins.cubin_for(multiply_and_add, numbers(), H100, "a test").code
    assert "Set HARNESS_CACHE_DIR" in capsys.readouterr().err


@given(st.integers(1, 1500), st.integers(1, 3), st.sampled_from([None, "a long body"]))
def test_every_index_is_visited_once(count, multiprocessors, label):
    visits = torch.zeros(count + 200, dtype=torch.int64)
    with emulated_gpu(multi_processor_count=multiprocessors):
        Gpu("cuda")(count_visit, count, (visits, -1), no_error(), label)
    assert visits.tolist() == [1] * count + [0] * 200


def check_errors(gpu):
    visits, error = torch.zeros(5, dtype=torch.int64, device=gpu.device), no_error(gpu.device)
    gpu(count_visit, 5, (visits, 3), error)
    assert gpu.message_of(int(error)) == "This index is forbidden."
    assert visits[3] == 0
    visits.zero_()
    gpu(count_visit, 5, (visits, -1), error)
    assert not visits.any()
    gpu(count_visit, 5, (visits, -1), error.zero_())
    assert visits.all()


def test_an_error_keeps_its_message_and_stops_all_later_work():
    with emulated_gpu():
        check_errors(Gpu("cuda"))


@needs_cuda
def test_an_error_does_the_same_on_a_gpu():
    check_errors(Gpu("cuda"))


def test_a_field_of_records_is_the_same_memory_to_torch_numpy_and_a_kernel():
    points = Records.of(np.zeros(4, POINT), torch.device("cpu"))
    points["place"]["x"][:] = torch.arange(4)
    with emulated_gpu():
        Gpu("cuda")(move_point, 4, (points["place"], 10), no_error())
    assert points.numpy()["place"]["x"].tolist() == [10, 11, 12, 13]
    assert points["place"]["ys"][:, 1, 2].tolist() == [0, 1, 2, 3]
    assert not points["flag"].any()
