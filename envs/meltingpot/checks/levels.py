"""Checks of what the compiled levels' Lua code takes for granted, and does not declare."""

import itertools
import math

from envs.meltingpot.checks import (
    boat_race,
    cooking,
    daycare,
    externality_mushrooms,
    factory_commons,
    fruit_market,
    grid_land,
    hidden_agenda,
    looks,
    predator_prey,
)
from envs.meltingpot.checks.common import Check, check_consumable
from envs.meltingpot.checks.placed import Part, Placed, UnplayableError, is_number

_TEAMS = ("red", "blue")


def _berry_types(placed: Placed) -> int:
    """Return the colours for which the scene's tables have room."""
    trackers = [*placed.named("GlobalBerryTracker"), *placed.named("GlobalZapTracker")]
    for each in trackers:
        each.must_count("numBerryTypes", 1, 1000, "for the colours of berries")
        is_same = each["numBerryTypes"] == trackers[0]["numBerryTypes"]
        each.must("numBerryTypes", is_same, f"that of {trackers[0].component}")
    return int(trackers[0]["numBerryTypes"])


def _zap_tracker(_: Part, placed: Placed) -> None:
    wanted = {
        "type": "tensor.Int32Tensor",
        "shape": [placed.players] * 2,
        "variable": "playerZapMatrix",
    }
    for holder in placed.named("GlobalMetricHolder"):
        held = [{**each, "shape": list(each.get("shape", ()))} for each in holder["metrics"]]
        holder.must("metrics", wanted in held, f"a list with {wanted}")


def _colours_of_berry(berry: Part, placed: Placed) -> int:
    """Return how many colours a berry can take."""
    prefixes = [
        berry.siblings["Berry"].get(key, "unripe") for key in ("unripePrefix", "ripePrefix")
    ]
    colours = range(1, _berry_types(placed) + 1)
    return sum(all(f"{prefix}_{n}" in berry.states for prefix in prefixes) for n in colours)


def _berry(berry: Part, placed: Placed) -> None:
    for component, key in itertools.product(("Berry", "Coloring"), ("unripePrefix", "ripePrefix")):
        if berry.component == component and key in berry.arguments:
            usual = key.removesuffix("Prefix")
            berry.must(key, berry[key] == usual or f"{usual}_1" not in berry.states, usual)
    key = "colorId" if berry.component == "Berry" else "numColors"
    berry.must_count(key, 1, _colours_of_berry(berry, placed), "by numBerryTypes and its states")
    if berry.component == "Berry":
        state = berry.siblings["StateManager"]["initialState"]
        berry.must(key, state.endswith(f"_{berry[key]}"), f"the colour of its first state, {state}")
    else:
        prefix = berry.get("coloredPlayerPrefix", "coloredPlayer")
        is_known = all(f"{prefix}_1" in each.states for each in placed.named("AvatarConnector"))
        berry.must("coloredPlayerPrefix", is_known, "the start of the overlays' states")


def _planter(zapper: Part, placed: Placed) -> None:
    most = min(len(zapper["beamColors"]), _berry_types(placed))
    zapper.must_count("numColorZappers", 1, most, "by beamColors and numBerryTypes")
    player = zapper.siblings["Avatar"]["index"]
    if player not in [each["playerIndex"] for each in placed.named("AvatarConnector")]:
        raise UnplayableError(f"no AvatarConnector has the playerIndex {player}")


def _berry_taste(taste: Part, placed: Placed) -> None:
    taste.must_count("mostTastyBerryId", 1, _berry_types(placed), "by numBerryTypes")


def _density_regrow(apple: Part, _: Placed) -> None:
    states = sum(name.startswith("appleWait_") for name in apple.states)
    radius = apple["radius"]
    fits = 0 <= radius < math.sqrt(max(states - 1, 0) / math.pi)
    most = math.floor(10 * math.sqrt(max(states - 1, 0) / math.pi)) / 10
    apple.must("radius", fits, f"from 0 to {most:g}, as it has {states} states for neighbours")
    wait = apple["waitState"]
    apple.must("waitState", f"{wait}_0" in apple.states, "the start of the states for neighbours")
    is_shown = apple.states[apple["liveState"]].get("layer") == "lowerPhysical"
    apple.must("liveState", is_shown, "a state on the layer lowerPhysical")


def _ore(ore: Part, _: Placed) -> None:
    first = ore.siblings["StateManager"]["initialState"]
    ore.must("waitState", ore["waitState"] == first, f"the state that it starts in, {first}")


def _ore_regrow(ore: Part, _: Placed) -> None:
    ore.must("liveRates", len(ore["liveRates"]) <= len(ore["liveStates"]), "one for each liveState")


def _mine_beam(beam: Part, placed: Placed) -> None:
    tables = {key: beam[key] for key in ("roleRewardForMining", "roleRewardForExtracting")}
    roles = [
        role for role in beam["roleRewardForMining"] if all(role in t for t in tables.values())
    ]
    beam.must("agentRole", beam["agentRole"] in roles, f"a role in both {' and '.join(tables)}")
    for key, table in tables.items():
        rewards = table[beam["agentRole"]]
        beam.must(key, all(map(is_number, rewards)), "a list of numbers for each role")
        for ore in placed.named("Ore"):
            ore.must_count("minNumMiners", 1, len(rewards), f"by the rewards in MineBeam.{key}")


def _mining_tracker(tracker: Part, placed: Placed) -> None:
    least = max((each["minNumMiners"] for each in placed.named("Ore")), default=1)
    tracker.must_count("numOreTypes", max(1, int(least)), 1000, "by Ore.minNumMiners")


