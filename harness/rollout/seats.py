"""The agents of all of a loop's episodes, as arrays with a row for each.

An agent has its seat from when it first appears until its episode ends. In games that step
together, a seat's number is game × players + player.
"""

import functools
import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from envs.description import AgentId, team_indices
from harness.policy.actor import MEMBER, BaseActor
from harness.policy.description import PREVIOUS_REWARD, RNN_STATE, PolicyDescription
from harness.policy.tiles import TiledImages
from harness.rollout.columns import Columns, Index, index_of, resized
from harness.rollout.episode import Episode, Player
from harness.store.formats import Arrays

# The columns of `Seats.identities`. All but the last are those of a fragment's sequences.
IDENTITIES = ("track", "episode", "episode_id", "agent", "group", "team")


class Behaviour:
    """The seats whose agents have the same observations and actions."""

    def __init__(self, description: PolicyDescription) -> None:
        self.description = description
        self._parts = [(part.name, part) for part in description.observations]
        # By seat: the actors' inputs, and the `action`, `logits`, `drawn` and `value` that they
        # gave last. Other behaviours' seats have rows too, which are not used.
        codec = description.codec()
        widths = {"action": codec.width, "logits": codec.logit_count}
        self.columns = Columns({n: np.zeros((0, width), np.float32) for n, width in widths.items()})
        # The name of any column that holds numbers of tiles, and what returns those tiles.
        self.tiles: dict[str, Callable[[], np.ndarray]] = {}
        # The names of each actor's inputs.
        self.names: WeakKeyDictionary[BaseActor, list[str]] = WeakKeyDictionary()

    def observe(self, seat: int, observation: Any) -> None:
        """Write one seat's observation, which is in the game's form."""
        for name, part in self._parts:
            value = observation
            for key in part.path:
                value = value[key]
            try:
                self.columns[name][seat] = value
            except KeyError:
                self.columns[name] = np.zeros((self.columns.size, *part.shape), part.dtype)
                self.columns[name][seat] = value

    def inputs(self, actor: BaseActor, seats: Index) -> Arrays:
        """Return what an actor takes for these seats. It may share memory with the columns."""
        inputs = {name: self.columns[name][seats] for name in self.names[actor]}
        for name, tiles in self.tiles.items():
            inputs[name] = TiledImages(inputs[name], tiles())
        if actor.rnn_state_size:
            inputs[RNN_STATE] = np.ascontiguousarray(inputs[RNN_STATE][:, : actor.rnn_state_size])
        return inputs

    def pixels(self, name: str, seats: Index) -> np.ndarray:
        """Return a copy of some rows of a column, with pixels in place of any tiles."""
        values = self.columns[name][seats]
        is_tiled = name in self.tiles
        return TiledImages(values, self.tiles[name]()).pixels() if is_tiled else values.copy()


class Group:
    """Some seats of one behaviour, in a given order."""

    def __init__(self, seats: "Seats", numbers: list[int]) -> None:
        self._seats = seats
        self.behaviour = seats.behaviours[numbers[0]]
        self.numbers = numbers
        self.index = index_of(numbers)
        # The seats that each actor fills, as a list and as an index.
        self.numbers_by_actor: dict[BaseActor, list[int]] = defaultdict(list)
        for number in numbers:
            self.numbers_by_actor[seats.players[number].actor].append(number)
        self.by_actor = {
            actor: self.index if len(own) == len(numbers) else index_of(own)
            for actor, own in self.numbers_by_actor.items()
        }

    @functools.cached_property
    def array(self) -> np.ndarray:
        """The seats' numbers."""
        return np.array(self.numbers)

    @functools.cached_property
    def games(self) -> tuple[np.ndarray, np.ndarray]:
        """The games that the seats are in, and for each seat the place of its game among those."""
        games = [self._seats.episodes[number].game for number in self.numbers]
        return np.unique(games, return_inverse=True)

    @functools.cached_property
    def learners(self) -> np.ndarray:
        """The number of seats in each of `games` that no guest fills."""
        is_learner = [not self._seats.players[number].is_guest for number in self.numbers]
        return np.bincount(self.games[1], is_learner).astype(np.int64)

    @functools.cached_property
    def counts(self) -> Counter[str]:
        """The number of seats by the name of their player."""
        return Counter([self._seats.players[number].name for number in self.numbers])


