"""Territory: players paint walls to claim them, and a claimed wall pays its owner now and then."""

from typing import Any

import numpy as np

from envs.compiling import compiled
from envs.meltingpot.compiled import sprites
from envs.meltingpot.compiled.component import Argument, Component, Level
from envs.meltingpot.compiled.components import COMMON
from envs.meltingpot.compiled.components.avatar import (
    add_reward,
    avatar_argument,
    is_waiting,
)
from envs.meltingpot.compiled.components.zapping import (
    BEAM_SETTINGS,
    GraduatedSanctionsMarking,
    Zapper,
    fire_if_cool,
)
from envs.meltingpot.compiled.config import ComponentConfig
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.rng import uniform
from envs.meltingpot.compiled.rules import (
    avatar_of,
    emit,
    fire,
    piece_at,
    player_of,
    prefab_of,
    set_state,
    show_state,
    sleep,
    state_of,
    wake,
)
from envs.meltingpot.compiled.world import (
    FLAG,
    INDEX,
    MAX_EVENTS,
    MAX_PLAYERS,
    NONE,
    NUMBER,
    Piece,
    Settings,
    World,
    indices,
)

CLAIMED = declare_event("claimed_resource", player_index="player")
DESTROYED = declare_event("destroyed_resource", player_index="player")

_BRUSH_LAYER = "directionIndicatorLayer"
_CLAIM_LAYER = "superDirectionIndicatorLayer"
_PAID_BY_TIME, _PAID_FOR_BOTH, _PAID_BY_CLAIM = range(3)


def _own_index(config: ComponentConfig) -> int:
    """Return a component's `playerIndex`, which must be that of its own avatar."""
    config.require("playerIndex", index := avatar_argument(config, "index"))
    return int(index)


class AllBeamBlocker(Component):
    """Stops every beam."""

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.prefab.blocks = ~0


class Paintbrush(Component):
    """Touches the cell in front of the avatar in every frame."""

    settings = indices("hit")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.touch, 130)
        look = sprites.from_text(config["shape"], config["palette"], rotates=False)
        number = _own_index(config)
        names = f"directionHit{number}", _BRUSH_LAYER, f"brush{number}"
        return {"hit": config.add_beam(*names, look, is_touch=True)}

    @staticmethod
    def touch(world: World, avatar: Piece, settings: Settings) -> None:
        fire(world, avatar, settings.hit, 1, 0)


