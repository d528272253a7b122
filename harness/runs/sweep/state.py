"""`trials.json`: the settings that each trial was given. It is written before the trial starts."""

from dataclasses import dataclass
from typing import Any

from harness.metrics.episodes import value_of
from harness.runs.sweep.checks import TrialParams
from harness.spec.model import Spec
from harness.store import formats
from harness.store.run_folder import TRIALS, RunFolder


@dataclass(frozen=True)
class SweepRun:
    # The index of its settings.
    trial: int
    seed: int
    name: str


class SweepState:
    def __init__(self, run: RunFolder, spec: Spec) -> None:
        self._run = run
        self.spec = spec
        stored: dict[str, Any] = {}
        if run.storage.exists(TRIALS):
            stored = formats.decode_json(run.storage.read(TRIALS), run.path / TRIALS)
        # Seeds alone are one trial that changes nothing.
        self.trial_params: list[TrialParams] = stored.get("trials", [] if spec.sweep else [{}])
        # Of population-based training: how many have ended, and who copied whom.
        self.generations: int = stored.get("generations", 0)
        self.copies: list[dict[str, Any]] = stored.get("copies", [])

    def save(self) -> None:
        population = {"generations": self.generations, "copies": self.copies}
        self._run.write_json(TRIALS, {"trials": self.trial_params, **population})

    def members_of(self, trial: int) -> list[SweepRun]:
        spec, members = self.spec, []
        for seed in range(spec.seed, spec.seed + (spec.seeds or 1)):
            parts = [f"trial-{trial:03d}"] * bool(spec.sweep) + [f"seed-{seed}"] * bool(spec.seeds)
            members.append(SweepRun(trial, seed, "-".join(parts)))
        return members

    def members(self) -> list[SweepRun]:
        return [
            member for trial in range(len(self.trial_params)) for member in self.members_of(trial)
        ]

    def folder(self, member: SweepRun) -> RunFolder:
        return RunFolder(self._run.path / member.name)

    def score(self, member: SweepRun) -> float | None:
        run, sweep = self.folder(member), self.spec.sweep
        summary = [run, *run.phases()][-1].summary()
        return value_of(
            summary, *((sweep.metric, sweep.policy) if sweep else ("return_per_capita",))
        )
