"""From a request to stages that are ready to train. Nothing is written here."""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field

from harness.data.plan import Plan
from harness.errors import InputError, refuse
from harness.planning import guests, planner, warm_start
from harness.planning.warm_start import WarmStart
from harness.rollout.adapters.kind import kind_of
from harness.runs.setup import mlagents_options, resuming
from harness.runs.setup.request import Request
from harness.spec import resolving, sources
from harness.spec.quantities import parse_name
from harness.spec.resolving import Phase
from harness.spec.sources import Source
from harness.store import remote, run_folder
from harness.store.checkpoints import Checkpoint
from harness.store.run_folder import RunFolder
from harness.store.uploads import Lease


@dataclass(frozen=True)
class PreparedPhase:
    """A run without phases, or one phase of a run."""

    index: int
    phase: Phase
    plan: Plan
    checkpoint: Checkpoint | None = None
    # The policies that it starts from, if they exist already.
    warm_start: WarmStart | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PreparedRun:
    source: Source | None
    phases: list[Phase]
    # The phases that are not over.
    prepared_phases: list[PreparedPhase]
    # The run that is resumed.
    run: RunFolder | None
    # With what an ML-Agents file adds to it, and what there is to say about that file.
    request: Request
    notes: list[str]
    # The run that --force moves aside.
    displaced: RunFolder | None
    # On a resumed run in object storage.
    lease: Lease | None

    @property
    def is_group(self) -> bool:
        return self.phases[0].spec.is_group


def prepare(
    request: Request, locks: contextlib.ExitStack | None, say: Callable[[str], None] = print
) -> PreparedRun:
    """A run to resume is locked before it is read, if there is somewhere to hold the lock."""
    source = None
    if request.experiment is not None:
        source = _renamed(sources.find(request.experiment, request.settings), request)
    request, source = mlagents_options.settle(request, source)
    notes = list(source.notes) if source else []
    displaced, lease, current = None, None, 0
    if run := _run_to_resume(request, source):
        if source and source.folder and source.folder.resolve().is_relative_to(run.path):
            source = None  # It is the run's own spec, which is read anyway.
        if (
            source
            and request.experiment is not None
            and (kept := mlagents_options.earlier_flags(run))
        ):
            again = sources.find(request.experiment, [*kept, *request.settings])
            source = _renamed(again, request)
        if locks is not None:
            locks.enter_context(run.locked())
        if request.folder is None and remote.url_of(run.path):
            if locks is not None:
                locks.callback((lease := Lease(run.path, say)).release)
            remote.fetch(run.path, without=("ray-*",))
        run.summary()  # Refuses a newer format.
        phases, current = resuming.resolve_phases(run, source, request.settings)
    elif source is None:
        raise InputError("Say what to train with --exp, such as --exp clean_up. --list shows more.")
    else:
        phases = resolving.resolve(source, request.settings)
        is_alone = not (request.folder or phases[0].spec.is_group or request.address)
        phases = [planner.with_default_resources(phase, is_alone) for phase in phases]
        displaced = _claim_run_id(request, phases)
    if request.local and request.address:
        raise InputError("--local is one process without Ray, so it takes no --address. Give one.")
    if request.as_test and not phases[-1].spec.stop.target:
        raise InputError(
            "--as-test needs a target to test. Add one to the spec, or use "
            "--set 'stop.target={metric: return_per_capita, at_least: 10}'."
        )
    prepared_phases: list[PreparedPhase] = []
    for index, phase in list(enumerate(phases))[current:]:
        plan = planner.make_plan(phase, request.local)
        warnings = list(planner.warnings_about(phase, plan, request.local, bool(request.address)))
        # On a cluster, it is the nodes that play which need the build.
        if not request.address and (problem := planner.missing_program(phase)):
            if locks is not None:
                raise InputError(problem)
            warnings.append(problem)  # A dry run needs no build.
        prepared_phase = PreparedPhase(index, phase, plan, warnings=warnings)
        plan = guests.load_guests(phase, plan, run and phase_folder(run, prepared_phase))
        prepared_phase = dataclasses.replace(prepared_phase, plan=plan)
        if run is not None and index == current:
            prepared_phase = _resumed(prepared_phase, phase_folder(run, prepared_phase))
        if prepared_phase.checkpoint is None:
            prepared_phase = _with_warm_start(
                prepared_phase, phases, run, prepared_phases[-1] if prepared_phases else None
            )
        prepared_phases.append(prepared_phase)
    return PreparedRun(source, phases, prepared_phases, run, request, notes, displaced, lease)


