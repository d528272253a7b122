"""Turns a substrate's config into the tables that the compiled engine plays from."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envs.meltingpot.compiled import world as limits
from envs.meltingpot.compiled.blueprint.layout import Layout
from envs.meltingpot.compiled.blueprint.orders import write_entries
from envs.meltingpot.compiled.blueprint.room import check_room
from envs.meltingpot.compiled.component import Level
from envs.meltingpot.compiled.config import (
    NotCompilableError,
    Prefab,
    Updater,
    Vocabulary,
    check_limit,
    check_one_each,
)
from envs.meltingpot.compiled.event_log import EVENT_TYPES
from envs.meltingpot.compiled.sprites import INVISIBLE
from envs.meltingpot.compiled.views import Renderer
from envs.meltingpot.compiled.world import NONE, fill_list
from envs.meltingpot.events import counted_as
from envs.meltingpot.pixels import SPRITE

_SIMULATION_KEYS = {
    *("map", "charPrefabMap", "prefabs", "gameObjects", "scene"),
    *("worldSpriteMap", "playerPalettes"),
}


class Blueprint:
    """One config of a substrate, read for a level. `tables` is the `level` record of its worlds."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        level: Level,
        action_set: Sequence[Mapping[str, int]],
        event_names: Sequence[str],
        renderer: Renderer,
    ) -> None:
        """Read Melting Pot's `settings`, or raise `NotCompilableError`. Add their sprites too."""
        simulation = settings["simulation"]
        for key in simulation.keys() - _SIMULATION_KEYS:
            raise NotCompilableError(f"it has the setting {key}, which is not compiled")
        if settings.get("spriteSize") != SPRITE:
            raise NotCompilableError(f"its sprites do not have {SPRITE}×{SPRITE} pixels")
        self._level = level
        self._renderer = renderer
        self._vocabulary = Vocabulary(settings["numPlayers"], level)
        self._layout = layout = Layout(settings, level, self._vocabulary)
        self._avatars = sorted(
            (each for each in layout.prefabs if each.player != NONE), key=lambda each: each.player
        )
        self._check_sizes()
        self.width, self.height = layout.width, layout.height
        self.view = _the_same("views", [_avatar_argument(each, "view") for each in self._avatars])
        self.observations = _the_same("observations", [a.observations for a in self._avatars])
        # A prefab that is placed later draws over the sprites of the same name.
        last_use = dict.fromkeys(each[0] for each in reversed(layout.placements) if each[0] != NONE)
        self._looks = {
            name: look
            for n in reversed(last_use)
            for name, look in layout.prefabs[n].sprites.items()
        }
        self._updaters = self._shared_updaters()
        check_room(settings, layout, level)

        self.tables = np.zeros((), level.world["level"])
        self.tables["width"], self.tables["height"] = self.width, self.height
        self.tables["is_torus"] = settings.get("topology") == "TORUS"
        self.tables["player_count"] = len(self._avatars)
        self.tables["max_steps"] = settings["maxEpisodeLengthFrames"]
        self.tables["contact_components"] = level.bits_with("on_enter", "on_leave")
        self.tables["update_components"] = level.bits_with("update")
        fill_list(self.tables["placements"], layout.placements)
        self._write_players(action_set, simulation.get("worldSpriteMap", {}))
        self._write_updaters()
        self._write_prefabs()
        self._write_beams()
        self._write_event_types(event_names)
        groups = [_avatar_argument(each, "spawnGroup") for each in self._avatars]
        write_entries(
            self.tables, level, layout, self._vocabulary, [*self._updaters.values()], groups
        )
        self.names = list(self._vocabulary.names)

    def lengths(self) -> dict[str, tuple[int, ...]]:
        """Return the shapes that suffice for those arrays of a world that its config bounds.

        A key is the path of a field, such as `screen.sprites`.
        """
        vocabulary, layout = self._vocabulary, self._layout
        cells, layers = self.width * self.height, len(vocabulary.layers)
        pieces, prefabs = len(layout.placements), len(layout.prefabs)
        return {
            **dict.fromkeys(["pieces", "groups.items", "level.placements.items"], (pieces,)),
            **dict.fromkeys(["occupants", "screen.sprites"], (cells, layers)),
            **dict.fromkeys(["screen.changed.items", "screen.has_changed"], (cells,)),
            "screen.stacks": (4, cells),
            "groups": (len(vocabulary.groups),),
            "level.prefabs": (prefabs,),
            "level.states": (int(self.tables["state_rows"].max()) + 1,),
            "level.state_rows": (prefabs, len(vocabulary.names)),
        }

    def _check_sizes(self) -> None:
        layout = self._layout
        check_limit(layout.width * layout.height, limits.MAX_CELLS, "cells")
        check_limit(
            len(layout.placements), min(limits.MAX_PLACEMENTS, limits.MAX_PIECES), "objects"
        )
        check_limit(len(layout.prefabs), limits.MAX_PREFABS, "kinds of object")
        check_limit(len(self._avatars), limits.MAX_PLAYERS, "players")
        players = self._vocabulary.player_count
        check_one_each((each.player for each in self._avatars), players, "avatar for each player")
        for component in self._level.components:
            having = [(each.settings.get(component), count) for each, count in layout.counted]
            component.check_placed(
                [own for own, count in having if own is not None for _ in range(count)], players
            )

    def _shared_updaters(self) -> dict[str, Updater]:
        """Return one use of each updater, by its name. All its uses must agree."""
        uses: dict[str, list[Updater]] = {}
        for prefab in self._layout.prefabs:
            for updater in prefab.updaters:
                uses.setdefault(updater.name, []).append(updater)
        check_limit(len(uses), limits.MAX_UPDATERS, "updaters")
        # An updater that shuffles a group passes its order on to the others.
        ordered = {each.group for same in uses.values() for each in same if not each.is_unordered}
        ordered |= self._vocabulary.groups.keys()
        shared = {}
        for name, same in uses.items():
            timings = [(u.probability, u.start_frame, u.argument, u.among) for u in same]
            _the_same("rates or delays", timings)
            if same[0].probability > 0:
                shared[name] = dataclasses.replace(
                    same[0], is_unordered=same[0].group not in ordered
                )
        return shared

    def _write_updaters(self) -> None:
        sizes = Counter[str]()
        for prefab, count in self._layout.counted:
            for group in {g for state in prefab.states.values() for g in state.get("groups", ())}:
                sizes[group] += count
        busy = {u.name for prefab in self._layout.prefabs for u in prefab.updaters if u.rule}
        for index, updater in enumerate(self._updaters.values()):
            row = self.tables["updaters"][index]
            row["is_idle"] = updater.name not in busy
            row["group"] = self._vocabulary.groups[updater.group]
            for key in ("argument", "is_unordered", "probability", "start_frame"):
                row[key] = getattr(updater, key)
        for group in self._vocabulary.groups:
            check_limit(sizes[group], limits.MAX_GROUP_SIZE, "objects in one group")

    def _write_players(
        self, action_set: Sequence[Mapping[str, int]], world_swaps: Mapping[str, str]
    ) -> None:
        check_limit(len(action_set), limits.MAX_ACTIONS, "actions")
        if any(not 0 <= action.get("move", 0) <= 4 for action in action_set):
            raise NotCompilableError("one of its actions moves in no direction")
        self.tables["action_count"] = len(action_set)
        controls = self._vocabulary.controls
        for index, action in enumerate(action_set):
            self.tables["actions"][index, : len(controls)] = [action.get(c, 0) for c in controls]
        for player, avatar in enumerate(self._avatars):
            group = self._vocabulary.groups[_avatar_argument(avatar, "spawnGroup")]
            is_random = _avatar_argument(avatar, "randomizeInitialOrientation", True)
            self.tables["spawns"][player] = group, is_random
        swaps = [_avatar_argument(each, "spriteMap", {}) for each in self._avatars]
        for viewer, names in enumerate([*swaps, world_swaps]):
            numbers = {self._sprite(old): self._sprite(new) for old, new in names.items()}
            self._renderer.swap_sprites(viewer, numbers)

    def _write_prefabs(self) -> None:
        tables = self.tables
        tables["state_rows"] = NONE
        # States that are alike share a row, as do those of an avatar's four bars of stamina.
        rows: dict[bytes, int] = {}
        for number, prefab in enumerate(self._layout.prefabs):
            entry = tables["prefabs"][number]
            entry["initial_state"] = self._vocabulary.names[prefab.initial_state]
            entry["name"] = self._vocabulary.names.get(prefab.name, NONE)
            entry["player"] = prefab.player
            entry["blocks"] = prefab.blocks
            entry["components"] = sum(map(self._level.bit, prefab.settings))
            for component, settings in prefab.settings.items():
                for key, value in settings.items():
                    entry[component.field_name()][key] = value
            for name in prefab.states:
                state = np.zeros((), tables["states"].dtype)
                self._write_state(state, prefab, name)
                row = rows.setdefault(state.tobytes(), len(rows))
                check_limit(len(rows), limits.MAX_STATES, "states")
                tables["states"][row] = state
                tables["state_rows"][number, self._vocabulary.names[name]] = row
        tables["piece_layers"] = tables["states"]["layer"].max() + 1

    def _write_state(self, entry: np.ndarray, prefab: Prefab, name: str) -> None:
        config = dict(prefab.states[name])
        del config["state"]
        layer, sprite = config.pop("layer", None), config.pop("sprite", None)
        own = itertools.chain(*prefab.own_layers.values())
        if layer not in (None, *self._level.layers, *own, *self._level.top_layers):
            raise NotCompilableError(f"it has objects on the layer {layer}")
        entry["layer"] = NONE if layer is None else self._vocabulary.layers[layer]
        entry["sprite"] = NONE if sprite is None else self._sprite(sprite)
        if (contact := config.pop("contact", None)) not in (None, *self._level.contacts):
            raise NotCompilableError(f"it has the contact {contact}")
        entry["has_contact"] = contact is not None
        # Only the groups that a rule or an updater has asked for are kept.
        groups = self._vocabulary.groups
        entry["groups"] = sum(1 << groups[g] for g in groups.keys() & config.pop("groups", ()))
        rules = [rule for _, rule in self._level.rules]
        for updater in prefab.updaters:
            if updater.rule and name in updater.states and updater.name in self._updaters:
                column = list(self._updaters).index(updater.name)
                entry["rules"][column] = 1 + rules.index(updater.rule)
        for key, value in config.items():
            entry[key] = value

    def _write_beams(self) -> None:
        vocabulary = self._vocabulary
        for hit, (layer, sprite) in vocabulary.beams.items():
            self.tables["hits"][vocabulary.hits[hit]] = (
                vocabulary.layers[layer],
                self._sprite(sprite),
            )

    def _write_event_types(self, event_names: Sequence[str]) -> None:
        check_limit(len(event_names), limits.MAX_EVENT_TYPES, "kinds of event")
        columns = {name: column for column, name in enumerate(event_names)}
        kinds = []
        for code, (names, fields) in EVENT_TYPES.items():
            keys = [key for key, kind in fields.items() if kind != "nothing"]
            keys = [*keys, *[""] * limits.COUNTED_VALUES][: limits.COUNTED_VALUES]
            for name in filter(columns.__contains__, names):
                labels = [counted_as(name, key.encode()) for key in keys]
                kinds.append((code, [columns.get(label or "", NONE) for label in labels]))
        fill_list(self.tables["event_types"], kinds)

    def _sprite(self, name: str) -> int:
        return self._renderer.add_sprite(name, self._looks.get(name, INVISIBLE))


def _avatar_argument(avatar: Prefab, key: str, default: Any = None) -> Any:
    return (avatar.arguments_of("Avatar") or {}).get(key, default)


def _the_same(what: str, values: Sequence[Any]) -> Any:
    """Return the value that all of these have."""
    if any(value != values[0] for value in values):
        raise NotCompilableError(f"objects of one kind have different {what} in it")
    return values[0]
