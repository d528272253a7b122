"""What a component sees of a substrate's config while that is read, and what it can add."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from envs.meltingpot.compiled import world
from envs.meltingpot.compiled.component import REQUIRED, Argument, Component, Level, Rule
from envs.meltingpot.compiled.sprites import Facings
from envs.meltingpot.compiled.world import NONE

_MAX_WHOLE = 30_000


class NotCompilableError(Exception):
    """The compiled engine would not play this game as Lua does. The message says why."""


class Numbering(dict[str, int]):
    """Gives each name the next number when it is first looked up."""

    def __init__(self, what: str, limit: int, first: Iterable[str] = ()) -> None:
        super().__init__((name, number) for number, name in enumerate(first))
        self._what = what
        self._limit = limit

    def __missing__(self, name: str) -> int:
        check_limit(len(self) + 1, self._limit, self._what)
        return self.setdefault(name, len(self))


def check_limit(count: float, limit: int, what: str) -> None:
    """Raise `NotCompilableError` if a game has more of something than there is room for."""
    if count > limit:
        raise NotCompilableError(f"it has more than {limit} {what}")


def check_one_each(numbers: Iterable[int], count: int, what: str) -> None:
    """Raise `NotCompilableError` unless each number below `count` is there once."""
    if sorted(numbers) != list(range(count)):
        raise NotCompilableError(f"it does not have one {what}")


@dataclass(frozen=True)
class Updater:
    """One component's use of an updater. Uses with the same priority and group share one."""

    rule: Rule | None
    priority: int
    group: str
    states: Sequence[str]
    probability: float
    start_frame: float
    is_unordered: bool
    argument: int
    among: tuple[str, ...]

    @property
    def name(self) -> str:
        """Lua's name for it, which decides its place among updaters of equal priority."""
        return f"_priority_{self.priority}_{self.group}"


@dataclass
class Prefab:
    """One kind of object, as far as it has been read."""

    # Each component's name and arguments, in the config's order.
    arguments: list[tuple[str, Mapping[str, Any]]]
    # By name: each state's config, and the values that components add to it.
    states: dict[str, dict[str, Any]]
    initial_state: str
    name: str
    settings: dict[type[Component], dict[str, Any]] = field(default_factory=dict)
    updaters: list[Updater] = field(default_factory=list)
    sprites: dict[str, Facings] = field(default_factory=dict)
    # The layers that each component adds, as for its beams.
    own_layers: dict[str, list[str]] = field(default_factory=dict)
    # The length and radius of each beam that it can fire.
    reaches: list[tuple[int, int]] = field(default_factory=list)
    # The groups to which its rules can send every player, besides the spawn points.
    destinations: list[str] = field(default_factory=list)
    # Whether it asks for a state in every frame while that is blocked. Such requests add up.
    keeps_asking: bool = False
    # A bit for each hit.
    blocks: int = 0
    # Only an avatar has these. `observations` names a field of its player for each.
    player: int = NONE
    observations: dict[str, str] = field(default_factory=dict)

    def arguments_of(self, component: str) -> Mapping[str, Any] | None:
        """Return the arguments of its first component of this name, or None if it has none."""
        return next((given for name, given in self.arguments if name == component), None)


class Vocabulary:
    """The numbers that stand for a substrate's names in compiled code."""

    def __init__(self, player_count: int, level: Level) -> None:
        self.player_count = player_count
        self.components = {each.__name__: each for each in level.components}
        self.names = Numbering("names of states", world.MAX_NAMES)
        self.layers = Numbering("layers", world.MAX_LAYERS, level.layers)
        # For a component's layer that is not drawn on top: the level's layer that it lies under.
        self.layers_under: dict[str, str] = {}
        self.groups = Numbering("groups", world.MAX_GROUPS)
        self.hits = Numbering("kinds of beam", world.MAX_HITS)
        self.controls = Numbering("controls", world.MAX_CONTROLS)
        # The level's `keys`, and any that components add from the config.
        self.keys = Numbering("entries in one table", world.MAX_KEYS, level.keys)
        # Each beam's layer and sprite, by its hit.
        self.beams: dict[str, tuple[str, str]] = {}


