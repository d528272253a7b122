"""The one table of all that was measured, from which every statistic over seeds is taken."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.metrics import scores, uncertainty
from harness.metrics.scores import FOCAL, ScenarioScores
from harness.metrics.uncertainty import MeanEstimate, Statistic
from harness.reporting import conditions
from harness.reporting.arms import Arm
from harness.reporting.conditions import Conditions
from harness.reporting.measures import EVALUATION, read_metric
from harness.reporting.reading import Run
from harness.spec.blocks.criteria import SOCIAL, SOCIAL_MEASURES
from harness.store.evaluations import StoredEvaluation, describe_cut

# In place of a scenario: the end of training, and all of a substrate's scenarios together.
TRAINING, SUBSTRATE = "training", "substrate"
RETURN, SCORE = "return_per_capita", "normalised_score"
USUAL_METRICS = (RETURN, *(SOCIAL + name for name in SOCIAL_MEASURES))


@dataclass(eq=False)
class BaselineTable:
    """What the evaluations have stored of one table of baselines, for one substrate."""

    name: str
    # The scenarios that make the substrate's score.
    scenarios: list[str]
    baselines: dict[str, Any]

    def is_same(self, other: "BaselineTable") -> bool:
        """Return whether two tables give the same scores, whatever their files are called."""
        both = self.baselines.keys() & other.baselines.keys()
        return self.scenarios == other.scenarios and all(
            self.baselines[name][end] == other.baselines[name][end]
            for name in both
            for end in ("lowest", "highest")
        )


@dataclass(frozen=True, eq=False)
class Measurement:
    """One number of one run."""

    arm: Arm
    run: Run
    scenario: str
    metric: str
    conditions: Conditions
    value: float
    # Over its episodes.
    standard_error: float | None = None
    episodes: int | None = None
    # How far the weights had been trained.
    env_steps: int = 0
    # False for earlier weights, if later ones were measured in the same way.
    is_newest: bool = True
    # The entries of evaluations that it comes from, and the table that normalised them.
    entries: Sequence[ScenarioScores] = ()
    table: BaselineTable | None = None

    def as_row(self) -> dict[str, Any]:
        """Return its cells in a table, other than those that say whose it is."""
        keys = ("scenario", "metric", "value", "standard_error", "episodes", "env_steps")
        return {key: getattr(self, key) for key in keys} | {"conditions": str(self.conditions)}


@dataclass(frozen=True)
class Pooled:
    """The measurements of one arm that are alike, and their statistic."""

    arm: Arm
    scenario: str
    metric: str
    conditions: Conditions
    members: Sequence[Measurement]
    estimate: MeanEstimate


@dataclass
class Measurements:
    """All the measurements of some arms."""

    rows: list[Measurement] = field(default_factory=list)
    # Why a run that was played in scenarios has no score for the substrate.
    unscored: dict[str, None] = field(default_factory=dict)

    def pooled(self, statistic: Statistic, with_outdated: bool = False) -> list[Pooled]:
        """Return the statistic of each set of like measurements. A run is in a set at most once."""
        sets: dict[tuple[Arm, str, str, Conditions], list[Measurement]] = {}
        for row in self.rows:
            if row.is_newest or with_outdated:
                sets.setdefault((row.arm, row.scenario, row.metric, row.conditions), []).append(row)
        return [
            Pooled(*key, members, uncertainty.estimate([m.value for m in members], statistic))
            for key, members in sets.items()
        ]


@dataclass(frozen=True)
class _Played:
    """One entry of an evaluation."""

    entry: ScenarioScores
    conditions: Conditions
    stored: StoredEvaluation

    @property
    def env_steps(self) -> int:
        return max(self.stored.sides[0]["env_steps"].values(), default=0)


def measure(arms: Sequence[Arm], metrics: Sequence[str] = USUAL_METRICS) -> Measurements:
    """Return the arms' measurements: these metrics at the end of training, and all evaluations."""
    found = Measurements()
    tables = _tables(each for arm in arms for run in arm.runs for each in run.evaluations)
    for arm in arms:
        for run, played in _with_limits({run: _fullest(run) for run in arm.runs}).items():
            found.rows += _of_training(arm, run, metrics)
            rows = [row for each in played for row in _of_entry(arm, run, each)]
            for table in filter(None, dict.fromkeys(tables.get(e.folder) for e in run.evaluations)):
                rows += _normalised(arm, run, played, table, found.unscored)
            asked = [each for e in run.evaluations if (each := e.data.get("substrate_scenarios"))]
            if asked and not any(each.table for each in rows):
                entries = [{**each.entry, SCORE: None} for each in played]
                found.unscored[str(scores.substrate_score(entries, asked[-1]))] = None
            found.rows += [dataclasses.replace(r, is_newest=_is_newest(r, rows)) for r in rows]
    return found


def _of_training(arm: Arm, run: Run, metrics: Sequence[str]) -> Iterator[Measurement]:
    """Yield the final means. What a summary never has, such as a loss, is the last one logged."""
    start = [0, *run.phase_starts][-1]
    lines = [line for line in run.lines if line["env_steps"] > start]
    env_steps = start + run.statistics.get("env_steps", 0)
    for metric in metrics:
        how = conditions.of_training(run)
        if metric.startswith(EVALUATION):
            during = conditions.of_periodic(run, metric.removeprefix(EVALUATION))
            how = dataclasses.replace(during, weights=how.weights, game=how.game)
        sources = [run.statistics] if metric in USUAL_METRICS else [run.statistics, *lines[::-1]]
        values = (read_metric(metric, source) for source in sources)
        if (value := next((each for each in values if each is not None), None)) is not None:
            known = run.statistics if metric == RETURN else {}
            error, episodes = known.get("return_standard_error"), known.get("return_episodes")
            yield Measurement(arm, run, TRAINING, metric, how, value, error, episodes, env_steps)


