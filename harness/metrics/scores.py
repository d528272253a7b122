"""Turns an evaluation's episodes into scores, and normalises them as Melting Pot does."""

import itertools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final

from harness.metrics.episodes import measure
from harness.metrics.records import EpisodeRecord, Measures, ScenarioRecord, SideScores
from harness.spec.blocks.criteria import BEHAVIOUR, SOCIAL_MEASURES
from harness.spec.blocks.reporting import OWN
from harness.text import counted, with_error

# A `ScenarioRecord` for code that reads it back from a file, or that picks its keys by name.
ScenarioScores = Mapping[str, Any]
FOCAL: Final = "focal_per_capita_return"
# These say only where the game is and how it is run. A build or a fork is told by its content.
_SAME_GAME_KEYS = (
    *("path", "fork", "bots", "engine", "device", "deterministic", "timeout"),
    *("base_port", "editor_port", "editor_address", "no_graphics_monitor"),
)
# The method that stands for a scenario's best exploiter.
EXPLOITER: Final = "exploiter"
# DeepMind's results are from before Melting Pot 2.4.0 gave this scenario another bot.
_CHANGED_SINCE = ("clean_up_20",)
# Returns that are this close count as equal.
_TIE = 1e-6


def changes_game(setting: str) -> bool:
    """Return whether a `--set`, given as `key` or `key=value`, makes the game another one."""
    block, _, key = setting.partition("=")[0].partition(".")
    return block == "env" and key not in _SAME_GAME_KEYS


def row_name(scenario: str, changes: Sequence[str]) -> str:
    """Return the name that a scenario's scores go under. A changed game has its own name."""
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


def has_winners(cells: Iterable[ScenarioScores]) -> bool:
    """Return whether any episode of a cross-play was no draw. With a common reward, none is."""
    rated = (cell for cell in cells if cell.get("win_rate") is not None)
    return any(cell["win_rate"] != 0.5 or cell["win_rate_standard_error"] for cell in rated)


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


def has_scale(scenario: str, baseline: Mapping[str, Any] | None) -> bool:
    """Return whether a scenario's baselines can normalise a return. Random play alone cannot."""
    if not baseline or scenario in _CHANGED_SINCE:
        return False
    return set(baseline.get("methods", ())) != {"random"}


def normalise(value: float, baseline: Mapping[str, Any]) -> float:
    """Return a value on the scale from the lowest baseline, 0, to the highest, 1, unclipped.

    Where all baselines tie, DeepMind's notebook gives each 1, and any other return about ±10⁸.
    Here a return that reaches theirs gets 1, and a lower one 0.
    """
    if width := _width(baseline):
        return float((value - baseline["lowest"]) / width)
    return float(value >= baseline["lowest"] - _TIE)


def with_baseline(entry: ScenarioScores, baseline: Mapping[str, Any] | None) -> ScenarioScores:
    """Return the scores with the scenario's baselines and the normalised score added."""
    score = error = None
    if baseline and has_scale(entry["scenario"], baseline) and entry[FOCAL] is not None:
        score = normalise(entry[FOCAL], baseline)
        if entry["standard_error"] is not None:
            error = entry["standard_error"] / (_width(baseline) or math.inf)
    added = {"normalised_score": score, "normalised_standard_error": error, "baselines": baseline}
    return {**entry, **added}


def substrate_score(entries: Sequence[ScenarioScores], scenarios: Sequence[str]) -> float | str:
    """Return the mean normalised score of these scenarios of a substrate, or why there is none."""
    played = {entry["scenario"]: entry for entry in entries if entry["episodes"]}
    if absent := [name for name in scenarios if name not in played]:
        return f"{len(absent)} of its {len(scenarios)} scenarios were not played"
    if any(played[name].get("cut_short") for name in scenarios):
        return "some of its episodes were cut off"
    if unlisted := [name for name in scenarios if played[name]["normalised_score"] is None]:
        return f"{len(unlisted)} of its {len(scenarios)} scenarios have no baselines"
    return statistics.fmean(played[name]["normalised_score"] for name in scenarios)


def capped_score(entries: Sequence[ScenarioScores], scenarios: Sequence[str]) -> float:
    """Return a `substrate_score` that is a number, with each scenario capped at 1."""
    return statistics.fmean(
        min(1, each["normalised_score"]) for each in _scored(entries, scenarios)
    )


def substrate_error(entries: Sequence[ScenarioScores], scenarios: Sequence[str]) -> float | None:
    """Return the standard error of a `substrate_score` that is a number, over its episodes."""
    errors = [entry["normalised_standard_error"] for entry in _scored(entries, scenarios)]
    return None if None in errors else math.hypot(*errors) / len(errors)


def method_scores(entries: Sequence[ScenarioScores], scenarios: Sequence[str]) -> dict[str, float]:
    """Return the same score for each of the table's methods.

    As in DeepMind's notebook, a method gets 0 in a scenario for which it has no result.
    """
    baselines = [entry["baselines"] for entry in _scored(entries, scenarios)]
    return {
        method: statistics.fmean(
            normalise(each["methods"][method], each) if method in each["methods"] else 0
            for each in baselines
        )
        for method in sorted({method for each in baselines for method in each["methods"]})
    }


def best_method(methods: Mapping[str, float]) -> str | None:
    """Return the method with the highest score among those that saw no bot, if there is one."""
    return max(methods.keys() - {EXPLOITER}, key=lambda m: (methods[m], -len(m), m), default=None)


def describe_score(
    entries: Sequence[ScenarioScores], scenarios: Sequence[str], table: str = ""
) -> str:
    """Return a `substrate_score` that is a number as text, with DeepMind's best beside it."""
    score = substrate_score(entries, scenarios)
    assert isinstance(score, float)
    text = with_error(score, substrate_error(entries, scenarios))
    text += f", {describe_scale(scenarios, table)}."
    scored = _scored(entries, scenarios)
    if exploited := sum(bool(entry.get("is_exploiter")) for entry in scored):
        text += f" It is an exploiter in {exploited} of them."
    methods = method_scores(entries, scenarios)
    best = best_method(methods) or ""
    for method, title, detail in [
        (best, "best method that saw no bot", best),
        (EXPLOITER, "best exploiter", "chosen for each scenario"),
    ]:
        if method in methods:
            if lacking := sum(method not in entry["baselines"]["methods"] for entry in scored):
                detail += f", with 0 for {counted(lacking, 'scenario')} that it lacks"
            text += f" DeepMind's {title} has {methods[method]:.2f} ({detail})."
    return text


def describe_scale(scenarios: Sequence[str], table: str) -> str:
    """Return what a score covers, as in "over the 2 scenarios in the table T (coins 0-1)"."""
    numbers = sorted(int(name.rpartition("_")[2]) for name in scenarios)
    spans = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        first, *others = (number for _, number in pairs)
        spans.append(f"{first}-{others[-1]}" if others else str(first))
    which = f"{scenarios[0].rpartition('_')[0]} {', '.join(spans)}"
    where = f"the table {table}".rstrip()
    return f"over the {counted(len(scenarios), 'scenario')} in {where} ({which})"


def _width(baseline: Mapping[str, Any]) -> float:
    """Return the distance from the lowest baseline to the highest, which is 0 if they tie."""
    lowest, highest = baseline["lowest"], baseline["highest"]
    return 0.0 if math.isclose(lowest, highest, rel_tol=_TIE, abs_tol=_TIE) else highest - lowest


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
