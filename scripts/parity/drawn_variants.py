"""Draws many variants of each compiled level, and plays them on both engines with bounds checks.

It prints every variant that the engines play differently, or that fails after it was accepted.
"""

import argparse
import os
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))


def main() -> None:
    from tests.support import drawn_variants as drawn

    levels = drawn.substrates_by_level()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--levels", nargs="+", choices=levels, default=levels, metavar="NAME")
    parser.add_argument("--cases", type=int, default=1000, help="for each level")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    flags = parser.parse_args()
    seeds = range(flags.first_seed, flags.first_seed + flags.cases)
    faults = 0
    with drawn.bounds_checked_pool(flags.processes) as pool:
        jobs = {name: pool.submit(drawn.play_drawn, levels[name], seeds) for name in flags.levels}
        for name, job in jobs.items():
            counts = Counter[str]()
            for case, outcome in job.result():
                counts[outcome if outcome in drawn.RIGHT else "faults"] += 1
                if outcome not in drawn.RIGHT:
                    print(f"{outcome}\n    {case}")
            print(f"{name}: {dict(counts)}", flush=True)
            faults += counts["faults"]
    sys.exit(f"{faults} variants have a fault." if faults else 0)


if __name__ == "__main__":
    main()
