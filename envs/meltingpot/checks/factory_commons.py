"""Checks of what the level factory_of_the_commons takes for granted."""

import math
from collections import Counter

from envs.meltingpot.checks import looks, stamina
from envs.meltingpot.checks.common import Check, check_consumable
from envs.meltingpot.checks.placed import Part, Placed, UnplayableError

_SINGLE, _DOUBLE = "ObjectDispensingAnimation", "DoubleObjectDispensingAnimation"
# What a machine can make, with the animation that its belt must have for that.
_BELTS = {
    ("Apple", "NoneNeeded"): _SINGLE,
    ("PinkCube", "NoneNeeded"): _SINGLE,
    ("Apple", "Apple"): _SINGLE,
    ("BlueCube", "Banana"): _DOUBLE,
    ("Apple", "BlueCube"): _DOUBLE,
}
_RADIUS = 2


def _hand(grasp: Part, placed: Placed) -> None:
    looks.check_brush(grasp, placed)
    states = (state for each in placed.named("StateManager") for state in each.states.values())
    layers = {"appleLayer", *(state.get("layer") for state in states)}
    grasp.must("precedenceOrder", {*grasp["precedenceOrder"]} <= layers, "layers of the game")


def _token(token: Part, _: Placed) -> None:
    can_follow = "SecondObjectJumpAnimation" in token.siblings
    is_fruit = token["type"] in ("Apple", "Banana")
    token.must("type", can_follow or not is_fruit, "another than Apple or Banana for a cube")


def _dispenser(dispenser: Part, placed: Placed) -> None:
    output = dispenser["objectOne"], dispenser["objectTwo"]
    wanted = f"such that it and objectTwo are one of {', '.join(map('+'.join, _BELTS))}"
    dispenser.must("objectOne", output in _BELTS, wanted)
    signs = [cell for cell, _ in placed.on_the_map("ReceiverIndicator")]
    hoppers = [
        cell
        for cell, _ in placed.on_the_map("Receiver")
        if any(math.dist(cell, sign) <= 1 for sign in signs)
    ]
    others = placed.on_the_map(_DOUBLE if _BELTS[output] == _SINGLE else _SINGLE)
    for cell, part in placed.on_the_map("DispenserIndicator"):
        if part is dispenser and any(math.dist(cell, each) <= _RADIUS for each in hoppers):
            machine = f"the machine in row {cell[1] + 1} and column {cell[0] + 1}"
            if any(math.dist(cell, each) <= _RADIUS for each, _ in others):
                raise UnplayableError(f"{machine} is within {_RADIUS} cells of another kind's belt")
            _check_spares(machine, output, placed)


def _check_spares(machine: str, output: tuple[str, str], placed: Placed) -> None:
    """Refuse a map that lacks the hidden tokens which a machine hands out first."""
    spares = [
        token["type"]
        for _, token in placed.on_the_map("Token")
        if token.siblings["StateManager"]["initialState"] == "waitState"
    ]
    # It stops looking for an apple when it has found a cube.
    if output == ("Apple", "BlueCube") and "BlueCube" in spares:
        spares = spares[: spares.index("BlueCube") + 1]
    for kind in Counter(output) - Counter([*spares, "NoneNeeded"]):
        raise UnplayableError(
            f"{machine} finds no spare {kind} to hand out. Each space in the map holds an apple "
            "and each c or C a cube, and a space must come before the first of those"
        )


CHECKS: dict[str, Check] = {
    **stamina.CHECKS,
    "AppleComponent": check_consumable,
    "AvatarGrasp": _hand,
    "Token": _token,
    "DispenserIndicator": _dispenser,
}
