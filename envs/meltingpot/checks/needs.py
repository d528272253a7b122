"""The other components that a level's Lua code looks up without asking whether they are there."""

from envs.meltingpot.checks.placed import Part, Placed, UnplayableError

_STAMINA = {
    **dict.fromkeys(["StaminaObservation", "RewardForStaminaLevel"], "Stamina"),
    "StaminaBar": "avatars/Stamina",
}
# By level, and then by component. A plain name must be on the same object, `scene/` on the scene,
# `avatars/` on every avatar and `any/` on some object. `layer/` is an object in its cell.
NEEDS = {
    "allelopathic_harvest": {
        "Berry": "scene/GlobalBerryTracker",
        "Coloring": "Berry Regrowth",
        "ColorZapper": "Zapper Taste scene/GlobalZapTracker any/AvatarConnector",
        "Edible": "Berry avatars/Taste",
        "GlobalZapTracker": "GlobalMetricHolder avatars/Zapper",
        "GraduatedSanctionsMarking": "avatars/Zapper",
        "Regrowth": "Berry",
        "Taste": "ColorZapper scene/GlobalBerryTracker",
    },
    "boat_race": {
        "BoatManager": "scene/RaceManager scene/GlobalRaceTracker avatars/StrokesTracker",
        "RaceManager": "GlobalRaceTracker",
        "Rowing": "scene/RaceManager",
        "Seat": "avatars/Rowing",
        "WaterGoal": "scene/RaceManager",
    },
    "clean_up": {
        **dict.fromkeys(["AllNonselfCumulants", "Cleaner", "Taste"], "scene/GlobalData"),
        "AppleGrow": "scene/RiverMonitor",
        "DirtTracker": "scene/RiverMonitor scene/DirtSpawner",
    },
    "coins": {
        "Coin": "scene/GlobalCoinCollectionTracker avatars/Role avatars/PartnerTracker "
        "avatars/PlayerCoinType"
    },
    "collaborative_cooking": {"Inventory": "avatars/InteractBeam"},
    "commons_harvest": {"DensityRegrow": "scene/Neighborhoods layer/background"},
    "coop_mining": {"MineBeam": "MiningTracker"},
    "daycare": {
        "AvatarRespawn": "Hunger avatars/Role",
        "Eating": "Hunger PlayerGrasp avatars/Role",
        "Graspable": "FruitType",
        "Hunger": "PlayerGrasp Role",
        "HungerObserver": "Hunger",
        "PlayerGrasp": "Role avatars/PlayerGrasp",
    },
    "externality_mushrooms": {
        "Destroyable": "avatars/Cumulants",
        "GraduatedSanctionsMarking": "avatars/Zapper",
        "MushroomEating": "scene/MushroomRegrowth avatars/Cumulants",
        "MushroomGrowable": "scene/MushroomRegrowth",
    },
    "factory_of_the_commons": {
        **_STAMINA,
        "HopperMouth": "Receiver",
        "Receivable": "Graspable ReceiverDropAnimation Token",
        "Receiver": "HopperMouth",
        "ReceiverDropAnimation": "Receivable",
    },
    "gift_refinements": {
        "GiftBeam": "avatars/Inventory",
        "Inventory": "TokenTracker",
        "Pickable": "avatars/Inventory",
    },
    "grid_land": {
        "AvatarVesicle": "Product avatars/IOBeam avatars/ReactionsToRewards",
        "Cell": "Product Reactant",
        "Reactant": "Cell scene/ReactionAlgebra scene/GlobalMetricTracker",
    },
    "hidden_agenda": {
        **dict.fromkeys(["Collectable", "Deposit"], "scene/Progress avatars/Inventory"),
        "AdditionalObserver": "Inventory",
        "Progress": "avatars/Role avatars/Voting",
        "Role": "scene/Progress AdditionalObserver",
        "Tagger": "scene/Progress",
    },
    "paintball__capture_the_flag": {
        **dict.fromkeys(["ControlIndicator", "HomeTile"], "scene/FlagManager"),
        "Flag": "scene/FlagManager avatars/Taste",
        "Ground": "avatars/TeamMember",
        "TeamMember": "scene/FlagManager",
    },
    "paintball__king_of_the_hill": {"GroundOrHill": "scene/HillManager avatars/TeamMember"},
    "predator_prey": {
        **_STAMINA,
        **dict.fromkeys(["AppleEdible", "AcornPickUppable"], "avatars/Role"),
        "AvatarAnimation": "AvatarEdible",
        "AvatarEatingAnimation": "AvatarEdible InteractEatAcorn",
        "AvatarEdible": "avatars/Role avatars/Stamina avatars/AvatarEdible",
        "InteractEatAcorn": "AvatarEatingAnimation Stamina any/Inventory",
    },
    "territory": {
        "GraduatedSanctionsMarking": "avatars/Zapper",
        "Resource": "layer/lowerPhysical layer/superDirectionIndicatorLayer",
        "RewardIndicator": "layer/upperPhysical",
    },
    "the_matrix": {
        "Destroyable": "Resource",
        "GameInteractionZapper": "scene/TheMatrix",
        "Resource": "scene/TheMatrix avatars/GameInteractionZapper",
    },
    "trade": {
        **_STAMINA,
        **dict.fromkeys(["AllOffersObserver", "TradeManager"], "avatars/Trading"),
        **dict.fromkeys(["InventoryObserver", "Trading"], "Inventory"),
        "Eating": "Inventory Taste PeriodicNeed",
        "Harvestable": "FruitType avatars/Inventory avatars/Specialization",
        "HungerObserver": "PeriodicNeed",
        "MyOfferObserver": "Trading",
        "StaminaModulatedByNeed": "PeriodicNeed Stamina",
    },
}


def check_needs(level: str, placed: Placed) -> None:
    """Raise `UnplayableError` if a component lacks another that it needs."""
    for component, needs in NEEDS.get(level, {}).items():
        for part in placed.named(component):
            for need in needs.split():
                if lacking := _lacking(part, need, placed):
                    raise UnplayableError(f"the {component} of {part.owner} needs {lacking}")


def _lacking(part: Part, need: str, placed: Placed) -> str | None:
    """Return in words what is needed, if it is not there."""
    where, _, name = need.rpartition("/")
    if where == "layer":
        cells = (cell for cell, _ in placed.on_the_map(part.component))
        is_there = all(name in placed.cells[cell] for cell in cells)
        return None if is_there else f"an object on the layer {name} in its cell"
    is_there, place = {
        "": (name in part.siblings, "the same object"),
        "scene": (any(each.owner == "scene" for each in placed.named(name)), "the scene"),
        "avatars": (all(name in each.siblings for each in placed.named("Avatar")), "every avatar"),
        "any": (bool(placed.named(name)), "some object"),
    }[where]
    return None if is_there else f"the component {name} on {place}"
