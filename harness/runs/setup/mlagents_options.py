"""Turns the options of `mlagents-learn`, whether flags or in its files, into a plain request."""

import dataclasses
from pathlib import Path

from harness.errors import InputError
from harness.importing.results import MlAgentsResults
from harness.planning import warm_start
from harness.planning.lessons import lessons_reached
from harness.runs.setup.finding import find_run
from harness.runs.setup.request import Request
from harness.spec import sources
from harness.spec.draft import Setting
from harness.spec.sources import Source
from harness.store import formats, remote
from harness.store.run_folder import SOURCE_FLAGS, RunFolder
from harness.text import shell_command
from harness.usercode import admitting

# That of `mlagents-learn`.
_DEFAULT_RUN_ID = "ppo"


def apply_options(request: Request, source: Source | None) -> tuple[Request, Source | None]:
    """Return the request and source with the file's options and the two flags below worked in.

    `--initialize-from` becomes the setting `init_from.run`, and `--inference` a run of its own.
    """
    flags = request
    if source is not None:
        request = _with_file_options(request, source)
    places = source.option_places if source else {}
    if request.resume:
        request = _with_run_to_resume(request, source, None if flags.resume else places["resume"])
    if request.initialize_from is not None:
        origin = (
            "--initialize-from" if flags.initialize_from is not None else places["initialize_from"]
        )
        start = Setting(("init_from", "run"), _find_start(request, source, origin), origin)
        request = dataclasses.replace(request, settings=[*request.settings, start])
    if request.deterministic and not request.inference:
        raise InputError(
            "--deterministic, like network_settings.deterministic, is for --inference: PPO cannot "
            "learn without sampling. Leave it out to train. An export has both kinds of action."
        )
    return _as_inference(request, source) if request.inference else (request, source)


def encode_flags(source: Source) -> bytes:
    """Return source-flags.json: the settings that were applied to an ML-Agents file's own keys."""
    last = {setting.path: setting.value for setting in source.applied}
    return formats.encode_json({"settings": [[path, value] for path, value in last.items()]})


def source_with_earlier_flags(request: Request, run: RunFolder) -> Source | None:
    """Return the request's source with the run's stored flags applied, or None if it has none.

    Without those flags, an unchanged file would seem to have been edited back.
    """
    if request.experiment is None or not run.storage.exists(SOURCE_FLAGS):
        return None
    stored = formats.decode_json(run.storage.read(SOURCE_FLAGS), run.path / SOURCE_FLAGS)
    kept = [Setting(tuple(path), value, "an earlier --set") for path, value in stored["settings"]]
    return sources.find(request.experiment, [*kept, *request.settings]) if kept else None


def _with_file_options(request: Request, source: Source) -> Request:
    """Fill the request from the file's options. A flag overrides any that contradict it."""
    options = source.options
    starts_from = any(setting.path[0] == "init_from" for setting in request.settings)
    starts_anew = request.force or starts_from or request.initialize_from is not None
    resume = request.resume or (options.get("resume", False) and not starts_anew)
    return dataclasses.replace(
        request,
        results_dir=request.results_dir or options.get("results_dir"),
        run_id=request.run_id or (None if isinstance(resume, str) else options.get("run_id")),
        resume=resume,
        force=request.force or (options.get("force", False) and not resume),
        initialize_from=request.initialize_from
        or (None if resume or starts_from else options.get("initialize_from")),
        inference=request.inference or options.get("inference", False),
        deterministic=request.deterministic or options.get("deterministic", False),
        log_level=request.log_level or ("DEBUG" if options.get("debug") else None),
    )


