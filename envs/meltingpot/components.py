"""The components in a substrate's settings: which there are, and changing their arguments."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from envs.errors import EnvSetupError, suggest

_CONSTRUCTOR = re.compile(r"^function (\w+):__init__\(.*?^end", re.MULTILINE | re.DOTALL)
_ARGUMENT = re.compile(r"\{\s*['\"](\w+)['\"]\s*,\s*(args\.[^\n]*)")
# A value of each type that a Lua constructor can declare, by a pattern in that declaration.
_DECLARED = {
    r"booleanType|default\((true|false)\)": False,
    r"numberType|positive|\.g[et]\(|default\(-?[\d.]+\)": 0.0,
    r"stringType|default\(['\"]": "",
}
_TYPE_NAMES = {
    bool: "true or false",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping",
}


def components_in(settings: Any) -> Iterator[Any]:
    """Yield every component inside some settings. Each has `component`, and most have `kwargs`."""
    if hasattr(settings, "items"):
        if "component" in settings:
            yield settings
            return
        settings = list(settings.values())
    if isinstance(settings, list | tuple):
        for member in settings:
            yield from components_in(member)


def objects_in(simulation: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the name and the config of each prefab, each object that is placed, and the scene."""
    yield from simulation.get("prefabs", {}).items()
    for each in simulation.get("gameObjects", ()):
        yield str(each.get("name", "object")), each
    if "scene" in simulation:
        yield "scene", simulation["scene"]


def declared_arguments(lua_files: Iterable[Path]) -> dict[str, dict[str, Any]]:
    """Return the arguments of each component's constructor, with a value of their type or None."""
    declared: dict[str, dict[str, Any]] = {}
    for path in lua_files:
        for constructor in _CONSTRUCTOR.finditer(path.read_text(encoding="utf-8")):
            arguments = {
                name: next((v for p, v in _DECLARED.items() if re.search(p, checks)), None)
                for name, checks in _ARGUMENT.findall(constructor[0])
            }
            declared.setdefault(constructor[1], arguments)
    return declared


def change_components(
    simulation: Mapping[str, Any],
    changes: Mapping[str, Mapping[str, Any]],
    declared: Mapping[str, Mapping[str, Any]],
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
        known = dict(declared.get(name, {}))
        for each in chosen:
            known |= each.get("kwargs", {})
        known.pop("name", None)
        for argument, value in arguments.items():
            if argument not in known:
                raise EnvSetupError(
                    f"components: {name} has no argument '{argument}'. {suggest(argument, known)}"
                )
            _check_type(f"{key}.{argument}", value, known[argument])
            for each in chosen:
                each.setdefault("kwargs", {})[argument] = value


def plain_copy(settings: Any) -> Any:
    """Return a copy made of dicts and lists, in which no two parts are the same object."""
    if hasattr(settings, "items"):
        return {key: plain_copy(member) for key, member in settings.items()}
    if isinstance(settings, list | tuple):
        return type(settings)(map(plain_copy, settings))
    return settings


def _type_of(value: Any) -> type | None:
    if isinstance(value, bool | str):
        return type(value)
    if isinstance(value, int | float):
        return float
    return list if isinstance(value, list | tuple) else dict if hasattr(value, "items") else None


def _check_type(key: str, value: Any, example: Any) -> None:
    expected = _type_of(example)
    if expected not in (None, _type_of(value)):
        raise EnvSetupError(
            f"components: {key} must be {_TYPE_NAMES[expected]}, not {value!r}."
            + (f" It is now {list(example)}."[:120] if expected is list else "")
        )
    if expected is list and len({_type_of(each) for each in example}) == 1:
        for member in value:
            _check_type(f"each member of {key}", member, example[0])
