"""From a request to stages that are ready to train. Nothing is written here."""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field

from harness.data.plan import Plan
from harness.errors import InputError, refuse
from harness.planning import guests, planner, sizing, warm_start
from harness.planning.warm_start import Heritage
from harness.rollout.adapters.unity import checks as unity_checks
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
class Stage:
    """A run without phases, or one phase of a run."""

    index: int
    phase: Phase
    plan: Plan
    checkpoint: Checkpoint | None = None
    # The policies that it starts from, if they exist already.
    heritage: Heritage | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Prepared:
    source: Source | None
    phases: list[Phase]
    # The phases that are not over.
    stages: list[Stage]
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
) -> Prepared:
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
        phases = [sizing.sized(phase, is_alone) for phase in phases]
        displaced = _claim_run_id(request, phases)
    if request.local and request.address:
        raise InputError("--local is one process without Ray, so it takes no --address. Give one.")
    if request.as_test and not phases[-1].spec.stop.target:
        raise InputError(
            "--as-test needs a target to test. Add one to the spec, or use "
            "--set 'stop.target={metric: return_per_capita, at_least: 10}'."
        )
    stages: list[Stage] = []
    for index, phase in list(enumerate(phases))[current:]:
        plan = planner.make_plan(phase, request.local)
        warnings = list(planner.warnings_about(phase, plan, request.local, bool(request.address)))
        # On a cluster, it is the nodes that play which need the build.
        if not request.address and (problem := unity_checks.missing_build(phase)):
            if locks is not None:
                raise InputError(problem)
            warnings.append(problem)  # A dry run needs no build.
        stage = Stage(index, phase, plan, warnings=warnings)
        plan = guests.invite(phase, plan, run and stage_folder(run, stage))
        stage = dataclasses.replace(stage, plan=plan)
        if run is not None and index == current:
            stage = _resumed(stage, stage_folder(run, stage))
        if stage.checkpoint is None:
            stage = _with_heritage(stage, phases, run, stages[-1] if stages else None)
        stages.append(stage)
    return Prepared(source, phases, stages, run, request, notes, displaced, lease)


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


def stage_folder(run: RunFolder, stage: Stage) -> RunFolder:
    return run if stage.phase.name is None else run.phase(stage.index, stage.phase.name)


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


def _resumed(stage: Stage, folder: RunFolder) -> Stage:
    checkpoint, passed_over = resuming.starting_point(folder)
    warnings = [*stage.warnings, *passed_over]
    if checkpoint is None:
        notes = ["No checkpoint was saved yet, so it starts from the beginning."]
        return dataclasses.replace(stage, notes=notes, warnings=warnings)
    plan = stage.plan.with_shown_policies(checkpoint.snapshot.descriptions)
    changes = resuming.changes(stage.phase, plan, folder, checkpoint)
    notes = [f"Resuming from {checkpoint.path}.", *changes]
    return Stage(stage.index, stage.phase, plan, checkpoint, notes=notes, warnings=warnings)


def _with_heritage(
    stage: Stage, phases: list[Phase], run: RunFolder | None, previous: Stage | None
) -> Stage:
    """A later phase that could not start is refused now, not days from now."""
    plan, init = stage.plan, stage.plan.spec.init_from
    if previous is not None and not (init and init.run):
        if not (plan.discovers_policies or previous.plan.discovers_policies):
            warm_start.match_policies(stage.phase, previous.plan.policies, plan.policies)
        elif plan.discovers_policies and previous.plan.discovers_policies:
            old, new = map(unity_checks.placeholders, [previous.plan, plan])
            warm_start.fit(stage.phase, old, new, {name: name for name in new if name in old})
    elif source := predecessor(run, phases, stage.index):
        heritage = Heritage(stage.phase, source)
        if plan.discovers_policies:
            heritage.check_networks(unity_checks.expected_policies(plan) or heritage.names)
        else:
            heritage.share_out(plan.policies)
        return dataclasses.replace(stage, heritage=heritage)
    elif patterns := ["*"] if plan.spec.inference else plan.spec.policies.frozen:
        frozen = ", ".join(sorted(filter(plan.is_frozen, plan.policies)) or patterns)
        stage.warnings.append(f"Without init_from, {frozen} will be frozen at random weights.")
    return stage
