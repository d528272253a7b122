"""Ctrl-C, SIGTERM and SIGHUP while a run is in progress."""

import contextlib
import select
import signal
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

# `timeout` and some wrappers deliver one Ctrl-C twice, to the process and to its group.
_ECHO_SECONDS = 0.02


class Interrupted(KeyboardInterrupt):
    """The signal with this `number` has arrived."""

    def __init__(self, number: int) -> None:
        super().__init__(f"interrupted by {signal.Signals(number).name}")
        self.number = number


class Interrupts:
    """Handles the signals within `with`. `number` is the first one that has arrived.

    A signal raises `Interrupted`, except within `deferred()`, where it is only noted. A library
    may turn that into an error of its own, as pydantic and NumPy's import do. `with` turns it back.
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

    def __enter__(self) -> Self:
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
        before, self._deferred = self._deferred, True
        self._has_raised = False  # From here on, an error has a cause of its own.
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

    def _handle(self, number: int, frame: object) -> None:
        self.number = self.number or number
        self._handled_at = self._handled_at or time.monotonic()
        is_repeated = self._is_repeated(number, self._handled_at)
        self.insistent |= is_repeated
        if (is_repeated and not self.owns_process) or not self._deferred:
            self._has_raised = True
            raise Interrupted(self.number)

    @staticmethod
    def _is_repeated(number: int, first_at: float) -> bool:
        return number == signal.SIGINT and time.monotonic() - first_at > _ECHO_SECONDS
