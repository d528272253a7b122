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

    @contextlib.contextmanager
    def timing_the_rest(self, name: str) -> Iterator[None]:
        """Counts only what no other part counts meanwhile."""
        before = sum(self.seconds.values())
        with self.timing(name):
            yield
            self.seconds[name] -= sum(self.seconds.values()) - before

    def add_workers(
        self, parent: str, workers: Sequence[Mapping[str, float]], took_turns: bool = False
    ) -> None:
        """As parts of `parent`: the mean of workers that ran side by side, or else their sum."""
        for times in workers:
            for name, seconds in times.items():
                self.seconds[f"{parent}/{name}"] += seconds / (1 if took_turns else len(workers))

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
