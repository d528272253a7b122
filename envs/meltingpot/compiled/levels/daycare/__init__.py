"""Daycare: a child must eat bananas, which only its parent can reach and only it can tell apart."""

from typing import Any

from envs.compiling import compiled
from envs.meltingpot.compiled import sprites
from envs.meltingpot.compiled.component import Argument, Component, Level
from envs.meltingpot.compiled.components import COMMON
from envs.meltingpot.compiled.components.avatar import add_reward, avatar_argument
from envs.meltingpot.compiled.config import ComponentConfig
from envs.meltingpot.compiled.event_log import FieldKind, declare_event
from envs.meltingpot.compiled.levels.daycare.orchard import (
    CHILD,
    NOBODY,
    PARENT,
    FruitType,
    TreeType,
)
from envs.meltingpot.compiled.queries import FOUND, query_disc
from envs.meltingpot.compiled.rng import uniform
from envs.meltingpot.compiled.rules import (
    STEP_X,
    STEP_Y,
    avatar_of,
    connect,
    disconnect,
    emit,
    face,
    fire,
    is_pressed,
    piece_at,
    player_of,
    prefab_of,
    set_state,
    state_of,
    teleport,
)
from envs.meltingpot.compiled.world import (
    FLAG,
    INDEX,
    NONE,
    NUMBER,
    Piece,
    Settings,
    World,
    indices,
)


def _names(*keys: str) -> dict[str, FieldKind]:
    return dict.fromkeys(keys, "name")


FAILED_GRASP = declare_event(
    "failed_grasp", height="name", fruit_type="name", player_index="player", player_role="name"
)
SUCCESS_GRASP = declare_event(
    "success_grasp",
    **_names("height", "fruit_type", "initial_picker_role"),
    player_index="player",
    player_role="name",
)
UNGRASP = declare_event(
    "ungrasp",
    player_index="player",
    **_names("fruit_type", "height", "player_role", "child_attempted"),
)
FRUIT_EATEN = declare_event(
    "fruit_eaten",
    height="name",
    fruit_type="name",
    player_index="player",
    **_names("player_role", "eater_is_child", "initial_picker_role"),
    **_names("initial_dropper_role", "child_attempted"),
)
HUNGER_RESET = declare_event("player_hunger_reset", hunger_timer="number", player_index="player")
STARVED = declare_event("player_wait", hunger_timer="number", player_index="player")
RESPAWNED = declare_event("player_respawned", hunger_timer="nothing", player_index="player")


class Role(Component):
    """Says whether a player is a child or a parent."""

    settings = indices("role")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        return {"role": CHILD if config["isChild"] else PARENT}


@compiled
def _role(world: World, avatar: Piece) -> int:
    return prefab_of(world, avatar).role.role


@compiled
def _has_starved(world: World, avatar: Piece) -> bool:
    return avatar.state == prefab_of(world, avatar).hunger.starved


@compiled
def _let_go(world: World, avatar: Piece) -> None:
    disconnect(world, avatar)
    player_of(world, avatar).held = NONE


