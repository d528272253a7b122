"""Hands out one run's phases in turn, as attempts for the supervisor to drive."""

import contextlib
import dataclasses
from collections import deque

from harness.console.display import RunLogger
from harness.data.job import Job
from harness.data.plan import Plan
from harness.data.trial_result import SCHEDULER, RunOutcome
from harness.errors import HarnessError, InputError
from harness.metrics.records import AttemptRecord, SummaryHeader
from harness.metrics.run_state import RunState
from harness.planning import remembered
from harness.planning.describe import describe_plan
from harness.planning.mlagents_start import MlAgentsStart
from harness.planning.warm_start import WarmStart
from harness.runs.output import provenance
from harness.runs.output.attempt import Attempt, EarlyStopper
from harness.runs.output.context import RunContext
from harness.runs.output.report import write_report
from harness.runs.output.writer import RunWriter, summary_header
from harness.runs.setup import resuming, starting
from harness.runs.setup.folder import ADDITIVE_COUNTERS, NO_RETURN, create_run
from harness.runs.setup.preparing import PreparedPhase, PreparedRun
from harness.spec import yaml_text
from harness.spec.draft import Draft
from harness.store import exposure, run_folder
from harness.store.checkpoints import TrainingState
from harness.store.run_folder import RunFolder
from harness.usercode import copies, files, grants, session
from harness.usercode.naming import Named

_Origin = WarmStart | MlAgentsStart | None
# What the summary of a run lists for each of its phases.
_PHASE_COLUMNS = ("status", "stop_reason", "env_steps", *NO_RETURN)


