"""How daycare's parents and children pick fruit, carry it and drop it."""

from typing import Any

from envs.compiling import compiled
from envs.meltingpot.compiled import sprites
from envs.meltingpot.compiled.component import Argument, Component
from envs.meltingpot.compiled.components.avatar import add_reward, avatar_argument
from envs.meltingpot.compiled.config import ComponentConfig
from envs.meltingpot.compiled.event_log import FieldKind, declare_event
from envs.meltingpot.compiled.levels.daycare.orchard import (
    CHILD,
    NOBODY,
    PARENT,
)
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
    Piece,
    Settings,
    World,
    indices,
)


def name_fields(*keys: str) -> dict[str, FieldKind]:
    """Return fields of an event that hold names."""
    return dict.fromkeys(keys, "name")


FAILED_GRASP = declare_event(
    "failed_grasp", height="name", fruit_type="name", player_index="player", player_role="name"
)
SUCCESS_GRASP = declare_event(
    "success_grasp",
    **name_fields("height", "fruit_type", "initial_picker_role"),
    player_index="player",
    player_role="name",
)
UNGRASP = declare_event(
    "ungrasp",
    player_index="player",
    **name_fields("fruit_type", "height", "player_role", "child_attempted"),
)


class Role(Component):
    """Says whether a player is a child or a parent."""

    settings = indices("role")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        return {"role": CHILD if config["isChild"] else PARENT}


@compiled
def role_of(world: World, avatar: Piece) -> int:
    """Return CHILD or PARENT."""
    return prefab_of(world, avatar).role.role


@compiled
def let_go(world: World, avatar: Piece) -> None:
    """Part an avatar from the fruit that it holds."""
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
        fruit.dropper = role_of(world, avatar)
        kind = names.kinds[fruit.kind]
        event = emit(world, UNGRASP, avatar.player, kind.fruit, kind.height)
        event.values[3] = names.roles[fruit.dropper]
        event.values[4] = names.truths[fruit.was_tried]
        if fruit.dropper == PARENT:
            add_reward(world, avatar, settings.dropping_reward)
            if fruit.was_tried:
                add_reward(world, avatar, settings.attentive_reward)
    connect(world, avatar, fruit)
    let_go(world, avatar)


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
        role = names.roles[role_of(world, hitter)]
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
            fruit.picker = role_of(world, hitter)
            event = emit(world, SUCCESS_GRASP, kind.height, kind.fruit, role)
            event.values[3] = hitter.player
            event.values[4] = role
        for other in range(world.level.player_count):
            if world.players[other].held == fruit.id:
                let_go(world, avatar_of(world, other))
        player_of(world, hitter).held = fruit.id
        connect(world, hitter, fruit)
        return False
