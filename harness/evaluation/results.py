"""Turns the results of an evaluation's matches into scores, and stores them as they come."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, cast

from envs.meltingpot.bots.catalogue import NO_OP_BOT
from harness import redaction
from harness.evaluation.matches import game_differences
from harness.evaluation.records import Match, Result, Rules, Side
from harness.metrics import scores
from harness.metrics.records import CrossPlayRecord, ScenarioRecord, ScoreRecord
from harness.metrics.scores import FOCAL
from harness.reporting.setting import digest
from harness.spec.draft import Setting
from harness.spec.yaml_text import dotted
from harness.store import uploads
from harness.store.baselines import Baselines
from harness.store.evaluations import (
    EvaluationFiles,
    SideRecord,
    StoredEvaluation,
    describe_played,
    evaluations_of,
    read_evaluation,
)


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
        self._baseline_table: dict[str, object] | None = None
        self._matches_left = len(matches)
        self._is_stored = False
        # The same evaluation's other parts, and the scenarios that were played there.
        self._earlier: list[StoredEvaluation] = []
        self._taken_over: set[str] = set()

    def score_on(
        self, names: Sequence[str], skipped: Mapping[str, str], baselines: Baselines, table: str
    ) -> None:
        """Score the substrate whose scenarios these are. `skipped` says why some are not played."""
        listed = [name for name in names if scores.has_scale(name, baselines.get(name))]
        self.scored = listed or list(names)  # Tables are older than some scenarios.
        self.table = table if listed else ""
        self.baselines = baselines
        if listed:
            own = {name: baselines[name] for name in listed}
            self._baseline_table = {
                "name": table,
                "digest": digest(baselines, 16),
                "baselines": own,
            }
        for name, reason in skipped.items():
            self._add_scenario(scores.skipped(name, reason))

    def go_on(self, rules: Rules) -> None:
        """Take over the scenarios that other commands have played in the same way.

        Those stay in their folders, and only the rest is stored in this one. So commands that run
        at once never write the same file.
        """
        self._earlier = [e for e in evaluations_of(self.folders[0]) if self._is_same(e, rules)]
        known = [cast(ScenarioRecord, entry) for each in self._earlier for entry in each.entries]
        played = {entry["scenario"]: entry for entry in known if entry["episodes"]}
        self._taken_over = set(played)
        self.scenarios = [e for e in self.scenarios if e["scenario"] not in played]
        has_news = any(entry not in known for entry in self.scenarios)
        for entry in played.values():
            self._add_scenario(entry)
        self.matches = [match for match in self.matches if self._row_of(match) not in played]
        self._matches_left = len(self.matches)
        if has_news or not (self.matches or self._earlier):
            self._save(rules)
            self.upload()

    def _is_same(self, earlier: StoredEvaluation, rules: Rules) -> bool:
        """Return whether these weights played in this way there, with no less recorded."""
        data, header = earlier.data, self._header(rules)
        kept = ("checksum", "code", "game")
        played = [entry for entry in earlier.entries if entry["episodes"]]
        tables = (data.get("baseline_table") or {}, self._baseline_table or {})
        return (
            "scenarios" in data
            and not (rules.trajectories or (rules.video and not all("video" in e for e in played)))
            and all(data[key] == header[key] for key in header.keys() - {"sides"})
            and all(earlier.sides[0].get(key) == self.side_records[0].get(key) for key in kept)
            and tables[0].get("digest") == tables[1].get("digest")
            and all(entry["episodes"] == rules.episodes for entry in played)
        )

    def stored(self) -> list[StoredEvaluation]:
        """Return the evaluations that it has gone on from, and what it has stored itself."""
        own = [read_evaluation(self.files.storages[0])] if self._is_stored else []
        return [*self._earlier, *own]

    def _row_of(self, match: Match) -> str:
        return scores.row_name(match.name, self.changes)

    @property
    def entries(self) -> list[ScoreRecord]:
        """The scenarios or the cells, whichever it has."""
        return [*self.scenarios, *self.cells]

    @property
    def has_played(self) -> bool:
        """Whether any episode has been played and stored."""
        return any(entry["episodes"] for entry in self.entries)

    @property
    def score(self) -> float | str | None:
        """The substrate's score, or why there is none. None if no scenario was asked for."""
        return scores.substrate_score(self.scenarios, self.scored) if self.scored else None

    def add(self, result: Result) -> None:
        """Score a completed match, and store the scores, its episodes and its recordings."""
        match = result.match
        entry = scores.summarise(self._row_of(match), result.records)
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
        self._save(match.rules)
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

    def _header(self, rules: Rules) -> dict[str, object]:
        return {
            "weights": self.sides[0].record["weights"] or "latest",
            "greedy": rules.greedy,
            "seed": rules.seed,
            "max_length": rules.max_length,
            "settings": self._settings,
            "game_changes": self.changes,
            "sides": self.side_records,
        }

    def _save(self, rules: Rules) -> None:
        host, runs = self.sides[0].record, [side.label for side in self.sides]
        data = {"is_complete": not self._matches_left, **self._header(rules)}
        if self.kind == "cross_play":
            data |= {"runs": runs, "cross_play": self.cells}
        elif self.kind == "line_ups":
            data |= {"runs": runs, "env_steps": host["env_steps"], "line_ups": self.scenarios}
        else:
            is_scored = isinstance(self.score, float)
            capped = scores.capped_score(self.scenarios, self.scored) if is_scored else None
            data |= {
                "env_steps": host["env_steps"],
                "baseline_table": self._baseline_table,
                "substrate_scenarios": self.scored,
                "substrate_score": self.score if is_scored else None,
                "capped_substrate_score": capped,
                "scenarios": [e for e in self.scenarios if e["scenario"] not in self._taken_over],
            }
        self.files.write_results(data)
        self._is_stored = True


def _key_of(setting: str) -> str:
    return setting.partition("=")[0]
