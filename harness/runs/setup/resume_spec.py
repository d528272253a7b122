"""Works out the spec that a resumed run goes on with: its stored spec, the edits, and the flags."""

import dataclasses
from collections.abc import Sequence

from harness.errors import InputError
from harness.migrations import SpecKind
from harness.runs.setup import spec_changes
from harness.spec import resolving, sources
from harness.spec.draft import Setting, differences
from harness.spec.resolving import Phase
from harness.spec.sources import Source
from harness.store import run_folder
from harness.store.run_folder import RunFolder


def stored_source(run: RunFolder) -> Source:
    """Return the run's own spec. If that file is empty, take a copy, with a note."""
    try:
        return sources.read(run.path / run_folder.SPEC)
    except InputError as error:
        checkpoint = run.checkpoints.latest()[0]
        copy = checkpoint.path / run_folder.SPEC if checkpoint else run.path / run_folder.SOURCE
        # A file with text in it may be a user's edit with a typo, which must not be replaced.
        if run.storage.read(run_folder.SPEC).strip(b"\0 \r\n") or not copy.exists():
            raise
        note = f"{run.path / run_folder.SPEC} is empty, so it is restored from {copy}."
        try:
            return dataclasses.replace(sources.read(copy), notes=[note])
        except InputError:
            raise error from None


def resolve_phases(
    run: RunFolder,
    stored: Source,
    source: Source | None,
    settings: Sequence[Setting],
    is_member: bool,
) -> tuple[list[Phase], int]:
    """Return a resumed run's phases, and the index of the phase to go on with.

    The run's stored spec comes first, then the edits made to `source` since the run read it, then
    `settings`. The run goes on with the last phase that has begun, or if that has finished, the
    next. A sweep's member takes no edits to the phases that are over.
    """
    begun = run.phases()
    # Flags come first, as they may say where the modules are now.
    moved = [each for each in settings if each.path == ("python_path",)]
    current = max(0, len(begun) - 1)
    before = resolving.resolve(stored, moved)
    unedited = stored.drafts
    if source is not None:
        stored = _with_edits(run, stored, source)
    if 0 < len(begun) < len(stored.drafts) and begun[-1].summary().get("status") == "finished":
        current += 1
    if is_member:
        stored.drafts[:current] = unedited[:current]
    phases = resolving.resolve(stored, settings, first_open=current)
    spec_changes.check_begun_phases(before[: len(begun) or 1], phases, current)
    return phases, current


def _with_edits(run: RunFolder, stored: Source, source: Source) -> Source:
    """Return `stored` with what has been edited in, or added to, `source` since it was read."""
    original = stored
    if run.storage.exists(run_folder.SOURCE):
        kind: SpecKind = "translation" if source.option_places else "source"
        original = sources.read(run.path / run_folder.SOURCE, kind=kind)
    names = [draft.phase for draft in stored.drafts]
    if [draft.phase for draft in source.drafts][: len(names)] != names:
        listed = "no phases" if names == [None] else f"the phases {', '.join(map(str, names))}"
        raise InputError(
            f"phases: {run.path} has {listed}. A resumed run with phases can gain more at the end; "
            "for any other change, start a new run with --init-from."
        )
    drafts = [draft.copy() for draft in stored.drafts]
    for draft, old, new in zip(drafts, original.drafts, source.drafts, strict=False):
        for path, _, now in differences(old.data, new.data):
            # A copy of the spec under another name is the same experiment.
            if path not in [("name",), ("format_version",)]:
                draft.apply(Setting(path, now, new.origin(path)))
    added = [draft.copy() for draft in source.drafts[len(drafts) :]]
    for draft in added:
        draft.data["name"] = stored.name
    return dataclasses.replace(source, drafts=drafts + added)
