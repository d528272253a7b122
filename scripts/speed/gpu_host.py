"""Measures what the host does for an update of 4,096 games on a GPU. This needs no GPU.

It is a local run under the tests' stand-ins, with made-up games whose episodes end as often as
those of `clean_up`, and a tiny network. CPU time counts, without that within torch's operations.
What is `launching` overlaps the GPU's work. The GPU waits for the other parts. The run's records
are then repeated, for the size of a folder after 10⁹ env steps.
"""

import collections
import contextlib
import ctypes
import json
import pickle
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from timing import REFERENCE, ROOT, record
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import harness
from envs.meltingpot.device.games import Outcome
from harness.rollout.adapters.meltingpot import MeltingPotKind
from harness.rollout.device import cutting
from harness.rollout.device.history import History
from harness.rollout.device.play import Play
from harness.runs.output.report import write_report
from harness.store.formats import encode_lines
from harness.store.run_folder import RunFolder
from harness.training.learning import Learning
from harness.training.ledger import LOGGED_ON_A_GPU, Ledger
from harness.training.optimization import Updater
from harness.training.worker import Worker

GAMES, STEPS, PLAYERS, EPISODE_LENGTH, UPDATES = 4096, 32, 7, 1400, 5
_TRIES = 2000
# glibc's numbers for the most memory maps, and for the free memory that it keeps.
_MAPS, _KEPT = -4, -1
SETTINGS = {
    "env.observations": ["READY_TO_SHOOT"],
    "env.device": "cuda",
    "network.hidden": [4],
    "algorithm.env_steps_per_update": GAMES * STEPS,
    "algorithm.minibatch_size": 32_768,
    "resources": {"gpus": 1, "runners": 1, "envs_per_runner": GAMES},
    "stop.iterations": UPDATES,
    "report": False,
}
PARTS: list[tuple[Any, str, str]] = [
    (Play, "step", "launching"),
    (Updater, "step", "launching"),
    (cutting, "records_of", "episodes"),
    (cutting, "fragment_of", "cutting"),
    (Updater, "sgd_epochs", "minibatches"),
    (Ledger, "count", "ledger"),
    (Learning, "learn", "learning"),
]


class MadeUpGames:
    """Stands in for `DeviceGames`, and takes no time."""

    reports_absence = True

    def __init__(self, kind: MeltingPotKind, count: int, device: torch.device) -> None:
        self.count, self.error = count, torch.zeros(1)
        self._steps = torch.arange(count) * EPISODE_LENGTH // count
        self._ones = torch.ones(count, PLAYERS, dtype=torch.float64)
        events = len(kind._substrate().event_names)  # noqa: SLF001
        self._events = torch.ones(count, PLAYERS, events)
        self.memory: Any = [self._steps]
        self.reset = self.check = self.make_room = lambda *_: None
        self.steps_out_of_play = lambda: self._ones
        self.observations = self.final_observations = lambda: {
            "READY_TO_SHOOT": self._ones[..., None].float()
        }

    def step(self, actions: torch.Tensor, is_playing: torch.Tensor, limits: Any) -> Outcome:
        has_ended = self._steps.add_(1) % EPISODE_LENGTH == 0
        return Outcome(self._ones * actions, has_ended, has_ended & False, self._events)


