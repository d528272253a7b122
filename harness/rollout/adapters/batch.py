"""Plays a user's `Batch`, whose games all take every step and start themselves anew."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from envs.batches.arrays import Leaves, row_of
from envs.batches.batch import Batch, BatchStep
from envs.games import event_infos
from harness.data.user_state import decode_state, encode_state
from harness.policy.actor import BaseActor, uniform_logits
from harness.policy.distributions.sampling import sample
from harness.policy.spaces import Part
from harness.rollout.adapters.adapter import Adapter
from harness.rollout.adapters.kind import EnvKind
from harness.rollout.adapters.users_env import Guard
from harness.rollout.episode import AgentDict, Episode
from harness.rollout.seats import Behaviour, Group
from harness.rollout.stage import Stage


class BatchAdapter(Adapter):
    """A seat's number is game × players + player.

    No game can wait, so a rollout may get some more steps than it asks for. A game without an
    episode takes the first actions that are allowed, and what it returns is not used.
    """

    def __init__(self, stage: Stage, kind: EnvKind[Any]) -> None:
        self._stage = stage
        self._kind = kind
        self._guard = Guard(kind.env.factory, stage.game.spec.faults.hang_timeout)
        self._players = len(stage.game.agents)
        self._seats = stage.count * self._players
        stage.seats.reserve(self._seats)
        self._batch: Batch | None = None
        # By game. `_starting` is None until the batch has been reset.
        self._episodes: dict[int, Episode] = {}
        self._is_playing = np.zeros(stage.count, bool)
        self._starting: np.ndarray | None = None
        self._steps_left = np.zeros(stage.count)
        # By player: what it sees for its next decision, and an actor of each behaviour that it had.
        self._observations: list[Leaves] = []
        self._actors: list[dict[Behaviour, BaseActor]] = [{} for _ in range(self._players)]
        self._step: BatchStep | None = None
        # The global states that go with the seats' observations, and with `_observations`.
        self._states = self._next_states = np.zeros(0)
        self._picture: Any = None

    @property
    def episodes(self) -> list[Episode]:
        return [self._episodes[game] for game in sorted(self._episodes)]

    def open(self) -> None:
        """The batch is made by `prepare`, which can count a failure as a fault."""

    def prepare(self) -> bool:
        stage = self._stage
        games = range(stage.count) if self._starting is None else self._starting.nonzero()[0]
        episodes = []
        for game in games:
            if episode := stage.new_episode(int(game)):  # Each is cast before the next is made.
                episode.players = stage.cast(episode, stage.game.agents, True)
                episodes.append(episode)
        if not episodes:
            return True
        if self._starting is None:
            try:
                with stage.stopwatch.timing("reset"):
                    self._reset(episodes[0].seed)
            except (Exception, SystemExit) as error:
                self._crash(error)
                return False
        self._starting = np.zeros(stage.count, bool)
        self._begin(episodes)
        return False

    def deciding(self, games: int) -> Sequence[int]:
        if len(self._episodes) == self._stage.count:
            return range(self._seats)
        return tuple(np.flatnonzero(self._is_playing.repeat(self._players)).tolist())

    def act_for_bots(self, games: int) -> None:
        """Only Melting Pot has bots."""

    def advance(self, games: int, groups: Sequence[Group]) -> Sequence[int]:
        stage, seats, playing = self._stage, self._stage.seats, self._is_playing
        assert self._batch is not None
        actions = self._actions(groups)
        try:
            with stage.stopwatch.timing("simulator"), self._guard.calling("a step"):
                step = self._step = self._batch.step(actions)
                ended = playing & (step.terminated | step.truncated)
                self._read_states(ended)
        except (Exception, SystemExit) as error:
            self._crash(error)
            return ()
        self._observations, self._starting = step.observations, step.starting
        self._show(step.final_observations)
        by_player = stage.count, self._players
        seats.has_stepped.reshape(by_player)[:] = playing[:, None]
        seats.rewards.reshape(by_player)[:] = step.rewards * playing[:, None]
        if step.events is not None:
            seats.events.reshape(step.events.shape)[:] = step.events * playing[:, None, None]
        played: list[int] = np.flatnonzero(playing).tolist()
        stage.news.stepped = self.episodes
        self._steps_left -= 1
        for game in np.flatnonzero(ended | (playing & (self._steps_left <= 0))).tolist():
            self._end(game, step)
        return played

    def last_step(self, episode: Episode) -> tuple[AgentDict, AgentDict]:
        assert self._batch is not None
        step, game, agents = self._step, episode.game, self._stage.game.agents
        shown = step.final_observations if step and episode.length else self._observations
        rows = zip(agents, self._batch.observation_spaces, shown, strict=True)
        observations = {agent: row_of(space, leaves, game) for agent, space, leaves in rows}
        counts = self._stage.seats.events[game * self._players :][: self._players]
        return observations, event_infos(agents, self._stage.game.event_names, counts)

    def described(self, game: int) -> Any:
        return self._batch and self._batch.description

    def global_states(self, games: np.ndarray) -> np.ndarray:
        states: np.ndarray = self._states[games]
        return states

    def picture(self, game: int) -> Any:
        """Return the previous picture again if the game already shows its next episode."""
        assert self._batch is not None and self._starting is not None
        if not self._starting[game]:
            self._picture = self._batch.render(game)
        return self._picture

    def build_ahead(self, game: int, seed: int) -> bool:
        return False

    def save(self) -> Any:
        if self._batch is None or self._starting is None or not self._batch.can_save:
            return None
        saved = {
            "game": self._guard.saved_game(self._batch.inner),
            "observations": self._observations,
            "states": self._next_states,
            "starting": self._starting,
            "lengths": {game: episode.length for game, episode in self._episodes.items()},
        }
        # This copies them, and refuses at once what a checkpoint could not hold.
        return decode_state(encode_state(saved, "the game"))

    def restore(self, saved: Any, episodes: Mapping[int, Episode]) -> Iterator[None]:
        self._reset(0).inner.restore_game(saved["game"])
        self._observations, self._starting = saved["observations"], saved["starting"]
        self._states = self._next_states = saved["states"]
        for game, length in saved["lengths"].items():
            episodes[game].length = length
        self._begin(list(episodes.values()))
        yield

    def abandon(self) -> None:
        self._stage.news.dropped += self.episodes
        self._episodes, self._starting = {}, None
        self._is_playing[:] = False

    def close(self) -> None:
        batch, self._batch = self._batch, None
        if batch:
            self._guard.close(batch.close)

    def _reset(self, seed: int) -> Batch:
        """Make the batch if there is none, and start all its games."""
        with self._guard.calling("a reset"):
            stage = self._stage
            self._batch = self._batch or self._kind.make_batch(stage.count, stage.runner_index)
            self._observations = self._batch.reset(seed)
            self._read_states(np.zeros(stage.count, bool))
        return self._batch

    def _read_states(self, ended: np.ndarray) -> None:
        if self._batch and self._stage.game.global_state_shape is not None:
            self._states = self._next_states = self._batch.states(are_final=False)
            if ended.any():
                self._states = np.where(ended, self._batch.states(True).T, self._states.T).T

    def _begin(self, episodes: Sequence[Episode]) -> None:
        """Seat the players of episodes that their games have started."""
        seats = self._stage.seats
        for episode in episodes:
            for index, (agent, player) in enumerate(list(episode.players.items())):
                seat = episode.game * self._players + index
                seats.add(episode, agent, player, seat)
                seats.join(episode, agent)
                self._actors[index][seats.behaviours[seat]] = player.actor
            self._episodes[episode.game] = episode
            self._is_playing[episode.game] = True
            self._steps_left[episode.game] = episode.max_length or np.inf
        self._states = self._next_states
        self._show(self._observations)
        self._stage.news.begun += episodes

    def _end(self, game: int, step: BatchStep) -> None:
        episode, terminated = self._episodes.pop(game), bool(step.terminated[game])
        self._is_playing[game] = False
        episode.truncated = bool(step.truncated[game]) and not terminated
        episode.is_over = terminated or episode.truncated
        episode.final_reward = float(step.rewards[game].sum())
        self._stage.news.leaving |= dict.fromkeys(episode.seats.values(), terminated)
        self._stage.news.ended.append(episode)

    def _crash(self, error: BaseException) -> None:
        """Give up every episode in progress, as one fault. The next `prepare` makes a new batch."""
        self._stage.crash(error, self.episodes, self._guard.cause_of(error))
        self.abandon()
        self.close()

    def _show(self, observations: list[Leaves]) -> None:
        """Write the observations of all games into their seats."""
        for player, (actors, leaves) in enumerate(zip(self._actors, observations, strict=True)):
            for behaviour in actors:
                for part in behaviour.description.observations:
                    values = leaves[part.path].astype(part.dtype, copy=False)
                    behaviour.columns.write(part.name, self._seats_of(player), values)

    def _actions(self, groups: Sequence[Group]) -> list[Leaves]:
        """Return each player's actions in all games, as the game's spaces have them."""
        actors = [next(iter(each.values())) for each in self._actors]
        parts = {part for actor in actors for part in actor.description.actions}
        by_seat = {part: np.zeros((self._seats, *part.shape), part.dtype) for part in parts}
        if len(self._episodes) < self._stage.count:
            for player, actor in enumerate(actors):
                seen = self._observations[player]
                inputs = {part.name: seen[part.path] for part in actor.description.observations}
                rows = sample(uniform_logits(actor, inputs), actor.codec, None)
                _decode(actor, rows, by_seat, self._seats_of(player))
        for group in groups:
            for actor, own in group.by_actor.items():
                _decode(actor, group.behaviour.columns["action"][own], by_seat, own)
        return [
            {p.path: by_seat[p][self._seats_of(player)].copy() for p in actor.description.actions}
            for player, actor in enumerate(actors)
        ]

    def _seats_of(self, player: int) -> slice:
        return slice(player, self._seats, self._players)


def _decode(actor: BaseActor, rows: np.ndarray, out: dict[Part, np.ndarray], seats: Any) -> None:
    """Write an actor's actions into these seats. Each actor has its own scale for them."""
    for part, values in zip(actor.description.actions, actor.codec.decode_parts(rows), strict=True):
        out[part][seats] = values
