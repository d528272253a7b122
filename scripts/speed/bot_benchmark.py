"""Times a scenario with random focal players, here and in Melting Pot's own code with TensorFlow.

Run nothing else meanwhile. Our time is that of the whole command. The official time for as many
episodes is estimated from a few of them, and leaves out its start-up.
"""

import argparse
import dataclasses
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from envs.meltingpot import imports
from envs.meltingpot.bots.assets import models_folder

OUT = Path(__file__).resolve().parents[2] / "results/reference/bot_speed.json"
EPISODES = 100


def ours(scenario: str, bots: str) -> tuple[float, float]:
    """Return the seconds and the env steps of our evaluation."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "harness.evaluate", "random", "--scenario", scenario]
        command += ["--bots", bots, "--episodes", str(EPISODES), "--results-dir", folder, "--json"]
        start = time.monotonic()
        (entry,) = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
        return time.monotonic() - start, entry["length"] * EPISODES


def official_seconds_per_step(scenario: str, bots: str, episodes: int) -> float:
    """Return the official scenario's time for an env step, after its first one."""
    imports.import_dmlab2d()
    import meltingpot

    config = meltingpot.scenario.get_config(scenario)
    factories = {}
    for name in {name for names in config.bots_by_role.values() for name in names}:
        bot = meltingpot.bot.get_config(name)
        model = models_folder(bots).joinpath(*Path(bot.model_path).parts[-2:])
        bot = dataclasses.replace(bot, model_path=str(model))
        factories[name] = meltingpot.bot.get_factory_from_config(bot)
    factory = meltingpot.utils.scenarios.scenario_factory.ScenarioFactory(
        substrate=meltingpot.substrate.get_factory(config.substrate),
        bots=factories,
        bots_by_role=config.bots_by_role,
        roles=config.roles,
        is_focal=config.is_focal,
        permitted_observations=meltingpot.scenario.PERMITTED_OBSERVATIONS,
    )
    rng = np.random.default_rng(0)
    with factory.build() as env:
        specs = env.action_spec()
        env.reset()
        env.step([0] * len(specs))
        start, steps = time.monotonic(), 0
        for _ in range(episodes):
            timestep = env.reset()
            while not timestep.last():
                timestep = env.step(rng.integers(specs[0].num_values, size=len(specs)).tolist())
                steps += 1
        return (time.monotonic() - start) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="+")
    parser.add_argument("--bots", default="download")
    parser.add_argument("--official-episodes", type=int, default=2)
    flags = parser.parse_args()
    record = json.loads(OUT.read_text()) if OUT.exists() else {}
    for scenario in flags.scenarios:
        seconds, steps = ours(scenario, flags.bots)
        official = steps * official_seconds_per_step(scenario, flags.bots, flags.official_episodes)
        record[scenario] = {
            "episodes": EPISODES,
            "seconds": round(seconds, 1),
            "official_episodes_timed": flags.official_episodes,
            "official_seconds": round(official, 1),
            "ratio": round(official / seconds, 1),
        }
        print(scenario, record[scenario], flush=True)
        OUT.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
