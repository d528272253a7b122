"""Turns a request into phases that are ready to train. Nothing is written here."""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field

from envs.digests import GameIdentity
from harness.data.plan import Plan
from harness.errors import InputError, refuse
from harness.metrics.records import SpecChange
from harness.planning import guests, pairing, planner, remembered
from harness.planning.checks import resources
from harness.planning.mlagents_start import MlAgentsStart, is_mlagents_start
from harness.planning.path import with_path
from harness.planning.room import Room
from harness.planning.warm_start import WarmStart
from harness.rollout.adapters.kind import kind_of
from harness.runs.setup import mlagents_options, resuming, spec_changes
from harness.runs.setup.finding import find_run
from harness.runs.setup.request import Request
from harness.runs.setup.resume_spec import resolve_phases, stored_source
from harness.runs.setup.starting import start_of
from harness.spec import resolving, sources
from harness.spec.quantities import parse_name
from harness.spec.resolving import Phase
from harness.spec.sources import Source
from harness.spec.yaml_text import dotted
from harness.store import parts, remote, run_folder
from harness.store.checkpoints import Checkpoint
from harness.store.run_folder import RunFolder
from harness.store.uploads import Lease
from harness.usercode import admitting
from harness.usercode.naming import Named


@dataclass(frozen=True)
class PreparedPhase:
    """One phase, checked and planned. A run without phases has a single one, with no name."""

    index: int
    resolved: Phase
    plan: Plan
    checkpoint: Checkpoint | None = None
    # The policies that the phase starts from, if they exist already.
    warm_start: WarmStart | MlAgentsStart | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # The fork or build that it plays, and how its spec differs from its checkpoint's.
    game: GameIdentity | None = None
    changes: list[SpecChange] = field(default_factory=list)

    @property
    def name(self) -> str | None:
        """The phase's name, or None in a run without phases."""
        return self.resolved.name

    def folder_in(self, run: RunFolder) -> RunFolder:
        """Return the phase's folder, which without phases is the run's."""
        return run if self.name is None else run.phase(self.index, self.name)


@dataclass(frozen=True)
class PreparedRun:
    """A request that has passed every check, with all that is needed to open and train its run."""

    # The experiment as it was read. None if a run is resumed from its stored spec alone.
    source: Source | None
    phases: list[Phase]
    # The phases that are not over.
    prepared_phases: list[PreparedPhase]
    # The run that is resumed.
    run: RunFolder | None
    # The request with the options of an ML-Agents file, and what there is to say about that file.
    request: Request
    notes: list[str]
    # The run that --force moves aside.
    displaced: RunFolder | None
    # The lease on a resumed run in object storage.
    lease: Lease | None

    @property
    def is_group(self) -> bool:
        """Whether this is a sweep or several seeds, and so a folder of runs."""
        return self.phases[0].spec.is_group


def prepare(
    request: Request, locks: contextlib.ExitStack | None, say: Callable[[str], None] = print
) -> PreparedRun:
    """Resolve, check and plan a request. Raise `InputError` for whatever is refused.

    A run to resume is locked before it is read, and `locks` holds the lock. A dry run passes None.
    """
    source = model = None
    # A sweep's runs have been admitted with the sweep.
    is_member, given = request.folder is not None, request.settings
    if request.experiment is not None:
        source = _renamed(sources.find(request.experiment, request.settings), request)
        if not is_member:
            admitting.admit_source(source, given)
    request, source = mlagents_options.apply_options(request, source)
    notes = list(source.notes) if source else []
    displaced = lease = None
    current = 0
    if run := _run_to_resume(request, source):
        source = _source_for_resuming(request, source, run)
        lease = _lock_and_fetch(request, run, locks, say)
        stored = stored_source(run)
        notes += stored.notes
        if not is_member:
            admitting.admit(run, Named().add_run(run, stored), given)
        phases, current = resolve_phases(run, stored, source, request.settings, is_member)
    elif source is None:
        raise InputError("Say what to train with --exp, such as --exp clean_up. --list shows more.")
    else:
        model = admitting.run_of(source)
        phases = _resolve_new(request, source)
        displaced = _run_to_displace(request, phases)
    _check_flags(request, phases)
    pending: list[PreparedPhase] = []
    for index in range(current, len(phases)):
        phase = _plan_phase(request, index, phases[index], run, is_dry_run=locks is None)
        if run is None and not phases[0].spec.is_group:  # Its spec.yaml records what was chosen.
            phases[index] = phase.resolved
        # The run that is resumed or repeated, or its phase.
        if (earlier := run or model) and not (phases[0].spec.is_group and index):
            earlier = earlier if phases[0].spec.is_group else phase.folder_in(earlier)
            if earlier.exists():
                remembered.check_game(earlier, phase.plan.spec, phase.game)
        if run is not None and index == current and not phases[0].spec.is_group:
            phase = _with_checkpoint(phase, phase.folder_in(run))
        if phase.checkpoint is None:
            phase = _with_warm_start(phase, phases, run, pending[-1] if pending else None)
        pending.append(phase)
    return PreparedRun(source, phases, pending, run, request, notes, displaced, lease)


