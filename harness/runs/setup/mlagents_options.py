"""The flags that come from `mlagents-learn`, and that its files can hold, as a plain request."""

import dataclasses
from pathlib import Path

from harness.errors import InputError
from harness.planning import warm_start
from harness.planning.lessons import lessons_reached
from harness.runs.setup import resuming
from harness.runs.setup.request import Request
from harness.spec import sources
from harness.spec.draft import Setting
from harness.spec.sources import Source
from harness.store import formats, remote
from harness.store.run_folder import SOURCE_FLAGS, RunFolder


def settle(request: Request, source: Source | None) -> tuple[Request, Source | None]:
    if source is not None:
        request = _with_file_options(request, source)
    if request.initialize_from is not None:
        start = Setting(("init_from", "run"), _find_start(request, source), "--initialize-from")
        request = dataclasses.replace(request, settings=[*request.settings, start])
    if request.deterministic and not request.inference:
        raise InputError(
            "--deterministic, like network_settings.deterministic, is for --inference: PPO cannot "
            "learn without sampling. Leave it out to train. An export has both kinds of action."
        )
    return _as_inference(request, source) if request.inference else (request, source)


def encode_flags(source: Source) -> bytes:
    last = {setting.path: setting.value for setting in source.applied}
    return formats.encode_json({"settings": [[path, value] for path, value in last.items()]})


def earlier_flags(run: RunFolder) -> list[Setting]:
    """Without them, the same file would seem to have been edited back."""
    if not run.storage.exists(SOURCE_FLAGS):
        return []
    stored = formats.decode_json(run.storage.read(SOURCE_FLAGS), run.path / SOURCE_FLAGS)
    return [Setting(tuple(path), value, "an earlier --set") for path, value in stored["settings"]]


def _with_file_options(request: Request, source: Source) -> Request:
    """A flag goes before the file, also before what in the file contradicts it."""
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


def _find_start(request: Request, source: Source | None) -> str:
    """This experiment's run of that id, or else a folder, or else any experiment's run."""
    name = str(request.initialize_from)
    if remote.is_url(name):
        return name
    remote.fetch_outlines(request.results, depth=2)
    own = [request.results / source.name / name] if source else []
    others = [parent / name for parent in sorted(request.results.glob("*/"))]
    for places in (own, [Path(name).absolute()], others):
        found = [place for place in places if name and RunFolder(place).exists()]
        if len(found) > 1:
            raise InputError(f"Several experiments have a run '{name}'. Name its folder instead.")
        if found:
            return remote.shown(found[0])
    raise InputError(
        f"--initialize-from: there is no run '{name}' in {request.results}. It must be one of "
        "marl-harness's: the checkpoints of mlagents-learn cannot be loaded."
    )


def _as_inference(request: Request, source: Source | None) -> tuple[Request, Source | None]:
    """It is a run of its own, so the one that it plays stays as it is."""
    mode = Setting(("inference",), "greedy" if request.deterministic else "sampled", "--inference")
    if not request.resume:
        has_start = source is not None and source.drafts[0].get("init_from", "run")
        if not has_start and not any(each.path[0] == "init_from" for each in request.settings):
            raise InputError("--inference needs policies. Add --resume or --initialize-from.")
        return dataclasses.replace(request, settings=[*request.settings, mode]), source
    run = resuming.find_run(request, source)
    played = warm_start.find_source(str(run.path), key="--inference")
    if source is None or source.drafts[0].phase is not None:
        source = sources.find(played.path)
    elif request.experiment is not None and (kept := earlier_flags(run)):
        source = sources.find(request.experiment, [*kept, *request.settings])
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
