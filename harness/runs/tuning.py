"""`harness.trainable`: a spec as the trainable of a user's own `Tuner`."""

import contextlib
import itertools
import math
import os
import queue
import shutil
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from ray import tune

from envs.references import extend_search_path
from harness.console.display import Display
from harness.console.signals import Interrupts
from harness.data.trial_result import SCHEDULER, RunOutcome
from harness.errors import InputError
from harness.metrics.records import MetricsLine
from harness.runs.api import raise_unless_finished
from harness.runs.launch import launch
from harness.runs.output.attempt import EarlyStopper
from harness.runs.setup.request import Request, RunResult
from harness.runs.sweep.state import GROUP_KEYS, present_phase
from harness.spec import machine, sources
from harness.spec.draft import Setting
from harness.spec.model import Spec
from harness.spec.quantities import parse_count
from harness.spec.sources import Experiment, plain_data
from harness.store import remote, run_folder
from harness.store.run_folder import RunFolder
from harness.store.tensorboard import scalars
from harness.usercode import session

_STOPPED = RunOutcome("finished", "stopped by the scheduler of your Tuner", SCHEDULER)
_PAUSED = RunOutcome("interrupted", "paused or stopped by your Tuner")


def trainable(
    spec: Experiment,
    *,
    overrides: Mapping[str, Any] | None = None,
    report_every: int | str = 10_000,
    results_dir: str | os.PathLike[str] = "results",
) -> type[tune.Trainable]:
    """Return a `tune.Trainable` that trains `spec`, with a trial's config as further overrides.

    Each trial is an ordinary run in `results_dir`, and reports once in `report_every` env steps.
    """
    if remote.is_url(results_dir):
        raise InputError("results_dir must be a folder. Give the URL to Tune's storage_path.")
    try:
        if (every := parse_count(report_every)) < 1:
            raise ValueError("must be at least 1.")
    except ValueError as error:
        raise InputError(f"report_every: {error}") from None
    source = sources.find(spec)
    for key in (key for key in GROUP_KEYS for draft in source.drafts if draft.get(key)):
        raise InputError(f"A trial is one run. Move the spec's {key} into param_space.")
    members = {
        "experiment": spec,
        "overrides": dict(overrides or {}),
        "every": every,
        "results": Path(results_dir).absolute(),
        "name": source.name,
        "home": Path.cwd(),
        "search_path": [str(Path(folder).absolute()) for folder in sys.path],
    }
    return type(source.name, (SpecTrainable,), members)


