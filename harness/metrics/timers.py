"""Where the time went. Parts are named by paths, such as `sampling/simulator`."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from harness.metrics.records import TimerTree


class Stopwatch:
    """Adds up seconds by name."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Add the time that the block takes to `name`."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - start

    @contextlib.contextmanager
    def timing_the_rest(self, name: str) -> Iterator[None]:
        """Add the block's time to `name`, less what other timers count meanwhile."""
        before = sum(self.seconds.values())
        with self.timing(name):
            yield
            self.seconds[name] -= sum(self.seconds.values()) - before

    def add_workers(
        self, parent: str, workers: Sequence[Mapping[str, float]], took_turns: bool = False
    ) -> None:
        """Add workers' times as parts of `parent`: their mean, or their sum if they took turns."""
        for times in workers:
            for name, seconds in times.items():
                self.seconds[f"{parent}/{name}"] += seconds / (1 if took_turns else len(workers))

    def take(self) -> dict[str, float]:
        """Return the seconds so far, and start again from zero."""
        seconds = dict(self.seconds)
        self.seconds = defaultdict(float)
        return seconds


def as_tree(times: Mapping[str, float], total: float) -> TimerTree:
    """Return the times as a tree. What a node's children leave unexplained is its child `other`."""
    children = {}
    for name, seconds in times.items():
        if "/" not in name:
            inner = {
                path.partition("/")[2]: part
                for path, part in times.items()
                if path.startswith(f"{name}/")
            }
            children[name] = as_tree(inner, seconds)
    if not children:
        return {"seconds": total}
    rest = total - sum(child["seconds"] for child in children.values())
    return {"seconds": total, "children": {**children, "other": {"seconds": max(0.0, rest)}}}
