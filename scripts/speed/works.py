"""The works on which speed is measured, and how to time one of them in any checkout."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from timing import ROOT, Figures, time_updates, variables_for

_OWN_CODE = {"python_path": str(Path(__file__).resolve().parent)}
SUBCLASS = _OWN_CODE | {"algorithm.name": "own_code:Peaceful"}
# The defaults depend on a run's length. A work is a long run, which is stopped once it is timed.
_ENDLESS = {"stop.iterations": None, "stop.policy_agent_steps": None, "stop.env_steps": "1000M"}
_EPISODES = 128


@dataclass(frozen=True)
class Work:
    """One of this checkout's experiments, with other settings."""

    experiment: str = "benchmark"
    settings: Mapping[str, Any] = field(default_factory=dict)
    keeps_its_budget: bool = False

    def changed(self, settings: Mapping[str, Any]) -> Self:
        """Return the work with further settings."""
        return type(self)(self.experiment, {**self.settings, **settings}, self.keeps_its_budget)

    def command(self, results: str, checkout: Path = ROOT) -> list[str]:
        """Return the command that trains it as the run `work/run`, in the checkout's folder."""
        budget = {} if self.keeps_its_budget else _ENDLESS
        flags = ["--exp", str(ROOT / "experiments" / f"{self.experiment}.yaml")]
        flags += ["--results-dir", results, "--run-id", "run"]
        for key, value in {"name": "work", "report": False, **budget, **self.settings}.items():
            flags += ["--set", f"{key}={json.dumps(value)}"]
        return [_python(checkout), "-m", "harness.train", *flags]

    def time(
        self, seconds: float, checkout: Path = ROOT, cores: int | None = None, beside: int = 0
    ) -> Figures:
        """Train for so long after the first update, beside so many busy programs."""
        with tempfile.TemporaryDirectory() as results:
            log = Path(results, "work/run/metrics.jsonl")
            command = self.command(results, checkout)
            return time_updates(command, log, seconds, checkout, cores, beside)


WORKS = {
    "reference": Work(),
    "territory": Work(settings={"env.substrate": "territory__rooms"}),
    "independent": Work(settings={"policies.sharing": "independent"}),
    "lstm": Work(settings={"network.lstm": 128}),
    # With whole updates, stock RLlib needs more than 18 GB of memory for these views.
    "pixels": Work(
        settings={
            "env.downsample": False,
            "network": {"kind": "deepmind"},
            "algorithm.env_steps_per_update": 2048,
        }
    ),
    "lua": Work(settings={"env.engine": "lua"}),
    "large": Work("benchmark_large"),
    "subclass": Work(settings=SUBCLASS),
    "shaping": Work(settings={"shaping": {"sharing": 0.5, "bonuses": {"zap": -1}}}),
    "function": Work(settings=_OWN_CODE | {"shaping.function": "own_code:change_nothing"}),
    "callback": Work(settings=_OWN_CODE | {"callbacks": "own_code:ReadResults"}),
    "hook": Work(settings=_OWN_CODE | {"callbacks": "own_code:WatchSteps"}),
    "end_hook": Work(settings=_OWN_CODE | {"callbacks": "own_code:HearEnds"}),
    "dqn": Work("clean_up_dqn"),
    "qmix": Work("clean_up_dqn", {"algorithm.name": "qmix"}),
    "pettingzoo": Work("connect_four"),
    "unity": Work("unity", {"env.path": str(ROOT / "tests/players/balance")}),
    # Short runs as they are shipped, which must not pay for what long ones need.
    "benchmark": Work(keeps_its_budget=True),
    "clean_up": Work("clean_up", keeps_its_budget=True),
}


def time_evaluation(checkout: Path, results: Path) -> Figures:
    """Evaluate the reference work's network. A command with two episodes gives the start-up."""

    def seconds(*command: str) -> float:
        start = time.monotonic()
        variables = variables_for(checkout)
        subprocess.run(command, cwd=checkout, env=variables, check=True, capture_output=True)
        return time.monotonic() - start

    if not (run := results / "work/run").exists():
        seconds(*Work(settings={"stop.env_steps": 4096}).command(str(results), checkout), "--local")
    evaluate = _python(checkout), "-m", "harness.evaluate", str(run), "--episodes"
    start_up, whole = (seconds(*evaluate, str(count)) for count in (2, 2 + _EPISODES))
    return {
        "start_seconds": round(start_up, 1),
        "episodes_per_second": round(_EPISODES / (whole - start_up), 1),
    }


def _python(checkout: Path) -> str:
    """Return another checkout's own Python if it has one. Its folder comes first on the path."""
    own = checkout / ".venv/bin/python"
    return str(own) if checkout != ROOT and own.exists() else sys.executable
