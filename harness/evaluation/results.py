"""Turns an event's results into entries, and stores them as they come."""

from typing import Any

from harness.evaluation.jobs import EvalJob
from harness.evaluation.request import EvalRequest
from harness.evaluation.scheduler import TaskResult
from harness.metrics import scores
from harness.metrics.scores import FOCAL, ScenarioScores
from harness.spec.yaml_text import dotted
from harness.store import uploads
from harness.store.baselines import Baselines
from harness.store.evaluations import EvaluationFiles


class ResultWriter:
    def __init__(self, request: EvalRequest, job: EvalJob, baselines: Baselines) -> None:
        self.job = job
        self.entries: list[ScenarioScores] = []
        self.files = EvaluationFiles(job.output_dirs)
        self._request = request
        self._baselines = baselines
        self._tasks_left = len(job.tasks)
        for name, reason in job.skipped.items():
            self._add_entry(scores.skipped(name, reason))

    @property
    def score(self) -> float | str | None:
        """The substrate's, or why there is none."""
        names = self.job.scenarios
        return scores.substrate_score(self.entries, names) if names else None

    def add(self, result: TaskResult) -> None:
        name, labels = result.task.name, [target.label for target in self.job.targets]
        entry, sides = (
            scores.summarise(name, result.records),
            [labels[i] for i in result.task.sides],
        )
        if self._request.cross_play:
            self._add_cells(entry, result, sides)
        else:
            if result.video:
                entry["video"] = f"{name}.mp4"
                self.files.write(entry["video"], result.video)
            self._add_entry(entry)
        self._tasks_left -= 1
        self._save()
        where = {"runs": sides} if self._request.cross_play else {"scenario": name}
        self.files.add_episodes({**where, **record} for record in result.records)
        self.upload()

    def upload(self) -> None:
        for storage in self.files.storages:
            uploads.upload(storage.root)

    def _add_entry(self, entry: ScenarioScores) -> None:
        entry = scores.with_baseline(entry, self._baselines.get(entry["scenario"]))
        self.entries.append({**entry, "run": self.job.targets[0].label})
        self.entries.sort(key=lambda each: (len(each["scenario"]), each["scenario"]))

    def _add_cells(self, entry: ScenarioScores, result: TaskResult, sides: list[str]) -> None:
        """The same episodes give both runs' scores."""
        for is_second, run in enumerate(sides):
            rows = scores.per_capita(result.records, guests=bool(is_second))
            mean, error = scores.mean_and_error([row["return_per_capita"] for row in rows])
            cell = {"scenario": "cross-play", "run": run, "partner": sides[is_second - 1]}
            numbers = {"episodes": len(rows), FOCAL: mean, "standard_error": error}
            cut_short = 0 if is_second else entry["cut_short"]
            self.entries.append(
                {**cell, **numbers, "social": entry["social"], "cut_short": cut_short}
            )

    def _save(self) -> None:
        request, job, score = self._request, self.job, self.score
        data: dict[str, Any] = {
            "is_complete": not self._tasks_left,
            **{key: getattr(request, key) for key in ("weights", "greedy", "seed")},
            "settings": [f"{dotted(each.path)}={each.value}" for each in request.settings],
        }
        if request.cross_play:
            data |= {"runs": [each.label for each in job.targets], "cross_play": self.entries}
        else:
            data |= {
                "env_steps": job.targets[0].env_steps,
                "substrate_scenarios": list(job.scenarios),
                "substrate_score": score if isinstance(score, float) else None,
                "scenarios": self.entries,
            }
        self.files.write_results(data)
