"""The block at the bottom of a terminal that is redrawn after each update."""

import contextlib
from typing import TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from harness.console import progress_text
from harness.console.progress_text import Pace
from harness.text import figure, printable


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # Rich would exit.


class LiveView:
    def __init__(self, terminal: TextIO) -> None:
        self._console = _Console(file=terminal, highlight=False, markup=False, emoji=False)
        self._spinner = Spinner("line", Text("Starting"))
        self._live = Live(
            self._spinner, console=self._console, redirect_stdout=False, redirect_stderr=False
        )
        self._paces: dict[str, Pace] = {}
        self._live.start()

    def show(self, label: str, pace: Pace | None) -> None:
        """A run on its own has no label, and its last state stays on the screen."""
        if not label:
            if pace is not None:
                self._show_one(pace)
            return
        self._paces |= {label: pace} if pace else {}
        if pace is None:
            self._paces.pop(label, None)
        rows = Table.grid(padding=(0, 1))
        for name, own in self._paces.items():
            words = f"{progress_text.position(own)} | {progress_text.returns(own.latest)}"
            bar = ProgressBar(total=1, completed=own.done, width=20)
            rows.add_row(Text(name), bar, Text(printable(words)))
        self._live.update(rows)

    def _show_one(self, pace: Pace) -> None:
        table = Table("policy", "return", "behaviour, per capita", box=None, pad_edge=False)
        for name, recent in pace.latest["policies"].items():
            score = recent["return_per_capita"]
            shown = progress_text.NO_EPISODE if score is None else figure(score)
            table.add_row(
                *(Text(printable(cell)) for cell in [name, shown, progress_text.behaviour(recent)])
            )
        heading = Table.grid(padding=(0, 1))
        heading.add_row(
            ProgressBar(total=1, completed=pace.done, width=20),
            Text(printable(progress_text.position(pace))),
        )
        self._live.update(Group(heading, table, Text(progress_text.speed(pace), style="dim")))

    def print(self, text: str) -> None:
        self._console.print(Text(text), soft_wrap=True)

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self._live.stop()
