"""Checks of what the Lua code of daycare takes for granted."""

from envs.meltingpot.checks import looks
from envs.meltingpot.checks.common import Check
from envs.meltingpot.checks.placed import Part, Placed, UnplayableError, is_number

_GROWTHS = ("empty", "appleTree", "bananaTree", "appleShrub", "bananaShrub")


def _tree(tree: Part, _: Placed) -> None:
    weights = [tree["probabilities"].get(each) for each in _GROWTHS]
    is_valid = all(is_number(each) and each >= 0 for each in weights) and sum(weights) > 0
    wanted = f"a weight of at least 0 for each of {', '.join(_GROWTHS)}, and not 0 for all"
    tree.must("probabilities", is_valid, wanted)


def _fruit(fruit: Part, _: Placed) -> None:
    is_unborn = fruit.siblings["StateManager"]["initialState"] == "fruitWait"
    fruit.must("initialState", is_unborn, "fruitWait, in which a fruit finds its tree")


def _hunger(hunger: Part, _: Placed) -> None:
    wanted = "another number than 0, since HUNGER is divided by it"
    hunger.must("framesTillHungry", hunger["framesTillHungry"], wanted)


def _hunger_observer(observer: Part, _: Placed) -> None:
    observer.must("needComponent", observer.get("needComponent", "Hunger") == "Hunger", "Hunger")


def _respawn(respawn: Part, placed: Placed) -> None:
    fed = respawn.siblings["Hunger"]["framesTillHungry"]
    comes_back = fed > 0 and fed + int(respawn["framesTillRespawn"]) <= placed.max_steps
    if not (respawn.siblings["Role"]["isChild"] and comes_back):
        return
    if all(each["isChild"] for each in placed.named("Role")):
        raise UnplayableError("a child that has starved needs a parent to come back to")
    cells = placed.cells
    reached = [place for place, contents in cells.items() if "alternateLogic" in contents]
    seen = set(reached)
    for x, y in reached:
        around = [(x, y), (x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1)]
        if not any("background" in cells.get(each, ()) for each in around):
            raise UnplayableError(
                "a child that has starved comes back on the ground beside its parent, and there "
                f"is none around column {x + 1} in row {y + 1} of the map"
            )
        new = [p for p in around if p in cells and p not in seen and "superOverlay" not in cells[p]]
        seen.update(new)
        reached += new


CHECKS: dict[str, Check] = {
    "TreeType": _tree,
    "FruitType": _fruit,
    "PlayerGrasp": looks.check_brush,
    "Hunger": _hunger,
    "HungerObserver": _hunger_observer,
    "AvatarRespawn": _respawn,
}
