"""An evaluation's results, for a terminal."""

from collections.abc import Iterator, Sequence

from harness.evaluation.results import ResultWriter
from harness.metrics.scores import FOCAL, ScenarioScores
from harness.rollout.adapters.kind import kind_of
from harness.spec.criteria import SOCIAL_MEASURES
from harness.text import columns, figure, with_error

_MOST_NAMED = 20


def describe(records: Sequence[ResultWriter], cross_play: bool) -> Iterator[str]:
    entries = [entry for record in records for entry in record.entries]
    if played := [entry for entry in entries if entry["episodes"]]:
        yield from _matrix(records[0]) if cross_play else _table(played)
    if cut := sum(entry["cut_short"] for entry in played):
        yield f"{cut:,} episodes were cut off at --max-length, and count with what they had earned."
    skipped: dict[str, dict[str, None]] = {}
    for entry in (entry for entry in entries if "skipped" in entry):
        skipped.setdefault(entry["skipped"], {})[entry["scenario"]] = None
    for reason, names in skipped.items():
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        yield f"Skipped: {', '.join(list(names)[:_MOST_NAMED])}{more}. {reason}"
    verdicts = []
    for record in (record for record in records if record.job.tasks and record.job.scenarios):
        target = record.job.targets[0]
        substrate = kind_of(target.phase.spec.env).substrate
        verdicts.append(
            f"Score of {target.label} on {substrate}: {figure(record.score)}"
            if isinstance(record.score, float)
            else f"There is no score for {substrate}, as {record.score}."
        )
    yield from dict.fromkeys(verdicts)


def _table(entries: Sequence[ScenarioScores]) -> list[str]:
    rows = [["run", "scenario", "episodes", "focal return", "background", "normalised"]]
    rows[0] += ["random", "best baseline", *SOCIAL_MEASURES]
    for entry in entries:
        methods = (entry["baselines"] or {}).get("methods", {})
        best = max(methods, key=methods.get, default=None)
        rows.append(
            [
                *(entry["run"], entry["scenario"], f"{entry['episodes']:,}"),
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
        for name, own in entry["policies"].items() if len(entry["policies"]) > 1 else ():
            score = with_error(own["return_per_capita"], own["standard_error"])
            cells = ["", f"  {name}", f"{own['episodes']:,}", score]
            rows.append(cells + [""] * (len(rows[0]) - len(cells)))
    filled = [index for index in range(len(rows[0])) if any(row[index] for row in rows[1:])]
    lines = columns([[row[index] for index in filled] for row in rows])
    return [*lines, "Returns are per capita, ± one standard error."]


def _matrix(record: ResultWriter) -> list[str]:
    names = [target.label for target in record.job.targets]
    cells = {
        (e["run"], e["partner"]): with_error(e[FOCAL], e["standard_error"]) for e in record.entries
    }
    rows = [[run, *(cells.get((run, partner), "") for partner in names)] for run in names]
    note = "The return per capita of the row's policies beside the column's, ± one standard error."
    return [*columns([["", *names], *rows]), note]
