"""Checks of the components that Melting Pot's levels share."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

from envs.meltingpot.checks import looks
from envs.meltingpot.checks.placed import Part, Placed, UnplayableError, is_number, is_whole

Check = Callable[[Part, Placed], None]

# The arguments that name one of their own object's states, or list several.
_STATE_KEYS = {
    *("initialState", "aliveState", "waitState", "liveState", "liveStateA", "liveStateB"),
    *("visibleType", "destroyedState", "emptyState", "rawState", "partialState", "frozenState"),
    *("states", "liveStates", "aliveStates", "additionalLiveStates", "customStateNames"),
    *("upState", "downState", "sit", "prepToEat", "firstBite", "secondBite", "lastBite"),
    *("grappledState", "grapplingState", "secondLiveState", "open", "opening", "closed"),
    *("jump", "drop", "dropOne", "dropTwo", "stateOne", "stateTwo", "stateThree"),
    *("frameOne", "frameTwo", "frameThree", "frameFour", "frameFive", "frameSix"),
}
# The components of avatars that bring them back, and the action that takes others out.
_RESPAWNERS = {"Zapper": "fireZap", "ZappedByColor": "fireZap", "GameInteractionZapper": "interact"}
_METRIC_TYPE = re.compile(r"Doubles|Bytes|Int32s|Int64s|String|tensor\.\w*Tensor")
# The sprites that beams and the engine add begin so.
_OTHER_SPRITES = ("beam", "Beam", "brush", "claimBeam", "OutOf")


def check_spawn_points(placed: Placed) -> None:
    """Refuse a map on which a player may find no place to start, or to come back to."""
    controls = {name for action in placed.actions for name in action if action[name]}
    avatars = placed.named("Avatar")
    for group, count in Counter(each["spawnGroup"] for each in avatars).items():
        if (points := placed.group_sizes[group]) < count:
            raise UnplayableError(
                f"Insufficient spawn points. {count} must start in the group {group}, and "
                f"the map is sure to have only {points} there{how_to_add(placed, group)}"
            )
    for avatar in avatars:
        group = avatar.get("postInitialSpawnGroup", "_DEFAULT")
        comes_back = placed.players > 1 and any(
            control in controls and avatar.siblings[name]["framesTillRespawn"] <= placed.max_steps
            for name, control in _RESPAWNERS.items()
            if "framesTillRespawn" in avatar.siblings.get(name, ())
        )
        if comes_back and group != "_DEFAULT" and not placed.group_sizes[group]:
            raise UnplayableError(
                f"a player who is zapped comes back at a spawn point of the group {group}, and "
                f"the map has none{how_to_add(placed, group)}"
            )


def how_to_add(placed: Placed, group: str) -> str:
    """Return a sentence, to follow another, on the characters that place a group's points."""
    characters = placed.characters_for(group)
    return f". Each {' or '.join(map(repr, characters))} in the map is one" if characters else ""


def check_names_and_colours(part: Part, placed: Placed) -> None:
    """Refuse an argument that should name a state or a player, or be a colour, and is not."""
    # The counters' inventories in the cooking games have the player -1, and never wait.
    is_inventory = part.component == "Inventory"
    never_waits = is_inventory or part.component == "AvatarVesicle"
    for key, value in part.arguments.items():
        if key in _STATE_KEYS and not (never_waits and key == "waitState"):
            named = [value] if isinstance(value, str) else value
            if not all(each in part.states for each in named):
                states = ", ".join(map(str, list(part.states)[:8]))
                part.must(key, False, f"among that object's states, such as {states}")
        elif key in ("color", "beamColor", "beamColors"):
            colours = value if key == "beamColors" else [value]
            part.must(key, all(map(looks.is_colour, colours)), looks.COLOUR)
        elif key == "playerIndex" and not (is_inventory and value == -1):
            part.must_count(key, 1, placed.players, "for a player")
        elif key == "numPlayers":
            part.must_count(key, placed.players, placed.players, "as the game has so many")


def _transform(transform: Part, placed: Placed) -> None:
    is_made = "Avatar" in transform.siblings or not transform.get("deferPieceCreation")
    transform.must("deferPieceCreation", is_made, "false for all but avatars")
    transform.must("orientation", transform.get("orientation", "N") in [*"NESW"], "N, E, S or W")
    position = transform.get("position", (0, 0))
    is_cell = len(position) == 2 and all(
        is_whole(at, 0, side - 1) for at, side in zip(position, placed.map_size, strict=True)
    )
    transform.must("position", is_cell, "a column and a row of the map, counted from 0")