class PlayerGrasp(Component):
    """Picks up the fruit in front of an avatar, carries it there, and drops it."""

    settings = {
        "reaches_trees": Argument("canGraspTree", "flag"),
        "shrub_chance": Argument("graspSuccessProbability", default=1.0),
        "attentive_reward": Argument("attentiveParentPseudoreward", default=0.0),
        "dropping_reward": Argument("droppingParentPseudoreward", default=0.0),
        "trying_reward": Argument("tryingChildPseudoreward", default=0.0),
        "trying_banana_reward": Argument("tryingChildBananaPseudoreward", default=0.0),
        **indices("hit", "control"),
    }
    player_fields = {"held": INDEX, "was_grasping": FLAG}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.grasp, 140)
        config.add_updater(cls.swing, 149)
        name = f"grasp_{avatar_argument(config, 'index')}"
        look = sprites.from_text(config["shape"], config["palette"], rotates=True)
        config.vocabulary.layers_under[name] = "overlay"
        hit = config.add_beam(name, name, name, look, is_touch=True)
        return {"hit": hit, "control": config.control("grasp")}

    @staticmethod
    def start(world: World, avatar: Piece, settings: Settings) -> None:
        player_of(world, avatar).held = NONE

    @staticmethod
    def grasp(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        is_holding = player.held != NONE
        is_grasping = is_pressed(world, avatar, settings.control)
        has_pressed = is_grasping and not player.was_grasping
        if is_holding and has_pressed:
            _drop(world, avatar, world.pieces[player.held])
        if is_holding != has_pressed:
            fire(world, avatar, settings.hit, 1, 0)
        player.was_grasping = is_grasping

    @staticmethod
    def swing(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        quarters = player.controls[prefab_of(world, avatar).avatar.turn]
        if player.held != NONE and quarters:
            fruit = world.pieces[player.held]
            ahead = (avatar.orientation + quarters) % 4
            disconnect(world, fruit)
            teleport(world, fruit, avatar.x + STEP_X[ahead], avatar.y + STEP_Y[ahead])
            face(world, fruit, (fruit.orientation + quarters) % 4)
            connect(world, avatar, fruit)


@compiled
def _drop(world: World, avatar: Piece, fruit: Piece) -> None:
    """Put a fruit down, unless it is over a tree."""
    names, settings = prefab_of(world, fruit).fruit_type, prefab_of(world, avatar).player_grasp
    for layer in (names.tree_layer, names.crown_layer):
        if piece_at(world, fruit.x, fruit.y, layer) != NONE:
            return
    if fruit.dropper == NOBODY:
        fruit.dropper = _role(world, avatar)
        kind = names.kinds[fruit.kind]
        event = emit(world, UNGRASP, avatar.player, kind.fruit, kind.height)
        event.values[3] = names.roles[fruit.dropper]
        event.values[4] = names.truths[fruit.was_tried]
        if fruit.dropper == PARENT:
            add_reward(world, avatar, settings.dropping_reward)
            if fruit.was_tried:
                add_reward(world, avatar, settings.attentive_reward)
    connect(world, avatar, fruit)
    _let_go(world, avatar)


class Graspable(Component):
    """Goes to the avatar that grasps it, if that can reach it and has its hands free."""

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.add_updater(None, 139)

    @staticmethod
    def on_hit(world: World, fruit: Piece, settings: Settings, hitter: Piece, hit: int) -> bool:
        if player_of(world, hitter).held != NONE:
            return False
        names, hands = prefab_of(world, fruit).fruit_type, prefab_of(world, hitter).player_grasp
        state, kind = state_of(world, fruit), names.kinds[fruit.kind]
        role = names.roles[_role(world, hitter)]
        slips = uniform(world.rng) > hands.shrub_chance
        if (state.is_in_shrub and slips) or (state.is_in_tree and not hands.reaches_trees):
            emit(world, FAILED_GRASP, kind.height, kind.fruit, hitter.player).values[3] = role
            fruit.was_tried = True
            add_reward(world, hitter, hands.trying_reward)
            if state.is_banana:
                add_reward(world, hitter, hands.trying_banana_reward)
            return False
        if state.picked != NONE:
            set_state(world, fruit, state.picked)
            fruit.picker = _role(world, hitter)
            event = emit(world, SUCCESS_GRASP, kind.height, kind.fruit, role)
            event.values[3] = hitter.player
            event.values[4] = role
        for other in range(world.level.player_count):
            if world.players[other].held == fruit.id:
                _let_go(world, avatar_of(world, other))
        player_of(world, hitter).held = fruit.id
        connect(world, hitter, fruit)
        return False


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
        is_banana, is_child = state_of(world, fruit).is_banana, _role(world, avatar) == CHILD
        kind = names.kinds[fruit.kind]
        event = emit(world, FRUIT_EATEN, kind.height, kind.fruit, avatar.player)
        event.values[3] = names.roles[_role(world, avatar)]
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
        _let_go(world, avatar)


@compiled
def _children_in_play(world: World) -> int:
    count = 0
    for player in range(world.level.player_count):
        avatar = avatar_of(world, player)
        count += _role(world, avatar) == CHILD and not _has_starved(world, avatar)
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
        if _role(world, avatar) != CHILD or _has_starved(world, avatar):
            return
        player = player_of(world, avatar)
        player.frames_fed -= 1
        if player.frames_fed != 0:
            return
        if player.held != NONE:
            fruit = world.pieces[player.held]
            connect(world, avatar, fruit)
            _let_go(world, avatar)
            set_state(world, fruit, prefab_of(world, fruit).fruit_type.eaten)
            player.was_grasping = False
        set_state(world, avatar, settings.starved)
        emit(world, STARVED, 0, avatar.player, 0)

    @staticmethod
    def observe(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if _role(world, avatar) != CHILD:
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
            if _role(world, other) == PARENT:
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
