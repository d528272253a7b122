"""`policies.overrides` is written as differences from the spec's own blocks, and checked whole."""

from typing import Any

from harness.spec.algorithm import RUN_WIDE_KEYS
from harness.spec.algorithms import settings_class
from harness.spec.draft import expand_shorthand
from harness.spec.learning import without_removed

# An override that has this key starts from that kind's defaults, and not from the spec's block.
_KINDS = {"network": "kind", "algorithm": "name"}
# Even then it inherits these.
_SAMPLING_KEYS = (*RUN_WIDE_KEYS, "agent_steps_per_update")


def completed(data: dict[str, Any]) -> dict[str, Any]:
    """A spec's data with each override's blocks filled in."""
    policies = data.get("policies")
    overrides = policies.get("overrides") if isinstance(policies, dict) else None
    if not isinstance(overrides, dict):
        return data
    filled = {
        pattern: {key: _fill(key, block, data) for key, block in own.items()}
        if isinstance(own, dict)
        else own
        for pattern, own in overrides.items()
    }
    return {**data, "policies": {**data["policies"], "overrides": filled}}


def reduce_to_differences(data: dict[str, Any]) -> None:
    """Undoes `completed`, so that a change to the spec's own blocks still reaches every policy."""
    for own in data["policies"]["overrides"].values():
        for key in _KINDS.keys() & own.keys():
            is_alike = own[key][_KINDS[key]] == data[key][_KINDS[key]]
            inherited = own[key] if is_alike else _SAMPLING_KEYS
            same = {k for k in inherited if data[key].get(k) == own[key].get(k)}
            own[key] = {k: value for k, value in own[key].items() if k not in same}


def _fill(key: str, block: Any, data: dict[str, Any]) -> Any:
    block = without_removed(expand_shorthand(key, block) or block)
    shared = data.get(key) or {}
    shared = expand_shorthand(key, shared) or shared
    if key not in _KINDS or not isinstance(block, dict) or not isinstance(shared, dict):
        return block
    if _KINDS[key] not in block:
        return {**shared, **block}
    if key == "network":
        return block
    settings = settings_class(shared.get("name"))
    sampling = {
        "max_lag": settings.model_fields["max_lag"].default,
        **settings.with_defaults(without_removed(shared)),
    }
    return {**{k: sampling[k] for k in _SAMPLING_KEYS if k in sampling}, **block}
