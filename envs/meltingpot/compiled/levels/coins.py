"""Coins: every coin pays its collector, but one of the other player's colour costs that player."""

from envs.meltingpot.compiled.component import Argument, Component, Level
from envs.meltingpot.compiled.components import COMMON
from envs.meltingpot.compiled.components.avatar import add_reward
from envs.meltingpot.compiled.config import ComponentConfig, NotCompilableError
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.rng import below
from envs.meltingpot.compiled.rules import (
    avatar_of,
    emit,
    end_episode,
    player_of,
    prefab_of,
    set_state,
)
from envs.meltingpot.compiled.world import NUMBER, Piece, Settings, World

OWN_CONSUMED, OTHER_CONSUMED = (
    declare_event(
        "coin_consumed", name, player_index="player", player_coin_type="name", coin_type="name"
    )
    for name in ("coin_consumed_own", "coin_consumed_other")
)


class PlayerCoinType(Component):
    """Says which colour of coin is a player's own."""

    settings = {"own": Argument("coinType", "name")}


class Role(Component):
    """Scales what a player and its partner get for the coins that it collects."""

    settings = {
        "self_match": Argument("multiplyRewardSelfForMatch", default=1),
        "self_mismatch": Argument("multiplyRewardSelfForMismatch", default=1),
        "other_match": Argument("multiplyRewardOtherForMatch", default=1),
        "other_mismatch": Argument("multiplyRewardOtherForMismatch", default=1),
    }


class PartnerTracker(Component):
    """Notes whether the partner took one of this player's coins in this step."""

    player_fields = {"was_robbed": NUMBER}
    reports = {"partnerCollectedMismatch": "was_robbed"}

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        if config.vocabulary.player_count != 2:
            raise NotCompilableError("it does not have two players")

    @staticmethod
    def update(world: World, avatar: Piece, settings: Settings) -> None:
        player_of(world, avatar).was_robbed = 0


class GlobalCoinCollectionTracker(Component):
    """Counts each player's coins."""

    player_fields = {"coins": NUMBER}
    ignored = ("numPlayers",)


class Coin(Component):
    """Pays both players when one of them steps on it."""

    settings = {
        "taken": Argument("waitState", "name"),
        "self_match": Argument("rewardSelfForMatch"),
        "self_mismatch": Argument("rewardSelfForMismatch"),
        "other_match": Argument("rewardOtherForMatch"),
        "other_mismatch": Argument("rewardOtherForMismatch"),
        "ends_episode": Argument("terminateEpisode", "flag", False),
        "coins_to_end": Argument("coinsToTerminateEpisode", default=-1),
    }

    @staticmethod
    def on_enter(world: World, coin: Piece, settings: Settings, avatar: Piece) -> None:
        if coin.state == settings.taken:
            return
        partner = avatar_of(world, 1 - avatar.player)
        role = prefab_of(world, avatar).role
        own = prefab_of(world, avatar).player_coin_type.own
        if coin.state == own:
            add_reward(world, avatar, settings.self_match * role.self_match)
            add_reward(world, partner, settings.other_match * role.other_match)
            emit(world, OWN_CONSUMED, avatar.player, own, coin.state)
        else:
            add_reward(world, avatar, settings.self_mismatch * role.self_mismatch)
            add_reward(world, partner, settings.other_mismatch * role.other_mismatch)
            player_of(world, partner).was_robbed = 1
            emit(world, OTHER_CONSUMED, avatar.player, own, coin.state)
        set_state(world, coin, settings.taken)
        player_of(world, avatar).coins += 1
        if settings.ends_episode and player_of(world, avatar).coins >= settings.coins_to_end:
            end_episode(world)


class ChoiceCoinRegrow(Component):
    """Brings a coin back by chance, in either colour."""

    settings = {"first": Argument("liveStateA", "name"), "second": Argument("liveStateB", "name")}

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.add_updater(cls.regrow, state=config["waitState"], probability=config["regrowRate"])

    @staticmethod
    def regrow(world: World, coin: Piece, settings: Settings) -> None:
        set_state(world, coin, settings.second if below(world.rng, 2) else settings.first)


LEVEL = Level(
    [
        *(*COMMON, PlayerCoinType, Role, PartnerTracker),
        *(GlobalCoinCollectionTracker, Coin, ChoiceCoinRegrow),
    ]
)
