"""Measures `benchmark_large` with its default resources, from one core to all of this machine's.

It takes under four minutes: it measures the two ends first, and leaves out the points between them
that there is no time for. Run nothing else meanwhile.
"""

import argparse
import time
from pathlib import Path

from timing import REFERENCE, record
from works import WORKS

from harness.spec.machine import available_cores

LIMIT_SECONDS = 240


def core_counts(cores: int) -> list[int]:
    """Return 1 and `cores`, and then the powers of two between them, from the highest down."""
    powers = [2**power for power in range(cores.bit_length() - 1, 0, -1)]
    return list(dict.fromkeys([1, cores, *powers]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8, help="of training, for each point")
    parser.add_argument("--out", type=Path, default=REFERENCE / "scaling.json")
    flags = parser.parse_args()
    cores, start, longest = available_cores(), time.monotonic(), 0.0
    curve = {}
    for count in core_counts(cores):
        began = time.monotonic()
        if count != cores and began - start + 1.2 * longest > LIMIT_SECONDS:
            break
        curve[count] = WORKS["large"].time(flags.seconds, cores=count)
        rate, on_one = (curve[each]["env_steps_per_second"] for each in (count, 1))
        curve[count]["over_one_core"] = round(rate / on_one, 2)
        longest = max(longest, time.monotonic() - began)
        print(f"{count:4} cores:", curve[count], flush=True)
    record(flags.out, f"{cores} cores", {"curve": dict(sorted(curve.items()))})


if __name__ == "__main__":
    main()
