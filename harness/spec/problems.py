"""Puts pydantic's errors into words, each with the file and line or the flag that it comes from."""

from typing import Any

from pydantic import ValidationError

from harness.spec.criteria import POLICY_BUDGET, SEVERAL, SINGLE
from harness.spec.draft import Draft
from harness.spec.environment import UnitySpec
from harness.spec.quantities import show
from harness.spec.yaml_text import KeyPath, dotted

_BOUNDS = {
    "greater_than": "more than {gt:,}",
    "greater_than_equal": "at least {ge:,}",
    "less_than": "less than {lt:,}",
    "less_than_equal": "at most {le:,}",
}
_SHAPES = {
    "model_type": "a mapping of keys and values",
    "dict_type": "a mapping of keys and values",
    "list_type": "a list",
    "tuple_type": "a pair, as in [0, 1]",
}


def explain(draft: Draft, error: ValidationError, at: KeyPath = ()) -> list[str]:
    """`at` is the part of the draft that was checked."""
    found = [((*at, *_path(draft, detail)), _text(detail)) for detail in error.errors()]
    return [
        located(draft, path, text)
        for path, text in found
        # An override inherits the mistakes of the spec's own blocks.
        if path[:2] != ("policies", "overrides") or (path[3:], text) not in found
    ]


def located(draft: Draft, path: KeyPath, text: str) -> str:
    missing = draft.phase is not None and path[:1] not in draft.origins
    phase = f"phase {draft.phase}: " if missing else ""
    return f"{draft.origin(path)}: {phase}{dotted(path)}: {text}"


def _path(draft: Draft, detail: Any) -> KeyPath:
    """As the user wrote it, without the steps that pydantic and our shorthands add."""
    path = tuple(key for key in detail["loc"] if key not in (SINGLE, SEVERAL))
    if path[:3] == ("stop", "target", 0) and not isinstance(draft.get("stop", "target"), list):
        path = ("stop", "target", *path[3:])
    if path[:2] == ("stop", POLICY_BUDGET) and not isinstance(draft.get(*path[:2]), dict):
        path = path[:2]
    return path


def _text(detail: Any) -> str:
    kind, value, place = detail["type"], detail["input"], detail["loc"]
    if kind == "extra_forbidden" and place in [("env", key) for key in UnitySpec.model_fields]:
        text = "is for Unity games, and this experiment's is not one. Leave it out."
    elif kind == "extra_forbidden":
        text = f"unknown key. {_remedy_for_unknown(str(place[-1]), value)}"
    elif kind == "value_error":
        text = str(detail["ctx"]["error"])
    elif kind == "missing":
        text = "is missing. Add it."
    elif kind in _BOUNDS:
        text = f"must be {_BOUNDS[kind].format(**detail['ctx'])}, not {show(value)}."
    elif kind in _SHAPES:
        text = f"must be {_SHAPES[kind]}, not {show(value)}."
    else:
        text = f"{detail['msg'].replace(' after validation', '')}."
    return text


def _remedy_for_unknown(key: str, nearest: str) -> str:
    if key.isdigit():
        return "Inside { } a comma ends the value: write 1_000_000, not 1,000,000."
    if ":" in key or "=" in key:
        return "Write `key: value`, with a space after the colon."
    return nearest
