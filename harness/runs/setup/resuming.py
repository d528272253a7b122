"""Finds the run to resume, and works out the spec and the checkpoint that it goes on with."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from envs.errors import suggest
from harness.data.plan import Plan
from harness.data.trial_result import RunOutcome
from harness.errors import InputError, refuse
from harness.metrics.lessons import stored_curricula
from harness.metrics.run_state import RunState
from harness.planning import warm_start
from harness.rollout.adapters.kind import kind_of
from harness.runs.setup.request import Request
from harness.spec import resolving, sources, yaml_text
from harness.spec.draft import Setting, differences
from harness.spec.model import Spec
from harness.spec.quantities import show
from harness.spec.resolving import Phase
from harness.spec.sources import Source
from harness.spec.yaml_text import KeyPath, dotted
from harness.store import remote, run_folder
from harness.store.checkpoints import Checkpoint, TrainingState
from harness.store.formats import NewerFormatError
from harness.store.run_folder import RunFolder

# What the stored weights and curves depend on, and the exceptions within it.
_FIXED = ["name", "seed", "env", "policies.sharing", "network", "algorithm.name", "inference"]
_FREE = ["network.sequence_length"]


def find_run(request: Request, source: Source | None) -> RunFolder:
    named = request.resume if isinstance(request.resume, str) else request.run_id
    if named and request.run_id and Path(named).name != request.run_id:
        raise InputError("--resume and --run-id name different runs. Give one of them.")
    if not remote.is_url(named):
        experiment = request.results / source.name if source else None
        remote.fetch_outlines(experiment or request.results, depth=1 if experiment else 2)
    experiments = request.results.glob("*/") if source is None else []
    parents = [request.results / source.name] if source else sorted(experiments)
    if named is None and source and source.folder and RunFolder(source.folder).exists():
        found = [RunFolder(source.folder)]  # --exp names a run's own spec.
    elif named is None:
        if source is None:
            raise InputError("--resume needs a run's folder, or --exp to take its latest run.")
        found = [run for run in run_folder.runs_in(parents[0]) if not _only_plays(run)][-1:]
    else:
        places = [remote.locate(named)] if isinstance(request.resume, str) else []
        for place in places:
            remote.fetch_outlines(place, depth=0)
            remote.fetch_outlines(place.parent, depth=0)
        found = [run for place in places if (run := RunFolder(place)).exists()]
        found = found or [run for p in parents if (run := RunFolder(p / named)).exists()]
    if len(found) > 1:
        raise InputError(f"Several experiments have a run '{named}'. Say which with --exp.")
    if not found:
        known = [run.path.name for parent in parents for run in run_folder.runs_in(parent)]
        where = parents[0] if source else request.results
        which = f"'{named}' " if named else ""
        if remote.is_url(named):
            raise InputError(f"There is no run to resume at {named}. Check the URL.")
        hint = suggest(named, known) if known else "Check --results-dir, or drop --resume to start."
        raise InputError(f"There is no run {which}to resume in {where}. {hint}")
    run = RunFolder(found[0].path.resolve())
    parent = RunFolder(run.path.parent)
    return parent if parent.exists() and run.path in [p.path for p in parent.phases()] else run


def _only_plays(run: RunFolder) -> bool:
    """Watching a run must not make the watching the latest run."""
    with contextlib.suppress(InputError):
        return bool(sources.read(run.path / run_folder.SPEC).drafts[0].get("inference"))
    return False


def resolve_phases(
    run: RunFolder, source: Source | None, settings: Sequence[Setting]
) -> tuple[list[Phase], int]:
    """The run's own spec, then the edits made to `source` since it was read, then the flags.

    Also gives the phase to go on with: the last that has begun, or the next if it has finished.
    """
    stored = sources.read(run.path / run_folder.SPEC)
    begun = run.phases()
    current = max(0, len(begun) - 1)
    before = resolving.resolve(stored)
    if source is not None:
        stored = _with_edits(run, stored, source)
    if 0 < len(begun) < len(stored.drafts) and begun[-1].summary().get("status") == "finished":
        current += 1
    phases = resolving.resolve(stored, settings, first_open=current)
    problems = []
    for index, (old, new) in enumerate(zip(before[: len(begun) or 1], phases, strict=False)):
        for path, was, now in differences(old.spec.to_data(), new.spec.to_data()):
            if path[0] == "init_from" or _changes_the_group(path, old.spec, new.spec):
                problems.append(_cannot_change(new, path, was, now))
            elif index < current and path[0] not in ("python_path", "wandb", "report"):
                problems.append(new.problem(dotted(path), f"the phase {new.name} is over."))
    refuse(problems)
    return phases, current


def _changes_the_group(path: KeyPath, old: Spec, new: Spec) -> bool:
    """Seeds and trials can be added. What has been tried, and how it was judged, stays."""
    if path == ("seeds",):
        is_judged = old.sweep is not None
        return is_judged or not (old.seeds and new.seeds and new.seeds > old.seeds)
    if path == ("sweep", "trials") and old.sweep and new.sweep:
        is_a_population = old.sweep.scheduler and old.sweep.scheduler.name == "pbt"
        return bool(is_a_population) or new.sweep.size < old.sweep.size
    return path[0] == "sweep" or (old.is_group and path == ("seed",))


def starting_point(run: RunFolder) -> tuple[Checkpoint | None, list[str]]:
    """The newest whole checkpoint, and what is wrong with any that were passed over."""
    # Each of these refuses a newer format, which must happen before anything is written.
    run.summary()
    for name in (run_folder.METRICS, run_folder.EPISODES):
        run.size_up_to(name, 0)
    checkpoint, problems = run.checkpoints.latest()
    if checkpoint is None and run.policy_names():
        raise InputError(
            " ".join([*problems, f"{run.path} has no whole checkpoint to resume from."])
            + " --init-from starts a new run from its policies."
        )
    inherited = run.inherited.latest()[0]
    if checkpoint and inherited and inherited.snapshot.env_steps == checkpoint.snapshot.env_steps:
        return inherited, problems
    return checkpoint, problems


def changes(phase: Phase, plan: Plan, run: RunFolder, checkpoint: Checkpoint) -> list[str]:
    """Describes what differs from the checkpoint's spec, and refuses what cannot be honoured."""
    old, spec = _spec_of(checkpoint), plan.spec
    free = _FREE + [f"env.{key}" for key in kind_of(old.env).changeable_keys()]
    notes, problems = [], []
    for path, was, now in differences(old.to_data(), spec.to_data()):
        if _is_within(path, _FIXED) and not _is_within(path, free):
            problems.append(_cannot_change(phase, path, was, now))
        elif path[0] not in ("python_path", "init_from", "description"):
            notes.append(f"{dotted(path)} changes from {_value(was)} to {_value(now)}.")
    for name in () if problems else checkpoint.snapshot.policies:
        was, now = (each.algorithm_for(name).name for each in (old, spec))
        if was != now:
            key: KeyPath = ("policies", "overrides", name, "algorithm", "name")
            problems.append(_cannot_change(phase, key, was, now))
        before, after = (each.network_for(name).model_dump() for each in (old, spec))
        for path, was, now in differences(before, after):
            if path != ("sequence_length",):
                key = ("policies", "overrides", name, "network", *path)
                problems.append(_cannot_change(phase, key, was, now))
    for name, curriculum in stored_curricula(checkpoint.snapshot.progress).items():
        if curriculum["lesson"] not in [lesson.name for lesson in spec.curricula().get(name, [])]:
            text = f"the run is in the lesson '{curriculum['lesson']}'. Keep it."
            problems.append(phase.problem(f"curriculum.{name}".rstrip("."), text))
    refuse(problems)
    if set(checkpoint.snapshot.policies) != set(plan.policies) or not _spaces_agree(run, plan):
        raise InputError(
            "The environment's agents or spaces are not those that this run was trained on. "
            "Restore them, or start a new run with --init-from."
        )
    return notes


