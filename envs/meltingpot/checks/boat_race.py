"""Checks of what the Lua code of the boat race takes for granted."""

from envs.meltingpot.checks.common import Check
from envs.meltingpot.checks.placed import Part, Placed, UnplayableError

_SEATS = ("seat_L", "seat_R")


def _race(race: Part, _: Placed) -> None:
    is_heading = race.get("raceInitialDirection", "N") in ("N", "S")
    race.must("raceInitialDirection", is_heading, "N or S")


def _seat(seat: Part, placed: Placed) -> None:
    for avatar in placed.named("Avatar"):
        is_state = avatar.states.get(seat.get("rowingState", "rowing"), {}).get("layer")
        seat.must("rowingState", is_state, "a state in which an avatar is on the map")
    cells = placed.cells
    names = {place: each.get("lowerPhysical", {}).get("name") for place, each in cells.items()}
    for (x, y), name in names.items():
        if name not in _SEATS:
            continue
        where = f"the seat in column {x + 1} of row {y + 1}"
        if name == "seat_R" and names.get((x - 1, y)) != "seat_L":
            raise UnplayableError(f"{where} is a right one, and has no left one beside it")
        around = [(x, y), (x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1)]
        if (oars := sum("overlay" in cells.get(each, ()) for each in around)) != 1:
            raise UnplayableError(f"{where} has {oars} oars beside it, and needs one")


def _goal(goal: Part, placed: Placed) -> None:
    for seat in placed.named("Seat"):
        is_state = goal.get("usedSeatState", "seatUsed") in seat.states
        goal.must("usedSeatState", is_state, "one of a seat's states")


CHECKS: dict[str, Check] = {"RaceManager": _race, "Seat": _seat, "WaterGoal": _goal}
