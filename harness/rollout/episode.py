"""One episode in progress, and who plays in it. What its agents have earned is in `Seats`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from envs.description import AgentId
from envs.seeding import derive_seed
from harness.metrics.records import LessonNames
from harness.policy.actor import BaseActor

AgentDict = Mapping[AgentId, Any]
# What a game returns from a step: observations, rewards, terminated, truncated and infos. The two
# dicts of flags also have the key "__all__", for the whole episode.
Step = tuple[AgentDict, ...]


@dataclass(frozen=True, slots=True)
class Slot:
    """An agent's place in a game, with the policy that the spec gives it."""

    # The agent's id, or in Unity its behaviour's name.
    name: str
    policy: str
    # Its team in self-play.
    team: str


@dataclass(frozen=True, slots=True)
class Player:
    """Who fills a slot in one episode."""

    # The name that its statistics go under: a policy's, a guest's, or a policy's past.
    name: str
    actor: BaseActor
    slot: Slot
    is_guest: bool = False
    # The agent whose id the network is shown, if it is not this slot's.
    plays_as: str | None = None
    # The bot that plays. The game computes its actions, which replace the actor's idle ones.
    bot: str | None = None
    # Which of a guest's members it is, if that has several.
    member: str | None = None

    @property
    def member_index(self) -> int:
        """Its index among its actor's members."""
        return self.actor.members.get(self.member, 0)


@dataclass(frozen=True)
class Matchup:
    """One draw of self-play: the team that learns, and who plays against it."""

    # The `OpponentPool.turn` that it was drawn in.
    turn: int
    learning_team: str
    # For each policy on another team: the snapshot that plays, or None for the current weights.
    opponents: dict[str, int | None]


@dataclass(eq=False)
class Episode:
    """An episode of one game. In Unity it is one agent's life or one group's, of many at once."""

    # The game's index in its loop.
    game: int
    id: int
    seed: int
    matchup: Matchup | None = None
    # The length at which the loop ends it, even if it is not over. Unity's have none.
    max_length: int | None = None
    lesson: LessonNames | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    # In env steps.
    length: int = 0
    is_over: bool = False
    truncated: bool = False
    # The sum of the rewards of its last step.
    final_reward: float = 0.0
    # Of every agent that has appeared in it: the player, and the number of its seat.
    players: dict[AgentId, Player] = field(default_factory=dict)
    seats: dict[AgentId, int] = field(default_factory=dict)
    # Each agent in play with its track, which is its place in the order of joining.
    tracks: dict[AgentId, int] = field(default_factory=dict)
    joined: int = 0
    # In self-play: an index for each agent that has no team, by its `Slot.team`.
    sides: dict[str, int] = field(default_factory=dict)
    # In training: the social preferences that each learning agent has drawn or is shown.
    preferences: dict[AgentId, dict[str, float]] = field(default_factory=dict)
    # The users' shaping functions, since a class has an instance for each episode.
    functions: dict[str, Callable[..., AgentDict]] = field(default_factory=dict)
    # Only in a game that speaks in dicts: the observation of each agent that acts next, the actions
    # for its next step and for its last, and what that step or the reset returned.
    deciding: dict[AgentId, Any] = field(default_factory=dict)
    actions: dict[AgentId, Any] = field(default_factory=dict)
    last_actions: dict[AgentId, Any] = field(default_factory=dict)
    result: Step = ()

    def seed_of(self, agent: AgentId) -> int:
        """Return the seed of an agent's own draws: a script's, or its social preferences."""
        return derive_seed(self.seed, "script", str(agent))

    @property
    def bots(self) -> dict[int, str]:
        """The bot of each slot that one fills, by the slot's index."""
        return {slot: each.bot for slot, each in enumerate(self.players.values()) if each.bot}
