"""The order of the tiers, the groups, the seeds and the guard against Ray, in a separate pytest.

A sleeping process with the name of Ray's control server stands in for Ray. That the real one is
recognised is checked in `tests/envs/test_stock_rllib.py`.
"""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

SUITE = """
import subprocess, time
import pytest

@pytest.fixture(scope="module")
def cluster():
    with subprocess.Popen(["./gcs_server", "60"]) as head:
        yield
        head.kill()

def test_beside_a_shared_cluster():
    time.sleep(0.6)

def test_unmarked():
    subprocess.run(["./gcs_server", "1"], check=True)

@pytest.mark.learning
def test_learning_in_a_child():
    subprocess.run("./gcs_server 1; true", shell=True, check=True)

@pytest.mark.system
def test_system(cluster):
    time.sleep(0.3)
"""


SHARING = """
import pytest

@pytest.fixture(scope="session")
def server(): pass

@pytest.fixture(scope="module")
def run(): pass

def groups(request):
    return [mark.args[0] for mark in request.node.iter_markers("xdist_group")]

def test_module(run, request):
    assert groups(request) == ["test_suite"]

def test_session(run, server, request):
    assert groups(request) == ["server"]

def test_alone(tmp_path, request):
    assert groups(request) == []
"""


DRAWING = """
import random
import numpy, pytest, torch

def draw():
    return random.random(), numpy.random.random(), torch.rand(1).item()

@pytest.fixture(scope="module")
def shared():
    return draw()

def test_earlier(shared):
    draw()

def test_later(shared):
    print("drew", *shared, *draw())
"""


def run_suite(folder, source, *options, plugin="tests.support.tiers"):
    """Run `source` as a test module with the plugin, and return what pytest printed."""
    (folder / "test_suite.py").write_text(source)
    variables = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", plugin, "--verbose", *options]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.mark.system  # The guard of the outer pytest finds the stand-ins too.
def test_slow_tests_come_first_and_only_system_tests_may_start_ray(tmp_path):
    (tmp_path / "gcs_server").symlink_to(shutil.which("sleep"))
    output = run_suite(tmp_path, SUITE)
    assert re.findall(r"::(\w+) ([A-Z]+)", output) == [
        ("test_system", "PASSED"),
        ("test_learning_in_a_child", "FAILED"),
        ("test_beside_a_shared_cluster", "PASSED"),
        ("test_unmarked", "FAILED"),
    ], output
    assert "test_unmarked started Ray" in output
    assert "Mark it with @pytest.mark.system" in output


@pytest.mark.system
def test_tests_that_share_a_fixture_form_one_group(tmp_path):
    output = run_suite(tmp_path, SHARING)
    assert " 3 passed" in output, output


@pytest.mark.system
def test_draws_depend_on_the_seed_and_not_on_earlier_tests(tmp_path):
    def draws(*options):
        output = run_suite(tmp_path, DRAWING, "--capture=no", *options, plugin="tests.conftest")
        return re.search("drew (.*)", output)[1].split()

    usual = draws()
    assert len(set(usual)) == 6
    assert draws("-k", "test_later") == usual
    assert set(draws("--seed=1")).isdisjoint(usual)
