"""Makes a run's folder, or brings a resumed run's spec files up to date."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path

from harness.planning import guests
from harness.runs.setup import mlagents_options
from harness.runs.setup.preparing import PreparedRun
from harness.spec import resolving
from harness.store import formats, remote, run_folder
from harness.store.run_folder import RunFolder
from harness.store.uploads import Lease

# The counters that add up over phases, seeds and trials.
ADDITIVE_COUNTERS = ("env_steps", "agent_steps", "episodes", "iterations", "seconds")
# The keys of the final return, as they are before any episode has ended.
NO_RETURN = {"return_per_capita": None, "return_standard_error": None, "return_episodes": 0}


def open_run(
    prepared: PreparedRun, held: contextlib.ExitStack, say: Callable[[str], None]
) -> RunFolder:
    """Return the run's folder with its spec files written. `held` keeps a new folder locked.

    A resumed run was locked by `prepare`. With `--force`, the run that has the id is moved aside.
    """
    files = {run_folder.SPEC: resolving.to_yaml(prepared.phases).encode()}
    if prepared.source is not None:
        files[run_folder.SOURCE] = prepared.source.to_yaml().encode()
    if prepared.source is not None and prepared.source.applied:
        files[run_folder.SOURCE_FLAGS] = mlagents_options.encode_flags(prepared.source)
    if (run := prepared.run) is not None:
        for name, content in files.items():
            run.storage.write_if_changed(name, content)
        return _with_guests(run, prepared)

    def free_name() -> None:
        if (old := prepared.displaced) is not None:
            if remote.url_of(old.path):
                Lease(old.path, say).release()  # Refuses a run that is being written.
            say(f"The earlier {old.path.name} is now {old.move_aside()}.")

    request = prepared.request
    if request.folder:
        run = create_run(request.folder.parent, request.folder.name, files)
    else:
        parent = request.results / prepared.phases[0].spec.name
        run = create_run(parent, request.run_id, files, free_name)
    held.enter_context(run.locked())
    return _with_guests(run, prepared)


def _with_guests(run: RunFolder, prepared: PreparedRun) -> RunFolder:
    """Return the run, with copies of the guests of its seeds, its trials and its later phases."""
    for phase in prepared.prepared_phases:
        if prepared.is_group or (phase.index and not prepared.request.folder):
            guests.reserve_copies(phase.plan, run)
    return run


def create_run(
    parent: Path,
    run_id: str | None,
    files: Mapping[str, bytes],
    free_name: Callable[[], None] | None = None,
) -> RunFolder:
    """Create a run's folder with `files` and an empty summary. Without an id, the time names it."""
    counts = dict.fromkeys(ADDITIVE_COUNTERS, 0)
    summary = {"status": "running", "stop_reason": None, **counts, **NO_RETURN}
    return RunFolder.create(
        parent, run_id, {**files, run_folder.SUMMARY: formats.encode_json(summary)}, free_name
    )
