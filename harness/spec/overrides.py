"""`policies.overrides` is written as differences from the spec's own blocks, and checked whole."""

from typing import Any

from harness.spec.draft import expand_shorthand
from harness.spec.learning import without_removed

BLOCKS = ("network", "algorithm")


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
        for key, block in own.items():
            if block.get("kind") == data[key].get("kind"):
                own[key] = {k: value for k, value in block.items() if data[key].get(k) != value}


def _fill(key: str, block: Any, data: dict[str, Any]) -> Any:
    block = without_removed(expand_shorthand(key, block) or block)
    shared = data.get(key) or {}
    shared = expand_shorthand(key, shared) or shared
    # A network of another kind starts from that kind's defaults.
    if (
        key in BLOCKS
        and isinstance(block, dict)
        and isinstance(shared, dict)
        and "kind" not in block
    ):
        return {**shared, **block}
    return block
