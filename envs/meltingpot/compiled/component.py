"""How a level's rules are declared: as components, named like those in Melting Pot's configs."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from envs.compiling import compiled
from envs.meltingpot.compiled.world import (
    FLAG,
    INDEX,
    MAX_EVENTS,
    NUMBER,
    Fields,
    record,
    world_type,
)

Rule = Callable[..., Any]
REQUIRED: Any = object()
# Every level has these, from the bottom up.
BASE_LAYERS = (
    *("logic", "alternateLogic", "background", "lowerPhysical", "upperPhysical"),
    *("overlay", "superOverlay"),
)

_HOOKS = {
    *("start", "post_start", "update", "observe"),
    *("on_enter", "on_leave", "on_hit", "on_zap", "on_state_change", "on_avatar_change"),
}
_TYPES = {"number": NUMBER, "whole": INDEX, "flag": FLAG, "name": INDEX, "player": INDEX}


@dataclass(frozen=True)
class Argument:
    """A setting that is one of the component's arguments in the config.

    A "name" becomes its number, and a "player" is counted from 0.
    """

    key: str
    kind: Literal["number", "whole", "flag", "name", "player"] = "number"
    default: Any = REQUIRED


class Component:
    """Base class of a rule that objects can have. A subclass has the name that configs use.

    Its static methods are compiled, and take `(world, piece, settings, ...)`. Those that are named
    like a function in `hooks` are called as that says. The others are for `register` to give to
    updaters. Lua calls an object's hooks in an order that depends on the seed, except for `update`,
    so two components of one object must not depend on which comes first.
    """

    # What it keeps for each prefab: an `Argument`, or the type of a value that `register` returns.
    settings: ClassVar[Fields] = {}
    # The fields that it adds to `world.scene`, and to each piece, player and state.
    scene_fields: ClassVar[Fields] = {}
    piece_fields: ClassVar[Fields] = {}
    player_fields: ClassVar[Fields] = {}
    state_fields: ClassVar[Fields] = {}
    # The player's field behind each of its variables that a config may have observed.
    reports: ClassVar[dict[str, str]] = {}
    # The `name` that configs must give it, if that is not the name of its class.
    given_name: ClassVar[str | None] = None
    # Whether configs may give it any other `name`, since no Lua code looks it up.
    takes_any_name: ClassVar[bool] = False
    # Whether an object may have several of it. `register` must then merge their settings.
    is_repeatable: ClassVar[bool] = False
    # Arguments that make no difference to the game.
    ignored: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        for name, function in cls._static_methods().items():
            # These are called for hundreds of pieces in a frame, and most have little to do.
            compiled(function, forceinline=name == "update" or name not in _HOOKS)

    @classmethod
    def register(cls, config: Any) -> dict[str, Any] | None:
        """Add its updaters, beams and sprites to a `ComponentConfig`. Return computed settings."""
        return None

    @classmethod
    def check_placed(cls, placed: Sequence[Mapping[str, Any]], players: int) -> None:
        """Raise `NotCompilableError` unless it can play with one object for each of `placed`."""

    @classmethod
    def field_name(cls) -> str:
        """Return the field of a prefab that holds its settings, such as `apple_grow`."""
        return re.sub(r"(?<!^)([A-Z])", r"_\1", cls.__name__).lower()

    @classmethod
    def rules(cls) -> list[Rule]:
        """Return the functions that it can give to updaters."""
        return [rule for name, rule in cls._static_methods().items() if name not in _HOOKS]

    @classmethod
    def _static_methods(cls) -> dict[str, Rule]:
        members = vars(cls).items()
        return {name: each.__func__ for name, each in members if isinstance(each, staticmethod)}


class Level:
    """The components that one of Melting Pot's Lua levels consists of.

    Where an object has several with an `update`, its config must list them in the same order.
    Its `layers` are drawn from the bottom up, then those of components, and then `top_layers`. If
    a rule follows Lua's order of some `keys` of a table, it finds their indices in
    `world.key_order`. One frame has room for `max_events`. With other `contacts` than the avatars',
    `on_enter` and `on_leave` must tell them apart.
    """

    _by_world: ClassVar[dict[tuple[str, ...], "Level"]] = {}

    def __init__(
        self,
        components: Iterable[type[Component]],
        top_layers: Sequence[str] = (),
        keys: Sequence[str] = (),
        max_events: int = MAX_EVENTS,
        layers: Sequence[str] = BASE_LAYERS,
        contacts: Sequence[str] = ("avatar",),
    ) -> None:
        self.components = list(components)
        self.top_layers = top_layers
        self.keys = keys
        self.max_events = max_events
        self.layers = layers
        self.contacts = contacts
        self.rules = [(each, rule) for each in self.components for rule in each.rules()]
        settings = {each.field_name(): _settings_type(each) for each in self.components}
        self.world = world_type(
            self._merged("scene_fields"),
            self._merged("piece_fields"),
            self._merged("player_fields"),
            self._merged("state_fields"),
            settings,
            max_events,
        )
        self._by_world[_component_fields(self.world)] = self

    @classmethod
    def of_world(cls, world: np.dtype) -> "Level":
        """Return the level whose worlds have this type."""
        return cls._by_world[_component_fields(world)]

    def bit(self, component: type[Component]) -> int:
        """Return a component's bit in a piece's `components`."""
        return 1 << self.components.index(component)

    def bits_with(self, *hooks: str) -> int:
        """Return the bits of the components that have any of these hooks."""
        return sum(self.bit(c) for c in self.components if any(hasattr(c, hook) for hook in hooks))

    def _merged(self, attribute: str) -> Fields:
        parts = [getattr(each, attribute) for each in self.components]
        merged = record(*parts)  # This refuses a name that two components use.
        return {name: merged[name] for part in parts for name in part}


def layers_with(order: Sequence[str] = BASE_LAYERS, /, **under: str) -> list[str]:
    """Return an order of layers in which each keyword in turn is put right under its value."""
    layers = [each for each in order if each not in under]
    for layer, above in under.items():
        layers.insert(layers.index(above), layer)
    return layers


def _settings_type(component: type[Component]) -> np.dtype:
    settings = component.settings.items()
    return record({n: _TYPES[s.kind] if isinstance(s, Argument) else s for n, s in settings})


def _component_fields(world: np.dtype) -> tuple[str, ...]:
    return tuple(sorted(world["level"]["prefabs"].base.names or ()))
