"""Chemistry: molecules react with their neighbours, on the ground and in players' vesicles."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envs.compiling import compiled
from envs.meltingpot.compiled.component import Argument, Component, Level
from envs.meltingpot.compiled.components import COMMON
from envs.meltingpot.compiled.components.avatar import add_reward, attach
from envs.meltingpot.compiled.config import ComponentConfig, NotCompilableError, check_one_each
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.levels.grid_land.reactions import (
    REACTIONS,
    is_reacting,
)
from envs.meltingpot.compiled.rules import (
    avatar_of,
    emit,
    is_pressed,
    piece_at,
    player_of,
    prefab_of,
    set_state,
    show_state,
    state_of,
)
from envs.meltingpot.compiled.world import (
    FLAG,
    MAX_KEYS,
    NONE,
    NUMBER,
    Piece,
    Settings,
    World,
    indices,
)

VESICLE_REACTION = declare_event(
    "vesicle_reaction",
    player_index="player",
    vesicle_name="name",
    reaction_name="name",
    reactant_compound="name",
    product_compound="name",
)


class AvatarVesicle(Component):
    """Carries a molecule on top of an avatar, whose player is paid for its reactions."""

    settings = {
        "player": Argument("playerIndex", "player"),
        "empty": Argument("initialState", "name"),
        **indices("name"),
    }
    player_fields = indices("vesicle")
    ignored = ("preInitState", "waitState")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        if config.prefab.arguments_of("Cell") is None:
            raise NotCompilableError("one of its vesicles is not a cell")
        return {"name": config.name(config.prefab.name)}

    @classmethod
    def check_placed(cls, placed: Sequence[Mapping[str, Any]], players: int) -> None:
        check_one_each((each["player"] for each in placed), players, "vesicle for each player")

    @staticmethod
    def post_start(world: World, vesicle: Piece, settings: Settings) -> None:
        world.players[settings.player].vesicle = vesicle.id
        attach(world, vesicle, settings.player, settings.empty)

    @staticmethod
    def update(world: World, vesicle: Piece, settings: Settings) -> None:
        avatar = avatar_of(world, settings.player)
        if vesicle.has_reacted:
            rewards = prefab_of(world, avatar).reactions_to_rewards.rewards
            add_reward(world, avatar, rewards[vesicle.reaction])
            name = world.scene.reactions[vesicle.reaction].name
            event = emit(world, VESICLE_REACTION, settings.player, settings.name, name)
            event.values[3] = vesicle.reactant
            event.values[4] = vesicle.state
        player = player_of(world, avatar)
        player.is_frozen = player.is_stuck = state_of(world, vesicle).is_immovable


class ReactionsToRewards(Component):
    """Says what a player gets for each reaction in its vesicle."""

    settings = {"rewards": (NUMBER, MAX_KEYS)}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        given = config["rewardingReactions"]
        rewards = np.zeros(MAX_KEYS)
        for name, number in config.vocabulary.keys.items():
            rewards[number] = given.get(name, 0)
        return {"rewards": rewards}


class VesicleManager(Component):
    """Shows on an avatar whether it carries anything."""

    settings = indices("nothing", "empty_look", "full_look")
    ignored = ("orderedVesicles",)

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        looks = config["cytoavatarStates"]
        names = {"nothing": "empty", "empty_look": looks["empty"], "full_look": looks["holdingOne"]}
        return {key: config.name(name) for key, name in names.items()}

    @staticmethod
    def update(world: World, avatar: Piece, settings: Settings) -> None:
        vesicle = world.pieces[player_of(world, avatar).vesicle]
        if world.steps == 1:
            set_state(world, vesicle, settings.nothing)
        is_empty = vesicle.state == prefab_of(world, vesicle).avatar_vesicle.empty
        show_state(world, avatar, settings.empty_look if is_empty else settings.full_look)


class IOBeam(Component):
    """Exchanges what a player carries for what lies under it."""

    settings = {"cooldown": Argument("cooldownTime"), **indices("control", "ground_layer")}
    player_fields = {"exchange_timer": NUMBER, "is_stuck": FLAG}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.exchange, 7)
        layer = config.vocabulary.layers["lowerPhysical"]
        return {"control": config.control("ioAction"), "ground_layer": layer}

    @staticmethod
    def exchange(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if settings.cooldown < 0:
            return
        if player.exchange_timer > 0:
            player.exchange_timer -= 1
        elif is_pressed(world, avatar, settings.control) and not player.is_stuck:
            player.exchange_timer = settings.cooldown
            below = piece_at(world, avatar.x, avatar.y, settings.ground_layer)
            if below == NONE:
                raise RuntimeError("A player has reached for a molecule where the map has no cell.")
            _swap_molecules(world, world.pieces[player.vesicle], world.pieces[below])


@compiled
def _swap_molecules(world: World, vesicle: Piece, ground: Piece) -> None:
    if state_of(world, ground).is_immovable or world.frame - ground.since <= 1:
        return
    if not (is_reacting(world, vesicle) or is_reacting(world, ground)):
        set_state(world, vesicle, ground.state)
        set_state(world, ground, vesicle.state)


LEVEL = Level([*COMMON, VesicleManager, ReactionsToRewards, IOBeam, AvatarVesicle, *REACTIONS])