class Totals:
    """Each seat's last step and its episode so far, as arrays or tensors. `Seats` explains each."""

    event_names: list[str]
    has_stepped: Any
    rewards: Any
    events: Any
    ticks: Any
    returns: Any
    gains: Any
    gain_times: Any
    shaped_returns: Any
    event_totals: Any
    traces: dict[float, Any]

    def add_step(self, shaped: Any) -> None:
        """Add the last step's rewards and events to the totals, with their `shaped` rewards."""
        has_gained = self.rewards > 0
        self.ticks += self.has_stepped
        self.returns += self.rewards
        self.gains += has_gained
        self.gain_times += has_gained * self.ticks
        self.shaped_returns += shaped
        if self.event_names:
            self.event_totals += self.events


class Seats(Totals):
    """Who sits where, what each has just been given, and what each has had in its episode."""

    def __init__(self, teams: Mapping[AgentId, str], event_names: Sequence[str]) -> None:
        self._teams = teams
        self._team_indices = team_indices(teams)
        # By seat. A free seat keeps what it had last.
        self.episodes: list[Episode] = []
        self.agents: list[AgentId] = []
        self.players: list[Player] = []
        self.behaviours: list[Behaviour] = []
        # A user's game may add to those that it has declared.
        self.event_names = list(event_names)
        # It changes whenever an agent joins or leaves.
        self.version = 0
        # Of the last step: whether the seat's episode took it, and the seat's reward and events.
        self.has_stepped = np.zeros(0, bool)
        self.rewards = np.zeros(0)
        self.events = np.zeros((0, len(event_names)))
        # Whether the agent has joined and not left, and what it joined as.
        self.in_play = np.zeros(0, bool)
        self.identities = np.zeros((0, len(IDENTITIES)), np.int64)
        # The length of the seat's episode.
        self.ticks = np.zeros(0, np.int32)
        # The totals of `PlayerOutcome`, of the shaped rewards, the decisions and the events.
        self.returns = np.zeros(0)
        self.gains = np.zeros(0)
        self.gain_times = np.zeros(0)
        self.shaped_returns = np.zeros(0)
        self.decisions = np.zeros(0, np.int64)
        self.event_totals = np.zeros((0, len(event_names)))
        # The events that a game has named for a seat, even with a count of zero.
        self.has_event = np.zeros((0, len(event_names)), bool)
        # Only for seats whose game has reported them.
        self.steps_out_of_play: dict[int, float] = {}
        # The shaped reward since the seat's last decision.
        self.earned = np.zeros(0)
        # For each `memory` of inequity aversion in use: each seat's fading sum of rewards.
        self.traces: dict[float, np.ndarray] = {}
        self._free: list[int] = []
        self._behaviours: list[Behaviour] = []
        self._groups: dict[Sequence[int], list[Group]] = {}

    def reserve(self, size: int) -> None:
        """Add free seats until there are so many."""
        added = range(len(self.players), size)
        self._free += added
        every: tuple[list[Any], ...] = self.episodes, self.agents, self.players, self.behaviours
        for by_seat in every:
            by_seat.extend(None for _ in added)
        size = len(self.players)
        for name, array in self._arrays().items():
            setattr(self, name, resized(array, (size, *array.shape[1:])))
        self.traces = {memory: resized(sums, (size,)) for memory, sums in self.traces.items()}
        for behaviour in self._behaviours:
            behaviour.columns.reserve(size)

    def event_column(self, name: str) -> int:
        """Return the column of an event, which is added if it is new."""
        if name not in self.event_names:
            self.event_names.append(name)
            shape = len(self.players), len(self.event_names)
            self.events = resized(self.events, shape)
            self.event_totals = resized(self.event_totals, shape)
            self.has_event = resized(self.has_event, shape)
        return self.event_names.index(name)

    def add(
        self, episode: Episode, agent: AgentId, player: Player, seat: int | None = None
    ) -> None:
        """Give an agent this seat, or else the first that is free."""
        if seat is None:
            if not self._free:
                self.reserve(len(self.players) + 1)
            seat = heapq.heappop(self._free)
        else:
            self._free.clear()  # Then the caller numbers the seats.
        episode.seats[agent], episode.players[agent] = seat, player
        self.episodes[seat], self.agents[seat], self.players[seat] = episode, agent, player
        self.behaviours[seat] = self._behaviour_of(player.actor)
        self.ticks[seat] = episode.length
        self._note_change()

    def join(self, episode: Episode, agent: AgentId) -> None:
        """Bring an agent that has a seat into play, with the state with which its player begins."""
        seat, player = episode.seats[agent], episode.players[agent]
        actor, behaviour = player.actor, self.behaviours[seat]
        # The index of the team that a central critic sees the agent in.
        group = team = self._team_indices[self._teams.get(agent)]
        if episode.matchup and agent not in self._teams:
            # In self-play, agents without a team are opponents, so each is a group of one.
            group += episode.sides.setdefault(player.slot.team, len(episode.sides))
        shown = player.plays_as or agent
        # Ids are hashes, so the numbers of two episodes' teams do not collide.
        state = actor.first_state(shown, episode.id + group, episode.seed_of(agent))
        if actor.members:
            state[MEMBER] = np.array([player.member_index], np.int64)
        for name, values in state.items():
            behaviour.columns.write(name, slice(seat, seat + 1), values)
        behaviour.names[actor] = [*dict.fromkeys([*actor.input_names, *state])]
        track = episode.tracks[agent] = episode.joined
        episode.joined += 1
        self.identities[seat] = track, episode.seed, episode.id, actor.index_of(shown), group, team
        self.in_play[seat] = True
        for sums in self.traces.values():
            sums[seat] = 0
        self._note_change()

    def leave(self, seats: Sequence[int]) -> None:
        """Take these seats' agents out of play. They may still be paid, and join again."""
        self.in_play[index_of(list(seats))] = False
        self._note_change()

    def free(self, episodes: Sequence[Episode]) -> None:
        """Empty the seats of these episodes."""
        seats = [seat for episode in episodes for seat in episode.seats.values()]
        if seats:
            index = index_of(seats)
            for array in self._arrays().values():
                array[index] = 0
        for seat in seats:
            self.steps_out_of_play.pop(seat, None)
            heapq.heappush(self._free, seat)
        self._note_change()

    def add_step(self, shaped: np.ndarray) -> None:
        super().add_step(shaped)
        self.earned += shaped
        for behaviour in self._behaviours:
            if PREVIOUS_REWARD in behaviour.columns:
                behaviour.columns[PREVIOUS_REWARD][: len(self.rewards), 0] += self.rewards

    def groups(self, seats: Sequence[int]) -> list[Group]:
        """Return these seats by behaviour. They must be a tuple or a range."""
        if (groups := self._groups.get(seats)) is None:
            by_behaviour = defaultdict(list)
            for seat in seats:
                by_behaviour[self.behaviours[seat]].append(seat)
            if len(self._groups) > 64:
                self._groups.clear()
            groups = self._groups[seats] = [Group(self, own) for own in by_behaviour.values()]
        return groups

    def _arrays(self) -> Arrays:
        return {name: each for name, each in vars(self).items() if isinstance(each, np.ndarray)}

    def _note_change(self) -> None:
        self.version += 1
        self._groups.clear()

    def _behaviour_of(self, actor: BaseActor) -> Behaviour:
        for behaviour in self._behaviours:
            if actor in behaviour.names or behaviour.description.plays_like(actor.description):
                return behaviour
        behaviour = Behaviour(actor.description)
        behaviour.columns.reserve(len(self.players))
        self._behaviours.append(behaviour)
        return behaviour
