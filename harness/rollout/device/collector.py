"""Plays one worker's games on its GPU, in place of a `Collector`."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from envs.seeding import derive_seed, episode_id, episode_seed
from harness.data.context import Contexts
from harness.data.messages import Fault, Orders, Rollout
from harness.data.plan import ON_DEVICE, Plan
from harness.metrics.timers import Stopwatch
from harness.policy.network import PolicyNetwork
from harness.rollout.adapters.kind import kind_of
from harness.rollout.device import cutting
from harness.rollout.device.history import History
from harness.rollout.device.play import Play
from harness.rollout.episode import Episode, Matchup
from harness.rollout.failures import reporting
from harness.rollout.game import Game
from harness.rollout.matchmaking import Matchmaker
from harness.rollout.resuming import restore_draws, save_draws
from harness.rollout.stage import slot_of

_ROLLOUTS_PER_TIDYING = 8


class DeviceCollector:
    """It has the methods of a `Collector`, and waits for the device only after a rollout.

    So who plays next in each game is drawn ahead, and any episodes that the game begins within one
    rollout have those players. Game g of N plays the episodes g, g + N and so on of its seed.
    """

    def __init__(
        self,
        plan: Plan,
        runner_index: int,
        seed: int,
        device: torch.device,
        contexts: Contexts | None = None,
        saved: dict[str, Any] | None = None,
    ) -> None:
        """Make the games. Raise `EnvSetupError` if the device cannot play them."""
        self._plan, self._seed, self._saved = plan, seed, saved
        self._contexts = contexts or Contexts()
        self._game = game = Game.of(plan)
        self._count = count = plan.spec.resources.envs_per_runner
        self._matchmaker = Matchmaker(plan, game, seed, runner_index)
        self._slots = [slot_of(game, agent) for agent in game.agents]
        spec = plan.spec
        self._draws_players = bool(spec.population or spec.self_play or plan.pools or plan.bots)
        self.faults: list[Fault] = []
        self.notes: list[str] = []
        self.missing_policies = self._matchmaker.missing_policies
        kind = kind_of(game.env)
        games = kind.make_device_games(count, device)
        bots = kind.make_device_bots(game.bots, games) if game.bots else {}
        self.play = Play(plan, games, self.notes, plan.descriptions, bots, game.uses_tiles)
        self._history = History(self.play)
        self._rollouts = 0
        # By game: its episode, how many it has had before, and that episode's id and seed.
        self._episodes: list[Episode] = []
        self._counts = np.zeros(count, np.int64)
        self._ids, self._seeds = np.zeros((2, count), np.int64)
        # By game, if players are drawn: who plays next. Then the orders that this depends on.
        self._following: dict[int, Episode] = {}
        self._drawn_for: object = None
        # As `Play.begin` takes them.
        self._casts = np.zeros((2, count, 2, len(game.agents)), np.int64)

    def add_policy(self, name: str, network: PolicyNetwork) -> None:
        """Let a policy act with this very network."""
        self._matchmaker.add_learner(name, network)

    def connect(self, orders: Orders, should_pause: Callable[[], bool] = lambda: False) -> bool:
        """Take over the orders, and start the games unless they are in play."""
        self._matchmaker.follow(orders)
        self._contexts.env_steps = orders.env_steps
        self._lesson = orders.env_settings.lesson
        if not self._episodes:
            with reporting():
                if not (self._saved and self._restore(self._saved, should_pause)):
                    self._start(map(self._draw, range(self._count)))
                self._groups = cutting.groups_in(self._episodes[0], self._game)
            self._saved = None
        return True

    def collect(
        self, orders: Orders, env_steps: int, should_pause: Callable[[], bool] = lambda: False
    ) -> Rollout:
        """Return a rollout of so many env steps, or of those taken until `should_pause`."""
        self.connect(orders, should_pause)
        play, count, stopwatch = self.play, self._count, Stopwatch()
        with reporting(), stopwatch.timing_the_rest("recording"):
            self._begin_rollout(-(-env_steps // count), orders)
            seed = derive_seed(self._seed, "noise", self._rollouts)
            generator, taken = torch.Generator(play.device).manual_seed(seed), 0
            self._rollouts += 1
            with stopwatch.timing("simulator"):
                while taken < env_steps and not should_pause():
                    play.step(games := min(count, env_steps - taken), generator)
                    taken += games
                endings = play.finish() if taken else None
            rollout = Rollout(0, {}, {}, [], has_samples=False)
            if endings is not None:
                rollout = self._cut(taken, endings, orders.version)
                play.make_room()
        rollout.seconds.update(stopwatch.take())
        return rollout

    def save(self) -> dict[str, Any] | None:
        """Return all that it needs to go on from the last rollout."""
        if not self._episodes:
            return self._saved
        episodes = [(each.max_length, each.lesson) for each in self._episodes]
        return {
            ON_DEVICE: True,
            "seed": self._seed,
            "rollouts": self._rollouts,
            "counts": self._counts.copy(),
            "episodes": episodes,
            "players": list(map(self._described, self._episodes)) if self._draws_players else None,
            "following": {game: self._described(each) for game, each in self._following.items()},
            "drawn_for": self._drawn_for,
            "history": self._history.save(),
            "matchmaker": self._matchmaker.save(),
            **save_draws(self._contexts, self._plan.spec),
        }

    def build_ahead(self) -> float:
        """Return 0, as the device starts its own episodes."""
        return 0.0

    def close(self) -> None:
        """Free the device's memory."""
        for name in ("play", "_history"):
            vars(self).pop(name, None)

    def _draw(self, game: int) -> Episode:
        """Return an episode that has only its players, its matchup and any limit."""
        episode = self._matchmaker.new_episode(game)
        players = self._matchmaker.cast(episode, self._slots, True)
        episode.players = dict(zip(self._game.agents, players, strict=True))
        return episode

    def _cast_of(self, episode: Episode) -> list[list[int]]:
        """Return `Play.cast_of` an episode's players, and give new ones a seating."""
        plan, play = self._plan, self.play
        for agent, player in episode.players.items():
            if (player.actor, player.bot) not in play.seatings:
                policy = player.slot.policy
                own = {each.agent for each in plan.trained_agents if each.policy == policy}
                if agent in plan.bot_slots:
                    own = {each for each, bots in plan.bot_slots.items() if player.bot in bots}
                agents = self._game.agents
                fills = np.tile([each in own for each in agents], (self._count, 1))
                indices = np.tile(list(map(player.actor.index_of, agents)), (self._count, 1))
                play.seat(player, fills, indices)
        return play.cast_of(episode.players.values())

    def _next_episode(self, game: int, drawn: Episode) -> Episode:
        """Return a game's episode of its present count, which has the players of `drawn`."""
        number = game + self._count * self._counts.item(game)
        self._ids[game] = identity = episode_id(self._seed, number)
        self._seeds[game] = seed = episode_seed(self._seed, number)
        return Episode(
            game, identity, seed, drawn.matchup, lesson=self._lesson, players=drawn.players
        )

    def _start(self, drawn: Iterable[Episode]) -> None:
        """Start each game's episode of its present count."""
        play, self._episodes = self.play, []
        for game, each in enumerate(drawn):
            self._episodes.append(self._next_episode(game, each))
            self._episodes[game].max_length = each.max_length
            self._casts[:, game] = self._cast_of(each)
        play.games.reset(self._seed, self._counts.tolist())
        play.start([each.max_length for each in self._episodes])

    def _begin_rollout(self, steps: int, orders: Orders) -> None:
        """Draw who plays next where that is used up or out of date, and prepare the device."""
        if self._draws_players:
            pool = orders.opponent_pool
            snapshots = pool and (pool.turn, {name: set(own) for name, own in pool.chances.items()})
            drawn_for = self._lesson, orders.env_settings.mixed_share, snapshots
            if drawn_for != self._drawn_for:
                self._following, self._drawn_for = {}, drawn_for
            for game in sorted(set(range(self._count)) - self._following.keys()):
                self._follow_with(game, self._draw(game))
        self.play.begin(steps, self._casts, orders.env_settings)

    def _follow_with(self, game: int, drawn: Episode) -> None:
        self._following[game], self._casts[1, game] = drawn, self._cast_of(drawn)

    def _cut(self, env_steps: int, endings: np.ndarray, version: int) -> Rollout:
        """Move each game on to the episode that it is in now, and return what was played."""
        play, matchmaker, (casts, next_casts) = self.play, self._matchmaker, self._casts
        steps = env_steps // self._count + (np.arange(self._count) < env_steps % self._count)
        stretches = cutting.Stretches(endings, steps, self._history.lengths)
        games = stretches.games
        stretches.ids, stretches.seeds = self._ids[games], self._seeds[games]
        stretches.casts = casts[games, 0]
        ended = []
        for stretch in np.flatnonzero(stretches.endings).tolist():
            game = games.item(stretch)
            if self._episodes[game].max_length is None:
                ended.append((stretch, self._episodes[game]))
            self._counts[game] += 1
            drawn = self._following.pop(game, self._episodes[game])
            self._episodes[game] = episode = self._next_episode(game, drawn)
            casts[game] = next_casts[game]
            if stretch + 1 < len(games) and games[stretch + 1] == game:
                stretches.ids[stretch + 1], stretches.seeds[stretch + 1] = episode.id, episode.seed
                stretches.casts[stretch + 1] = casts[game, 0]
        self._history.add(stretches, steps)

        agent_steps: Counter[str] = Counter()
        rollout = Rollout(
            env_steps,
            {},
            {},
            cutting.records_of(play, self._game, stretches, ended),
            teams={team: tuple(policies) for team, policies in matchmaker.teams.items()},
        )
        # In an order that a resumed run has too.
        actors = [*matchmaker.learners.values(), *matchmaker.guests.values()]
        for key in sorted(play.seatings, key=lambda key: (actors.index(key[0]), key[1] or "")):
            seating = play.seatings[key]
            player = seating.player
            decisions = (stretches.casts == seating.number).sum(1) * stretches.lengths
            agent_steps += {player.name: int(decisions.sum())}
            if not player.is_guest:
                by_game = np.bincount(games, decisions, self._count).astype(np.int64)
                matchmaker.count_steps(slice(None), by_game)
            elif not self._plan.spec.shares_rows(player.slot.policy):
                continue
            if fragment := cutting.fragment_of(play, seating, stretches, self._groups, version):
                fragment = fragment if self._plan.path.device_samples else fragment.on_host()
                if player.is_guest:
                    rollout.critic_only.setdefault(player.slot.policy, []).append(fragment)
                else:
                    rollout.fragments[player.name] = fragment
        rollout.agent_steps.update(agent_steps)
        # This looks at every seat, and there is no hurry.
        if self._rollouts % _ROLLOUTS_PER_TIDYING == 0:
            matchmaker.forget_old_snapshots([*self._episodes, *self._following.values()])
            kept = {*matchmaker.learners.values(), *matchmaker.guests.values()}
            play.seatings = {key: each for key, each in play.seatings.items() if key[0] in kept}
        return rollout

    def _described(self, episode: Episode) -> tuple[Any, ...]:
        matchup = episode.matchup and dataclasses.astuple(episode.matchup)
        return matchup, list(map(self._matchmaker.describe, episode.players.values()))

    def _undescribed(self, game: int, matchup: Any, players: Iterable[Any]) -> Episode:
        cast = dict(zip(self._game.agents, map(self._matchmaker.player_of, players), strict=True))
        return Episode(game, 0, 0, matchup and Matchup(*matchup), players=cast)

    def _restore(self, saved: dict[str, Any], should_pause: Callable[[], bool]) -> bool:
        """Go on from a result of `save`, and return whether its episodes could be played again."""
        matchmaker = self._matchmaker
        matchmaker.restore_series(saved["matchmaker"])
        self._rollouts, self._counts[:] = saved["rollouts"], saved["counts"]
        drawn = [] if saved["players"] else list(map(self._draw, range(self._count)))
        drawn += [self._undescribed(game, *own) for game, own in enumerate(saved["players"] or ())]
        for each, (max_length, _) in zip(drawn, saved["episodes"], strict=True):
            each.max_length = max_length
        self._start(drawn)
        for episode, (_, lesson) in zip(self._episodes, saved["episodes"], strict=True):
            episode.lesson = lesson
        for game, own in saved["following"].items():
            self._follow_with(game, self._undescribed(game, *own))
        self._drawn_for = saved["drawn_for"]
        matchmaker.restore_generators(saved["matchmaker"])
        restore_draws(self._contexts, saved)
        if self._history.restore(saved["history"], should_pause):
            return True
        self.notes.append(
            "The games begin new episodes, as one went otherwise than before with the same actions."
        )
        self._counts += 1
        self._drawn_for = None
        matchmaker.stagger()
        return False
