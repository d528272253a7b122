"""Measures speed as a ratio to stock RLlib, on each kind of work. Run nothing else meanwhile.

Both sides get two cores. Stock RLlib always plays the Lua engine.
The work `lua` gives the ratio on that one engine.
"""

import argparse
import functools
import math
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from matrix_limit import blas_kernel, limit
from timing import REFERENCE, Figures, alternate, ratios, record, time_updates
from works import WORKS

# The peer's updates for each work. `stock_rllib.py` has the rest of its side.
STOCK_UPDATES = {"reference": 3, "territory": 5, "independent": 3, "lstm": 3, "pixels": 3, "lua": 3}


def stock(name: str, envs: int) -> Figures:
    """Time stock RLlib on the named work, with `envs` environments in each runner."""
    size = WORKS[name].settings.get("algorithm.env_steps_per_update", 4096)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "updates.jsonl")
        script = Path(__file__).with_name("stock_rllib.py").resolve()
        arguments = [script, name, envs, STOCK_UPDATES[name], size, log]
        return time_updates([sys.executable, *map(str, arguments)], log, math.inf, cores=2)


def main() -> None:
    names = list(STOCK_UPDATES)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=names, default=names)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6, help="of our side's training")
    parser.add_argument("--envs", type=int, default=4, help="for each of the peer's runners")
    parser.add_argument("--out", type=Path, default=REFERENCE / "speed.json")
    flags = parser.parse_args()
    for name in flags.works:
        print(name, flush=True)
        sides: dict[str, Callable[[], Figures]] = {
            "ours": functools.partial(WORKS[name].time, flags.seconds, cores=2),
            "stock": functools.partial(stock, name, flags.envs),
        }
        if name == "reference":
            sides["matrix_limit"] = limit
        runs = alternate(sides, flags.pairs)
        medians = {f"ratios_to_{side}": ratios(runs["ours"], runs[side]) for side in [*sides][1:]}
        print(" ", medians, flush=True)
        setting = {"blas": blas_kernel(), "peers_envs_per_runner": flags.envs}
        record(flags.out, name, setting | medians | runs)


if __name__ == "__main__":
    main()