def _renamed(source: Source, request: Request) -> Source:
    """Apply `--set name=...` ahead of the other settings, as the name says where the runs are."""
    drafts = [draft.copy() for draft in source.drafts]
    for setting in request.settings:
        if setting.path == ("name",):
            drafts[0].apply(setting)
    return dataclasses.replace(source, drafts=drafts)


def _run_to_resume(request: Request, source: Source | None) -> RunFolder | None:
    if not request.resume:
        return None
    if request.folder:
        return RunFolder(request.folder)
    if request.or_start and source and request.run_id:
        run = RunFolder(request.results / source.name / request.run_id)
        remote.fetch_outlines(run.path, depth=0)
        return run if run.exists() else None
    return find_run(request, source)


def _source_for_resuming(request: Request, source: Source | None, run: RunFolder) -> Source | None:
    """Return the source whose edits count. None if it is the run's own, which is read anyway."""
    if source is None or (source.folder and source.folder.resolve().is_relative_to(run.path)):
        return None
    with_flags = mlagents_options.source_with_earlier_flags(request, run)
    return source if with_flags is None else _renamed(with_flags, request)


def _lock_and_fetch(
    request: Request, run: RunFolder, locks: contextlib.ExitStack | None, say: Callable[[str], None]
) -> Lease | None:
    """Lock a run that is to be resumed. From object storage, fetch it and return its lease."""
    lease = None
    if locks is not None:
        locks.enter_context(run.locked())
    # A sweep's runs are leased and fetched with the sweep.
    if request.folder is None and remote.url_of(run.path):
        if locks is not None:
            lease = Lease(run.path, say)
            locks.callback(lease.release)
        remote.fetch(run.path, without=("ray-*",))
    elif request.folder is None and locks is not None:
        parts.join_all(run.path)
    run.summary()  # Refuses a newer format.
    return lease


def _resolve_new(request: Request, source: Source) -> list[Phase]:
    phases = resolving.resolve(source, request.settings)
    if is_mlagents_start(phases[0].spec.init_from):
        encoders = MlAgentsStart(phases[0]).encoder_settings()
        phases = resolving.resolve(source, [*request.settings, *encoders])
    return phases


def _run_to_displace(request: Request, phases: list[Phase]) -> RunFolder | None:
    """Check `--run-id`, and return the run that has that id now, if `--force` is to move it."""
    if request.run_id is None:
        return None
    try:
        parse_name(request.run_id)
    except ValueError as error:
        refuse([f"--run-id: {error}"])
    existing = RunFolder(request.results / phases[0].spec.name / request.run_id)
    remote.fetch_outlines(existing.path, depth=0)
    if not existing.storage.names():
        return None
    if not request.force:
        raise run_folder.already_exists(existing.path)
    starts = [init.run for phase in phases if (init := phase.spec.init_from) and init.run]
    if any(remote.locate(run).resolve().is_relative_to(existing.path.resolve()) for run in starts):
        raise InputError(
            f"--force would move {existing.path}, which this run starts from. "
            "Choose another --run-id."
        )
    return existing


def _check_flags(request: Request, phases: list[Phase]) -> None:
    if request.local and request.address:
        raise InputError("--local is one process without Ray, so it takes no --address. Give one.")
    if request.as_test and not phases[-1].spec.stop.target:
        raise InputError(
            "--as-test needs a target to test. Add one to the spec, or use "
            "--set 'stop.target={metric: return_per_capita, at_least: 10}'."
        )