class PhaseSequence:
    """The `AttemptQueue` of one run: an attempt for each phase that is not over, one at a time."""

    def __init__(
        self,
        prepared: PreparedRun,
        run: RunFolder,
        context: RunContext,
        early_stopper: EarlyStopper | None = None,
    ) -> None:
        self.run = run
        self._pending = deque(prepared.prepared_phases)
        self.cpus = max(phase.plan.cpus for phase in self._pending)
        self._phases = prepared.phases
        self._request = prepared.request
        self._context = context
        self._early_stopper = early_stopper
        self._logger = RunLogger(context.display, run.path.name if self._request.folder else "")
        self._this_attempt = provenance.describe_attempt(self._request.command)
        self._attempts = [*run.summary().get("attempts", []), self._this_attempt]
        self._has_changed = run.summary().get("status") != "finished"
        self._is_under_way = False
        self._outcome: RunOutcome | None = None

    @property
    def is_over(self) -> bool:
        """Whether the last phase has finished, or any phase has failed or been interrupted."""
        return self._outcome is not None

    def next_attempt(self) -> Attempt | None:
        """Return the next phase's attempt, or None while one is under way or once all is over."""
        try:
            while not (self.is_over or self._is_under_way):
                phase = self._pending[0]
                if attempt := self._begin(phase, self._open_folder(phase)):
                    self._is_under_way = True
                    return attempt
        except HarnessError as error:
            self._outcome = RunOutcome("failed", str(error))
        return None

    def done(self, attempt: Attempt) -> None:
        """Take note that the attempt has ended."""
        assert attempt.outcome is not None
        self._is_under_way = False
        self._has_changed = True
        self._end_phase(attempt.outcome)

    def conclude(self, cause: RunOutcome) -> RunOutcome:
        """Write the run's summary and report, and return its outcome: `cause`, if it has none."""
        outcome = self._outcome or cause
        with contextlib.suppress(HarnessError):
            if self._phases[0].name is not None:
                self._summarise_phases(outcome)
            elif (summary := self.run.summary()).get("status", "running") == "running":
                # No writer has ended the run.
                self.run.write_json(run_folder.SUMMARY, {**summary, **self._header(outcome)})
        if outcome.status == "finished" and self._phases[-1].spec.report:
            write_report(self.run, self._logger.warn, replace=self._has_changed)
        return outcome

    def _end_phase(self, outcome: RunOutcome) -> None:
        phase = self._pending.popleft()
        if outcome.status == "finished" and self._pending and outcome.criterion != SCHEDULER:
            self._logger.say(f"Phase {phase.name} is over: {outcome.reason}.")
        else:
            self._outcome = outcome

    def _open_folder(self, phase: PreparedPhase) -> RunFolder:
        """Return the phase's folder, with a spec.yaml that repeats this phase alone."""
        folder = phase.folder_in(self.run)
        if folder is self.run:
            return folder
        data = phase.plan.spec.to_data()
        if phase.index > 0 and "run" not in data.get("init_from", {}):
            before = starting.phase_before(self.run, self._phases, phase.index)
            # The path is relative, so that it holds when the run is moved.
            data["init_from"] = {"run": f"../{before.path.name}", **data.get("init_from", {})}
        spec = yaml_text.dump(data).encode()
        if not folder.exists():
            create_run(self.run.path, folder.path.name, {run_folder.SPEC: spec})
        folder.storage.write_if_changed(run_folder.SPEC, spec)
        self._summarise_phases(None)
        return folder

    def _begin(self, phase: PreparedPhase, folder: RunFolder) -> Attempt | None:
        """Return the phase's attempt. If it meets a stop criterion already, end it instead."""
        earlier = folder.summary().get("attempts", [])
        context = self._context
        start, is_other_game = None, False
        if saved := phase.checkpoint:
            at, spec = saved.snapshot.env_steps, phase.plan.spec
            is_other_game = remembered.game_changed_since(folder, at, spec, phase.game)
            start = resuming.state_to_resume(phase.plan, saved, is_other_game)
        plan = dataclasses.replace(
            phase.plan,
            # A run that has kept no step plays the episodes of its first attempt.
            attempt=len(earlier) if start and start.env_steps else 0,
            # Another node need not have this folder. An error still quotes a player's log.
            log_folder=None if context.on_cluster else str(folder.path / run_folder.LOGS),
            on_cluster=context.on_cluster,
            is_alone=self._request.folder is None,
        )
        self._announce(phase, folder)
        outcome = start and resuming.already_met(plan, folder, start)
        unevaluated = resuming.unevaluated_line(plan, folder, start) if start and outcome else None
        if start and outcome and not unevaluated:
            if phase.changes and earlier:
                earlier = self._add_idle_attempt(phase, folder, start)
            if not resuming.has_final_files(plan, folder, start):
                writer = RunWriter(folder, plan, start, earlier or [self._this_attempt])
                writer.begin()
                writer.checkpoint()
                writer.end(outcome)
            self._skip_finished(plan, folder, outcome)
            return None
        origin = self._origin(phase, start)
        job = self._job(plan, start, origin)
        if phase.checkpoint is not None:
            experience, notes = resuming.experience_for(plan, phase.checkpoint)
            if is_other_game and experience.has_games:
                experience = experience.without_games()
                notes = ["The games begin new episodes, as the game has changed."]
            job = dataclasses.replace(job, experience=experience, unevaluated=unevaluated)
            for note in notes:
                self._logger.announce(note)
        record = self._record(phase, folder, start, origin)
        writer = RunWriter(folder, plan, start, [*earlier, record], job.experience)
        attempt = Attempt(job, folder, writer, context, self._logger, self._early_stopper)
        context.tracker.follow(folder.path, plan.spec.wandb)
        return attempt

    def _record(
        self, phase: PreparedPhase, folder: RunFolder, start: TrainingState | None, origin: _Origin
    ) -> AttemptRecord:
        """Copy the user's code into the folder, and return the record of the phase's attempt."""
        guests = [each.description.network.users_class for each in phase.plan.guest_members]
        found = files.files_of([phase.plan.spec], also=filter(None, guests))
        session.refresh(found)
        grants.remember_content(Named().add_spec(phase.plan.spec.to_data()), found)
        for line in copies.keep(folder, found):
            self._logger.announce(line)
        met = exposure.met_in(Draft(phase.plan.spec.to_data()))
        partners = {
            each.run_id for each in phase.plan.guest_members if not phase.plan.spec.inference
        }
        earlier = [] if start is None else [folder, *exposure.donors_of(folder)]
        for each in [*earlier, origin.run] if isinstance(origin, WarmStart) else earlier:
            met |= exposure.met_by(each)
            partners |= exposure.trained_with(each)
        record = self._this_attempt.copy()
        if folder is not self.run:  # Each phase is a run of its own.
            record["id"] = f"{record['id']}-{phase.index + 1}"
        record["env_steps"] = start.env_steps if start else 0
        record["code"] = copies.identity(found)
        record["game"] = phase.game
        record["changes"] = phase.changes
        record["met"] = sorted(met)
        record["partners"] = sorted(filter(None, partners))
        if isinstance(origin, WarmStart) and start is None:
            record["parent"] = origin.checksum
        return record

    def _add_idle_attempt(
        self, phase: PreparedPhase, folder: RunFolder, start: TrainingState
    ) -> list[AttemptRecord]:
        """Record changes that are in spec.yaml now, though nothing is trained with them."""
        summary = folder.summary()
        kept = ("code", "game", "met", "partners")
        as_before = {key: summary["attempts"][-1].get(key) for key in kept}
        changed = {"env_steps": start.env_steps, "changes": phase.changes}
        summary["attempts"].append({**self._this_attempt, **as_before, **changed})
        folder.write_json(run_folder.SUMMARY, summary)
        return list(summary["attempts"])

    def _skip_finished(self, plan: Plan, folder: RunFolder, outcome: RunOutcome) -> None:
        if len(self._pending) == 1:
            self._logger.announce(
                "This run is already done. To go on, raise what it has met, with --set."
            )
        # The tracker still sends whatever an earlier attempt did not.
        self._context.tracker.follow(folder.path, plan.spec.wandb)
        self._context.tracker.release(folder.path)
        self._end_phase(outcome)

    def _origin(self, phase: PreparedPhase, start: TrainingState | None) -> _Origin:
        """Return the policies that the phase starts from, if it needs any besides `start`."""
        # Even a resumed Unity game may yet show a behaviour, which then needs the warm start.
        if start is not None and not phase.plan.has_late_spaces:
            return None
        try:
            return phase.warm_start or starting.start_of(self.run, self._phases, phase.index)
        except InputError as error:
            if start is None:
                raise
            self._logger.warn(f"Behaviours that are yet to appear will start afresh. {error}")
            return None

    def _job(self, plan: Plan, start: TrainingState | None, warm_start: _Origin) -> Job:
        """Return the workers' job, with the checkpoint or the warm start that it begins from."""
        job = Job(plan, local=self._request.local, log_level=self._request.log_level or "INFO")
        if start is not None:
            if stalled := _without_learning_rate(plan, start):
                self._logger.warn(
                    f"algorithm.learning_rate has reached 0 for {', '.join(stalled)}. "
                    "Set a new one to learn."
                )
            job = dataclasses.replace(job, policies=start.policies, progress=start.progress)
        if isinstance(warm_start, MlAgentsStart):
            progress = job.progress or warm_start.progress()
            return dataclasses.replace(job, inherit=warm_start, progress=progress)
        if warm_start is None or plan.has_late_spaces:
            return dataclasses.replace(job, inherit=warm_start)
        states, origin = warm_start.assign_weights(plan.policies)
        self._logger.announce(origin)
        for warning in warm_start.warnings:
            self._logger.warn(warning)
        return dataclasses.replace(job, policies=states)

    def _announce(self, phase: PreparedPhase, folder: RunFolder) -> None:
        first, *others = describe_plan(phase.plan)
        if phase.name:
            first = f"Phase {phase.index + 1} of {len(self._phases)}, {phase.name}. {first}"
        for line in [first, *others, f"Run folder: {folder.path}", *phase.notes]:
            self._logger.announce(line)
        for warning in phase.warnings:
            self._logger.warn(warning)

    def _header(self, outcome: RunOutcome | None) -> SummaryHeader:
        spec = self._phases[0].spec
        return summary_header(outcome, self._attempts, spec.name, spec.seed)

    def _summarise_phases(self, outcome: RunOutcome | None) -> None:
        """Write the whole run's summary: the phases' counters added up, and a row for each."""
        folders = self.run.phases()
        summaries = [folder.summary() for folder in folders]
        totals = {key: sum(each.get(key, 0) for each in summaries) for key in ADDITIVE_COUNTERS}
        last = summaries[-1] if summaries else {}
        summary = {
            **self._header(outcome),
            **totals,
            **{key: last.get(key, unset) for key, unset in NO_RETURN.items()},
            "phases": [
                {"folder": folder.path.name, **{key: each.get(key) for key in _PHASE_COLUMNS}}
                for folder, each in zip(folders, summaries, strict=True)
            ],
        }
        self.run.write_json(run_folder.SUMMARY, summary)


def _without_learning_rate(plan: Plan, start: TrainingState) -> list[str]:
    """Return the policies that have budget left, but whose learning rate has ended at 0."""
    state = RunState(plan.spec, list(plan.policies), start.progress)
    names = []
    for name in plan.policies:
        rate = plan.spec.algorithm_for(name).learning_rate
        now = rate.at(*state.counters.position_of(name))
        if now == rate.corners()[-1][1] == 0 and not state.budget_exhausted(name):
            names.append(name)
    return names