def _avatar(avatar: Part, placed: Placed) -> None:
    indices = [each["index"] for each in placed.named("Avatar")]
    is_own = indices.count(avatar["index"]) == 1
    is_player = is_whole(avatar["index"], 1, placed.players)
    avatar.must(
        "index", is_own and is_player, f"its own player's number, from 1 to {placed.players}"
    )
    specs = avatar.get("actionSpec", {"move": {}, "turn": {}})
    order = avatar.get("actionOrder", ("move", "turn"))
    avatar.must("actionOrder", set(order) <= set(specs), "among the actions in actionSpec")
    parts = avatar.get("actionSpec", {}).values()
    is_full = all(is_number(each.get(key)) for each in parts for key in ("default", "min", "max"))
    avatar.must("actionSpec", is_full, "a default, a min and a max for each action")
    turns = {action.get("turn", 0) for action in placed.actions}
    can_turn = min(turns) >= 0 or not avatar.get("useAbsoluteCoordinates")
    avatar.must("useAbsoluteCoordinates", can_turn, "false, unless the action turn is disabled")
    layer = avatar.states[avatar["aliveState"]].get("layer")
    avatar.must("aliveState", layer, "a state that has a layer")
    for name in {name for pair in avatar.get("spriteMap", {}).items() for name in pair}:
        if not (name.startswith(_OTHER_SPRITES) or name in placed.sprites):
            remedy = f"No object in this game has the sprite {name}."
            avatar.must("spriteMap", False, "made of the game's sprites", remedy)


def _ready_to_shoot(observer: Part, _: Placed) -> None:
    beams = [name for name, given in observer.siblings.items() if "cooldownTime" in given]
    beams = [name for name in beams if name.endswith(("Zapper", "MineBeam", "GiftBeam", "Tagger"))]
    beams = ["Zapper"] if "Zapper" in beams else beams
    is_beam = observer.get("zapperComponent", "Zapper") in beams
    observer.must("zapperComponent", is_beam, " or ".join(beams) or "a beam of that object")


def _sanctions(mark: Part, _: Placed) -> None:
    if (levels := mark.get("hitLogic")) is None:
        return
    shown = all(f"level_{level + 1}" in mark.states for level in range(len(levels)))
    mark.must("hitLogic", shown, "no longer than the mark has states level_1, level_2 and so on")
    keys = "levelIncrement", "sourceReward", "targetReward"
    is_full = all(_has_numbers(each, keys) for each in levels)
    mark.must("hitLogic", is_full, f"a list of levels, each with {', '.join(keys)}")
    mark.must_count("initialLevel", 1, len(levels), "for a level in hitLogic")
    level = int(mark.get("initialLevel", 1))
    for _step in levels:
        following = level + levels[level - 1]["levelIncrement"]
        remedy = f"The levelIncrement of level {level} leads to {following:g}."
        mark.must("hitLogic", is_whole(following, 1, len(levels)), "closed in itself", remedy)
        level = int(following)


def _has_numbers(entry: Mapping[str, Any], keys: Collection[str]) -> bool:
    return all(is_number(entry.get(key)) for key in keys)


def _role_tile(tile: Part, _: Placed) -> None:
    rewards = tile["rolesToRewards"]
    tile.must("rolesToRewards", _has_numbers(rewards, rewards), "a number for each role")
    tile.must("getRoleFunction", tile.get("getRoleFunction", "getRole") == "getRole", "getRole")


def check_consumable(food: Part, _: Placed) -> None:
    """Refuse an object that stays as it is when it is taken, and so is taken without end."""
    live = food.get("liveState", food.get("visibleType"))
    food.must("waitState", live is None or food["waitState"] != live, "a state in which it is gone")


def _animation(animation: Part, _: Placed) -> None:
    if "group" in animation.arguments:
        groups = [animation.states[name].get("groups", ()) for name in animation["states"]]
        is_known = any(animation["group"] in each for each in groups)
        animation.must("group", is_known, "one of the groups of its states")


def _metrics(reporter: Part, _: Placed) -> None:
    keys = ["type", "shape", "variable"]
    keys += [] if reporter.component == "GlobalMetricHolder" else ["name", "component"]
    for metric in reporter["metrics"]:
        is_full = all(key in metric for key in keys) and _METRIC_TYPE.fullmatch(metric["type"])
        wanted = f"a list of mappings with {', '.join(keys)}, whose type is Doubles or a tensor's"
        reporter.must("metrics", is_full, wanted)


COMMON: dict[str, Check] = {
    **dict.fromkeys(["Appearance", "AdditionalSprites"], looks.check_appearance),
    "Transform": _transform,
    "Avatar": _avatar,
    "Animation": _animation,
    "Edible": check_consumable,
    **dict.fromkeys(["AvatarMetricReporter", "GlobalMetricHolder"], _metrics),
    "ReadyToShootObservation": _ready_to_shoot,
    "GraduatedSanctionsMarking": _sanctions,
    "RoleBasedRewardTile": _role_tile,
}
