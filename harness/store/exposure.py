"""Which scenarios and bots a run's weights have trained beside."""

import contextlib
from collections.abc import Iterator

from envs.meltingpot.scenarios import all_scenarios
from harness.errors import InputError
from harness.spec import sources
from harness.spec.draft import Draft
from harness.store import formats, remote, run_folder
from harness.store.run_folder import RunFolder


def met_in(draft: Draft) -> set[str]:
    """Return the scenario and the bots that play in one phase's training."""
    if draft.get("inference"):
        return set()
    met = set()
    if (scenario := draft.get("env", "scenario")) and (known := all_scenarios().get(scenario)):
        met |= {scenario, *known.bots}
    guests = draft.get("population", "guests") or {}
    return met | {g["bot"] for g in guests.values() if isinstance(g, dict) and g.get("bot")}


def met_by(run: RunFolder, seen: frozenset[str] = frozenset()) -> set[str]:
    """Return all that a run's weights have met, also before it began.

    What its attempts do not record is taken from its spec, and from the runs that it stems from.
    """
    records = [each.get("met") for each in run.summary().get("attempts", [])]
    met = {name for record in records for name in record or ()}
    if (records and records[-1] is not None) or (place := str(run.path.resolve())) in seen:
        return met
    with contextlib.suppress(InputError):
        draft = sources.find(run.path).drafts[0]
        met |= met_in(draft)
        for earlier in run.path.glob(f"checkpoints/*/{run_folder.SPEC}"):
            with contextlib.suppress(InputError):
                met |= met_in(sources.read(earlier).drafts[0])
        for parent in _parents(run, draft):
            met |= met_by(parent, seen | {place})
    return met


def met_by_donors(run: RunFolder) -> set[str]:
    """Return what the trials have met whose weights population-based training gave to this one."""
    return {name for donor in _donors(run) for name in met_by(donor)}


def _parents(run: RunFolder, draft: Draft) -> Iterator[RunFolder]:
    yield from _donors(run)
    if isinstance(place := draft.get("init_from", "run"), str):
        parent = RunFolder(remote.locate(place))
        remote.fetch_outlines(parent.path, depth=0)
        remote.fetch_outlines(parent.path, depth=1)
        yield [parent, *parent.phases()][-1]


def _donors(run: RunFolder) -> Iterator[RunFolder]:
    """Yield the trials that a trial, or its phase, has been given the state of."""
    for trial in (run.path, run.path.parent):
        sweep = RunFolder(trial.parent)
        if sweep.storage.exists(run_folder.TRIALS):
            stored = formats.decode_json(sweep.storage.read(run_folder.TRIALS), sweep.path)
            for name in {c["from"] for c in stored.get("copies", []) if c["trial"] == trial.name}:
                donor = RunFolder(sweep.path / name / run.path.relative_to(trial))
                if donor.exists():
                    yield donor
