"""What the command line or the Python API asks for, and what comes back."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.metrics.records import Status
from harness.spec.draft import Setting
from harness.spec.sources import Experiment
from harness.store import remote
from harness.store.run_folder import REPORT, RunFolder


@dataclass(frozen=True)
class Request:
    """The arguments of one launch. Most are the `train` flags of the same name."""

    experiment: Experiment | None
    settings: Sequence[Setting] = ()
    # Here and below, what is left unset may be set by an ML-Agents file.
    results_dir: str | os.PathLike[str] | None = None
    run_id: str | None = None
    # A run's id or folder, or True for `run_id` or else the experiment's latest run.
    resume: str | bool = False
    force: bool = False
    # A run's id or folder.
    initialize_from: str | None = None
    inference: bool = False
    deterministic: bool = False
    local: bool = False
    as_test: bool = False
    log_level: str | None = None
    # As summary.json records it.
    command: str = "harness.run"
    # The address of a Ray cluster.
    address: str | None = None
    # With `resume`: start the run if there is none.
    or_start: bool = False
    # The folder of a run that is one of a sweep's seeds or trials.
    folder: Path | None = None
    # The number of runs that share the machine, this one among them.
    runs: int = 1

    @property
    def results(self) -> Path:
        """The folder that holds the experiments. For a URL, this is the local copy."""
        return remote.locate("results" if self.results_dir is None else self.results_dir)


@dataclass(frozen=True)
class RunResult:
    """How a run ended. With phases, the counts are sums and the rest is the last phase's."""

    folder: Path
    status: Status
    stop_reason: str | None
    # The budget's name, `target` or `plateau`.
    stop_criterion: str | None
    env_steps: int
    agent_steps: int
    episodes: int
    seconds: float
    return_per_capita: float | None
    # Each policy's folder, for `load_policy`.
    policies: dict[str, Path]
    # Each policy's ONNX file, if it has been exported. A Unity run's always are.
    exports: dict[str, Path]
    phases: tuple["RunResult", ...] = ()
    # The results of its seeds or trials.
    runs: tuple["RunResult", ...] = ()
    report: Path | None = None
    # In object storage. `folder` is then a copy that lasts as long as the program.
    url: str | None = None
    # The error of `return_per_capita`, and the number of episodes that it is the mean of.
    return_standard_error: float | None = None
    return_episodes: int | None = None


def read_result(run: RunFolder) -> RunResult:
    """Return the result that a run's folder holds, with those of its phases, seeds or trials."""
    summary = run.summary()
    phases = tuple(map(read_result, run.phases()))
    policies = {name: run.policy(name).storage.root for name in run.policy_names()}
    return RunResult(
        folder=run.path,
        status=summary.get("status", "running"),
        stop_reason=summary.get("stop_reason"),
        stop_criterion=summary.get("stop_criterion"),
        env_steps=summary.get("env_steps", 0),
        agent_steps=summary.get("agent_steps", 0),
        episodes=summary.get("episodes", 0),
        seconds=summary.get("seconds", 0.0),
        return_per_capita=summary.get("return_per_capita"),
        policies=phases[-1].policies if phases else policies,
        exports=phases[-1].exports if phases else run.exports(),
        phases=phases,
        runs=tuple(map(read_result, run.members())),
        report=run.path / REPORT if run.storage.exists(REPORT) else None,
        url=remote.url_of(run.path),
        return_standard_error=summary.get("return_standard_error"),
        return_episodes=summary.get("return_episodes"),
    )
