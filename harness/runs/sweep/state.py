"""A sweep's runs, and `trials.json`: each trial's settings, written before the trial starts."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from harness.metrics.episodes import value_of
from harness.planning.warm_start import parent_of_seed
from harness.spec import resolving
from harness.spec.draft import Setting
from harness.spec.model import Spec
from harness.spec.resolving import Phase
from harness.spec.sources import Source
from harness.store import formats
from harness.store.run_folder import TRIALS, RunFolder

# The values of one trial, by the spec's dotted key.
TrialParams = dict[str, Any]
# The keys that make a spec stand for several runs.
GROUP_KEYS = ("seeds", "substrates", "sweep")
_SUBSTRATE = "env.substrate"

# PBT gave the run `trial` the state of the run `from` after a generation, and new settings.
CopyRecord = TypedDict(
    "CopyRecord", {"generation": int, "trial": str, "from": str, "settings": TrialParams}
)


@dataclass(frozen=True)
class SweepRun:
    """One seed of one trial. `trial` is the trial's index, and `name` is the run's folder."""

    trial: int
    seed: int
    name: str


class SweepState:
    """The trials that a sweep has drawn so far, and the folders of their runs."""

    def __init__(self, folder: RunFolder, spec: Spec) -> None:
        self._folder = folder
        self.spec = spec
        stored = {}
        if folder.storage.exists(TRIALS):
            stored = formats.decode_json(folder.storage.read(TRIALS), folder.path / TRIALS)
        self.trial_params: list[TrialParams] = stored.get("trials", [])
        if not spec.sweep:  # Seeds alone are one trial that changes nothing.
            wanted = [{_SUBSTRATE: name} for name in spec.substrates or ()] or [{}]
            self.trial_params += [each for each in wanted if each not in self.trial_params]
        # A suite keeps the runs of an earlier command that had more seeds.
        begun = [run.path.name for run in folder.members()] if spec.substrates else []
        ends = [int(seed) + 1 for name in begun if (seed := name.rpartition("-")[2]).isdecimal()]
        self._seeds = range(spec.seed, max([spec.seed + (spec.seeds or 1), *ends]))
        # For PBT: the number of generations that have ended, and the copies made after them.
        self.generations: int = stored.get("generations", 0)
        self.copies: list[CopyRecord] = stored.get("copies", [])
        # For ASHA: the scores by which each run was judged, by its env steps at the time.
        self.rung_scores: dict[str, dict[str, float | None]] = stored.get("rung_scores", {})

    def save(self) -> None:
        """Write trials.json."""
        population = {"generations": self.generations, "copies": self.copies}
        data = {"trials": self.trial_params, **population, "rung_scores": self.rung_scores}
        self._folder.write_json(TRIALS, data)

    def runs_of(self, trial: int) -> list[SweepRun]:
        """Return a trial's runs, one for each seed."""
        spec = self.spec
        prefix = [f"trial-{trial:03d}"] if spec.sweep else [*self.trial_params[trial].values()]
        return [
            SweepRun(trial, seed, "-".join([*prefix, f"seed-{seed}"] if spec.seeds else prefix))
            for seed in self._seeds
        ]

    def runs(self) -> list[SweepRun]:
        """Return the runs of all trials so far: those that have begun, and those that are to."""
        runs = (run for trial in range(len(self.trial_params)) for run in self.runs_of(trial))
        return [run for run in runs if self.is_wanted(run) or self.folder(run).exists()]

    def is_wanted(self, run: SweepRun) -> bool:
        """Return False for a suite's run whose substrate or seed the spec has ceased to name."""
        spec = self.spec
        is_named = (
            not spec.substrates or self.trial_params[run.trial][_SUBSTRATE] in spec.substrates
        )
        return is_named and run.seed < spec.seed + (spec.seeds or 1)

    def folder(self, run: SweepRun) -> RunFolder:
        """Return a run's folder, which need not exist yet."""
        return RunFolder(self._folder.path / run.name)

    def summary(self, run: SweepRun) -> dict[str, Any]:
        """Return the summary of a run, or of its last phase."""
        folder = self.folder(run)
        return [folder, *folder.phases()][-1].summary()

    def score(self, run: SweepRun) -> float | None:
        """Return the sweep's metric over a run's final window, in whichever lesson it is."""
        if sweep := self.spec.sweep:
            return value_of(self.summary(run), sweep.metric, sweep.policy)
        return value_of(self.summary(run), "return_per_capita")


def stage_of(phases_begun: int, statistics: Mapping[str, Any]) -> str:
    """Return a key for a run's phase and lessons. A scheduler compares only runs that share it."""
    return json.dumps([phases_begun, statistics.get("lesson")], sort_keys=True)


def present_phase(run: RunFolder) -> tuple[RunFolder, int]:
    """Return the folder of a run's last phase to have begun, and the env steps of those before."""
    *earlier, last = run.phases() or [run]
    return last, sum(each.summary().get("env_steps", 0) for each in earlier)


def source_of(phases: Sequence[Phase], params: Mapping[str, Any], seed: int | None) -> Source:
    """Return the spec of a single run: the sweep's `phases`, with a trial's settings and a seed."""
    settings = [Setting.of(key, value, resolving.SWEPT) for key, value in params.items()]
    if seed is not None and "seed" not in params:
        settings.append(Setting(("seed",), seed, "seeds"))
    source = resolving.as_source(phases)
    for draft in source.drafts:
        draft.data = {key: draft.data[key] for key in draft.data if key not in GROUP_KEYS}
    drafts = resolving.applied(source, settings)
    for draft in drafts:
        if seed is not None and phases[0].spec.seeds and (parent := draft.get("init_from", "run")):
            draft.data["init_from"]["run"] = parent_of_seed(
                parent, seed, draft.get("env", "substrate")
            )
    return Source(drafts)
