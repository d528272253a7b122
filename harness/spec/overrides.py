"""Conversion of `policies.overrides` between differences, as written, and whole blocks."""

from typing import Any

from harness.spec.blocks.algorithm import RUN_WIDE_KEYS
from harness.spec.blocks.algorithms import settings_class
from harness.spec.draft import expand_shorthand
from harness.spec.section import without_nulls

# By block. An override that has this key starts from the defaults, not from the top-level block.
_KIND_KEYS = {"network": "kind", "algorithm": "name"}
# Even then, the override inherits these keys from the top-level `algorithm`.
_SAMPLING_KEYS = (*RUN_WIDE_KEYS, "agent_steps_per_update")


def fill_in(data: dict[str, Any]) -> dict[str, Any]:
    """Return a spec's unchecked data with each override's blocks made whole."""
    policies = data.get("policies")
    overrides = policies.get("overrides") if isinstance(policies, dict) else None
    if not isinstance(overrides, dict):
        return data
    filled = {
        pattern: {key: _fill_block(key, block, data) for key, block in override.items()}
        if isinstance(override, dict)
        else override
        for pattern, override in overrides.items()
    }
    return {**data, "policies": {**data["policies"], "overrides": filled}}


def reduce_to_differences(data: dict[str, Any]) -> None:
    """Undo `fill_in` in place, so that a change to a top-level block still reaches every policy."""
    for override in data["policies"]["overrides"].values():
        for key in _KIND_KEYS.keys() & override.keys():
            block, top_level = override[key], data[key]
            kind_key = _KIND_KEYS[key]
            # A difference cannot say that a key is unset, so such a block is written whole.
            sets_all = without_nulls(top_level).keys() <= without_nulls(block).keys()
            is_difference = sets_all and block[kind_key] == top_level[kind_key]
            inherited = block if is_difference else _SAMPLING_KEYS
            same = {name for name in inherited if top_level.get(name) == block.get(name)}
            override[key] = {name: value for name, value in block.items() if name not in same}


def _fill_block(key: str, block: Any, data: dict[str, Any]) -> Any:
    block = without_nulls(expand_shorthand(key, block) or block)
    top_level = data.get(key) or {}
    top_level = expand_shorthand(key, top_level) or top_level
    if key not in _KIND_KEYS or not isinstance(block, dict) or not isinstance(top_level, dict):
        return block
    if _KIND_KEYS[key] not in block:
        return {**top_level, **block}
    if key == "network":
        return block
    settings = settings_class(top_level.get("name"))
    sampling = {
        "max_lag": settings.model_fields["max_lag"].default,
        **settings.with_defaults(without_nulls(top_level)),
    }
    return {**{k: sampling[k] for k in _SAMPLING_KEYS if k in sampling}, **block}
