"""Sections on what `evaluate` found: scenario scores and a video."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from matplotlib.axes import Axes

from harness.metrics import scores, uncertainty
from harness.metrics.scores import FOCAL, ScenarioScores
from harness.reporting import drawing
from harness.reporting.blocks import Cell, Plot, Section, Table
from harness.reporting.reading import Arm, Run
from harness.spec.blocks.criteria import SOCIAL_MEASURES
from harness.spec.blocks.reporting import OWN
from harness.store.evaluations import VIDEOS, StoredEvaluation

_MAX_VIDEO_BYTES = 20 * 2**20
_MARKERS = "x+12^v<>sd"


@dataclass(frozen=True)
class Results:
    """One run's scores, by scenario, and the conditions under which they were measured."""

    entries: dict[str, ScenarioScores] = field(default_factory=dict)
    # The substrate's score, or why there is none.
    score: float | str | None = None
    # The scenarios that the score is over.
    scored: Sequence[str] = ()
    # The conditions, and the weights' env steps if the run has trained on since.
    players: str = ""
    # Only runs that agree in this can be compared.
    conditions: str = ""


def latest_results(run: Run) -> Results:
    """Return a run's scores under the weights and conditions of its latest evaluation.

    If a scenario was evaluated several times that way, the result with the most complete episodes
    counts. A checkpoint's scores count only if the run has no others.
    """
    if not (stored := [each for each in run.evaluations if each.entries]):
        return Results()
    latest = ([each for each in stored if not each.is_of_checkpoint] or stored)[-1]
    newest = latest.data
    same = [each for each in stored if each.has_players_of(latest)]
    found = [entry for each in same for entry in each.entries]
    baselines = {entry["scenario"]: entry["baselines"] for entry in found if entry.get("baselines")}
    # A short evaluation, made for its video, must not replace a full one.
    found.sort(key=lambda entry: (entry["episodes"] - entry["cut_short"], entry["episodes"]))
    entries = {e["scenario"]: scores.with_baseline(e, baselines.get(e["scenario"])) for e in found}
    weights = "a checkpoint's" if latest.is_of_checkpoint else newest["weights"]
    players = conditions = [f"{weights} weights", "greedy" if newest["greedy"] else "sampled"]
    trained = max(newest["env_steps"].values(), default=0)
    if trained < run.statistics.get("env_steps", 0):
        players = [*conditions, f"at {trained:,} env steps"]
    names = _scored_scenarios(same)
    score = scores.substrate_score(list(entries.values()), names) if names else None
    return Results(entries, score, names, ", ".join(players), ", ".join(conditions))


def _scored_scenarios(stored: Sequence[StoredEvaluation]) -> list[str]:
    """Return the scenarios of the substrate's score, by the latest evaluation that fits best.

    One of the unchanged game comes first, and then one that had a table of baselines.
    """

    def rank(each: StoredEvaluation) -> tuple[bool, ...]:
        return (
            bool(each.data["substrate_scenarios"]),
            not any(map(scores.changes_game, each.data["settings"])),
            any(entry.get("baselines") for entry in each.entries),
        )

    return list(max(reversed(stored), key=rank).data["substrate_scenarios"])


def evaluation(arms: Sequence[Arm]) -> Section:
    """Return the section on each run's scores in the scenarios, beside DeepMind's baselines."""
    section = Section("Evaluation")
    results = {run.label: latest_results(run) for arm in arms for run in arm.runs}
    played = [(n, r, e) for n, r in results.items() for e in r.entries.values() if e["episodes"]]
    if not played:
        return section
    skipped: dict[str, dict[str, None]] = {}
    for entry in (e for r in results.values() for e in r.entries.values() if "skipped" in e):
        skipped.setdefault(entry["skipped"], {})[entry["scenario"]] = None
    section.notes += [f"Skipped: {', '.join(names)}. {why}" for why, names in skipped.items()]
    for why in dict.fromkeys(r.score for r in results.values() if isinstance(r.score, str)):
        section.notes.append(f"There is no score for the substrate, as {why}.")
    section.notes += [
        f"{name} has a substrate score of "
        + scores.describe_score(list(result.entries.values()), result.scored)
        for name, result in results.items()
        if isinstance(result.score, float)
    ]
    if len({result.conditions for _, result, _ in played}) > 1:
        section.notes.append("The runs were not all evaluated alike. See the column `players`.")
    section.notes += [
        f"{entry['cut_short']:,} of {name}'s episodes in {entry['scenario']} were cut off."
        for name, _, entry in played
        if entry["cut_short"]
    ]
    for name, result in results.items():
        if exploited := [key for key, entry in result.entries.items() if entry.get("is_exploiter")]:
            section.notes.append(
                f"{name} is an exploiter in {', '.join(exploited)}, as it trained beside the bots "
                "there. Compare it with DeepMind's exploiters."
            )
    keys = {
        "episodes": "episodes",
        "focal return": FOCAL,
        "standard error": "standard_error",
        "background return": "background_per_capita_return",
        "its standard error": "background_standard_error",
        "normalised": "normalised_score",
    }
    rows: list[list[Cell]] = [
        [e["scenario"], name, result.players + (", exploiter" if e.get("is_exploiter") else "")]
        + list(map(e.get, keys.values()))
        + [e["social"].get(measure) for measure in SOCIAL_MEASURES]
        for name, result, e in sorted(
            played, key=lambda row: (len(row[2]["scenario"]), row[2]["scenario"])
        )
    ]
    header = ["scenario", "run", "players", *keys, *SOCIAL_MEASURES]
    section.tables.append(Table("scenarios", header, rows, "Returns are per capita"))
    baselines = {e["scenario"]: e["baselines"] for _, _, e in played if e.get("baselines")}
    if baselines:
        section.tables.append(_baseline_table(baselines))
    names = list(dict.fromkeys(str(row[0]) for row in rows if row[0] != OWN))
    scored = [name for name in names if scores.normalise(0, baselines.get(name)) is not None]
    for title, plotted in {"Normalised score": scored, "Focal return per capita": names}.items():
        if plotted:
            by_arm = {arm.label: [results[run.label] for run in arm.runs] for arm in arms}
            draw = functools.partial(_draw_scores, plotted, by_arm, baselines, plotted is scored)
            height = max(2.6 if baselines else 1.8, 1 + len(plotted) * (0.25 + 0.08 * len(arms)))
            section.plots.append(Plot(f"scenarios-{title}", title, draw, (9.6, height)))
    return section


