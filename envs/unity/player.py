"""One running copy of a build, and its log."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

from envs import scratch
from envs.unity import guard
from envs.unity.builds import find_program
from envs.unity.errors import UnityError
from envs.unity.settings import Settings

_TAIL_LINES = 15
_TAIL_BYTES = 8192
# With these, a player's gRPC dials the proxy instead of the trainer.
_PROXIES = ("http_proxy", "https_proxy", "grpc_proxy")
# Ctrl-C must reach only the trainer, which has saving to do. Elsewhere a new session does that.
# The guard must also outlive the trainer's console, whose closing ends all that share it.
_NEW_PROCESS_GROUP = sum(
    getattr(subprocess, f, 0) for f in ("CREATE_NEW_PROCESS_GROUP", "CREATE_NO_WINDOW")
)


class Player:
    """A build's process. It runs under the script `guard`, so it cannot outlive the trainer."""

    def __init__(self, settings: Settings, port: int) -> None:
        assert settings.path is not None
        self.program = find_program(settings.path)
        self._temporary = None if settings.log_folder else scratch.make("unity-")
        folder = Path(settings.log_folder or str(self._temporary)).absolute()
        self._output = _new_file(folder, settings.log_name)
        user_log = _log_named_in(list(settings.args))
        self._log = Path(user_log).absolute() if user_log else self._output.with_suffix(".log")
        command = [
            str(self.program),
            *["--mlagents-port", str(port)],
            *(["-nographics", "-batchmode"] if settings.no_graphics else []),
            *(["-logFile", str(self._log)] if user_log is None else []),
            *settings.args,
        ]
        with self._output.open("wb") as output:
            self._guard = subprocess.Popen(
                [sys.executable, "-I", "-S", guard.__file__, *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env={k: v for k, v in os.environ.items() if k.lower() not in _PROXIES},
                start_new_session=True,
                creationflags=_NEW_PROCESS_GROUP,
            )
        self._ending: str | None = None
        if not (first := self._read_line()).isdecimal():
            self._ending = "never started"
            self.close()
            raise UnityError(
                f"The Unity build {self.program} could not be started: {first}. "
                "Check that it is whole, and built for this system and processor."
            )
        self.pid = int(first)

    def ending(self) -> str | None:
        """Return how the player ended, as in "exited with status 1", or None while it runs."""
        if self._ending is None and self._guard.poll() is not None:
            if status := self._read_line():
                self._ending = _describe_status(int(status))
            else:
                guard.end_family(self.pid)
                self._ending = "was killed"
        return self._ending

    def log_tail(self) -> str:
        """Return the last lines of the player's log and output, to follow an error's first line."""
        blocks = []
        for path in (self._log, self._output):
            if lines := _last_lines(path):
                name = "its log" if self._temporary and path.parent == self._output.parent else path
                blocks += [f"The end of {name}:", *(f"  {line}" for line in lines)]
        return "\n".join(blocks or ["The player wrote no log."])

    def wait(self, seconds: float) -> None:
        """Wait at most this long for the player to end."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._guard.wait(seconds)

    def close(self) -> None:
        """Kill the player if it still runs, and delete temporary and empty logs."""
        assert self._guard.stdin and self._guard.stdout
        self._guard.stdin.close()
        self.wait(5)
        self.ending()
        self._guard.stdout.close()
        with contextlib.suppress(OSError):
            if not self._output.stat().st_size:
                self._output.unlink()
        if self._temporary:
            scratch.remove(self._temporary)

    def _read_line(self) -> str:
        assert self._guard.stdout
        return self._guard.stdout.readline().decode().strip()


def _new_file(folder: Path, name: str) -> Path:
    """Create and return a file for the player's output, under a name that no launch has used.

    Unity empties its log as it starts, so a restart must not reuse the crashed player's.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for launch in itertools.count(1):
            path = folder / (f"{name}.out" if launch == 1 else f"{name}-launch{launch}.out")
            with contextlib.suppress(FileExistsError):
                if not path.with_suffix(".log").exists():
                    path.touch(exist_ok=False)
                    break
    except OSError as error:
        raise UnityError(f"Cannot write the player's log in {folder}: {error.strerror}.") from None
    return path


def _log_named_in(args: list[str]) -> str | None:
    """Return the value of a `-logFile` among the user's arguments, or None."""
    lowered = [argument.lower() for argument in args]
    return [*args, ""][lowered.index("-logfile") + 1] if "-logfile" in lowered else None


def _last_lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            text = file.read(_TAIL_BYTES).decode(errors="replace")
    except OSError:
        return []
    return [line.expandtabs()[:200] for line in text.splitlines() if line.strip()][-_TAIL_LINES:]


def _describe_status(status: int) -> str:
    with contextlib.suppress(ValueError):
        if status < 0:
            return f"was killed by {signal.Signals(-status).name}"
    # Windows' statuses for crashes are known by their hexadecimal form.
    return f"exited with status {status:#x}" if status > 0xFFFF else f"exited with status {status}"
