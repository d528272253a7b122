"""Checks of what the level predator_prey takes for granted."""

from envs.meltingpot.checks import looks, stamina
from envs.meltingpot.checks.common import Check, check_consumable
from envs.meltingpot.checks.placed import Part, Placed


def _role(role: Part, _: Placed) -> None:
    can_be_prey = {"InteractEatAcorn", "AvatarAnimation"} <= role.siblings.keys()
    remedy = "Choose predators and prey with env.roles."
    role.must("isPredator", role["isPredator"] or can_be_prey, "true for a predator", remedy)


def _edible(avatar: Part, _: Placed) -> None:
    avatar.must_count("groupRadius", 1, 1000, "for cells")


def _hands(hands: Part, placed: Placed) -> None:
    if hands is placed.named("Inventory")[0]:
        prey = [each.siblings["Avatar"]["index"] for each in placed.named("InteractEatAcorn")]
        owners = [each["playerIndex"] for each in placed.named("Inventory")]
        wanted = "such that each prey has one, and no other player"
        hands.must("playerIndex", sorted(owners) == sorted(prey), wanted)


CHECKS: dict[str, Check] = {
    **stamina.CHECKS,
    **dict.fromkeys(["PredatorInteractBeam", "InteractEatAcorn"], looks.check_reach),
    **dict.fromkeys(["AppleEdible", "AcornPickUppable"], check_consumable),
    "Role": _role,
    "AvatarEdible": _edible,
    "Inventory": _hands,
}
