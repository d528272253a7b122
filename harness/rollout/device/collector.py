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
from harness.policy.actor import MEMBER, BaseActor
from harness.policy.network import PolicyNetwork
from harness.rollout.adapters.kind import kind_of
from harness.rollout.device import cutting
from harness.rollout.device.history import History
from harness.rollout.device.play import NO_LIMIT, Play
from harness.rollout.episode import Episode, Matchup, Player
from harness.rollout.failures import reporting
from harness.rollout.game import Game
from harness.rollout.matchmaking import Matchmaker
from harness.rollout.resuming import restore_draws, save_draws
from harness.rollout.stage import slot_of


class DeviceCollector:
    """It has the methods of a `Collector`, and waits for the device only after a rollout.

    So who plays next in each game is drawn before a rollout, and any episodes that the game begins
    within it have those players. Game g of N plays the episodes g, g + N and so on of its seed.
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
        self._draws_players = bool(plan.spec.population or plan.spec.self_play or plan.pools)
        self.faults: list[Fault] = []
        self.notes: list[str] = []
        self.missing_policies = self._matchmaker.missing_policies
        self.play = Play(plan, kind_of(game.env).make_device_games(count, device), self.notes)
        self._history = History(count, len(game.agents))
        self._rollouts = 0
        # By game: its episode, how many it has had before, and that episode's id, seed and actors.
        self._episodes: list[Episode] = []
        self._counts = np.zeros(count, np.int64)
        self._ids, self._seeds = np.zeros((2, count), np.int64)
        self._casts = np.zeros((count, len(game.agents)), np.int64)
        # For each actor that has a seating: a player that it is.
        self._players: dict[BaseActor, Player] = {}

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
            following = self._begin_rollout(-(-env_steps // count), orders)
            seed = derive_seed(self._seed, "noise", self._rollouts)
            generator, taken = torch.Generator(play.device).manual_seed(seed), 0
            self._rollouts += 1
            with stopwatch.timing("simulator"):
                while taken < env_steps and not should_pause():
                    play.step(games := min(count, env_steps - taken), generator)
                    taken += games
                play.games.check()
            rollout = Rollout(0, {}, {}, [], has_samples=False)
            if taken:
                rollout = self._cut(taken, following, orders.version)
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
            "history": self._history.save(self.play),
            "matchmaker": self._matchmaker.save(),
            **save_draws(self._contexts, self._plan.spec),
        }

    def build_ahead(self) -> float:
        """Return 0, as the device starts its own episodes."""
        return 0.0

    def close(self) -> None:
        """Free the device's memory."""
        vars(self).pop("play", None)

    def _draw(self, game: int) -> Episode:
        """Return an episode that has only its players, its matchup and any limit."""
        episode = self._matchmaker.new_episode(game)
        players = self._matchmaker.cast(episode, self._slots, True)
        episode.players = dict(zip(self._game.agents, players, strict=True))
        return episode

    def _cast_of(self, episode: Episode) -> list[int]:
        """Return the numbers of an episode's actors, and give new ones a seating."""
        for player in episode.players.values():
            self._players.setdefault(player.actor, player)
        return [self.play.seat(each.actor, each.slot.policy) for each in episode.players.values()]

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
            self._casts[game] = self._cast_of(each)
        play.limits[:] = play.tensor(np.array([e.max_length or NO_LIMIT for e in self._episodes]))
        play.games.reset(self._seed, self._counts.tolist())
        play.look(torch.ones(play.seats, dtype=torch.bool, device=play.device))

    def _begin_rollout(self, steps: int, orders: Orders) -> tuple[list[Episode], np.ndarray]:
        """Prepare the device, and return who plays next in each game, also as actors' numbers."""
        following, casts = self._episodes, self._casts
        if self._draws_players:
            following = list(map(self._draw, range(self._count)))
            casts = np.array(list(map(self._cast_of, following)))
        both = np.stack([self._casts, casts])
        present = set(np.flatnonzero(np.bincount(both.ravel())).tolist())
        policies = {
            actor: self._players[actor].slot.policy
            for actor, seating in self.play.seatings.items()
            if seating.number in present
        }
        self.play.begin(steps, both, policies, orders.env_settings)
        if MEMBER in self.play.inputs:
            players = (each.players.values() for each in [*self._episodes, *following])
            members = [player.member_index for own in players for player in own]
            self.play.choose_members(np.reshape(members, both.shape))
        return following, casts

    def _cut(
        self, env_steps: int, following: tuple[list[Episode], np.ndarray], version: int
    ) -> Rollout:
        """Move each game on to the episode that it is in now, and return what was played."""
        play, matchmaker, (drawn, casts) = self.play, self._matchmaker, following
        steps = env_steps // self._count + (np.arange(self._count) < env_steps % self._count)
        endings = play.by_step["ending"][: play.steps].cpu().numpy()
        stretches = cutting.Stretches(endings, steps, self._history.lengths)
        games = stretches.games
        stretches.ids, stretches.seeds = self._ids[games], self._seeds[games]
        stretches.casts = self._casts[games]
        ended = []
        for stretch in np.flatnonzero(stretches.endings).tolist():
            game = games.item(stretch)
            if self._episodes[game].max_length is None:
                ended.append((stretch, self._episodes[game]))
            self._counts[game] += 1
            self._episodes[game] = episode = self._next_episode(game, drawn[game])
            self._casts[game] = casts[game]
            if stretch + 1 < len(games) and games[stretch + 1] == game:
                stretches.ids[stretch + 1], stretches.seeds[stretch + 1] = episode.id, episode.seed
                stretches.casts[stretch + 1] = casts[game]
        self._history.add(play, stretches, steps)

        agent_steps: Counter[str] = Counter()
        rollout = Rollout(
            env_steps,
            {},
            {},
            cutting.records_of(play, self._game, stretches, ended),
            teams={team: tuple(policies) for team, policies in matchmaker.teams.items()},
        )
        for actor in [*matchmaker.learners.values(), *matchmaker.guests.values()]:
            if (seating := play.seatings.get(actor)) is None:
                continue
            player = self._players[actor]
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
        matchmaker.forget_old_snapshots(self._episodes)
        for actor in self._players.keys() - {
            *matchmaker.learners.values(),
            *matchmaker.guests.values(),
        }:
            del self._players[actor], play.seatings[actor]
        return rollout

    def _described(self, episode: Episode) -> tuple[Any, ...]:
        matchup = episode.matchup and dataclasses.astuple(episode.matchup)
        return matchup, list(map(self._matchmaker.describe, episode.players.values()))

    def _restore(self, saved: dict[str, Any], should_pause: Callable[[], bool]) -> bool:
        """Go on from a result of `save`, and return whether its episodes could be played again."""
        matchmaker = self._matchmaker
        matchmaker.restore_series(saved["matchmaker"])
        self._rollouts, self._counts[:] = saved["rollouts"], saved["counts"]
        drawn = [] if saved["players"] else list(map(self._draw, range(self._count)))
        for game, (matchup, players) in enumerate(saved["players"] or ()):
            cast = dict(zip(self._game.agents, map(matchmaker.player_of, players), strict=True))
            drawn.append(Episode(game, 0, 0, matchup and Matchup(*matchup), players=cast))
        for each, (max_length, _) in zip(drawn, saved["episodes"], strict=True):
            each.max_length = max_length
        self._start(drawn)
        for episode, (_, lesson) in zip(self._episodes, saved["episodes"], strict=True):
            episode.lesson = lesson
        matchmaker.restore_generators(saved["matchmaker"])
        restore_draws(self._contexts, saved)
        if self._history.restore(self.play, saved["history"], should_pause):
            return True
        self.notes.append(
            "The games begin new episodes, as one went otherwise than before with the same actions."
        )
        self._counts += 1
        matchmaker.stagger()
        return False
