"""Keeps a rollout's rows in the order of play, and sorts them into fragments at its end."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from harness.data.trajectories import Fragment, positions, take
from harness.policy.actor import Actor, BaseActor, log_probs
from harness.policy.description import GLOBAL_STATE, RNN_STATE
from harness.policy.scripted import SCRIPT
from harness.policy.tiles import TiledImages
from harness.rollout.columns import Columns
from harness.rollout.episode import Episode, Player
from harness.rollout.listener import Listener
from harness.rollout.loop import Loop
from harness.rollout.seats import IDENTITIES, Behaviour, Group
from harness.store.formats import Arrays

_OUTPUTS = ("action", "logits", "drawn")
# `earned` is the reward since the seat's previous row, and `frame` says which global state it has.
_OWN_COLUMNS = {
    "seat": np.int64,
    "tick": np.int32,
    "weight_version": np.int32,
    "earned": np.float32,
    "frame": np.int64,
}


class Cut(NamedTuple):
    """The experience of one rollout."""

    fragments: dict[BaseActor, Fragment]
    # Whether anyone acted, and then observed again or ended.
    has_samples: bool


class Sheet:
    """One behaviour's rows. Each is a seat's inputs and outputs, when it decided or was closed.

    Its arrays grow to hold a rollout, and are then only written in place.
    """

    def __init__(self) -> None:
        self.columns = Columns({name: np.zeros(0, dtype) for name, dtype in _OWN_COLUMNS.items()})
        self.count = 0
        self._states = Columns()
        self._frames = 0
        # For each sequence, in the order of closing: its seat, the number of rows by then, and
        # whether it has terminated or is open. Then its player, and in blocks its identity.
        self.closings: list[tuple[int, int, bool, bool]] = []
        self.players: list[Player] = []
        self.identities: list[np.ndarray] = []

    def extend(self, count: int) -> slice:
        """Make room for so many more rows, and return where they are."""
        self.count += count
        self.columns.reserve(self.count)
        return slice(self.count - count, self.count)

    def write_states(self, rows: slice, states: np.ndarray, places: np.ndarray) -> None:
        """Give these rows their global states, which are at `places` among `states`."""
        first, self._frames = self._frames, self._frames + len(states)
        self._states.reserve(self._frames)
        self._states.write(GLOBAL_STATE, slice(first, self._frames), states)
        self.columns["frame"][rows] = first + places

    def take(self, rows: np.ndarray, names: Sequence[str] | None = None) -> Arrays:
        """Return a copy of these rows of some columns or of all, with any global states."""
        taken = {name: self.columns[name].take(rows, 0) for name in names or self.columns}
        if self._frames:
            taken[GLOBAL_STATE] = self._states[GLOBAL_STATE].take(self.columns["frame"][rows], 0)
        return taken

    def append(self, taken: Arrays) -> None:
        """Add rows that `take` has returned."""
        rows = self.extend(len(taken["seat"]))
        for name, values in taken.items():
            if name != GLOBAL_STATE:
                self.columns.write(name, rows, values)
        if (states := taken.get(GLOBAL_STATE)) is not None:
            self.write_states(rows, states, np.arange(len(states)))

    def clear(self) -> None:
        """Forget all rows."""
        self.count = self._frames = 0
        self.closings, self.players, self.identities = [], [], []


class Table(Listener):
    """Stores the decisions of a loop's seats.

    A seat's sequence is closed by a row to bootstrap from, when its agent ends or the rollout does.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._sheets: dict[Behaviour, Sheet] = defaultdict(Sheet)
        self._dropped: list[int] = []
        # The number of updates that the acting weights have had.
        self.weight_version = 0

    def before_step(self, groups: Sequence[Group]) -> None:
        for group in groups:
            self._add(group)

    def on_leave(self, seats: Sequence[int], terminated: Sequence[bool]) -> None:
        self._bootstrap(seats, dict(zip(seats, terminated, strict=True)))

    def on_drop(self, episode: Episode) -> None:
        self._dropped.append(episode.id)
        for group in self._loop.seats.groups(tuple(episode.seats.values())):
            self._close(group, {})

    def cut(self, keeps_all: Callable[[Player], bool]) -> Cut:
        """Close every sequence, and return the experience since the last cut.

        With `keeps_all`, even a guest has a fragment, and so has an agent that has not acted yet,
        since a team's critic needs them.

        An agent may have acted and have no new observation yet, so that the reward of its last
        decision can still grow. That decision serves only for bootstrapping here, and starts the
        agent's sequence in the next fragment.
        """
        loop = self._loop
        deciding = loop.adapter.deciding(loop.count)
        self._bootstrap(deciding, None)
        closed = set(deciding)
        in_play = (each.seats[agent] for each in loop.episodes for agent in each.tracks)
        waiting = loop.seats.groups(tuple(seat for seat in in_play if seat not in closed))
        for group in waiting:
            self._close(group, None)
        carried = {group.behaviour: len(group.numbers) for group in waiting}
        fragments, has_samples = {}, False
        for behaviour, sheet in self._sheets.items():
            if not sheet.count:
                sheet.clear()
                continue
            seats, ends, terminated, is_open = np.array(sheet.closings).T
            sequences = {"terminated": terminated > 0, "is_open": is_open > 0}
            sequences |= zip(IDENTITIES[:-1], np.concatenate(sheet.identities).T, strict=False)
            rows, firsts, counts = _sorted_rows(sheet, seats, ends)
            counts[np.isin(sequences["episode_id"], self._dropped)] = 0
            has_samples |= bool((counts > 1).any())
            for actor, own in _sequences_by_actor(sheet.players, counts, keeps_all).items():
                own_rows = rows[firsts[own].repeat(counts[own]) + positions(counts[own])]
                chosen = {"length": counts[own] - 1, **take(sequences, own)}
                fragments[actor] = _fragment(behaviour, sheet, actor, own_rows, chosen)
            lasts = rows[(firsts + counts - 1)[len(counts) - carried.get(behaviour, 0) :]]
            kept = sheet.take(lasts)
            sheet.clear()
            sheet.append(kept)
        self._dropped = []
        return Cut(fragments, has_samples)

    def save(self) -> list[Arrays]:
        """Return the rows that the last cut has carried over, in a block for each behaviour."""
        return [each.take(np.arange(each.count)) for each in self._sheets.values() if each.count]

    def restore(self, rows: Arrays) -> None:
        """Take in a block from `save`, and give its seats the observations that they had last."""
        behaviour = self._loop.seats.behaviours[rows["seat"][0]]
        self._sheets[behaviour].append(rows)
        for part in behaviour.description.observations:
            behaviour.columns.write(part.name, rows["seat"], rows[part.name])

    def _add(self, group: Group) -> slice:
        """Give each seat a row, and return where those are."""
        seats, index, sheet = self._loop.seats, group.index, self._sheets[group.behaviour]
        rows, columns = sheet.extend(len(group.numbers)), sheet.columns
        for name, column in group.behaviour.columns.items():
            if name != SCRIPT:
                columns.write(name, rows, column[index])
        columns["seat"][rows] = group.array
        columns["tick"][rows] = seats.ticks[index]
        columns["weight_version"][rows] = self.weight_version
        columns["earned"][rows] = seats.earned[index]
        seats.earned[index] = 0
        if self._loop.game.global_state_shape is not None:
            games, places = group.games
            sheet.write_states(rows, self._loop.adapter.global_states(games), places)
        return rows

    def _bootstrap(self, seats: Sequence[int], terminated: dict[int, bool] | None) -> None:
        """Close these seats' sequences with a row that has their present inputs and values."""
        for group in self._loop.seats.groups(seats):
            behaviour = group.behaviour
            for actor, own in group.by_actor.items():
                if isinstance(actor, Actor) and actor.gives_values:
                    values = actor.forward(behaviour.inputs(actor, own)).values
                    behaviour.columns.write("value", own, values)
            added = self._add(group)
            columns = self._sheets[behaviour].columns
            for name in columns.keys() & _OUTPUTS:
                columns[name][added] = 0
            self._close(group, terminated)

    def _close(self, group: Group, terminated: dict[int, bool] | None) -> None:
        """End these seats' sequences at their latest rows. Without `terminated`, they play on."""
        seats, sheet = self._loop.seats, self._sheets[group.behaviour]
        flags, is_open = terminated or {}, terminated is None
        sheet.closings += [(s, sheet.count, flags.get(s, False), is_open) for s in group.numbers]
        sheet.identities.append(seats.identities[group.array])
        sheet.players += [seats.players[seat] for seat in group.numbers]


