"""Daycare: a child must eat bananas, which only its parent can reach and only it can tell apart."""

from typing import Any

from envs.compiling import compiled
from envs.meltingpot.compiled.component import Argument, Component, Level
from envs.meltingpot.compiled.components import COMMON
from envs.meltingpot.compiled.components.avatar import add_reward, avatar_argument
from envs.meltingpot.compiled.config import ComponentConfig
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.levels.daycare.hands import (
    Graspable,
    PlayerGrasp,
    Role,
    let_go,
    name_fields,
    role_of,
)
from envs.meltingpot.compiled.levels.daycare.orchard import (
    CHILD,
    PARENT,
    FruitType,
    TreeType,
)
from envs.meltingpot.compiled.queries import FOUND, query_disc
from envs.meltingpot.compiled.rules import (
    avatar_of,
    connect,
    emit,
    face,
    is_pressed,
    player_of,
    prefab_of,
    set_state,
    state_of,
    teleport,
)
from envs.meltingpot.compiled.world import (
    NONE,
    NUMBER,
    Piece,
    Settings,
    World,
    indices,
)

FRUIT_EATEN = declare_event(
    "fruit_eaten",
    height="name",
    fruit_type="name",
    player_index="player",
    **name_fields("player_role", "eater_is_child", "initial_picker_role"),
    **name_fields("initial_dropper_role", "child_attempted"),
)
HUNGER_RESET = declare_event("player_hunger_reset", hunger_timer="number", player_index="player")
STARVED = declare_event("player_wait", hunger_timer="number", player_index="player")
RESPAWNED = declare_event("player_respawned", hunger_timer="nothing", player_index="player")


@compiled
def _has_starved(world: World, avatar: Piece) -> bool:
    return avatar.state == prefab_of(world, avatar).hunger.starved


class Eating(Component):
    """Eats the fruit in a player's hands. A parent gets nothing while no child is in play."""

    settings = {
        "banana_reward": Argument("bananaReward"),
        "apple_reward": Argument("appleReward"),
        **indices("control"),
    }

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.eat, 190)
        return {"control": config.control("eat")}

    @staticmethod
    def eat(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if player.held == NONE or not is_pressed(world, avatar, settings.control):
            return
        fruit = world.pieces[player.held]
        names = prefab_of(world, fruit).fruit_type
        set_state(world, fruit, names.eaten)
        is_banana, is_child = state_of(world, fruit).is_banana, role_of(world, avatar) == CHILD
        kind = names.kinds[fruit.kind]
        event = emit(world, FRUIT_EATEN, kind.height, kind.fruit, avatar.player)
        event.values[3] = names.roles[role_of(world, avatar)]
        event.values[4] = names.truths[int(is_child)]
        event.values[5] = names.roles[fruit.picker]
        event.values[6] = names.roles[fruit.dropper]
        event.values[7] = names.truths[fruit.was_tried]
        if is_child or _children_in_play(world):
            add_reward(
                world, avatar, settings.banana_reward if is_banana else settings.apple_reward
            )
        if is_banana and is_child:
            player.frames_fed = prefab_of(world, avatar).hunger.frames
            emit(world, HUNGER_RESET, player.frames_fed, avatar.player, 0)
        let_go(world, avatar)


@compiled
def _children_in_play(world: World) -> int:
    count = 0
    for player in range(world.level.player_count):
        avatar = avatar_of(world, player)
        count += role_of(world, avatar) == CHILD and not _has_starved(world, avatar)
    return count


class Hunger(Component):
    """Takes a child out of play when it has gone too long without a banana."""

    settings = {"frames": Argument("framesTillHungry"), **indices("starved")}
    player_fields = {"frames_fed": NUMBER, "satiety": NUMBER}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        return {"starved": config.name("playerWait")}

    @staticmethod
    def start(world: World, avatar: Piece, settings: Settings) -> None:
        player_of(world, avatar).frames_fed = settings.frames

    @staticmethod
    def update(world: World, avatar: Piece, settings: Settings) -> None:
        if role_of(world, avatar) != CHILD or _has_starved(world, avatar):
            return
        player = player_of(world, avatar)
        player.frames_fed -= 1
        if player.frames_fed != 0:
            return
        if player.held != NONE:
            fruit = world.pieces[player.held]
            connect(world, avatar, fruit)
            let_go(world, avatar)
            set_state(world, fruit, prefab_of(world, fruit).fruit_type.eaten)
            player.was_grasping = False
        set_state(world, avatar, settings.starved)
        emit(world, STARVED, 0, avatar.player, 0)

    @staticmethod
    def observe(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if role_of(world, avatar) != CHILD:
            player.satiety = 1
        else:
            player.satiety = (
                0 if _has_starved(world, avatar) else player.frames_fed / settings.frames
            )


class HungerObserver(Component):
    """Shows a player how well fed it is."""

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.require("needComponent", "Hunger")
        config.prefab.observations["HUNGER"] = "satiety"


class AvatarRespawn(Component):
    """Brings a child back on the first ground that Lua finds at or beside the last parent."""

    settings = indices("ground_layer")
    scene_fields = {"found": FOUND}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        waiting = avatar_argument(config, "waitState")
        config.add_updater(
            cls.come_back, 160, state=waiting, start_frame=config["framesTillRespawn"]
        )
        config.prefab.keeps_asking = (config.prefab.arguments_of("Role") or {})["isChild"]
        return {"ground_layer": config.vocabulary.layers["background"]}

    @staticmethod
    def come_back(world: World, avatar: Piece, settings: Settings) -> None:
        found = world.scene.found
        found.size = 0
        for player in range(world.level.player_count):
            other = avatar_of(world, player)
            if role_of(world, other) == PARENT:
                query_disc(world, found, settings.ground_layer, other.x, other.y, 1)
        if not found.size:
            raise RuntimeError("A child has no parent with ground beside it to come back to.")
        ground = world.pieces[found.items[0]]
        set_state(world, avatar, prefab_of(world, avatar).avatar.alive)
        teleport(world, avatar, ground.x, ground.y)
        face(world, avatar, 0)
        player_of(world, avatar).frames_fed = prefab_of(world, avatar).hunger.frames
        emit(world, RESPAWNED, avatar.player, 0, 0)


LEVEL = Level(
    [
        *(*COMMON, Role, PlayerGrasp, Eating, Hunger, HungerObserver, AvatarRespawn),
        *(TreeType, FruitType, Graspable),
    ],
)
