"""From a request to stages that are ready to train. Nothing is written here."""

import contextlib
import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from harness.errors import InputError, refuse
from harness.learning.plan import Plan
from harness.runs import preflight, resuming, transfer
from harness.runs.request import Request
from harness.spec import resolving, sources
from harness.spec.quantities import parse_name
from harness.spec.resolving import Phase
from harness.spec.sources import Source
from harness.store import run_folder
from harness.store.checkpoints import Checkpoint
from harness.store.run_folder import RunFolder


@dataclass(frozen=True)
class Stage:
    """A run without phases, or one phase of a run."""

    index: int
    phase: Phase
    plan: Plan
    checkpoint: Checkpoint | None = None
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


def prepare(request: Request, locks: contextlib.ExitStack | None) -> Prepared:
    """A run to resume is locked before it is read, if there is somewhere to hold the lock."""
    source = None if request.experiment is None else sources.find(request.experiment)
    run, current = None, 0
    if request.resume:
        if source is not None:
            source = _renamed(source, request)
        run = resuming.find_run(request, source)
        if source and source.folder and source.folder.resolve().is_relative_to(run.path):
            source = None  # It is the run's own spec, which is read anyway.
        if locks is not None:
            locks.enter_context(run.locked())
        run.summary()  # Refuses a newer format.
        phases, current = resuming.resolve_phases(run, source, request.settings)
    elif source is None:
        raise InputError("Say what to train with --exp, such as --exp clean_up. --list shows more.")
    else:
        phases = resolving.resolve(source, request.settings)
        _check_run_id(request, request.results_dir / phases[0].spec.name)
    if request.as_test and not phases[-1].spec.stop.target:
        raise InputError(
            "--as-test needs a target to test. Add one to the spec, or use "
            "--set 'stop.target={metric: return_per_capita, at_least: 10}'."
        )
    stages: list[Stage] = []
    for index, phase in list(enumerate(phases))[current:]:
        plan = preflight.make_plan(phase, request.local)
        stage = Stage(
            index, phase, plan, warnings=list(preflight.warnings_about(plan, request.local))
        )
        if run is not None and index == current:
            stage = _resumed(stage, stage_folder(run, stage))
        if stage.checkpoint is None:
            _check_inheritance(stage, phases, run, stages[-1] if stages else None)
        stages.append(stage)
    return Prepared(source, phases, stages, run)


def stage_folder(run: RunFolder, stage: Stage) -> RunFolder:
    return run if stage.phase.name is None else run.phase(stage.index, stage.phase.name)


def predecessor(run: RunFolder | None, phases: list[Phase], index: int) -> RunFolder | None:
    """The run whose policies a phase starts from."""
    init = phases[index].spec.init_from
    if init is not None and init.run:
        return transfer.find_source(init.run)
    if index == 0 or run is None:
        return None
    return transfer.find_source(str(run.phase(index - 1, str(phases[index - 1].name)).path))


def _renamed(source: Source, request: Request) -> Source:
    """`--set name=...` says where the experiment's runs are."""
    drafts = [draft.copy() for draft in source.drafts]
    for setting in request.settings:
        if setting.path == ("name",):
            drafts[0].apply(setting)
    return dataclasses.replace(source, drafts=drafts)


def _check_run_id(request: Request, parent: Path) -> None:
    if request.run_id is None:
        return
    try:
        parse_name(request.run_id)
    except ValueError as error:
        refuse([f"--run-id: {error}"])
    if RunFolder(parent / request.run_id).storage.names():
        raise run_folder.already_exists(parent / request.run_id)


def _resumed(stage: Stage, folder: RunFolder) -> Stage:
    checkpoint, passed_over = resuming.starting_point(folder)
    warnings = [*stage.warnings, *passed_over]
    if checkpoint is None:
        notes = ["No checkpoint was saved yet, so it starts from the beginning."]
        return dataclasses.replace(stage, notes=notes, warnings=warnings)
    notes = [
        f"Resuming from {checkpoint.path}.",
        *resuming.changes(stage.phase, stage.plan, folder, checkpoint),
    ]
    return dataclasses.replace(stage, checkpoint=checkpoint, notes=notes, warnings=warnings)


def _check_inheritance(
    stage: Stage, phases: list[Phase], run: RunFolder | None, previous: Stage | None
) -> None:
    """A later phase that could not start is refused now, not days from now."""
    init = stage.plan.spec.init_from
    if previous is not None and not (init and init.run):
        transfer.match_policies(stage.phase, previous.plan.policies, stage.plan.policies)
    elif source := predecessor(run, phases, stage.index):
        transfer.inherit(stage.phase, source, stage.plan.policies)
    elif stage.plan.frozen:
        frozen = ", ".join(sorted(stage.plan.frozen))
        stage.warnings.append(f"Without init_from, {frozen} will be frozen at random weights.")
