"""The matrix games: what two players have collected is their strategy when one zaps the other."""

from typing import Any

import numpy as np

from envs.compiling import compiled
from envs.meltingpot.compiled import sprites
from envs.meltingpot.compiled.component import Argument, Component, Level
from envs.meltingpot.compiled.components import COMMON
from envs.meltingpot.compiled.components.avatar import (
    AvatarConnector,
    add_reward,
    avatar_argument,
    freeze,
    respawn,
)
from envs.meltingpot.compiled.components.zapping import (
    BEAM_SETTINGS,
    ZAP_COLOUR,
    fire_if_cool,
)
from envs.meltingpot.compiled.config import ComponentConfig, check_limit
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.rng import shuffle, uniform
from envs.meltingpot.compiled.rules import (
    avatar_of,
    emit,
    end_episode,
    is_alive,
    items,
    piece_at,
    player_of,
    prefab_of,
    set_state,
    show_state,
)
from envs.meltingpot.compiled.world import (
    FLAG,
    INDEX,
    NONE,
    NUMBER,
    Piece,
    Player,
    Settings,
    World,
    indices,
    record,
)

_RESOURCE_FIELDS: dict[str, Any] = {"player_index": "player", "class": "number"}
COLLECTED = declare_event("collected_resource", **_RESOURCE_FIELDS)
DESTROYED = declare_event("destroyed_resource", **_RESOURCE_FIELDS)
INTERACTION = declare_event(
    "interaction",
    row_player_idx="player",
    col_player_idx="player",
    row_reward="number",
    col_reward="number",
    row_inventory="vector",
    col_inventory="vector",
)

_MAX_RESOURCES = 4
_MAX_COLOURS = 8
_HIT = "gameInteraction"
_PAYOFFS = (NUMBER, (_MAX_RESOURCES, _MAX_RESOURCES))


class TheMatrix(Component):
    """Holds the payoffs and the players' inventories. It is on the scene."""

    settings = {
        "starts_empty": Argument("zeroInitialInventory", "flag", False),
        "breaks_ties_at_random": Argument("randomTieBreaking", "flag", False),
        "needs_both_ready": Argument("disallowUnreadyInteractions", "flag", False),
        "row_payoffs": _PAYOFFS,
        "column_payoffs": _PAYOFFS,
        # The range of rewards for each colour of an avatar's marker, and that marker's state.
        "colour_ranges": (NUMBER, (_MAX_COLOURS, 2)),
        "colours": (INDEX, _MAX_COLOURS),
        **indices("size", "ready", "not_ready"),
    }
    player_fields = {
        "inventory": (NUMBER, _MAX_RESOURCES),
        "has_collected": FLAG,
        # The state that its marker is to show.
        "indicator": INDEX,
    }

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        rows = np.array(config["matrix"], float)
        columns = np.array(config.get("columnPlayerMatrix", rows.T), float)
        check_limit(len(rows), _MAX_RESOURCES, "resources")
        ranges = np.array(config["resultIndicatorColorIntervals"], float)
        return {
            "row_payoffs": np.pad(rows, (0, _MAX_RESOURCES - len(rows))),
            "column_payoffs": np.pad(columns, (0, _MAX_RESOURCES - len(rows))),
            "colour_ranges": np.pad(ranges, [(0, _MAX_COLOURS - len(ranges)), (0, 0)]),
            "colours": [config.name(f"resultIndicatorColor{n + 1}") for n in range(_MAX_COLOURS)],
            "size": len(rows),
            "ready": config.name("ready"),
            "not_ready": config.name("notReady"),
        }

    @staticmethod
    def start(world: World, scene: Piece, settings: Settings) -> None:
        for player in world.players[: world.level.player_count]:
            _reset_inventory(world, player)
            player.indicator = settings.not_ready


@compiled
def _matrix(world: World) -> Settings:
    return prefab_of(world, world.pieces[0]).the_matrix


@compiled
def _reset_inventory(world: World, player: Player) -> None:
    for resource in range(_matrix(world).size):
        player.inventory[resource] = 0 if _matrix(world).starts_empty else 1
    player.has_collected = False


class InventoryObserver(Component):
    """Shows a player its inventory."""

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.prefab.observations["INVENTORY"] = "inventory"


