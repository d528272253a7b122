"""Plays batches of a match's episodes on a GPU, in place of a `MatchPlay`."""

from collections.abc import Iterator

import numpy as np
import torch

from envs.errors import EnvSetupError
from envs.references import extend_search_path
from envs.seeding import derive_seed
from harness.evaluation.casting import MatchCasting
from harness.evaluation.playing import game_of
from harness.evaluation.records import Match, Reply
from harness.metrics.env_settings import EnvSettings
from harness.metrics.records import EpisodeRecord
from harness.planning import devices
from harness.rollout.adapters.kind import kind_of
from harness.rollout.device import cutting
from harness.rollout.device.play import Play
from harness.rollout.episode import Episode
from harness.rollout.stage import slot_of

# The host looks for episodes that have ended after so many steps.
_STEPS = 32


class DeviceMatchPlay:
    """Each game plays one episode, with the seed and the players that it has on a CPU."""

    def __init__(self, match: Match) -> None:
        for side in match.sides:
            extend_search_path(side.plan.search_path)
        self.notes: list[str] = []
        self._match, self._game = match, game_of(match)
        self._casting = MatchCasting(match, self._game, self.notes.append, devices.GPU)

    def begin(self, batch: range) -> None:
        """Get ready to play the episodes with these numbers."""
        self._casting.begin(batch)
        self._episodes = list(map(self._draw, range(len(batch))))
        # By game.
        self._records: dict[int, EpisodeRecord] = {}

    def steps(self) -> Iterator[None]:
        """Play the batch until it is done. Yield every few steps."""
        play, episodes = self._started(), self._episodes
        count, seed = len(episodes), derive_seed(self._casting.seeds[0], "noise")
        casts = np.array([[play.cast_of(each.players.values()) for each in episodes]] * 2)
        generator = torch.Generator(play.device).manual_seed(seed)
        lengths = np.zeros(count, np.int64)
        while len(self._records) < count:
            yield
            play.begin(_STEPS, casts, EnvSettings())
            for _ in range(_STEPS):
                play.step(count, generator)
            self._record(play, cutting.Stretches(play.finish(), np.full(count, _STEPS), lengths))
            play.make_room()
            lengths += _STEPS

    def reply(self) -> Reply:
        """Return what has happened since the last reply."""
        notes, self.notes[:] = tuple(self.notes), []
        if len(self._records) < len(self._episodes):
            return Reply(len(self._records), notes)
        records = [self._records[game] for game in sorted(self._records)]
        return Reply(len(records), notes, records=records)

    def close(self) -> None:
        """Do nothing, as the games last only as long as `steps`."""

    def _draw(self, game: int) -> Episode:
        episode, agents = self._casting.new_episode(game), self._game.agents
        assert episode is not None
        players = self._casting.cast(episode, [slot_of(self._game, a) for a in agents], True)
        episode.players = dict(zip(agents, players, strict=True))
        return episode

    def _started(self) -> Play:
        """Return the games at their starts, with each actor and bot in just its own seats."""
        match, episodes, kind = self._match, self._episodes, kind_of(self._game.env)
        try:
            games = kind.make_device_games(len(episodes), torch.device(devices.GPU))
            bots = kind.make_device_bots(match.bots, games) if match.bots else {}
        except EnvSetupError as error:
            raise EnvSetupError(f"{error} For an evaluation, leave out --num-gpus.") from None
        descriptions = match.networks or match.plan.descriptions
        play = Play(match.plan, games, self.notes, descriptions, bots, self._game.uses_tiles)
        seated = [pair for each in episodes for pair in each.players.items()]
        agents = np.array([each.actor.index_of(each.plays_as or agent) for agent, each in seated])
        for key, player in {(each.actor, each.bot): each for _, each in seated}.items():
            play.seat(player, np.array([(p.actor, p.bot) == key for _, p in seated]), agents)
        games.reset(0, firsts=[each.seed for each in episodes])
        play.start([each.max_length for each in episodes])
        return play

    def _record(self, play: Play, stretches: cutting.Stretches) -> None:
        """Keep the record of each game whose first episode has ended."""
        ended: dict[int, tuple[int, Episode]] = {}
        for stretch in np.flatnonzero(stretches.endings).tolist():
            if (game := stretches.games.item(stretch)) not in self._records:
                ended.setdefault(game, (stretch, self._episodes[game]))
        for record in cutting.records_of(play, self._game, stretches, list(ended.values())):
            game = (record.pop("env_steps") - 1) % len(self._episodes)
            if record["truncated"] and record["length"] < play.games.substrate.max_steps:
                record["truncated"], record["cut_short"] = False, True
                record["social"].pop("peace", None)
            self._records[game] = record
