"""The `train` command."""

import argparse
import io
import os
import shlex
import sys
import textwrap
from pathlib import Path

from envs.meltingpot import SUBSTRATES
from harness.commands.train_flags import SPEC_FLAGS, parse_flags
from harness.errors import InputError
from harness.runs.request import Request
from harness.runs.signals import Interrupts
from harness.spec import resolving, sources
from harness.spec.draft import Setting
from harness.spec.quantities import parse_flag


def main(arguments: list[str]) -> int:
    with Interrupts(owns_process=True) as interrupts:
        flags = parse_flags(arguments)
        if flags.list:
            return _list()
        request = _request(flags, arguments)
        # Imported late, so that --help, --list and a mistyped flag are answered at once.
        from harness.runs.display import Display
        from harness.runs.training import Training

        if flags.dry_run:
            return _dry_run(request)
        with Display() as display:
            training = Training(request, display, interrupts)
            training.run()
            return training.exit_status


def _request(flags: argparse.Namespace, arguments: list[str]) -> Request:
    if flags.framework.lower() != "torch":
        raise InputError(
            f"--framework {flags.framework} is not supported: RLlib's current API has only torch. "
            "Use --framework torch, or leave it out."
        )
    try:
        wants_wandb = parse_flag(flags.wandb or False)
    except ValueError as error:
        raise InputError(f"--wandb {error}") from None
    if wants_wandb:
        raise InputError(
            "--wandb is not available yet. Leave it out, and watch the run with "
            "`tensorboard --logdir results`."
        )
    if "://" in flags.results_dir:
        raise InputError("--results-dir must be a folder on this machine, not a URL.")
    settings = [Setting.parse(text) for text in flags.set]
    for flag, key in SPEC_FLAGS.items():
        if (value := getattr(flags, flag.replace("-", "_"))) == "":
            raise InputError(f"--{flag} is empty. Give it a value, or leave it out.")
        if value is not None:
            settings.append(Setting.of(key, value, f"--{flag}"))
    if flags.resume == "":
        raise InputError("--resume names an empty run. Give a run's folder or id, or nothing.")
    return Request(
        experiment=flags.exp,
        settings=settings,
        results_dir=Path(os.path.expanduser(flags.results_dir)).absolute(),  # noqa: PTH111
        run_id=flags.run_id,
        resume=flags.resume or False,
        local=flags.local,
        as_test=flags.as_test,
        log_level=flags.logging,
        command=shlex.join(["python", "-m", "harness.train", *arguments]),
    )


def _list() -> int:
    print("Experiments:")
    for name, path in sources.shipped_experiments().items():
        print(f"  {name:20}{sources.read(path).drafts[0].get('description')}")
    print(f"\nSubstrates, with the defaults and {sources.SUBSTRATE_BUDGET:,} env steps:")
    print(textwrap.indent("\n".join(SUBSTRATES), "  "))
    return 0


def _dry_run(request: Request) -> int:
    """What it prints is a spec that repeats the request."""
    from harness.runs.preparing import prepare
    from harness.runs.progress_text import printable
    from harness.runs.training import describe_plan

    prepared = prepare(request, locks=None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # A spec is UTF-8, whatever the locale.
    for stage in prepared.stages:
        for line in [*describe_plan(stage.plan), *stage.notes]:
            print(f"# {printable(line)}")
        for warning in stage.warnings:
            print(f"Warning: {warning}", file=sys.stderr)
    print(resolving.to_yaml(prepared.phases), end="")
    return 0
