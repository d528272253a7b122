"""An evaluation's progress: a bar on a terminal, and a line now and then anywhere else."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from harness.console.display import Display
from harness.text import printable

_LINE_SECONDS = 15.0


class EpisodeProgress:
    def __init__(self, display: Display, total: int, bar: bars.Progress | None) -> None:
        self._display = display
        self._total = total
        self._bar = bar
        self._done = 0
        self._printed_at = time.monotonic()

    def next_job(self) -> Callable[[int], None]:
        """Takes the count of that event's episodes."""
        before = self._done
        return lambda episodes: self._show(before + episodes)

    def note(self, text: str) -> None:
        if self._bar:
            self._bar.console.print(
                Text("\n".join(map(printable, text.split("\n")))), soft_wrap=True
            )
        else:
            self._display.say(text)

    def _show(self, done: int) -> None:
        self._done = done
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done)
        elif time.monotonic() - self._printed_at >= _LINE_SECONDS:
            self._printed_at = time.monotonic()
            self._display.say(f"{done:,} of {self._total:,} episodes")


@contextlib.contextmanager
def showing_progress(display: Display, total: int) -> Iterator[EpisodeProgress]:
    if not display.is_terminal:
        yield EpisodeProgress(display, total, None)
        return
    parts: list[Any] = [
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        "episodes",
        bars.TimeRemainingColumn(),
    ]
    options: dict[str, Any] = {
        "transient": True,
        "redirect_stdout": False,
        "redirect_stderr": False,
    }
    with bars.Progress(*parts, console=Console(file=display.stream), **options) as bar:
        bar.add_task("", total=total)
        yield EpisodeProgress(display, total, bar)
