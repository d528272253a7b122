"""How a sweep stands: its rows, scores and winner, for summary.json and for the terminal."""

import json
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, TypedDict, cast

from harness.console.progress_text import NO_EPISODE
from harness.data.trial_result import SCHEDULER
from harness.metrics import uncertainty
from harness.metrics.records import Status
from harness.metrics.scores import mean_and_error
from harness.metrics.uncertainty import MeanEstimate
from harness.runs.setup.folder import ADDITIVE_COUNTERS, NO_RETURN
from harness.runs.sweep.state import SweepRun, SweepState, TrialParams
from harness.store.run_folder import WINNER, RunFolder
from harness.text import columns, figure

# What a row takes from its run's summary, beside the counters.
_LISTED = ("status", "stop_reason", "stop_criterion", "env_steps", *NO_RETURN)


class Row(TypedDict):
    """One run, as `runs` in a sweep's summary.json lists it."""

    folder: str
    trial: int
    settings: TrialParams
    # None unless it has reached its last lesson.
    score: float | None
    lessons_left: int
    # A run that has not begun is `waiting`.
    status: Status | Literal["waiting"] | None
    stop_reason: str | None
    stop_criterion: str | None
    env_steps: int
    return_per_capita: float | None
    return_standard_error: float | None
    return_episodes: int | None
    agent_steps: int
    episodes: int
    iterations: int
    seconds: float


class SweepStatistics(TypedDict):
    """A sweep's summary.json after its header. The counters are sums over all runs."""

    env_steps: int
    agent_steps: int
    episodes: int
    iterations: int
    seconds: float
    # The mean over the seeds. With several, its error is that between them.
    return_per_capita: float | None
    return_standard_error: float | None
    return_episodes: int
    metric: str
    score: MeanEstimate | None
    # Seeds alone have neither of these two. `winner` is the index of a trial.
    goal: NotRequired[str]
    winner: NotRequired[int | None]
    runs: list[Row]


def row_of(state: SweepState, run: SweepRun) -> Row:
    """Return a run's row, from the summary in its folder."""
    summary = state.folder(run).summary() or {"status": "waiting"}
    lessons_left = state.summary(run).get("lessons_left", 0)
    row = {
        "folder": run.name,
        "trial": run.trial,
        "settings": state.trial_params[run.trial],
        "score": None if lessons_left else state.score(run),
        "lessons_left": lessons_left,
        **{key: summary.get(key) for key in _LISTED},
        **{key: summary.get(key, 0) for key in ADDITIVE_COUNTERS},
    }
    return cast(Row, row)


def trial_scores(rows: Sequence[Row], trials: int, with_stopped: bool = True) -> list[float | None]:
    """Return each trial's mean over its seeds, or None unless all have finished with a score.

    Without `with_stopped`, a run that the scheduler has stopped does not count as finished.
    """
    scores: list[list[float]] = [[] for _ in range(trials)]
    incomplete = set()
    for row in rows:
        is_left_out = row["stop_criterion"] == SCHEDULER and not with_stopped
        if row["status"] != "finished" or is_left_out or row["score"] is None:
            incomplete.add(row["trial"])
        else:
            scores[row["trial"]].append(row["score"])
    return [None if i in incomplete else statistics.fmean(scores[i]) for i in range(trials)]


def winner(state: SweepState, rows: Sequence[Row]) -> int | None:
    """Return the best trial's index. One that was stopped has only an early score, and loses."""
    if (sweep := state.spec.sweep) is None:
        return None
    scores = enumerate(trial_scores(rows, len(state.trial_params), with_stopped=False))
    ranked = {trial: sweep.sign * score for trial, score in scores if score is not None}
    return max(ranked, key=ranked.__getitem__, default=None)


def statistics_of(state: SweepState, rows: Sequence[Row]) -> SweepStatistics:
    """Return the totals of all runs, and the scores of the winner's seeds or of all seeds."""
    sweep = state.spec.sweep
    best = winner(state, rows)
    chosen = [r for r in rows if r["status"] == "finished" and (not sweep or r["trial"] == best)]
    scores = [row["score"] for row in chosen if row["score"] is not None]
    by_key: Sequence[Mapping[str, Any]] = rows
    found = {
        **{key: sum(row[key] for row in by_key) for key in ADDITIVE_COUNTERS},
        **_joint_return(chosen),
        "metric": sweep.metric if sweep else "return_per_capita",
        "score": uncertainty.estimate(scores) if scores else None,
        **({"goal": sweep.goal, "winner": best} if sweep else {}),
        "runs": list(rows),
    }
    return cast(SweepStatistics, found)


def _joint_return(rows: Sequence[Row]) -> dict[str, float | None]:
    """Return the final return of the runs that have one in their last lesson."""
    rows = [row for row in rows if row["return_per_capita"] is not None and not row["lessons_left"]]
    mean, error = mean_and_error([row["return_per_capita"] for row in rows])
    return {
        "return_per_capita": mean,
        "return_standard_error": rows[0]["return_standard_error"] if len(rows) == 1 else error,
        "return_episodes": sum(row["return_episodes"] or 0 for row in rows),
    }


def describe_sweep(run: RunFolder) -> list[str]:
    """Return the lines that end a sweep: a table of its runs, and its winner."""
    summary = run.summary()
    rows: list[Row] = summary.get("runs", [])
    metric = summary.get("metric")
    table = [["run", "env steps", str(metric), "end", "settings"]]
    for row in rows:
        shown = NO_EPISODE if row["score"] is None else figure(row["score"])
        if row.get("lessons_left"):
            shown = "not in the last lesson"
        settings = describe_params(row["settings"])
        table.append([row["folder"], f"{row['env_steps']:,}", shown, _end_of(row), settings])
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
    """Return a trial's settings as `key=value, ...`."""
    shown = {k: v if isinstance(v, str) else json.dumps(v) for k, v in params.items()}
    return ", ".join(f"{key}={value}" for key, value in shown.items())


def _end_of(row: Row) -> str:
    if row["stop_criterion"] == SCHEDULER:
        return "stopped by the scheduler"
    return f"met {row['stop_criterion']}" if row["status"] == "finished" else str(row["status"])
