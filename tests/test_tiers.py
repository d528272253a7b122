"""The order of the tiers and the guard against Ray, in a pytest of their own.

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


@pytest.mark.system  # The guard of this session finds the stand-ins too.
def test_slow_tests_come_first_and_only_system_tests_may_start_ray(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "gcs_server").symlink_to(shutil.which("sleep"))
    variables = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "tests.tiers", "--verbose"]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert re.findall(r"::(\w+) ([A-Z]+)", done.stdout) == [
        ("test_system", "PASSED"),
        ("test_learning_in_a_child", "FAILED"),
        ("test_beside_a_shared_cluster", "PASSED"),
        ("test_unmarked", "FAILED"),
    ], done.stdout + done.stderr
    assert "test_unmarked started Ray" in done.stdout
    assert "Mark it with @pytest.mark.system" in done.stdout
