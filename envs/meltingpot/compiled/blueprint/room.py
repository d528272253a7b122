"""Holds the most that one frame of a game can need against the room in a world's lists."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from envs.meltingpot.compiled.blueprint.layout import Layout
from envs.meltingpot.compiled.component import Level
from envs.meltingpot.compiled.config import check_limit
from envs.meltingpot.compiled.world import MAX_BEAM_CELLS, MAX_REQUESTS, NONE

# What a rule does at the most: for the cell where a beam ends, beyond one event for each cell; for
# any cell that a beam crosses; for a piece that has rules of its own; and for a player.
_EVENTS_AT_A_BEAMS_END = 4
_REQUESTS_PER_CELL = 3
_REQUESTS_PER_PIECE = 2
_EVENTS_PER_PLAYER = 4
_REQUESTS_PER_PLAYER = 32


def check_room(settings: Mapping[str, Any], layout: Layout, level: Level) -> None:
    """Raise `NotCompilableError` if any play could fill a list of beams, events or requests."""
    is_torus = settings.get("topology") == "TORUS"
    longest = MAX_BEAM_CELLS + 1 if is_torus else max(layout.width, layout.height)
    reaches = [each for prefab, count in layout.counted for each in prefab.reaches * count]
    lanes = [lane for length, radius in reaches for lane in _lanes(length, radius, longest)]
    cells, players = sum(lanes), settings["numPlayers"]
    check_limit(cells, MAX_BEAM_CELLS, "cells that beams can cross at once")
    events = cells + _EVENTS_AT_A_BEAMS_END * len(lanes) + _EVENTS_PER_PLAYER * players
    check_limit(events, level.max_events, "events that can happen at once")
    active = sum(
        count
        for prefab, count in layout.counted
        if prefab.updaters or any(hasattr(each, "update") for each in prefab.settings)
    )
    requests = _REQUESTS_PER_CELL * cells + _REQUESTS_PER_PIECE * active
    requests += _REQUESTS_PER_PLAYER * players
    check_limit(requests, MAX_REQUESTS, "changes that can happen at once")
    # While every spawn point is taken, a player asks for one in each frame, and no request is lost.
    requests += _most_kept_waiting(layout, players) * settings["maxEpisodeLengthFrames"]
    asking = sum(count for prefab, count in layout.counted if prefab.keeps_asking)
    requests += asking * settings["maxEpisodeLengthFrames"]
    check_limit(requests, MAX_REQUESTS, "respawns that can be waiting for its few spawn points")


def _lanes(length: int, radius: int, longest: int) -> list[int]:
    """Return the lengths of a beam's lanes. None is longer, or further out, than `longest`."""
    sides = [length - lane for lane in range(int(min(radius, length, longest)))]
    return [min(lane, longest) for lane in [length, *sides, *sides] if lane > 0]


def _most_kept_waiting(layout: Layout, players: int) -> int:
    """Return how many players can be out while the others stand on all of their spawn points."""
    sure = Counter(each[0] for each in layout.placements if each[-1] == NONE)
    points = Counter[str]()
    groups = set()
    for number, prefab in enumerate(layout.prefabs):
        points.update(
            dict.fromkeys(prefab.states[prefab.initial_state].get("groups", ()), sure[number])
        )
        avatar = prefab.arguments_of("Avatar")
        if avatar and any("framesTillRespawn" in given for _, given in prefab.arguments):
            groups.add(avatar.get("postInitialSpawnGroup", avatar["spawnGroup"]))
    # Players who are sent elsewhere may never leave, and keep all the others waiting.
    if any(points[group] < players for each in layout.prefabs for group in each.destinations):
        return players
    return max([0, *(players - points[group] for group in groups if points[group])])
