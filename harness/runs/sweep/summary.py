"""How a sweep stands: its rows, scores and winner, for summary.json and for the terminal."""

import json
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, TypedDict, cast

from harness.console.progress_text import NO_EPISODE
from harness.data.trial_result import SCHEDULER
from harness.metrics import uncertainty
from harness.metrics.records import Status
from harness.metrics.scores import mean_and_error
from harness.metrics.uncertainty import MeanEstimate
from harness.reporting.setting import setting_of
from harness.runs.setup.folder import ADDITIVE_COUNTERS, NO_RETURN
from harness.runs.sweep.state import SweepRun, SweepState, TrialParams
from harness.store.run_folder import WINNER, RunFolder
from harness.text import columns, counted, figure

# What a row takes from its run's summary, beside the counters.
_LISTED = ("status", "stop_reason", "stop_criterion", "env_steps", *NO_RETURN)


class Row(TypedDict):
    """One run, as `runs` in a sweep's summary.json lists it."""

    folder: str
    trial: int
    settings: TrialParams
    # Finished runs with the same value here differ only in their seed.
    setting_id: str | None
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
    # Seeds and suites have neither of these two. `winner` is the index of a trial.
    goal: NotRequired[str]
    winner: NotRequired[int | None]
    # The swept keys whose trials all ended alike.
    without_effect: NotRequired[list[str]]
    runs: list[Row]


def row_of(state: SweepState, run: SweepRun) -> Row:
    """Return a run's row, from the summary in its folder."""
    summary = state.folder(run).summary() or {"status": "waiting"}
    lessons_left = state.summary(run).get("lessons_left", 0)
    is_finished = summary.get("status") == "finished"
    row = {
        "folder": run.name,
        "trial": run.trial,
        "settings": state.trial_params[run.trial],
        "setting_id": setting_of(state.folder(run)).key if is_finished else None,
        "score": None if lessons_left else state.score(run),
        "lessons_left": lessons_left,
        **{key: summary.get(key) for key in _LISTED},
        **{key: summary.get(key, 0) for key in ADDITIVE_COUNTERS},
    }
    return cast(Row, row)


def trial_scores(rows: Sequence[Row], trials: int, with_stopped: bool = True) -> list[float | None]:
    """Return each trial's mean over its seeds, or None unless all have finished with a score.

    They must also be of one setting, which a resume with other code or settings can undo.
    Without `with_stopped`, a run that the scheduler has stopped does not count as finished.
    """
    scores: list[list[float]] = [[] for _ in range(trials)]
    incomplete = _mixed_trials(rows)
    for row in rows:
        is_left_out = row["stop_criterion"] == SCHEDULER and not with_stopped
        if row["status"] != "finished" or is_left_out or row["score"] is None:
            incomplete.add(row["trial"])
        else:
            scores[row["trial"]].append(row["score"])
    return [None if i in incomplete else statistics.fmean(scores[i]) for i in range(trials)]


def _mixed_trials(rows: Sequence[Row]) -> set[int]:
    """Return the trials whose finished seeds are not all of one setting."""
    settings = {(row["trial"], row["setting_id"]) for row in rows if row["setting_id"]}
    return {trial for trial, count in Counter(trial for trial, _ in settings).items() if count > 1}


def _pooled(rows: Sequence[Row]) -> list[Row]:
    """Return the largest set of these runs that have a score and differ only in their seed."""
    sets: dict[str | None, list[Row]] = {}
    for row in rows:
        if row["status"] == "finished" and row["score"] is not None:
            sets.setdefault(row["setting_id"], []).append(row)
    return max(sets.values(), key=len, default=[])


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
    chosen = _pooled([row for row in rows if not sweep or row["trial"] == best])
    if state.spec.substrates:  # Their returns have no common scale.
        chosen = []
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
    mean, error = mean_and_error([cast(float, row["return_per_capita"]) for row in rows])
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
    for key in summary.get("without_effect", []):
        lines.append(f"{key} had no effect: its trials ended with the same weights and scores.")
    if run.is_suite():
        lines.append("For scores beside DeepMind's, give this suite's folder to `evaluate`.")
    if "winner" in summary:
        lines += _verdict(run, summary, rows)
        rows = [row for row in rows if row["trial"] == summary["winner"]]
    if score := summary.get("score"):
        if score["runs"] > 1:
            lines.append(f"{metric}: {uncertainty.describe(score)}.")
        pooled = _pooled(rows)
        if left_out := [row["folder"] for row in rows if row not in pooled]:
            lines.append(
                f"The score leaves out {', '.join(left_out)}, as only seeds that finished with "
                "the same code and settings are pooled."
            )
    return lines


def _verdict(run: RunFolder, summary: Mapping[str, Any], rows: Sequence[Row]) -> list[str]:
    """Return the lines on a sweep's winner, and on the trials that could not compete."""
    lines = [
        f"Trial {trial} has no score, as its seeds were not trained with one code and one spec."
        for trial in sorted(_mixed_trials(rows))
    ]
    scores = trial_scores(rows, max((row["trial"] for row in rows), default=-1) + 1, False)
    if (best := summary["winner"]) is None:
        are_alike = summary.get("without_effect") and any(each is not None for each in scores)
        cause = "All trials ended alike" if are_alike else "No trial has finished with a score"
        return [*lines, f"{cause}, so there is no winner."]
    params = describe_params(next(row["settings"] for row in rows if row["trial"] == best))
    ties = scores.count(scores[best]) - 1
    tie = f" It is tied with {counted(ties, 'other trial')}." if ties else ""
    return [*lines, f"Best: {params}.{tie} Spec: {run.path / WINNER}"]


def describe_params(params: Mapping[str, Any]) -> str:
    """Return a trial's settings as `key=value, ...`."""
    shown = {k: v if isinstance(v, str) else json.dumps(v) for k, v in params.items()}
    return ", ".join(f"{key}={value}" for key, value in shown.items())


def _end_of(row: Row) -> str:
    if row["stop_criterion"] == SCHEDULER:
        return "stopped by the scheduler"
    return f"met {row['stop_criterion']}" if row["status"] == "finished" else str(row["status"])