class Taste(Component):
    """Rewards a player for collecting resources."""

    settings = {
        "favourite": Argument("mostTastyResourceClass"),
        "favourite_reward": Argument("mostTastyReward", default=1),
        "other_reward": Argument("defaultTastinessReward", default=0),
    }


class Resource(Component):
    """Goes into the inventory of the avatar that steps on it, and regrows after a delay."""

    settings = {
        "kind": Argument("resourceClass", "whole"),
        "visible": Argument("visibleType", "name"),
        "taken": Argument("waitState", "name"),
        "rate": Argument("regenerationRate"),
        **indices("avatar_layer"),
    }

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        delay = config["regenerationDelay"]
        config.add_updater(cls.maybe_regrow, state=config["waitState"], start_frame=delay)
        return {"avatar_layer": config.vocabulary.layers["upperPhysical"]}

    @staticmethod
    def on_enter(world: World, resource: Piece, settings: Settings, avatar: Piece) -> None:
        if resource.state != settings.visible:
            return
        player = player_of(world, avatar)
        player.inventory[settings.kind - 1] += 1
        player.has_collected = True
        if player.indicator == _matrix(world).not_ready:
            player.indicator = _matrix(world).ready
        set_state(world, resource, settings.taken)
        taste = prefab_of(world, avatar).taste
        is_favourite = settings.kind == taste.favourite
        add_reward(world, avatar, taste.favourite_reward if is_favourite else taste.other_reward)
        emit(world, COLLECTED, avatar.player, settings.kind, 0)

    @staticmethod
    def maybe_regrow(world: World, resource: Piece, settings: Settings) -> None:
        is_free = piece_at(world, resource.x, resource.y, settings.avatar_layer) == NONE
        if uniform(world.rng) < settings.rate and is_free:
            set_state(world, resource, settings.visible)


class Destroyable(Component):
    """Lets enough hits destroy a resource. Until then it stops the beam."""

    settings = {"health": Argument("initialHealth"), "gone": Argument("waitState", "name")}
    piece_fields = {"damage": np.int32}

    @staticmethod
    def on_hit(world: World, resource: Piece, settings: Settings, hitter: Piece, hit: int) -> bool:
        resource.damage += 1
        if resource.damage != settings.health:
            return True
        resource.damage = 0
        set_state(world, resource, settings.gone)
        emit(world, DESTROYED, hitter.player, prefab_of(world, resource).resource.kind, 0)
        return False


class SpawnResourcesWhenAllPlayersZapped(Component):
    """Brings all resources back while no player is in play."""

    settings = indices("players", "taken")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.restock, 7, is_unordered=True)
        groups = config.vocabulary.groups
        return {"players": groups["players"], "taken": groups["resourceWaits"]}

    @staticmethod
    def restock(world: World, avatar: Piece, settings: Settings) -> None:
        if world.groups[settings.players].size == 0:
            taken = items(world.groups[settings.taken])
            shuffle(world.rng, taken)
            for index in taken:
                resource = world.pieces[index]
                set_state(world, resource, prefab_of(world, resource).resource.visible)


class ReadyToInteractMarker(Component):
    """Shows on an avatar whether it has collected anything, or how its interaction turned out."""

    settings = {"player": Argument("playerIndex", "player"), **indices("hidden")}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.show, 2)
        return {"hidden": config.name("avatarMarkingWait")}

    @staticmethod
    def show(world: World, marker: Piece, settings: Settings) -> None:
        avatar = avatar_of(world, settings.player)
        indicator = player_of(world, avatar).indicator
        show_state(world, marker, indicator if is_alive(world, avatar) else settings.hidden)


class DyadicRole(Component):
    """Makes a player always the row player or always the column player."""

    settings = {"is_row": Argument("rowPlayer", "flag"), "is_given": FLAG}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        return {"is_given": True}


class InteractionTaste(Component):
    """In Lua, this can add a reward for one strategy. No role of any substrate uses that."""

    ignored = ("extraReward", "zeroDefaultInteractionReward")

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.require("mostTastyResourceClass", -1)