def _sorted_rows(
    sheet: Sheet, seats: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sheet's rows by seat, and each sequence's first place and count among those.

    A sequence has those of its seat's rows that lie before its end, and in no earlier sequence.
    """
    span = sheet.count + 1
    keys = np.sort(sheet.columns["seat"][: sheet.count] * span + np.arange(sheet.count))
    order = np.argsort(seats * span + ends, kind="stable")
    stops = np.searchsorted(keys, seats * span + ends)
    counts = np.empty_like(stops)
    counts[order] = np.diff(stops[order], prepend=0)
    return keys % span, stops - counts, counts


def _sequences_by_actor(
    players: Sequence[Player], counts: np.ndarray, keeps_all: Callable[[Player], bool]
) -> dict[BaseActor, np.ndarray]:
    """Return the sequences that go into each actor's fragment, given their numbers of rows."""
    fewest: dict[BaseActor, float] = {}
    chosen = defaultdict(list)
    for sequence, (player, count) in enumerate(zip(players, counts.tolist(), strict=True)):
        if player.actor not in fewest:
            fewest[player.actor] = 1 if keeps_all(player) else np.inf if player.is_guest else 2
        if count >= fewest[player.actor]:
            chosen[player.actor].append(sequence)
    return {actor: np.array(own) for actor, own in chosen.items()}


def _fragment(
    behaviour: Behaviour, sheet: Sheet, actor: BaseActor, rows: np.ndarray, sequences: Arrays
) -> Fragment:
    """Return the fragment of an actor's `sequences`, which have these rows of the sheet."""
    # An actor may have had no turn yet, but only bootstrap rows.
    further = ["value"] * actor.gives_values + ["drawn"] * (
        "drawn" in sheet.columns and actor.is_squashed
    )
    names = [*actor.input_names, "action", "logits", "tick", "weight_version", "earned", *further]
    steps = sheet.take(rows, names)
    inputs: dict[str, Any] = {name: steps.pop(name) for name in actor.input_names}
    for name, tiles in behaviour.tiles.items():
        inputs[name] = TiledImages(inputs[name], tiles()).compacted()
    row_counts = sequences["length"] + 1
    steps["reward"] = np.roll(steps.pop("earned"), -1)
    steps["reward"][row_counts.cumsum() - 1] = 0
    steps["log_prob"] = log_probs(actor, steps["logits"], steps.pop("drawn", steps["action"]))
    chunk_length = actor.description.network.sequence_length
    memories = None
    if actor.rnn_state_size:
        firsts = rows[positions(row_counts) % chunk_length == 0]
        memories = sheet.columns[RNN_STATE][firsts, : actor.rnn_state_size]
    return Fragment(inputs, steps, sequences, memories, chunk_length)
