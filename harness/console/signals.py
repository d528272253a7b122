"""Ctrl-C, SIGTERM and SIGHUP while a command or a run is in progress."""

import _thread
import contextlib
import inspect
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, Self

# `timeout` and some wrappers deliver one Ctrl-C twice, to the process and to its group.
_ECHO_SECONDS = 0.02
# How long a signal waits for an import. An exception within torch's can abort the process.
_IMPORT_SECONDS = 10.0


class Interrupted(KeyboardInterrupt):
    """The signal with this `number` has arrived."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number

    def __str__(self) -> str:
        return f"interrupted by {signal.Signals(self.number).name}"


class Interrupts:
    """Handles the signals within `with`. `number` is the first one that has arrived.

    A signal raises `Interrupted` once no import is under way, except within `deferred()`, where it
    is only noted. A library may turn that into an error of its own, and `with` turns it back.
    """

    def __init__(self, owns_process: bool) -> None:
        # Whether we may end the process. Inside a user's program, we raise instead.
        self.owns_process = owns_process
        self.number: int | None = None
        # Ctrl-C has been pressed again.
        self.insistent = False
        self._deferred = False
        self._has_raised = False
        self._handled_at: float | None = None
        self._polled_at: float | None = None
        self._previous: dict[int, Any] = {}
        # Sends a signal that waits for an import again, and whether that is the next to arrive.
        self._retry: threading.Timer | None = None
        self._is_resent = False

    def __enter__(self) -> Self:
        self._outer_imports = _imports_under_way(None)
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                numbers.append(signal.SIGHUP)
            self._previous = {number: signal.getsignal(number) for number in numbers}
            self._previous_wakeup = signal.set_wakeup_fd(self._writer.fileno())
            self._install()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._retry:
            self._deferred = True
            self._retry.cancel()
            self._retry.join()
        if self._previous:
            signal.set_wakeup_fd(self._previous_wakeup)
        for number, handler in self._previous.items():
            # A command is about to exit, and a late signal must not change its status.
            restored = signal.SIG_DFL if handler is None else handler
            signal.signal(number, signal.SIG_IGN if self.owns_process and self.number else restored)
        self._reader.close()
        self._writer.close()
        if self.number and self._has_raised and isinstance(error, Exception):
            raise Interrupted(self.number) from error

    @contextlib.contextmanager
    def around_ray(self) -> Iterator[None]:
        """Restore our handlers after the block. Connecting or disconnecting Ray replaces one."""
        try:
            yield
        except SystemExit as error:  # What its handler raises.
            raise Interrupted(signal.SIGTERM) from error
        finally:
            self._install()

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Only note signals within the block. In a user's program, a second Ctrl-C still raises."""
        if self.number and not self._deferred:  # It is waiting, or a library has swallowed it.
            raise Interrupted(self.number)
        before, self._deferred = self._deferred, True
        try:
            yield
        finally:
            self._deferred = before

    def poll(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for a signal, even while the main thread is blocked."""
        if not select.select([self._reader], [], [], timeout)[0]:
            return
        for number in self._reader.recv(64):
            if number in self._previous:
                self.number = self.number or number
                self._polled_at = self._polled_at or time.monotonic()
                self.insistent |= self._is_repeated(number, self._polled_at)

    def _install(self) -> None:
        for number in self._previous:
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.number = self.number or number
        self._handled_at = self._handled_at or time.monotonic()
        is_repeated = not self._is_resent and self._is_repeated(number, self._handled_at)
        self._is_resent = False
        self.insistent |= is_repeated
        if self._deferred and (self.owns_process or not is_repeated):
            return
        if self._retry:
            self._retry.cancel()
        may_wait = not is_repeated and time.monotonic() - self._handled_at < _IMPORT_SECONDS
        if may_wait and _imports_under_way(frame) > self._outer_imports:
            self._retry = threading.Timer(0.02, self._resend, [number])
            self._retry.start()
            return
        self._has_raised = not self._deferred
        raise Interrupted(self.number)

    def _resend(self, number: int) -> None:
        self._is_resent = True
        if sys.platform == "win32":
            _thread.interrupt_main(signal.Signals(number))
        else:  # Unlike that, this also ends a wait.
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    @staticmethod
    def _is_repeated(number: int, first_at: float) -> bool:
        return number == signal.SIGINT and time.monotonic() - first_at > _ECHO_SECONDS


def _imports_under_way(frame: FrameType | None) -> int:
    """Return how many imports this frame, or else the present one, is nested in."""
    stack = traceback.walk_stack(frame or inspect.currentframe())
    return sum(each.f_code.co_name == "_find_and_load" for each, _ in stack)
