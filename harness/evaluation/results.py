"""Turns the results of an evaluation's matches into scores, and stores them as they come."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, cast

from envs.meltingpot.bots.catalogue import NO_OP_BOT
from harness import redaction
from harness.evaluation.matches import game_differences
from harness.evaluation.records import Match, Result, Side
from harness.metrics import scores
from harness.metrics.records import CrossPlayRecord, ScenarioRecord, ScoreRecord
from harness.metrics.scores import FOCAL
from harness.spec.draft import Setting
from harness.spec.yaml_text import dotted
from harness.store import uploads
from harness.store.baselines import Baselines
from harness.store.evaluations import EvaluationFiles, SideRecord, describe_played


class Evaluation:
    """One stored evaluation: of a run, of a run and its partner, or of several in cross-play."""

    def __init__(
        self,
        kind: Literal["scenarios", "line_ups", "cross_play"],
        sides: Sequence[Side],
        matches: Sequence[Match],
        folders: Sequence[Path],
        settings: Sequence[Setting],
    ) -> None:
        """It is stored in each of `folders`. `settings` are the user's `--set`."""
        self.kind = kind
        self.sides = sides
        self.matches = matches
        self.folders = folders
        self.files = EvaluationFiles(folders)
        # It has either scenarios or line-ups, or else the cells of a cross-play matrix.
        self.scenarios: list[ScenarioRecord] = []
        self.cells: list[CrossPlayRecord] = []
        self.side_records: list[SideRecord] = [
            {**side.record, "game_differences": list(game_differences(sides[0], side))}
            for side in sides
        ]
        given = redaction.redact([{dotted(each.path): each.value} for each in settings])
        self._settings = [f"{key}={value}" for each in given for key, value in each.items()]
        # How the game differs from the one that the run trained in.
        self.changes = sorted(filter(scores.changes_game, self._settings), key=_key_of)
        played = (describe_played(side.record, only_changes=True) for side in sides)
        self.changes += dict.fromkeys(phrase for phrases in played for phrase in phrases)
        # The scenarios that make the substrate's score, and the table that normalises them.
        self.scored: list[str] = []
        self.table = ""
        self.baselines: Baselines = {}
        self._matches_left = len(matches)

    def score_on(
        self, names: Sequence[str], skipped: Mapping[str, str], baselines: Baselines, table: str
    ) -> None:
        """Score the substrate whose scenarios these are. `skipped` says why some are not played."""
        listed = [name for name in names if scores.has_scale(name, baselines.get(name))]
        self.scored = listed or list(names)  # Tables are older than some scenarios.
        self.table = table if listed else ""
        self.baselines = baselines
        for name, reason in skipped.items():
            self._add_scenario(scores.skipped(name, reason))

    @property
    def entries(self) -> list[ScoreRecord]:
        """The scenarios or the cells, whichever it has."""
        return [*self.scenarios, *self.cells]

    @property
    def has_played(self) -> bool:
        """Whether any episode has been played and stored."""
        return self._matches_left < len(self.matches)

    @property
    def score(self) -> float | str | None:
        """The substrate's score, or why there is none. None if no scenario was asked for."""
        return scores.substrate_score(self.scenarios, self.scored) if self.scored else None

    def add(self, result: Result) -> None:
        """Score a completed match, and store the scores, its episodes and its recordings."""
        match = result.match
        entry = scores.summarise(scores.row_name(match.name, self.changes), result.records)
        labels = [side.label for side in match.sides]
        if result.video:
            entry["video"] = f"{match.name}.mp4"
            self.files.write(entry["video"], result.video)
        if result.decisions:
            entry["trajectories"] = f"{match.name}.parquet"
            result.decisions.write(self.files.storages, entry["trajectories"])
        if match.scenario and match.sides[0].met & {match.name, *match.scenario.bots} - {NO_OP_BOT}:
            entry["is_exploiter"] = True
        if match.players is not None:
            entry["partner"], entry["players"] = labels[1], match.players
            entry["partner_players"] = len(match.plan.assignment) - match.players
        where: dict[str, object] = {"scenario": entry["scenario"]}
        if self.kind == "cross_play":
            where = {"runs": labels}
            self._add_cells(entry, result, labels)
        else:
            self._add_scenario(entry)
        self._matches_left -= 1
        self._save()
        self.files.add_episodes({**where, **record} for record in result.records)
        self.upload()

    def upload(self) -> None:
        """Send the files to object storage, if that is where the run is."""
        for storage in self.files.storages:
            uploads.upload(storage.root)

    def _add_scenario(self, entry: ScenarioRecord) -> None:
        side, baseline = self.sides[0], self.baselines.get(entry["scenario"])
        entry = cast(ScenarioRecord, scores.with_baseline(entry, baseline))
        if side.checkpoint is not None:
            entry["checkpoint"] = side.checkpoint
        self.scenarios.append({**entry, "run": side.label})
        self.scenarios.sort(key=lambda each: (len(each["scenario"]), each["scenario"]))

    def _add_cells(self, entry: ScenarioRecord, result: Result, labels: list[str]) -> None:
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
        # Workers finish in any order.
        order = [side.label for side in self.sides]
        self.cells.sort(key=lambda c: sorted(map(order.index, [c["run"], c["partner"]])))

    def _save(self) -> None:
        rules, host = self.matches[0].rules, self.sides[0].record
        data: dict[str, object] = {
            "is_complete": not self._matches_left,
            "weights": host["weights"] or "latest",
            "greedy": rules.greedy,
            "seed": rules.seed,
            "max_length": rules.max_length,
            "settings": self._settings,
            "game_changes": self.changes,
            "sides": self.side_records,
        }
        runs = [side.label for side in self.sides]
        if self.kind == "cross_play":
            data |= {"runs": runs, "cross_play": self.cells}
        elif self.kind == "line_ups":
            data |= {"runs": runs, "env_steps": host["env_steps"], "line_ups": self.scenarios}
        else:
            score = self.score
            baselines = {name: self.baselines.get(name) for name in self.scored}
            table = {"name": self.table, "baselines": baselines}
            data |= {
                "env_steps": host["env_steps"],
                "baseline_table": table if self.table else None,
                "substrate_scenarios": self.scored,
                "substrate_score": score if isinstance(score, float) else None,
                "scenarios": self.scenarios,
            }
        self.files.write_results(data)


def _key_of(setting: str) -> str:
    return setting.partition("=")[0]
