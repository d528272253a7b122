"""A suite's table: each substrate's score and their means, beside those of DeepMind's methods."""

import dataclasses
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from envs.meltingpot.bots.catalogue import NO_OP_BOT
from envs.meltingpot.names import SUBSTRATES
from envs.meltingpot.scenarios import all_scenarios
from harness import redaction
from harness.metrics import scores, uncertainty
from harness.metrics.scores import EXPLOITER
from harness.metrics.uncertainty import MeanEstimate, Statistic
from harness.reporting import conditions, maths
from harness.reporting.arms import Arm
from harness.reporting.measurements import SCORE, SUBSTRATE, Measurement, measure
from harness.reporting.reading import Run
from harness.store import formats
from harness.store.run_folder import RunFolder
from harness.text import short_names

# The substrates on which `baseline` is tuned. Its scores on the others are held out.
TUNED = (
    "clean_up",
    "coins",
    "collaborative_cooking__cramped",
    "collaborative_cooking__ring",
    "commons_harvest__open",
    "coop_mining",
    "paintball__king_of_the_hill",
    "prisoners_dilemma_in_the_matrix__repeated",
    "running_with_scissors_in_the_matrix__repeated",
    "stag_hunt_in_the_matrix__repeated",
)
ALL, WITHOUT_IDLE = "all", "all, without idle scenarios"


class Row(TypedDict):
    """One suite's score on one `substrate`, or its mean over those that `mean_over` names."""

    suite: str
    substrate: str | None
    mean_over: str | None
    substrates: int
    scenarios: int
    # Those of them that have only idle bots.
    idle_scenarios: list[str]
    # The fewest and the most that any of its substrates has.
    seeds: int
    most_seeds: int
    # The fewest that any of its scenarios was played for.
    episodes: int
    # The most that any of its runs has trained for.
    env_steps: int
    agent_steps: int
    # With each scenario capped at 1, and the ends of its 95% interval over seeds.
    score: float
    low: float | None
    high: float | None
    uncapped_score: float
    # DeepMind's one method with the best mean. A substrate's row has that of all substrates.
    single_method: str | None
    single_method_score: float | None
    # DeepMind's best method for each substrate. Only a substrate's row can name it.
    best_method: str | None
    best_method_score: float | None
    exploiter_score: float | None
    # What a reader of its numbers must know, each as a phrase.
    notes: list[str]


class Unscored(TypedDict):
    """A substrate on which a suite has no score."""

    suite: str
    substrate: str
    cause: str
    remedy: str


@dataclass(frozen=True)
class SuiteTable:
    """The substrates' rows, then those of the means, and what is listed apart."""

    # The name of DeepMind's table, if anything has been scored with one.
    baselines: str | None
    statistic: Statistic
    rows: list[Row]
    unscored: list[Unscored]
    # Sentences on the whole table.
    notes: list[str]

    @property
    def suites(self) -> list[str]:
        """The names of the suites that have a score, with any unlike way of playing them."""
        return list(dict.fromkeys(row["suite"] for row in reversed(self.rows)))[::-1]

    def to_json(self) -> bytes:
        """Return it as a file, with the labels as they were typed."""
        data = dataclasses.asdict(self)
        for row in [*data["rows"], *data["unscored"]]:
            row["suite"] = maths.as_typed(row["suite"])
        return formats.encode_json(redaction.for_sharing(data))


@dataclass(frozen=True)
class _Scored:
    """The like runs of one suite on one substrate."""

    # By seed, and then by scenario.
    normalised: Mapping[Any, Mapping[str, float]]
    # One seed's entries, for their baselines.
    entries: Sequence[scores.ScenarioScores]
    notes: Sequence[str]
    members: Sequence[Measurement]


def table_of(
    given: Sequence[RunFolder], arms: Sequence[Arm], labels: Sequence[str], statistic: Statistic
) -> SuiteTable:
    """Return the table of these folders, whose runs are in `arms`. Equal labels join folders."""
    names = names_of(given, labels)
    table, arms, notes = _with_newest_table(arms)
    runs: dict[tuple[str, str], list[Run]] = {}
    for run in (run for arm in arms for run in arm.runs if substrate_of(run)):
        runs.setdefault((suite_of(run, names), substrate_of(run)), []).append(run)
    scored = _scored([m for m in measure(arms, ()).rows if m.scenario == SUBSTRATE], runs, names)
    columns = {suite: dict(sorted(own.items())) for (_, suite), own in scored.items()}
    shared = set.intersection(*map(set, columns.values())) if columns else set()
    if any(own.keys() - shared for own in columns.values()):
        notes.append("The means cover only the substrates on which every column has a score.")
    rows = [row for suite, own in columns.items() for row in _rows(suite, own, shared, statistic)]
    rows.sort(key=lambda row: (row["substrate"] is None, row["substrate"] or ""))
    for folder in given:
        for row in folder.summary().get("runs", []) if folder.is_suite() else []:
            runs.setdefault((names[folder.path], row["settings"]["env.substrate"]), [])
    has_score = {(name, substrate) for (name, _), own in scored.items() for substrate in own}
    unscored = [_unscored(*key, runs[key]) for key in sorted(runs) if key not in has_score]
    return SuiteTable(table, statistic, rows, unscored, notes)


