"""The objects that a substrate's settings put into the game, with their components."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from envs.errors import EnvSetupError
from envs.meltingpot.components import listed_objects


class UnplayableError(Exception):
    """The settings describe a game that cannot be played. The message says why."""


@dataclass(frozen=True)
class Part:
    """One component of one kind of object. `part[key]` is an argument."""

    owner: str
    component: str
    arguments: Mapping[str, Any]
    # The config of each of the object's states, by name.
    states: Mapping[str, Mapping[str, Any]]
    # The arguments of each of the object's components, by name.
    siblings: Mapping[str, Mapping[str, Any]]

    def __getitem__(self, key: str) -> Any:
        return self.arguments[key]

    def get(self, key: str, default: Any = None) -> Any:
        """Return an argument that may be left out."""
        return self.arguments.get(key, default)

    def must(self, key: str, holds: object, wanted: str, remedy: str = "") -> None:
        """Raise `EnvSetupError` with what an argument must be, unless that `holds`."""
        if not holds:
            shown = repr(self.get(key))
            shown = shown if len(shown) <= 80 else f"{shown[:76]} ..."
            problem = f"{self.component}.{key} of {self.owner} must be {wanted}, not {shown}."
            raise EnvSetupError(f"{problem} {remedy}".strip())

    def must_count(self, key: str, low: int, high: int, reason: str) -> None:
        """Refuse an argument that is given, and is not a whole number from `low` to `high`."""
        span = str(low) if low == high else f"a whole number from {low} to {high}"
        self.must(key, is_whole(self.get(key, low), low, high), f"{span}, {reason}")


def is_whole(value: Any, low: float, high: float) -> bool:
    """Return whether a value is a whole number from `low` to `high`."""
    return is_number(value) and low <= value <= high and value == int(value)


def is_number(value: Any) -> bool:
    """Return whether Lua reads a value as a number."""
    return hasattr(value, "__float__") and not isinstance(value, bool)


class Placed:
    """The scene, the listed objects, and the prefabs that the map uses. Lua builds no others."""

    def __init__(self, settings: Mapping[str, Any], actions: Sequence[Mapping[str, int]]) -> None:
        simulation = settings["simulation"]
        self.actions = actions
        self._rows = rows = simulation["map"].strip("\n").split("\n")
        self.map_size = max(map(len, rows)), len(rows)
        self.players: int = settings["numPlayers"]
        self.max_steps: int = settings["maxEpisodeLengthFrames"]
        self.parts: list[Part] = []
        # The fewest objects that an episode starts with in each group.
        self.group_sizes = Counter[str]()
        # How many objects have each component, if every choice on the map were made in all ways.
        self.counts = Counter[str]()
        self._prefabs = prefabs = simulation.get("prefabs", {})
        self._legend = {str(c): rule for c, rule in simulation.get("charPrefabMap", {}).items()}
        characters = Counter(c for c in simulation["map"] if c in self._legend)
        names = dict.fromkeys(name for c in characters for name in _prefabs_of(self._legend[c]))
        if lacking := [name for name in names if name not in prefabs]:
            raise UnplayableError(f"its map places '{lacking[0]}', which is not among its prefabs")
        for name in names:
            self._add(name, prefabs[name])
        for character, count in characters.items():
            for name in _prefabs_of(self._legend[character]):
                self.counts.update({c["component"]: count for c in prefabs[name]["components"]})
            for group, size in self._fewest(self._legend[character]).items():
                self.group_sizes[group] += count * size
        try:
            listed = listed_objects(settings)
        except (LookupError, TypeError, ValueError) as error:
            raise UnplayableError(f"its avatar prefab cannot be built: {error!r}") from None
        for each in listed:
            self._add(str(each.get("name", "object")), each)
            self.group_sizes += _groups_of(each)
        if "scene" in simulation:
            self._add("scene", simulation["scene"])
        self._by_name: dict[str, list[Part]] = {}
        for part in self.parts:
            self._by_name.setdefault(part.component, []).append(part)

    @functools.cached_property
    def sprites(self) -> set[str]:
        """The names of the objects' sprites, and of those that only some viewers see."""
        states = (state for each in self.named("StateManager") for state in each.states.values())
        others = (each.get("customSpriteNames", ()) for each in self.parts)
        return {state["sprite"] for state in states if "sprite" in state}.union(*others)

    def named(self, component: str) -> list[Part]:
        """Return every use of a component."""
        return self._by_name.get(component, [])

    @functools.cached_property
    def cells(self) -> dict[tuple[int, int], dict[str | None, Mapping[str, Any]]]:
        """For each column and row of the map: the prefab that it may start with on each layer."""
        contents = {
            character: {
                _first_state(self._prefabs[n]).get("layer"): self._prefabs[n] for n in names
            }
            for character in self._legend.keys() & "".join(self._rows)
            for names in [_prefabs_of(self._legend[character])]
        }
        return {
            (x, y): contents.get(character, {})
            for y, row in enumerate(self._rows)
            for x, character in enumerate(row.ljust(self.map_size[0]))
        }

    def on_the_map(self, component: str) -> list[tuple[tuple[int, int], Part]]:
        """Return each (x, y) at which the map may place a component, with its use, row by row."""
        parts = {part.owner: part for part in self.named(component)}
        return [
            ((x, y), parts[name])
            for y, row in enumerate(self._rows)
            for x, character in enumerate(row)
            if character in self._legend
            for name in dict.fromkeys(_prefabs_of(self._legend[character]))
            if name in parts
        ]

    def characters_for(self, group: str) -> list[str]:
        """Return the characters of a map that always place an object of this group."""
        rules = self._legend.items()
        return [character for character, rule in rules if self._fewest(rule)[group]]

    def _add(self, owner: str, config: Mapping[str, Any]) -> None:
        pairs = [(each["component"], each.get("kwargs", {})) for each in config["components"]]
        siblings = dict(pairs)
        states = _states_of(siblings.get("StateManager", {}))
        self.parts += [Part(owner, name, given, states, siblings) for name, given in pairs]

    def _fewest(self, rule: Any) -> Counter[str]:
        """Return the fewest objects that a rule of the legend places in each group."""
        if isinstance(rule, str):
            return _groups_of(self._prefabs[rule]) if rule in self._prefabs else Counter()
        first, *others = map(self._fewest, rule["list"])
        for other in others:
            first = first & other if rule["type"] == "choice" else first + other
        return first


def _prefabs_of(rule: Any) -> Iterator[str]:
    if isinstance(rule, str):
        yield rule
    else:
        for each in rule["list"]:
            yield from _prefabs_of(each)


def _states_of(manager: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    return {each.get("state"): each for each in manager.get("stateConfigs", ())}


def _first_state(config: Mapping[str, Any]) -> Mapping[str, Any]:
    managers = (c["kwargs"] for c in config["components"] if c["component"] == "StateManager")
    manager: Mapping[str, Any] = next(managers, {})
    return _states_of(manager).get(manager.get("initialState", ""), {})


def _groups_of(config: Mapping[str, Any]) -> Counter[str]:
    return Counter(set(_first_state(config).get("groups", ())))