def video(runs: Sequence[Run]) -> Section:
    """Return a section with one video, of the first run that has any.

    There is only one, because a video makes up most of the page's size.
    """
    section = Section("Video")
    for run in runs:
        found = [
            (f"{run.label} in {_game(entry['scenario'])}", file)
            for each in run.evaluations
            for entry in reversed([*each.entries, *each.data.get("line_ups", [])])
            if (file := each.video(entry))
        ]
        during = [run.folder, *run.folder.phases()][-1].storage.child(VIDEOS)
        found = found or [
            (f"{run.label} in training, {n}", during.root / n) for n in during.names()
        ]
        if found and found[-1][1].stat().st_size > _MAX_VIDEO_BYTES:
            section.notes.append(f"The video of {run.label} is too large for this page.")
        elif found:
            section.videos[found[-1][0]] = found[-1][1].read_bytes()
            break
    return section


def _game(scenario: str) -> str:
    return "its own game" if scenario == OWN else scenario


def _baseline_table(baselines: Mapping[str, Mapping[str, Any]]) -> Table:
    methods = sorted({method for baseline in baselines.values() for method in baseline["methods"]})
    rows = [
        [name, baseline["lowest"], baseline["highest"], *map(baseline["methods"].get, methods)]
        for name, baseline in baselines.items()
    ]
    caption = "DeepMind's baselines: the worst and best single run, and each method's mean"
    return Table("baselines", ["scenario", "lowest", "highest", *methods], rows, caption)


def _draw_scores(
    names: Sequence[str],
    arms: Mapping[str, Sequence[Results]],
    baselines: Mapping[str, Mapping[str, Any]],
    normalised: bool,
    axes: Axes,
) -> None:
    """Draw each arm's score in each scenario, and the baselines' means.

    A bar is the interval over seeds, or for one run, two standard errors each way.
    """
    keys = (
        ("normalised_score", "normalised_standard_error")
        if normalised
        else (FOCAL, "standard_error")
    )
    handles: dict[str, Any] = {}
    for index, (label, results) in enumerate(arms.items()):
        shift = (index - (len(arms) - 1) / 2) * 0.6 / len(arms)
        for row, name in enumerate(names):
            entries = [
                e for r in results if (e := r.entries.get(name, {})).get(keys[0]) is not None
            ]
            if not entries:
                continue
            found = uncertainty.estimate([entry[keys[0]] for entry in entries])
            margin = 2 * (entries[0].get(keys[1]) or 0)
            ends = [found["value"] - margin, found["value"] + margin]
            ends = ends if len(entries) == 1 else [found["low"], found["high"]]
            style: dict[str, Any] = {"color": drawing.colour(index), "zorder": 3}
            axes.plot(ends, [row + shift] * 2, lw=2, **style)
            (handles[label],) = axes.plot(found["value"], row + shift, "o", ms=6, **style)
    methods = sorted({m for name in names for m in baselines.get(name, {}).get("methods", ())})
    for index, method in enumerate(methods):
        for row, baseline in enumerate(baselines.get(name, {}) for name in names):
            if (mean := baseline.get("methods", {}).get(method)) is not None:
                x = scores.normalise(mean, baseline) if normalised else mean
                assert x is not None  # A normalised plot has only scenarios with a range.
                marker = _MARKERS[index % len(_MARKERS)]
                (handles[f"{method} (DeepMind)"],) = axes.plot(
                    x, row, marker, color="#777777", mfc="none", ms=6
                )
    axes.set_yticks(range(len(names)), [drawing.label(name, 56) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    drawing.legend(axes, handles)
