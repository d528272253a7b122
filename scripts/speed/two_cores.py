"""Measures how well a run uses two cores: with several workers, a user's loss, or other programs.

Each row is a median over alternating rounds, without start-up. Run nothing else meanwhile.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from pathlib import Path

from matrix_limit import limit
from timing import REFERENCE, Figures, alternate, ratios, record
from works import SUBCLASS, WORKS, Work

RATE, DRIVER = "env_steps_per_second", "drivers_share"
SMALL, LARGE = WORKS["reference"], WORKS["large"]
# Each run's work, its cores, and the busy programs beside it.
RUNS: dict[str, tuple[Work, int, int]] = {
    "large on one core": (LARGE, 1, 0),
    "large": (LARGE.changed({"resources.learners": 2}), 2, 0),
    "large subclass": (LARGE.changed({"resources.learners": 2, **SUBCLASS}), 2, 0),
    "large with eight workers": (LARGE.changed({"resources.learners": 8}), 2, 0),
    "reference": (SMALL, 2, 0),
    "subclass": (SMALL.changed(SUBCLASS), 2, 0),
    "subclass beside six programs": (SMALL.changed(SUBCLASS), 2, 6),
}
# The first run's rate over the second's, or a lone run's share of CPU time in its driver.
ROWS = {
    "two_workers": ("large", "large on one core"),
    "eight_workers": ("large with eight workers", "large"),
    "subclass_large": ("large subclass", "large"),
    "subclass": ("subclass", "reference"),
    "busy": ("subclass beside six programs", "subclass"),
    "matrix_limit": ("reference", "matrix limit"),
    "driver": ("reference",),
    "driver_large": ("large",),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="of training, in each run")
    parser.add_argument("--out", type=Path, default=REFERENCE / "two_cores.json")
    flags = parser.parse_args()
    sides: dict[str, Callable[[], Figures]] = {
        name: functools.partial(work.time, flags.seconds, cores=cores, beside=beside)
        for name, (work, cores, beside) in RUNS.items()
    }
    sides["matrix limit"] = limit
    needed = {name for row in flags.rows for name in ROWS[row]}
    runs = alternate({name: sides[name] for name in sides if name in needed}, flags.pairs)
    for row in flags.rows:
        first, *second = (runs[name] for name in ROWS[row])
        if second:
            figure = {"ratio": ratios(first, second[0])[RATE]}
        else:
            figure = {DRIVER: statistics.median(each[DRIVER] for each in first)}
        print(row, figure)
        record(flags.out, row, {**figure, **{name: runs[name] for name in ROWS[row]}})


if __name__ == "__main__":
    main()