class Clock(TorchDispatchMode):
    """Adds this thread's CPU time to the innermost part that it is in."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self._parts, self._since = ["other"], time.thread_time()
        # What the clock itself adds to an operation. The rest stands for launching that on a GPU.
        self._own_seconds, number = 0.0, torch.zeros(1)
        # The first use imports parts of torch.
        contexts: dict = {"first": self, "plain": contextlib.nullcontext(), "watched": self}
        for name, context in contexts.items():
            with context, self.part(name):
                for _ in range(_TRIES):
                    number.add_(number)
        self._own_seconds = (self.seconds["watched"] - self.seconds["plain"]) / _TRIES

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator[None]:
        self._switch()
        self._parts.append(name)
        try:
            yield
        finally:
            self._switch()
            self._parts.pop()

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            with self.part(name):
                return function(*arguments)

        return timed

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        began = time.thread_time()
        result = function(*args, **kwargs or {})
        self._since += time.thread_time() - began + self._own_seconds
        return result

    def _switch(self) -> None:
        self.seconds[self._parts[-1]] += time.thread_time() - self._since
        self._since = time.thread_time()


def measure_folder(run: Path) -> dict[str, float]:
    """Repeat a run's records up to 10⁹ env steps. Return the sizes, and a report's CPU time."""
    episodes = 10**9 // EPISODE_LENGTH
    logged = sum(2.0 ** -(number // LOGGED_ON_A_GPU).bit_length() for number in range(episodes))
    updates = 10**9 // (GAMES * STEPS)
    (events,) = run.glob("events.out.tfevents.*")
    figures = {"tensorboard_megabytes": events.stat().st_size * updates / UPDATES / 1e6}
    for name, count in {"episodes": int(logged), "metrics": updates}.items():
        last = json.loads((run / f"{name}.jsonl").read_text().splitlines()[-1])
        began = time.thread_time()
        records = (last | {"env_steps": (line + 1) * 10**9 // count} for line in range(count))
        size = (run / f"{name}.jsonl").write_bytes(encode_lines(records))
        figures[f"{name}_megabytes"], figures[f"{name}_lines"] = size / 1e6, count
        figures[f"{name}_writing_seconds"] = time.thread_time() - began
    files = max((run / "checkpoints").iterdir()).rglob("*")
    figures["checkpoint_megabytes"] = sum(each.stat().st_size for each in files) / 1e6
    began = time.process_time()
    write_report(RunFolder(run), print, replace=True)
    figures["report_page_seconds"] = time.process_time() - began
    figures["report_page_kilobytes"] = (run / "report.html").stat().st_size / 1e3
    return {name: round(value, 1) for name, value in figures.items()}


def measure() -> dict[str, float]:
    """Return the milliseconds of each part: of an update, and those of one report to the driver."""
    sys.path.append(str(ROOT))
    from tests.support.graphs import Recorder, cpu_as_gpu, recording

    # Giving the stand-in's tensors back to the system would count as the host's work.
    for key, value in {_MAPS: 0, _KEPT: 2**31 - 1}.items():
        ctypes.CDLL(None).mallopt(key, value)
    clock, updates, reports = Clock(), [], []
    update, report, replay, begin = Worker.update, Worker.report, Recorder.replay, History.__init__

    def timed_update(*arguments: Any) -> Any:
        with clock.part("other"):
            clock.seconds = collections.defaultdict(float)
            with clock:
                result = update(*arguments)
        updates.append(dict(clock.seconds))
        return result

    def timed_report(worker: Worker) -> Any:
        began = time.thread_time()
        size = len(pickle.dumps(result := report(worker)))
        reports.append((time.thread_time() - began, size))
        return result

    def untimed_replay(recorder: Any) -> None:
        with _disable_current_modes(), clock.part("device"):
            replay(recorder)

    def begin_midway(history: History, play: Play) -> None:
        begin(history, play)
        history.lengths[:] = EPISODE_LENGTH // 2

    patches = [
        (owner, name, clock.timed(part, getattr(owner, name))) for owner, name, part in PARTS
    ]
    patches += [(Worker, "update", timed_update), (Worker, "report", timed_report)]
    patches += [(Recorder, "replay", untimed_replay), (History, "__init__", begin_midway)]
    patches += [(MeltingPotKind, "make_device_games", lambda *given: MadeUpGames(*given))]
    with cpu_as_gpu(), recording(), contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        # Its first episodes would be cut short, and have no records.
        stack.enter_context(mock.patch("harness.rollout.matchmaking.STAGGERED_GAMES", 2 * GAMES))
        results = stack.enter_context(tempfile.TemporaryDirectory())
        run = harness.run("benchmark_large", overrides=SETTINGS, results_dir=results, local=True)
        of_the_folder = measure_folder(run.folder)
    # The first, second and fourth updates capture or compare graphs.
    parts = {name for each in updates for name in each} - {"device"}
    figures = {
        n: statistics.median(each.get(n, 0) for each in updates[2::2]) for n in sorted(parts)
    }
    figures["report"] = reports[-1][0]
    in_ms = {f"{name}_ms": round(1000 * seconds, 1) for name, seconds in figures.items()}
    return in_ms | {"report_megabytes": round(reports[-1][1] / 1e6, 1)} | of_the_folder


if __name__ == "__main__":
    print(json.dumps(found := measure()))
    record(REFERENCE / "gpu.json", "host", found)
