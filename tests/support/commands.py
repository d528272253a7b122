"""Runs the harness's commands in subprocesses, and watches the processes that they start."""

import contextlib
import json
import signal
import subprocess
import sys
import time

import psutil
import yaml

from tests.support.specs import QUICK

# How the titles of Ray's worker processes begin.
RUNNER_TITLE = "ray::ArrayEnvRunner"
TRAINER_TITLE = ("ray::Trial", "ray::ResourceTrainable")
LEARNER_TITLE = "ray::_WrappedExecutable"


def wait_until(condition, seconds=240):
    """Call `condition` until it returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return result


@contextlib.contextmanager
def signals_not_ignored():
    """Give new processes the default handling of SIGINT and SIGHUP, however pytest was started.

    nohup ignores SIGHUP, and a shell ignores SIGINT in a background job. A child inherits an
    ignored signal but not a handler. So a handler that does nothing restores the child's default,
    and this process still survives the signal.
    """
    numbers = [n for n in signal.Signals if n.name in ("SIGINT", "SIGHUP")]
    ignored = [n for n in numbers if signal.getsignal(n) == signal.SIG_IGN]
    for number in ignored:
        signal.signal(number, lambda *_: None)
    try:
        yield
    finally:
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)


class Command:
    """`python -m harness.NAME` in a new process group, as a terminal would start it.

    Without `--exp`, `train` runs `QUICK` into the folder `run`. Leaving the `with` block kills
    whatever the command has left running.
    """

    def __init__(self, folder, *flags, python=(sys.executable,), overrides=None, name="train"):
        (folder / "quick.yaml").write_text(yaml.safe_dump(QUICK))
        self.run = folder / "results" / "quick" / "run"
        self._output = folder / f"output-{time.monotonic_ns()}"
        self._family = set()
        if "--exp" not in flags and name == "train":
            flags = ("--exp", "quick.yaml", "--run-id", "run", *flags)
        sets = [f"--set={key}={json.dumps(value)}" for key, value in (overrides or {}).items()]
        with self._output.open("w") as output, signals_not_ignored():
            self.process = psutil.Popen(
                [*python, "-m", f"harness.{name}", *map(str, flags), *sets],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in [*self.family(), self.process]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        """What the command has printed so far, on both streams."""
        return self._output.read_text()

    def family(self):
        """Return the living processes that the command has started."""
        with contextlib.suppress(psutil.Error):
            self._family |= set(self.process.children(recursive=True))
        return [process for process in self._family if title_of(process)]

    def titled(self, title):
        """Return the command's processes whose title starts with `title`, or one of several."""
        return [process for process in self.family() if title_of(process).startswith(title)]

    def sockets(self):
        """Return the internet sockets that the command and its processes have open now."""
        sockets = []
        for process in [self.process, *self.family()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                sockets += process.net_connections()
        return sockets

    def until(self, condition):
        """Wait for `condition`, and fail if the command ends first."""

        def check():
            self.family()
            assert self.process.poll() is None, f"Status {self.process.returncode}: {self.output}"
            return condition()

        return wait_until(check)

    def until_updates(self, count):
        """Wait until the run has logged `count` updates in all."""
        log = self.run / "metrics.jsonl"
        self.until(lambda: log.exists() and log.read_text().count("\n") >= count)

    def finish(self):
        """Return the exit status, and check that no process and no traceback is left behind."""

        def has_ended():
            self.family()  # A child can be found only while its parent lives.
            return self.process.poll() is not None

        wait_until(has_ended)
        wait_until(lambda: not self.family(), seconds=20)
        assert "Traceback" not in self.output, self.output
        return self.process.returncode


def title_of(process):
    """Return a process's command line, or "" if the process has ended."""
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline()) if process.is_running() else ""
    return ""
