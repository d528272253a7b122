"""The one loop that plays games: for training, evaluation, videos, the keyboard and resuming."""

import dataclasses
from collections.abc import Callable, Sequence
from time import perf_counter

from harness.data.context import Contexts
from harness.metrics.records import EpisodeRecord
from harness.policy.actor import Actor
from harness.policy.description import PREVIOUS_ACTION, PREVIOUS_REWARD, RETURN_SO_FAR, RNN_STATE
from harness.rollout.adapters.adapter import Adapter
from harness.rollout.adapters.arrays import ArrayAdapter
from harness.rollout.adapters.batch import BatchAdapter
from harness.rollout.adapters.kind import kind_of
from harness.rollout.adapters.one_by_one import OneByOne
from harness.rollout.casting import Casting
from harness.rollout.episode import Episode
from harness.rollout.episode_record import episode_record
from harness.rollout.game import Game
from harness.rollout.preferences import SeatPreferences
from harness.rollout.seats import Group
from harness.rollout.shaping import Shaper
from harness.rollout.stage import News, Stage
from harness.spec.blocks.environment import EnvSpec


class Loop(Stage):
    """Plays `count` games with the players that its casting seats, and tells its listeners.

    Call `open`, then `step` whenever `prepare` returns true, and at last `close`. A game that
    crashes raises nothing: it adds to `faults`, and `prepare` makes it anew.
    """

    def __init__(
        self,
        game: Game,
        casting: Casting,
        count: int,
        runner_index: int = 1,
        stop_requested: Callable[[], bool] = lambda: False,
        contexts: Contexts | None = None,
    ) -> None:
        super().__init__(game, casting, count, runner_index, stop_requested)
        self.adapter = self._make_adapter()
        # For `Listener.after_step`: the games and episodes that took the step, and who decided.
        self.played: Sequence[int] = ()
        self.stepped: Sequence[Episode] = ()
        self.decided: Sequence[Group] = ()
        self._shaper = Shaper(self.seats, contexts or Contexts())
        self._preferences = SeatPreferences(self.seats)

    @property
    def episodes(self) -> list[Episode]:
        """The episodes in progress, by game and then in the order in which they began."""
        return self.adapter.episodes

    def open(self) -> None:
        """Start the games that are slow to start, without waiting for them."""
        self.adapter.open()

    def prepare(self) -> bool:
        """Return true if every game is ready or rests. Otherwise bring one to its decisions."""
        if self.adapter.prepare():
            return True
        self.settle()
        return False

    def step(self, games: int | None = None, with_networks: bool = True) -> None:
        """Take one env step in each game that has an episode, or only in so many of the first.

        Without networks, a listener must give their seats' actions.
        """
        seats, adapter = self.seats, self.adapter
        games = self.count if games is None else min(games, self.count)
        began = perf_counter()
        self._preferences.drawn(self.env_settings)
        deciding = adapter.deciding(games)
        groups = seats.groups(deciding)
        memories = []
        for group in groups:
            behaviour, write = group.behaviour, group.behaviour.columns.write
            if RETURN_SO_FAR in behaviour.columns:
                write(RETURN_SO_FAR, group.index, seats.returns[group.index])
            for actor, own in group.by_actor.items():
                if not with_networks and isinstance(actor, Actor):
                    continue
                actions, logits, drawn, memory, values = actor.act(behaviour.inputs(actor, own))
                write("action", own, actions)
                write("logits", own, logits)
                if drawn is not None:
                    write("drawn", own, drawn)
                if values is not None:
                    write("value", own, values)
                if memory is not None:
                    memories.append((write, own, memory))
        adapter.act_for_bots(games)
        self.stopwatch.seconds["acting"] += perf_counter() - began

        for listener in self.listeners:
            listener.before_step(groups)
        for write, own, memory in memories:
            write(RNN_STATE, own, memory)
        for group in groups:
            columns = group.behaviour.columns
            seats.decisions[group.index] += 1
            if PREVIOUS_ACTION in columns:
                columns[PREVIOUS_ACTION][group.index] = columns["action"][group.index]
            if PREVIOUS_REWARD in columns:
                columns[PREVIOUS_REWARD][group.index] = 0

        self.played, self.decided = adapter.advance(games, groups), groups
        if self.news.dropped:
            kept = (seat for seat in deciding if seats.episodes[seat].game in self.played)
            self.decided = seats.groups(tuple(kept))
        self.settle()

    def settle(self) -> None:
        """Pay the seats for what the adapter has just done, and tell the listeners of it."""
        seats, listeners = self.seats, self.listeners
        news, self.news = self.news, News()
        if news.dropped:
            for episode in news.dropped:
                for listener in listeners:
                    listener.on_drop(episode)
            seats.free(news.dropped)
        if news.stepped:
            self._pay(news.stepped)
        for episode in news.begun:
            for listener in listeners:
                listener.on_start(episode)
        if news.stepped or self.played:
            self.stepped = news.stepped
            for listener in listeners:
                listener.after_step()
        if news.leaving:
            leaving = tuple(news.leaving)
            for listener in listeners:
                listener.on_leave(leaving, list(news.leaving.values()))
            seats.leave(leaving)
        if news.ended:
            for episode in news.ended:
                for listener in listeners:
                    listener.on_end(episode)
            seats.free(news.ended)
        self.played = self.decided = self.stepped = ()

    def record(self, episode: Episode) -> EpisodeRecord:
        """Return the record of an episode that still has its seats."""
        return episode_record(episode, self.seats, self.game)

    def abandon(self) -> None:
        """Forget the episodes in progress, so that every game starts a new one."""
        self.adapter.abandon()
        self.settle()

    def change_game(self, env: EnvSpec) -> None:
        """Go on with games of another `env` block, which has the same agents and spaces."""
        self.abandon()
        self.close()
        self.game = dataclasses.replace(self.game, env=env)
        self.adapter = self._make_adapter()

    def close(self) -> None:
        """End all games."""
        self.adapter.close()

    def _make_adapter(self) -> Adapter:
        kind = kind_of(self.game.env)
        if self.game.is_arrays:
            return (BatchAdapter if self.game.is_batch else ArrayAdapter)(self, kind)
        return OneByOne(self, [kind.make_adapter(self, game) for game in range(self.count)])

    def _pay(self, episodes: Sequence[Episode]) -> None:
        settings = self._preferences.drawn(self.env_settings)
        for episode in episodes:
            episode.length += 1
        shaped = self._shaper.shape(settings)
        if settings.shaping.function or any(w.function for w in settings.policy_shaping.values()):
            shaped = shaped.copy()
            for episode in episodes:
                self._shaper.apply_functions(episode, shaped, settings, self.adapter.last_step)
        self.seats.add_step(shaped)
