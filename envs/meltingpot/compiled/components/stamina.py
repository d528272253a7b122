"""Stamina, which actions use up and rest restores, and the bars that show it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envs.compiling import compiled
from envs.meltingpot.compiled.component import Argument, Component
from envs.meltingpot.compiled.components.avatar import add_reward, attach_at, freeze
from envs.meltingpot.compiled.config import (
    ComponentConfig,
    NotCompilableError,
    check_limit,
    check_one_each,
)
from envs.meltingpot.compiled.rules import (
    STEP_X,
    STEP_Y,
    avatar_of,
    face,
    is_alive,
    player_of,
    prefab_of,
    set_state,
    show_state,
)
from envs.meltingpot.compiled.world import (
    FLAG,
    INDEX,
    MAX_CONTROLS,
    NUMBER,
    Piece,
    Player,
    Settings,
    World,
    indices,
)

# The bands of stamina, from the lowest up.
RED, YELLOW, GREEN, RESTED = range(4)
# The `keys` of a level whose avatars respawn. Their order decides what a bar shows at first.
RESPAWN_KEYS = ("Stamina", "Avatar")

_BANDS = ("red", "yellow", "green", "invisible")
_MAX_STAMINA = 63


class Stamina(Component):
    """Falls with each costly action and rises without one. The lower it is, the longer a pause."""

    settings = {
        "most": Argument("maxStamina", "whole"),
        "actions_per_point": NUMBER,
        # Where each band above the red one begins, and each band's pause after a costly action.
        "floors": (NUMBER, len(_BANDS) - 1),
        "pauses": (NUMBER, len(_BANDS)),
        # How often each control is listed as costly.
        "costs": (INDEX, MAX_CONTROLS),
    }
    player_fields = {
        **dict.fromkeys(["stamina", "stamina_share", "pause", "costly_actions"], NUMBER),
        **dict.fromkeys(["has_exerted", "cannot_recover"], FLAG),
    }
    ignored = ("amountInvisible",)

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        check_limit(config["maxStamina"], _MAX_STAMINA, "points of stamina")
        config.add_updater(cls.tire_or_recover, 4, is_unordered=True)
        config.add_updater(cls.take_pause, 200, is_unordered=True)
        kind = config["classConfig"]
        controls = [config.control(action) for action in config["costlyActions"]]
        return {
            "actions_per_point": 1 / kind.get("decrementRate", 1),
            "floors": np.cumsum([config[f"amount{band.title()}"] for band in _BANDS[:RESTED]]),
            "pauses": [kind[f"{band}FreezeTime"] for band in (*_BANDS[:RESTED], "green")],
            "costs": np.bincount(controls, minlength=MAX_CONTROLS),
        }

    @staticmethod
    def start(world: World, avatar: Piece, settings: Settings) -> None:
        player_of(world, avatar).stamina = settings.most

    @staticmethod
    def tire_or_recover(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if player.pause > 0:
            return
        count = 0
        for control in range(MAX_CONTROLS):
            count += settings.costs[control] * (player.controls[control] != 0)
        for _ in range(count):
            player.costly_actions += 1
            if player.costly_actions == settings.actions_per_point:
                player.costly_actions = 0
                spend_stamina(player, 1.0)
        player.has_exerted = count > 0
        if not (player.has_exerted or player.cannot_recover):
            player.stamina = min(player.stamina + 1, settings.most)

    @staticmethod
    def take_pause(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if player.pause > 0:
            player.pause -= 1
        elif player.has_exerted:
            player.pause = settings.pauses[band_of(world, avatar)]
            freeze(player, player.pause)

    @staticmethod
    def on_state_change(world: World, avatar: Piece, settings: Settings, old_state: int) -> None:
        if old_state == prefab_of(world, avatar).avatar.waiting and is_alive(world, avatar):
            player = player_of(world, avatar)
            player.stamina = settings.most
            player.pause = player.costly_actions = 0
            player.has_exerted = player.cannot_recover = False

    @staticmethod
    def observe(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        player.stamina_share = player.stamina / settings.most * is_alive(world, avatar)


@compiled
def band_of(world: World, avatar: Piece) -> int:
    """Return the band that an avatar's stamina is in, from `RED` to `RESTED`."""
    floors = prefab_of(world, avatar).stamina.floors
    band = RED
    for above in range(RESTED):
        band += player_of(world, avatar).stamina >= floors[above]
    return band


