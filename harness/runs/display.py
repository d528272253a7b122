"""What the user sees: a live view on a terminal, and plain lines anywhere else."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, Self, TextIO

from harness.learning.job import Job
from harness.runs import progress_text
from harness.runs.progress_text import printable

_LINE_SECONDS = 5.0


class Display:
    """Keeps its own handles on the terminal, since a run diverts the process's to its log."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._live: Any = None
        self._pace: progress_text.Pace | None = None
        self._printed_at = 0.0

    def __enter__(self) -> Self:
        self._handles = contextlib.ExitStack()
        self.stream = self._own(sys.stdout, sys.__stdout__)
        self._errors = self._own(sys.stderr, sys.__stderr__)
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):
            self._handles.close()

    def say(self, text: str) -> None:
        if not self._quiet:
            self._print(text, self.stream)

    def warn(self, text: str) -> None:
        self._print(f"Warning: {text}", self._errors)

    def alert(self, text: str) -> None:
        if not self._quiet:
            self._print(text, self._errors)

    @contextlib.contextmanager
    def showing(self, job: Job) -> Iterator[None]:
        self._pace, self._printed_at = progress_text.Pace(job.plan.spec), -_LINE_SECONDS
        is_terminal = self.stream.isatty() and os.environ.get("TERM") != "dumb"
        # A live view would draw over a debugger's prompt.
        if is_terminal and not job.local and not self._quiet:
            from harness.runs.live_view import LiveView

            self._live = LiveView(self.stream)
        try:
            yield
        finally:
            self.stop_live_view()

    def stop_live_view(self) -> None:
        live, self._live = self._live, None
        if live is not None:
            live.stop()

    def update(self, metrics: Mapping[str, Any], is_last: bool) -> None:
        assert self._pace is not None
        self._pace.add(metrics)
        if live := self._live:
            live.show(self._pace)
        elif is_last or time.monotonic() - self._printed_at >= _LINE_SECONDS:
            self._printed_at = time.monotonic()
            self.say(progress_text.one_line(self._pace))

    def checkpoint(self, statistics: Mapping[str, Any]) -> None:
        returns = progress_text.returns(statistics)
        self.say(f"Checkpoint at {statistics['env_steps']:,} env steps: {returns}")

    def _print(self, text: str, stream: TextIO) -> None:
        text = "\n".join(map(printable, text.split("\n")))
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
