"""The flags of `train`, including those of the Melting Pot contest's baseline."""

import argparse
from typing import Any, NoReturn

from envs.errors import suggest
from harness.errors import InputError

# Flags that are short for `--set KEY=...`.
SPEC_FLAGS = {
    "seed": "seed",
    "num-workers": "resources.runners",
    "num-learners": "resources.learners",
    "num-gpus": "resources.gpus",
    "algo": "algorithm.name",
    "downsample": "env.downsample",
    "init-from": "init_from.run",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. --help lists the flags.")


def parse_flags(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(
        "harness train",
        usage="%(prog)s --exp NAME|FILE [flags]",
        description="Train until one of the spec's stop criteria is met.",
        epilog="Flags take - or _. Exit status: 0 criterion met, 1 failure, 2 bad input, "
        "130 or 143 after a signal.",
        allow_abbrev=False,
    )
    flags = []

    def add(name: str, help: str, **options: Any) -> None:
        if name in SPEC_FLAGS:
            help += f" (sets {SPEC_FLAGS[name]})"
        parser.add_argument(f"--{name}", help=help, **options)
        flags.append(f"--{name}")

    switch: dict[str, Any] = {"action": "store_true"}
    true_or_false: dict[str, Any] = {"nargs": "?", "const": "true", "metavar": "True|False"}
    add("exp", "a shipped experiment, a substrate or a spec file", metavar="NAME|FILE")
    add("list", "list the experiments and substrates", **switch)
    add("dry-run", "check everything and print the resolved spec", **switch)
    add("set", "change a key of the spec", action="append", default=[], metavar="KEY=VALUE")
    add("results-dir", "where runs go (default: results)", default="results", metavar="DIR")
    add("run-id", "the run folder's name (default: the date and time)", metavar="ID")
    add(
        "resume", "go on with RUN, --run-id or the latest run", nargs="?", const=True, metavar="RUN"
    )
    add("init-from", "start from the policies in this run folder", metavar="RUN")
    add("seed", "the seed of everything random", metavar="N")
    add("num-workers", "processes that play", metavar="N")
    add("num-learners", "processes that learn", metavar="N")
    add("num-gpus", "GPUs for the learners", metavar="N")
    add("algo", "the algorithm: ppo", metavar="NAME")
    add("downsample", "one pixel for each sprite in Melting Pot", **true_or_false)
    add("local", "one process and no Ray, for a debugger", **switch)
    add("no-tune", "the same as --local", dest="local", **switch)
    add("as-test", "exit with 1 unless the spec's target is met", **switch)
    levels = ["DEBUG", "INFO", "WARN", "WARNING", "ERROR"]
    add("logging", "how much Ray writes to logs/", type=str.upper, choices=levels, default="INFO")
    add("framework", "only torch", default="torch", metavar="NAME")
    add("wandb", "not available yet", **true_or_false)

    parsed, unknown = parser.parse_known_args([_with_dashes(argument) for argument in arguments])
    if unknown and unknown[0].startswith("--"):
        flag = unknown[0].partition("=")[0]
        raise InputError(f"{flag} is not a flag. {suggest(flag, flags)}")
    if unknown:
        raise InputError(f"'{unknown[0]}' follows no flag. An experiment is named with --exp.")
    return parsed


def _with_dashes(argument: str) -> str:
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") else argument
