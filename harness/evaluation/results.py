"""Turns an evaluation's episodes into scores, and stores them as they come."""

from typing import cast

from harness import redaction
from harness.evaluation.jobs import EvalJob, game_differences
from harness.evaluation.request import EvalRequest
from harness.evaluation.scheduler import TaskResult
from harness.evaluation.targets import EvalTarget
from harness.metrics import scores
from harness.metrics.records import CrossPlayRecord, ScenarioRecord, ScoreRecord
from harness.metrics.scores import FOCAL
from harness.spec.yaml_text import dotted
from harness.store import uploads
from harness.store.baselines import Baselines, table_name
from harness.store.evaluations import EvaluationFiles, Side, describe_played, weights_record
from harness.store.run_folder import RunFolder


class ResultWriter:
    """Collects one job's scores, and stores them after each task that is completed."""

    def __init__(self, request: EvalRequest, job: EvalJob, baselines: Baselines) -> None:
        self.job = job
        # A job has either scenarios or line-ups, or else the cells of a cross-play matrix.
        self.scenarios: list[ScenarioRecord] = []
        self.cells: list[CrossPlayRecord] = []
        self.files = EvaluationFiles(job.output_dirs)
        self._request = request
        self._baselines = baselines
        given = redaction.redact([{dotted(each.path): each.value} for each in request.settings])
        self._settings = [f"{key}={value}" for each in given for key, value in each.items()]
        self.sides = [_side(each, job.targets[0], request.weights) for each in job.targets]
        # How the game differs from the one that the run trained in.
        self.changes = sorted(filter(scores.changes_game, self._settings), key=_key_of)
        played = (describe_played(side, only_changes=True) for side in self.sides)
        self.changes += dict.fromkeys(phrase for phrases in played for phrase in phrases)
        self._tasks_left = len(job.tasks)
        # The scenarios that make the substrate's score. Tables are older than some scenarios.
        listed = [name for name in job.scenarios if scores.has_scale(name, baselines.get(name))]
        self.scored = listed or list(job.scenarios)
        self.table = table_name(request.baselines) if listed else ""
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
        return scores.substrate_score(self.scenarios, self.scored) if self.scored else None

    def add(self, result: TaskResult) -> None:
        """Score a completed task, and store the scores, its episodes and its video."""
        task, target = result.task, self.job.targets[0]
        entry = scores.summarise(scores.row_name(task.name, self.changes), result.records)
        labels = [self.job.targets[side].label for side in task.sides]
        where: dict[str, object] = {"scenario": entry["scenario"]}
        if result.video:
            entry["video"] = f"{task.name}.mp4"
            self.files.write(entry["video"], result.video)
        if result.decisions:
            entry["trajectories"] = f"{task.name}.parquet"
            result.decisions.write(self.files.storages, entry["trajectories"])
        if task.scenario and target.is_exploiter_of(task.scenario):
            entry["is_exploiter"] = True
        if task.players is not None:
            entry["partner"], entry["players"] = labels[1], task.players
            entry["partner_players"] = len(target.policy_set.plan.assignment) - task.players
        if self.job.kind == "cross_play":
            where = {"runs": labels}
            self._add_cells(entry, result, labels)
        else:
            self._add_scenario(entry)
        self._tasks_left -= 1
        self._save()
        self.files.add_episodes({**where, **record} for record in result.records)
        self.upload()

    def upload(self) -> None:
        """Send the files to object storage, if that is where the run is."""
        for storage in self.files.storages:
            uploads.upload(storage.root)

    def _add_scenario(self, entry: ScenarioRecord) -> None:
        baseline = self._baselines.get(entry["scenario"])
        entry = cast(ScenarioRecord, scores.with_baseline(entry, baseline))
        target = self.job.targets[0]
        if target.checkpoint is not None:
            entry["checkpoint"] = target.checkpoint
        self.scenarios.append({**entry, "run": target.label})
        self.scenarios.sort(key=lambda each: (len(each["scenario"]), each["scenario"]))

    def _add_cells(self, entry: ScenarioRecord, result: TaskResult, labels: list[str]) -> None:
        """Add a cell for each side, from the same episodes. The second side played as guests."""
        for side, label in enumerate(labels):
            rows = scores.per_capita(result.records, guests=side == 1)
            mean, error = scores.mean_and_error([row["return_per_capita"] for row in rows])
            wins = scores.wins(result.records, guests=side == 1) if len(labels) == 2 else []
            win_rate, win_error = scores.mean_and_error(wins)
            self.cells.append(
                {
                    "scenario": "cross-play",
                    "run": label,
                    "partner": labels[side - 1],
                    "episodes": len(rows),
                    FOCAL: mean,
                    "standard_error": error,
                    "win_rate": win_rate,
                    "win_rate_standard_error": win_error,
                    "social": entry["social"],
                    "cut_short": entry["cut_short"] if side == 0 else 0,
                }
            )
            if side == 0 and "trajectories" in entry:
                self.cells[-1]["trajectories"] = entry["trajectories"]

    def _save(self) -> None:
        request, target = self._request, self.job.targets[0]
        data: dict[str, object] = {
            "is_complete": not self._tasks_left,
            "weights": request.weights if target.checkpoint is None else str(target.checkpoint),
            "greedy": request.greedy,
            "seed": request.seed,
            "max_length": request.max_length,
            "settings": self._settings,
            "game_changes": self.changes,
            "sides": self.sides,
        }
        runs = [each.label for each in self.job.targets]
        if self.job.kind == "cross_play":
            data |= {"runs": runs, "cross_play": self.cells}
        elif self.job.kind == "line_ups":
            data |= {"runs": runs, "env_steps": target.env_steps, "line_ups": self.scenarios}
        else:
            score = self.score
            baselines = {name: self._baselines.get(name) for name in self.scored}
            table = {"name": self.table, "baselines": baselines}
            data |= {
                "env_steps": target.env_steps,
                "baseline_table": table if self.table else None,
                "substrate_scenarios": self.scored,
                "substrate_score": score if isinstance(score, float) else None,
                "scenarios": self.scenarios,
            }
        self.files.write_results(data)


def _key_of(setting: str) -> str:
    return setting.partition("=")[0]


def _side(target: EvalTarget, host: EvalTarget, weights: str) -> Side:
    """Return what identifies a target that plays in the game of `host`."""
    policies = target.policy_set.policies
    record: dict[str, object]
    if policies is None:
        record = {"env_steps": {}, **dict.fromkeys(["checksum", "weights", "place", "lesson"])}
    else:
        arrays = {name: policy.weights for name, policy in policies.items()}
        record = dict(weights_record(arrays, target.env_steps))
        # A partner has no checkpoint, and plays its latest weights beside the run's.
        which = "best" if weights == "best" else "latest"
        record["weights"] = which if target.checkpoint is None else str(target.checkpoint)
        record["place"] = "/".join(target.output_dir.parts[1:][-4:])
        record["lesson"] = RunFolder(target.output_dir).summary().get("lesson")
    record |= {
        "label": target.label,
        "run_id": target.run_id,
        "code": dict(target.code),
        "changed_code": list(target.changed_code),
        "game": target.game,
        "is_other_game": target.is_other_game,
        "game_differences": list(game_differences(host, target)),
    }
    return cast(Side, record)