def names_of(given: Sequence[RunFolder], labels: Sequence[str]) -> dict[Path, str]:
    """Return the name of each folder's column."""
    paths = [folder.path for folder in given]
    return dict(
        zip(paths, labels if len(labels) == len(paths) else short_names(paths), strict=True)
    )


def suite_of(run: Run, names: Mapping[Path, str]) -> str:
    """Return the name of the column that a run belongs in."""
    return names.get(run.folder.path.parent) or names[run.folder.path]


def substrate_of(run: Run) -> str:
    """Return the substrate of a run's last phase, or "" if it has none."""
    return str(run.setting.game_values.get("env.substrate", ""))


def has_only_idle_bots(scenario: str) -> bool:
    """Return whether no bot of a scenario does anything."""
    known = scenario.rpartition("_")[0] in SUBSTRATES and all_scenarios().get(scenario)
    return bool(known and known.bots == [NO_OP_BOT])


def _with_newest_table(arms: Sequence[Arm]) -> tuple[str | None, Sequence[Arm], list[str]]:
    """Return the table used last, the arms without scores by others, and a note on those."""

    def name_of(stored: Any) -> str | None:
        return (stored.data.get("baseline_table") or {}).get("name")

    made = [each for arm in arms for run in arm.runs for each in run.evaluations if name_of(each)]
    if not made:
        return None, arms, []
    newest = name_of(max(made, key=lambda each: each.data["made"]))
    if not (others := sorted({str(name_of(each)) for each in made} - {newest})):
        return newest, arms, []

    def kept(run: Run) -> Run:
        own = [each for each in run.evaluations if name_of(each) not in others]
        return dataclasses.replace(run, evaluations=own)

    arms = [dataclasses.replace(arm, runs=list(map(kept, arm.runs))) for arm in arms]
    return newest, arms, [f"Evaluations with the table {', '.join(others)} are left out."]


def _scored(
    measured: Sequence[Measurement],
    runs: Mapping[tuple[str, str], Sequence[Run]],
    names: Mapping[Path, str],
) -> dict[tuple[str, str], dict[str, _Scored]]:
    """Return the scores by (suite, column) and substrate. Each way of playing has a column."""
    sets: dict[tuple[str, conditions.Conditions], dict[str, dict[Any, list[Measurement]]]] = {}
    for each in (each for each in measured if each.is_newest):
        how = each.conditions
        way = conditions.Conditions(
            f"{'best' if how.is_of_best else 'latest'} weights", how.actions
        )
        column = sets.setdefault((suite_of(each.run, names), way), {})
        column.setdefault(substrate_of(each.run), {}).setdefault((each.arm, how), []).append(each)
    shared = conditions.shared_phrases([way for _, way in sets])
    order = list(names.values())
    return {
        (suite, conditions.distinguished(suite, way, shared)): {
            substrate: _pooled(list(own.values()), len(runs[suite, substrate]), shared)
            for substrate, own in sets[suite, way].items()
        }
        for suite, way in sorted(sets, key=lambda key: (order.index(key[0]), key[1]))
    }


def _pooled(sets: Sequence[Sequence[Measurement]], runs: int, shared: Sequence[str]) -> _Scored:
    """Return the scores of the largest set of like seeds. Finished ones come before all others."""
    members = max(
        sets, key=lambda s: (not s[0].run.standing, not s[0].conditions.is_outdated, len(s))
    )
    first, how = members[0], members[0].conditions
    notes = [first.run.standing, how.weights if how.is_outdated else ""]
    notes += [each for each in shared if not (how.is_outdated and each.endswith("weights"))]
    notes += [*first.arm.notes, *how.without("weights", "actions", "table").phrases]
    notes += [f"{len(members)} of its {runs} seeds"] if len(members) < runs else []
    normalised = {
        each.run.summary.get("seed"): {entry["scenario"]: entry[SCORE] for entry in each.entries}
        for each in members
    }
    return _Scored(normalised, first.entries, list(filter(None, notes)), members)


def _rows(
    suite: str, scored: Mapping[str, _Scored], shared: Collection[str], statistic: Statistic
) -> Iterator[Row]:
    """Yield a column's row for each substrate, and then its means over the `shared` ones."""
    every = {name: own for name, own in scored.items() if name in shared}
    idle = {e["scenario"] for own in every.values() for e in own.entries}
    idle = set(filter(has_only_idle_bots, idle))
    tuned = {name: own for name, own in every.items() if name in TUNED}
    groups = {ALL: every} if every else {}
    if idle and any(e["scenario"] not in idle for own in every.values() for e in own.entries):
        groups[WITHOUT_IDLE] = every
    if 0 < len(tuned) < len(every):
        groups |= {"tuned": tuned, "not tuned": {n: every[n] for n in every if n not in tuned}}
    means = [
        _row(suite, list(own.values()), statistic, idle if name == WITHOUT_IDLE else ())
        for name, own in groups.items()
    ]
    for name, own in scored.items():
        method = means[0]["single_method"] if means else None
        yield {**_row(suite, [own], statistic, (), method), "substrate": name}
    for name, row in zip(groups, means, strict=True):
        yield {**row, "mean_over": name, "best_method": None}


