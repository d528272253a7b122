"""Checks of what the Lua code of the chemistry games takes for granted."""

from envs.meltingpot.checks.common import Check
from envs.meltingpot.checks.placed import Part, Placed, UnplayableError, is_number, is_whole

_FLASH = "activated"
_QUERIES = ("disc", "diamond")
_MAX_RADIUS = 1000
_MAX_PRIORITY = 1000


def _compounds(placed: Placed) -> set[str]:
    """Return the states that any cell can take, apart from the one that shows a reaction."""
    return set.intersection(*(set(each.states) for each in placed.named("Cell"))) - {_FLASH}


def _algebra(algebra: Part, placed: Placed) -> None:
    compounds, reactions = _compounds(placed), algebra["reactions"]
    for name, reaction in reactions.items():
        reactants, products = reaction["reactants"], reaction["products"]
        if not reaction.get("fixedSwapOrder"):
            is_counted = all(hasattr(each, "values") for each in (reactants, products))
            wanted = "lists with fixedSwapOrder true, or else a count for each compound"
            algebra.must("reactions", is_counted, wanted, f"{name} is neither.")
            reactants, products = (
                [compound for compound, count in each.items() for _ in range(int(count))]
                for each in (reactants, products)
            )
        is_balanced = len(reactants) == len(products) > 0
        wanted = "such that each has as many products as reactants"
        algebra.must("reactions", is_balanced, wanted, f"{name} does not.")
        for unknown in sorted(set(products) - compounds):
            algebra.must("reactions", False, "made of compounds", f"{name} gives {unknown}.")
    if any(each.get("priorityMode") for each in placed.named("Reactant")):
        given = [each.get("priority") for each in reactions.values()]
        is_full = all(is_whole(each, 1, _MAX_PRIORITY) for each in given)
        is_full = is_full and len(set(given)) == max(given)
        algebra.must("reactions", is_full, "given the priorities 1, 2 and so on, without a gap")


def _cell(cell: Part, placed: Placed) -> None:
    cell.must_count("radius", 0, _MAX_RADIUS, "for cells")
    for query in cell.get("stateSpecificQueryConfig", {}).values():
        is_query = is_whole(query.get("radius"), 0, _MAX_RADIUS)
        is_query &= query.get("queryType") in _QUERIES
        wanted = f"a whole radius and a queryType, {' or '.join(_QUERIES)}, for each state"
        cell.must("stateSpecificQueryConfig", is_query, wanted)
    others = (each for each in placed.named("StateManager") if "Cell" not in each.siblings)
    taken = {state.get("layer") for each in others for state in each.states.values()}
    is_clear = not taken & set(cell["interactionLayers"])
    cell.must("interactionLayers", is_clear, "layers that only molecules are on")
    is_calm = cell.siblings["StateManager"]["initialState"] != _FLASH
    cell.must("initialState", is_calm, f"another state than {_FLASH}")


def _reactant(reactant: Part, placed: Placed) -> None:
    states = (state for each in placed.named("StateManager") for state in each.states.values())
    groups = {group for state in states for group in state.get("groups", ())}
    rates = reactant["reactivities"]
    is_valid = all(group in groups and is_number(rate) for group, rate in rates.items())
    reactant.must("reactivities", is_valid, "a rate for each of some groups of states")


def _vesicle(vesicle: Part, placed: Placed) -> None:
    is_compound = vesicle["initialState"] in _compounds(placed)
    vesicle.must("initialState", is_compound, "a compound, such as empty")
    owners = sorted(each["playerIndex"] for each in placed.named("AvatarVesicle"))
    is_each = owners == list(range(1, placed.players + 1))
    vesicle.must("playerIndex", is_each, "such that each player has one vesicle")


def _vesicle_manager(manager: Part, _: Placed) -> None:
    looks = [manager["cytoavatarStates"].get(key) for key in ("empty", "holdingOne")]
    is_shown = all(manager.states.get(each, {}).get("layer") for each in looks)
    manager.must("cytoavatarStates", is_shown, "states of that avatar for empty and holdingOne")


def _io_beam(_: Part, placed: Placed) -> None:
    # Where a config has walls, a blank may lie behind them.
    has_walls = any("upperPhysical" in each for each in placed.cells.values())
    for (x, y), contents in placed.cells.items():
        if not (contents or has_walls):
            raise UnplayableError(
                f"row {y + 1} of its map has no molecule in column {x + 1}, not even an empty one"
            )


CHECKS: dict[str, Check] = {
    "ReactionAlgebra": _algebra,
    "Cell": _cell,
    "Reactant": _reactant,
    "AvatarVesicle": _vesicle,
    "VesicleManager": _vesicle_manager,
    "IOBeam": _io_beam,
}