def _spec_of(checkpoint: Checkpoint) -> Spec:
    """Resolved anew, so that keys which are newer than the checkpoint have their defaults."""
    data = yaml_text.parse(checkpoint.spec, str(checkpoint.path / run_folder.SPEC)).data
    return resolving.resolve(sources.find(data))[0].spec


def already_met(plan: Plan, run: RunFolder, start: TrainingState) -> RunOutcome | None:
    progress, summary = RunState(plan.spec, list(plan.policies), start.progress), run.summary()
    if summary.get("env_steps") == start.env_steps:
        # Time can run out between two updates, after the last checkpoint.
        progress.counters.seconds = max(progress.counters.seconds, summary.get("seconds", 0))
    stop = progress.stop()
    return RunOutcome("finished", stop.reason, stop.criterion) if stop else None


def is_closed(plan: Plan, run: RunFolder, last: TrainingState) -> bool:
    """False after a kill between a finished run's last checkpoint and the files that follow it."""
    try:
        warm_start.stored_policies(run)
        for policy in map(run.policy, plan.policies):
            policy.read_weights("best")
            if policy.read_weights("latest").notes["env_steps"] != last.env_steps:
                return False
    except InputError:
        return False
    must_export = kind_of(plan.spec.env).exports_with_checkpoints
    is_exported = not must_export or run.exports().keys() >= plan.policies.keys()
    return is_exported and run.summary().get("status") == "finished"


def _spaces_agree(run: RunFolder, plan: Plan) -> bool:
    try:
        stored = warm_start.stored_policies(run)
    except NewerFormatError:
        raise
    except InputError:
        return True  # Damaged descriptions are written anew.
    return all(
        stored[name].has_spaces_of(plan.policies[name]) for name in stored.keys() & plan.policies
    )


def _with_edits(run: RunFolder, stored: Source, source: Source) -> Source:
    was_read = run.storage.exists(run_folder.SOURCE)
    original = sources.read(run.path / run_folder.SOURCE) if was_read else stored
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


def _is_within(path: KeyPath, keys: list[str]) -> bool:
    return any(f"{dotted(path)}.".startswith(f"{key}.") for key in keys)


def _cannot_change(phase: Phase, path: KeyPath, was: Any, now: Any) -> str:
    return phase.problem(
        dotted(path),
        f"cannot change from {_value(was)} to {_value(now)} in a resumed run. "
        "Leave it as it was, or start a new run with --init-from.",
    )


def _value(value: Any) -> str:
    return "unset" if value is None else show(value)
