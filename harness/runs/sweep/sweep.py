"""Starts a sweep's runs as there is room for them, and keeps its summary."""

import contextlib
import functools
import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from harness.data.trial_result import SCHEDULER, RunOutcome
from harness.errors import HarnessError
from harness.metrics.records import MetricsLine
from harness.planning import planner
from harness.planning.describe import describe_plan
from harness.planning.room import Room, concurrent_runs
from harness.runs.output import provenance
from harness.runs.output.attempt import Attempt, EarlyStopper
from harness.runs.output.context import RunContext
from harness.runs.output.report import write_report
from harness.runs.output.writer import summary_header
from harness.runs.phases import PhaseSequence
from harness.runs.setup import preparing
from harness.runs.setup.folder import create_run, open_run
from harness.runs.setup.preparing import PreparedRun
from harness.runs.setup.request import Request
from harness.runs.sweep import differences, pbt, search, summary
from harness.runs.sweep.asha import Asha
from harness.runs.sweep.state import SweepRun, SweepState, present_phase, source_of
from harness.spec import resolving
from harness.spec.draft import Setting
from harness.spec.model import Spec
from harness.spec.sources import Source
from harness.store import run_folder
from harness.store.run_folder import RunFolder


def _with_one_budget(source: Source, local: bool) -> Source:
    """Return a suite's run with no more env steps than its players have agent steps for.

    Schedules last for `stop.env_steps`, so they then end with the run on every substrate.
    """
    for draft, phase in zip(source.drafts, resolving.resolve(source), strict=True):
        if (stop := phase.spec.stop).env_steps and stop.agent_steps:
            players = len(planner.make_plan(phase, local).assignment)
            most = min(stop.env_steps, max(1, stop.agent_steps // players))
            draft.apply(Setting(("stop", "env_steps"), most, draft.origin(("stop", "agent_steps"))))
    return source


class Sweep:
    """The `AttemptQueue` of a sweep, a suite or several seeds. Each run is a `PhaseSequence`."""

    def __init__(
        self, prepared: PreparedRun, specs: Sequence[Spec], run: RunFolder, context: RunContext
    ) -> None:
        """Open the sweep in the folder `run`. `specs` are what `possible_specs` returned."""
        self.run = run
        self._prepared = prepared
        self._context = context
        self._spec = spec = prepared.phases[0].spec
        trials = spec.sweep.size if spec.sweep else len(spec.substrates or ()) or 1
        self._run_count = trials * (spec.seeds or 1)
        # Runs are sized for so many at once also with --local, so that they give the same results.
        fit = concurrent_runs(specs, prepared.prepared_phases[0].plan, context.on_cluster)
        self._at_once = min(self._run_count, fit)
        self._max_concurrent = 1 if prepared.request.local else self._at_once
        # Beyond what its spec names, a run may take a worker and a runner for each of its cores.
        planned = [each.plan.cpus for each in prepared.prepared_phases]
        largest = max(*planned, *(each.resources.cpus for each in specs))
        largest += 2 * Room.here(self._at_once).cores
        self.cpus = self._at_once * largest
        this_attempt = provenance.describe_attempt(prepared.request.command)
        self._attempts = [*run.summary().get("attempts", []), this_attempt]
        self._has_changed = run.summary().get("status") != "finished"
        self._state = SweepState(run, spec)
        self._waiting = deque(filter(self._state.is_wanted, self._state.runs()))
        # The runs that have begun and not ended, each with the lock on its folder.
        self._open: dict[SweepRun, tuple[PhaseSequence, contextlib.ExitStack]] = {}
        self._under_way: dict[Attempt, SweepRun] = {}
        # The runs that wait for the rest of their PBT generation.
        self._paused: list[SweepRun] = []
        self._outcomes: dict[SweepRun, RunOutcome] = {}
        # An ended run's folder no longer changes, so it is read only once.
        self._final_rows: dict[SweepRun, summary.Row] = {}
        scheduler = spec.sweep.scheduler.name if spec.sweep and spec.sweep.scheduler else None
        self._population = pbt.Population(self._state) if scheduler == "pbt" else None
        self._asha = Asha(self._state) if scheduler == "asha" else None
        if self._asha:
            self._asha.replay(each for each in self._state.runs() if each.seed == spec.seed)
        self._state.save()
        self._summarise(None)
        self._announce()

    def next_attempt(self) -> Attempt | None:
        """Return the next attempt, or None if there is no room or no run can start now."""
        while len(self._under_way) < self._max_concurrent and (self._waiting or self._refill()):
            run = self._waiting.popleft()
            if run not in self._open and not (self._is_to_train(run) and self._open_run(run)):
                continue
            phases, _ = self._open[run]
            if attempt := phases.next_attempt():
                self._under_way[attempt] = run
                self._summarise(None)
                return attempt
            self._close_run(run, RunOutcome("failed", "It had nothing to train."))
        return None

    def done(self, attempt: Attempt) -> None:
        """Take note that the attempt has ended. If its run has another phase, that is next."""
        run = self._under_way.pop(attempt)
        self._has_changed = True
        phases, _ = self._open[run]
        phases.done(attempt)
        if phases.is_over and attempt.outcome:
            self._close_run(run, attempt.outcome)
            self._summarise(None)
        else:
            self._waiting.appendleft(run)

    def conclude(self, cause: RunOutcome) -> RunOutcome:
        """Write the summary and report, and return the outcome: `cause`, if runs are left."""
        for run in list(self._open):
            self._close_run(run, cause)
        statuses = [outcome.status for outcome in self._outcomes.values()]
        is_over = len(statuses) == self._run_count and "interrupted" not in statuses
        outcome = self._joint_outcome() if is_over else cause
        self._summarise(outcome)
        if is_over and self._spec.report and "finished" in statuses:
            write_report(self.run, self._context.display.warn, replace=self._has_changed)
        return outcome

    def _announce(self) -> None:
        runs = "1 run" if self._run_count == 1 else f"{self._run_count} runs"
        if self._max_concurrent < self._run_count:
            runs += f", at most {self._max_concurrent} at a time"
        for line in describe_plan(self._prepared.prepared_phases[0].plan):
            self._context.display.say(line)
        self._context.display.say(f"{runs}. Folder: {self.run.path}")

    def _joint_outcome(self) -> RunOutcome:
        """Return the outcome of a sweep whose runs have all finished or failed."""
        count = self._run_count
        failures = [
            f"{run.name}: {outcome.reason}"
            for run, outcome in self._outcomes.items()
            if outcome.status == "failed"
        ]
        if failures:
            return RunOutcome("failed", f"{len(failures)} of {count} runs failed. {failures[0]}")
        criteria = {outcome.criterion for outcome in self._outcomes.values()} - {SCHEDULER}
        reason = f"all {count} runs have ended" if count > 1 else "its one run has ended"
        return RunOutcome("finished", reason, criteria.pop() if len(criteria) == 1 else None)

    def _refill(self) -> bool:
        """Queue a new trial's runs, or else PBT's next generation. Return whether any run waits."""
        state = self._state
        sweep = self._spec.sweep
        drawn = len(state.trial_params)
        if sweep and drawn < sweep.size:
            scores = summary.trial_scores(self._rows(), drawn)
            params = search.next_params(sweep, self._spec.seed, state.trial_params, scores)
            state.trial_params.append(params)
            state.save()
            self._waiting += state.runs_of(drawn)
        elif self._population and self._paused and not self._under_way:
            generation = sorted(self._paused, key=lambda run: (run.trial, run.seed))
            for copy in self._population.end_generation(generation):
                self._context.display.say(
                    f"{copy['trial']} goes on from {copy['from']}'s policies, "
                    f"with {summary.describe_params(copy['settings'])}."
                )
            self._waiting += generation
            self._paused = []
        return bool(self._waiting)

    def _is_to_train(self, run: SweepRun) -> bool:
        """Return False for a run that a scheduler stopped or paused in an earlier attempt."""
        folder = self._state.folder(run)
        stored = folder.summary()
        if stored.get("stop_criterion") == SCHEDULER:
            self._outcomes[run] = RunOutcome("finished", stored["stop_reason"], SCHEDULER)
            return False
        is_finished = stored.get("status") == "finished"
        if not folder.exists() and (outcome := self._with_first_seed(run)):
            self._record_refusal(run, outcome)
            return False
        if self._population and not is_finished and self._population.is_waiting(folder):
            self._paused.append(run)
            return False
        return True

    def _open_run(self, run: SweepRun) -> bool:
        """Prepare a run and lock its folder. If it is refused, record that and return False."""
        folder = self._state.folder(run)
        params = self._state.trial_params[run.trial]
        shared = self._prepared.request
        held = contextlib.ExitStack()
        try:
            source = source_of(self._prepared.phases, params, run.seed)
            request = Request(
                _with_one_budget(source, shared.local) if self._spec.substrates else source,
                resume=folder.exists(),
                folder=folder.path,
                local=shared.local,
                log_level=shared.log_level,
                command=shared.command,
                address=shared.address,
                runs=self._at_once,
            )
            prepared = preparing.prepare(request, held)
            folder = open_run(prepared, held, self._context.display.say)
            early_stopper = EarlyStopper(
                functools.partial(self._early_stop, run), functools.partial(self._judged_at, run)
            )
            self._open[run] = PhaseSequence(prepared, folder, self._context, early_stopper), held
        except HarnessError as error:
            held.close()
            self._record_refusal(run, RunOutcome("failed", str(error)))
            return False
        if self._spec.sweep and not request.resume:
            self._context.display.say(f"{run.name}: {summary.describe_params(params)}")
        return True

    def _record_refusal(self, run: SweepRun, outcome: RunOutcome) -> None:
        """Give a run that could not start a folder that holds its spec and the reason."""
        folder = self._state.folder(run)
        with contextlib.suppress(HarnessError):
            if not folder.exists():
                params = self._state.trial_params[run.trial]
                spec = source_of(self._prepared.phases, params, run.seed).to_yaml().encode()
                files = {run_folder.SPEC: spec, run_folder.SOURCE: spec}
                create_run(self.run.path, run.name, files)
            if not folder.summary().get("attempts"):
                header = summary_header(outcome, self._attempts[-1:], self._spec.name, run.seed)
                folder.write_json(run_folder.SUMMARY, {**folder.summary(), **header})
        self._record_outcome(run, outcome)

    def _close_run(self, run: SweepRun, cause: RunOutcome) -> None:
        phases, held = self._open.pop(run)
        with held:
            outcome = phases.conclude(cause)
        if outcome == pbt.PAUSED:
            self._paused.append(run)
        else:
            self._record_outcome(run, outcome)

    def _record_outcome(self, run: SweepRun, outcome: RunOutcome) -> None:
        self._outcomes[run] = outcome
        if outcome.status == "failed":
            self._context.display.alert(f"{run.name} failed: {outcome.reason}")
        elif outcome.status == "finished":
            self._context.display.say(f"{run.name}: {outcome.reason}.")

    def _early_stop(
        self, run: SweepRun, metrics: MetricsLine, final: Mapping[str, Any]
    ) -> RunOutcome | None:
        """Return the outcome with which the scheduler stops or pauses a run after an update."""
        if self._asha and run.seed == self._spec.seed:
            return self._asha.early_stop(run, metrics, final)
        if self._asha:
            return self._with_first_seed(run)
        return pbt.PAUSED if metrics["env_steps"] >= self._judged_at(run) else None

    def _judged_at(self, run: SweepRun) -> float:
        """Return the env steps of a run's present phase at which the scheduler decides next."""
        earlier = present_phase(self._state.folder(run))[1]
        if self._asha and run.seed == self._spec.seed:
            return self._asha.next_rung(run) - earlier
        return self._population.generation_end - earlier if self._population else math.inf

    def _with_first_seed(self, run: SweepRun) -> RunOutcome | None:
        """Return a run's outcome if ASHA has stopped its trial, which it judges by one seed."""
        first = self._outcomes.get(self._state.runs_of(run.trial)[0])
        if first is None or first.criterion != SCHEDULER:
            return None
        return RunOutcome("finished", "stopped by the scheduler, with its first seed", SCHEDULER)

    def _rows(self) -> list[summary.Row]:
        """Return a row for each run so far."""
        state = self._state
        for run in self._outcomes.keys() - self._final_rows.keys():
            row = self._final_rows[run] = summary.row_of(state, run)
            # A run that failed may have been unable to say so in its folder.
            if (ended := self._outcomes[run]).status == "failed":
                row |= {"status": "failed", "stop_reason": ended.reason, "stop_criterion": None}
        return [self._final_rows.get(run) or summary.row_of(state, run) for run in state.runs()]

    def _summarise(self, outcome: RunOutcome | None) -> None:
        """Write summary.json and winner.yaml. A full disk is left for the runs to report."""
        state = self._state
        rows = self._rows()
        header = summary_header(outcome, self._attempts, self._spec.name, self._spec.seed)
        statistics: dict[str, Any] = {**summary.statistics_of(state, rows)}
        if self._spec.sweep and outcome and outcome.status == "finished":
            statistics["without_effect"] = idle = differences.keys_without_effect(state)
            if idle and idle == differences.varied_keys(state.trial_params):
                statistics |= {"winner": None, "score": None}
        with contextlib.suppress(HarnessError):
            if (best := statistics.get("winner")) is not None:
                source = source_of(self._prepared.phases, state.trial_params[best], None)
                text = resolving.to_yaml(resolving.resolve(source))
                self.run.storage.write_if_changed(run_folder.WINNER, text.encode())
            else:
                self.run.storage.remove(run_folder.WINNER)
            self.run.write_json(run_folder.SUMMARY, {**header, **statistics})
