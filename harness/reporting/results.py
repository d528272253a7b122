"""Runs as pandas DataFrames, each with a row for one thing and a column for each measure."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import pandas as pd

from harness.errors import InputError
from harness.metrics import uncertainty
from harness.metrics.uncertainty import Statistic
from harness.reporting import conditions, cross_play, suite
from harness.reporting.arms import read_study
from harness.reporting.measurements import Measurements, Pooled, measure
from harness.reporting.measures import flat_items
from harness.reporting.reading import Run
from harness.reporting.setting import unlike_keys
from harness.store import run_folder
from harness.store.evaluations import SideRecord, StoredEvaluation, evaluations_of
from harness.store.run_folder import RunFolder

Row = dict[str, Any]

_FROM_SUMMARY = ("status", "stop_reason", "env_steps", "agent_steps", "episodes", "seconds")
_NOT_COLUMNS = ("run", "baselines", "policies")
_FINAL = (
    *("return_per_capita", "return_standard_error", "return_episodes"),
    *("total_return", "shaped_return_per_capita", "length"),
)


class Results:
    """The tables of some runs. Each is read when it is first used.

    Every table begins with the columns `run`, `setting` and `seed`, and then has one for each key
    of the spec that differs between the runs.
    """

    def __init__(
        self, given: Sequence[RunFolder], statistic: Statistic, labels: Sequence[str] = ()
    ) -> None:
        self._arms = arms = read_study(given, labels).arms
        self._labels = labels
        self._statistic = statistic
        self._given = given
        self._runs = [run for arm in arms for run in arm.runs]
        settings = [{k: _cell(v) for k, v in run.setting.values.items()} for run in self._runs]
        # The keys of the spec that differ, which are columns of every table.
        self.settings = unlike_keys(settings)
        labels = [arm.label for arm in arms for _ in arm.runs]
        self._identities = {
            run.label: {
                "run": run.label,
                "setting": label,
                "seed": run.summary.get("seed"),
                **{key: own.get(key) for key in self.settings},
            }
            for run, label, own in zip(self._runs, labels, settings, strict=True)
        }

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row for each run: how it ended, and its final means."""

        def row(run: Run) -> Row:
            final = {key: run.statistics.get(key) for key in _FINAL}
            groups = {key: run.statistics.get(key, {}) for key in ("social", "behaviour")}
            facts = {key: run.summary.get(key) for key in _FROM_SUMMARY}
            facts["conditions"] = str(conditions.of_training(run))
            return {"path": str(run.folder.path), **facts, **final, **groups}

        return self._table((run, row(run)) for run in self._runs)

    @cached_property
    def measurements(self) -> pd.DataFrame:
        """A row for each number that a report takes from a run, with how it was measured."""
        return self._table((each.run, each.as_row()) for each in self._measured.rows)

    @cached_property
    def estimates(self) -> pd.DataFrame:
        """A row for each statistic over seeds that a report has, with its 95% interval."""

        def row(pooled: Pooled) -> Row:
            what = {"scenario": pooled.scenario, "metric": pooled.metric}
            return {**what, "conditions": str(pooled.conditions), **pooled.estimate}

        rows = ((p.arm.runs[0], row(p)) for p in self._measured.pooled(self._statistic))
        return self._table(rows).drop(columns=["run", "seed"])

    @cached_property
    def cross_play(self) -> pd.DataFrame:
        """A row for each setting and kind of `partners`, with the return's statistic over seeds."""
        found = cross_play.by_method(cross_play.matrices(self._given, self._arms), self._statistic)
        rows = (
            (p.arm.runs[0], {"partners": p.scenario, "conditions": str(p.conditions), **p.estimate})
            for p in sorted(found, key=lambda each: self._arms.index(each.arm))
        )
        return self._table(rows).drop(columns=["run", "seed"])

    @cached_property
    def suite(self) -> pd.DataFrame:
        """A row for each substrate's score and for each mean. `cause` says why one has none."""
        table = suite.table_of(self._given, self._arms, self._labels, self._statistic)
        columns = [*suite.Row.__annotations__, "cause"]
        return pd.DataFrame([*table.rows, *table.unscored], columns=columns)

    @cached_property
    def _measured(self) -> Measurements:
        return measure(self._arms)

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """A row for each update, with all that metrics.jsonl has."""
        return self._table(self._log(run_folder.METRICS))

    @cached_property
    def episodes(self) -> pd.DataFrame:
        """A row for each episode of training."""
        rows = self._log(run_folder.EPISODES)
        return self._table((run, _without_agents(record)) for run, record in rows)

    @cached_property
    def agents(self) -> pd.DataFrame:
        """A row for each agent in each episode of training."""
        keys = ("phase", "episode", "env_steps", "stands_for")
        return self._table(
            (run, {key: record[key] for key in keys if key in record} | agent)
            for run, record in self._log(run_folder.EPISODES)
            for agent in _agents(record)
        )

    @cached_property
    def evaluations(self) -> pd.DataFrame:
        """A row for each scenario, line-up or cross-play pair that `evaluate` has played."""
        return self._table(
            (run, self._conditions(run, stored, entry) | _without(_NOT_COLUMNS, entry))
            for run, stored, entry in self._entries()
        )

    @cached_property
    def trajectories(self) -> pd.DataFrame:
        """A row for each decision that `evaluate --trajectories` has recorded."""
        parts = []
        for run, stored, entry in self._entries():
            if name := entry.get("trajectories"):
                part = pd.read_parquet(stored.folder / os.path.basename(name))  # noqa: PTH119
                where = {"evaluation": stored.folder.name, "scenario": entry["scenario"]}
                where |= {key: entry[key] for key in ("partner", "players") if key in entry}
                leading = self._identities[run.label] | where
                parts.append(pd.concat([pd.DataFrame(leading, part.index), part], axis=1))
        if not parts:
            raise InputError(
                "These runs have no trajectories. `evaluate --trajectories` stores them."
            )
        return _with_zero_counts(pd.concat(parts, ignore_index=True), "event/")

    def _log(self, name: str) -> Iterator[tuple[Run, Row]]:
        """Yield a log's records, with env steps and episodes counted through all phases."""
        for run in self._runs:
            before = earlier = 0
            for phase in run.folder.phases() or [run.folder]:
                label = None if phase is run.folder else phase.path.name.partition("-")[2]
                episode = -1
                for record in phase.records(name):
                    place: Row = {"phase": label}
                    if name == run_folder.EPISODES:
                        # A sample has the episodes whose numbers are multiples of its stride.
                        stride = record.get("stands_for", 1)
                        episode = (episode // stride + 1) * stride
                        place["episode"] = earlier + episode
                    yield run, place | record | {"env_steps": before + record["env_steps"]}
                summary = phase.summary()
                before += summary.get("env_steps", 0)
                earlier += max(episode + 1, summary.get("episodes", 0))

    def _entries(self) -> Iterator[tuple[Run, StoredEvaluation, Row]]:
        """Yield every entry that was played. One of cross-play belongs to the run it scores."""
        seen = set()
        shared = [each for folder in self._given for each in evaluations_of(folder.path)]
        partners = conditions.partner_names(
            [each for run in self._runs for each in run.evaluations]
        )
        for run in self._runs:
            for stored in [*run.evaluations, *shared]:
                if (key := (run.label, stored.folder.name)) in seen:
                    continue
                seen.add(key)
                cells = stored.data.get("cross_play", [])
                sides = self._sides_of(run, stored) if cells else []
                entries = [e for e in cells if e["run"] in [side["label"] for side in sides]]
                if stored in run.evaluations:
                    partner = {"partner": partners.get(stored.folder)}
                    line_ups = [each | partner for each in stored.data.get("line_ups", [])]
                    entries += [*stored.entries, *line_ups]
                yield from ((run, stored, entry) for entry in entries if entry["episodes"])

    def _sides_of(self, run: Run, stored: StoredEvaluation) -> list[SideRecord]:
        return [side for side in stored.sides if conditions.run_of(side, stored, self._runs) is run]

    def _conditions(self, run: Run, stored: StoredEvaluation, entry: Row) -> Row:
        data = stored.data
        if "cross_play" in data:
            how, side = conditions.of_cross_play(stored, self._runs), self._sides_of(run, stored)[0]
        else:
            how, side = conditions.of_evaluation(run, stored, entry), stored.sides[0]
        return {
            "evaluation": stored.folder.name,
            "conditions": str(how),
            "weights": data["weights"],
            "greedy": data["greedy"],
            "env_steps": max(side["env_steps"].values(), default=None),
            "game_changes": ", ".join(data["game_changes"]),
            "baseline_table": (data.get("baseline_table") or {}).get("name"),
            "substrate_score": data.get("substrate_score"),
        }

    def _table(self, rows: Iterable[tuple[Run, Mapping[str, Any]]]) -> pd.DataFrame:
        records = []
        for run, row in rows:
            identity = self._identities[run.label]
            # An episode's `seed` is its own.
            own = {f"episode_{k}" if k in identity else k: v for k, v in flat_items(row)}
            records.append(identity | own)
        table = pd.DataFrame(records) if records else pd.DataFrame(columns=self._leading_columns())
        if "phase" in table and table["phase"].isna().all():
            table = table.drop(columns="phase")
        if "stands_for" in table:  # A weighted mean would drop the rows that lack it.
            table["stands_for"] = table["stands_for"].fillna(1).astype(int)
        return _with_zero_counts(table, "behaviour/")

    def _leading_columns(self) -> list[str]:
        return ["run", "setting", "seed", *self.settings]


def load_results(
    *paths: str | os.PathLike[str], statistic: Statistic = "mean", labels: Sequence[str] = ()
) -> Results:
    """Return the tables of these runs. A path is a run, a folder of seeds or trials, or a URL.

    `statistic` is the one over seeds: "mean", or "iqm" for the interquartile mean. `labels` name
    the paths or their settings, as `report --label` does.
    """
    if isinstance(labels, str) or not all(isinstance(label, str) for label in labels):
        raise InputError("`labels` must be a list with a text for each path, or for each setting.")
    if statistic not in list(uncertainty.NAMES):
        raise InputError(f"`statistic` must be mean or iqm, not {statistic!r}.")
    if not paths:
        raise InputError("load_results needs a run's folder, such as results/clean_up/first.")
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise InputError("load_results takes each path as an argument. Write `*paths`.")
    runs = (run_folder.open_run(os.fspath(path)) for path in paths)
    return Results(list({run.path: run for run in runs}.values()), statistic, labels)


def _cell(value: Any) -> Any:
    """Return a setting as a value that rows can be grouped by."""
    return json.dumps(value) if isinstance(value, list | dict) else value


def _without_agents(record: Row) -> Row:
    """Return an episode's record with its learners' mean behaviour in place of its agents."""
    learners = [each for each in record["agents"].values() if not each.get("guest")]
    names = sorted({name for each in learners for name in each["behaviour"]})
    means = {n: sum(e["behaviour"].get(n, 0) for e in learners) / len(learners) for n in names}
    return {key: value for key, value in record.items() if key != "agents"} | {"behaviour": means}


def _agents(record: Row) -> Iterator[Row]:
    for agent, values in record["agents"].items():
        yield {"agent": agent, "guest": False, **values}


def _without(keys: Sequence[str], entry: Row) -> Row:
    return {key: value for key, value in entry.items() if key not in keys}


def _with_zero_counts(table: pd.DataFrame, prefix: str) -> pd.DataFrame:
    """Return the table with 0 for each event that a row lacks, unless that row has no episode."""
    counts = [name for name in table.columns if name.startswith(prefix)]
    has_ended = table["length"].notna() if "length" in table else slice(None)
    table.loc[has_ended, counts] = table.loc[has_ended, counts].fillna(0)
    return table
