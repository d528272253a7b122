"""Finds the numbers in a line of metrics.jsonl by name, such as `social/peace` or `entropy`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from envs.errors import suggest
from harness.errors import InputError
from harness.metrics.episodes import value_of
from harness.metrics.scores import FOCAL
from harness.reporting.arms import Arm
from harness.spec.blocks.criteria import BEHAVIOUR, ELO, METRICS, SOCIAL

CUSTOM, EVALUATION = "custom/", "evaluation/"
_TITLES = {"return_per_capita": "Return per capita", ELO: "Elo"}


def read_metric(name: str, line: Mapping[str, Any]) -> float | None:
    """Return a metric of a line or a summary. A learner's statistic is the mean over policies."""
    if name in (*METRICS, ELO, "env_steps_per_second") or name.startswith((BEHAVIOUR, SOCIAL)):
        return value_of(line, name)
    if name.startswith(EVALUATION):
        entry = line.get("evaluation", {}).get(name.removeprefix(EVALUATION), {})
        value: float | None = entry.get(FOCAL)
        return value
    if name.startswith(CUSTOM):
        return dict(flat_items(line.get("custom", {}), CUSTOM)).get(name)
    policies = line.get("policies", {}).values()
    values = [policy[name] for policy in policies if policy.get(name) is not None]
    return sum(values) / len(values) if values else None


def learning_metrics(arms: Sequence[Arm]) -> list[str]:
    """Return the names of all that learners and users' code have logged in any of these runs."""
    names: dict[str, None] = {}
    for line in _lines(arms):
        for policy in line.get("policies", {}).values():
            names |= {k: None for k, v in policy.items() if isinstance(v, int | float)}
        names |= {name: None for name, _ in flat_items(line.get("custom", {}), CUSTOM)}
    return [name for name in names if name not in METRICS]


def checked_metrics(wanted: Sequence[str], arms: Sequence[Arm]) -> list[str]:
    """Return the full names of these metrics, or raise `InputError` for one that no run has.

    A name may lack its prefix, as `peace` does.
    """
    known = dict.fromkeys([*METRICS, "env_steps_per_second", *learning_metrics(arms)])
    for line in _lines(arms):
        for group in ("behaviour", "social", "evaluation"):
            known |= {f"{group}/{k}": None for k, v in line.get(group, {}).items() if v is not None}
        known |= {ELO: None} if "self_play" in line else {}
    found = []
    for name in wanted:
        typed = name.strip().lower().replace("behavior/", BEHAVIOUR)
        whole = [each for each in known if each.lower() == typed]
        matches = whole or [each for each in known if each.lower().endswith(f"/{typed}")]
        if len(matches) != 1:
            remedy = f"Say which: {', '.join(matches)}." if matches else suggest(name, known)
            raise InputError(f"--metric: '{name}' is not one metric of these runs. {remedy}")
        found += matches
    return list(dict.fromkeys(found))


def title_of(name: str) -> str:
    """Return a metric's name for an axis or a table's header."""
    if name.startswith(EVALUATION):
        return f"Return in {name.removeprefix(EVALUATION)}"
    words = name.rpartition("/")[2].replace("_", " ")
    return _TITLES.get(name, words[:1].upper() + words[1:])


def flat_items(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value that is no mapping, with its keys joined by slashes."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flat_items(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _lines(arms: Sequence[Arm]) -> Iterator[Mapping[str, Any]]:
    return (line for arm in arms for run in arm.runs for line in run.lines)
