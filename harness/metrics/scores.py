"""Turns an evaluation's episodes into scores, and normalises them as Melting Pot does."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Final

from harness.metrics.episodes import measure
from harness.metrics.records import EpisodeRecord, Measures, ScenarioRecord, SideScores
from harness.spec.blocks.criteria import BEHAVIOUR, SOCIAL_MEASURES
from harness.spec.blocks.reporting import OWN
from harness.text import counted, with_error

# A `ScenarioRecord` for code that reads it back from a file, or that picks its keys by name.
ScenarioScores = Mapping[str, Any]
FOCAL: Final = "focal_per_capita_return"
# These say only where the game is and how it is run.
_SAME_GAME_KEYS = ("env.path", "env.bots", "env.engine")


def changes_game(setting: str) -> bool:
    """Return whether a `--set`, given as `key` or `key=value`, makes the game another one."""
    key = setting.partition("=")[0]
    return key.partition(".")[0] == "env" and key not in _SAME_GAME_KEYS


def row_name(scenario: str, settings: Sequence[str]) -> str:
    """Return the name that a scenario's scores go under. A changed game has its own name."""
    changes = [setting for setting in settings if changes_game(setting)]
    return f"{OWN} with {', '.join(changes)}" if scenario == OWN and changes else scenario


def mean_and_error(values: Sequence[float]) -> tuple[float | None, float | None]:
    """Return the mean and its standard error. They are None without one and two values."""
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return statistics.fmean(values) if values else None, error


def per_capita(
    records: Sequence[EpisodeRecord], guests: bool, policy: str | None = None
) -> list[Measures]:
    """Return the metrics of the guests, or of the focal agents, for each episode that had any.

    With `policy`, only that policy's agents count.
    """
    rows = []
    for record in records:
        side = [a for a in record["agents"].values() if a.get("guest", False) == guests]
        if agents := [agent for agent in side if policy in (None, agent["policy"])]:
            rows.append(measure(agents, record["length"]))
    return rows


def wins(records: Sequence[EpisodeRecord], guests: bool) -> list[float]:
    """Return 1, 0.5 or 0 for each episode that the guests or the focal agents won, drew or lost.

    The side with the higher return per capita wins. An episode of one side alone counts only if it
    has a `result`.
    """
    results = []
    for record in records:
        ours, theirs = (
            [a["return"] for a in record["agents"].values() if a.get("guest", False) == side]
            for side in (guests, not guests)
        )
        if ours and theirs:
            own, other = statistics.fmean(ours), statistics.fmean(theirs)
            results.append(0.5 if math.isclose(own, other) else float(own > other))
        elif ours and "result" in record:
            results.append(record["result"])
    return results


def summarise(scenario: str, records: Sequence[EpisodeRecord]) -> ScenarioRecord:
    """Return a scenario's scores, as means over its episodes."""
    focal = _side_scores(per_capita(records, guests=False))
    background = _side_scores(per_capita(records, guests=True))
    agents = [agent for record in records for agent in record["agents"].values()]
    policies = sorted({agent["policy"] for agent in agents if not agent.get("guest")})
    social = {
        name: mean_and_error([r["social"][name] for r in records if name in r["social"]])[0]
        for name in SOCIAL_MEASURES
    }
    return {
        "scenario": scenario,
        "episodes": len(records),
        FOCAL: focal["return_per_capita"],
        "standard_error": focal["standard_error"],
        "background_per_capita_return": background["return_per_capita"],
        "background_standard_error": background["standard_error"],
        "length": mean_and_error([record["length"] for record in records])[0],
        "cut_short": sum(record.get("cut_short", False) for record in records),
        "behaviour": focal["behaviour"],
        "social": social,
        "policies": {name: _side_scores(per_capita(records, False, name)) for name in policies},
    }


def skipped(scenario: str, reason: str) -> ScenarioRecord:
    """Return the record of a scenario that was not played."""
    return {**summarise(scenario, []), "skipped": reason}


