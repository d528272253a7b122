"""Turns an evaluation's episodes into scores, and stores them as they come."""

from typing import cast

from harness.evaluation.jobs import EvalJob
from harness.evaluation.request import EvalRequest
from harness.evaluation.scheduler import TaskResult
from harness.metrics import scores
from harness.metrics.records import CrossPlayRecord, ScenarioRecord, ScoreRecord
from harness.metrics.scores import FOCAL
from harness.spec.yaml_text import dotted
from harness.store import uploads
from harness.store.baselines import Baselines
from harness.store.evaluations import EvaluationFiles


class ResultWriter:
    """Collects one job's scores, and stores them after each task that is completed."""

    def __init__(self, request: EvalRequest, job: EvalJob, baselines: Baselines) -> None:
        self.job = job
        # A job has either scenarios or the cells of a cross-play matrix.
        self.scenarios: list[ScenarioRecord] = []
        self.cells: list[CrossPlayRecord] = []
        self.files = EvaluationFiles(job.output_dirs)
        self._request = request
        self._baselines = baselines
        self._tasks_left = len(job.tasks)
        for name, reason in job.skipped.items():
            self._add_scenario(scores.skipped(name, reason))

    @property
    def entries(self) -> list[ScoreRecord]:
        """The scenarios or the cells, whichever the job has."""
        return [*self.scenarios, *self.cells]

    @property
    def has_played(self) -> bool:
        """Whether any episode has been played and stored."""
        return any(entry["episodes"] for entry in self.entries)

    @property
    def score(self) -> float | str | None:
        """The substrate's score, or why there is none. None if no scenario was asked for."""
        names = self.job.scenarios
        return scores.substrate_score(self.scenarios, names) if names else None

    def add(self, result: TaskResult) -> None:
        """Score a completed task, and store the scores, its episodes and its video."""
        name = result.task.name
        entry = scores.summarise(name, result.records)
        labels = [self.job.targets[side].label for side in result.task.sides]
        if self._request.cross_play:
            self._add_cells(entry, result, labels)
        else:
            if result.video:
                entry["video"] = f"{name}.mp4"
                self.files.write(entry["video"], result.video)
            self._add_scenario(entry)
        self._tasks_left -= 1
        self._save()
        where = {"runs": labels} if self._request.cross_play else {"scenario": name}
        self.files.add_episodes({**where, **record} for record in result.records)
        self.upload()

    def upload(self) -> None:
        """Send the files to object storage, if that is where the run is."""
        for storage in self.files.storages:
            uploads.upload(storage.root)

    def _add_scenario(self, entry: ScenarioRecord) -> None:
        baseline = self._baselines.get(entry["scenario"])
        entry = cast(ScenarioRecord, scores.with_baseline(entry, baseline))
        self.scenarios.append({**entry, "run": self.job.targets[0].label})
        self.scenarios.sort(key=lambda each: (len(each["scenario"]), each["scenario"]))

    def _add_cells(self, entry: ScenarioRecord, result: TaskResult, labels: list[str]) -> None:
        """Add a cell for each side, from the same episodes. The second side played as guests."""
        for side, label in enumerate(labels):
            rows = scores.per_capita(result.records, guests=side == 1)
            mean, error = scores.mean_and_error([row["return_per_capita"] for row in rows])
            self.cells.append(
                {
                    "scenario": "cross-play",
                    "run": label,
                    "partner": labels[side - 1],
                    "episodes": len(rows),
                    FOCAL: mean,
                    "standard_error": error,
                    "social": entry["social"],
                    "cut_short": entry["cut_short"] if side == 0 else 0,
                }
            )

    def _save(self) -> None:
        request = self._request
        data: dict[str, object] = {
            "is_complete": not self._tasks_left,
            "weights": request.weights,
            "greedy": request.greedy,
            "seed": request.seed,
            "settings": [f"{dotted(each.path)}={each.value}" for each in request.settings],
        }
        if request.cross_play:
            data |= {"runs": [each.label for each in self.job.targets], "cross_play": self.cells}
        else:
            score = self.score
            data |= {
                "env_steps": self.job.targets[0].env_steps,
                "substrate_scenarios": list(self.job.scenarios),
                "substrate_score": score if isinstance(score, float) else None,
                "scenarios": self.scenarios,
            }
        self.files.write_results(data)
