"""An evaluation's results, for a terminal."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.evaluation.results import Evaluation
from harness.metrics import scores, uncertainty
from harness.metrics.records import ScenarioRecord
from harness.metrics.scores import FOCAL
from harness.reporting.arms import read_study
from harness.reporting.measurements import RETURN, SUBSTRATE, measure
from harness.rollout.adapters.kind import kind_of
from harness.spec.blocks.criteria import SOCIAL_MEASURES
from harness.store import baselines
from harness.store.evaluations import StoredEvaluation, describe_played
from harness.store.run_folder import TRIALS, RunFolder
from harness.text import columns, figure, with_error

_MOST_NAMED = 20


def describe(evaluations: Sequence[Evaluation]) -> Iterator[str]:
    """Yield the lines that `evaluate` prints: a table, what was left out, and substrate scores."""
    scenarios = [entry for each in evaluations for entry in each.scenarios]
    played = [entry for each in evaluations for entry in each.entries if entry["episodes"]]
    if played and evaluations[0].kind == "cross_play":
        yield from _matrix(evaluations[0])
    elif played and evaluations[0].kind == "line_ups":
        yield from _line_ups(scenarios)
    elif played:
        yield from _table([entry for entry in scenarios if entry["episodes"]])
    if cut := sum(entry["cut_short"] for entry in played):
        yield f"{cut:,} episodes were cut off at --max-length, and count with what they had earned."
    yield from dict.fromkeys(line for each in evaluations for line in _games(each))
    yield from _skipped(scenarios)
    scored = [each for each in evaluations if (each.matches or each.has_played) and each.scored]
    yield from dict.fromkeys(map(_substrate_score, scored))
    yield from _over_seeds([each for each in evaluations if each.kind == "scenarios"])


def describe_files(evaluations: Sequence[Evaluation]) -> Iterator[str]:
    """Yield where the results and videos are, after a hint if baselines would add to them."""
    if any(each.scored and not each.baselines for each in evaluations):
        yield baselines.HINT
    for stored in (stored for evaluation in evaluations for stored in evaluation.stored()):
        yield f"Results: {stored.folder}"
        entries = [*stored.entries, *stored.data.get("line_ups", [])]
        yield from (f"Video: {file}" for file in map(stored.video, entries) if file)


def _games(evaluation: Evaluation) -> Iterator[str]:
    """Yield a sentence for whoever played in another game than its own, unless a row says so."""
    host, *others = evaluation.side_records
    if others and evaluation.changes:
        yield f"All played with {', '.join(evaluation.changes)}."
    elif evaluation.scored and (played := describe_played(host)):
        yield f"The scenarios were played with {', '.join(played)}."
    for side in (side for side in others if side["game_differences"]):
        yield (
            f"{side['label']} played in the game of {host['label']}, which differs from its own in "
            f"{', '.join(side['game_differences'])}."
        )


def stored_by_run(evaluations: Sequence[Evaluation]) -> dict[Path, list[StoredEvaluation]]:
    """Return what has been stored of these evaluations, by the folder of their run."""
    stored: dict[Path, list[StoredEvaluation]] = {}
    for evaluation in (each for each in evaluations if each.sides[0].policies):
        folder = evaluation.sides[0].folder
        is_phase = folder in [each.path for each in RunFolder(folder.parent).phases()]
        stored.setdefault(folder.parent if is_phase else folder, []).extend(evaluation.stored())
    return stored


def _over_seeds(evaluations: Sequence[Evaluation]) -> Iterator[str]:
    """Yield the statistic of each set of seeds that a report would pool, from these results."""
    if len(stored := stored_by_run(evaluations)) < 2:
        return
    sweeps = {run: RunFolder(run.parent) for run in stored}
    given = dict.fromkeys(r.parent if s.storage.exists(TRIALS) else r for r, s in sweeps.items())
    arms = read_study(list(map(RunFolder, given))).arms
    for run in (run for arm in arms for run in arm.runs):
        run.evaluations = stored.get(run.folder.path, [])
    found = measure(arms, metrics=()).pooled(uncertainty.MEAN, with_outdated=True)
    found = [each for each in found if each.metric == RETURN or each.scenario == SUBSTRATE]
    if all(len(each.members) == 1 for each in found):
        return
    rows = [["setting", "scenario", "seeds", "mean", "95% low", "95% high", "conditions"]]
    for each in found:
        numbers = [with_error(each.estimate[key], None) for key in ("value", "low", "high")]
        name = "substrate score" if each.scenario == SUBSTRATE else each.scenario
        rows.append([each.arm.label, name, str(len(each.members)), *numbers, str(each.conditions)])
    yield from [*columns(rows), f"{uncertainty.describe_method(uncertainty.MEAN)}."]


def _skipped(entries: Sequence[ScenarioRecord]) -> Iterator[str]:
    by_reason: dict[str, dict[str, None]] = {}
    for entry in entries:
        if "skipped" in entry:
            by_reason.setdefault(entry["skipped"], {})[entry["scenario"]] = None
    for reason, names in by_reason.items():
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        yield f"Skipped: {', '.join(list(names)[:_MOST_NAMED])}{more}. {reason}"


def _substrate_score(evaluation: Evaluation) -> str:
    side = evaluation.sides[0]
    substrate = kind_of(side.plan.spec.env).substrate
    if isinstance(evaluation.score, float):
        at = "" if side.checkpoint is None else f" at {side.checkpoint:,} env steps"
        text = scores.describe_score(evaluation.scenarios, evaluation.scored, evaluation.table)
        return f"Score of {side.label}{at} on {substrate}: {text}"
    return f"There is no score for {substrate}, as {evaluation.score}."


def _table(entries: Sequence[ScenarioRecord]) -> list[str]:
    """Return a row for each scenario, and for each of several policies, without empty columns."""
    rows = [["run", "checkpoint", "scenario", "episodes", "focal return", "background"]]
    rows[0] += ["normalised", "random", "best baseline", *SOCIAL_MEASURES]
    for entry in entries:
        methods = (entry["baselines"] or {}).get("methods", {})
        best = max(methods, key=methods.get, default=None)
        rows.append(
            [
                entry["run"],
                f"{entry['checkpoint']:,}" if "checkpoint" in entry else "",
                entry["scenario"] + (" (exploiter)" if entry.get("is_exploiter") else ""),
                f"{entry['episodes']:,}",
                with_error(entry[FOCAL], entry["standard_error"]),
                with_error(
                    entry["background_per_capita_return"], entry["background_standard_error"]
                ),
                with_error(entry["normalised_score"], entry["normalised_standard_error"]),
                with_error(methods.get("random"), None),
                f"{figure(methods[best])} ({best})" if best else "",
                *(with_error(entry["social"][name], None) for name in SOCIAL_MEASURES),
            ]
        )
        if len(entry["policies"]) > 1:
            for name, policy in entry["policies"].items():
                score = with_error(policy["return_per_capita"], policy["standard_error"])
                cells = ["", "", f"  {name}", f"{policy['episodes']:,}", score]
                rows.append(cells + [""] * (len(rows[0]) - len(cells)))
    filled = [index for index in range(len(rows[0])) if any(row[index] for row in rows[1:])]
    lines = columns([[row[index] for index in filled] for row in rows])
    return [*lines, "Returns are per capita, ± one standard error."]


def _line_ups(entries: Sequence[ScenarioRecord]) -> list[str]:
    rows = [["run", "players", "return", "partner", "players", "return", "episodes"]]
    rows += [
        [
            *(e["run"], str(e["players"]), with_error(e[FOCAL], e["standard_error"])),
            *(e["partner"], str(e["partner_players"])),
            with_error(e["background_per_capita_return"], e["background_standard_error"]),
            f"{e['episodes']:,}",
        ]
        for e in entries
    ]
    return [*columns(rows), "Returns are per capita, ± one standard error."]


def _matrix(evaluation: Evaluation) -> list[str]:
    """Return the matrix of returns, and below it that of the win rates."""
    names = [side.label for side in evaluation.sides]

    def matrix(texts: Sequence[str]) -> list[str]:
        cells = {
            (e["run"], e["partner"]): text for e, text in zip(evaluation.cells, texts, strict=True)
        }
        rows = [[run, *(cells.get((run, partner), "") for partner in names)] for run in names]
        return columns([["", *names], *rows])

    sides = evaluation.side_records
    hosts = [(side["label"], side["partners"] or ()) for side in sides]
    met = [{host, side["label"]} for host, ids in hosts for side in sides if side["run_id"] in ids]
    marks = [" *" * ({e["run"], e["partner"]} in met) for e in evaluation.cells]
    returns = [with_error(e[FOCAL], e["standard_error"]) for e in evaluation.cells]
    lines = matrix(list(map(str.__add__, returns, marks)))
    lines.append(
        "The return per capita of the row's policies beside the column's, ± one standard error."
    )
    if any(marks):
        lines.append("* One of the two runs was a guest in the other's training.")
    if scores.has_winners(evaluation.cells):
        lines += matrix(
            [with_error(e["win_rate"], e["win_rate_standard_error"]) for e in evaluation.cells]
        )
        lines.append("The row's win rate against the column. A draw counts half.")
    return lines
