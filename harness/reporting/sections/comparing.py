"""Sections on how the runs ended, which is better, and what differs between them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from harness import redaction
from harness.metrics import uncertainty
from harness.metrics.episodes import value_of
from harness.metrics.uncertainty import Statistic
from harness.reporting.arms import Arm, Study
from harness.reporting.blocks import Cell, Section, Table
from harness.reporting.measurements import RETURN, SUBSTRATE, TRAINING, Measurements, Pooled
from harness.reporting.measures import title_of
from harness.reporting.reading import Run
from harness.reporting.setting import as_text, unlike_keys
from harness.spec import yaml_text
from harness.spec.blocks.criteria import RECENT_EPISODES, SOCIAL, SOCIAL_MEASURES
from harness.spec.blocks.reporting import OWN
from harness.spec.quantities import format_duration
from harness.text import counted

_MEASURES = {TRAINING: "final return in training", OWN: "evaluated return"}


def result(
    study: Study, drawn: Sequence[Arm], measured: Measurements, statistic: Statistic
) -> Section:
    """Return the section on how all the arms ended. Only the `drawn` ones are compared in pairs."""
    section = Section("Result", _notes(study))
    runs = [run for arm in study.arms for run in arm.runs]
    pooled = measured.pooled(statistic)
    headline = [each for each in pooled if _is_headline(each)]
    headline.sort(key=lambda each: (each.scenario != TRAINING, each.scenario, each.conditions))
    if len(runs) > 1 and headline:
        section.tables.append(_estimates("result", headline, statistic))
    if pairs := _pairs([each for each in headline if each.arm in drawn]):
        header = ["measure", "first", "second", "probability", "95% low", "95% high"]
        caption = (
            "The probability that a run of the first beats a run of the second. From "
            f"{uncertainty.ENOUGH_RUNS} seeds each, it has a percentile bootstrap's interval"
        )
        section.tables.append(Table("probability-of-improvement", header, pairs, caption))
    header = ["run", "setting", "seed", "status", "env steps", "time", "return per capita"]
    header += ["standard error", "episodes", "lesson", *SOCIAL_MEASURES, "stop reason"]
    rows = [_row(arm, run) for arm in study.arms for run in arm.runs]
    section.tables.append(
        Table("runs", header, rows, "How each run stands", only_in_csv=["setting"])
    )
    section.tables.append(_estimates("estimates", pooled, statistic, is_shown=False))
    section.tables.append(Table("measurements", *_every_measurement(measured), is_shown=False))
    return section


def settings(arms: Sequence[Arm]) -> Section:
    """Return the section on the settings that differ between arms, with the first arms' specs."""
    section = Section("Settings")
    if rows := differences([arm.runs[0].setting.values for arm in arms]):
        # A sweep has few keys and many trials.
        transposed = list(zip(*rows, strict=True))
        table = [[arm.label, *values] for arm, values in zip(arms, transposed[1:], strict=True)]
        header = ["setting", *map(str, transposed[0])]
        if len(rows) > len(arms):
            header = ["key", *(arm.label for arm in arms)]
            table = rows
        section.tables.append(Table("settings", header, table, "The settings that differ"))
    elif len(arms) > 1:
        section.notes.append("All runs have the same spec.")
    for arm in arms[:8]:
        run = arm.runs[0]
        facts = {key: run.summary.get(key) for key in ("command", "commit", "packages")}
        facts = redaction.for_sharing(facts)
        origin = "\n".join(f"# {key}: {as_text(value)}" for key, value in facts.items() if value)
        spec = yaml_text.dump(redaction.for_sharing(run.spec))
        section.listings[f"The spec of {run.label}"] = f"{origin}\n{spec}".strip()
    return section


def differences(tables: Sequence[Mapping[str, Any]]) -> list[list[Cell]]:
    """Return a row of a key and its values, for each key whose value differs between tables."""
    return [[key, *(as_text(table.get(key)) for table in tables)] for key in unlike_keys(tables)]


