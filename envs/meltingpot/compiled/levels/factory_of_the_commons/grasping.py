"""Tokens, which are apples and cubes, and how an avatar carries one in front of it."""

from typing import Any

from envs.compiling import compiled
from envs.meltingpot.compiled import sprites
from envs.meltingpot.compiled.component import Argument, Component
from envs.meltingpot.compiled.components.avatar import add_reward, avatar_argument
from envs.meltingpot.compiled.components.scenery import EDIBLE_CONSUMED
from envs.meltingpot.compiled.config import ComponentConfig
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.rules import (
    STEP_X,
    STEP_Y,
    append,
    connect,
    disconnect,
    emit,
    face,
    fire,
    is_pressed,
    items,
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
    MAX_LAYERS,
    NONE,
    Piece,
    Settings,
    World,
    indices,
    list_of,
)

# Melting Pot's factory logs no events. `lua/factory_events.lua` gives it the same as these rules.
PICKED_UP = declare_event("picked_up", player_index="player")


class AppleComponent(Component):
    """Rewards the avatar that steps on it, and vanishes."""

    settings = {
        "live": Argument("liveState", "name"),
        "eaten": Argument("waitState", "name"),
        "reward": Argument("rewardForEating"),
    }

    @staticmethod
    def on_enter(world: World, apple: Piece, settings: Settings, avatar: Piece) -> None:
        if apple.state == settings.live:
            add_reward(world, avatar, settings.reward)
            emit(world, EDIBLE_CONSUMED, avatar.player, 0, 0)
            set_state(world, apple, settings.eaten)


class Graspable(Component):
    """Can be picked up in some states, and slips from its carrier's hands in others."""

    settings = {"is_present": FLAG}
    # The second is 1 + the player who carried it last, or 0.
    piece_fields = indices("carrier", "last_carrier")
    state_fields = dict.fromkeys(["can_be_grasped", "slips"], FLAG)

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        # It clears a mark before any rule that reads it has run.
        config.add_updater(None, 139)
        for name, state in config.prefab.states.items():
            state["can_be_grasped"] = name in config["graspableStates"]
            state["slips"] = name in config["disconnectStates"]
        return {"is_present": True}

    @staticmethod
    def start(world: World, token: Piece, settings: Settings) -> None:
        token.carrier = NONE

    @staticmethod
    def on_state_change(world: World, token: Piece, settings: Settings, old_state: int) -> None:
        if state_of(world, token).slips:
            release(world, token)


@compiled
def release(world: World, token: Piece) -> None:
    """Take a token out of its carrier's hands, if it has one."""
    if token.carrier != NONE:
        player = world.players[token.carrier]
        player.load = token.carrier = NONE
        player.attached.size -= 1  # A load is the last thing to be attached.
        disconnect(world, token)


class AvatarGrasp(Component):
    """Picks up the token in front of an avatar, swings it round with each turn, and drops it."""

    settings = {"layers": list_of(INDEX, MAX_LAYERS), **indices("hit", "control")}
    player_fields = indices("load")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.grasp_or_drop, 140)
        config.add_updater(cls.swing, 149)
        name = f"hand_{avatar_argument(config, 'index')}"
        look = sprites.from_text(config["shape"], config["palette"], rotates=True)
        config.vocabulary.layers_under[name] = "overlay"
        layers = [config.vocabulary.layers[each] for each in config["precedenceOrder"]]
        return {
            "layers": (len(layers), layers + [NONE] * (MAX_LAYERS - len(layers))),
            "hit": config.add_beam(name, name, name, look, is_touch=True),
            "control": config.control(config["graspAction"]),
        }

    @staticmethod
    def start(world: World, avatar: Piece, settings: Settings) -> None:
        player_of(world, avatar).load = NONE

    @staticmethod
    def grasp_or_drop(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        ahead = _token_within_reach(world, avatar, settings)
        if player.load != NONE:
            if ahead != NONE:
                fire(world, avatar, settings.hit, 1, 0)
            if is_pressed(world, avatar, settings.control):
                release(world, world.pieces[player.load])
        elif ahead != NONE and is_pressed(world, avatar, settings.control):
            token = world.pieces[ahead]
            if state_of(world, token).can_be_grasped:
                player.load, token.carrier = ahead, avatar.player
                token.last_carrier = 1 + avatar.player
                emit(world, PICKED_UP, avatar.player, 0, 0)
                append(player.attached, ahead)
                connect(world, avatar, token)

    @staticmethod
    def swing(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        quarters = player.controls[prefab_of(world, avatar).avatar.turn]
        # The load swings even if the avatar is frozen, and does not turn.
        if player.load != NONE and quarters:
            token, way = world.pieces[player.load], (avatar.orientation + quarters) % 4
            disconnect(world, token)
            teleport(world, token, avatar.x + STEP_X[way], avatar.y + STEP_Y[way])
            face(world, token, (token.orientation + quarters) % 4)
            connect(world, avatar, token)


@compiled
def _token_within_reach(world: World, avatar: Piece, settings: Settings) -> int:
    """Return the id of the first token in front of an avatar, or NONE if another carries it."""
    x, y = avatar.x + STEP_X[avatar.orientation], avatar.y + STEP_Y[avatar.orientation]
    for layer in items(settings.layers):
        ahead = piece_at(world, x, y, layer)
        if ahead != NONE and prefab_of(world, world.pieces[ahead]).graspable.is_present:
            carrier = world.pieces[ahead].carrier
            return ahead if carrier == NONE or carrier == avatar.player else NONE
    return NONE


GRASPING = (AppleComponent, Graspable, AvatarGrasp)
