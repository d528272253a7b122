"""Runs every check that applies to a level on its settings."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from envs.errors import EnvSetupError
from envs.meltingpot.checks.common import COMMON, Check, check_names_and_colours, check_spawn_points
from envs.meltingpot.checks.levels import LEVELS
from envs.meltingpot.checks.needs import check_needs
from envs.meltingpot.checks.placed import Part, Placed
from envs.meltingpot.settings.declarations import Declarations

# Their `readyToShoot` divides by the cooldown, and nothing stands between that and a player.
_DIVIDE_BY_COOLDOWN = ("MineBeam", "ColorZapper", "GameInteractionZapper")


def check_settings(
    settings: Mapping[str, Any],
    declared: Declarations,
    actions: Sequence[Mapping[str, int]],
    observations: Collection[str],
    has_stock_rules: bool,
) -> None:
    """Raise `EnvSetupError` for a wrong argument, or `UnplayableError` for the game as a whole.

    Without `has_stock_rules`, only what the Lua source declares is known.
    """
    placed = Placed(settings, actions)
    for part in placed.parts:
        for key, declaration in declared.get(part.component, {}).items():
            if key in part.arguments and (wanted := declaration.unmet(part[key])):
                part.must(key, False, wanted)
    if not has_stock_rules:
        return
    if (own := LEVELS.get(settings["levelName"])) is not None:
        check_needs(settings["levelName"], placed)
        # The later checks look states up by name.
        for checks in (dict.fromkeys(declared, check_names_and_colours), COMMON | own):
            for part in placed.parts:
                if check := checks.get(part.component):
                    _run(check, part, placed)
        if "READY_TO_SHOOT" in observations:
            _check_cooldowns(placed)
    check_spawn_points(placed)


def _run(check: Check, part: Part, placed: Placed) -> None:
    try:
        check(part, placed)
    except (AttributeError, LookupError, TypeError) as error:
        raise EnvSetupError(
            f"{part.component} of {part.owner} has arguments of another form than Melting Pot's "
            f"config gives it, or lacks one: {error!r}."
        ) from None


def _check_cooldowns(placed: Placed) -> None:
    for observer in placed.named("ReadyToShootObservation"):
        if (name := observer.get("zapperComponent")) in _DIVIDE_BY_COOLDOWN:
            for beam in placed.named(name):
                wanted = "another number than 0, since READY_TO_SHOOT is divided by it"
                beam.must("cooldownTime", beam["cooldownTime"], wanted, "Use 1, or observe less.")
