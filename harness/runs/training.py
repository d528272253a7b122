"""Trains a request's stages in turn, and says how it all ended."""

import contextlib
import dataclasses
from typing import Any

from harness.errors import HarnessError, InputError
from harness.learning.job import Job
from harness.learning.plan import Plan
from harness.metrics.progress import Progress
from harness.runs import closing, mlagents_options, preparing, provenance, resuming
from harness.runs.attempt import Attempt
from harness.runs.display import Display
from harness.runs.plan_text import describe_plan
from harness.runs.preparing import Stage
from harness.runs.report import Ending
from harness.runs.request import Request, RunResult, read_result
from harness.runs.signals import Interrupted, Interrupts
from harness.runs.transfer import Heritage
from harness.runs.writer import RunWriter, outline
from harness.spec import resolving, yaml_text
from harness.store import formats, run_folder
from harness.store.checkpoints import Snapshot
from harness.store.run_folder import RunFolder

_SUMMED = ("env_steps", "agent_steps", "episodes", "iterations", "seconds")


class Training:
    def __init__(self, request: Request, display: Display, interrupts: Interrupts) -> None:
        self._request = request
        self._display = display
        self._interrupts = interrupts
        self.exit_status = 1

    def run(self) -> RunResult:
        """Raises `InputError` before anything is written. Later, any end is in the result."""
        with contextlib.ExitStack() as held:
            self._prepared = preparing.prepare(self._request, held)
            self._request = self._prepared.request
            self._start = provenance.describe_start(self._request.command)
            held.enter_context(self._interrupts.deferred())
            self._run = self._open(held)
            self._attempts = [*self._run.summary().get("attempts", []), self._start]
            try:
                ending = self._train_stages()
            except HarnessError as error:
                ending = Ending("failed", str(error))
            self.exit_status = self._conclude(ending)
            result = read_result(self._run)
        # On a full disk the summary may not have the last word.
        return dataclasses.replace(result, status=ending.status, stop_reason=ending.reason)

    def _open(self, held: contextlib.ExitStack) -> RunFolder:
        prepared = self._prepared
        files = {run_folder.SPEC: resolving.to_yaml(prepared.phases).encode()}
        if prepared.source is not None:
            files[run_folder.SOURCE] = prepared.source.to_yaml().encode()
        if prepared.source is not None and prepared.source.applied:
            files[run_folder.SOURCE_FLAGS] = mlagents_options.encode_flags(prepared.source)
        if (run := prepared.run) is not None:
            for name, content in files.items():
                run.storage.write_if_changed(name, content)
            return run
        if (old := prepared.displaced) is not None:
            self._display.say(f"The earlier {old.path.name} is now {old.move_aside()}.")
        parent = self._request.results / prepared.phases[0].spec.name
        run = RunFolder.create(parent, self._request.run_id, {**files, **_new_summary()})
        held.enter_context(run.locked())
        return run

    def _train_stages(self) -> Ending:
        for note in self._prepared.notes:
            self._display.say(note)
        for stage in self._prepared.stages:
            if number := self._interrupts.number:
                return _interrupted(number)
            ending = self._train(stage, self._open_stage(stage))
            if ending.status != "finished":
                break
            if stage is not self._prepared.stages[-1]:
                self._display.say(f"Phase {stage.phase.name} is over: {ending.reason}.")
        return ending

    def _open_stage(self, stage: Stage) -> RunFolder:
        folder = preparing.stage_folder(self._run, stage)
        if folder is self._run:
            return folder
        data = stage.plan.spec.to_data()
        if stage.index > 0 and "run" not in data.get("init_from", {}):
            before = preparing.phase_before(self._run, self._prepared.phases, stage.index)
            # Relative, so that it holds when the run is moved.
            data["init_from"] = {"run": f"../{before.path.name}", **data.get("init_from", {})}
        spec = yaml_text.dump(data).encode()
        if not folder.exists():
            RunFolder.create(
                self._run.path, folder.path.name, {run_folder.SPEC: spec, **_new_summary()}
            )
        folder.storage.write_if_changed(run_folder.SPEC, spec)
        self._summarise_phases(None)
        return folder

    def _train(self, stage: Stage, folder: RunFolder) -> Ending:
        earlier = folder.summary().get("attempts", [])
        logs = str(folder.path / run_folder.LOGS)
        plan = dataclasses.replace(stage.plan, attempt=len(earlier), log_folder=logs)
        start = stage.checkpoint.snapshot if stage.checkpoint else None
        self._announce(stage, folder)
        if start is not None and (ending := resuming.already_met(plan, folder, start)):
            if not resuming.is_closed(plan, folder, start):
                writer = RunWriter(folder, plan, start, earlier or [self._start])
                writer.begin()
                writer.checkpoint()
                writer.end(ending)
            if stage is self._prepared.stages[-1]:
                self._display.say(
                    "This run is already done. To go on, raise what it has met, with --set."
                )
            return ending
        job = self._job(stage, plan, start)
        writer = RunWriter(folder, plan, start, [*earlier, self._start])

        def conclude_early(ending: Ending) -> int:
            if ending.status == "finished" and stage is not self._prepared.stages[-1]:
                number = self._interrupts.number
                ending = (
                    _interrupted(number) if number else Ending("failed", "Ray died between phases.")
                )
            return self._conclude(ending)

        return Attempt(job, folder, writer, self._display, self._interrupts, conclude_early).run()

    def _job(self, stage: Stage, plan: Plan, start: Snapshot | None) -> Job:
        job = Job(plan, local=self._request.local, log_level=self._request.log_level or "INFO")
        if start is not None:
            if spent := _without_learning_rate(plan, start):
                self._display.warn(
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
            self._display.warn(f"Behaviours that are yet to appear will start afresh. {error}")
            return job
        if heritage is None or plan.discovers_policies:
            return dataclasses.replace(job, inherit=heritage)
        states, origin = heritage.share_out(plan.policies)
        self._display.say(origin)
        return dataclasses.replace(job, policies=states)

    def _heritage(self, stage: Stage) -> Heritage | None:
        source = preparing.predecessor(self._run, self._prepared.phases, stage.index)
        return None if source is None else Heritage(stage.phase, source)

    def _announce(self, stage: Stage, folder: RunFolder) -> None:
        count = len(self._prepared.phases)
        phase = (
            f"Phase {stage.index + 1} of {count}, {stage.phase.name}. " if stage.phase.name else ""
        )
        first, *others = describe_plan(stage.plan)
        for line in [phase + first, *others, f"Run folder: {folder.path}", *stage.notes]:
            self._display.say(line)
        for warning in stage.warnings:
            self._display.warn(warning)

    def _summarise_phases(self, ending: Ending | None) -> None:
        phases = [(run.path.name, run.summary()) for run in self._run.phases()]
        spec = self._prepared.phases[0].spec
        listed = ("status", "stop_reason", "env_steps", "return_per_capita")
        summary = {
            **outline(ending, self._attempts, spec.name, spec.seed),
            **{key: sum(own.get(key, 0) for _, own in phases) for key in _SUMMED},
            "return_per_capita": phases[-1][1].get("return_per_capita") if phases else None,
            "phases": [{"folder": name, **{k: own.get(k) for k in listed}} for name, own in phases],
        }
        self._run.write_json(run_folder.SUMMARY, summary)

    def _conclude(self, ending: Ending) -> int:
        """Says the last words, and gives the exit status."""
        run = self._run
        with contextlib.suppress(HarnessError):
            if self._prepared.phases[0].name is not None:
                self._summarise_phases(ending)
            elif not run.summary().get("attempts"):
                spec = self._prepared.phases[0].spec
                summary = outline(ending, self._attempts, spec.name, spec.seed)
                run.write_json(run_folder.SUMMARY, {**run.summary(), **summary})
        return closing.close(run, ending, self._request, self._display, self._interrupts.number)


def _without_learning_rate(plan: Plan, start: Snapshot) -> list[str]:
    progress, spent = Progress(plan.spec, list(plan.policies), start.progress), []
    for name in plan.policies:
        rate = plan.spec.algorithm_for(name).learning_rate
        now = rate.at(*progress.counters.position_of(name))
        if now == rate.corners()[-1][1] == 0 and not progress.is_spent(name):
            spent.append(name)
    return spent


def _new_summary() -> dict[str, bytes]:
    counts: dict[str, Any] = dict.fromkeys(_SUMMED, 0)
    summary = {"status": "running", "stop_reason": None, **counts, "return_per_capita": None}
    return {run_folder.SUMMARY: formats.encode_json(summary)}


def _interrupted(signal: int) -> Ending:
    return Ending("interrupted", str(Interrupted(signal)))
