"""One run's stages in turn, as attempts for the supervisor to drive."""

import contextlib
import dataclasses
from collections import deque

from harness.console.display import RunLogger
from harness.data.job import Job
from harness.data.plan import Plan
from harness.data.trial_result import RunOutcome
from harness.errors import HarnessError, InputError
from harness.metrics.run_state import RunState
from harness.planning.describe import describe_plan
from harness.planning.warm_start import WarmStart
from harness.runs.output import provenance
from harness.runs.output.attempt import Attempt, EarlyStopper
from harness.runs.output.context import RunContext
from harness.runs.output.report import write_report
from harness.runs.output.writer import RunWriter, outline
from harness.runs.setup import preparing, resuming
from harness.runs.setup.folder import SUMMED, create_run
from harness.runs.setup.preparing import PreparedPhase, PreparedRun
from harness.spec import yaml_text
from harness.store import run_folder
from harness.store.checkpoints import TrainingState
from harness.store.run_folder import RunFolder


class PhaseSequence:
    def __init__(
        self,
        prepared: PreparedRun,
        run: RunFolder,
        context: RunContext,
        early_stopper: EarlyStopper | None = None,
    ) -> None:
        self.run = run
        self.cpus = max(
            len(prepared_phase.plan.spec.resources.bundles())
            for prepared_phase in prepared.prepared_phases
        )
        self._prepared = prepared
        self._request = prepared.request
        self._context = context
        self._early_stopper = early_stopper
        self._logger = RunLogger(context.display, run.path.name if self._request.folder else "")
        self._start = provenance.describe_start(self._request.command)
        self._attempts = [*run.summary().get("attempts", []), self._start]
        self._left = deque(prepared.prepared_phases)
        self._is_under_way = False
        self._outcome: RunOutcome | None = None

    @property
    def is_over(self) -> bool:
        return self._outcome is not None

    def next_attempt(self) -> Attempt | None:
        try:
            while not (self.is_over or self._is_under_way):
                if attempt := self._begin(self._left[0], self._open_stage(self._left[0])):
                    self._is_under_way = True
                    return attempt
        except HarnessError as error:
            self._outcome = RunOutcome("failed", str(error))
        return None

    def done(self, attempt: Attempt) -> None:
        assert attempt.outcome is not None
        self._is_under_way = False
        self._end_stage(attempt.outcome)

    def conclude(self, cause: RunOutcome) -> RunOutcome:
        run, outcome, spec = self.run, self._outcome or cause, self._prepared.phases[0].spec
        with contextlib.suppress(HarnessError):
            if self._prepared.phases[0].name is not None:
                self._summarise_phases(outcome)
            elif run.summary().get("status", "running") == "running":  # No writer has ended it.
                summary = outline(outcome, self._attempts, spec.name, spec.seed)
                run.write_json(run_folder.SUMMARY, {**run.summary(), **summary})
        if outcome.status == "finished" and self._prepared.phases[-1].spec.report:
            write_report(run, self._logger.warn)
        return outcome

    def _end_stage(self, outcome: RunOutcome) -> None:
        prepared_phase = self._left.popleft()
        if outcome.status == "finished" and self._left:
            self._logger.say(f"Phase {prepared_phase.phase.name} is over: {outcome.reason}.")
        else:
            self._outcome = outcome

    def _open_stage(self, prepared_phase: PreparedPhase) -> RunFolder:
        folder = preparing.phase_folder(self.run, prepared_phase)
        if folder is self.run:
            return folder
        data = prepared_phase.plan.spec.to_data()
        if prepared_phase.index > 0 and "run" not in data.get("init_from", {}):
            before = preparing.phase_before(self.run, self._prepared.phases, prepared_phase.index)
            # Relative, so that it holds when the run is moved.
            data["init_from"] = {"run": f"../{before.path.name}", **data.get("init_from", {})}
        spec = yaml_text.dump(data).encode()
        if not folder.exists():
            create_run(self.run.path, folder.path.name, {run_folder.SPEC: spec})
        folder.storage.write_if_changed(run_folder.SPEC, spec)
        self._summarise_phases(None)
        return folder

    def _begin(self, prepared_phase: PreparedPhase, folder: RunFolder) -> Attempt | None:
        """None if the stage has met a stop criterion already."""
        earlier, context = folder.summary().get("attempts", []), self._context
        plan = dataclasses.replace(
            prepared_phase.plan,
            attempt=len(earlier),
            # Another node need not have this folder. An error still quotes a player's log.
            log_folder=None if context.on_cluster else str(folder.path / run_folder.LOGS),
            on_cluster=context.on_cluster,
            is_alone=self._request.folder is None,
        )
        start = prepared_phase.checkpoint.snapshot if prepared_phase.checkpoint else None
        self._announce(prepared_phase, folder)
        if start is not None and (outcome := resuming.already_met(plan, folder, start)):
            if not resuming.is_closed(plan, folder, start):
                writer = RunWriter(folder, plan, start, earlier or [self._start])
                writer.begin()
                writer.checkpoint()
                writer.end(outcome)
            if len(self._left) == 1:
                self._logger.announce(
                    "This run is already done. To go on, raise what it has met, with --set."
                )
            context.tracker.follow(folder.path, plan.spec.wandb)
            context.tracker.release(folder.path)
            self._end_stage(outcome)
            return None
        job = self._job(prepared_phase, plan, start)
        writer = RunWriter(folder, plan, start, [*earlier, self._start])
        attempt = Attempt(job, folder, writer, context, self._logger, self._early_stopper)
        context.tracker.follow(folder.path, plan.spec.wandb)
        return attempt

    def _job(self, prepared_phase: PreparedPhase, plan: Plan, start: TrainingState | None) -> Job:
        job = Job(plan, local=self._request.local, log_level=self._request.log_level or "INFO")
        if start is not None:
            if spent := _without_learning_rate(plan, start):
                self._logger.warn(
                    f"algorithm.learning_rate has reached 0 for {', '.join(spent)}. "
                    "Set a new one to learn."
                )
            job = dataclasses.replace(job, policies=start.policies, progress=start.progress)
            if not plan.has_late_spaces:
                return job
        try:
            warm_start = prepared_phase.warm_start or self._warm_start(prepared_phase)
        except InputError as error:
            if start is None:
                raise
            self._logger.warn(f"Behaviours that are yet to appear will start afresh. {error}")
            return job
        if warm_start is None or plan.has_late_spaces:
            return dataclasses.replace(job, inherit=warm_start)
        states, origin = warm_start.assign_weights(plan.policies)
        self._logger.announce(origin)
        return dataclasses.replace(job, policies=states)

    def _warm_start(self, prepared_phase: PreparedPhase) -> WarmStart | None:
        source = preparing.predecessor(self.run, self._prepared.phases, prepared_phase.index)
        return None if source is None else WarmStart(prepared_phase.phase, source)

    def _announce(self, prepared_phase: PreparedPhase, folder: RunFolder) -> None:
        count = len(self._prepared.phases)
        phase = (
            f"Phase {prepared_phase.index + 1} of {count}, {prepared_phase.phase.name}. "
            if prepared_phase.phase.name
            else ""
        )
        first, *others = describe_plan(prepared_phase.plan)
        for line in [phase + first, *others, f"Run folder: {folder.path}", *prepared_phase.notes]:
            self._logger.announce(line)
        for warning in prepared_phase.warnings:
            self._logger.warn(warning)

    def _summarise_phases(self, outcome: RunOutcome | None) -> None:
        phases = [(run.path.name, run.summary()) for run in self.run.phases()]
        spec = self._prepared.phases[0].spec
        listed = ("status", "stop_reason", "env_steps", "return_per_capita")
        summary = {
            **outline(outcome, self._attempts, spec.name, spec.seed),
            **{key: sum(own.get(key, 0) for _, own in phases) for key in SUMMED},
            "return_per_capita": phases[-1][1].get("return_per_capita") if phases else None,
            "phases": [{"folder": name, **{k: own.get(k) for k in listed}} for name, own in phases],
        }
        self.run.write_json(run_folder.SUMMARY, summary)


def _without_learning_rate(plan: Plan, start: TrainingState) -> list[str]:
    progress, spent = RunState(plan.spec, list(plan.policies), start.progress), []
    for name in plan.policies:
        rate = plan.spec.algorithm_for(name).learning_rate
        now = rate.at(*progress.counters.position_of(name))
        if now == rate.corners()[-1][1] == 0 and not progress.budget_exhausted(name):
            spent.append(name)
    return spent
