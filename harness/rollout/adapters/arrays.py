"""Plays `Games`, in which the same players all decide at every step."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from envs.description import STEPS_OUT_OF_PLAY, AgentId
from envs.games import WAIT, Games, event_infos
from harness.rollout.adapters.adapter import Adapter
from harness.rollout.adapters.kind import EnvKind
from harness.rollout.columns import resized
from harness.rollout.episode import AgentDict, Episode, Player
from harness.rollout.seats import Behaviour, Group
from harness.rollout.stage import Stage

if TYPE_CHECKING:
    from envs.meltingpot.bots.players import BotPlayers

_NEVER = np.iinfo(np.int64).max
# To observe so many waiting games takes about as long as one more call of the simulator.
_LONGEST_GAP = 4


class _Playing(NamedTuple):
    """The games that take a step, in the forms that a step needs."""

    games: list[int]
    episodes: list[Episode]
    seats: Sequence[int]
    # [all games]
    mask: np.ndarray
    # They cover these games, and few others.
    spans: list[slice]


class ArrayAdapter(Adapter):
    """A game is saved as its actions so far, and restored by playing them again.

    That needs nothing of an engine's memory, whose layout may change. It also gives bots, scripted
    players and users' shaping classes the memories that they had.
    """

    def __init__(self, stage: Stage, kind: EnvKind[Any]) -> None:
        self._stage = stage
        self._kind = kind
        self._players = players = len(stage.game.agents)
        stage.seats.reserve(stage.count * players)
        # By game.
        self._episodes: dict[int, Episode] = {}
        # By how many of the first games may step. It is emptied when an episode begins or ends.
        self._playing: dict[int, _Playing] = {}
        self._max_lengths = np.full(stage.count, _NEVER)
        # [games, steps, players]: the actions of each game's episode.
        self._history = np.zeros((stage.count, 1, players), np.uint16)
        self._bots: BotPlayers | None = None
        self._tiled: str | None = None

    @functools.cached_property
    def games(self) -> Games:
        """The simulator."""
        game = self._stage.game
        games = self._kind.make_games(game, self._stage.count)
        self._tiled = _name_of(games.use_tiles()) if game.uses_tiles else None
        return games

    @property
    def episodes(self) -> list[Episode]:
        return [self._episodes[game] for game in sorted(self._episodes)]

    def open(self) -> None:
        self.games  # noqa: B018

    def prepare(self) -> bool:
        stage, games = self._stage, self.games
        if len(self._episodes) == stage.count:
            return True
        idle = [game for game in range(stage.count) if game not in self._episodes]
        episode = next(filter(None, map(stage.new_episode, idle)), None)
        if episode is None:
            return True
        try:
            with stage.stopwatch.timing("reset"):
                games.start([episode.game], [episode.seed])
                observations = games.observations(slice(episode.game, episode.game + 1))
        except Exception as error:
            self._crash(error)
            return False
        self._begin(episode, stage.cast(episode, stage.game.agents, True), observations)
        return False

    def deciding(self, games: int) -> Sequence[int]:
        return self._among_first(games).seats

    def act_for_bots(self, games: int) -> None:
        if self._bots:
            self._bots.act(self._actions()[:games])

    def advance(self, games: int, groups: Sequence[Group]) -> Sequence[int]:
        if not groups:
            return ()
        stage, simulator, seats = self._stage, self.games, self._stage.seats
        played, episodes, _, mask, spans = self._among_first(games)
        actions, steps = self._actions().astype(np.int64), simulator.steps
        if (longest := int(steps.max())) >= self._history.shape[1]:
            self._history = resized(self._history, (stage.count, 2 * longest, self._players))
        self._history[np.arange(stage.count), steps] = actions
        if some_wait := len(played) < stage.count:
            actions[~mask] = WAIT
        began = perf_counter()
        try:
            simulator.advance(actions)
            advanced = perf_counter()
            for span in spans:
                self._show(span, simulator.observations(span))
        except Exception as error:
            self._crash(error)
            return ()
        stage.stopwatch.seconds["simulator"] += advanced - began
        stage.stopwatch.seconds["decoding"] += perf_counter() - advanced
        rewards = seats.rewards.reshape(actions.shape)
        events = seats.events.reshape(simulator.event_counts.shape)
        seats.has_stepped.reshape(actions.shape)[:] = mask[:, None]
        rewards[:], events[:] = simulator.rewards, simulator.event_counts
        if some_wait:
            rewards[~mask] = events[~mask] = 0
        stage.news.stepped = episodes
        has_ended = mask & ((simulator.is_running == 0) | (simulator.steps >= self._max_lengths))
        for game in has_ended.nonzero()[0].tolist():
            self._end(game)
        return played

    def last_step(self, episode: Episode) -> tuple[AgentDict, AgentDict]:
        agents, seats = self._stage.game.agents, self._seats_of(episode.game)
        parts = self._behaviour.description.observations
        keys = [part.path[0] for part in parts]
        columns = [self._behaviour.pixels(part.name, seats) for part in parts]
        rows = zip(agents, *columns, strict=True)
        observations = {agent: dict(zip(keys, own, strict=True)) for agent, *own in rows}
        counts = self.games.event_counts[episode.game]
        infos = event_infos(agents, self._stage.game.event_names, counts)
        if episode.is_over and (absences := self.games.steps_out_of_play) is not None:
            for agent, steps in zip(agents, absences[episode.game].tolist(), strict=True):
                infos[agent][STEPS_OUT_OF_PLAY] = steps
        return observations, infos

    def described(self, game: int) -> Any:
        return self.games.description

    def global_states(self, games: np.ndarray) -> np.ndarray:
        states = self.games.global_states(slice(games[0], games[-1] + 1))
        return states if len(states) == len(games) else states[games - games[0]]

    def picture(self, game: int) -> Any:
        return self.games.world_view(game)

    def boxes(self, game: int) -> dict[int, tuple[int, int, int]]:
        return self.games.player_boxes(game)

    def build_ahead(self, game: int, seed: int) -> bool:
        return self.games.build_ahead(game, seed)

    def save(self) -> dict[int, tuple[bytes, np.ndarray]]:
        """Return each game's actions, and the totals by which to tell that they play alike."""
        return {
            game: (self._history[game, : episode.length].tobytes(), self._totals(game))
            for game, episode in self._episodes.items()
        }

    def restore(self, saved: Any, episodes: Mapping[int, Episode]) -> Iterator[np.ndarray | None]:
        games, players = self.games, self._players
        for game in range(self._stage.count):
            # One without an episode is started too, since all are observed together.
            games.start([game], [episodes[game].seed if game in episodes else 1])
            yield None
        # The games wait, and then end together, since a bot cannot wait once it has begun.
        histories = {
            g: np.frombuffer(b, np.uint16).reshape(-1, players) for g, (b, _) in saved.items()
        }
        longest = max(map(len, histories.values()), default=0)
        actions = np.zeros((longest, self._stage.count, players), np.uint16)
        for game, history in histories.items():
            actions[longest - len(history) :, game] = history
        for step in range(longest + 1):
            for game in [game for game, own in histories.items() if longest - len(own) == step]:
                observations = games.observations(slice(game, game + 1))
                self._begin(episodes[game], dict(episodes[game].players), observations)
            yield actions[step].reshape(-1, 1) if step < longest else None
        for game, (_, totals) in saved.items():
            if game not in self._episodes or not np.allclose(self._totals(game), totals):
                raise ValueError("a game went otherwise than before, with the same actions")

    def abandon(self) -> None:
        self._stage.news.dropped += self.episodes
        self._episodes, self._playing = {}, {}

    def close(self) -> None:
        """Free the simulator at once. The Lua engine has room for only so many games."""
        vars(self).pop("games", None)
        self._bots = None

    def _among_first(self, count: int) -> _Playing:
        """Return those of the first so many games that have an episode."""
        if count not in self._playing:
            games, spans = sorted(game for game in self._episodes if game < count), list[slice]()
            for game in games:
                is_near = spans and game - spans[-1].stop <= _LONGEST_GAP
                spans.append(slice(spans.pop().start if is_near else game, game + 1))
            mask = np.zeros(self._stage.count, bool)
            mask[games] = True
            seats: Sequence[int] = range(count * self._players)
            if len(games) < count:
                seats = tuple(mask.repeat(self._players).nonzero()[0].tolist())
            episodes = [self._episodes[game] for game in games]
            self._playing[count] = _Playing(games, episodes, seats, mask, spans)
        return self._playing[count]

    def _show(self, games: slice, observations: Mapping[str, np.ndarray]) -> None:
        """Give these games' seats their observations, which are [games, players, ...]."""
        columns = self._behaviour.columns
        seats = slice(games.start * self._players, games.stop * self._players)
        for key, values in observations.items():
            by_seat = values.reshape(-1, *values.shape[2:])
            if len(by_seat) == columns.size:
                columns[_name_of(key)] = by_seat
            else:
                columns.write(_name_of(key), seats, by_seat)

    def _begin(
        self,
        episode: Episode,
        players: Mapping[AgentId, Player],
        observations: Mapping[str, np.ndarray],
    ) -> None:
        """Seat the players of an episode that its game has started, with `observations`."""
        seats, game = self._stage.seats, episode.game
        for seat, (agent, player) in enumerate(players.items(), game * self._players):
            seats.add(episode, agent, player, seat)
            seats.join(episode, agent)
        self._behaviour: Behaviour = seats.behaviours[game * self._players]
        if self._tiled:
            self._behaviour.tiles = {self._tiled: lambda: self.games.tiles}
        self._show(slice(game, game + 1), observations)
        if episode.bots or self._bots:
            self._bots = self._bots or self._kind.make_bots(self.games)
            self._bots.seat(game, episode.bots, episode.seed)
        self._episodes[game] = episode
        self._playing = {}
        self._max_lengths[game] = episode.max_length or _NEVER
        self._stage.news.begun.append(episode)

    def _end(self, game: int) -> None:
        games, stage, episode = self.games, self._stage, self._episodes.pop(game)
        self._playing = {}
        episode.is_over = not games.is_running[game]
        episode.truncated = bool(games.truncated[game])
        episode.final_reward = float(games.rewards[game].sum())
        seats = episode.seats.values()
        if episode.is_over and games.steps_out_of_play is not None:
            absences = games.steps_out_of_play[game].tolist()
            stage.seats.steps_out_of_play.update(zip(seats, absences, strict=True))
        stage.news.leaving |= dict.fromkeys(seats, episode.is_over and not episode.truncated)
        stage.news.ended.append(episode)

    def _crash(self, error: Exception) -> None:
        """Give up every episode in progress, as one fault. The games share their simulator."""
        self._stage.crash(error, self.episodes)
        self.abandon()

    def _actions(self) -> np.ndarray:
        """Return the seats' actions as [games, players], without a copy."""
        actions: np.ndarray = self._behaviour.columns["action"]
        return actions.reshape(-1, self._players)

    def _totals(self, game: int) -> np.ndarray:
        """Return the return and the counts of events of a game's players, [players, 1 + events]."""
        seats, own = self._stage.seats, self._seats_of(game)
        return np.column_stack([seats.returns[own], seats.event_totals[own]])

    def _seats_of(self, game: int) -> slice:
        return slice(game * self._players, (game + 1) * self._players)


def _name_of(key: str) -> str:
    """Return the name among a network's inputs of one of the games' observations."""
    return f"observation/{key}"
