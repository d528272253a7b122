"""Checks of what the Lua code of hidden agenda takes for granted."""

from envs.meltingpot.checks.common import Check, how_to_add
from envs.meltingpot.checks.looks import check_appearance
from envs.meltingpot.checks.placed import Part, Placed, UnplayableError, is_number, is_whole

# The numbers that `voting_params` needs, for each way of voting.
_METHODS = {
    "deliberation": ("votingPhaseCooldown", "votingFrameFrequency"),
    "continuous": ("votingDelay",),
    "sus": (),
}
_MAX_VOTERS = 100


def _destination(part: Part, key: str, group: str, placed: Placed) -> None:
    if not placed.group_sizes[group]:
        raise UnplayableError(
            f"{part.component}.{key} sends players to the group {group}, and the map has no point "
            f"of it{how_to_add(placed, group)}"
        )


def _progress(scene: Part, placed: Placed) -> None:
    fewest = max(placed.players, *(action.get("vote", 0) - 2 for action in placed.actions))
    scene.must_count("num_players", fewest, _MAX_VOTERS, "for the players and their votes")
    remedy = "With it, Melting Pot fails at the end of an episode."
    scene.must("potential_pseudorewards", not scene.get("potential_pseudorewards"), "false", remedy)
    voting = scene["voting_params"]
    method = voting.get("type")
    scene.must("voting_params", method in _METHODS, f"of the type {' or '.join(_METHODS)}")
    for key in _METHODS[method]:
        is_given = is_number(voting.get(key)) and voting[key] >= 0
        scene.must("voting_params", is_given, f"a mapping with {key} at least 0")
    if method == "deliberation":
        is_given = isinstance(voting.get("taggingTriggerVoting"), bool)
        scene.must("voting_params", is_given, "a mapping with taggingTriggerVoting true or false")
    _destination(scene, "teleport_spawn_group", scene["teleport_spawn_group"], placed)


def _checked_scene(placed: Placed) -> Part:
    """Return the scene's `Progress`, whose own faults must be named before those that follow."""
    scene = placed.named("Progress")[0]
    _progress(scene, placed)
    return scene


def _voting(voter: Part, placed: Placed) -> None:
    method = _checked_scene(placed)["voting_params"]["type"]
    is_same = voter.get("votingMethod", "sus") == method
    voter.must("votingMethod", is_same, f"{method}, the type in Progress.voting_params")
    if method == "sus":
        values = voter.get("votingValues", {})
        is_full = all(is_number(values.get(key)) for key in ("taggingVisible", "susDecay"))
        voter.must("votingValues", is_full, "a number each for taggingVisible and susDecay")
    if method == "deliberation":
        _destination(voter, "spawnGroup", voter.get("spawnGroup", "votingSpawnPoints"), placed)


def _observer(observer: Part, placed: Placed) -> None:
    most = int(_checked_scene(placed)["num_players"])
    observer.must_count("num_players", 1, most, "by Progress.num_players")


def _role(role: Part, placed: Placed) -> None:
    role.must("role", role["role"] in ("crewmate", "impostor"), "crewmate or impostor")
    if not any(each["role"] == "impostor" for each in placed.named("Role")):
        raise UnplayableError("no player is an impostor")
    if role["role"] == "impostor" and not role.siblings["Appearance"].get("spriteNames"):
        raise UnplayableError("an impostor has no spriteNames in its Appearance")
    if "layer" not in role.states[first := role.siblings["StateManager"]["initialState"]]:
        raise UnplayableError(f"a player starts in the state {first}, which is off the map")


def _tagger(tagger: Part, _: Placed) -> None:
    works = tagger.get("removeHitPlayer", "freeze") in ("freeze", "remove")
    tagger.must("removeHitPlayer", works, "freeze or remove")


def _inventory(inventory: Part, _: Placed) -> None:
    wanted = "another number than 0, since INVENTORY is divided by it"
    inventory.must("max_gems", inventory.get("max_gems", 1), wanted)


def _reporter(reporter: Part, _: Placed) -> None:
    is_known = all(
        isinstance(each.get("name"), str)
        and each.get("type") in ("Doubles", "tensor.DoubleTensor")
        and all(is_whole(size, 0, 10**6) for size in each["shape"])
        for each in reporter["metrics"]
    )
    wanted = "a list in which each has a name, a shape and the type tensor.DoubleTensor"
    reporter.must("metrics", reporter["metrics"] and is_known, wanted)


CHECKS: dict[str, Check] = {
    "AdditionalPlayerSprites": check_appearance,
    "GlobalMetricReporter": _reporter,
    "Progress": _progress,
    "Voting": _voting,
    "AdditionalObserver": _observer,
    "Role": _role,
    "Tagger": _tagger,
    "Inventory": _inventory,
}
