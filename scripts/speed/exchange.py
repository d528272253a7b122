"""Times the workers' exchanges: in shared memory, and through gloo as if each had its own machine.

With more processes than cores, the CPU time and the wake-ups tell more than the wall-clock time.
"""

import argparse
import json
import multiprocessing
import os
import resource
import secrets
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from harness.peers import Group
from harness.peers.turns import take_long_turns

# The size of the reference network's gradient.
WEIGHTS = 65_000
Figures = dict[str, dict[str, float]]


def cost(call: Callable[[], object], peers: Group, repeats: int) -> dict[str, float]:
    """Return what one call takes of the clock, and of each worker on average."""

    def counters() -> torch.Tensor:
        sleeps = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
        seconds = [time.perf_counter() * 1e3, time.process_time() * 1e3]
        return torch.tensor([*seconds, sleeps], dtype=torch.float64)

    call()
    before = counters()
    for _ in range(repeats):
        call()
    peers.average(spent := (counters() - before) / repeats)
    return dict(zip(("ms", "cpu_ms", "wake_ups"), spent.round(decimals=3).tolist(), strict=True))


def measure(rank: int, count: int, machines: int, secret: bytes, out: Path) -> None:
    """Be one worker. The first writes the figures to `out`."""
    torch.set_num_threads(1)
    take_long_turns()
    store = torch.distributed.FileStore(f"{out}.store", count)
    peers = Group(store, rank, count, secret, f"127.0.0.{1 + rank % machines}", 60)
    gradient, repeats = torch.zeros(WEIGHTS), 400 // count
    figures = {
        "average": cost(lambda: peers.average(gradient), peers, repeats),
        "all_gather": cost(lambda: peers.all_gather({"shared": 4096}), peers, repeats),
    }
    if rank == 0:
        out.write_text(json.dumps(figures))


def run(count: int, machines: int) -> Figures:
    """Return the figures of `count` processes, which are dealt out to so many `machines`."""
    with tempfile.TemporaryDirectory() as folder:
        shared = count, machines, secrets.token_bytes(32), Path(folder, "figures")
        forks = multiprocessing.get_context("fork")
        workers = [forks.Process(target=measure, args=(rank, *shared)) for rank in range(count)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        return json.loads(shared[-1].read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 4, 8, 16])
    default = Path(__file__).resolve().parents[2] / "results/reference/exchange.json"
    parser.add_argument("--out", type=Path, default=default)
    flags = parser.parse_args()
    workers = {
        count: {"one_machine": run(count, 1), "a_machine_each": run(count, count)}
        for count in flags.workers
    }
    record = {"cores": os.cpu_count(), "weights": WEIGHTS, "workers": workers}
    flags.out.write_text(json.dumps(record, indent=1) + "\n")
    for count, figures in workers.items():
        print(count, figures)


if __name__ == "__main__":
    main()
