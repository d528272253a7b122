"""Pydantic's errors as messages, each with the file and line or the flag that caused it."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from harness.redaction import FROM_ENV, is_variable, remember
from harness.spec.blocks.criteria import POLICY_BUDGET, SEVERAL, SINGLE
from harness.spec.blocks.environment import UnitySpec
from harness.spec.draft import Draft
from harness.spec.quantities import show
from harness.spec.variables import MISPLACED
from harness.spec.yaml_text import KeyPath, dotted

# One member of `ValidationError.errors()`.
_ErrorDetails = Mapping[str, Any]

# In an origin, it comes before the key that the user wrote, if that has been translated.
AS_KEY = "\0"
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
    """Return a message for each error. `at` is the path of the part that was checked."""
    remember(draft.data)
    found = [((*at, *_written_path(draft, detail)), _message(detail)) for detail in error.errors()]
    return [
        located(draft, path, text)
        for path, text in found
        # An override inherits the mistakes of the top-level blocks, which are listed already.
        if path[:2] != ("policies", "overrides") or (path[3:], text) not in found
    ]


def located(draft: Draft, path: KeyPath, text: str) -> str:
    """Return a message with its origin and key in front, as in "a.yaml:3: stop.time: ..."."""
    missing = draft.phase is not None and path[:1] not in draft.origins
    phase = f"phase {draft.phase}: " if missing else ""
    origin, _, key = draft.origin(path).partition(AS_KEY)
    return f"{origin}: {phase}{key or dotted(path)}: {text}"


def _written_path(draft: Draft, detail: _ErrorDetails) -> KeyPath:
    """Return an error's path as the user wrote it, without what pydantic and shorthands add."""
    path = tuple(key for key in detail["loc"] if key not in (SINGLE, SEVERAL))
    if path[:3] == ("stop", "target", 0) and not isinstance(draft.get("stop", "target"), list):
        path = ("stop", "target", *path[3:])
    if path[:2] == ("stop", POLICY_BUDGET) and not isinstance(draft.get(*path[:2]), dict):
        path = path[:2]
    return path


def _message(detail: _ErrorDetails) -> str:
    kind, value, path = detail["type"], detail["input"], detail["loc"]
    if is_variable(value) or path[-1:] == (FROM_ENV,):
        text = MISPLACED
    elif kind == "extra_forbidden" and path in [("env", key) for key in UnitySpec.model_fields]:
        text = "is for Unity games, and this experiment's is not one. Leave it out."
    elif kind == "extra_forbidden":
        text = f"unknown key. {_remedy_for_unknown(str(path[-1]), value)}"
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
