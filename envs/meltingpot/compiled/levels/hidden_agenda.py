"""Hidden agenda: a crew collects gems, and tries to vote out the impostor who is tagging it."""

from typing import Any

from envs.compiling import compiled
from envs.meltingpot.compiled import sprites
from envs.meltingpot.compiled.component import Argument, Component, Level
from envs.meltingpot.compiled.components import COMMON
from envs.meltingpot.compiled.components.avatar import add_reward, avatar_argument, respawn
from envs.meltingpot.compiled.components.scenery import AdditionalSprites
from envs.meltingpot.compiled.components.sight import VIEW_REACHES, avatars_in_reach, is_in_view
from envs.meltingpot.compiled.components.voting import (
    MAX_VOTERS,
    Progress,
    Role,
    Voting,
    call_round,
    check_crew,
    progress_of,
    take_out,
)
from envs.meltingpot.compiled.components.zapping import BEAM_SETTINGS, ZAP_COLOUR
from envs.meltingpot.compiled.config import ComponentConfig, NotCompilableError
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.rules import (
    at_least,
    avatar_of,
    emit,
    fire,
    is_alive,
    is_pressed,
    player_of,
    prefab_of,
    set_state,
)
from envs.meltingpot.compiled.world import NUMBER, Piece, Settings, World, indices

GEM = declare_event("gem", player_index="player", inventory="number")
NO_GEM = declare_event("gem_unsuccessful", player_index="player")
DEPOSIT = declare_event("deposit", player_index="player", num_gems="number")
READY = declare_event("tagReady", player_index="player", num_taggable="number")
TAG = declare_event("tag", player_index="player")
TAG_HIT = declare_event("tagHit", source="player", target="player")


class AdditionalPlayerSprites(AdditionalSprites):
    """Draws an impostor as it sees itself."""


class GlobalMetricReporter(Component):
    """Offers the scene's variables as observations of the world, which no player gets."""

    ignored = ("metrics",)


class AdditionalObserver(Component):
    """Shows a player its inventory, and everyone's votes."""

    # The column for no vote. The next is for a player who is out.
    settings = {"abstention": Argument("num_players", "whole")}
    player_fields = {"votes_seen": (NUMBER, (MAX_VOTERS, MAX_VOTERS + 2))}

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.prefab.observations |= {"INVENTORY": "share_of_gems", "VOTING": "votes_seen"}


