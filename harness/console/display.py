"""What the user sees: a live view on a terminal, and plain lines anywhere else."""

import contextlib
import ctypes
import os
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self, TextIO

from harness.console import progress_text
from harness.console.progress_text import Pace
from harness.metrics.records import MetricsLine, RunStatistics
from harness.redaction import redact_message
from harness.spec.model import Spec
from harness.store import remote
from harness.text import printable

if TYPE_CHECKING:  # Only a terminal needs the import of Rich.
    from harness.console.live_view import LiveView

# Without a live view, the time between two lines of progress.
_RUN_LINE_SECONDS = 5.0
_EVALUATION_LINE_SECONDS = 15.0
# Windows' ENABLE_VIRTUAL_TERMINAL_PROCESSING.
_ESCAPE_CODES_MODE = 4


class Display:
    """Prints for the user, within `with`. With `quiet`, it prints only warnings.

    It keeps its own handles on the terminal, since a run redirects the process's to its log.
    """

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self.live_view: LiveView | None = None
        self._warned: set[str] = set()

    def __enter__(self) -> Self:
        self._handles = contextlib.ExitStack()
        self.stream = self._duplicate(sys.stdout, sys.__stdout__)
        self._errors = self._duplicate(sys.stderr, sys.__stderr__)
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):
            self._handles.close()

    @property
    def is_terminal(self) -> bool:
        """Whether standard output can show a live view."""
        return self.stream.isatty() and _takes_escape_codes(self.stream)

    def say(self, text: str) -> None:
        """Print a line on standard output."""
        if not self._quiet:
            self._print(text, self.stream)

    def warn(self, text: str) -> None:
        """Print a warning on standard error, only once even if several seeds give it."""
        if text not in self._warned:
            self._warned.add(text)
            self._print(f"Warning: {text}", self._errors)

    def alert(self, text: str) -> None:
        """Print a line on standard error."""
        if not self._quiet:
            self._print(text, self._errors)

    @contextlib.contextmanager
    def showing(self, live: bool) -> Iterator[None]:
        """Keep a `live_view` for the time of the block, if `live` and there is a terminal."""
        if self.is_terminal and live and not self._quiet:
            from harness.console.live_view import LiveView

            self.live_view = LiveView(self.stream)
        try:
            yield
        finally:
            self.stop_live_view()

    def stop_live_view(self) -> None:
        """End the live view, if there is one. Any thread may call this."""
        live, self.live_view = self.live_view, None
        if live is not None:
            live.stop()

    def _print(self, text: str, stream: TextIO) -> None:
        text = "\n".join(map(printable, redact_message(remote.shown(text)).split("\n")))
        # A closed terminal or pipe must not end the run, nor keep it from being saved.
        with contextlib.suppress(OSError, ValueError):
            if live := self.live_view:
                live.print(text)
            else:
                print(text, file=stream, flush=True)

    def _duplicate(self, stream: TextIO, original: TextIO | None) -> TextIO:
        """Return a handle on `stream` that redirecting the process's output leaves alone."""
        if stream is not original:
            return stream  # A notebook's or a test's, which redirecting does not touch.
        handle = os.fdopen(
            os.dup(stream.fileno()), "w", 1, encoding=stream.encoding, errors="backslashreplace"
        )
        stream.flush()
        return self._handles.enter_context(handle)


def _takes_escape_codes(terminal: TextIO) -> bool:
    """Return whether a terminal obeys escape codes. Windows' console is asked to, first."""
    if sys.platform == "win32":
        import msvcrt

        system = ctypes.windll.kernel32
        handle, mode = ctypes.c_void_p(msvcrt.get_osfhandle(terminal.fileno())), ctypes.c_ulong()
        is_console = system.GetConsoleMode(handle, ctypes.byref(mode))
        return bool(is_console and system.SetConsoleMode(handle, mode.value | _ESCAPE_CODES_MODE))
    return os.environ.get("TERM") != "dumb"


class RunLogger:
    """Shows one run's messages and progress. One of several runs has a label, and says less."""

    def __init__(self, display: Display, label: str = "") -> None:
        self._display = display
        self._label = label
        self.warn = display.warn

    def begin(self, spec: Spec) -> None:
        """Start measuring the progress of an attempt."""
        self._pace = Pace(spec)
        self._printed_at = -_RUN_LINE_SECONDS

    def end(self) -> None:
        """Take the run out of the live view."""
        if live := self._display.live_view:
            live.show_run(self._label, None)

    def say(self, text: str) -> None:
        """Print a line, after the run's label."""
        self._display.say(f"{self._label}: {text}" if self._label else text)

    def announce(self, text: str) -> None:
        """Print a line, unless the run is one of several."""
        if not self._label:
            self.say(text)

    def update(self, lines: list[MetricsLine], is_last: bool) -> None:
        """Show the progress after some updates, in the live view or else now and then as a line."""
        for line in lines:
            self._pace.add(line)
        if live := self._display.live_view:
            live.show_run(self._label, self._pace)
        elif is_last or time.monotonic() - self._printed_at >= _RUN_LINE_SECONDS:
            self._printed_at = time.monotonic()
            self.say(progress_text.one_line(self._pace))

    def checkpoint(self, statistics: RunStatistics) -> None:
        """Announce a checkpoint."""
        returns = progress_text.returns(statistics)
        self.announce(f"Checkpoint at {statistics['env_steps']:,} env steps: {returns}")


class EvaluationLogger:
    """Shows how many of an evaluation's `total` episodes have been played."""

    def __init__(self, display: Display, total: int) -> None:
        self._display = display
        self._total = total
        self._printed_at = time.monotonic()
        self.update(0)

    def update(self, done: int) -> None:
        """Show the number of episodes so far."""
        if live := self._display.live_view:
            live.show_episodes(done, self._total)
        elif time.monotonic() - self._printed_at >= _EVALUATION_LINE_SECONDS:
            self._printed_at = time.monotonic()
            self._display.say(f"{done:,} of {self._total:,} episodes")
