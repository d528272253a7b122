"""Finds the run that `--resume` names."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from envs.errors import suggest
from harness.errors import InputError
from harness.runs.setup.request import Request
from harness.spec import sources
from harness.spec.sources import Source
from harness.store import remote, run_folder
from harness.store.run_folder import RunFolder


def find_run(request: Request, source: Source | None) -> RunFolder:
    """Return the run that the request names, or else the latest run of the experiment `source`.

    A phase's folder stands for its whole run. Raise `InputError` unless there is exactly one.
    """
    named = request.resume if isinstance(request.resume, str) else request.run_id
    if named and request.run_id and Path(named).name != request.run_id:
        raise InputError("--resume and --run-id name different runs. Give one of them.")
    experiments = []
    if not remote.is_url(named):
        results = request.results
        experiments = [results / source.name] if source else remote.subfolders(results)
    if named is not None:
        found = _runs_named(named, experiments, may_be_path=isinstance(request.resume, str))
    elif source is None:
        raise InputError("--resume needs a run's folder, or --exp to take its latest run.")
    elif source.folder and RunFolder(source.folder).exists():
        found = [RunFolder(source.folder)]  # --exp names the spec.yaml of a run.
    else:
        remote.fetch_outlines(experiments[0], depth=1)
        # Playing a run with --inference must not change which run is the latest.
        found = [run for run in run_folder.runs_in(experiments[0]) if not _is_inference(run)][-1:]
    if len(found) > 1:
        raise InputError(f"Several experiments have a run '{named}'. Say which with --exp.")
    if not found:
        raise _not_found(named, experiments, request.results / (source.name if source else ""))
    run = RunFolder(found[0].path.resolve())
    parent = RunFolder(run.path.parent)
    is_phase = parent.exists() and run.path in [phase.path for phase in parent.phases()]
    return parent if is_phase else run


def _runs_named(name: str, experiments: Sequence[Path], may_be_path: bool) -> list[RunFolder]:
    """Return the run at that path or URL, or else each experiment's run with that id."""
    if may_be_path:
        place = remote.locate(name)
        remote.fetch_outlines(place, depth=0)
        remote.fetch_outlines(place.parent, depth=0)
        if (run := RunFolder(place)).exists():
            return [run]
    for folder in experiments:
        remote.fetch_outlines(folder / name, depth=0)
    return [run for folder in experiments if (run := RunFolder(folder / name)).exists()]


def _is_inference(run: RunFolder) -> bool:
    with contextlib.suppress(InputError):
        return bool(sources.read(run.path / run_folder.SPEC).drafts[0].get("inference"))
    return False


def _not_found(name: str | None, experiments: Sequence[Path], searched: Path) -> InputError:
    if remote.is_url(name):
        return InputError(f"There is no run to resume at {name}. Check the URL.")
    inner = (path for folder in experiments for path in remote.subfolders(folder))
    known = [path.name for path in inner if remote.url_of(path) or RunFolder(path).exists()]
    which = f"'{name}' " if name else ""
    hint = suggest(name, known) if known else "Check --results-dir, or drop --resume to start."
    return InputError(f"There is no run {which}to resume in {searched}. {hint}")
