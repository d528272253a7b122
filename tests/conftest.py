import os

import pytest
from hypothesis import settings

import envs  # noqa: F401 - keeps RLlib from importing TensorFlow
import harness
from tests.support import QUICK

# Whatever a test builds from stock Ray stays on loopback too.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["HARNESS_NO_INSTALL"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all-substrates", action="store_true", help="test parity on all 49")


@pytest.fixture
def train(tmp_path):
    """Trains in this process, on the identity probe unless told otherwise."""

    def train(overrides=None, spec=QUICK, **options):
        options = {"results_dir": tmp_path, "local": True, **options}
        return harness.run(spec, overrides=overrides, **options)

    return train