def _row(
    suite: str,
    scored: Sequence[_Scored],
    statistic: Statistic,
    left_out: Collection[str],
    method: str | None = None,
) -> Row:
    """Return the means over substrates, without some scenarios. `method` is the single method."""
    counted_in = [
        [e["scenario"] for e in s.entries if e["scenario"] not in left_out] for s in scored
    ]
    parts = [(own, names) for own, names in zip(scored, counted_in, strict=True) if names]

    def ours(cap: float) -> MeanEstimate:
        by_seed = [
            {
                seed: statistics.fmean(min(cap, v[n]) for n in names)
                for seed, v in own.normalised.items()
            }
            for own, names in parts
        ]
        return _over_seeds(by_seed, statistic)

    theirs = [scores.method_scores(own.entries, names) for own, names in parts]
    known = dict.fromkeys(name for each in theirs for name in each)
    # As in DeepMind's notebook, a method gets 0 where it has no result.
    methods = {name: statistics.fmean(each.get(name, 0) for each in theirs) for name in known}
    best = [scores.best_method(each) for each in theirs]
    method = method or scores.best_method(methods)
    capped, seeds = ours(1), [len(own.normalised) for own, _ in parts]
    notes = [own.notes for own, _ in parts]
    members = [each for own, _ in parts for each in own.members]
    summaries = [each.run.summary for each in members]
    return {
        "suite": suite,
        "substrate": None,
        "mean_over": None,
        "substrates": len(parts),
        "scenarios": sum(len(names) for _, names in parts),
        "idle_scenarios": [n for _, names in parts for n in names if has_only_idle_bots(n)],
        "seeds": min(seeds),
        "most_seeds": max(seeds),
        "episodes": min(entry["episodes"] for each in members for entry in each.entries),
        "env_steps": max(summary.get("env_steps", 0) for summary in summaries),
        "agent_steps": max(summary.get("agent_steps", 0) for summary in summaries),
        "score": capped["value"],
        "low": capped["low"],
        "high": capped["high"],
        "uncapped_score": ours(float("inf"))["value"],
        "single_method": method,
        "single_method_score": methods.get(method, 0) if method else None,
        "best_method": best[0],
        "best_method_score": statistics.fmean(
            t.get(b or "", 0) for t, b in zip(theirs, best, strict=True)
        ),
        "exploiter_score": methods.get(EXPLOITER),
        "notes": [
            note if all(note in own for own in notes) else f"in part: {note}"
            for note in dict.fromkeys(note for own in notes for note in own)
        ],
    }


def _over_seeds(substrates: Sequence[Mapping[Any, float]], statistic: Statistic) -> MeanEstimate:
    """Return the mean over substrates. It has an interval only if all have the same seeds."""
    seeds = substrates[0].keys()
    if all(own.keys() == seeds for own in substrates):
        values = [statistics.fmean(own[seed] for own in substrates) for seed in seeds]
    else:
        each = [uncertainty.estimate(list(own.values()), statistic) for own in substrates]
        values = [statistics.fmean(found["value"] for found in each)]
    return uncertainty.estimate(values, statistic)


def _unscored(suite: str, substrate: str, runs: Sequence[Run]) -> Unscored:
    """Return why none of a substrate's runs has a score."""
    stored = [e for run in runs for e in run.evaluations if e.data.get("substrate_scenarios")]
    last = max(stored, key=lambda each: each.data["made"], default=None)
    cause, remedy = "not evaluated", "Give the suite's folder to `evaluate`."
    if last and not last.data["baseline_table"]:
        cause, remedy = (
            "no baselines",
            "Evaluate with a table that has DeepMind's results for them.",
        )
    elif last:
        entries = [e for e in last.entries if e["scenario"] in last.data["substrate_scenarios"]]
        cause = "not evaluated in full"
        if reasons := [entry["skipped"] for entry in entries if "skipped" in entry]:
            cause = "bots are missing" if "--bots" in reasons[0] else "scenarios cannot be played"
            remedy = reasons[0]
        elif any(entry["cut_short"] for entry in entries):
            cause, remedy = "episodes were cut off", "Raise --max-length."
    elif not any(run.saved_weights for run in runs):
        has_failed = any(run.summary.get("status") == "failed" for run in runs)
        cause, remedy = "training failed" if has_failed else "not trained", "Resume the suite."
    return {"suite": suite, "substrate": substrate, "cause": cause, "remedy": remedy}
