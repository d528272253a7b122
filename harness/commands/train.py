"""The `train` command."""

import argparse
import io
import sys
import textwrap
from collections.abc import Iterator

from envs.meltingpot import SUBSTRATES
from envs.unity.builds import build_name
from harness.commands.train_flags import SPEC_FLAGS, WITHOUT_EFFECT, parse_flags
from harness.console.signals import Interrupts
from harness.errors import InputError
from harness.redaction import redact, redact_command
from harness.runs.setup.request import Request
from harness.spec import resolving, sources, yaml_text
from harness.spec.draft import Setting
from harness.spec.mlagents.config import check_device
from harness.spec.mlagents.translating import RESTART_SECONDS, restarts_for
from harness.spec.quantities import as_name, parse_flag
from harness.text import shell_command


def main(arguments: list[str], interrupts: Interrupts) -> int:
    """Train, list or dry-run as the flags say, and return the exit status."""
    flags = parse_flags(arguments)
    if flags.list:
        return _list()
    request = request_of(flags, arguments)
    # Imported late, so that --help, --list and a mistyped flag are answered at once.
    from harness.console.display import Display
    from harness.runs.launch import launch
    from harness.usercode import session

    with session.opened(flags.trust_code, flags.accept_changes):
        if flags.dry_run:
            return _dry_run(request)
        with Display() as display:
            return launch(request, display, interrupts)[1]


def request_of(flags: argparse.Namespace, arguments: list[str]) -> Request:
    """Return the request that the flags make. `arguments` are recorded as the run's command."""
    if flags.framework.lower() != "torch":
        raise InputError(
            f"--framework {flags.framework} is not supported: RLlib's current API has only torch. "
            "Use --framework torch, or leave it out."
        )
    settings = _settings_of(flags)
    _check_combinations(flags)
    experiment = flags.exp
    if experiment is None and flags.env and not flags.resume:
        experiment = "unity"
        settings.insert(0, Setting.of("name", as_name(build_name(flags.env)), "--env"))
    return Request(
        experiment=experiment,
        settings=settings,
        results_dir=flags.results_dir,
        run_id=flags.run_id,
        resume=flags.resume or flags.resume_or_start,
        or_start=flags.resume_or_start,
        address=flags.address,
        force=flags.force,
        initialize_from=flags.initialize_from,
        inference=flags.inference,
        deterministic=flags.deterministic,
        local=flags.local,
        as_test=flags.as_test,
        log_level=flags.logging,
        command=shell_command(["python", "-m", "harness.train", *redact_command(arguments)]),
    )


def _settings_of(flags: argparse.Namespace) -> list[Setting]:
    """Return the settings of `--set`, then those of the flags that are short for it."""
    settings = [Setting.parse(text) for text in flags.set]
    try:
        if flags.wandb is not None:
            settings.append(Setting.of("wandb.enabled", parse_flag(flags.wandb), "--wandb"))
    except ValueError as error:
        raise InputError(f"--wandb {error}") from None
    for flag, key in SPEC_FLAGS.items():
        if (value := getattr(flags, flag.replace("-", "_"))) == "":
            raise InputError(f"--{flag} is empty. Give it a value, or leave it out.")
        if value is not None:
            settings.append(Setting.of(key, value, f"--{flag}"))
    return [*settings, *_mlagents_settings(flags)]


def _mlagents_settings(flags: argparse.Namespace) -> Iterator[Setting]:
    """Yield the settings for the flags of `mlagents-learn` that are not short for one key."""
    unused = [f"--{name}" for name in WITHOUT_EFFECT if getattr(flags, name)]
    if flags.torch_device is not None:
        try:
            device = check_device(flags.torch_device)
        except ValueError as error:
            raise InputError(f"--torch-device {error}") from None
        if flags.num_gpus is not None:
            raise InputError("--torch-device and --num-gpus do the same. Give one of them.")
        if device == "mps":
            unused.append("--torch-device mps")
        yield Setting.of("resources.gpus", int(device.startswith("cuda")), "--torch-device")
    if flags.max_lifetime_restarts == 0:
        yield Setting.of("faults.max_restarts", 0, "--max-lifetime-restarts")
    elif (limit := flags.restarts_rate_limit_n) is not None:
        players = int(flags.num_envs) if (flags.num_envs or "").isdecimal() else 1
        origin = "--restarts-rate-limit-n"
        yield Setting.of("faults.max_restarts", restarts_for(limit, players), origin)
        if flags.restarts_rate_limit_period_s is None:
            yield Setting.of("faults.within", RESTART_SECONDS, origin)
    if (flags.max_lifetime_restarts or 0) > 0:
        unused.append("--max-lifetime-restarts above 0")
    for name in unused:
        print(f"Warning: {name} has no effect here.", file=sys.stderr)


def _check_combinations(flags: argparse.Namespace) -> None:
    if flags.resume == "":
        raise InputError("--resume names an empty run. Give a run's folder or id, or nothing.")
    if flags.init_from and flags.initialize_from:
        raise InputError("--init-from and --initialize-from do the same. Give one of them.")
    if flags.resume_or_start and (flags.resume or not (flags.run_id and (flags.exp or flags.env))):
        raise InputError("--resume-or-start needs --exp and --run-id, and replaces --resume.")
    if "" in (flags.address, flags.results_dir):
        raise InputError("--address or --results-dir is empty. Give it a value, or leave it out.")
    if flags.force and (flags.resume or flags.resume_or_start):
        raise InputError("--force starts a run anew, and --resume goes on with it. Give one.")


def _list() -> int:
    print("Experiments:")
    for name, path in sources.shipped_experiments().items():
        print(f"  {name:20}{sources.read(path).drafts[0].get('description')}")
    print(f"\nSubstrates, with the defaults and {sources.SUBSTRATE_BUDGET:,} env steps:")
    print(textwrap.indent("\n".join(SUBSTRATES), "  "))
    return 0


def _dry_run(request: Request) -> int:
    """Check the request, and print a spec that repeats it, with the plan as comments."""
    from harness.planning.describe import describe_path, describe_plan
    from harness.rollout.adapters.kind import kind_of
    from harness.runs.setup.preparing import prepare
    from harness.runs.sweep.checks import possible_specs
    from harness.store import remote
    from harness.text import printable

    prepared = prepare(request, locks=None)
    if prepared.is_group:
        possible_specs(prepared)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # A spec is UTF-8, whatever the locale.
    for note in prepared.notes:
        print(f"# {printable(note)}")
    for phase in prepared.prepared_phases:
        notes = [] if prepared.is_group else phase.notes
        for line in [*describe_plan(phase.plan), *describe_path(phase.plan), *notes]:
            print(f"# {printable(remote.shown(line))}")
        for warning in phase.warnings:
            print(f"Warning: {warning}", file=sys.stderr)
    data = yaml_text.parse(resolving.to_yaml(prepared.phases), "spec").data
    print(yaml_text.dump(redact(data)), end="")
    spec = prepared.phases[0].spec
    for line in () if spec.substrates else kind_of(spec.env).describe_changeable():
        print(f"# {printable(line)}")
    return 0
