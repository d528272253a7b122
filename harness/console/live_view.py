"""The block at the bottom of a terminal that shows the progress of training or of an evaluation."""

import contextlib
from typing import TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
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
    """Redraws its block until `stop`. Lines given to `print` appear above the block."""

    def __init__(self, terminal: TextIO) -> None:
        self._console = _Console(
            file=terminal, highlight=False, markup=False, emoji=False, legacy_windows=False
        )
        self._live = Live(
            Spinner("line", Text("Starting")),
            console=self._console,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._paces: dict[str, Pace] = {}
        self._episodes: Progress | None = None
        self._live.start()

    def show_run(self, label: str, pace: Pace | None) -> None:
        """Show a run's progress, or without a `pace` remove its row.

        A run on its own has no label. It gets the whole block, which stays on the screen.
        """
        if not label:
            if pace is not None:
                self._show_single_run(pace)
            return
        if pace is None:
            self._paces.pop(label, None)
        else:
            self._paces[label] = pace
        rows = Table.grid(padding=(0, 1))
        for name, each in self._paces.items():
            words = f"{progress_text.position(each)} | {progress_text.returns(each.latest)}"
            bar = ProgressBar(total=1, completed=each.done, width=20)
            rows.add_row(Text(name), bar, Text(printable(words)))
        self._live.update(rows)

    def show_episodes(self, done: int, total: int) -> None:
        """Show an evaluation's progress as a bar, which disappears at `stop`."""
        if self._episodes is None:
            columns = BarColumn(), MofNCompleteColumn(), "episodes", TimeRemainingColumn()
            self._episodes = Progress(*columns, console=self._console)
            self._episodes.add_task("", total=total)
            self._live.transient = True
            self._live.update(self._episodes)
        self._episodes.update(self._episodes.task_ids[0], completed=done)

    def print(self, text: str) -> None:
        """Print a line above the block."""
        self._console.print(Text(text), soft_wrap=True)

    def stop(self) -> None:
        """Stop redrawing, even if the terminal has gone."""
        with contextlib.suppress(OSError):
            self._live.stop()

    def _show_single_run(self, pace: Pace) -> None:
        table = Table("policy", "return", "behaviour, per capita", box=None, pad_edge=False)
        for name, recent in pace.latest["policies"].items():
            score = recent["return_per_capita"]
            shown = progress_text.NO_EPISODE if score is None else figure(score)
            cells = [name, shown, progress_text.behaviour(recent)]
            table.add_row(*(Text(printable(cell)) for cell in cells))
        heading = Table.grid(padding=(0, 1))
        heading.add_row(
            ProgressBar(total=1, completed=pace.done, width=20),
            Text(printable(progress_text.position(pace))),
        )
        self._live.update(Group(heading, table, Text(progress_text.speed(pace), style="dim")))
