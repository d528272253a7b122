"""Gift refinements: tokens pay when they are consumed, and multiply when they are given away."""

from typing import Any

import numpy as np

from envs.compiling import compiled
from envs.meltingpot.compiled import sprites
from envs.meltingpot.compiled.component import Argument, Component, Level
from envs.meltingpot.compiled.components import COMMON
from envs.meltingpot.compiled.components.avatar import add_reward
from envs.meltingpot.compiled.components.zapping import BEAM_SETTINGS
from envs.meltingpot.compiled.config import ComponentConfig, check_limit
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.rng import uniform
from envs.meltingpot.compiled.rules import (
    at_least,
    emit,
    fire,
    is_pressed,
    piece_at,
    player_of,
    prefab_of,
    set_state,
)
from envs.meltingpot.compiled.world import MAX_NAMES, NONE, NUMBER, Piece, Settings, World, indices

GIFT = declare_event(
    "gift",
    gifter_index="player",
    gifter_role="name",
    receipient_index="player",
    receipient_role="name",
    source_type="number",
    received_amount="number",
)

_BEAM_COLOUR = (255, 202, 202)
_MAX_GRADES = 8


class FixedRateRegrow(Component):
    """Brings a token back by chance, unless an avatar stands there."""

    settings = {
        "live": Argument("liveState", "name"),
        "waiting": Argument("waitState", "name"),
        "rate": Argument("regrowRate"),
        **indices("avatar_layer"),
    }

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        return {"avatar_layer": config.vocabulary.layers["upperPhysical"]}

    @staticmethod
    def update(world: World, token: Piece, settings: Settings) -> None:
        if token.state != settings.waiting or uniform(world.rng) >= settings.rate:
            return
        if piece_at(world, token.x, token.y, settings.avatar_layer) == NONE:
            set_state(world, token, settings.live)


class Pickable(Component):
    """Gives the avatar that steps on it a token of the lowest grade."""

    settings = {
        "live": Argument("liveState", "name"),
        "taken": Argument("waitState", "name"),
        "reward": Argument("rewardForPicking"),
    }

    @staticmethod
    def on_enter(world: World, token: Piece, settings: Settings, avatar: Piece) -> None:
        if token.state == settings.live:
            add_reward(world, avatar, settings.reward)
            _add_tokens(world, avatar, 0, 1.0)
            set_state(world, token, settings.taken)


class Inventory(Component):
    """Holds a player's tokens by grade. Consuming them pays one for each."""

    settings = {
        "capacity": Argument("capacityPerType"),
        "grades": Argument("numTokenTypes", "whole"),
        "cooldown": Argument("consumptionCooldown", default=0),
        **indices("control"),
    }
    player_fields = {"tokens": (NUMBER, _MAX_GRADES), "consume_timer": NUMBER}
    reports = {"inventory": "tokens"}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        check_limit(config["numTokenTypes"], _MAX_GRADES, "types of token")
        return {"control": config.control("consumeTokens")}

    @staticmethod
    def update(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if is_pressed(world, avatar, settings.control) and player.consume_timer <= 0:
            total = 0.0
            for grade in range(settings.grades):
                total += player.tokens[grade]
                player.tokens[grade] = 0
            add_reward(world, avatar, total)
            player.consume_timer = settings.cooldown
        player.consume_timer -= 1


@compiled
def _add_tokens(world: World, avatar: Piece, grade: int, count: float) -> float:
    """Add as many tokens as fit, and return how many of that grade the player now has."""
    tokens = player_of(world, avatar).tokens
    tokens[grade] = min(tokens[grade] + count, prefab_of(world, avatar).inventory.capacity)
    return tokens[grade]


class GiftBeam(Component):
    """Gives away one of the finest tokens, which arrives as several of the next grade."""

    settings = {
        **BEAM_SETTINGS,
        "role": Argument("agentRole", "name"),
        "multiplier": Argument("giftMultiplier"),
        "refining_factor": Argument("successfulGiftReward"),
        # What a hit on this avatar pays a giver of each role, by the role's name.
        "rewards": (NUMBER, MAX_NAMES),
    }
    player_fields = {"gift_timer": NUMBER}
    reports = {"readyToShoot": "ready_to_shoot"}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.give, 140)
        rewards = np.zeros(MAX_NAMES)
        for role in [config["agentRole"], *config["roleRewardForGifting"]]:
            rewards[config.name(role)] = config["roleRewardForGifting"][role]
        hit = config.add_beam("gift", "beamGift", "beamGift", sprites.filled(_BEAM_COLOUR))
        return {"hit": hit, "control": config.control("refineAndGift"), "rewards": rewards}

    @staticmethod
    def update(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if player.gift_timer > 0:
            player.gift_timer -= 1

    @staticmethod
    def give(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if is_pressed(world, avatar, settings.control) and player.gift_timer <= 0:
            player.gift_timer = settings.cooldown
            fire(world, avatar, settings.hit, settings.length, settings.radius)

    @staticmethod
    def on_hit(world: World, avatar: Piece, settings: Settings, giver: Piece, hit: int) -> bool:
        role = prefab_of(world, giver).gift_beam.role
        add_reward(world, giver, settings.rewards[role])
        tokens = player_of(world, giver).tokens
        grade = _MAX_GRADES - 1
        while grade >= 0 and tokens[grade] <= 0:
            grade -= 1
        if grade < 0:
            return True
        tokens[grade] = max(tokens[grade] - 1, 0)
        finest = prefab_of(world, avatar).inventory.grades - 1
        if grade < finest:
            add_reward(world, giver, settings.rewards[role] * settings.refining_factor)
            held = _add_tokens(world, avatar, grade + 1, settings.multiplier)
        else:
            held = _add_tokens(world, avatar, finest, 1.0)
        values = emit(world, GIFT, giver.player, role, avatar.player).values
        values[3], values[4], values[5] = settings.role, grade + 1, held
        return True

    @staticmethod
    def observe(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        player.ready_to_shoot = at_least(1 - player.gift_timer / settings.cooldown, 0.0)


class TokenTracker(Component):
    """Keeps counts for debugging, which no observation shows."""

    ignored = ("numPlayers", "numTokenTypes")


LEVEL = Level([*COMMON, FixedRateRegrow, Pickable, Inventory, GiftBeam, TokenTracker])