def _fullest(run: Run) -> list[_Played]:
    """Return, for each scenario and way of playing, the entry with the most complete episodes.

    So a short evaluation, made for its video, does not replace a full one.
    """
    played = [
        _Played(entry, conditions.of_evaluation(run, stored, entry), stored)
        for stored in run.evaluations
        for entry in stored.entries
        if entry["episodes"] and entry[FOCAL] is not None
    ]
    played.sort(key=lambda each: conditions.size_of([each.entry]))
    fullest = {(p.entry["scenario"], p.conditions.without("cut", "exploiter")): p for p in played}
    return [fullest[key] for key in sorted(fullest, key=lambda key: (len(key[0]), *key))]


def _with_limits(played: Mapping[Run, list[_Played]]) -> dict[Run, list[_Played]]:
    """Mark each entry with its limit on episodes, if that limit cut off any seed's.

    A seed whose episodes all ended in time was measured like the others, and belongs with them.
    """
    cut = {(p.entry["scenario"], p.conditions) for own in played.values() for p in own}

    def marked(each: _Played) -> _Played:
        limit = each.stored.data["max_length"]
        how = dataclasses.replace(each.conditions, cut=describe_cut(limit))
        is_cut = limit is not None and (each.entry["scenario"], how) in cut
        return dataclasses.replace(each, conditions=how) if is_cut else each

    return {run: list(map(marked, own)) for run, own in played.items()}


def _of_entry(arm: Arm, run: Run, played: _Played) -> Iterator[Measurement]:
    entry = played.entry
    values = {RETURN: entry[FOCAL]} | {SOCIAL + k: v for k, v in entry["social"].items()}
    for metric, value in values.items():
        if value is not None:
            error = entry["standard_error"] if metric == RETURN else None
            where = (arm, run, entry["scenario"], metric, played.conditions)
            yield Measurement(
                *where, value, error, entry["episodes"], played.env_steps, entries=[entry]
            )


def _normalised(
    arm: Arm, run: Run, played: Sequence[_Played], table: BaselineTable, unscored: dict[str, None]
) -> Iterator[Measurement]:
    """Yield the scores on one table's scale: each scenario's, and the substrate's."""
    by_players: dict[Conditions, list[Measurement]] = {}
    for each in (each for each in played if each.entry["scenario"] in table.scenarios):
        name = each.entry["scenario"]
        entry = scores.with_baseline(each.entry, table.baselines.get(name))
        if entry[SCORE] is not None:
            how = dataclasses.replace(each.conditions, table=f"table {table.name}")
            numbers = (entry[SCORE], entry["normalised_standard_error"], entry["episodes"])
            row = Measurement(
                arm, run, name, SCORE, how, *numbers, each.env_steps, entries=[entry], table=table
            )
            by_players.setdefault(how.without("cut", "exploiter"), []).append(row)
            yield row
    for how, rows in by_players.items():
        entries = [row.entries[0] for row in rows]
        score = scores.substrate_score(entries, table.scenarios)
        if isinstance(score, str):
            unscored[score] = None
            continue
        exploited = sum(bool(row.conditions.exploiter) for row in rows)
        yield dataclasses.replace(
            rows[0],
            scenario=SUBSTRATE,
            conditions=dataclasses.replace(
                how,
                exploiter=f"exploiter in {exploited} of the scenarios" if exploited else "",
                table=scores.describe_scale(table.scenarios, table.name),
            ),
            value=score,
            standard_error=scores.substrate_error(entries, table.scenarios),
            episodes=sum(entry["episodes"] for entry in entries),
            entries=entries,
        )


def _is_newest(row: Measurement, rows: Sequence[Measurement]) -> bool:
    def kind(each: Measurement) -> tuple[Any, ...]:
        how = each.conditions
        return each.scenario, each.metric, how.actions, how.table, how.is_of_best

    return not row.conditions.is_outdated or not any(
        kind(other) == kind(row)
        and (not other.conditions.is_outdated or other.env_steps > row.env_steps)
        for other in rows
    )


def _tables(evaluations: Iterable[StoredEvaluation]) -> dict[Path, BaselineTable]:
    """Return the table of each evaluation that had one, by its folder. Each has its own name."""
    distinct: list[BaselineTable] = []
    found = {}
    for stored in evaluations:
        if not (record := stored.data.get("baseline_table")):
            continue
        known = record["baselines"]
        listed = stored.data["substrate_scenarios"]
        names = [n for n in listed if n not in known or scores.has_scale(n, known[n])]
        if not names:
            continue
        new = BaselineTable(record["name"] or "", names, dict(known))
        if not (table := next((each for each in distinct if each.is_same(new)), None)):
            distinct.append(table := new)
        table.name = table.name or new.name
        table.baselines |= new.baselines
        found[stored.folder] = table
    taken: list[tuple[str, str]] = []
    for table in distinct:
        taken.append(key := (table.name, table.scenarios[0].rpartition("_")[0]))
        count = taken.count(key)
        table.name = (table.name or "without a name") + (f" no. {count}" if count > 1 else "")
    return found
