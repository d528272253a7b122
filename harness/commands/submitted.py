"""Checks a command that is to run on a cluster, and rewrites what names this machine's files."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path

from envs.meltingpot.names import DOWNLOAD
from harness.cluster import credentials
from harness.cluster.jobs.packing import JobBundle, spec_file
from harness.commands import evaluate, train
from harness.commands.flags import with_dashes
from harness.commands.train_flags import parse_flags
from harness.errors import InputError, refuse
from harness.runs.closing import SUBMITTED_AS, SUBMITTED_TAIL
from harness.runs.setup.finding import find_run
from harness.spec import resolving, sources
from harness.spec.draft import Setting
from harness.spec.resolving import Phase
from harness.store import remote, run_folder
from harness.store.run_folder import RunFolder
from harness.text import shell_command
from harness.usercode import admitting, session
from harness.usercode.naming import Named

_SPEC = "submitted-spec.yaml"
# The flags that name a folder or a file, which the job must find at the same place.
_PATH_FLAGS = ("--env", "--init-from", "--bots", "--baselines")
# The keys that say where the files to ship are.
_PLACES = [
    ("python_path",),
    ("evaluation", "bots"),
    *(("env", k) for k in ("fork", "path", "bots")),
]


def session_for(arguments: list[str]) -> contextlib.AbstractContextManager[None]:
    """Return the session in which to bundle and pack a command, with its own flags of trust."""
    parse = evaluate.parse_flags if arguments[0] == "evaluate" else parse_flags
    flags = parse(arguments[arguments[0] in ("evaluate", "train") :])
    return session.opened(flags.trust_code, flags.accept_changes)


def bundle_of(arguments: list[str], submit: Sequence[str]) -> JobBundle:
    """Check the command that follows `--`, and return it as a job.

    `submit` is the command up to `--`. The job needs it in order to say how it is resumed.
    """
    if arguments[0] == "evaluate":
        flags = evaluate.parse_flags(arguments[1:])
        runs = [*flags.runs, *([flags.partner] if flags.partner else [])]
        settings = [Setting.parse(text) for text in flags.set]
        settings += [Setting(("env", "path"), flags.env, "--env")] if flags.env else []
        phases = [phase for run in runs for phase in _stored_phases(run, settings)]
        # A partner may also be a word, such as `random` or a bot's name.
        is_folder = flags.partner is not None and Path(flags.partner).is_dir()
        path_flags = (*_PATH_FLAGS, "--with") if is_folder else _PATH_FLAGS
        arguments = _with_absolute_paths(arguments[1:], path_flags)
        if len({phase.spec.env.fork_folder for phase in phases}) == 1:
            arguments = _with_forks(arguments, [dataclasses.replace(phases[0], name=None)])
        bots = None if flags.bots in (None, DOWNLOAD) else str(remote.locate(flags.bots))
        results = remote.locate(flags.results_dir) if flags.results_dir else _results_of(runs[0])
        return JobBundle("evaluate", arguments, "evaluate", phases, results=results, bots=bots)
    return _train_bundle(arguments[1:] if arguments[0] == "train" else arguments, submit)


def _train_bundle(arguments: list[str], submit: Sequence[str]) -> JobBundle:
    flags = parse_flags(arguments)
    request = train.request_of(flags, arguments)
    if flags.local or flags.address or flags.list:
        raise InputError("A job trains on its own cluster. Drop --local, --address and --list.")
    source = None
    if request.experiment is not None:
        source = sources.find(request.experiment, request.settings)
    elif not request.resume:
        raise InputError("Say what to train after `--`, such as --exp clean_up.")
    named = request.resume if isinstance(request.resume, str) else ""
    place = str(flags.results_dir or (source and source.options.get("results_dir")) or named)
    if not (remote.is_url(place) or os.path.isabs(place) or flags.dry_run):  # noqa: PTH117
        raise InputError(
            "A job's working directory is deleted, and its results would go with it. Add "
            "--results-dir s3://BUCKET/..., or the absolute path of a folder that all nodes mount."
        )
    variables = _resume_variables(arguments, submit)
    results = _results_of(named) if place == named else remote.locate(place)
    arguments = _with_absolute_paths(arguments, _PATH_FLAGS)
    if source is None:
        with contextlib.suppress(InputError):
            named = remote.shown(find_run(request, None).path)
        phases = _stored_phases(named, request.settings)
        arguments = _with_forks(arguments, phases)
        return JobBundle("train", arguments, "resume", phases, {}, variables, results)
    admitting.admit_source(source, request.settings)
    phases = resolving.resolve(source, request.settings)
    arguments = _with_forks(arguments, phases)
    files = {}
    if flags.exp is not None and source.folder is not None:
        # An ML-Agents file holds flags too, so it is shipped as it is.
        if source.notes or source.options or source.applied:
            name = f"{source.name}.yaml"
            refuse(list(credentials.in_file(Path(flags.exp).expanduser())))
            refuse([problem for draft in source.drafts for problem in credentials.in_spec(draft)])
            files[name] = Path(flags.exp).expanduser().read_bytes()
        else:
            name = _SPEC
            files[name] = spec_file(source)
        arguments = ["--exp", name, *_without(arguments, "--exp")]
    return JobBundle("train", arguments, phases[0].spec.name, phases, files, variables, results)


def _results_of(run: str) -> Path | None:
    """Return the folder of the experiments that holds a run in object storage."""
    path = remote.locate(run)
    return next(filter(remote.url_of, [path.parent.parent, path]), None)


def _resume_variables(arguments: Sequence[str], submit: Sequence[str]) -> dict[str, str]:
    """Return the variables that tell a job what goes before and after its `--resume RUN`."""
    again = _without(_without(arguments, "--resume", "--run-id"), "--force", "--resume-or-start")
    ours, players = _split(again)
    tail = {SUBMITTED_TAIL: shell_command(players)} if players else {}
    return {SUBMITTED_AS: shell_command([*submit, *ours]), **tail}


def _stored_phases(place: str, settings: Sequence[Setting]) -> list[Phase]:
    """Return a stored run's phases, which say what modules to ship.

    Return none for a run that only the cluster can read, and that has its own copy of them.
    """
    try:
        run = RunFolder(remote.fetch(remote.locate(place)))
        stored = sources.read(run.path / run_folder.SPEC)
    except InputError:
        return []
    admitting.admit(run, Named().add_run(run, stored), settings)
    with contextlib.suppress(InputError):
        return resolving.resolve(stored, [each for each in settings if each.path in _PLACES])
    return []


def _with_forks(arguments: Sequence[str], phases: Sequence[Phase]) -> list[str]:
    """Return the arguments with the forks that were found here, as the job works elsewhere."""
    ours, players = _split(arguments)
    for index, phase in enumerate(phases):
        if fork := phase.spec.env.fork_folder:
            key = "env.fork" if phase.name is None else f"phases.{index}.env.fork"
            ours += ["--set", f"{key}={json.dumps(fork, ensure_ascii=False)}"]
    return ours + players


def _split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return our arguments, spelled with dashes, and the player's from `--env-args` on."""
    flags = [with_dashes(argument).partition("=")[0] for argument in arguments]
    end = flags.index("--env-args") if "--env-args" in flags else len(flags)
    ours = [with_dashes(argument) for argument in arguments[:end]]
    return ours, list(arguments[end:])


def _without(arguments: Sequence[str], *flags: str) -> list[str]:
    """Return the arguments without these flags and their values."""
    ours, players = _split(arguments)
    kept = []
    is_value = False
    for argument in ours:
        is_dropped = argument.partition("=")[0] in flags
        if not is_dropped and not (is_value and not argument.startswith("--")):
            kept.append(argument)
        is_value = argument in flags
    return kept + players


def _with_absolute_paths(arguments: Sequence[str], flags: Sequence[str]) -> list[str]:
    """Return the arguments with the value of each of these flags made absolute."""
    ours, players = _split(arguments)
    for index, argument in enumerate(ours):
        flag, equals, value = argument.partition("=")
        if (value if equals else argument) == DOWNLOAD:
            continue
        if equals and flag in flags:
            ours[index] = f"{flag}={remote.shown(remote.locate(value))}"
        elif index and ours[index - 1] in flags:
            ours[index] = remote.shown(remote.locate(argument))
    return ours + players