class ResourceClaimer(Component):
    """Fires the beam that claims walls from a distance."""

    settings = {**BEAM_SETTINGS, "cooldown": Argument("beamWait")}
    player_fields = {"claim_timer": NUMBER}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.claim)
        number = _own_index(config)
        look = sprites.filled(config["color"])
        hit = config.add_beam(
            f"claimBeam_{number}", _CLAIM_LAYER, f"claimBeamSprite_{number}", look
        )
        return {"hit": hit, "control": config.control("fireClaim")}

    @staticmethod
    def claim(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        player.claim_timer = fire_if_cool(world, avatar, settings, player.claim_timer)


class Taste(Component):
    """Says whether a player is paid for holding walls, for claiming them, or for both."""

    settings = {
        "reward": Argument("rewardAmount", default=0),
        "first_claim_factor": Argument("firstClaimRewardMultiplier", default=1),
        **indices("role"),
    }

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        roles = ("none", "rewarded_per_claim", "rewarded_per_claim_only")
        return {"role": roles.index(config.get("role", "none"))}


class Resource(Component):
    """A wall that can be claimed. Zaps damage and then destroy it, and damage heals with time."""

    settings = {
        "health": Argument("initialHealth"),
        "destroyed": Argument("destroyedState", "name"),
        "reward": Argument("reward"),
        "repair_delay": Argument("delayTillSelfRepair", default=15),
        "repair_chance": Argument("selfRepairProbability", default=0.1),
        # By player: the state in which that player owns it.
        "claimed": (INDEX, MAX_PLAYERS),
        "claiming_hits": np.int64,
        **indices("zap_hit", "texture_layer", "crack_layer", "no_texture", "cracked", "whole"),
    }
    piece_fields = {
        **indices("owner", "texture", "crack", "paint"),
        **dict.fromkeys(["damage", "frames_since_zap"], np.int32),
        **dict.fromkeys(["is_paying", "was_claimed", "is_destroyed"], FLAG),
    }
    # The state in which a `RewardIndicator` shows that the wall pays.
    state_fields = indices("dry_state")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        group = "claimedResources"
        rate, delay = config["rewardRate"], config["rewardDelay"]
        config.add_updater(cls.pay, group=group, probability=rate, start_frame=delay)
        config.add_updater(cls.release_if_owner_is_out, 2, group=group, start_frame=5)
        claimed = np.full(MAX_PLAYERS, NONE)
        for player in range(config.vocabulary.player_count):
            state = f"claimed_by_{player + 1}"
            claimed[player] = config.name(state)
            config.prefab.states[state]["dry_state"] = config.name(f"dry_{state}")
        hits = config.vocabulary.hits
        claiming = [name for name in hits if name.startswith(("directionHit", "claimBeam_"))]
        return {
            "claimed": claimed,
            "claiming_hits": sum(1 << hits[name] for name in claiming),
            "zap_hit": hits["zapHit"],
            "texture_layer": config.vocabulary.layers["lowerPhysical"],
            "crack_layer": config.vocabulary.layers[_CLAIM_LAYER],
            "no_texture": config.name("destroyed"),
            "cracked": config.name("damaged"),
            "whole": config.name("inactive"),
        }

    @staticmethod
    def post_start(world: World, wall: Piece, settings: Settings) -> None:
        wall.texture = piece_at(world, wall.x, wall.y, settings.texture_layer)
        wall.crack = piece_at(world, wall.x, wall.y, settings.crack_layer)

    @staticmethod
    def update(world: World, wall: Piece, settings: Settings) -> None:
        if not wall.damage:
            sleep(world, wall)
            return
        show_state(world, world.pieces[wall.crack], settings.cracked)
        if wall.frames_since_zap < settings.repair_delay:
            wall.frames_since_zap += 1
        elif uniform(world.rng) < settings.repair_chance:
            wall.damage -= 1
            if not wall.damage:
                set_state(world, world.pieces[wall.crack], settings.whole)

    @staticmethod
    def pay(world: World, wall: Piece, settings: Settings) -> None:
        owner = avatar_of(world, wall.owner)
        if prefab_of(world, owner).taste.role != _PAID_BY_CLAIM:
            add_reward(world, owner, settings.reward)
        _set_paying(world, wall, True)

    @staticmethod
    def on_state_change(world: World, wall: Piece, settings: Settings, old_state: int) -> None:
        wake(world, world.pieces[wall.paint])

    @staticmethod
    def release_if_owner_is_out(world: World, wall: Piece, settings: Settings) -> None:
        if is_waiting(world, avatar_of(world, wall.owner)) and not wall.is_destroyed:
            set_state(world, wall, prefab_of(world, wall).initial_state)
            _set_paying(world, wall, False)

    @staticmethod
    def on_hit(world: World, wall: Piece, settings: Settings, hitter: Piece, hit: int) -> bool:
        if settings.claiming_hits >> hit & 1:
            _claim(world, wall, settings.claimed[hitter.player], hitter)
        if hit != settings.zap_hit:
            return False
        wall.damage += 1
        wall.frames_since_zap = 0
        wake(world, wall)
        if wall.damage != settings.health:
            return True
        wall.damage = 0
        _set_paying(world, wall, False)
        wall.is_destroyed = True
        set_state(world, wall, settings.destroyed)
        set_state(world, world.pieces[wall.texture], settings.no_texture)
        set_state(world, world.pieces[wall.crack], settings.whole)
        emit(world, DESTROYED, hitter.player, 0, 0)
        return False


@compiled
def _set_paying(world: World, wall: Piece, is_paying: bool) -> None:
    wall.is_paying = is_paying
    wake(world, world.pieces[wall.paint])


@compiled
def _claim(world: World, wall: Piece, state: int, avatar: Piece) -> None:
    wall.owner = avatar.player
    if wall.state == state or wall.is_destroyed:
        return
    set_state(world, wall, state)
    _set_paying(world, wall, False)
    taste = prefab_of(world, avatar).taste
    if taste.role != _PAID_BY_TIME:
        factor = 1.0 if wall.was_claimed else taste.first_claim_factor
        add_reward(world, avatar, taste.reward * factor)
    wall.was_claimed = True
    emit(world, CLAIMED, avatar.player, 0, 0)


class RewardIndicator(Component):
    """Shows dry paint on a wall that has begun to pay."""

    settings = indices("wall_layer", "hidden")
    piece_fields = indices("wall")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        layer = config.vocabulary.layers["upperPhysical"]
        return {"wall_layer": layer, "hidden": config.name("inactive")}

    @staticmethod
    def post_start(world: World, paint: Piece, settings: Settings) -> None:
        paint.wall = piece_at(world, paint.x, paint.y, settings.wall_layer)
        world.pieces[paint.wall].paint = paint.id

    @staticmethod
    def update(world: World, paint: Piece, settings: Settings) -> None:
        wall = world.pieces[paint.wall]
        show_state(
            world, paint, state_of(world, wall).dry_state if wall.is_paying else settings.hidden
        )
        if wall.paint == paint.id and not paint.pending:
            sleep(world, paint)


LEVEL = Level(
    [
        *(*COMMON, Zapper, GraduatedSanctionsMarking, AllBeamBlocker),
        *(Paintbrush, ResourceClaimer, Taste, Resource, RewardIndicator),
    ],
    top_layers=(_BRUSH_LAYER, _CLAIM_LAYER),
    max_events=4 * MAX_EVENTS,  # A beam claims every wall that it crosses.
)
