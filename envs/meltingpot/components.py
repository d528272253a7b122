"""Finds the objects and the components in a substrate's settings."""

from collections.abc import Iterator, Mapping
from typing import Any

from envs.meltingpot import imports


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


def plain_copy(settings: Any) -> Any:
    """Return a copy made of dicts and lists, in which no two parts are the same object."""
    if hasattr(settings, "items"):
        return {key: plain_copy(member) for key, member in settings.items()}
    if isinstance(settings, list | tuple):
        return type(settings)(map(plain_copy, settings))
    return settings
