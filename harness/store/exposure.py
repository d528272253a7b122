"""Which scenarios, bots and other runs a run's weights have trained beside."""

import contextlib
from collections.abc import Callable, Iterator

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


def met_by(run: RunFolder) -> set[str]:
    """Return the scenarios and bots that a run's weights have met, also before it began."""
    return _recalled(run, "met", met_in)


def trained_with(run: RunFolder) -> set[str]:
    """Return the ids of the runs that were guests of a run's weights, also before it began."""
    return _recalled(run, "partners", _partners_in)


def _recalled(
    run: RunFolder,
    key: str,
    named_in: Callable[[Draft], set[str]],
    seen: frozenset[str] = frozenset(),
) -> set[str]:
    """Return all that a run's attempts record under a key.

    What they do not record is taken from its spec, and from the runs that it stems from.
    """
    records = [each.get(key) for each in run.summary().get("attempts", [])]
    met = {name for record in records for name in record or ()}
    if (records and records[-1] is not None) or (place := str(run.path.resolve())) in seen:
        return met
    with contextlib.suppress(InputError):
        draft = sources.find(run.path).drafts[0]
        met |= named_in(draft)
        for earlier in run.path.glob(f"checkpoints/*/{run_folder.SPEC}"):
            with contextlib.suppress(InputError):
                met |= named_in(sources.read(earlier).drafts[0])
        for parent in _parents(run, draft):
            met |= _recalled(parent, key, named_in, seen | {place})
    return met


def _partners_in(draft: Draft) -> set[str]:
    """Return the ids of the runs that are at the places of one phase's guests."""
    ids = set()
    for name in () if draft.get("inference") else draft.get("population", "guests") or ():
        if isinstance(place := draft.get("population", "guests", name, "run"), str):
            with contextlib.suppress(InputError):
                ids.add(_outline_of(place).summary().get("id"))
    return set(filter(None, ids))


def _parents(run: RunFolder, draft: Draft) -> Iterator[RunFolder]:
    yield from donors_of(run)
    if isinstance(place := draft.get("init_from", "run"), str):
        yield _outline_of(place)


def _outline_of(place: str) -> RunFolder:
    """Return a run or its last phase, with at least its spec and its summary."""
    run = RunFolder(remote.locate(place))
    remote.fetch_outlines(run.path, depth=0)
    remote.fetch_outlines(run.path, depth=1)
    return [run, *run.phases()][-1]


def donors_of(run: RunFolder) -> Iterator[RunFolder]:
    """Yield the trials that a trial, or its phase, has been given the state of."""
    for trial in (run.path, run.path.parent):
        sweep = RunFolder(trial.parent)
        if sweep.storage.exists(run_folder.TRIALS):
            stored = formats.decode_json(sweep.storage.read(run_folder.TRIALS), sweep.path)
            for name in {c["from"] for c in stored.get("copies", []) if c["trial"] == trial.name}:
                donor = RunFolder(sweep.path / name / run.path.relative_to(trial))
                if donor.exists():
                    yield donor
