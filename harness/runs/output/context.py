"""What all the runs of one command share."""

from collections.abc import Callable
from dataclasses import dataclass

from harness.console.display import Display
from harness.console.signals import Interrupts
from harness.store.uploads import Uploader
from harness.tracking.tracker import Tracker


@dataclass(frozen=True)
class RunContext:
    """The terminal, signals, tracker and uploader of the command that a run belongs to."""

    display: Display
    interrupts: Interrupts
    tracker: Tracker
    # None unless the results are in object storage.
    uploader: Uploader | None
    on_cluster: bool
    # Called before the run's files are written, in case its folder has been moved.
    follow_folder: Callable[[], None] = lambda: None
    # Whether any run is of RLlib's own algorithms, which need Ray even in one process.
    needs_ray: bool = False
