"""Times works in this checkout against another, in alternating pairs. Run nothing else meanwhile.

For example, after `git worktree add ../before HEAD~1`: compare.py ../before --works reference dqn
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from timing import ROOT, Figures, alternate, ratios, record
from works import WORKS, time_evaluation

EVALUATION = "evaluation"
DEFAULT = ["reference", "territory", "independent", "lstm", "pixels", EVALUATION]
DEFAULT += ["dqn", "qmix", "pettingzoo", "unity", "callback"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout's folder")
    parser.add_argument("--works", nargs="+", choices=[*WORKS, EVALUATION], default=DEFAULT)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="of training, in each run")
    parser.add_argument("--out", type=Path, help="a JSON file for the figures")
    flags = parser.parse_args()
    if not (flags.other / "harness").is_dir():
        parser.error(f"{flags.other} is not a checkout of marl-harness.")
    with tempfile.TemporaryDirectory() as results:
        for name in flags.works:
            print(name, flush=True)
            sides: dict[str, Callable[[], Figures]] = {
                side: functools.partial(time_evaluation, checkout, Path(results, side))
                if name == EVALUATION
                else functools.partial(WORKS[name].time, flags.seconds, checkout)
                for side, checkout in [("this", ROOT), ("other", flags.other.resolve())]
            }
            runs = alternate(sides, flags.pairs)
            medians = ratios(runs["this"], runs["other"])
            print("  this over the other:", medians, flush=True)
            if flags.out:
                record(flags.out, name, {"ratios": medians, **runs})


if __name__ == "__main__":
    main()
