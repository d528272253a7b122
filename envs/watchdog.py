"""Interrupts a call that hangs in this process's main thread."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

_TICK_SECONDS = 0.25


class HangError(BaseException):
    """A watched call took too long. It is no `Exception`, which the hung code might catch."""


class _Watchdog:
    """Counts ticks, and not the clock's time, so that a suspended process is not taken for hung."""

    def __init__(self) -> None:
        # None while nothing is watched.
        self.seconds_left: float | None = None
        self.limit = 0.0
        self._thread: threading.Thread | None = None

    def can_start(self) -> bool:
        """Start if need be, and return whether the calling thread can be interrupted."""
        if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
            return False
        if self._thread is None or not self._thread.is_alive():
            # This signal is ignored by default, and programs hardly ever use it.
            signal.signal(signal.SIGURG, self._interrupt)
            self._thread = threading.Thread(target=self._run, name="watchdog", daemon=True)
            self._thread.start()
        return True

    def _run(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            if (left := self.seconds_left) is None:
                continue
            if left < 0 and sys.platform != "win32":
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
            elif self.seconds_left is left:
                self.seconds_left = left - _TICK_SECONDS

    def _interrupt(self, number: int, frame: Any) -> None:
        is_debugging = sys.gettrace() is not None and "pdb" in sys.modules
        if self.seconds_left is not None and self.seconds_left < 0 and not is_debugging:
            self.seconds_left = None
            raise HangError(f"hung for longer than faults.hang_timeout ({self.limit:g}s)")


_watchdog = _Watchdog()


@contextlib.contextmanager
def watching(seconds: float | None, margin: float = 0.0) -> Iterator[None]:
    """Raise `HangError` in the block once it has taken `seconds` and the `margin`.

    This has no effect on Windows, outside the main thread, or in a debugger.
    """
    if seconds is None or not _watchdog.can_start():
        yield
        return
    _watchdog.limit, _watchdog.seconds_left = seconds, seconds + margin
    try:
        yield
    finally:
        _watchdog.seconds_left = None