def _plan_phase(
    request: Request, index: int, resolved: Phase, run: RunFolder | None, is_dry_run: bool
) -> PreparedPhase:
    """Return a phase with its plan, its guests and its warnings."""
    on_cluster = bool(request.address)
    room = Room.on_cluster(resolved.spec.resources) if on_cluster else Room.here(request.runs)
    spec, warnings = resources.for_the_game(resolved.spec)
    if run:
        spec, lowered = resources.for_resuming(spec, room)
        warnings += lowered
    resolved = dataclasses.replace(resolved, spec=spec)
    # Each run of a group is sized for its own settings.
    plan = planner.make_plan(resolved, request.local, room, is_new=not (run or spec.is_group))
    warnings += planner.warnings_about(resolved, plan, request.local, on_cluster)
    resolved = dataclasses.replace(resolved, spec=plan.spec)
    if not request.address:
        refuse(list(resources.replay_problems(resolved, plan)))
    # On a cluster, only the nodes that play need the game's build.
    if not request.address and (problem := planner.missing_program(resolved)):
        if not is_dry_run:
            raise InputError(problem)
        warnings.append(problem)
    game = remembered.game_of(plan.spec.env)
    phase = PreparedPhase(index, resolved, plan, warnings=warnings, game=game)
    outer = RunFolder(request.folder.parent) if request.folder else run
    plan = guests.load_guests(resolved, plan, run and phase.folder_in(run), outer)
    return dataclasses.replace(phase, plan=with_path(plan, room, request.local))


def _with_checkpoint(phase: PreparedPhase, folder: RunFolder) -> PreparedPhase:
    """Add the checkpoint that the phase resumes from, and notes on what has changed since."""
    checkpoint, passed_over = resuming.starting_point(folder)
    phase = dataclasses.replace(phase, warnings=[*phase.warnings, *passed_over])
    if checkpoint is None:
        notes = ["No checkpoint was saved yet, so it starts from the beginning."]
        return dataclasses.replace(phase, notes=notes)
    plan = phase.plan.with_discovered_policies(checkpoint.snapshot.descriptions)
    lines = spec_changes.check_against_checkpoint(phase.resolved, plan, folder, checkpoint)
    notes = [f"Resuming from {checkpoint.path}.", *lines]
    before = spec_changes.spec_of(checkpoint).to_data()
    changes: list[SpecChange] = [
        {"key": dotted(path), "from": was, "to": now}
        for path, was, now in spec_changes.changes_between(before, plan.spec.to_data())
        if path[0] not in ("python_path", "init_from")  # These only say where files lie now.
    ]
    return dataclasses.replace(
        phase, plan=plan, checkpoint=checkpoint, notes=notes, changes=changes
    )


def _with_warm_start(
    phase: PreparedPhase, phases: list[Phase], run: RunFolder | None, previous: PreparedPhase | None
) -> PreparedPhase:
    """Check that the phase fits the policies that it starts from, and add them if they exist.

    `previous` is the phase before, if that has yet to be trained.
    """
    plan = phase.plan
    init = plan.spec.init_from
    if init and init.progress and not is_mlagents_start(init):
        text = "is for the results of mlagents-learn. To go on with one of our runs, use --resume."
        raise InputError(phase.resolved.problem("init_from.progress", text))
    if previous is not None and not (init and (init.run or init.checkpoints)):
        _check_can_follow(phase, previous.plan)
    elif start := start_of(run, phases, phase.index):
        if isinstance(start, MlAgentsStart):
            start.check_networks()
        elif plan.has_late_spaces and plan.spec.algorithm.is_stock:
            pass  # RLlib's modules are compared once the game has shown its spaces.
        elif plan.has_late_spaces:
            start.check_networks(kind_of(plan.spec.env).expected_policies(plan) or start.names)
        else:
            start.assign_weights(plan.policies)
        return dataclasses.replace(phase, warm_start=start)
    elif patterns := ["*"] if plan.spec.inference else plan.spec.policies.frozen:
        frozen = ", ".join(sorted(filter(plan.is_frozen, plan.policies)) or patterns)
        phase.warnings.append(f"Without init_from, {frozen} will be frozen at random weights.")
    return phase


def _check_can_follow(phase: PreparedPhase, previous: Plan) -> None:
    """Refuse a phase that could not start from the one before: now, and not days from now."""
    plan = phase.plan
    if not (plan.has_late_spaces or previous.has_late_spaces):
        pairing.match_policies(phase.resolved, previous.policies, plan.policies)
    elif plan.has_late_spaces and previous.has_late_spaces:
        old, new = map(pairing.placeholder_policies, [previous, plan])
        pairing.fit(phase.resolved, old, new, {name: name for name in new if name in old})
