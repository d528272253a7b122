"""Counting of the engine's events for each player, as measures of behaviour."""

import re
from collections.abc import Collection, Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

Event = tuple[str, list[Any]]

# Melting Pot's factory logs no events, so this gives it some.
FACTORY_EVENTS = Path(__file__).with_name("lua") / "factory_events.lua"

# The fields of an event that hold the index of a player who did it ...
_DOERS = frozenset(
    b"player_index player source gifter_index eater_player_index predator_player_index "
    b"row_player_idx col_player_idx player_a player_b player_a_index player_b_index "
    b"player_L_index player_R_index".split()
)
# ... and of one to whom it was done, who is counted under NAME_received.
_RECEIVERS = frozenset(b"target receipient_index eaten_player_index prey_player_index".split())
# A coin is counted a second time, by whether these two fields name the same colour.
_COIN, _COLOURS = "coin_consumed", (b"player_coin_type", b"coin_type")
_OWN_COIN, _OTHER_COIN = f"{_COIN}_own", f"{_COIN}_other"

_METHOD_OR_EVENT = re.compile(
    r"^function (?P<component>\w+):"
    r"|events:add\(\s*['\"](?P<event>\w+)['\"](?P<fields>(?:[^()]|\([^()]*\))*)\)",
    re.MULTILINE,
)


def count_events(events: Iterable[Event]) -> dict[int, dict[str, int]]:
    """Return event counts by player, from 0. An event is `(name, [b'dict', key, value, ...])`."""
    counts: dict[int, dict[str, int]] = {}
    for name, fields in events:
        # Keys are looked for at every position, since a few events have a key without a value.
        for position, key in enumerate(fields[:-1]):
            if type(key) is not bytes or type(fields[position + 1]) is bytes:
                continue
            if label := counted_as(name, key):
                player = counts.setdefault(int(fields[position + 1].item()) - 1, {})
                for each in (label, *_by_colour(label, fields)):
                    player[each] = player.get(each, 0) + 1
    return counts


def _by_colour(label: str, fields: list[Any]) -> list[str]:
    if label != _COIN:
        return []
    values = {key: value for key, value in pairwise(fields) if type(key) is bytes}
    if not values.keys() >= {*_COLOURS}:
        return []
    own, found = map(values.get, _COLOURS)
    return [_OWN_COIN if own == found else _OTHER_COIN]


def counted_as(event: str, field: bytes) -> str | None:
    """Return the name under which the player in an event's field is counted, if it holds one."""
    if field in _RECEIVERS:
        return f"{event}_received"
    return event if field in _DOERS else None


def declared_events(lua_files: Iterable[Path], components: Collection[str]) -> tuple[str, ...]:
    """Return the names that `count_events` can give, from these components' Lua source."""
    names = set()
    for path in lua_files:
        component = None
        for match in _METHOD_OR_EVENT.finditer(path.read_text(encoding="utf-8")):
            if match["component"]:
                component = match["component"]
            elif component in components:
                keys = {key.encode() for key in re.findall(r"['\"](\w+)['\"]", match["fields"])}
                if keys & _DOERS:
                    names.add(match["event"])
                    if match["event"] == _COIN and keys.issuperset(_COLOURS):
                        names |= {_OWN_COIN, _OTHER_COIN}
                if keys & _RECEIVERS:
                    names.add(f"{match['event']}_received")
    return tuple(sorted(names))
