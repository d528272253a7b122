"""Holds the compiled engine on a GPU equal to itself on the CPU, in every step of short episodes.

Without --device it needs no GPU. It then compiles every kernel to an H100's machine code, and runs
numba-cuda's LLVM code for it on the CPU. With a GPU it also measures the speed of a captured step.
Each substrate's result is stored at once, so the script can be run for a few at a time.
"""

import argparse
import contextlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from envs.cuda.launching import Gpu  # noqa: E402
from envs.meltingpot import COMPILED_SUBSTRATES  # noqa: E402
from envs.meltingpot.device.games import DeviceGames  # noqa: E402
from envs.meltingpot.device.self_check import first_difference  # noqa: E402
from envs.meltingpot.substrate import Substrate  # noqa: E402

OUT = ROOT / "results/reference/gpu_parity.json"
TIMED_GAMES, TIMED_STEPS = 4096, 500


def compare(substrate: Substrate, gpu: Gpu, games: int, steps: int) -> dict[str, Any]:
    """Play with a limit that makes every game start three episodes, and then with full tables."""
    short = substrate.shortened(steps * 2 // 5)
    roomy, cramped = DeviceGames(short, games, gpu), DeviceGames(short, games, gpu, stacks=4)
    difference = first_difference(roomy, steps) or first_difference(cramped, 2)
    sizes = {"games": games, "steps": steps, "world_bytes": roomy.world.itemsize}
    return {"difference": difference, **sizes}


def env_steps_per_second(substrate: Substrate, gpu: Gpu) -> int:
    """Time the replays of a captured step, with random actions, all observations and restarts."""
    games = DeviceGames(substrate, TIMED_GAMES, gpu)
    games.reset(0)
    games.observations()
    actions = torch.zeros(TIMED_GAMES, len(substrate.agents), dtype=torch.int64, device=gpu.device)
    with torch.cuda.device(gpu.device), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        games.step(actions.random_(len(substrate.action_set)))
        games.observations()
    began = time.perf_counter()
    for _ in range(TIMED_STEPS):
        graph.replay()
    games.check()
    return round(TIMED_GAMES * TIMED_STEPS / (time.perf_counter() - began))


def main() -> None:
    from tests.support.devices import emulated_gpu

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--substrates", nargs="+", choices=COMPILED_SUBSTRATES, metavar="NAME")
    parser.add_argument("--device", help="such as cuda")
    parser.add_argument("--games", type=int, help="256 on a GPU, and 3 without")
    parser.add_argument("--steps", type=int, help="3000 on a GPU, and 750 without")
    parser.add_argument("--out", type=Path, default=OUT)
    flags = parser.parse_args()
    games, steps = (256, 3000) if flags.device else (3, 750)
    torch.set_num_threads(1)
    record = json.loads(flags.out.read_text()) if flags.out.exists() else {}
    differing = []
    with contextlib.nullcontext() if flags.device else emulated_gpu():
        gpu = Gpu(flags.device or "cuda")
        results = record.setdefault(torch.cuda.get_device_name(flags.device), {})
        for name in flags.substrates or COMPILED_SUBSTRATES:
            substrate = Substrate(name)
            results[name] = compare(substrate, gpu, flags.games or games, flags.steps or steps)
            if results[name]["difference"]:
                differing.append(name)
            elif flags.device:
                results[name]["env_steps_per_second"] = env_steps_per_second(substrate, gpu)
            print(name, results[name], flush=True)
            flags.out.write_text(json.dumps(record, indent=1, sort_keys=True) + "\n")
    if differing:
        sys.exit(f"The GPU's engine differs in {', '.join(differing)}.")


if __name__ == "__main__":
    main()