# An interaction whose rewards and consequences are still to come.
_OUTCOME = record(
    indices("row", "column", "winner", "loser"),
    {"is_pending": FLAG, "row_reward": NUMBER, "column_reward": NUMBER},
)


class GameInteractionZapper(Component):
    """Fires the beam that starts an interaction. Both players freeze, and are then paid.

    The player who was hit keeps the outcome, and its settings say what becomes of both.
    """

    settings = {
        **BEAM_SETTINGS,
        "ends_episode": Argument("endEpisodeOnFirstInteraction", "flag", False),
        "resets_winner": Argument("reset_winner_inventory", "flag", False),
        "resets_loser": Argument("reset_loser_inventory", "flag", True),
        "removes_winner": Argument("winningPlayerDies", "flag", False),
        "removes_loser": Argument("losingPlayerDies", "flag", True),
        "reward_floor": Argument("rewardFloor", default=-1e6),
        "reward_factor": Argument("rewardMultiplier", default=1),
        "reward_for_unready": Argument("rewardFromZappingUnreadyPlayer", default=0),
        "delay": Argument("freezeOnInteraction", "whole", 0),
    }
    player_fields = {
        "interact_timer": NUMBER,
        "interacted_in": np.int64,
        # NONE outside an interaction.
        "frames_until_outcome": INDEX,
        "outcome": _OUTCOME,
        "coming_reward": NUMBER,
        "has_finished": FLAG,
        # Its own inventory and the other's, in the step of an interaction.
        "interaction_inventories": (NUMBER, (2, _MAX_RESOURCES)),
    }
    reports = {
        "readyToShoot": "ready_to_shoot",
        "latest_interaction_inventories": "interaction_inventories",
    }
    ignored = ("numResources",)

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        alive, waiting = (avatar_argument(config, key) for key in ("aliveState", "waitState"))
        config.add_updater(cls.zap, 140)
        config.add_updater(
            cls.come_back, 135, state=waiting, start_frame=config["framesTillRespawn"]
        )
        config.add_updater(cls.count_down, 4, state=alive)
        config.add_updater(cls.end_if_finished, 900, is_unordered=True)
        config.add_updater(None, 890)
        look = sprites.filled(config.get("beamColor", ZAP_COLOUR))
        hit = config.add_beam(_HIT, "beamInteraction", "BeamInteraction", look)
        return {"hit": hit, "control": config.control("interact")}

    @staticmethod
    def start(world: World, avatar: Piece, settings: Settings) -> None:
        player_of(world, avatar).frames_until_outcome = NONE

    @staticmethod
    def update(world: World, avatar: Piece, settings: Settings) -> None:
        player_of(world, avatar).interaction_inventories.fill(-1)

    @staticmethod
    def zap(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if not player.is_frozen and is_alive(world, avatar):
            player.interact_timer = fire_if_cool(world, avatar, settings, player.interact_timer)

    @staticmethod
    def come_back(world: World, avatar: Piece, settings: Settings) -> None:
        respawn(world, avatar)

    @staticmethod
    def on_hit(world: World, avatar: Piece, settings: Settings, hitter: Piece, hit: int) -> bool:
        target, source = player_of(world, avatar), player_of(world, hitter)
        # Each player takes part in one hit in a frame, even if nothing comes of it.
        if target.interacted_in == world.frame:
            return True
        target.interacted_in = world.frame
        if source.interacted_in == world.frame:
            return True
        source.interacted_in = world.frame
        if target.frames_until_outcome != NONE:
            return True
        if not target.has_collected:
            add_reward(world, hitter, settings.reward_for_unready)
        if _matrix(world).needs_both_ready and not (target.has_collected and source.has_collected):
            return True
        own, other = prefab_of(world, avatar).dyadic_role, prefab_of(world, hitter).dyadic_role
        if not (own.is_given and other.is_given) or (other.is_row and not own.is_row):
            _interact(world, target.outcome, settings, hitter.player, avatar.player)
        elif own.is_row and not other.is_row:
            _interact(world, target.outcome, settings, avatar.player, hitter.player)
        return True

    @staticmethod
    def count_down(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if player.frames_until_outcome == NONE:
            return
        player.frames_until_outcome -= 1
        if player.frames_until_outcome != NONE:
            player.indicator = _colour_for(_matrix(world), player.coming_reward)
            return
        if player.outcome.is_pending:
            _conclude(world, player.outcome, settings)
        player.indicator = _matrix(world).not_ready
        player.has_finished = settings.ends_episode

    @staticmethod
    def end_if_finished(world: World, avatar: Piece, settings: Settings) -> None:
        if player_of(world, avatar).has_finished:
            end_episode(world)

    @staticmethod
    def observe(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        player.ready_to_shoot = 1 - player.interact_timer / settings.cooldown


@compiled
def _payoff(payoffs: np.ndarray, row: np.ndarray, column: np.ndarray) -> float:
    """Return rowᵀ × payoffs × column, with each inventory scaled to a sum of 1."""
    row_sum, column_sum = max(row.sum(), 1), max(column.sum(), 1)
    total = 0.0
    for j in range(len(column)):
        against = 0.0
        for i in range(len(row)):
            against += row[i] / row_sum * payoffs[i, j]
        total += against * (column[j] / column_sum)
    return total


@compiled
def _interact(world: World, outcome: Any, settings: Settings, row: int, column: int) -> None:
    """Play the matrix game between two players, and freeze them until its outcome is due."""
    matrix = _matrix(world)
    first, second = world.players[row], world.players[column]
    rows, columns = first.inventory[: matrix.size], second.inventory[: matrix.size]
    first.coming_reward = settings.reward_factor * _payoff(matrix.row_payoffs, rows, columns)
    second.coming_reward = settings.reward_factor * _payoff(matrix.column_payoffs, rows, columns)
    values = emit(world, INTERACTION, row, column, first.coming_reward).values
    values[3] = second.coming_reward
    values[4] = values[5 + matrix.size] = matrix.size
    for index in range(matrix.size):
        values[5 + index] = rows[index]
        values[6 + matrix.size + index] = columns[index]
        first.interaction_inventories[0, index] = second.interaction_inventories[1, index] = rows[
            index
        ]
        first.interaction_inventories[1, index] = columns[index]
        second.interaction_inventories[0, index] = columns[index]

    row_wins = first.coming_reward >= second.coming_reward
    if first.coming_reward == second.coming_reward and matrix.breaks_ties_at_random:
        row_wins = uniform(world.rng) <= 0.5
    outcome.is_pending = True
    outcome.row, outcome.row_reward = row, first.coming_reward
    outcome.column, outcome.column_reward = column, second.coming_reward
    outcome.winner, outcome.loser = (row, column) if row_wins else (column, row)
    if row_wins and settings.resets_winner:
        _reset_inventory(world, first)  # Only a row player's is reset at once, and again later.
    for player in (first, second):
        player.frames_until_outcome = settings.delay
        freeze(player, settings.delay + 2.0)


@compiled
def _conclude(world: World, outcome: Any, settings: Settings) -> None:
    """Pay both players, and reset their inventories and remove them as the settings say."""
    outcome.is_pending = False
    for player, reward in (
        (outcome.row, outcome.row_reward),
        (outcome.column, outcome.column_reward),
    ):
        if reward > settings.reward_floor:
            add_reward(world, avatar_of(world, player), reward)
    for player, resets, removes in (
        (outcome.loser, settings.resets_loser, settings.removes_loser),
        (outcome.winner, settings.resets_winner, settings.removes_winner),
    ):
        avatar = avatar_of(world, player)
        if resets:
            _reset_inventory(world, player_of(world, avatar))
        if removes:
            set_state(world, avatar, prefab_of(world, avatar).avatar.waiting)


@compiled
def _colour_for(matrix: Settings, reward: float) -> int:
    for index in range(_MAX_COLOURS):
        if matrix.colour_ranges[index, 0] <= reward < matrix.colour_ranges[index, 1]:
            return matrix.colours[index]
    raise RuntimeError("A reward is in none of the resultIndicatorColorIntervals.")


LEVEL = Level(
    [
        *(*COMMON, AvatarConnector, TheMatrix, InventoryObserver, Taste, Resource, Destroyable),
        *(SpawnResourcesWhenAllPlayersZapped, ReadyToInteractMarker, DyadicRole),
        *(InteractionTaste, GameInteractionZapper),
    ]
)
