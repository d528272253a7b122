"""Checks of what the Lua code of externality mushrooms takes for granted."""

from envs.meltingpot.checks.common import Check
from envs.meltingpot.checks.placed import Part, Placed, is_number


def _kinds(mushroom: Part) -> list[str]:
    return [name for name, state in mushroom.states.items() if "layer" in state]


def _eating(mushroom: Part, _: Placed) -> None:
    kinds = _kinds(mushroom)
    live = [each for each in mushroom["liveStates"] if each in kinds]
    for key in ("totalReward", "numSporesReleasedWhenEaten", "digestionTimes"):
        is_full = all(is_number(mushroom[key].get(each)) for each in live)
        mushroom.must(key, is_full, "a number for each of liveStates")
    is_clear = all(
        harm.get("typeToDestroy") in kinds and is_number(harm.get("percentToDestroy"))
        for harm in mushroom["destroyOnEating"].values()
    )
    wanted = "a kind of mushroom as typeToDestroy, and a number as percentToDestroy, in each entry"
    mushroom.must("destroyOnEating", is_clear, wanted)


def _regrowth(scene: Part, placed: Placed) -> None:
    table = scene["mushroomsToProbabilities"]
    for mushroom in placed.named("MushroomEating"):
        kinds = _kinds(mushroom)
        is_full = all(each in table for each in mushroom["liveStates"] if each in kinds)
        is_full &= all(
            k in kinds and is_number(p) for row in table.values() for k, p in row.items()
        )
        wanted = "a mapping from kinds of mushroom to probabilities, for each kind that is eaten"
        scene.must("mushroomsToProbabilities", is_full, wanted)


def _perishable(mushroom: Part, _: Placed) -> None:
    delays = mushroom["delayPerState"].items()
    is_full = all(state in mushroom.states and is_number(delay) for state, delay in delays)
    mushroom.must("delayPerState", is_full, "a mapping from that object's states to frames")


CHECKS: dict[str, Check] = {
    "MushroomEating": _eating,
    "MushroomRegrowth": _regrowth,
    "Perishable": _perishable,
}
