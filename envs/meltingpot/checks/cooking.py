"""Checks of the cooking games' pots, counters and inventories."""

import itertools
import math
from collections import Counter

from envs.meltingpot.checks import looks
from envs.meltingpot.checks.common import Check
from envs.meltingpot.checks.placed import Part, Placed, UnplayableError

_POT_SIZE = 3
_BAR_STEPS = 10


def _cooking_pot(pot: Part, placed: Placed) -> None:
    time = pot.get("cookingTime", 20)
    pot.must_count("cookingTime", 0, 10**6, "for frames")
    for bar in placed.named("LoadingBarVisualiser"):
        total, steps = bar.get("totalTime", 10), len(bar.get("customStateNames", ()))
        bar.must("customStateNames", steps, "the states of the bar")
        # A pot counts one frame past its time, and the bar has no state for more than its total.
        fits = total > 0 and math.floor((time + 1) / (total / _BAR_STEPS)) < steps
        least = math.floor((time + 1) * _BAR_STEPS / steps) + 1
        bar.must("totalTime", fits, f"at least {least}, as CookingPot.cookingTime is {time:g}")
    items = {state for each in placed.named("Inventory") for state in each.states}
    accepted = [each for each in pot.get("acceptedItems", ("onion", "tomato")) if each in items]
    states = pot.get("customStateNames", ())
    for fill in range(_POT_SIZE + 1):
        for contents in itertools.product(accepted, repeat=fill):
            look = "_".join([*contents, *["empty"] * (_POT_SIZE - fill)])
            is_shown = any(look in state for state in states)
            remedy = f"None of its customStateNames shows {look}."
            pot.must("acceptedItems", is_shown, "items that the pot can show", remedy)
    pot.must("customStateNames", any("cooked" in each for each in states), "a list with 'cooked'")


def _container(container: Part, placed: Placed) -> None:
    for inventory in placed.named("Inventory"):
        items = [each for each in inventory.states if f"{each}_offset" in inventory.states]
        is_item = container.get("startingItem", "empty") in items
        container.must("startingItem", is_item, f"one of {', '.join(items)}")


def _hands(inventory: Part, placed: Placed) -> None:
    inventory.must("emptyState", "wait" not in inventory["emptyState"], "an item, or empty")
    if inventory["playerIndex"] == -1:
        _must_lie_on(inventory, "Container", placed)
    if inventory is placed.named("Inventory")[0]:
        owners = Counter(each["playerIndex"] for each in placed.named("Inventory"))
        is_each = all(owners[player + 1] == 1 for player in range(placed.players))
        is_each &= owners[-1] == placed.counts["Container"]
        wanted = "such that each player has one inventory, and each counter one with -1"
        inventory.must("playerIndex", is_each, wanted)


def _loading_bar(bar: Part, placed: Placed) -> None:
    _must_lie_on(bar, "CookingPot", placed)


def _must_lie_on(part: Part, component: str, placed: Placed) -> None:
    """Refuse a listed object that has no object with this component beneath it."""
    if position := tuple(part.siblings.get("Transform", {}).get("position", ())):
        beneath = placed.cells.get(position, {}).get("upperPhysical", {}).get("components", ())
        if component not in [each["component"] for each in beneath]:
            raise UnplayableError(
                f"the {part.owner} at {position} has no {component} on the layer upperPhysical"
            )


CHECKS: dict[str, Check] = {
    "CookingPot": _cooking_pot,
    "Container": _container,
    "Inventory": _hands,
    "InteractBeam": looks.check_reach,
    "LoadingBarVisualiser": _loading_bar,
}
