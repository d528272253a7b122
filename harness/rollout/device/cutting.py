"""Cuts a rollout that lies on the device into fragments, and makes its episodes' records."""

from collections.abc import Sequence

import numpy as np
import torch

from harness.data.trajectories import Fragment
from harness.metrics.records import EpisodeRecord
from harness.policy.description import RNN_STATE
from harness.policy.distributions.torch_form import HybridDistribution
from harness.policy.tiles import TiledImages
from harness.rollout.device.play import TERMINATED, TOTALS, TRUNCATED, Play, Seating
from harness.rollout.episode import Episode
from harness.rollout.episode_record import episode_record
from harness.rollout.game import Game
from harness.rollout.seats import IDENTITIES, Seats


class Stretches:
    """A rollout's parts, each the steps of one episode, by game and then by time.

    All arrays are [stretches, ...]. The caller fills in those that say whose episode each is.
    """

    ids: np.ndarray
    seeds: np.ndarray
    # [stretches, players]: the actors' numbers.
    casts: np.ndarray

    def __init__(self, endings: np.ndarray, steps: np.ndarray, lengths: np.ndarray) -> None:
        """`endings` are [steps, games]. Each game took so many `steps`, from these `lengths`."""
        is_last = (endings.T > 0) | (np.arange(len(endings)) == steps[:, None] - 1)
        self.games, self.lasts = np.nonzero(is_last)
        self.endings = endings[self.lasts, self.games]
        goes_on = np.diff(self.games, prepend=-1) > 0
        self.firsts = np.where(goes_on, 0, np.roll(self.lasts, 1) + 1)
        self.lengths = self.lasts + 1 - self.firsts
        # The episode's length before it.
        self.ticks = np.where(goes_on, lengths[self.games], 0)


@torch.no_grad()
def fragment_of(
    play: Play, seating: Seating, stretches: Stretches, groups: np.ndarray, version: int
) -> Fragment | None:
    """Return an actor's experience, if it has any. `groups` are those of the players.

    The host works only by sequence. Of the rows, it gets the rewards and the ticks.
    """
    actor, columns = seating.actor, play.rows
    own, players = np.nonzero(stretches.casts == seating.number)
    if not len(own):
        return None
    counts = stretches.lengths[own] + 1
    total, lasts = int(counts.sum()), counts.cumsum() - 1
    starts = (2 * stretches.firsts[own] * play.games.count + stretches.games[own]) * play.players
    by_sequence = np.stack([counts, lasts, starts + players, stretches.ticks[own]])
    sizes, ends, first_rows, first_ticks = play.tensor(by_sequence)
    sequence = torch.repeat_interleave(sizes, output_size=total)
    times = torch.arange(total, device=play.device) - (ends + 1 - sizes)[sequence]
    rows = first_rows[sequence] + 2 * play.seats * times
    rows[ends] -= play.seats
    seats = rows % play.seats

    steps = {name: columns[name][rows] for name in ("action", "logits")}
    steps["log_prob"] = HybridDistribution(steps["logits"], actor.codec).logp(steps["action"])
    if actor.gives_values:
        steps["value"] = columns["value"][rows]
        steps["value"][ends] = seating.outputs(columns, rows[ends], seats[ends]).values
    steps["reward"] = columns["reward"][rows].float().cpu().numpy()
    steps["tick"] = (first_ticks[sequence] + times).int().cpu().numpy()
    steps["weight_version"] = np.full(total, version, np.int32)
    sequences = {
        "length": counts - 1,
        "terminated": stretches.endings[own] == TERMINATED,
        "is_open": stretches.endings[own] == 0,
        "track": players,
        "episode": stretches.seeds[own],
        "episode_id": stretches.ids[own],
        "agent": seating.agents[: play.players].cpu().numpy()[players],
        "group": groups[players],
    }
    chunk_length, memories = actor.description.network.sequence_length, None
    if size := actor.rnn_state_size:
        memories = columns[RNN_STATE][rows[times % chunk_length == 0], :size]
    inputs: dict = {
        name: each.compacted() if isinstance(each, TiledImages) else each
        for name, each in seating.inputs(columns, rows, seats).items()
    }
    return Fragment(inputs, steps, sequences, memories, chunk_length)


def groups_in(episode: Episode, game: Game) -> np.ndarray:
    """Return the group that a central critic sees each of an episode's players in."""
    seats = Seats(game.teams, ())
    copy = Episode(episode.game, episode.id, episode.seed, episode.matchup)
    for agent, player in episode.players.items():
        seats.add(copy, agent, player)
        seats.join(copy, agent)
    return seats.identities[:, IDENTITIES.index("group")]


def records_of(
    play: Play, game: Game, stretches: Stretches, ended: Sequence[tuple[int, Episode]]
) -> list[EpisodeRecord]:
    """Return the records of the episodes that have ended, each with one of the stretches.

    Their totals come to the host together.
    """
    if not ended:
        return []
    own = np.array([stretch for stretch, _ in ended])
    steps, games = play.tensor(stretches.lasts[own]), play.tensor(stretches.games[own])
    by_game = play.by_step["totals"].unflatten(2, (-1, play.players))
    totals = by_game[steps, :, games].transpose(0, 1).flatten(1).cpu().numpy()
    lengths = (stretches.ticks + stretches.lengths)[own]

    seats = Seats(game.teams, game.event_names)
    vars(seats).update(zip(TOTALS, totals, strict=False))
    seats.event_totals = totals[len(TOTALS) :].T
    seats.has_event = np.zeros(seats.event_totals.shape, bool)
    seats.decisions = lengths.repeat(play.players)
    seats.players = [player for _, episode in ended for player in episode.players.values()]
    if play.games.reports_absence:
        absences = play.by_step["absences"][steps, games].flatten().tolist()
        seats.steps_out_of_play = dict(enumerate(absences))

    records: list[EpisodeRecord] = []
    # As if the games had taken their steps in turn.
    times = (stretches.lasts * play.games.count + stretches.games + 1)[own]
    for place in times.argsort().tolist():
        stretch, episode = ended[place]
        episode.length = lengths.item(place)
        episode.truncated = stretches.endings.item(stretch) == TRUNCATED
        episode.seats = {a: s for s, a in enumerate(episode.players, place * play.players)}
        records.append({"env_steps": times.item(place), **episode_record(episode, seats, game)})
    return records