class SpecTrainable(tune.Trainable):
    """Trains one run in this process, in a thread that waits for Tune after each report.

    Tune's checkpoint is a copy of the run's folder. So saving ends the attempt, and the next step
    resumes the run, with whatever config the trial has by then.
    """

    experiment: ClassVar[Experiment]
    overrides: ClassVar[dict[str, Any]]
    every: ClassVar[int]
    results: ClassVar[Path]
    name: ClassVar[str]
    # The working directory and the `sys.path` of the program that has made the class.
    home: ClassVar[Path]
    search_path: ClassVar[list[str]]

    def setup(self, config: dict[str, Any]) -> None:
        """Take the trial's config, whose keys are those of `--set`, or blocks of the spec."""
        with contextlib.suppress(OSError):  # Another node need not have it.
            os.chdir(self.home)
        given = {**dict(_dotted(self.overrides)), **dict(_dotted(config))}
        self._settings = [Setting.of(k, plain_data(v), "param_space") for k, v in given.items()]
        for key in given.keys() & {*GROUP_KEYS, "name"}:
            raise InputError(f"A trial is one run of its spec. Leave out {key}.")
        self._folder = self._free_folder()
        self._thread: threading.Thread | None = None
        # From the run: its metrics, its result or its error. To the run: how to end, or None.
        self._reports = queue.SimpleQueue[dict[str, Any] | RunResult | BaseException]()
        self._verdicts = queue.SimpleQueue[RunOutcome | None]()
        self._reported_at = 0

    def step(self) -> dict[str, Any]:
        """Train until the next report, and return its numbers by path, such as `social/peace`."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._train, name="harness-run", daemon=True)
            self._thread.start()
        else:
            self._verdicts.put(None)
        if isinstance(report := self._reports.get(), dict):
            return report
        self._thread.join()
        self._thread = None
        if isinstance(report, BaseException):
            raise report
        raise_unless_finished(report)
        phase = present_phase(RunFolder(self._folder))[0]
        *_, line = phase.records(run_folder.METRICS)
        return self._numbers(line, phase.summary(), report.env_steps) | {"done": True}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Save the run, and copy it without its logs."""
        self._end(_PAUSED)
        if self._folder.exists():
            without_logs = shutil.ignore_patterns(run_folder.LOGS)
            shutil.copytree(self._folder, Path(checkpoint_dir, "run"), ignore=without_logs)

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Go on with this trial's run that is in the saved state, or else with a copy of that."""
        self._end(_PAUSED)
        if not (saved := RunFolder(Path(checkpoint, "run"))).exists():
            return
        own = map(RunFolder, itertools.takewhile(Path.exists, self._folders()))
        if same := next((run for run in own if run.summary() == saved.summary()), None):
            self._folder = same.path
        else:
            self._folder = shutil.copytree(saved.path, self._free_folder())
        self._reported_at = saved.summary().get("env_steps", 0)

    def cleanup(self) -> None:
        """End a run that Tune has stopped."""
        self._end(_STOPPED)

    def _train(self) -> None:
        is_new = not self._folder.exists()
        cores = self.trial_resources.required_resources.get("CPU", 1) if self.trial_resources else 1
        request = Request(
            self.experiment if is_new else None,
            self._settings,
            self.results,
            self._folder.name if is_new else None,
            resume=False if is_new else str(self._folder),
            local=True,
            command="harness.trainable",
            runs=max(1, int(machine.available_cores() / max(1, cores))),
        )
        stopper = EarlyStopper(self._judge, self._next_report)
        try:
            # Tune has unpickled its checkpoint already, and another node has no record of trust.
            with (
                session.opened(trust_code=not is_new, is_call=True),
                Interrupts(owns_process=False) as interrupts,
                Display(quiet=True) as display,
            ):
                extend_search_path(self.search_path)
                result = launch(request, display, interrupts, stopper)[0]
            self._reports.put(result)
        except BaseException as error:
            self._reports.put(error)

    def _next_report(self) -> float:
        """Return the env steps within the present phase at which the next report is due."""
        earlier = present_phase(RunFolder(self._folder))[1]
        return (self._reported_at // self.every + 1) * self.every - earlier

    def _judge(self, line: MetricsLine, final: Mapping[str, Any]) -> RunOutcome | None:
        """Report if that is due, and wait for Tune. A scheduler needs a return to judge by."""
        if line["env_steps"] < self._next_report() or final["return_per_capita"] is None:
            return None
        self._reported_at = present_phase(RunFolder(self._folder))[1] + line["env_steps"]
        self._reports.put(self._numbers(line, final, self._reported_at))
        return self._verdicts.get()

    def _numbers(
        self, line: Mapping[str, Any], final: Mapping[str, Any], env_steps: int
    ) -> dict[str, Any]:
        """Return a line of metrics, with the final window's means in place of the recent ones."""
        numbers = {"return_per_capita": math.nan, **dict(scalars(line)), **dict(scalars(final))}
        return numbers | {"env_steps": env_steps, "run_folder": str(self._folder)}

    def _end(self, outcome: RunOutcome) -> None:
        """End the attempt, which waits at its last report. Raise if it could not be saved."""
        thread, self._thread = self._thread, None
        if thread is None:
            return
        self._verdicts.put(outcome)
        while isinstance(report := self._reports.get(), dict):  # A later phase has begun.
            self._verdicts.put(outcome)
        thread.join()
        if isinstance(report, BaseException):
            raise report
        if report.status == "failed":
            raise_unless_finished(report)

    def _folders(self) -> Iterator[Path]:
        """Yield the names for the trial's runs. It has a new one when it takes other weights."""
        for number in itertools.count(1):
            suffix = f"-{number}" if number > 1 else ""
            yield self.results / self.name / f"tune-{self.trial_id}{suffix}"

    def _free_folder(self) -> Path:
        return next(itertools.filterfalse(Path.exists, self._folders()))


def _dotted(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the config's settings. A block of the spec is not replaced, but has its keys set."""
    for key, value in config.items():
        if key in Spec.model_fields and isinstance(value, Mapping) and key != "curriculum":
            yield from ((f"{key}.{inner}", each) for inner, each in value.items())
        else:
            yield key, value