class ComponentConfig:
    """One component of one prefab. `config[key]` is an argument that it must have."""

    def __init__(
        self, name: str, arguments: Mapping[str, Any], prefab: Prefab, vocabulary: Vocabulary
    ) -> None:
        self.prefab = prefab
        self.vocabulary = vocabulary
        self._name = name
        self._arguments = arguments
        self._unread = dict.fromkeys(arguments)
        self._own_groups = 0

    def read(self, component: type[Component]) -> None:
        """Put the component's settings in the prefab. Refuse an argument that it does not know."""
        name = self.get("name", self._name)
        if name != (component.given_name or self._name) and not component.takes_any_name:
            raise NotCompilableError(f"its component {self._name} has another name")
        self._name = name
        declared = component.settings.items()
        settings = {name: self._value(s) for name, s in declared if isinstance(s, Argument)}
        self.prefab.settings[component] = settings | (component.register(self) or {})
        for key in self._unread.keys() - set(component.ignored):
            raise NotCompilableError(f"its component {self._name} has the unknown argument {key}")

    def __getitem__(self, key: str) -> Any:
        return self.get(key, REQUIRED)

    def get(self, key: str, default: Any) -> Any:
        """Return an argument, or else its default in Lua."""
        self._unread.pop(key, None)
        if key not in self._arguments and default is REQUIRED:
            raise NotCompilableError(f"its component {self._name} lacks the argument {key}")
        return self._arguments.get(key, default)

    def require(self, key: str, value: Any) -> None:
        """Refuse any other value than this one, which is the argument's default."""
        if (given := self.get(key, value)) != value:
            raise NotCompilableError(f"its component {self._name} has {key} set to {given!r}")

    def name(self, text: str) -> int:
        """Return the number of a name, such as a state's."""
        return self.vocabulary.names[text]

    def destination(self, group: str) -> int:
        """Return the number of a group to which players are teleported."""
        self.prefab.destinations.append(group)
        return self.vocabulary.groups[group]

    def control(self, name: str) -> int:
        """Return the place in a player's `controls` of one part of its actions."""
        avatar = self.prefab.arguments_of("Avatar") or {}
        if name not in avatar.get("actionOrder", ("move", "turn")):
            raise NotCompilableError(f"its component {self._name} lacks the action {name}")
        return self.vocabulary.controls[name]

    def add_beam(
        self, hit: str, layer: str, sprite: str, look: Facings, is_touch: bool = False
    ) -> int:
        """Declare a beam, and return the number of its hit. A touch reaches only the next cell."""
        self.prefab.reaches.append((1, 0) if is_touch else (self["beamLength"], self["beamRadius"]))
        self.vocabulary.beams[hit] = layer, sprite
        self.prefab.sprites[sprite] = look
        self.add_layer(layer)
        return self.vocabulary.hits[hit]

    def add_layer(self, layer: str) -> None:
        """Declare a layer above the level's own. The object's states may be on it."""
        self.prefab.own_layers.setdefault(self._name, []).append(layer)

    def add_updater(
        self,
        rule: Rule | None,
        priority: int = 100,
        *,
        state: str | Sequence[str] = (),
        group: str | None = None,
        probability: float = 1.0,
        start_frame: float = 0,
        is_unordered: bool = False,
        argument: int = 0,
        among: tuple[str, ...] = (),
    ) -> None:
        """Call a rule in every frame, for pieces that have been in a state for `start_frame`.

        Add updaters in Lua's order, and give None for a rule that has no effect: shuffling its
        group still takes draws. `is_unordered` says that the order of the pieces has no effect.
        The rule finds `argument` in `world.argument`. If Lua adds one for each state in a table, in
        the order of `pairs`, `among` are those states.
        """
        states = [state] if isinstance(state, str) else list(state or self.prefab.states)
        if group is None:
            group = f"UPDATER_GRP__{self._name}_Updater#{self._own_groups}"
            self._own_groups += 1
            for name in states:
                config = self.prefab.states[name]
                config["groups"] = [*config.get("groups", ()), group]
        check_limit(abs(start_frame), 2**31 - 1, "frames of delay")
        start_frame = int(start_frame)  # The Lua engine drops a fraction.
        is_unordered = (is_unordered or rule is None) and probability >= 1
        timing = probability, start_frame, is_unordered
        self.prefab.updaters.append(
            Updater(rule, priority, group, states, *timing, argument, among)
        )

    def _value(self, argument: Argument) -> Any:
        value = self.get(argument.key, argument.default)
        if argument.kind == "name":
            return self.name(value)
        if argument.kind == "whole" and (value != int(value) or abs(value) > _MAX_WHOLE):
            raise NotCompilableError(
                f"its component {self._name} has a fraction or more than {_MAX_WHOLE} as "
                f"{argument.key}"
            )
        return value - 1 if argument.kind == "player" else value
