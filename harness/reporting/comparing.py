"""Sections on how the runs ended, which is better, and what differs between them."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from harness.metrics import uncertainty
from harness.metrics.episodes import value_of
from harness.metrics.scores import FOCAL
from harness.reporting import scenarios
from harness.reporting.blocks import Cell, Section, Table
from harness.reporting.reading import Arm, Run
from harness.spec.blocks.criteria import RECENT_EPISODES, SOCIAL, SOCIAL_MEASURES
from harness.spec.blocks.reporting import OWN
from harness.spec.quantities import format_duration
from harness.text import counted

_TRAINING = f"return per capita, last {RECENT_EPISODES} training episodes"


def result(arms: Sequence[Arm], drawn: Sequence[Arm]) -> Section:
    """Return the section on how all the arms ended. Only the `drawn` ones are compared in pairs."""
    section = Section("Result")
    runs = [run for arm in arms for run in arm.runs]
    if unfinished := [run for run in runs if run.summary.get("status") != "finished"]:
        count = "The run has" if len(runs) == 1 else f"{len(unfinished)} of {len(runs)} runs have"
        section.notes.append(f"{count} not finished, so these figures are not final.")
    counts = [run.statistics.get("episodes", 0) for run in runs]
    if max(counts) > 0 and min(counts) < RECENT_EPISODES:
        whose = "The run has" if len(runs) == 1 else "One run has"
        section.notes.append(
            f"{whose} ended only {counted(min(counts), 'episode')} in training, so its final "
            "figures are over no more than that."
        )
    elif not max(counts):
        section.notes.append("No episode has ended in training, so there is no final return.")
    measures = _measures(arms)
    if len(runs) > 1 and measures:
        section.tables.append(_estimates(measures))
        run_counts = [len(values) for by_arm in measures.values() for values in by_arm.values()]
        if any(1 < count < uncertainty.ENOUGH_RUNS for count in run_counts):
            section.notes.append(
                f"With fewer than {uncertainty.ENOUGH_RUNS} seeds, an interval is narrower than it "
                "should be. Train more before you rely on it."
            )
    if pairs := _pairs(measures, [arm.label for arm in drawn]):
        header = ["measure", "first", "second", "probability", "95% low", "95% high"]
        caption = "The probability that a run of the first beats a run of the second"
        section.tables.append(Table("probability-of-improvement", header, pairs, caption))
    header = ["run", "seed", "status", "env steps", "time", "return per capita"]
    rows = [_row(run) for run in runs]
    section.tables.append(
        Table("runs", [*header, *SOCIAL_MEASURES, "stop reason"], rows, "How each run stands")
    )
    return section


def settings(arms: Sequence[Arm]) -> Section:
    """Return the section on the settings that differ between arms, with the first arms' specs."""
    section = Section("Settings")
    if rows := differences([arm.runs[0].settings for arm in arms]):
        # A sweep has few keys and many trials.
        transposed = list(zip(*rows, strict=True))
        table = [[arm.label, *values] for arm, values in zip(arms, transposed[1:], strict=True)]
        header = ["setting", *map(str, transposed[0])]
        if len(rows) > len(arms):
            header = ["key", *(arm.label for arm in arms)]
            table = rows
        section.tables.append(Table("settings", header, table, "The settings that differ"))
    elif len(arms) > 1:
        section.notes.append("All runs have the same settings.")
    for arm in arms[:8]:
        run = arm.runs[0]
        facts = {key: run.summary.get(key) for key in ("command", "commit", "packages")}
        origin = "\n".join(f"# {key}: {_text(value)}" for key, value in facts.items() if value)
        section.listings[f"The spec of {run.label}"] = f"{origin}\n{run.spec_text}".strip()
    return section


def differences(tables: Sequence[Mapping[str, Any]]) -> list[list[Cell]]:
    """Return a row of a key and its values, for each key whose value differs between tables."""
    keys = dict.fromkeys(key for table in tables for key in table)
    rows: list[list[Cell]] = [[key, *(_cell(table.get(key)) for table in tables)] for key in keys]
    return [row for row in rows if len(set(row[1:])) > 1]


def _measures(arms: Sequence[Arm]) -> dict[str, dict[str, list[float]]]:
    """Return each run's value, by measure and arm.

    An arm has an evaluated measure only if all its runs were evaluated alike.
    """
    measures = {_TRAINING: {arm.label: arm.finals() for arm in arms if arm.finals()}}
    for arm in arms:
        results = [scenarios.latest_results(run) for run in arm.runs]
        if len({each.conditions for each in results}) > 1:
            continue
        entries = [each.entries.get(OWN, {}) for each in results]
        returns = [None if entry.get("cut_short") else entry.get(FOCAL) for entry in entries]
        found = {"evaluated return": returns, "substrate score": [each.score for each in results]}
        for name, values in found.items():
            if len(known := [v for v in values if isinstance(v, int | float)]) == len(values):
                measures.setdefault(f"{name}: {results[0].conditions}", {})[arm.label] = known
    return {name: values for name, values in measures.items() if values}


def _estimates(measures: Mapping[str, Mapping[str, list[float]]]) -> Table:
    """Return a table of each arm's interquartile mean and its interval."""
    rows: list[list[Cell]] = []
    for measure, by_arm in measures.items():
        for label, values in by_arm.items():
            found = uncertainty.estimate(values)
            rows.append([measure, label, len(values), found["value"], found["low"], found["high"]])
    header = ["measure", "setting", "runs", "interquartile mean", "95% low", "95% high"]
    return Table("result", header, rows, "Intervals are percentile bootstraps over runs")


def _pairs(
    measures: Mapping[str, Mapping[str, list[float]]], labels: list[str]
) -> list[list[Cell]]:
    """Return rows with the probability of improvement for each pair of arms.

    A pair of single runs is left out, because it would always give 0 or 1.
    """
    rows: list[list[Cell]] = []
    for measure, values in measures.items():
        for first, second in itertools.combinations([n for n in labels if n in values], 2):
            if len(values[first]) + len(values[second]) > 2:
                found = uncertainty.probability_of_improvement(values[first], values[second])
                rows.append([measure, first, second, found["value"], found["low"], found["high"]])
    return rows


def _row(run: Run) -> list[Cell]:
    summary = run.summary
    return [
        run.label,
        str(summary.get("seed", "")),
        summary.get("status", "unknown"),
        run.lines[-1]["env_steps"] if run.lines else 0,
        format_duration(run.timers.get("", 0)),
        *(
            value_of(run.statistics, m)
            for m in ["return_per_capita", *(SOCIAL + s for s in SOCIAL_MEASURES)]
        ),
        (summary.get("stop_reason") or "").partition("\n")[0],
    ]


def _cell(value: Any) -> Cell:
    """Return a setting as text, so that it keeps all its digits."""
    return "unset" if value is None else _text(value)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
