"""What all the runs of one command share."""

from dataclasses import dataclass

from harness.console.display import Display
from harness.console.signals import Interrupts
from harness.store.uploads import Uploader
from harness.tracking.tracker import Tracker


@dataclass(frozen=True)
class RunContext:
    display: Display
    interrupts: Interrupts
    tracker: Tracker
    # If the results are in object storage.
    uploader: Uploader | None
    on_cluster: bool
