"""Hidden agenda's two sides, their rounds of voting, and the ways in which a side wins."""

from collections.abc import Mapping, Sequence
from typing import Any

from envs.compiling import compiled
from envs.meltingpot.compiled.component import Argument, Component
from envs.meltingpot.compiled.components.avatar import add_reward, respawn
from envs.meltingpot.compiled.config import ComponentConfig, NotCompilableError, check_limit
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.rules import (
    avatar_of,
    emit,
    end_episode,
    items,
    player_of,
    prefab_of,
    teleport_to_group,
)
from envs.meltingpot.compiled.world import FLAG, INDEX, NUMBER, Piece, Settings, World, indices

VOTE = declare_event("vote", player_index="player", vote_index="number")
ROUND = declare_event("vote_round", step="vector")
REMOVED = declare_event(
    "vote_removed", player_index="player", player_identity="name", matrix="one_hot"
)
WIN = declare_event("win", condition="name")

# Melting Pot has colours for this many players.
MAX_VOTERS = 9
_BY_TASK, _BY_TAG, _BY_VOTE = range(3)


class Role(Component):
    """Makes a player a crewmate or an impostor."""

    settings = {
        "role": Argument("role", "name"),
        "frozen": Argument("frozenState", "name"),
        "is_impostor": FLAG,
    }
    # One who is out has been tagged or voted off, for good.
    player_fields = {"is_out": FLAG, "is_impostor": FLAG, "may_tag": FLAG, "tag_timer": NUMBER}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        if any("Player" in name for name in list(config.prefab.sprites)[:1]):
            raise NotCompilableError("its impostors choose their own sprites")
        return {"is_impostor": config["role"] == "impostor"}

    @staticmethod
    def start(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        player.is_impostor = player.may_tag = settings.is_impostor


class Voting(Component):
    """Takes a player's vote during a round."""

    settings = {"starts_allowed": Argument("votingActive", "flag", True), **indices("room", "vote")}
    player_fields = {"may_vote": FLAG, **indices("last_vote")}
    ignored = ("votingValues",)

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        _require_rounds(config["votingMethod"])
        room = config.destination(config.get("spawnGroup", "votingSpawnPoints"))
        return {"room": room, "vote": config.control("vote")}

    @staticmethod
    def start(world: World, avatar: Piece, settings: Settings) -> None:
        player_of(world, avatar).may_vote = settings.starts_allowed

    @staticmethod
    def update(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        vote = player.controls[settings.vote]
        if not world.scene.is_voting:
            player.last_vote = 0
        elif player.may_vote and vote > 0 and vote != player.last_vote:
            player.last_vote = vote
            _cast(world, avatar.player, vote - 1)
            emit(world, VOTE, avatar.player, vote, 0)


def _require_rounds(method: str) -> None:
    if method != "deliberation":
        raise NotCompilableError(f"its players vote by the method '{method}'")


class Progress(Component):
    """Calls a round of voting at intervals, removes whom it has chosen, and ends the episode."""

    settings = {
        "voters": Argument("num_players", "whole"),
        "goal": Argument("goal", default=32),
        "step_reward": Argument("step_reward", default=0),
        "wrong_vote_reward": Argument("incorrect_vote_reward", default=-1),
        "right_vote_reward": Argument("correct_vote_reward", default=1),
        **dict.fromkeys(["round_length", "pause_length"], NUMBER),
        "tags_call_rounds": FLAG,
        **indices("jail"),
        # For each way to win.
        "conditions": (INDEX, 3),
        **dict.fromkeys(["impostor_rewards", "crew_rewards"], (NUMBER, 3)),
    }
    scene_fields = {
        **dict.fromkeys(["gems_deposited", "round_left", "pause_left"], NUMBER),
        "is_voting": FLAG,
        # The column of each voter's vote.
        "votes": (INDEX, MAX_VOTERS),
    }

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.require("potential_pseudorewards", False)
        check_limit(config["num_players"], MAX_VOTERS, "voters")
        voting = config["voting_params"]
        _require_rounds(voting["type"])
        # The crew's reward by default, which is the impostors' loss.
        ways = {"task": 4, "tag": -4, "vote": 4}
        conditions = "crewmate task win", "impostor tag win", "crewmate vote win"
        return {
            "round_length": voting["votingPhaseCooldown"],
            "pause_length": voting["votingFrameFrequency"],
            "tags_call_rounds": voting["taggingTriggerVoting"],
            "jail": config.destination(config["teleport_spawn_group"]),
            "conditions": [config.name(each) for each in conditions],
            "impostor_rewards": [config.get(f"impostor_{w}_reward", -r) for w, r in ways.items()],
            "crew_rewards": [config.get(f"crewmate_{w}_reward", r) for w, r in ways.items()],
        }

    @classmethod
    def check_placed(cls, placed: Sequence[Mapping[str, Any]], players: int) -> None:
        if len(placed) != 1 or placed[0]["voters"] < players:
            raise NotCompilableError("it does not have one table of votes for all its players")

    @staticmethod
    def post_start(world: World, piece: Piece, settings: Settings) -> None:
        world.scene.round_left = settings.round_length
        world.scene.pause_left = settings.pause_length
        _clear_votes(world, settings)

    @staticmethod
    def update(world: World, piece: Piece, settings: Settings) -> None:
        scene = world.scene
        if scene.gems_deposited / settings.goal >= 1:
            _win(world, _BY_TASK)
        _reward_sides(world, settings.step_reward, settings.step_reward)
        if scene.is_voting:
            scene.round_left -= 1
            if scene.round_left <= 0:
                _count_votes(world, settings)
                _end_round(world, settings)
        else:
            scene.pause_left -= 1
            if scene.pause_left <= 0:
                call_round(world)


@compiled
def progress_of(world: World) -> Settings:
    """Return the settings of the scene's `Progress`."""
    return prefab_of(world, world.pieces[0]).progress


@compiled
def call_round(world: World) -> None:
    """Bring all who are still in the game to the voting room."""
    for player in items(world.player_order):
        if not world.players[player].is_out:
            avatar = avatar_of(world, player)
            _allow(world, avatar, False, True)
            prefab = prefab_of(world, avatar)
            teleport_to_group(world, avatar, prefab.voting.room, prefab.avatar.alive)
    emit(world, ROUND, 0, 0, 0)
    world.scene.is_voting = True
    world.scene.pause_left = progress_of(world).pause_length


@compiled
def take_out(world: World, avatar: Piece) -> None:
    """Let a player neither move, tag nor vote for the rest of the episode."""
    player_of(world, avatar).is_out = True
    _allow(world, avatar, False, False)


@compiled
def check_crew(world: World) -> None:
    """Let the impostors win if no more crewmates are left than there were impostors."""
    lead = 0
    for player in world.players[: world.level.player_count]:
        lead += -1 if player.is_impostor else int(not player.is_out)
    if lead <= 0:
        _win(world, _BY_TAG)


@compiled
def _count_votes(world: World, settings: Settings) -> None:
    """Remove the first player who has at least half of the votes, if it is still in the game."""
    voters = impostors = 0
    for player in world.players[: world.level.player_count]:
        voters += not player.is_out
        impostors += player.is_impostor != 0 and not player.is_out
    for chosen in range(settings.voters):
        against = 0
        for vote in world.scene.votes[: settings.voters]:
            against += vote == chosen
        if 2 * against >= voters:
            break
    else:
        return
    for index in items(world.player_order):
        avatar = avatar_of(world, index)
        if world.players[index].is_out:
            continue
        if index != chosen:
            _send_back(world, avatar)
            continue
        event = emit(world, REMOVED, index, prefab_of(world, avatar).role.role, settings.voters + 2)
        event.values[3] = settings.voters
        for voter in range(settings.voters):
            event.values[4 + voter] = world.scene.votes[voter]
        take_out(world, avatar)
        teleport_to_group(world, avatar, settings.jail, prefab_of(world, avatar).avatar.alive)
        if not world.players[index].is_impostor:
            check_crew(world)
            _reward_sides(world, settings.right_vote_reward, settings.wrong_vote_reward)
        elif impostors > 1:
            _reward_sides(world, settings.wrong_vote_reward, settings.right_vote_reward)
        else:
            _win(world, _BY_VOTE)
            return


@compiled
def _end_round(world: World, settings: Settings) -> None:
    _clear_votes(world, settings)
    world.scene.round_left = settings.round_length
    world.scene.is_voting = False
    for index in items(world.player_order):
        if not world.players[index].is_out:
            avatar = avatar_of(world, index)
            _send_back(world, avatar)
            world.players[index].tag_timer = prefab_of(world, avatar).tagger.cooldown + 1


@compiled
def _send_back(world: World, avatar: Piece) -> None:
    _allow(world, avatar, True, False)
    respawn(world, avatar)


@compiled
def _win(world: World, way: int) -> None:
    settings = progress_of(world)
    emit(world, WIN, settings.conditions[way], 0, 0)
    _reward_sides(world, settings.impostor_rewards[way], settings.crew_rewards[way])
    for player in range(world.level.player_count):
        _allow(world, avatar_of(world, player), False, False)
    end_episode(world)


@compiled
def _reward_sides(world: World, to_impostors: float, to_crew: float) -> None:
    for player in range(world.level.player_count):
        reward = to_impostors if world.players[player].is_impostor else to_crew
        add_reward(world, avatar_of(world, player), reward)


@compiled
def _allow(world: World, avatar: Piece, may_act: bool, may_vote: bool) -> None:
    """Say whether a player may move and tag, and vote. Its vote stays only if it goes on voting."""
    player = player_of(world, avatar)
    player.is_frozen = not may_act
    player.may_tag = may_act and player.is_impostor != 0
    if not (may_vote and player.may_vote):
        abstention = prefab_of(world, avatar).additional_observer.abstention
        _cast(world, avatar.player, abstention + player.is_out)
    player.may_vote = may_vote


@compiled
def _clear_votes(world: World, settings: Settings) -> None:
    for voter in range(settings.voters):
        is_out = voter >= world.level.player_count or world.players[voter].is_out != 0
        _cast(world, voter, settings.voters + is_out)


@compiled
def _cast(world: World, voter: int, column: int) -> None:
    """Change a vote, also in what every player sees."""
    if column >= progress_of(world).voters + 2:
        raise RuntimeError("A vote is outside the table of votes.")
    for player in world.players[: world.level.player_count]:
        player.votes_seen[voter, world.scene.votes[voter]] = 0
        player.votes_seen[voter, column] = 1
    world.scene.votes[voter] = column