def _with_run_to_resume(request: Request, source: Source | None, place: str | None) -> Request:
    """Return a request for a new run, if the one to resume is a run of `mlagents-learn`.

    `place` is where a file asks for resuming, if no flag does. Our own run always comes first.
    """
    named = request.resume if isinstance(request.resume, str) else request.run_id
    if request.folder or remote.is_url(named):
        return request
    try:
        find_run(request, source)
    except InputError as error:
        places = [Path(named)] if named and isinstance(request.resume, str) else []
        places.append(request.results / (named or _DEFAULT_RUN_ID))
        theirs = next((each for each in places if MlAgentsResults(each).checkpoints()), None)
        if theirs is None and place:
            raise InputError(
                f"{place}: there is no run '{named or _DEFAULT_RUN_ID}' to resume in "
                f"{request.results}. Name its place with --results-dir, or start anew with --force."
            ) from error
        if theirs is not None:
            return _going_on_from(theirs.absolute(), request, source)
    return request


def _going_on_from(theirs: Path, request: Request, source: Source | None) -> Request:
    """Return the request for the run that goes on with one of `mlagents-learn`, under its id."""
    if source is None:
        raise InputError(
            f"{theirs} is a run of mlagents-learn. Name its settings too, as in "
            f"{shell_command(['--exp', str(theirs / 'configuration.yaml')])}."
        )
    request = dataclasses.replace(request, run_id=theirs.name)
    if RunFolder(request.results / source.name / theirs.name).exists():
        return dataclasses.replace(request, resume=True)
    start = Setting(("init_from",), {"run": str(theirs), "progress": True}, "--resume")
    request = dataclasses.replace(request, resume=False, settings=[*request.settings, start])
    if request.inference:
        return dataclasses.replace(request, run_id=f"{theirs.name}-inference", force=True)
    return request


def _find_start(request: Request, source: Source | None, origin: str) -> str:
    """Return the place of `--initialize-from`: this experiment's run, a folder, or any run."""
    name = str(request.initialize_from)
    if remote.is_url(name):
        return name
    in_experiment = [request.results / source.name / name] if source else []
    others = [parent / name for parent in remote.subfolders(request.results)]
    for places in (in_experiment, [Path(name).absolute()], others):
        for place in places:
            remote.fetch_outlines(place, depth=0)
        found = [place for place in places if name and RunFolder(place).exists()]
        if len(found) > 1:
            raise InputError(f"Several experiments have a run '{name}'. Name its folder instead.")
        if found:
            return remote.shown(found[0])
    for place in (Path(name), request.results / name):
        if name and MlAgentsResults(place).checkpoints():
            return str(place.absolute())
    is_flag = origin.startswith("--")
    afresh = "leave it out" if is_flag else "add --set checkpoint_settings.initialize_from=null"
    raise InputError(
        f"{origin}: there is no run '{name}' in {request.results}. Name its place with "
        f"--results-dir, or to start afresh, {afresh}."
    )


def _as_inference(request: Request, source: Source | None) -> tuple[Request, Source | None]:
    """Return the request for a new run that only plays, so the played run stays as it is."""
    mode = Setting(("inference",), "greedy" if request.deterministic else "sampled", "--inference")
    if not request.resume:
        has_start = source is not None and source.drafts[0].get("init_from")
        if not has_start and not any(each.path[0] == "init_from" for each in request.settings):
            raise InputError("--inference needs policies. Add --resume or --initialize-from.")
        return dataclasses.replace(request, settings=[*request.settings, mode]), source
    run = find_run(request, source)
    played = warm_start.find_source(str(run.path), key="--inference")
    own = [each for each in request.settings if each.path[0] != "init_from"]
    admitting.admit_source(sources.find(played.path), own)
    if source is None or source.drafts[0].phase is not None:
        source = sources.find(played.path)
    else:
        source = source_with_earlier_flags(request, run) or source
    start = Setting(("init_from",), {"run": remote.shown(played.path)}, "--inference")
    run_id = f"{run.path.name}-inference"
    return (
        dataclasses.replace(
            request,
            settings=[start, *lessons_reached(played), *request.settings, mode],
            results_dir=request.results_dir or run.path.parents[1],
            run_id=run_id,
            resume=False,
            force=True,
        ),
        source,
    )
