"""Interrupts a call that hangs in this process's main thread."""

import contextlib
import ctypes
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

_TICK_SECONDS = 0.25
# How long a call may resist its interruption before the user is told.
_GRACE_TICKS = 8
_ADVICE = "It is in a call that cannot be interrupted. If you end the process, --resume goes on."


class HangError(BaseException):
    """A watched call took too long. It is no `Exception`, which the hung code might catch."""

    def __init__(self, message: str = "") -> None:
        """Only a copy is given its `message`."""
        super().__init__(
            message or f"hung for longer than faults.hang_timeout ({_watchdog.limit:g}s)"
        )


class _Watchdog:
    """Counts ticks, and not the clock's time, so that a suspended process is not taken for hung."""

    def __init__(self) -> None:
        # None while nothing is watched.
        self.seconds_left: float | None = None
        self.limit = 0.0
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Start the thread that counts, unless it is running."""
        if self._thread is None or not self._thread.is_alive():
            if sys.platform != "win32":
                # This signal is ignored by default, and programs hardly ever use it.
                signal.signal(signal.SIGURG, self._on_signal)
            self._thread = threading.Thread(target=self._run, name="watchdog", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        ticks_overdue = 0
        while True:
            time.sleep(_TICK_SECONDS)
            left = self.seconds_left
            if left is None or left >= 0:
                ticks_overdue = 0
                if left is not None and self.seconds_left is left:
                    self.seconds_left = left - _TICK_SECONDS
            elif _is_debugging():
                self.seconds_left = None
            else:
                ticks_overdue += 1
                if ticks_overdue == 1:
                    _interrupt_main_thread()
                elif ticks_overdue == _GRACE_TICKS:
                    print(f"The environment {HangError()}. {_ADVICE}", file=sys.stderr, flush=True)

    def _on_signal(self, number: int, frame: Any) -> None:
        if self.seconds_left is not None and self.seconds_left < 0:
            raise HangError


_watchdog = _Watchdog()


def _is_debugging() -> bool:
    """Return whether pdb or an editor's debugger is running in the main thread."""
    top = sys._current_frames()[threading.main_thread().ident or 0]  # noqa: SLF001
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(top))
    return any(name == "bdb" or "pydevd" in name for name in modules)


def _interrupt_main_thread() -> None:
    thread = threading.main_thread().ident or 0
    if sys.platform == "win32":
        # Unlike a signal, this takes effect only when the thread next runs Python's code.
        error = ctypes.py_object(HangError)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), error)
    else:
        signal.pthread_kill(thread, signal.SIGURG)


@contextlib.contextmanager
def watching(seconds: float | None, margin: float = 0.0) -> Iterator[None]:
    """Raise `HangError` in the block once it has taken `seconds` and the `margin`.

    This has no effect outside the main thread, or in a debugger.
    """
    if seconds is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    _watchdog.start()
    _watchdog.limit, _watchdog.seconds_left = seconds, seconds + margin
    try:
        yield
    finally:
        _watchdog.seconds_left = None
