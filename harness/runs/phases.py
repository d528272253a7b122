"""One run's stages in turn, as attempts for the supervisor to drive."""

import contextlib
import dataclasses
from collections import deque

from harness.console.display import Narrator
from harness.data.job import Job
from harness.data.plan import Plan
from harness.data.trial_result import Ending
from harness.errors import HarnessError, InputError
from harness.metrics.run_state import Progress
from harness.planning.describe import describe_plan
from harness.planning.warm_start import Heritage
from harness.runs import closing
from harness.runs.output import provenance
from harness.runs.output.attempt import Attempt, Judge
from harness.runs.output.context import Host
from harness.runs.output.writer import RunWriter, outline
from harness.runs.setup import preparing, resuming
from harness.runs.setup.folder import SUMMED, create_run
from harness.runs.setup.preparing import Prepared, Stage
from harness.spec import yaml_text
from harness.store import run_folder
from harness.store.checkpoints import Snapshot
from harness.store.run_folder import RunFolder


class Training:
    def __init__(
        self, prepared: Prepared, run: RunFolder, host: Host, judge: Judge | None = None
    ) -> None:
        self.run = run
        self.cpus = max(len(stage.plan.spec.resources.bundles()) for stage in prepared.stages)
        self._prepared = prepared
        self._request = prepared.request
        self._host = host
        self._judge = judge
        self._narrator = Narrator(host.display, run.path.name if self._request.folder else "")
        self._start = provenance.describe_start(self._request.command)
        self._attempts = [*run.summary().get("attempts", []), self._start]
        self._left = deque(prepared.stages)
        self._is_under_way = False
        self._ending: Ending | None = None

    @property
    def is_over(self) -> bool:
        return self._ending is not None

    def next_attempt(self) -> Attempt | None:
        try:
            while not (self.is_over or self._is_under_way):
                if attempt := self._begin(self._left[0], self._open_stage(self._left[0])):
                    self._is_under_way = True
                    return attempt
        except HarnessError as error:
            self._ending = Ending("failed", str(error))
        return None

    def done(self, attempt: Attempt) -> None:
        assert attempt.ending is not None
        self._is_under_way = False
        self._end_stage(attempt.ending)

    def conclude(self, cause: Ending) -> Ending:
        run, ending, spec = self.run, self._ending or cause, self._prepared.phases[0].spec
        with contextlib.suppress(HarnessError):
            if self._prepared.phases[0].name is not None:
                self._summarise_phases(ending)
            elif run.summary().get("status", "running") == "running":  # No writer has ended it.
                summary = outline(ending, self._attempts, spec.name, spec.seed)
                run.write_json(run_folder.SUMMARY, {**run.summary(), **summary})
        if ending.status == "finished" and self._prepared.phases[-1].spec.report:
            closing.write_report(run, self._narrator.warn)
        return ending

    def _end_stage(self, ending: Ending) -> None:
        stage = self._left.popleft()
        if ending.status == "finished" and self._left:
            self._narrator.say(f"Phase {stage.phase.name} is over: {ending.reason}.")
        else:
            self._ending = ending

    def _open_stage(self, stage: Stage) -> RunFolder:
        folder = preparing.stage_folder(self.run, stage)
        if folder is self.run:
            return folder
        data = stage.plan.spec.to_data()
        if stage.index > 0 and "run" not in data.get("init_from", {}):
            before = preparing.phase_before(self.run, self._prepared.phases, stage.index)
            # Relative, so that it holds when the run is moved.
            data["init_from"] = {"run": f"../{before.path.name}", **data.get("init_from", {})}
        spec = yaml_text.dump(data).encode()
        if not folder.exists():
            create_run(self.run.path, folder.path.name, {run_folder.SPEC: spec})
        folder.storage.write_if_changed(run_folder.SPEC, spec)
        self._summarise_phases(None)
        return folder

    def _begin(self, stage: Stage, folder: RunFolder) -> Attempt | None:
        """None if the stage has met a stop criterion already."""
        earlier, host = folder.summary().get("attempts", []), self._host
        plan = dataclasses.replace(
            stage.plan,
            attempt=len(earlier),
            # Another node need not have this folder. An error still quotes a player's log.
            log_folder=None if host.on_cluster else str(folder.path / run_folder.LOGS),
            on_cluster=host.on_cluster,
            is_alone=self._request.folder is None,
        )
        start = stage.checkpoint.snapshot if stage.checkpoint else None
        self._announce(stage, folder)
        if start is not None and (ending := resuming.already_met(plan, folder, start)):
            if not resuming.is_closed(plan, folder, start):
                writer = RunWriter(folder, plan, start, earlier or [self._start])
                writer.begin()
                writer.checkpoint()
                writer.end(ending)
            if len(self._left) == 1:
                self._narrator.announce(
                    "This run is already done. To go on, raise what it has met, with --set."
                )
            host.tracker.follow(folder.path, plan.spec.wandb)
            host.tracker.release(folder.path)
            self._end_stage(ending)
            return None
        job = self._job(stage, plan, start)
        writer = RunWriter(folder, plan, start, [*earlier, self._start])
        attempt = Attempt(job, folder, writer, host, self._narrator, self._judge)
        host.tracker.follow(folder.path, plan.spec.wandb)
        return attempt

    def _job(self, stage: Stage, plan: Plan, start: Snapshot | None) -> Job:
        job = Job(plan, local=self._request.local, log_level=self._request.log_level or "INFO")
        if start is not None:
            if spent := _without_learning_rate(plan, start):
                self._narrator.warn(
                    f"algorithm.learning_rate has reached 0 for {', '.join(spent)}. "
                    "Set a new one to learn."
                )
            job = dataclasses.replace(job, policies=start.policies, progress=start.progress)
            if not plan.discovers_policies:
                return job
        try:
            heritage = stage.heritage or self._heritage(stage)
        except InputError as error:
            if start is None:
                raise
            self._narrator.warn(f"Behaviours that are yet to appear will start afresh. {error}")
            return job
        if heritage is None or plan.discovers_policies:
            return dataclasses.replace(job, inherit=heritage)
        states, origin = heritage.share_out(plan.policies)
        self._narrator.announce(origin)
        return dataclasses.replace(job, policies=states)

    def _heritage(self, stage: Stage) -> Heritage | None:
        source = preparing.predecessor(self.run, self._prepared.phases, stage.index)
        return None if source is None else Heritage(stage.phase, source)

    def _announce(self, stage: Stage, folder: RunFolder) -> None:
        count = len(self._prepared.phases)
        phase = (
            f"Phase {stage.index + 1} of {count}, {stage.phase.name}. " if stage.phase.name else ""
        )
        first, *others = describe_plan(stage.plan)
        for line in [phase + first, *others, f"Run folder: {folder.path}", *stage.notes]:
            self._narrator.announce(line)
        for warning in stage.warnings:
            self._narrator.warn(warning)

    def _summarise_phases(self, ending: Ending | None) -> None:
        phases = [(run.path.name, run.summary()) for run in self.run.phases()]
        spec = self._prepared.phases[0].spec
        listed = ("status", "stop_reason", "env_steps", "return_per_capita")
        summary = {
            **outline(ending, self._attempts, spec.name, spec.seed),
            **{key: sum(own.get(key, 0) for _, own in phases) for key in SUMMED},
            "return_per_capita": phases[-1][1].get("return_per_capita") if phases else None,
            "phases": [{"folder": name, **{k: own.get(k) for k in listed}} for name, own in phases],
        }
        self.run.write_json(run_folder.SUMMARY, summary)


def _without_learning_rate(plan: Plan, start: Snapshot) -> list[str]:
    progress, spent = Progress(plan.spec, list(plan.policies), start.progress), []
    for name in plan.policies:
        rate = plan.spec.algorithm_for(name).learning_rate
        now = rate.at(*progress.counters.position_of(name))
        if now == rate.corners()[-1][1] == 0 and not progress.is_spent(name):
            spent.append(name)
    return spent
