"""Settings and fixtures for every test.

Nothing here imports torch or RLlib, because xdist loads this file before it starts its workers.
"""

import gc
import os
import shutil
import signal
import sys
import tempfile

import pytest
import yaml
from hypothesis import settings

import envs  # noqa: F401 - keeps RLlib from importing TensorFlow
import harness
from envs.meltingpot import install
from harness.commands import run_command
from tests.players.launchers import make_launchers
from tests.support import QUICK, manual, seeds, servers, signals_not_ignored, tiers

# Whatever a test builds from stock Ray stays on loopback too.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
# A dashboard reports once even so, to say that reports are off.
os.environ["RAY_USAGE_STATS_REPORT_URL"] = "http://127.0.0.1:9"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HARNESS_NO_INSTALL"] = "1"
# A slow machine must not make an evaluation start Ray, in this process or in a child.
os.environ["HARNESS_EVALUATE_LOCAL"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Without a file of credentials, Google's client would ask a cloud's metadata address.
os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = os.devnull
# No test uses the developer's accounts.
for name in [name for name in os.environ if name.startswith(("WANDB_", "RAY_ADDRESS", "RAY_API_"))]:
    del os.environ[name]
# Ray asks for a token by default, and would otherwise read or write one in the home folder.
os.environ["RAY_AUTH_TOKEN"] = "a-token-for-tests"
os.environ["HARNESS_BOTS_URL"] = os.environ["HARNESS_BASELINES_URL"] = "http://127.0.0.1:9"
# What tests make or trust is not added to the developer's own record.
_trusted = tempfile.TemporaryDirectory(prefix="trusted-")
os.environ["HARNESS_TRUST_DIR"] = _trusted.name
os.environ["NETRC"] = os.devnull
os.environ["WANDB_BASE_URL"] = "http://127.0.0.1:9"
# The stand-ins for Unity builds are shell scripts that start this Python.
os.environ["PLAYER_PYTHON"] = sys.executable

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.register_profile(
    "wide", derandomize=False, deadline=None, max_examples=1500, database=None
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    """Add the flag that `scripts/parity/official` passes, and the seed of the global generators."""
    parser.addoption("--seed", type=int, default=0, help="seed Python, NumPy and torch differently")
    parser.addoption("--all-substrates", action="store_true", help="test parity on all 49")


def pytest_configure(config):
    """Register our two plugins, and give Windows the stand-ins in its own form."""
    if sys.platform == "win32":
        make_launchers()
    config.pluginmanager.register(tiers)
    config.pluginmanager.register(seeds)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off the million lasting objects that torch and RLlib make."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=install.platform_problem() is not None)
def skip_at_the_lua_engine(request, monkeypatch):
    """Where that engine has no build, skip a test at the moment that it asks for it."""
    if request.path.name != "test_install.py":
        monkeypatch.setattr(install, "platform_problem", lambda: pytest.skip("no Lua engine"))


@pytest.fixture(autouse=True, scope="module")
def _trust_of_the_module(tmp_path_factory):
    """Begin each module with nothing trusted. Its shared fixtures add to this record."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HARNESS_TRUST_DIR", str(folder := tmp_path_factory.mktemp("trusted")))
        yield folder


@pytest.fixture(autouse=True)
def _trust_of_the_test(_trust_of_the_module):
    """Give each test a copy of that record, so that none passes on what another has trusted."""
    folder = tempfile.mkdtemp(dir=_trusted.name)
    shutil.copytree(_trust_of_the_module, folder, dirs_exist_ok=True)
    # With the fixture `monkeypatch` here, every test's patches would outlast its other fixtures.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HARNESS_TRUST_DIR", folder)
        yield


@pytest.fixture
def train(tmp_path):
    """Return a function that trains in this process, by default on the identity probe."""

    def train(overrides=None, spec=QUICK, **options):
        options = {"results_dir": tmp_path, "local": True, **options}
        return harness.run(spec, overrides=overrides, **options)

    return train


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command in this process and gives (status, output, errors).

    The working directory holds `QUICK` as quick.yaml.
    """
    monkeypatch.chdir(tmp_path)
    (tmp_path / "quick.yaml").write_text(yaml.safe_dump(QUICK))

    def cli(command, *arguments):
        capsys.readouterr()
        # A command that has had a signal ignores later ones, which children would inherit.
        numbers = [n for n in signal.Signals if n.name in ("SIGINT", "SIGTERM", "SIGHUP")]
        handlers = {number: signal.getsignal(number) for number in numbers}
        with pytest.raises(SystemExit) as exit_:
            run_command(command, list(map(str, arguments)))
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) == signal.SIG_IGN:
                signal.signal(number, handler)
        return exit_.value.code, *capsys.readouterr()

    return cli


@pytest.fixture
def no_cached_baselines(tmp_path, monkeypatch):
    """Point the harness at an empty cache folder."""
    monkeypatch.setenv("HARNESS_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def default_signals():
    """Let this process and its children hear SIGINT and SIGHUP, also under nohup."""
    with signals_not_ignored():
        yield


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Build the one wheel that the manual's pages are run from, and return where it is unpacked."""
    return manual.install_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="session")
def s3_server():
    """Run the one S3 server that all tests share, and yield the variables that lead to it."""
    with servers.s3_store() as variables:
        yield variables


@pytest.fixture
def s3_url(s3_server, monkeypatch, tmp_path):
    """Let this process and its children use the S3 server, and return an unused URL on it."""
    for name, value in s3_server.items():
        monkeypatch.setenv(name, value)
    return f"s3://runs/{tmp_path.name}"