def _run_to_resume(request: Request, source: Source | None) -> RunFolder | None:
    if not request.resume:
        return None
    if request.folder:
        return RunFolder(request.folder)
    if request.or_start and source and request.run_id:
        run = RunFolder(request.results / source.name / request.run_id)
        remote.fetch_outlines(run.path, depth=0)
        return run if run.exists() else None
    return resuming.find_run(request, source)


def phase_folder(run: RunFolder, prepared_phase: PreparedPhase) -> RunFolder:
    return (
        run
        if prepared_phase.phase.name is None
        else run.phase(prepared_phase.index, prepared_phase.phase.name)
    )


def predecessor(run: RunFolder | None, phases: list[Phase], index: int) -> RunFolder | None:
    """The run whose policies a phase starts from."""
    init = phases[index].spec.init_from
    if init is not None and init.run:
        return warm_start.find_source(init.run)
    if index == 0 or run is None:
        return None
    return warm_start.find_source(str(phase_before(run, phases, index).path))


def phase_before(run: RunFolder, phases: list[Phase], index: int) -> RunFolder:
    return run.phase(index - 1, str(phases[index - 1].name))


def _renamed(source: Source, request: Request) -> Source:
    """`--set name=...` says where the experiment's runs are."""
    drafts = [draft.copy() for draft in source.drafts]
    for setting in request.settings:
        if setting.path == ("name",):
            drafts[0].apply(setting)
    return dataclasses.replace(source, drafts=drafts)


def _claim_run_id(request: Request, phases: list[Phase]) -> RunFolder | None:
    """Gives the run that has the id now, if it is to be moved aside."""
    if request.run_id is None:
        return None
    try:
        parse_name(request.run_id)
    except ValueError as error:
        refuse([f"--run-id: {error}"])
    holder = RunFolder(request.results / phases[0].spec.name / request.run_id)
    remote.fetch_outlines(holder.path, depth=0)
    if not holder.storage.names():
        return None
    if not request.force:
        raise run_folder.already_exists(holder.path)
    for init in (phase.spec.init_from for phase in phases):
        if (
            init
            and init.run
            and remote.locate(init.run).resolve().is_relative_to(holder.path.resolve())
        ):
            raise InputError(
                f"--force would move {holder.path}, which this run starts from. "
                "Choose another --run-id."
            )
    return holder


def _resumed(prepared_phase: PreparedPhase, folder: RunFolder) -> PreparedPhase:
    checkpoint, passed_over = resuming.starting_point(folder)
    warnings = [*prepared_phase.warnings, *passed_over]
    if checkpoint is None:
        notes = ["No checkpoint was saved yet, so it starts from the beginning."]
        return dataclasses.replace(prepared_phase, notes=notes, warnings=warnings)
    plan = prepared_phase.plan.with_discovered_policies(checkpoint.snapshot.descriptions)
    changes = resuming.changes(prepared_phase.phase, plan, folder, checkpoint)
    notes = [f"Resuming from {checkpoint.path}.", *changes]
    return PreparedPhase(
        prepared_phase.index, prepared_phase.phase, plan, checkpoint, notes=notes, warnings=warnings
    )


def _with_warm_start(
    prepared_phase: PreparedPhase,
    phases: list[Phase],
    run: RunFolder | None,
    previous: PreparedPhase | None,
) -> PreparedPhase:
    """A later phase that could not start is refused now, not days from now."""
    plan, init = prepared_phase.plan, prepared_phase.plan.spec.init_from
    if previous is not None and not (init and init.run):
        if not (plan.has_late_spaces or previous.plan.has_late_spaces):
            warm_start.match_policies(prepared_phase.phase, previous.plan.policies, plan.policies)
        elif plan.has_late_spaces and previous.plan.has_late_spaces:
            old, new = map(warm_start.placeholder_policies, [previous.plan, plan])
            warm_start.fit(
                prepared_phase.phase, old, new, {name: name for name in new if name in old}
            )
    elif source := predecessor(run, phases, prepared_phase.index):
        start = WarmStart(prepared_phase.phase, source)
        if plan.has_late_spaces:
            start.check_networks(kind_of(plan.spec.env).expected_policies(plan) or start.names)
        else:
            start.assign_weights(plan.policies)
        return dataclasses.replace(prepared_phase, warm_start=start)
    elif patterns := ["*"] if plan.spec.inference else plan.spec.policies.frozen:
        frozen = ", ".join(sorted(filter(plan.is_frozen, plan.policies)) or patterns)
        prepared_phase.warnings.append(
            f"Without init_from, {frozen} will be frozen at random weights."
        )
    return prepared_phase
