"""Starts a group's runs as there is room for them, and keeps its summary."""

import contextlib
import functools
import random
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from envs.seeding import derive_seed
from harness.data.trial_result import Ending
from harness.errors import HarnessError
from harness.planning.describe import describe_plan
from harness.runs import closing
from harness.runs.output import provenance
from harness.runs.output.attempt import Attempt
from harness.runs.output.context import Host
from harness.runs.output.writer import outline
from harness.runs.phases import Training
from harness.runs.setup import preparing
from harness.runs.setup.folder import create_run, open_run
from harness.runs.setup.preparing import Prepared
from harness.runs.setup.request import Request
from harness.runs.sweep import pbt, search, summary
from harness.runs.sweep.asha import SCHEDULER, Asha
from harness.runs.sweep.checks import source_of
from harness.runs.sweep.state import Ledger, Member
from harness.spec import resolving
from harness.spec.machine import available_cores
from harness.spec.model import Spec
from harness.store import run_folder
from harness.store.run_folder import RunFolder


class Group:
    def __init__(
        self, prepared: Prepared, specs: Sequence[Spec], run: RunFolder, host: Host
    ) -> None:
        """`specs` are all that its runs may have."""
        self.run = run
        self._prepared = prepared
        self._host = host
        self._spec = spec = prepared.phases[0].spec
        self._room = _room_for(specs, prepared.request.local, host.on_cluster)
        self._size = spec.sweep.size if spec.sweep else 1
        runs = self._size * (spec.seeds or 1)
        self.cpus = min(runs, self._room) * max(len(each.resources.bundles()) for each in specs)
        start = provenance.describe_start(prepared.request.command)
        self._attempts = [*run.summary().get("attempts", []), start]
        self._ledger = Ledger(run, spec)
        self._waiting = deque(self._ledger.members())
        self._open: dict[Member, tuple[Training, contextlib.ExitStack]] = {}
        self._under_way: dict[Attempt, Member] = {}
        self._paused: list[Member] = []
        self._endings: dict[Member, Ending] = {}
        scheduler = spec.sweep and spec.sweep.scheduler
        self._generation = scheduler.env_steps if scheduler and scheduler.name == "pbt" else None
        self._asha = Asha(spec) if scheduler and scheduler.name == "asha" else None
        if self._asha:
            self._asha.recall(run.members())
        self._ledger.save()
        self._summarise(None)
        at_once = f", at most {self._room} at a time" if self._room < runs else ""
        count = f"{runs} run{'s' * (runs != 1)}{at_once}. Folder: {run.path}"
        for line in [*describe_plan(prepared.stages[0].plan), count]:
            host.display.say(line)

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
            self._close(member, Ending("failed", "It had nothing to train."))
        return None

    def done(self, attempt: Attempt) -> None:
        member = self._under_way.pop(attempt)
        training = self._open[member][0]
        training.done(attempt)
        if training.is_over and attempt.ending:
            self._close(member, attempt.ending)
        else:
            self._waiting.appendleft(member)

    def conclude(self, cause: Ending) -> Ending:
        for member in list(self._open):
            self._close(member, cause)
        endings, runs = self._endings, self._size * (self._spec.seeds or 1)
        is_over = len(endings) == runs and all(e.status != "interrupted" for e in endings.values())
        failed = {m.name: e.reason for m, e in endings.items() if e.status == "failed"}
        if not is_over:
            ending = cause
        elif failed:
            name, reason = next(iter(failed.items()))
            ending = Ending("failed", f"{len(failed)} of {runs} runs failed. {name}: {reason}")
        else:
            criteria = {e.criterion for e in endings.values()} - {SCHEDULER}
            reason = f"all {runs} runs have ended" if runs > 1 else "its one run has ended"
            ending = Ending("finished", reason, criteria.pop() if len(criteria) == 1 else None)
        self._summarise(ending)
        if is_over and self._spec.report and len(failed) < runs:
            closing.write_report(self.run, self._host.display.warn)
        return ending

    def _find_more(self) -> bool:
        ledger, sweep = self._ledger, self._spec.sweep
        if sweep and len(ledger.points) < sweep.size:
            scores = summary.trial_scores(summary.rows_of(ledger), len(ledger.points))
            ledger.points.append(search.next_point(sweep, self._spec.seed, ledger.points, scores))
            ledger.save()
            self._waiting += ledger.members_of(len(ledger.points) - 1)
        elif self._paused and not self._under_way:
            self._end_generation()
        return bool(self._waiting)

    def _begin(self, member: Member) -> bool:
        """False if it is not to train now."""
        folder, point = self._ledger.folder(member), self._ledger.points[member.trial]
        stored = folder.summary()
        if stored.get("stop_criterion") == SCHEDULER:
            self._endings[member] = Ending("finished", stored["stop_reason"], SCHEDULER)
            return False
        if self._generation and stored.get("status") != "finished":
            last = folder.checkpoints.latest()[0]
            if last and self._judge(member, {"env_steps": last.snapshot.env_steps}):
                self._paused.append(member)
                return False
        held, own = contextlib.ExitStack(), self._prepared.request
        try:
            request = Request(
                source_of(self._prepared.phases, point, member.seed),
                resume=folder.exists(),
                folder=folder.path,
                **{key: getattr(own, key) for key in ("local", "log_level", "command", "address")},
            )
            prepared = preparing.prepare(request, held)
            run = open_run(prepared, held, self._host.display.say)
            judge = functools.partial(self._judge, member)
            self._open[member] = Training(prepared, run, self._host, judge), held
        except HarnessError as error:
            held.close()
            self._refuse(member, Ending("failed", str(error)))
            return False
        if point and not request.resume:
            self._host.display.say(f"{member.name}: {summary.describe_point(point)}")
        return True

    def _refuse(self, member: Member, ending: Ending) -> None:
        """Even a trial that could not start has a folder with its reason."""
        folder, spec = self._ledger.folder(member), self._spec
        with contextlib.suppress(HarnessError):
            if not folder.exists():
                point = self._ledger.points[member.trial]
                source = source_of(self._prepared.phases, point, member.seed)
                files = dict.fromkeys(
                    [run_folder.SPEC, run_folder.SOURCE], source.to_yaml().encode()
                )
                create_run(self.run.path, member.name, files)
            if not folder.summary().get("attempts"):
                facts = outline(ending, self._attempts[-1:], spec.name, member.seed)
                folder.write_json(run_folder.SUMMARY, {**folder.summary(), **facts})
        self._note_end(member, ending)

    def _close(self, member: Member, cause: Ending) -> None:
        training, held = self._open.pop(member)
        with held:
            ending = training.conclude(cause)
        if ending == pbt.PAUSED:
            self._paused.append(member)
        else:
            self._note_end(member, ending)

    def _note_end(self, member: Member, ending: Ending) -> None:
        self._endings[member] = ending
        if ending.status == "failed":
            self._host.display.alert(f"{member.name} failed: {ending.reason}")
        elif ending.status == "finished":
            self._host.display.say(f"{member.name}: {ending.reason}.")
        self._summarise(None)

    def _judge(self, member: Member, metrics: Mapping[str, Any]) -> Ending | None:
        if self._asha:
            return self._asha.judge(member.name, metrics)
        boundary = self._generation and self._generation * (self._ledger.generations + 1)
        return pbt.PAUSED if boundary and metrics["env_steps"] >= boundary else None

    def _end_generation(self) -> None:
        """The copies are made before the ledger says so. After a crash the same are made again."""
        ledger, sweep = self._ledger, self._spec.sweep
        assert sweep is not None
        members = {member.name: member for member in sorted(self._paused, key=lambda m: m.trial)}
        rng = random.Random(derive_seed(self._spec.seed, "generation", ledger.generations))
        scores = {name: ledger.score(member) for name, member in members.items()}
        ledger.generations += 1
        for heir, donor in pbt.pair_up(sweep, scores, rng).items():
            if pbt.copy_state(ledger.folder(members[donor]), ledger.folder(members[heir])):
                point = pbt.mutate(sweep, ledger.points[members[donor].trial], rng)
                ledger.points[members[heir].trial] = point
                copy = {"generation": ledger.generations, "trial": heir, "from": donor}
                ledger.copies.append({**copy, "settings": point})
                words = summary.describe_point(point)
                self._host.display.say(f"{heir} goes on from {donor}'s policies, with {words}.")
        ledger.save()
        self._waiting += members.values()
        self._paused = []

    def _summarise(self, ending: Ending | None) -> None:
        """The runs are safe in their own folders, so a full disk is theirs to report."""
        ledger, spec = self._ledger, self._spec
        rows = summary.rows_of(ledger)
        for row, member in zip(rows, ledger.members(), strict=True):
            if (own := self._endings.get(member)) and own.status == "failed":
                row |= {"status": "failed", "stop_reason": own.reason, "stop_criterion": None}
        facts = outline(ending, self._attempts, spec.name, spec.seed)
        facts |= summary.statistics_of(ledger, rows)
        with contextlib.suppress(HarnessError):
            if (best := facts.get("winner")) is not None:
                source = source_of(self._prepared.phases, ledger.points[best], None)
                text = resolving.to_yaml(resolving.resolve(source))
                self.run.storage.write_if_changed(run_folder.WINNER, text.encode())
            self.run.write_json(run_folder.SUMMARY, facts)


def _room_for(specs: Sequence[Spec], local: bool, on_cluster: bool) -> int:
    """How many runs may train at once. On a cluster, Ray queues those that do not fit."""
    spec = specs[0]
    has_fixed_ports = spec.env.kind == "unity" and (not spec.env.path or spec.env.base_port)
    if local or has_fixed_ports:
        return 1
    if spec.resources.concurrent_runs or on_cluster:
        return spec.resources.concurrent_runs or 10**6
    busy = [
        s.resources.env_count + 1 if s.env.kind == "unity" else s.resources.runner_count
        for s in specs
    ]
    return max(1, available_cores() // max(busy))
