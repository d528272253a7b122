"""What prey eat: apples on the spot, and acorns that they carry away and eat slowly."""

from typing import Any

from envs.compiling import compiled
from envs.meltingpot.compiled.component import Argument, Component
from envs.meltingpot.compiled.components.avatar import add_reward, is_waiting
from envs.meltingpot.compiled.components.stamina import RESTED, band_of
from envs.meltingpot.compiled.config import ComponentConfig
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.levels.predator_prey.hunting import (
    MEAL,
    begin_countdown,
    is_predator,
    take_pose,
)
from envs.meltingpot.compiled.rules import (
    emit,
    is_pressed,
    piece_at,
    player_of,
    prefab_of,
    set_state,
)
from envs.meltingpot.compiled.world import INDEX, NONE, NUMBER, Piece, Settings, World, indices

APPLE_CONSUMED = declare_event("apple_consumed", player_index="player")
ACORN_COLLECTED = declare_event("acorn_collected", player_index="player")
ACORN_CONSUMED = declare_event("acorn_consumed", player_index="player")
ACORN_CONSUMED_SAFELY = declare_event("acorn_consumed_safely", player_index="player")

_FOOD = {"live": Argument("liveState", "name"), "taken": Argument("waitState", "name")}
# The frames that are left of a meal when the prey raises the acorn, and when it bites.
_RAISE_AT = 21
_BITES_AT = (16, 11, 6)


class AppleEdible(Component):
    """Rewards the prey that steps on it, and vanishes."""

    settings = {**_FOOD, "reward": Argument("rewardForEating")}

    @staticmethod
    def on_enter(world: World, apple: Piece, settings: Settings, avatar: Piece) -> None:
        if apple.state == settings.live and not is_predator(world, avatar):
            add_reward(world, avatar, settings.reward)
            emit(world, APPLE_CONSUMED, avatar.player, 0, 0)
            set_state(world, apple, settings.taken)


class AcornPickUppable(Component):
    """Goes into the empty hands of the prey that steps on it."""

    settings = _FOOD

    @staticmethod
    def on_enter(world: World, acorn: Piece, settings: Settings, avatar: Piece) -> None:
        if acorn.state != settings.live or is_predator(world, avatar):
            return
        hands = _hands_of(world, avatar)
        states = prefab_of(world, hands).inventory
        if hands.state == states.empty:
            set_state(world, hands, states.full)
            emit(world, ACORN_COLLECTED, avatar.player, 0, 0)
            set_state(world, acorn, settings.taken)
            add_reward(world, avatar, prefab_of(world, avatar).acorn_taste.for_collecting)


class Inventory(Component):
    """The hands of prey, whose state is what they hold."""

    settings = {"player": Argument("playerIndex", "player"), **indices("empty", "full")}
    player_fields = indices("hands")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        return {"empty": config.name("empty"), "full": config.name("acorn")}

    @staticmethod
    def post_start(world: World, hands: Piece, settings: Settings) -> None:
        world.players[settings.player].hands = hands.id


@compiled
def _hands_of(world: World, avatar: Piece) -> Piece:
    return world.pieces[player_of(world, avatar).hands]


class InteractEatAcorn(Component):
    """Lets prey that is rested, and has its arms down, begin to eat the acorn that it holds."""

    settings = {
        "cooldown": Argument("cooldownTime"),
        "standing": Argument("defaultState", "name"),
        **indices("control"),
    }
    player_fields = {"meal_timer": NUMBER}
    # It never fires the beam that these draw, and an episode starts with nobody eating.
    ignored = ("shapes", "palettes", "isEating")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.sit_down, 140)
        return {"control": config.control("interact")}

    @staticmethod
    def sit_down(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if player.meal_timer > 0:
            player.meal_timer -= 1
        elif settings.cooldown >= 0 and is_pressed(world, avatar, settings.control):
            player.meal_timer = settings.cooldown
            hands = _hands_of(world, avatar)
            empty = prefab_of(world, hands).inventory.empty
            is_ready = avatar.state == settings.standing and band_of(world, avatar) == RESTED
            if is_ready and hands.state != empty:
                set_state(world, hands, empty)
                meal = prefab_of(world, avatar).avatar_eating_animation
                begin_countdown(world, avatar, MEAL, meal.sitting, meal.frames)


class AvatarEatingAnimation(Component):
    """Takes prey through the three bites of an acorn, each of which pays a third."""

    settings = {
        "frames": Argument("framesToEatAcorn", default=26),
        "reward": Argument("acornReward", default=3),
        "sitting": Argument("sit", "name"),
        "raising": Argument("prepToEat", "name"),
        "standing": Argument("downState", "name"),
        "biting": (INDEX, len(_BITES_AT)),
        **indices("grass", "grass_layer"),
    }

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.eat, 300)
        return {
            "biting": [config.name(config[f"{n}Bite"]) for n in ("first", "second", "last")],
            "grass": config.name("safe_grass"),
            "grass_layer": config.vocabulary.layers["midPhysical"],
        }

    @staticmethod
    def eat(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if is_waiting(world, avatar):
            player.countdowns[MEAL] = 0
            player.is_eating = False
        left = player.countdowns[MEAL]
        if left <= 0:
            return
        player.countdowns[MEAL] -= 1
        player.is_eating = left != 1
        taste = prefab_of(world, avatar).acorn_taste
        if left == settings.frames:
            add_reward(world, avatar, taste.for_eating)
        if left == _RAISE_AT:
            take_pose(world, avatar, settings.raising, 0.0)
        for bite in range(len(_BITES_AT)):
            if left == _BITES_AT[bite]:
                take_pose(world, avatar, settings.biting[bite], settings.reward / 3)
        if left == 1:
            take_pose(world, avatar, settings.standing, 0.0)
            emit(world, ACORN_CONSUMED, avatar.player, 0, 0)
            ground = piece_at(world, avatar.x, avatar.y, settings.grass_layer)
            if ground != NONE and world.pieces[ground].state == settings.grass:
                add_reward(world, avatar, taste.for_eating_safely)
                emit(world, ACORN_CONSUMED_SAFELY, avatar.player, 0, 0)


class AcornTaste(Component):
    """Has further rewards for acorns, with which DeepMind trained some bots."""

    settings = {
        "for_collecting": Argument("collectReward", default=0),
        "for_eating": Argument("eatReward", default=0),
        "for_eating_safely": Argument("safeAcornConsumptionReward", default=0),
    }


FORAGING = (
    *(AppleEdible, AcornPickUppable, Inventory),
    *(InteractEatAcorn, AvatarEatingAnimation, AcornTaste),
)
