"""One run of clean_up on a private Ray: where it connects, and whether its seed repeats it."""

import dataclasses
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import Command, lines, same_arrays, weights
from tests.support.servers import skip_outside_ci

pytestmark = pytest.mark.system

LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
STRACE = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", "calls", "-e", "connect,sendto"]
SHORT = {"stop.env_steps": 8192, "report": False}


@dataclasses.dataclass
class RayRun:
    """What was seen of the run. `calls` is strace's log, or None if strace cannot run here."""

    folder: Path
    output: str
    socket_addresses: set[str]
    calls: str | None


@pytest.fixture(scope="module")
def ray_run(tmp_path_factory):
    """Train with two runners, as a user who has never started Ray, under strace if possible."""
    folder = tmp_path_factory.mktemp("ray_run")
    can_trace = (
        shutil.which("strace") and subprocess.run([*STRACE, "true"], cwd=folder).returncode == 0
    )
    # From a place that a shell would misread.
    (folder / "Zoë's venv").symlink_to(sys.prefix)
    python = [folder / "Zoë's venv" / "bin" / "python"]
    if can_trace:
        python = [*STRACE, *python]
    run = folder / "results" / "clean_up" / "ray"
    flags = ["--exp", "clean_up", "--run-id", "ray", "--num-workers", 2]
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_AUTH_TOKEN")
        patch.setenv("HOME", str(folder))
        patch.setenv("TMPDIR", str(folder))
        patch.setenv("PYTHONHASHSEED", "1")
        command = Command(folder, *flags, python=python, overrides=SHORT)
    with command:
        command.run = run
        command.until_updates(1)
        sockets = command.sockets()
        assert command.finish() == 0, command.output
    addresses = {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
    calls = (folder / "calls").read_text() if can_trace else None
    return RayRun(run, command.output, addresses, calls)


def test_every_socket_that_is_open_during_training_is_on_loopback(ray_run):
    assert ray_run.socket_addresses
    assert ray_run.socket_addresses <= LOOPBACK


def test_no_process_ever_reaches_beyond_loopback(ray_run):
    if ray_run.calls is None:
        skip_outside_ci("strace is not installed, or may not trace processes here")
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', ray_run.calls))
    assert addresses
    assert addresses <= LOOPBACK


def test_the_output_ends_with_the_reason_and_has_none_of_rays_log(ray_run):
    assert ray_run.output.splitlines()[-1].startswith("Stopped because stop.env_steps")
    assert "INFO" not in ray_run.output


def test_a_local_run_with_the_same_seed_gives_the_same_episodes_and_weights(ray_run, train):
    again = train(spec=ray_run.folder / "spec.yaml").folder
    assert len(lines(again, "episodes.jsonl")) >= 2
    assert lines(ray_run.folder, "episodes.jsonl") == lines(again, "episodes.jsonl")
    assert same_arrays(weights(ray_run.folder), weights(again))


@pytest.mark.parametrize("change", [{"seed": 1}, {"env.deterministic": False}], ids=str)
def test_another_seed_or_a_nondeterministic_engine_gives_other_weights(ray_run, train, change):
    other = train(change, ray_run.folder / "spec.yaml").folder
    assert not same_arrays(weights(ray_run.folder), weights(other))
