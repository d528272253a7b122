"""The flags of `train`, with those of the Melting Pot contest's baseline and `mlagents-learn`."""

import argparse
from typing import Any

from harness.commands.flags import SWITCH, Parser, with_dashes

# Flags that are short for `--set KEY=...`.
SPEC_FLAGS = {
    "seed": "seed",
    "seeds": "seeds",
    "num-workers": "resources.runners",
    "num-learners": "resources.learners",
    "num-gpus": "resources.gpus",
    "algo": "algorithm.name",
    "downsample": "env.downsample",
    "init-from": "init_from.run",
    "env": "env.path",
    "env-args": "env.args",
    "num-envs": "resources.envs_per_runner",
    "num-areas": "env.num_areas",
    "base-port": "env.base_port",
    "timeout-wait": "env.timeout",
    "no-graphics": "env.no_graphics",
    "no-graphics-monitor": "env.no_graphics_monitor",
    "time-scale": "env.time_scale",
    "width": "env.width",
    "height": "env.height",
    "quality-level": "env.quality_level",
    "target-frame-rate": "env.target_frame_rate",
    "capture-frame-rate": "env.capture_frame_rate",
}


def parse_flags(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "train",
        usage="%(prog)s --exp NAME|FILE [flags]",
        description="Train until one of the spec's stop criteria is met.",
        epilog="Flags take - or _. Exit status: 0 criterion met, 1 failure, 2 bad input, "
        "130 or 143 after a signal.",
    )
    group: Any = parser

    def add(name: str, help: str, **options: Any) -> None:
        if name in SPEC_FLAGS:
            help += f" (sets {SPEC_FLAGS[name]})"
        group.add_argument(f"--{name}", help=help, **options)

    true_or_false: dict[str, Any] = {"nargs": "?", "const": "true", "metavar": "True|False"}
    add(
        "exp", "a shipped experiment, a substrate, a spec or an ML-Agents file", metavar="NAME|FILE"
    )
    add("list", "list the experiments and substrates", **SWITCH)
    add("dry-run", "check everything and print the resolved spec", **SWITCH)
    add("set", "change a key of the spec", action="append", default=[], metavar="KEY=VALUE")
    add("results-dir", "where runs go: a folder or s3://... (default: results)", metavar="DIR")
    add("run-id", "the run folder's name (default: the date and time)", metavar="ID")
    add(
        "resume", "go on with RUN, --run-id or the latest run", nargs="?", const=True, metavar="RUN"
    )
    add("resume-or-start", "go on with --run-id if it exists, as a retried job must", **SWITCH)
    add("init-from", "start from the policies in this run folder", metavar="RUN")
    add("seed", "the seed of everything random", metavar="N")
    add("seeds", "train so many seeds, from --seed up", metavar="N")
    add("address", "train on the Ray cluster that this machine is in", metavar="auto|HOST:PORT")
    add("num-workers", "processes that play", metavar="N")
    add("num-learners", "processes that learn", metavar="N")
    add("num-gpus", "GPUs for the learners", metavar="N")
    add("algo", "ppo, mappo, appo, impala, dqn or sac", metavar="NAME")
    add("downsample", "one pixel for each sprite in Melting Pot", **true_or_false)
    add("local", "one process and no Ray, for a debugger", **SWITCH)
    add("no-tune", "the same as --local", dest="local", **SWITCH)
    add("as-test", "exit with 1 unless the spec's target is met", **SWITCH)
    levels = ["DEBUG", "INFO", "WARN", "WARNING", "ERROR"]
    add("logging", "how much Ray writes to logs/", type=str.upper, choices=levels)
    add("framework", "only torch", default="torch", metavar="NAME")
    add("wandb", "log to Weights & Biases", **true_or_false)
    add("force", "move a run that has this --run-id aside, and start anew", **SWITCH)
    add("initialize-from", "like --init-from, and takes a run's id too", metavar="ID")
    add("inference", "play the policies of --resume or --init-from, without learning", **SWITCH)
    add("deterministic", "with --inference, take the likeliest actions", **SWITCH)

    group = parser.add_argument_group("Unity")
    add("env", "the build; without one, the Editor is waited for", metavar="PATH")
    add("env-args", "all that follows goes to the player", nargs=argparse.REMAINDER)
    add("num-envs", "players for each runner", metavar="N")
    add("num-areas", "copies of the training area in each player", metavar="N")
    add("base-port", "the first player's port (default: free ones)", metavar="PORT")
    add("timeout-wait", "how long to wait for a player", metavar="SECONDS")
    add("no-graphics", "no window and no rendering", **true_or_false)
    add("no-graphics-monitor", "the same for all players but the first", **true_or_false)
    add("time-scale", "how much faster than real time the game runs", metavar="X")
    for name in ("width", "height", "quality-level", "target-frame-rate", "capture-frame-rate"):
        add(name, "the engine's setting", metavar="N")

    # The player's arguments are not ours to parse or to respell.
    ours = [with_dashes(argument).partition("=") for argument in arguments]
    end = next((i for i, parts in enumerate(ours) if parts[0] == "--env-args"), len(arguments))
    flags = parser.parse(arguments[:end], stray_hint="An experiment is named with --exp.")
    if end < len(arguments):
        flags.env_args = [*filter(None, [ours[end][2]]), *arguments[end + 1 :]]
    return flags
