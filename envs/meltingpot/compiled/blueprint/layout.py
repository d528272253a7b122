"""Reads a substrate's objects and map into prefabs, and the list of where they are placed."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from envs.meltingpot.compiled.component import Level
from envs.meltingpot.compiled.config import (
    ComponentConfig,
    NotCompilableError,
    Prefab,
    Vocabulary,
)
from envs.meltingpot.compiled.world import NONE
from envs.meltingpot.components import listed_objects

# The fields of `world.PLACEMENT`.
Placement = tuple[int, int, int, int, int, int]

_ORIENTATIONS = "NESW"
_ENGINE_COMPONENTS = ("StateManager", "Transform")
_PLAIN_STATES = {"initialState": "scene", "stateConfigs": [{"state": "scene"}]}


class Layout:
    """A substrate's objects in their order of creation: the scene, the listed ones, and the map."""

    def __init__(self, settings: Mapping[str, Any], level: Level, vocabulary: Vocabulary) -> None:
        self._level = level
        self._vocabulary = vocabulary
        self._simulation = simulation = settings["simulation"]
        self._numbers: dict[str, int] = {}
        self.prefabs: list[Prefab] = []
        self.placements: list[Placement] = []
        # Lua's name for each player's avatar.
        self.avatar_ids: dict[int, str] = {}
        listed = [simulation.get("scene", {"components": []}), *listed_objects(settings)]
        for number, game_object in enumerate(listed, 1):
            self._add_object(game_object, f"OID_{game_object.get('name', '')}_{number}")
        rows = simulation["map"].strip("\n").split("\n")
        self.width, self.height = max(map(len, rows)), len(rows)
        self._add_map(rows)
        counts = Counter(each[0] for each in self.placements)
        # Each prefab, with the most pieces that can be made from it.
        self.counted = [(prefab, counts[number]) for number, prefab in enumerate(self.prefabs)]

    def _add_object(self, game_object: Mapping[str, Any], lua_id: str) -> None:
        components = game_object["components"]
        others = [each for each in components if each["component"] != "Transform"]
        transforms = [each.get("kwargs", {}) for each in components if each not in others]
        transform = transforms[0] if transforms else {}
        prefab = self._prefab_number(repr(others), game_object)
        x, y = transform.get("position", (0, 0))
        orientation = _ORIENTATIONS.index(transform.get("orientation", "N"))
        self.placements.append((prefab, x, y, orientation, 0, NONE))
        if (player := self.prefabs[prefab].player) != NONE:
            self.avatar_ids[player] = lua_id

    def _add_map(self, rows: list[str]) -> None:
        legend = {str(key): value for key, value in self._simulation["charPrefabMap"].items()}
        if legend.keys() & {".", "$"}:
            raise NotCompilableError("its map uses . or $, which Lua's settings read differently")
        characters = dict.fromkeys("".join(rows))
        entries = {c: list(self._entries(legend[c], NONE)) for c in characters if c in legend}
        self.placements += [
            (prefab, x, y, 0, options, option)
            for y, row in enumerate(rows)
            for x, character in enumerate(row)
            for prefab, options, option in entries.get(character, ())
        ]

    def _entries(self, meaning: Any, option: int) -> Iterator[tuple[int, int, int]]:
        """Yield `prefab`, `options` and `option` of each placement for a character of the map."""
        if isinstance(meaning, str):
            yield self._prefab_number(meaning, self._simulation["prefabs"][meaning]), 0, option
        elif meaning["type"] == "all":
            for part in meaning["list"]:
                yield from self._entries(part, option)
        elif meaning["type"] == "choice" and option == NONE:
            yield NONE, len(meaning["list"]), NONE
            for index, part in enumerate(meaning["list"]):
                yield from self._entries(part, index)
        else:
            raise NotCompilableError("its map has a choice within a choice")

    def _prefab_number(self, key: str, game_object: Mapping[str, Any]) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.prefabs)
            self.prefabs.append(self._read(game_object))
        return self._numbers[key]

    def _read(self, game_object: Mapping[str, Any]) -> Prefab:
        arguments = [(c["component"], c.get("kwargs", {})) for c in game_object["components"]]
        manager = dict(arguments).get("StateManager", _PLAIN_STATES)
        states = {each["state"]: dict(each) for each in manager["stateConfigs"]}
        prefab = Prefab(arguments, states, manager["initialState"], game_object.get("name", ""))
        for name, given in arguments:
            if name in _ENGINE_COMPONENTS:
                continue
            if (component := self._vocabulary.components.get(name)) is None:
                raise NotCompilableError(f"it has the component {name}, which is not compiled")
            if prefab.settings.get(component) and not component.is_repeatable:
                raise NotCompilableError(f"one of its objects has the component {name} twice")
            ComponentConfig(name, given, prefab, self._vocabulary).read(component)
        updating = [each for each in prefab.settings if hasattr(each, "update")]
        if updating != sorted(updating, key=self._level.components.index):
            raise NotCompilableError("one of its objects has its components in another order")
        return prefab