def _notes(study: Study) -> list[str]:
    """Return what a reader must know before the numbers."""
    notes = []
    runs = [run for arm in study.arms for run in arm.runs]
    if unfinished := [run for run in runs if run.standing == "unfinished"]:
        notes.append(
            "The run has not finished, so these figures are not final."
            if len(runs) == 1
            else f"{len(unfinished)} of {len(runs)} runs have not finished. Their figures are not "
            "final, and are never pooled with those of finished runs."
        )
    counts = [run.statistics.get("episodes", 0) for run in runs]
    if not max(counts):
        notes.append("No episode has ended in training, so there is no final return.")
    elif min(counts) < RECENT_EPISODES:
        whose = "The run has" if len(runs) == 1 else "One run has"
        notes.append(
            f"{whose} ended only {counted(min(counts), 'episode')} in training, so its final "
            "figures are over no more than that."
        )
    labels: dict[str, list[str]] = {}
    for arm in (arm for arm in study.arms if arm.notes):
        labels.setdefault("; ".join(arm.notes), []).append(arm.label)
    notes += [f"{', '.join(names)}: {text}." for text, names in labels.items()]
    return notes + study.notes


def _is_headline(pooled: Pooled) -> bool:
    is_own = pooled.scenario == TRAINING or pooled.scenario.startswith(OWN)
    return pooled.scenario == SUBSTRATE or (is_own and pooled.metric == RETURN)


def _name_of(pooled: Pooled) -> str:
    """Return what was measured, and how."""
    scenario = pooled.scenario
    if scenario == SUBSTRATE:
        name = "substrate score"
    elif pooled.metric == RETURN:
        name = _MEASURES.get(scenario, f"return in {scenario}")
    else:
        name = f"{title_of(pooled.metric).lower()} in {scenario}"
    return f"{name}: {pooled.conditions}" if pooled.conditions.phrases else name


def _estimates(
    name: str, pooled: Sequence[Pooled], statistic: Statistic, is_shown: bool = True
) -> Table:
    """Return a table of statistics over seeds."""
    title, method = uncertainty.NAMES[statistic]
    rows: list[list[Cell]] = []
    for each in pooled:
        found = each.estimate
        numbers = [found["runs"], found["value"], found["low"], found["high"]]
        absent = len(each.arm.runs) - found["runs"]
        interval = None if found["low"] is None else method
        rows.append([_name_of(each), each.arm.label, *numbers, interval, absent or None])
    header = ["measure", "setting", "runs", title, "95% low", "95% high", "interval"]
    caption = uncertainty.describe_method(statistic)
    return Table(name, [*header, "runs left out"], rows, caption, is_shown, ["interval"])


def _pairs(pooled: Sequence[Pooled]) -> list[list[Cell]]:
    """Return rows with the probability of improvement for each pair of arms measured alike.

    A pair of single runs is left out, because it would always give 0 or 1.
    """
    rows: list[list[Cell]] = []
    whole = [each for each in pooled if not each.arm.runs[0].standing]
    for pair in itertools.combinations(whole, 2):
        first, second = ([member.value for member in each.members] for each in pair)
        # How a method trains is what is being compared.
        names = {_name_of(replace(p, conditions=p.conditions.without("aids"))) for p in pair}
        if len(names) == 1 and len(first) + len(second) > 2:
            found = uncertainty.probability_of_improvement(first, second)
            labels = [each.arm.label for each in pair]
            rows.append([*names, *labels, found["value"], found["low"], found["high"]])
    return rows


def _every_measurement(measured: Measurements) -> tuple[list[str], list[list[Cell]]]:
    records = [{"run": m.run.label, "setting": m.arm.label, **m.as_row()} for m in measured.rows]
    return list(records[0]) if records else ["run"], [list(each.values()) for each in records]


def _row(arm: Arm, run: Run) -> list[Cell]:
    summary, statistics = run.summary, run.statistics
    return [
        run.label,
        arm.label,
        str(summary.get("seed", "")),
        summary.get("status", "unknown"),
        run.lines[-1]["env_steps"] if run.lines else 0,
        format_duration(run.timers.get("", 0)),
        *map(statistics.get, [RETURN, "return_standard_error", "return_episodes"]),
        run.lesson,
        *(value_of(statistics, SOCIAL + name) for name in SOCIAL_MEASURES),
        (summary.get("stop_reason") or "").partition("\n")[0],
    ]
