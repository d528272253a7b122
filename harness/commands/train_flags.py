"""The flags of `train`, with those of the Melting Pot contest's baseline and `mlagents-learn`."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

from harness.commands.flags import SWITCH, Parser, counting_from, with_dashes
from harness.spec.blocks.algorithm import METHODS
from harness.spec.blocks.algorithms import ALGORITHMS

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
    "restarts-rate-limit-period-s": "faults.within",
}
WITHOUT_EFFECT = ("train", "torch", "tensorflow")
_TRUE_OR_FALSE: dict[str, Any] = {"nargs": "?", "const": "true", "metavar": "True|False"}


def parse_flags(arguments: list[str]) -> argparse.Namespace:
    """Return the flags of `train`. All that follows `--env-args` is kept for the Unity player."""
    parser = Parser(
        "train",
        usage="%(prog)s --exp NAME|FILE [flags]",
        description="Train until one of the spec's stop criteria is met.",
        epilog="Flags take - or _. Exit status: 0 criterion met, 1 failure, 2 bad input, "
        "130 or 143 after a signal.",
    )
    _add_general_flags(functools.partial(_add_flag, parser.add_argument))
    parser.add_code_flags()
    _add_unity_flags(functools.partial(_add_flag, parser.add_argument_group("Unity").add_argument))
    # The player's arguments are not ours to parse or to respell.
    parts = [with_dashes(argument).partition("=") for argument in arguments]
    end = next((i for i, (flag, _, _) in enumerate(parts) if flag == "--env-args"), len(arguments))
    flags = parser.parse(arguments[:end], stray_hint="An experiment is named with --exp.")
    if end < len(arguments):
        after_equals = parts[end][2]
        flags.env_args = [*filter(None, [after_equals]), *arguments[end + 1 :]]
    return flags


def _add_flag(add_argument: Callable[..., object], name: str, help: str, **options: Any) -> None:
    if name in SPEC_FLAGS:
        help += f" (sets {SPEC_FLAGS[name]})"
    add_argument(f"--{name}", help=help, **options)


def _add_general_flags(add: Callable[..., None]) -> None:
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
    add("algo", f"{', '.join([*METHODS, *ALGORITHMS])} or your own module:Class", metavar="NAME")
    add("downsample", "one pixel for each sprite in Melting Pot", **_TRUE_OR_FALSE)
    add("local", "one process and no Ray, for a debugger", **SWITCH)
    add("no-tune", "the same as --local", dest="local", **SWITCH)
    add("as-test", "exit with 1 unless the spec's target is met", **SWITCH)
    levels = ["DEBUG", "INFO", "WARN", "WARNING", "ERROR"]
    add("logging", "how much Ray writes to logs/", type=str.upper, choices=levels)
    add("framework", "only torch", default="torch", metavar="NAME")
    add("wandb", "log to Weights & Biases", **_TRUE_OR_FALSE)
    add("force", "move a run that has this --run-id aside, and start anew", **SWITCH)
    add("initialize-from", "like --init-from, and takes a run's id too", metavar="ID")
    add("inference", "play the policies of --resume or --init-from, without learning", **SWITCH)
    add("deterministic", "with --inference, take the likeliest actions", **SWITCH)


def _add_unity_flags(add: Callable[..., None]) -> None:
    add("env", "the build; without one, the Editor is waited for", metavar="PATH")
    add("env-args", "all that follows goes to the player", nargs=argparse.REMAINDER)
    add("num-envs", "players for each runner", metavar="N")
    add("num-areas", "copies of the training area in each player", metavar="N")
    add("base-port", "the first player's port (default: free ones)", metavar="PORT")
    add("timeout-wait", "how long to wait for a player", metavar="SECONDS")
    add("no-graphics", "no window and no rendering", **_TRUE_OR_FALSE)
    add("no-graphics-monitor", "the same for all players but the first", **_TRUE_OR_FALSE)
    add("time-scale", "how much faster than real time the game runs", metavar="X")
    for name in ("width", "height", "quality-level", "target-frame-rate", "capture-frame-rate"):
        add(name, "the engine's setting", metavar="N")
    add("torch-device", "cpu, or cuda for --num-gpus 1", metavar="NAME")
    add("debug", "the same as --logging DEBUG", dest="logging", action="store_const", const="DEBUG")
    add("load", "the old name of --resume", dest="resume", action="store_const", const=True)
    limit = {"type": counting_from(-1), "metavar": "N"}
    add("restarts-rate-limit-n", "restarts of each player in a period; -1 is no limit", **limit)
    add("restarts-rate-limit-period-s", "that period", metavar="SECONDS")
    add("max-lifetime-restarts", "0 allows no restart", **limit)
    for name in WITHOUT_EFFECT:
        add(name, "no effect, as in mlagents-learn", **SWITCH)
