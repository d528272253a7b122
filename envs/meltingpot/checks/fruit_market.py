"""Checks of what the level trade takes for granted."""

import itertools

from envs.meltingpot.checks import stamina
from envs.meltingpot.checks.common import Check
from envs.meltingpot.checks.placed import Part, Placed, is_number

_FRUITS = ["apple", "banana"]


def _tree(tree: Part, _: Placed) -> None:
    chances = tree["probabilities"]
    kinds = [each for each in chances if each == "empty" or f"{each}TreeHarvestable" in tree.states]
    are_chances = all(is_number(each) and each >= 0 for each in chances.values())
    is_valid = len(kinds) == len(chances) and are_chances
    tree.must("probabilities", is_valid, f"chances of {', '.join(_FRUITS)} and empty")
    # Lua adds them up in an order that depends on the seed, and allows for no rounding.
    orders = itertools.permutations(chances.values())
    is_one = all([*itertools.accumulate(order)][-1] == 1 for order in orders)
    remedy = "Multiples of 1/64 are safe from rounding."
    tree.must("probabilities", is_one, "numbers whose sum is exactly 1", remedy)


def _specialization(skill: Part, _: Placed) -> None:
    for key in ("strongAmount", "weakAmount"):
        skill.must_count(key, 0, 10**9, "for pieces of fruit")


def _river(river: Part, placed: Placed) -> None:
    if river.get("alsoReduceStamina"):
        stamina.check_loss(river, "staminaPenaltyAmount")
    layers = {each.states[each["aliveState"]]["layer"] for each in placed.named("Avatar")}
    is_theirs = river.get("avatarLayer", "upperPhysical") in layers
    river.must("avatarLayer", is_theirs, " or ".join(sorted(layers)))


def _need(part: Part, _: Placed) -> None:
    part.must("needComponent", part.get("needComponent") in (None, "PeriodicNeed"), "PeriodicNeed")
    stamina.check_loss(part, "lossPerStepBeyondThreshold")


def _fruits(part: Part, _: Placed) -> None:
    for key in ("itemTypes", "edibleKinds", "order"):
        part.must(key, sorted(part.get(key, _FRUITS)) == _FRUITS, " and ".join(_FRUITS))
    part.must_count("radius", 1, 100, "for cells")


CHECKS: dict[str, Check] = {
    **stamina.CHECKS,
    "FruitType": _tree,
    "Specialization": _specialization,
    "TraversalCost": _river,
    **dict.fromkeys(["StaminaModulatedByNeed", "HungerObserver"], _need),
    **dict.fromkeys(["Inventory", "Eating", "Trading"], _fruits),
    **dict.fromkeys(["InventoryObserver", "MyOfferObserver", "AllOffersObserver"], _fruits),
}
