"""Where the time went. Parts are named by paths, such as `sampling/simulator`."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - start

    def add_mean(self, parent: str, workers: Sequence[Mapping[str, float]]) -> None:
        """Takes in the times of workers that ran side by side, as parts of `parent`."""
        for times in workers:
            for name, seconds in times.items():
                self.seconds[f"{parent}/{name}"] += seconds / len(workers)

    def take(self) -> dict[str, float]:
        seconds, self.seconds = dict(self.seconds), defaultdict(float)
        return seconds


def as_tree(times: Mapping[str, float], total: float) -> dict[str, Any]:
    """`{seconds, children}`. What a node's children leave unexplained is its child `other`."""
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
