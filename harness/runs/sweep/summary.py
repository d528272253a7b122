"""How a group of runs stands: as its summary.json, its winner's spec, and in words."""

import json
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from harness.console.progress_text import NO_EPISODE
from harness.metrics import uncertainty
from harness.runs.setup.folder import SUMMED
from harness.runs.sweep.asha import SCHEDULER
from harness.runs.sweep.state import SweepState
from harness.store.run_folder import WINNER, RunFolder
from harness.text import columns, figure

_LISTED = ("status", "stop_reason", "stop_criterion", "env_steps", "return_per_capita")

Row = dict[str, Any]


def rows_of(state: SweepState) -> list[Row]:
    rows = []
    for member in state.members():
        own = state.folder(member).summary() or {"status": "waiting"}
        rows.append(
            {
                "folder": member.name,
                "trial": member.trial,
                "settings": state.trial_params[member.trial],
                "score": state.score(member),
                **{key: own.get(key) for key in _LISTED},
                **{key: own.get(key, 0) for key in SUMMED},
            }
        )
    return rows


def trial_scores(rows: Sequence[Row], count: int, with_cut: bool = True) -> list[float | None]:
    """Each trial's mean over its seeds. None unless all of them have finished with a score."""
    scores: list[list[Any]] = [[] for _ in range(count)]
    for row in rows:
        counts = row["status"] == "finished" and (with_cut or row["stop_criterion"] != SCHEDULER)
        scores[row["trial"]].append(row["score"] if counts else None)
    return [None if None in own else statistics.fmean(own) for own in scores]


def winner(state: SweepState, rows: Sequence[Row]) -> int | None:
    """A trial that was cut has only an early score, so it cannot win."""
    if (sweep := state.spec.sweep) is None:
        return None
    scores = enumerate(trial_scores(rows, len(state.trial_params), with_cut=False))
    ranked = {trial: sweep.sign * score for trial, score in scores if score is not None}
    return max(ranked, key=ranked.__getitem__, default=None)


def statistics_of(state: SweepState, rows: Sequence[Row]) -> dict[str, Any]:
    """The scores are those of all finished seeds, or in a sweep, of the winner's."""
    sweep, best = state.spec.sweep, winner(state, rows)
    chosen = [r for r in rows if r["status"] == "finished" and (not sweep or r["trial"] == best)]
    returns = [row["return_per_capita"] for row in chosen if row["return_per_capita"] is not None]
    scores = [row["score"] for row in chosen if row["score"] is not None]
    return {
        **{key: sum(row[key] for row in rows) for key in SUMMED},
        "return_per_capita": statistics.fmean(returns) if returns else None,
        "metric": sweep.metric if sweep else "return_per_capita",
        "score": uncertainty.estimate(scores) if scores else None,
        **({"goal": sweep.goal, "winner": best} if sweep else {}),
        "runs": list(rows),
    }


def describe_sweep(run: RunFolder) -> list[str]:
    summary = run.summary()
    rows, metric = summary.get("runs", []), summary.get("metric")
    table = [["run", "env steps", str(metric), "end", "settings"]]
    for row in rows:
        shown = NO_EPISODE if row["score"] is None else figure(row["score"])
        steps, settings = f"{row['env_steps']:,}", describe_params(row["settings"])
        table.append([row["folder"], steps, shown, _end_of(row), settings])
    lines = columns(table if "winner" in summary else [cells[:-1] for cells in table])
    if score := summary.get("score"):
        best = [row for row in rows if row["trial"] == summary.get("winner")]
        if best:
            lines.append(f"Best: {describe_params(best[0]['settings'])}. Spec: {run.path / WINNER}")
        if score["runs"] > 1:
            lines.append(
                f"Over {score['runs']} seeds, {metric} has an interquartile mean of "
                f"{figure(score['value'])} (95% interval {figure(score['low'])} to "
                f"{figure(score['high'])})."
            )
    elif "winner" in summary:
        lines.append("No trial has finished with a score, so there is no winner.")
    return lines


def describe_params(params: Mapping[str, Any]) -> str:
    shown = {k: v if isinstance(v, str) else json.dumps(v) for k, v in params.items()}
    return ", ".join(f"{key}={value}" for key, value in shown.items())


def _end_of(row: Row) -> str:
    if row["stop_criterion"] == SCHEDULER:
        return "stopped by the scheduler"
    return f"met {row['stop_criterion']}" if row["status"] == "finished" else str(row["status"])