@compiled
def spend_stamina(player: Player, points: float) -> None:
    """Take points from a player's stamina, as far as it has any."""
    player.stamina = max(player.stamina - points, 0.0)


class StaminaObservation(Component):
    """Shows a player its stamina, as a share of the most that it can have."""

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.require("staminaComponent", "Stamina")
        config.prefab.observations["STAMINA"] = "stamina_share"


class RewardForStaminaLevel(Component):
    """Pays in every frame in which stamina is in one of some bands."""

    settings = {"rewards": (NUMBER, len(_BANDS))}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.pay, 2, is_unordered=True)
        # Lua's settings lose an empty list, so that gives the default too.
        bands, reward = config.get("bands", ()) or ["red"], config.get("rewardValue", 0)
        return {"rewards": [reward * (band in bands) for band in _BANDS]}

    @staticmethod
    def pay(world: World, avatar: Piece, settings: Settings) -> None:
        add_reward(world, avatar, settings.rewards[band_of(world, avatar)])


class StaminaBar(Component):
    """Shows an avatar's stamina in the cell on one of its sides, to viewers who face that way."""

    settings = {
        "player": Argument("playerIndex", "player"),
        "waiting": Argument("waitState", "name"),
        **indices("side"),
        # The state for each amount of stamina.
        "looks": (INDEX, 1 + _MAX_STAMINA),
    }

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_layer(config["layer"])
        config.add_updater(cls.show, 2, is_unordered=True)
        config.add_updater(cls.keep_facing, is_unordered=True)
        states = config.prefab.states
        looks = [f"level_{points}" for points in range(1 + _MAX_STAMINA)]
        if any(states[each].get("layer") != config["layer"] for each in states.keys() & looks):
            raise NotCompilableError("its bars of stamina are not on their own layers")
        return {
            "side": "NESW".index(config["direction"]),
            "looks": [config.name(each if each in states else "level_0") for each in looks],
        }

    @classmethod
    def check_placed(cls, placed: Sequence[Mapping[str, Any]], players: int) -> None:
        if placed:
            places = (4 * each["player"] + each["side"] for each in placed)
            check_one_each(places, 4 * players, "bar of stamina on each side of each player")

    @staticmethod
    def post_start(world: World, bar: Piece, settings: Settings) -> None:
        _attach_bar(world, bar, settings, world.players[settings.player].stamina)

    @staticmethod
    def on_avatar_change(world: World, bar: Piece, settings: Settings, is_back: bool) -> None:
        if not is_back:
            set_state(world, bar, settings.waiting)
        elif world.key_order.items[0] == 0:
            # Lua has restored the stamina by now. Here that comes after the `Avatar`'s hook.
            most = prefab_of(world, avatar_of(world, settings.player)).stamina.most
            _attach_bar(world, bar, settings, float(most))
        else:
            _attach_bar(world, bar, settings, world.players[settings.player].stamina)

    @staticmethod
    def show(world: World, bar: Piece, settings: Settings) -> None:
        if bar.state != settings.waiting:
            show_state(world, bar, settings.looks[int(world.players[settings.player].stamina)])

    @staticmethod
    def keep_facing(world: World, bar: Piece, settings: Settings) -> None:
        avatar = avatar_of(world, settings.player)
        if player_of(world, avatar).controls[prefab_of(world, avatar).avatar.turn]:
            face(world, bar, settings.side)


@compiled
def _attach_bar(world: World, bar: Piece, settings: Settings, stamina: float) -> None:
    avatar, side = avatar_of(world, settings.player), settings.side
    x, y = avatar.x + STEP_X[side], avatar.y + STEP_Y[side]
    attach_at(world, bar, settings.player, settings.looks[int(stamina)], x, y, side)


STAMINA = (Stamina, StaminaObservation, RewardForStaminaLevel, StaminaBar)
