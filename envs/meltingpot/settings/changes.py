"""Gives the components in a substrate's settings other arguments."""

import fnmatch
import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

from envs.errors import EnvSetupError, suggest
from envs.meltingpot.components import components_in, objects_in
from envs.meltingpot.settings.declarations import Declaration, Declarations

# Settings reach Lua as text, which it converts wherever it can.
_READ_AS_ANOTHER_TYPE = re.compile(r"true|false|\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_TYPE_NAMES = {
    bool: "true or false",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping",
}


def change_components(
    simulation: Mapping[str, Any],
    changes: Mapping[str, Mapping[str, Any]],
    declared: Declarations,
) -> None:
    """Give components other arguments, in place. A key is `Component` or `object/Component`."""
    objects = list(objects_in(simulation))
    for key, arguments in changes.items():
        pattern, _, name = key.rpartition("/")
        owners = [each for own, each in objects if fnmatch.fnmatchcase(own, pattern or "*")]
        if not owners:
            names = {own for own, _ in objects}
            raise EnvSetupError(f"components: no object is '{pattern}'. {suggest(pattern, names)}")
        present = list(components_in(owners))
        if not (chosen := [each for each in present if each["component"] == name]):
            names = {each["component"] for each in present}
            where = f"'{pattern}'" if pattern else "this game"
            raise EnvSetupError(f"components: {where} has no '{name}'. {suggest(name, names)}")
        own = declared.get(name, {})
        known = {argument: each.example for argument, each in own.items()}
        for each in chosen:
            known |= each.get("kwargs", {})
        known.pop("name", None)
        for argument, value in arguments.items():
            if argument not in known:
                raise EnvSetupError(
                    f"components: {name} has no argument '{argument}'. {suggest(argument, known)}"
                )
            _check_type(f"{key}.{argument}", value, known[argument])
            if value in ([], (), {}) and not own.get(argument, Declaration()).can_be_empty:
                raise EnvSetupError(f"components: {key}.{argument} cannot be empty.")
            for each in chosen:
                given = each.setdefault("kwargs", {})
                is_view = (name, argument) == ("Avatar", "view")
                given[argument] = _changed_view(given["view"], value) if is_view else value


def _changed_view(view: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    for key in changes.keys() - view.keys():
        raise EnvSetupError(f"components: Avatar.view has no '{key}'. {suggest(key, view)}")
    return {**view, **changes}


def _type_of(value: Any) -> type | None:
    if isinstance(value, bool | str):
        return type(value)
    if isinstance(value, numbers.Real):
        return float
    return list if isinstance(value, list | tuple) else dict if hasattr(value, "items") else None


def _check_type(key: str, value: Any, example: Any) -> None:
    """Refuse a value whose type, or that of a part of it, is not the `example`'s."""
    expected, found = _type_of(example), _type_of(value)
    if expected not in (None, found):
        raise EnvSetupError(
            f"components: {key} must be {_TYPE_NAMES[expected]}, not {value!r}."
            + (f" It is now {list(example)}."[:120] if expected is list else "")
        )
    if found is None or (found is float and not math.isfinite(value)):
        raise EnvSetupError(f"components: {key} cannot be {value!r}. Give it a finite value.")
    if found is str and _READ_AS_ANOTHER_TYPE.fullmatch(value):
        raise EnvSetupError(f"components: Lua would not read {value!r} as text, for {key}.")
    if found is list:
        is_uniform = expected is list and len({_type_of(each) for each in example}) == 1
        for member in value:
            _check_type(f"each member of {key}", member, example[0] if is_uniform else None)
    elif found is dict:
        for name, member in value.items():
            if not isinstance(name, str):
                raise EnvSetupError(f"components: the keys of {key} must be text, not {name!r}.")
            _check_type(f"{key}.{name}", member, example.get(name) if expected else None)
