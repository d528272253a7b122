"""Calls the functions of `object_server` in its process, which starts on first use."""

import atexit
import contextlib
import itertools
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from harness.store import object_server

# The variables that say where the storage is and who we are. New values need a new process.
_SETTINGS = ("AWS_", "GOOGLE_", "CLOUD_STORAGE_")
_ENDED = "the process that talks to it has ended"

_lock = threading.Lock()
_server: "_Server | None" = None


def call(action: Callable[..., Any], url: str, *arguments: Any) -> Any:
    """Return what an action of `object_server` gives for the object at `url`. Raise `OSError`."""
    global _server
    scheme, _, key = url.partition("://")
    with _lock:
        settings = {name: v for name, v in os.environ.copy().items() if name.startswith(_SETTINGS)}
        if _server is None or not _server.is_alive() or _server.settings != settings:
            if _server is not None:
                _server.close()
            _server = _Server(settings)
        reply = _server.send(action.__name__, scheme, key, *arguments)
    return reply.result()


class _Server:
    """One process of `object_server`, and the requests that it has yet to answer."""

    def __init__(self, settings: dict[str, str]) -> None:
        self.settings = settings
        self._has_ended = False
        self._open: dict[int, Future[Any]] = {}
        self._numbers = itertools.count()
        # In a session of its own, so that it is there for the last save after a signal.
        self._process = subprocess.Popen(
            [sys.executable, "-P", object_server.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        threading.Thread(target=self._listen, name="harness-storage", daemon=True).start()
        atexit.register(self.close)

    def is_alive(self) -> bool:
        """Return whether it still takes requests."""
        return not self._has_ended and self._process.poll() is None

    def send(self, *request: Any) -> Future[Any]:
        """Send a request, and return its future reply."""
        assert self._process.stdin is not None
        number = next(self._numbers)
        reply = self._open[number] = Future[Any]()
        try:
            pickle.dump((number, *request), self._process.stdin)
            self._process.stdin.flush()
        except BaseException:  # After half a request, as on Ctrl-C, it can read no other.
            self.close()
            raise
        if self._has_ended:
            raise OSError(_ENDED)
        return reply

    def close(self) -> None:
        """End the process. Open requests fail."""
        assert self._process.stdin is not None
        self._has_ended = True
        self._process.kill()
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        self._process.wait()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with contextlib.suppress(EOFError, pickle.UnpicklingError), self._process.stdout as pipe:
            while True:
                number, result, problem = pickle.load(pipe)
                if problem is None:
                    self._open.pop(number).set_result(result)
                else:
                    self._open.pop(number).set_exception(OSError(problem))
        self._has_ended = True
        while self._open:
            self._open.popitem()[1].set_exception(OSError(_ENDED))
