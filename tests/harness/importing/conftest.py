"""What Unity's own trainer makes, for tests to compare with."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.servers import skip_outside_ci

PACKAGES = Path(sys.prefix, "tools", "mlagents")
# Its wire protocol is not used here, and its schemas are too old for our protobuf.
START = """
import numpy, runpy, sys, unittest.mock
numpy.float = float  # It was written for an older NumPy.
sys.modules["tensorflow"] = None  # TensorBoard would take long to import it.
for name in sys.argv[2:]:
    sys.modules[f"mlagents_envs.communicator_objects.{name}"] = unittest.mock.MagicMock()
runpy.run_module("tests.harness.importing.reference", run_name="__main__")
"""


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The folder that `reference.py` has written. It has a run for each case."""
    if not PACKAGES.is_dir():
        skip_outside_ci(f"mlagents is not installed in {PACKAGES}, as .ci/run does")
    folder = tmp_path_factory.mktemp("mlagents")
    variables = {"PYTHONPATH": f"{PACKAGES}{os.pathsep}{ROOT}"}
    schemas = [each.stem for each in PACKAGES.glob("mlagents_envs/communicator_objects/*_pb2*.py")]
    command = [sys.executable, "-c", START, folder, *schemas]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder
