"""Starts a group's runs as there is room for them, and keeps its summary."""

import contextlib
import functools
import random
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from envs.seeding import derive_seed
from harness.data.trial_result import RunOutcome
from harness.errors import HarnessError
from harness.planning.describe import describe_plan
from harness.rollout.adapters.kind import kind_of
from harness.runs.output import provenance
from harness.runs.output.attempt import Attempt
from harness.runs.output.context import RunContext
from harness.runs.output.report import write_report
from harness.runs.output.writer import outline
from harness.runs.phases import PhaseSequence
from harness.runs.setup import preparing
from harness.runs.setup.folder import create_run, open_run
from harness.runs.setup.preparing import PreparedRun
from harness.runs.setup.request import Request
from harness.runs.sweep import pbt, search, summary
from harness.runs.sweep.asha import SCHEDULER, Asha
from harness.runs.sweep.checks import source_of
from harness.runs.sweep.state import SweepRun, SweepState
from harness.spec import resolving
from harness.spec.machine import available_cores
from harness.spec.model import Spec
from harness.store import run_folder
from harness.store.run_folder import RunFolder


class Sweep:
    def __init__(
        self, prepared: PreparedRun, specs: Sequence[Spec], run: RunFolder, context: RunContext
    ) -> None:
        """`specs` are all that its runs may have."""
        self.run = run
        self._prepared = prepared
        self._context = context
        self._spec = spec = prepared.phases[0].spec
        self._room = _room_for(specs, prepared.request.local, context.on_cluster)
        self._size = spec.sweep.size if spec.sweep else 1
        runs = self._size * (spec.seeds or 1)
        self.cpus = min(runs, self._room) * max(len(each.resources.bundles()) for each in specs)
        start = provenance.describe_start(prepared.request.command)
        self._attempts = [*run.summary().get("attempts", []), start]
        self._state = SweepState(run, spec)
        self._waiting = deque(self._state.members())
        self._open: dict[SweepRun, tuple[PhaseSequence, contextlib.ExitStack]] = {}
        self._under_way: dict[Attempt, SweepRun] = {}
        self._paused: list[SweepRun] = []
        self._outcomes: dict[SweepRun, RunOutcome] = {}
        scheduler = spec.sweep and spec.sweep.scheduler
        self._generation = scheduler.env_steps if scheduler and scheduler.name == "pbt" else None
        self._asha = Asha(spec) if scheduler and scheduler.name == "asha" else None
        if self._asha:
            self._asha.recall(run.members())
        self._state.save()
        self._summarise(None)
        at_once = f", at most {self._room} at a time" if self._room < runs else ""
        count = f"{runs} run{'s' * (runs != 1)}{at_once}. Folder: {run.path}"
        for line in [*describe_plan(prepared.prepared_phases[0].plan), count]:
            context.display.say(line)

    def next_attempt(self) -> Attempt | None:
        while len(self._under_way) < self._room and (self._waiting or self._find_more()):
            member = self._waiting.popleft()
            if member not in self._open and not self._begin(member):
                continue
            training = self._open[member][0]
            if attempt := training.next_attempt():
                self._under_way[attempt] = member
                self._summarise(None)
                return attempt
            self._close(member, RunOutcome("failed", "It had nothing to train."))
        return None

    def done(self, attempt: Attempt) -> None:
        member = self._under_way.pop(attempt)
        training = self._open[member][0]
        training.done(attempt)
        if training.is_over and attempt.outcome:
            self._close(member, attempt.outcome)
        else:
            self._waiting.appendleft(member)

    def conclude(self, cause: RunOutcome) -> RunOutcome:
        for member in list(self._open):
            self._close(member, cause)
        outcomes, runs = self._outcomes, self._size * (self._spec.seeds or 1)
        is_over = len(outcomes) == runs and all(
            e.status != "interrupted" for e in outcomes.values()
        )
        failed = {m.name: e.reason for m, e in outcomes.items() if e.status == "failed"}
        if not is_over:
            outcome = cause
        elif failed:
            name, reason = next(iter(failed.items()))
            outcome = RunOutcome("failed", f"{len(failed)} of {runs} runs failed. {name}: {reason}")
        else:
            criteria = {e.criterion for e in outcomes.values()} - {SCHEDULER}
            reason = f"all {runs} runs have ended" if runs > 1 else "its one run has ended"
            outcome = RunOutcome("finished", reason, criteria.pop() if len(criteria) == 1 else None)
        self._summarise(outcome)
        if is_over and self._spec.report and len(failed) < runs:
            write_report(self.run, self._context.display.warn)
        return outcome

    def _find_more(self) -> bool:
        state, sweep = self._state, self._spec.sweep
        if sweep and len(state.trial_params) < sweep.size:
            scores = summary.trial_scores(summary.rows_of(state), len(state.trial_params))
            state.trial_params.append(
                search.next_params(sweep, self._spec.seed, state.trial_params, scores)
            )
            state.save()
            self._waiting += state.members_of(len(state.trial_params) - 1)
        elif self._paused and not self._under_way:
            self._end_generation()
        return bool(self._waiting)

    def _begin(self, member: SweepRun) -> bool:
        """False if it is not to train now."""
        folder, params = self._state.folder(member), self._state.trial_params[member.trial]
        stored = folder.summary()
        if stored.get("stop_criterion") == SCHEDULER:
            self._outcomes[member] = RunOutcome("finished", stored["stop_reason"], SCHEDULER)
            return False
        if self._generation and stored.get("status") != "finished":
            last = folder.checkpoints.latest()[0]
            if last and self._judge(member, {"env_steps": last.snapshot.env_steps}):
                self._paused.append(member)
                return False
        held, own = contextlib.ExitStack(), self._prepared.request
        try:
            request = Request(
                source_of(self._prepared.phases, params, member.seed),
                resume=folder.exists(),
                folder=folder.path,
                **{key: getattr(own, key) for key in ("local", "log_level", "command", "address")},
            )
            prepared = preparing.prepare(request, held)
            run = open_run(prepared, held, self._context.display.say)
            judge = functools.partial(self._judge, member)
            self._open[member] = PhaseSequence(prepared, run, self._context, judge), held
        except HarnessError as error:
            held.close()
            self._refuse(member, RunOutcome("failed", str(error)))
            return False
        if params and not request.resume:
            self._context.display.say(f"{member.name}: {summary.describe_params(params)}")
        return True

    def _refuse(self, member: SweepRun, outcome: RunOutcome) -> None:
        """Even a trial that could not start has a folder with its reason."""
        folder, spec = self._state.folder(member), self._spec
        with contextlib.suppress(HarnessError):
            if not folder.exists():
                params = self._state.trial_params[member.trial]
                source = source_of(self._prepared.phases, params, member.seed)
                files = dict.fromkeys(
                    [run_folder.SPEC, run_folder.SOURCE], source.to_yaml().encode()
                )
                create_run(self.run.path, member.name, files)
            if not folder.summary().get("attempts"):
                facts = outline(outcome, self._attempts[-1:], spec.name, member.seed)
                folder.write_json(run_folder.SUMMARY, {**folder.summary(), **facts})
        self._note_end(member, outcome)

    def _close(self, member: SweepRun, cause: RunOutcome) -> None:
        training, held = self._open.pop(member)
        with held:
            outcome = training.conclude(cause)
        if outcome == pbt.PAUSED:
            self._paused.append(member)
        else:
            self._note_end(member, outcome)

    def _note_end(self, member: SweepRun, outcome: RunOutcome) -> None:
        self._outcomes[member] = outcome
        if outcome.status == "failed":
            self._context.display.alert(f"{member.name} failed: {outcome.reason}")
        elif outcome.status == "finished":
            self._context.display.say(f"{member.name}: {outcome.reason}.")
        self._summarise(None)

    def _judge(self, member: SweepRun, metrics: Mapping[str, Any]) -> RunOutcome | None:
        if self._asha:
            return self._asha.judge(member.name, metrics)
        boundary = self._generation and self._generation * (self._state.generations + 1)
        return pbt.PAUSED if boundary and metrics["env_steps"] >= boundary else None

    def _end_generation(self) -> None:
        """The copies are made before the ledger says so. After a crash the same are made again."""
        state, sweep = self._state, self._spec.sweep
        assert sweep is not None
        members = {member.name: member for member in sorted(self._paused, key=lambda m: m.trial)}
        rng = random.Random(derive_seed(self._spec.seed, "generation", state.generations))
        scores = {name: state.score(member) for name, member in members.items()}
        state.generations += 1
        for target, source in pbt.pair_up(sweep, scores, rng).items():
            if pbt.copy_state(state.folder(members[source]), state.folder(members[target])):
                params = pbt.mutate(sweep, state.trial_params[members[source].trial], rng)
                state.trial_params[members[target].trial] = params
                copy = {"generation": state.generations, "trial": target, "from": source}
                state.copies.append({**copy, "settings": params})
                words = summary.describe_params(params)
                self._context.display.say(
                    f"{target} goes on from {source}'s policies, with {words}."
                )
        state.save()
        self._waiting += members.values()
        self._paused = []

    def _summarise(self, outcome: RunOutcome | None) -> None:
        """The runs are safe in their own folders, so a full disk is theirs to report."""
        state, spec = self._state, self._spec
        rows = summary.rows_of(state)
        for row, member in zip(rows, state.members(), strict=True):
            if (own := self._outcomes.get(member)) and own.status == "failed":
                row |= {"status": "failed", "stop_reason": own.reason, "stop_criterion": None}
        facts = outline(outcome, self._attempts, spec.name, spec.seed)
        facts |= summary.statistics_of(state, rows)
        with contextlib.suppress(HarnessError):
            if (best := facts.get("winner")) is not None:
                source = source_of(self._prepared.phases, state.trial_params[best], None)
                text = resolving.to_yaml(resolving.resolve(source))
                self.run.storage.write_if_changed(run_folder.WINNER, text.encode())
            self.run.write_json(run_folder.SUMMARY, facts)


def _room_for(specs: Sequence[Spec], local: bool, on_cluster: bool) -> int:
    """How many runs may train at once. On a cluster, Ray queues those that do not fit."""
    spec = specs[0]
    if local or kind_of(spec.env).has_fixed_ports:
        return 1
    if spec.resources.concurrent_runs or on_cluster:
        return spec.resources.concurrent_runs or 10**6
    busy = [
        s.resources.env_count + 1
        if kind_of(s.env).runs_in_own_process
        else s.resources.runner_count
        for s in specs
    ]
    return max(1, available_cores() // max(busy))
