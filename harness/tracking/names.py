"""The names under which W&B shows metrics. The part before `/` is the section of its page."""

from collections.abc import Mapping
from typing import Any

from harness.spec.blocks.criteria import METRICS
from harness.store.tensorboard import scalars

ENV_STEPS = "env_steps"
_RENAMED = {
    "return_per_capita": "returns/per_capita",
    "total_return": "returns/total",
    "shaped_return_per_capita": "returns/shaped_per_capita",
    "length": "progress/episode_length",
    **{name: f"progress/{name}" for name in ("agent_steps", "episodes", "seconds", "restarts")},
    **{name: f"speed/{name}" for name in ("env_steps_per_second", "agent_steps_per_second")},
    **{name: name for name in (ENV_STEPS, "behaviour", "social", "shaping", "game", "custom")},
    "pipeline": "speed",
}


def tidy(line: Mapping[str, Any]) -> dict[str, float]:
    """Return the numbers in a line of metrics.jsonl, by their names in W&B. Nulls are left out."""
    named = {new: line.get(old) for old, new in _RENAMED.items()}
    policies = line.get("policies", {})
    for policy, values in policies.items():
        named[f"returns/policy/{policy}"] = values.get("return_per_capita")
        if len(policies) > 1:
            named[f"behaviour_by_policy/{policy}"] = values.get("behaviour")
        for name in values.keys() - {*METRICS, "behaviour", "schedules"}:
            named[f"learning/{name}/{policy}"] = values[name]
        for name, value in values.get("schedules", {}).items():
            named[f"schedules/{name}/{policy}"] = value
    named["elo"] = line.get("self_play", {}).get("elo")
    lesson = line.get("lesson_index")
    named["lesson" if isinstance(lesson, dict) else "lesson/index"] = lesson
    seconds = line.get("update_seconds", {})
    if env_steps := seconds.get("total", 0) * line.get("env_steps_per_second", 0):
        named["ms_per_env_step"] = {part: 1000 * time / env_steps for part, time in seconds.items()}
    for scenario, entry in line.get("evaluation", {}).items():
        named[f"evaluation/{scenario}"] = entry.get("focal_per_capita_return")
    return dict(scalars(named))