def _token_inventory(inventory: Part, _: Placed) -> None:
    inventory.must_count("numTokenTypes", 1, 1000, "for the grades of tokens")
    inventory.must("capacityPerType", 0 <= inventory["capacityPerType"] < 2**31, "at least 0")


def _token_tracker(tracker: Part, _: Placed) -> None:
    least = int(tracker.siblings["Inventory"]["numTokenTypes"])
    tracker.must_count("numTokenTypes", least, 1000, "by Inventory.numTokenTypes")


def _gift_beam(beam: Part, placed: Placed) -> None:
    rewards = beam["roleRewardForGifting"]
    for giver in placed.named("GiftBeam"):
        is_paid = is_number(rewards.get(giver["agentRole"]))
        giver.must("agentRole", is_paid, "a role that has a number in roleRewardForGifting")


def _health(health: Part, _: Placed) -> None:
    most = sum(name.startswith("health") for name in health.states)
    for key in ("maxHealthOnGround", "maxHealthOnOwnColor", "maxHealthOnEnemyColor"):
        health.must_count(key, 1, most, "as the avatar has a state for each")
    _ground_layer(health)


def _paint_gun(gun: Part, placed: Placed) -> None:
    _team(gun, placed)
    _ground_layer(gun)


def _ground_layer(part: Part) -> None:
    layers = "logic", "alternateLogic", "background", "lowerPhysical", "upperPhysical", "overlay"
    is_layer = part.get("groundLayer", "alternateLogic") in (*layers, "superOverlay")
    part.must("groundLayer", is_layer, "a layer, such as alternateLogic")


def _team(part: Part, placed: Placed) -> None:
    part.must("team", part["team"] in _TEAMS, " or ".join(_TEAMS))


def _ground(ground: Part, _: Placed) -> None:
    is_state = all(team in ground.states for team in ground["teamNames"])
    ground.must("teamNames", is_state, "among that object's states")


def _flag(flag: Part, placed: Placed) -> None:
    _team(flag, placed)
    for component, what in (("HomeTile", "home tile"), ("TeamMember", "player")):
        if not any(each["team"] == flag["team"] for each in placed.named(component)):
            raise UnplayableError(f"the team {flag['team']} has a flag, but no {what}")


def _hill(_: Part, placed: Placed) -> None:
    if not placed.group_sizes["hill_clean"]:
        characters = " or ".join(map(repr, placed.characters_for("hill_clean")))
        raise UnplayableError(f"the map has no hill. Add {characters}")
    for team in set(_TEAMS) - {each["team"] for each in placed.named("TeamMember")}:
        raise UnplayableError(f"the team {team} has no player")


def _wall(wall: Part, _: Placed) -> None:
    is_claimed = "claimedResources" in wall.states[wall["destroyedState"]].get("groups", ())
    wall.must("destroyedState", not is_claimed, "a state in which it is not claimed")


def _resources(placed: Placed) -> int:
    return len(placed.named("TheMatrix")[0]["matrix"])


def _resource(resource: Part, placed: Placed) -> None:
    check_consumable(resource, placed)
    resource.must_count("resourceClass", 1, _resources(placed), "by the rows of TheMatrix.matrix")


def _interaction(zapper: Part, placed: Placed) -> None:
    size = _resources(placed)
    zapper.must_count("numResources", size, size, "by the rows of TheMatrix.matrix")


def _interaction_taste(taste: Part, placed: Placed) -> None:
    if taste.get("mostTastyResourceClass", -1) > 0:
        reason = "by the rows of TheMatrix.matrix"
        taste.must_count("mostTastyResourceClass", 1, _resources(placed), reason)


def _restocker(_: Part, placed: Placed) -> None:
    if not placed.named("Resource"):
        raise UnplayableError("the map has no resource")


_PAINTBALL: dict[str, Check] = {
    "ColorZapper": _paint_gun,
    "ZappedByColor": _health,
    **dict.fromkeys(["TeamMember", "HomeTile"], _team),
    **dict.fromkeys(["Ground", "GroundOrHill"], _ground),
}

# By the level's name, and then by the component's.
LEVELS: dict[str, dict[str, Check]] = {
    "allelopathic_harvest": {
        **dict.fromkeys(["Berry", "Coloring"], _berry),
        "ColorZapper": _planter,
        "GlobalZapTracker": _zap_tracker,
        "Taste": _berry_taste,
    },
    "boat_race": boat_race.CHECKS,
    "clean_up": {},
    "coins": {},
    "collaborative_cooking": cooking.CHECKS,
    "commons_harvest": {"DensityRegrow": _density_regrow},
    "coop_mining": {
        "FixedRateRegrow": _ore_regrow,
        "MineBeam": _mine_beam,
        "Ore": _ore,
        "MiningTracker": _mining_tracker,
    },
    "daycare": daycare.CHECKS,
    "externality_mushrooms": externality_mushrooms.CHECKS,
    "factory_of_the_commons": factory_commons.CHECKS,
    "gift_refinements": {
        "Inventory": _token_inventory,
        "TokenTracker": _token_tracker,
        "GiftBeam": _gift_beam,
        "Pickable": check_consumable,
    },
    "grid_land": grid_land.CHECKS,
    "hidden_agenda": hidden_agenda.CHECKS,
    "paintball__capture_the_flag": {**_PAINTBALL, "Flag": _flag},
    "paintball__king_of_the_hill": {**_PAINTBALL, "HillManager": _hill},
    "predator_prey": predator_prey.CHECKS,
    "territory": {"Paintbrush": looks.check_brush, "Resource": _wall},
    "the_matrix": {
        "Resource": _resource,
        "GameInteractionZapper": _interaction,
        "InteractionTaste": _interaction_taste,
        "SpawnResourcesWhenAllPlayersZapped": _restocker,
    },
    "trade": fruit_market.CHECKS,
}
