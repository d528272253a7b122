"""What the user sees: a live view on a terminal, and plain lines anywhere else."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import Any, Self, TextIO

from harness.console import progress_text
from harness.console.progress_text import Pace
from harness.metrics.records import MetricsLine, RunStatistics
from harness.spec.model import Spec
from harness.store import remote
from harness.text import printable

_LINE_SECONDS = 5.0


class Display:
    """Keeps its own handles on the terminal, since a run diverts the process's to its log."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._live: Any = None
        self._warned: set[str] = set()

    def __enter__(self) -> Self:
        self._handles = contextlib.ExitStack()
        self.stream = self._own(sys.stdout, sys.__stdout__)
        self._errors = self._own(sys.stderr, sys.__stderr__)
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):
            self._handles.close()

    @property
    def is_terminal(self) -> bool:
        return self.stream.isatty() and os.environ.get("TERM") != "dumb"

    def say(self, text: str) -> None:
        if not self._quiet:
            self._print(text, self.stream)

    def warn(self, text: str) -> None:
        """Several seeds would each say the same."""
        if text not in self._warned:
            self._warned.add(text)
            self._print(f"Warning: {text}", self._errors)

    def alert(self, text: str) -> None:
        if not self._quiet:
            self._print(text, self._errors)

    @contextlib.contextmanager
    def showing(self, live: bool) -> Iterator[None]:
        if self.is_terminal and live and not self._quiet:
            from harness.console.live_view import LiveView

            self._live = LiveView(self.stream)
        try:
            yield
        finally:
            self.stop_live_view()

    def stop_live_view(self) -> None:
        live, self._live = self._live, None
        if live is not None:
            live.stop()

    def show(self, label: str, pace: Pace | None) -> bool:
        """False if there is no live view. Without a pace, that run leaves the view."""
        if live := self._live:
            live.show(label, pace)
        return live is not None

    def _print(self, text: str, stream: TextIO) -> None:
        text = "\n".join(map(printable, remote.shown(text).split("\n")))
        # A closed terminal or pipe must not end the run, nor keep it from being saved.
        with contextlib.suppress(OSError, ValueError):
            if live := self._live:
                live.print(text)
            else:
                print(text, file=stream, flush=True)

    def _own(self, stream: TextIO, original: TextIO | None) -> TextIO:
        if stream is not original:
            return stream  # A notebook's or a test's, which diverting does not touch.
        handle = os.fdopen(
            os.dup(stream.fileno()), "w", 1, encoding=stream.encoding, errors="backslashreplace"
        )
        stream.flush()
        return self._handles.enter_context(handle)


class RunLogger:
    """One run's voice. One of several seeds or trials has a label, and says less."""

    def __init__(self, display: Display, label: str = "") -> None:
        self._display = display
        self._label = label
        self._printed_at = -_LINE_SECONDS
        self.warn = display.warn

    def begin(self, spec: Spec) -> None:
        self._pace, self._printed_at = Pace(spec), -_LINE_SECONDS

    def end(self) -> None:
        self._display.show(self._label, None)

    def say(self, text: str) -> None:
        self._display.say(f"{self._label}: {text}" if self._label else text)

    def announce(self, text: str) -> None:
        if not self._label:
            self.say(text)

    def update(self, metrics: MetricsLine, is_last: bool) -> None:
        self._pace.add(metrics)
        is_due = is_last or time.monotonic() - self._printed_at >= _LINE_SECONDS
        if not self._display.show(self._label, self._pace) and is_due:
            self._printed_at = time.monotonic()
            self.say(progress_text.one_line(self._pace))

    def checkpoint(self, statistics: RunStatistics) -> None:
        returns = progress_text.returns(statistics)
        self.announce(f"Checkpoint at {statistics['env_steps']:,} env steps: {returns}")