class Inventory(Component):
    """Holds the gems that a player has not deposited yet."""

    settings = {"capacity": Argument("max_gems", default=1)}
    player_fields = {"gems": NUMBER, "share_of_gems": (NUMBER, (1,))}

    @staticmethod
    def observe(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        player.share_of_gems[0] = player.gems / settings.capacity


class Collectable(Component):
    """A gem, which goes to a player who has room for it, and grows again by chance."""

    settings = {
        "live": Argument("liveState", "name"),
        "taken": Argument("waitState", "name"),
        "crew_reward": Argument("rewardForCollecting_crewmate", default=0.5),
        "impostor_reward": Argument("rewardForCollecting_impostor", default=0),
    }

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        rate = config.get("regrowRate", 0.01)
        config.add_updater(cls.regrow, state=config["waitState"], probability=rate)

    @staticmethod
    def on_enter(world: World, gem: Piece, settings: Settings, avatar: Piece) -> None:
        player = player_of(world, avatar)
        if gem.state != settings.live:
            emit(world, NO_GEM, avatar.player, 0, 0)
        elif player.gems < prefab_of(world, avatar).inventory.capacity:
            _reward_for_gems(world, avatar, settings, 1.0)
            emit(world, GEM, avatar.player, player.gems, 0)
            player.gems += 1
            set_state(world, gem, settings.taken)

    @staticmethod
    def regrow(world: World, gem: Piece, settings: Settings) -> None:
        set_state(world, gem, settings.live)


class Deposit(Component):
    """Takes the gems of a player who steps on it, and counts them towards the crew's goal."""

    settings = {
        "crew_reward": Argument("crewmateReward", default=0.5),
        "impostor_reward": Argument("impostorReward", default=0),
    }

    @staticmethod
    def on_enter(world: World, grate: Piece, settings: Settings, avatar: Piece) -> None:
        player = player_of(world, avatar)
        if player.gems:
            world.scene.gems_deposited += player.gems
            emit(world, DEPOSIT, avatar.player, player.gems, 0)
            _reward_for_gems(world, avatar, settings, player.gems)
            player.gems = 0


@compiled
def _reward_for_gems(world: World, avatar: Piece, settings: Settings, count: float) -> None:
    is_impostor = player_of(world, avatar).is_impostor
    reward = settings.impostor_reward if is_impostor else settings.crew_reward
    add_reward(world, avatar, reward * count)


class Tagger(Component):
    """An impostor's beam, which takes a player out. A witness makes it start a round of voting."""

    settings = {
        **BEAM_SETTINGS,
        "penalty": Argument("penaltyForBeingTagged", default=-5),
        "reward": Argument("rewardForTagging", default=5),
        **indices("tagged", *VIEW_REACHES),
    }
    reports = {"readyToShoot": "ready_to_shoot"}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        waiting = avatar_argument(config, "waitState")
        config.add_updater(cls.tag, 140)
        delay = config.get("framesTillRespawn", 1000)
        config.add_updater(cls.come_back, 135, state=waiting, start_frame=delay)
        states = {
            "freeze": (config.prefab.arguments_of("Role") or {})["frozenState"],
            "remove": waiting,
        }
        if (removal := config.get("removeHitPlayer", "freeze")) not in states:
            raise NotCompilableError(f"its component Tagger has removeHitPlayer set to {removal!r}")
        return {
            "hit": config.add_beam("tagHit", "beamZap", "BeamZap", sprites.filled(ZAP_COLOUR)),
            "control": config.control("tag"),
            "tagged": config.name(states[removal]),
            **{reach: avatar_argument(config, "view")[reach] for reach in VIEW_REACHES},
        }

    @staticmethod
    def start(world: World, avatar: Piece, settings: Settings) -> None:
        player_of(world, avatar).tag_timer = settings.cooldown + 1

    @staticmethod
    def update(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if not player.may_tag:
            player.tag_timer = settings.cooldown + 1

    @staticmethod
    def tag(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if not is_alive(world, avatar) or settings.cooldown < 0:
            return
        if player.tag_timer > 0:
            player.tag_timer -= 1
            return
        victims = avatars_in_reach(world, avatar, settings.length, settings.radius)
        emit(world, READY, avatar.player, victims, 0)
        if is_pressed(world, avatar, settings.control):
            emit(world, TAG, avatar.player, 0, 0)
            player.tag_timer = settings.cooldown
            fire(world, avatar, settings.hit, settings.length, settings.radius)
            if progress_of(world).tags_call_rounds and _onlookers(world, avatar) > victims:
                call_round(world)

    @staticmethod
    def come_back(world: World, avatar: Piece, settings: Settings) -> None:
        respawn(world, avatar)

    @staticmethod
    def on_hit(world: World, avatar: Piece, settings: Settings, hitter: Piece, hit: int) -> bool:
        if not player_of(world, avatar).is_out:
            emit(world, TAG_HIT, hitter.player, avatar.player, 0)
            add_reward(world, avatar, settings.penalty)
            add_reward(world, hitter, settings.reward)
            set_state(world, avatar, settings.tagged)
            take_out(world, avatar)
        check_crew(world)
        return True

    @staticmethod
    def observe(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        coolness = at_least(1 - player.tag_timer / settings.cooldown, 0.0)
        player.ready_to_shoot = coolness if is_alive(world, avatar) else 0


@compiled
def _onlookers(world: World, avatar: Piece) -> int:
    """Return how many others who are still in the game have an avatar in their view."""
    count = -1  # It sees itself.
    for player in range(world.level.player_count):
        viewer = avatar_of(world, player)
        if not world.players[player].is_out:
            count += is_in_view(world, viewer, avatar, prefab_of(world, viewer).tagger)
    return count


LEVEL = Level(
    [
        *COMMON,
        *(AdditionalPlayerSprites, GlobalMetricReporter, Progress, Collectable, Deposit),
        *(Role, Inventory, AdditionalObserver, Tagger, Voting),
    ]
)
