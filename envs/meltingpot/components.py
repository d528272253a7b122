"""The components in a substrate's settings: which there are, and changing their arguments."""

import fnmatch
import math
import numbers
import re
from collections.abc import Iterator, Mapping
from typing import Any

from envs.errors import EnvSetupError, suggest
from envs.meltingpot import imports
from envs.meltingpot.declarations import Declaration, Declarations

# Settings reach Lua as text, which it converts wherever it can.
_READ_AS_ANOTHER_TYPE = re.compile(r"true|false|\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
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


def listed_objects(settings: Mapping[str, Any]) -> list[Any]:
    """Return the objects that the settings list, and the avatars that their prefab stands for."""
    simulation = settings["simulation"]
    listed = list(simulation.get("gameObjects", ()))
    if "avatar" in simulation.get("prefabs", ()) and not simulation.get("buildAvatars"):
        listed += imports.module("utils.substrates.game_object_utils").build_avatar_objects(
            int(settings["numPlayers"]), simulation["prefabs"], simulation.get("playerPalettes")
        )
    return listed


def arguments_of(component: str, simulation: Mapping[str, Any]) -> list[Any]:
    """Return the arguments of every use of a component."""
    uses = components_in(simulation)
    return [each.get("kwargs", {}) for each in uses if each["component"] == component]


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