def normalise(value: float | None, baseline: Mapping[str, Any] | None) -> float | None:
    """Return a value on the scale from the lowest baseline, 0, to the highest, 1, unclipped.

    Return None without a value, without baselines, or where all baselines did alike.
    """
    if value is None or not baseline or baseline["highest"] == baseline["lowest"]:
        return None
    return float((value - baseline["lowest"]) / (baseline["highest"] - baseline["lowest"]))


def with_baseline(entry: ScenarioScores, baseline: Mapping[str, Any] | None) -> ScenarioScores:
    """Return the scores with the scenario's baselines and the normalised score added."""
    error = entry["standard_error"]
    above_lowest = error + baseline["lowest"] if baseline and error is not None else None
    return {
        **entry,
        "normalised_score": normalise(entry[FOCAL], baseline),
        "normalised_standard_error": normalise(above_lowest, baseline),
        "baselines": baseline,
    }


def substrate_score(entries: Sequence[ScenarioScores], scenarios: Sequence[str]) -> float | str:
    """Return the mean normalised score of these scenarios of a substrate, or why there is none."""
    played = {entry["scenario"]: entry for entry in entries if entry["episodes"]}
    if absent := [name for name in scenarios if name not in played]:
        return f"{len(absent)} of its {len(scenarios)} scenarios were not played"
    if any(played[name].get("cut_short") for name in scenarios):
        return "some of its episodes were cut off"
    if unlisted := [name for name in scenarios if not played[name].get("baselines")]:
        return f"{len(unlisted)} of its {len(scenarios)} scenarios have no baselines"
    scores = [played[name]["normalised_score"] for name in scenarios]
    known = [score for score in scores if score is not None]
    return statistics.fmean(known) if known else "its baselines all did alike"


def substrate_error(entries: Sequence[ScenarioScores], scenarios: Sequence[str]) -> float | None:
    """Return the standard error of a `substrate_score` that is a number, over its episodes."""
    errors = [entry["normalised_standard_error"] for entry in _scored(entries, scenarios)]
    return None if None in errors else math.hypot(*errors) / len(errors)


def method_scores(entries: Sequence[ScenarioScores], scenarios: Sequence[str]) -> dict[str, float]:
    """Return the same score for each of the table's methods that has all these scenarios."""
    baselines = [entry["baselines"] for entry in _scored(entries, scenarios)]
    return {
        method: statistics.fmean(
            normalise(each["methods"][method], each) or 0 for each in baselines
        )
        for method in baselines[0]["methods"]
        if all(method in each["methods"] for each in baselines)
    }


def describe_score(entries: Sequence[ScenarioScores], scenarios: Sequence[str]) -> str:
    """Return a `substrate_score` that is a number as text, with DeepMind's best beside it."""
    score = substrate_score(entries, scenarios)
    assert isinstance(score, float)
    text = with_error(score, substrate_error(entries, scenarios))
    text += f", over the {counted(len(scenarios), 'scenario')} in the table."
    if exploited := sum(bool(entry.get("is_exploiter")) for entry in _scored(entries, scenarios)):
        text += f" It is an exploiter in {exploited} of them."
    methods = method_scores(entries, scenarios)
    groups = {
        "best method that saw no bot": [m for m in methods if not m.startswith("exploiter")],
        "best exploiter": [m for m in methods if m.startswith("exploiter")],
    }
    for title, names in groups.items():
        if best := max(names, key=methods.__getitem__, default=None):
            text += f" DeepMind's {title} has {methods[best]:.2f} ({best})."
    return text


def _scored(entries: Sequence[ScenarioScores], scenarios: Sequence[str]) -> list[ScenarioScores]:
    return [e for e in entries if e["scenario"] in scenarios and e["normalised_score"] is not None]


def _side_scores(rows: Sequence[Mapping[str, float]]) -> SideScores:
    mean, error = mean_and_error([row["return_per_capita"] for row in rows])
    events = sorted({name for row in rows for name in row if name.startswith(BEHAVIOUR)})
    return {
        "episodes": len(rows),
        "return_per_capita": mean,
        "standard_error": error,
        "behaviour": {
            name.removeprefix(BEHAVIOUR): statistics.fmean(row.get(name, 0) for row in rows)
            for name in events
        },
    }
