"""The layout of one game's state, which is a single NumPy record that compiled code works on.

A *piece* is one object on the map, made from a *prefab*. It is always in one of that prefab's
*states*, which gives it a layer, a sprite and groups. A cell holds one piece on each layer. Names,
such as those of states, are numbers here: `Blueprint.names` has their text.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from envs.meltingpot.compiled.rng import RNG

# Records of the types below, which differ between levels. `Settings` are one component's.
World: TypeAlias = Any
Piece: TypeAlias = Any
Player: TypeAlias = Any
Settings: TypeAlias = Any
# A record's fields by name: a dtype, or a dtype and a shape.
Fields: TypeAlias = Mapping[str, Any]

# Stands for no piece, layer, sprite or player.
NONE = -1
INDEX = np.int16
NUMBER = np.float64
# Numba has no arrays of bools inside records.
FLAG = np.uint8

# A substrate that needs more than these plays on the Lua engine.
MAX_CELLS = 2500
MAX_PIECES = 6000
MAX_PLACEMENTS = 8000
MAX_LAYERS = 28
MAX_PLAYERS = 32
MAX_PREFABS = 128
MAX_STATES = 640
MAX_NAMES = 200
MAX_GROUPS = 32
MAX_GROUP_SIZE = 1000
MAX_UPDATERS = 32
MAX_KEYS = 32
MAX_HITS = 63
MAX_ACTIONS = 32
MAX_CONTROLS = 12
MAX_EVENT_TYPES = 16
MAX_EVENT_VALUES = 15
# What `key_order` sorts: the entries of one order, and the texts of all.
MAX_ENTRIES = 48
MAX_TEXTS = 256
MAX_LETTERS = 8192
# The players that an event is counted for must be among so many of its first values.
COUNTED_VALUES = 4
# These are for one frame. `room` holds the most that a game can reach against them.
MAX_REQUESTS = 16384
MAX_BEAM_CELLS = 2048
MAX_EVENTS = 1024


def record(*parts: Fields) -> np.dtype:
    """Return the record type that has all these fields."""
    fields = [(name, dtype) for part in parts for name, dtype in part.items()]
    return np.dtype(fields or [("unused", FLAG)], align=True)


def indices(*names: str) -> Fields:
    """Return a field of the type `INDEX` for each name."""
    return dict.fromkeys(names, INDEX)


def list_of(dtype: Any, capacity: int) -> np.dtype:
    """Return the record type of a list, whose first `size` items are in use."""
    return record({"size": np.int64, "items": (dtype, capacity)})


def fill_list(entries: np.ndarray, values: Sequence[Any]) -> None:
    """Set the items of a record whose type is from `list_of`."""
    entries["size"] = len(values)
    entries["items"][: len(values)] = values


# All that `views` needs to draw a game. It is the same for every level.
SCREEN = record(
    indices("width", "height"),
    {
        "is_torus": FLAG,
        # The layers that are drawn, from the bottom up.
        "layers": list_of(INDEX, MAX_LAYERS),
        # Each player's avatar. One that is off the map has the orientation NONE.
        "cameras": (record(indices("x", "y", "orientation")), MAX_PLAYERS),
        # The cells whose `sprites` have changed since their entry in `stacks` was made.
        "changed": list_of(INDEX, MAX_CELLS),
        "has_changed": (FLAG, MAX_CELLS),
        # For viewers of each orientation, if some sprites show only from one side. Else the first.
        "stacks": (np.int32, (4, MAX_CELLS + 1)),
        # 4 × the sprite + its orientation, or NONE.
        "sprites": (INDEX, (MAX_CELLS, MAX_LAYERS)),
    },
)

# A piece to create. One with `options` creates none, but draws the `option` of those that follow.
PLACEMENT = record(indices("prefab", "x", "y", "orientation", "options", "option"))
# Calls a rule for the members of a group, each with this probability, once it has been in its
# state for `start_frame` frames. One that `is_idle` has no rule, and only uses up draws.
UPDATER = record(
    indices("group", "argument"),
    {"is_unordered": FLAG, "is_idle": FLAG, "probability": NUMBER, "start_frame": NUMBER},
)
# A value to be sorted, first by its band and then by the rank of a text. That is `text`, or as many
# texts further on as there are `rivals`, from `first_rival` on, that rank below `own`.
ENTRY = record(indices("value", "text", "band", "first_rival", "rivals", "own"))
_ORDERS = ("updaters", "keys", "players", "spawn_groups", "layers")
# For each of an event's first values: the column of `event_counts` in which the player that it
# names is counted, or NONE.
EVENT_TYPE = record({"code": np.int64, "columns": (INDEX, COUNTED_VALUES)})
EVENT = record({"code": np.int64, "values": (NUMBER, MAX_EVENT_VALUES)})
REQUEST = record(indices("kind", "piece", "first", "second", "third"))

PIECE = {
    # A bit for each of the level's components that it has.
    "components": np.int64,
    # The frame in which it entered its state.
    "since": np.int32,
    # `state` is a name, and `state_row` its place in `level.states`. `player` is an avatar's own.
    **indices("id", "prefab", "player", "state", "state_row", "layer", "x", "y", "orientation"),
    # Connected pieces form a ring, and move together.
    "connected": INDEX,
    # Its changes of state that are still queued.
    "pending": INDEX,
}
PLAYER = {
    **indices("piece"),
    "steps_out_of_play": np.int32,
    "reward": NUMBER,
    "controls": (np.int8, MAX_CONTROLS),
    "event_counts": (INDEX, MAX_EVENT_TYPES),
}
STATE = {
    **indices("layer", "sprite"),
    # Whether pieces notice it entering and leaving their cell. That is so for avatars and boats.
    "has_contact": FLAG,
    "is_alive": FLAG,
    # A bit for each group.
    "groups": np.int64,
    # For each updater: the number of the rule that it calls in this state, or 0.
    "rules": (np.int8, MAX_UPDATERS),
}
PREFAB = {
    # `name` is NONE unless a component has asked for its number.
    **indices("name", "initial_state", "player"),
    "components": np.int64,
    # A bit for each hit whose beam it stops.
    "blocks": np.int64,
}
SPAWN = record(indices("group"), {"faces_anywhere": FLAG})


def world_type(
    world: Fields, piece: Fields, player: Fields, state: Fields, prefab: Fields, max_events: int
) -> np.dtype:
    """Return the type of a world whose level's components add these fields."""
    # What a substrate's config says. It stays the same throughout an episode.
    level = record(
        indices("player_count", "action_count", "piece_layers", "width", "height"),
        {
            "is_torus": FLAG,
            "max_steps": np.int64,
            # Bits for the components that have these hooks.
            "contact_components": np.int64,
            "update_components": np.int64,
            "actions": (np.int8, (MAX_ACTIONS, MAX_CONTROLS)),
            "spawns": (SPAWN, MAX_PLAYERS),
            "updaters": (UPDATER, MAX_UPDATERS),
            "hits": (record(indices("layer", "sprite")), MAX_HITS),
            "event_types": list_of(EVENT_TYPE, MAX_EVENT_TYPES),
            "states": (record(STATE, state), MAX_STATES),
            "state_rows": (INDEX, (MAX_PREFABS, MAX_NAMES)),
            "prefabs": (record(PREFAB, prefab), MAX_PREFABS),
            "placements": list_of(PLACEMENT, MAX_PLACEMENTS),
            "orders": record(dict.fromkeys(_ORDERS, list_of(ENTRY, MAX_ENTRIES))),
            "text_ends": list_of(INDEX, MAX_TEXTS),
            "letters": (np.uint8, MAX_LETTERS),
        },
    )
    engine = {
        # `frame` also counts the update with which an episode starts.
        "frame": np.int64,
        "steps": np.int64,
        "is_running": FLAG,
        # The `argument` of the updater that is running.
        "argument": INDEX,
        # These orders depend on the episode's seed. See `key_order`.
        "updater_order": list_of(INDEX, MAX_UPDATERS),
        "spawn_group_order": list_of(INDEX, MAX_GROUPS),
        "key_order": list_of(INDEX, MAX_KEYS),
        "player_order": list_of(INDEX, MAX_PLAYERS),
        # What the level's components keep for the whole game.
        "scene": record(world),
        "rng": RNG,
        "players": (record(PLAYER, player), MAX_PLAYERS),
        "events": list_of(EVENT, max_events),
        "requests": list_of(REQUEST, MAX_REQUESTS),
        "beams": list_of(record(indices("cell", "layer", "sprite")), MAX_BEAM_CELLS),
        "groups": (list_of(INDEX, MAX_GROUP_SIZE), MAX_GROUPS),
        # A bit for each piece that has an `update` hook, unless it sleeps.
        "awake": (np.int64, MAX_PIECES // 64 + 1),
        "piece_count": np.int64,
        "pieces": (record(PIECE, piece), MAX_PIECES),
        "occupants": (INDEX, (MAX_CELLS, MAX_LAYERS)),
        "screen": SCREEN,
        # The rank of each of the level's texts in this episode.
        "ranks": (np.int64, MAX_TEXTS),
        "level": level,
    }
    return record(engine)
