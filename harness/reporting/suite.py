"""A suite's table: each substrate's score and their means, beside those of DeepMind's methods."""

import dataclasses
import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from harness import redaction
from harness.metrics import scores, uncertainty
from harness.metrics.scores import EXPLOITER
from harness.metrics.uncertainty import MeanEstimate, Statistic
from harness.reporting import maths, suite_scores
from harness.reporting.arms import Arm
from harness.reporting.measurements import SCORE
from harness.reporting.suite_scores import Scored, Unscored, has_only_idle_bots
from harness.store import formats
from harness.store.run_folder import RunFolder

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
ALL, WITHOUT_IDLE, FIRST_SEED = "all", "all, without idle scenarios", "all, first seed"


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


@dataclass(frozen=True)
class SuiteTable:
    """The substrates' rows, then those of the means, and what is listed apart."""

    # The name of DeepMind's table, if anything has been scored with one.
    baselines: str | None
    statistic: Statistic
    # The names of the suites that have a score, with any unlike way of playing them.
    suites: list[str]
    rows: list[Row]
    unscored: list[Unscored]
    # Sentences on the whole table, without their full stops.
    notes: list[str]

    def to_json(self) -> bytes:
        """Return it as a file, with the labels as they were typed."""
        data = dataclasses.asdict(self)
        for row in [*data["rows"], *data["unscored"]]:
            row["suite"] = maths.as_typed(row["suite"])
        data |= {key: list(map(maths.as_typed, data[key])) for key in ("suites", "notes")}
        return formats.encode_json(redaction.for_sharing(data))


def table_of(
    given: Sequence[RunFolder], arms: Sequence[Arm], labels: Sequence[str], statistic: Statistic
) -> SuiteTable:
    """Return the table of these folders, whose runs are in `arms`. Equal labels join folders."""
    baselines, arms, others = suite_scores.with_one_table(arms)
    columns, unscored = suite_scores.columns_of(given, arms, labels)
    means: list[Row] = [
        {**_row(suite, scored, statistic, name == WITHOUT_IDLE), "mean_over": name}
        for name, suite, scored in _means(columns)
    ]
    rows: list[Row] = [
        {**_row(suite, [own], statistic, method=means[0]["single_method"]), "substrate": name}
        for suite, column in columns.items()
        for name, own in column.items()
    ]
    rows.sort(key=lambda row: str(row["substrate"]))
    notes = [f"Evaluations with another table ({name}) are left out" for name in others]
    notes += suite_scores.unlike_recipes(columns)
    return SuiteTable(baselines, statistic, list(columns), rows + means, unscored, notes)


def joint_notes(notes: Sequence[Sequence[str]]) -> list[str]:
    """Return the phrases of several substrates, and say which hold only for some of them."""
    joint = (
        note
        if all(note in own for own in notes)
        else "in part: " + re.sub(r" \([\d,]+ env steps\)", "", note)
        for own in notes
        for note in own
    )
    return list(dict.fromkeys(joint))


def _means(columns: Mapping[str, Mapping[str, Scored]]) -> Iterator[tuple[str, str, list[Scored]]]:
    """Yield the name of each mean, each column that has all its substrates, and their scores.

    The column with the most substrates sets them, so one with few takes no mean from the others.
    """
    if not columns:
        return
    widest = max(columns.values(), key=len)
    every = set(widest)
    groups = {ALL: every}
    if len({has_only_idle_bots(name) for own in widest.values() for name in own.scenarios}) > 1:
        groups[WITHOUT_IDLE] = every
    if len({len(own.seeds) for own in widest.values()}) > 1:
        groups[FIRST_SEED] = every
    parts = {"tuned": every & set(TUNED), "not tuned": every - set(TUNED)}
    for name, part in [*parts.items(), ("shared", every.intersection(*columns.values()))]:
        if part and part not in groups.values():
            groups[name] = part
    for name, group in groups.items():
        most = 1 if name == FIRST_SEED else None
        for suite, column in columns.items():
            if group <= column.keys():
                scored = [own for substrate, own in column.items() if substrate in group]
                yield name, suite, [Scored(own.seeds[:most], own.notes) for own in scored]


def _row(
    suite: str,
    scored: Sequence[Scored],
    statistic: Statistic,
    without_idle: bool = False,
    method: str | None = None,
) -> Row:
    """Return the means over substrates. Only one substrate's row is given the single `method`."""
    parts = [
        (own, names)
        for own in scored
        if (names := [n for n in own.scenarios if not (without_idle and has_only_idle_bots(n))])
    ]

    def ours(cap: float) -> MeanEstimate:
        by_seed = [
            {
                each.run.summary.get("seed"): statistics.fmean(
                    min(cap, entry[SCORE]) for entry in each.entries if entry["scenario"] in names
                )
                for each in own.seeds
            }
            for own, names in parts
        ]
        return _over_seeds(by_seed, statistic)

    theirs = [scores.method_scores(own.seeds[0].entries, names) for own, names in parts]
    known = dict.fromkeys(name for each in theirs for name in each)
    # As in DeepMind's notebook, a method gets 0 where it has no result.
    methods = {name: statistics.fmean(each.get(name, 0) for each in theirs) for name in known}
    best = scores.best_method(methods)
    single = method or best
    capped, seeds = ours(1), [len(own.seeds) for own, _ in parts]
    members = [each for own, _ in parts for each in own.seeds]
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
        "env_steps": max(each.run.summary.get("env_steps", 0) for each in members),
        "agent_steps": max(each.run.summary.get("agent_steps", 0) for each in members),
        "score": capped["value"],
        "low": capped["low"],
        "high": capped["high"],
        "uncapped_score": ours(math.inf)["value"],
        "single_method": single,
        "single_method_score": methods.get(single, 0) if single else None,
        "best_method": best if method else None,
        "best_method_score": statistics.fmean(
            each.get(scores.best_method(each) or "", 0) for each in theirs
        ),
        "exploiter_score": methods.get(EXPLOITER),
        "notes": joint_notes([own.notes for own, _ in parts]),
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
