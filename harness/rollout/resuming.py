"""A loop's episodes in progress as plain data, from which a resumed run goes on with them."""

import dataclasses
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from harness.data.context import Contexts
from harness.policy.description import PREVIOUS_ACTION, PREVIOUS_REWARD, RNN_STATE
from harness.rollout.episode import Episode, Matchup
from harness.rollout.listener import Listener
from harness.rollout.loop import Loop
from harness.rollout.matchmaking import Matchmaker
from harness.rollout.seats import Group
from harness.rollout.table import Table
from harness.spec.model import Spec

_IDENTITY = ("game", "id", "seed", "max_length", "lesson", "parameters")
_TOTALS = ("returns", "shaped_returns", "gains", "gain_times", "decisions", "earned")


def save_play(loop: Loop, table: Table, matchmaker: Matchmaker) -> dict[str, Any] | None:
    """Return what is in play just after the table's cut, or None if the games cannot be saved.

    Seats are numbered from 0 here, in the order of the episodes and of their players.
    """
    if (games := loop.adapter.save()) is None:
        return None
    seats = loop.seats
    numbers = _seats_of(loop.episodes)
    places = np.zeros(len(seats.players), np.int64)
    places[numbers] = np.arange(len(numbers))
    memories = []
    for group in seats.groups(tuple(numbers.tolist())):
        columns = group.behaviour.columns
        names = [name for name in (RNN_STATE, PREVIOUS_ACTION, PREVIOUS_REWARD) if name in columns]
        memories.append(
            {"seat": places[group.array], **{n: columns[n][group.array] for n in names}}
        )
    return {
        "games": games,
        "episodes": [
            {
                **{name: getattr(episode, name) for name in _IDENTITY},
                "matchup": episode.matchup and dataclasses.astuple(episode.matchup),
                "players": {a: matchmaker.describe(each) for a, each in episode.players.items()},
            }
            for episode in loop.episodes
        ],
        "totals": {name: getattr(seats, name)[numbers] for name in _TOTALS},
        "events": {
            name: (seats.event_totals[numbers, column], seats.has_event[numbers, column])
            for column, name in enumerate(seats.event_names)
        },
        "absences": {places.item(seat): each for seat, each in seats.steps_out_of_play.items()},
        "traces": {memory: sums[numbers] for memory, sums in seats.traces.items()},
        "memories": memories,
        "rows": [{**rows, "seat": places[rows["seat"]]} for rows in table.save()],
    }


def restore_play(
    loop: Loop, table: Table, matchmaker: Matchmaker, saved: dict[str, Any]
) -> Iterator[None]:
    """Go on from a result of `save_play`, and yield often. The table must not be listening.

    Raise `ValueError` if a game that is played again goes otherwise than it did.
    """
    episodes = [
        Episode(
            **{name: each[name] for name in _IDENTITY},
            matchup=each["matchup"] and Matchup(*each["matchup"]),
            players={a: matchmaker.player_of(own) for a, own in each["players"].items()},
        )
        for each in saved["episodes"]
    ]
    replay = _Replay()
    loop.listeners.append(replay)
    try:
        for actions in loop.adapter.restore(saved["games"], {e.game: e for e in episodes}):
            if actions is None:
                loop.settle()
            else:
                replay.actions = actions
                loop.step(with_networks=False)
            yield
    finally:
        loop.listeners.remove(replay)
    seats, numbers = loop.seats, _seats_of(episodes)
    for name, totals in saved["totals"].items():
        getattr(seats, name)[numbers] = totals
    for name, (totals, are_named) in saved["events"].items():
        column = seats.event_column(name)
        seats.event_totals[numbers, column], seats.has_event[numbers, column] = totals, are_named
    seats.steps_out_of_play = {numbers.item(at): each for at, each in saved["absences"].items()}
    seats.traces = {memory: np.zeros(len(seats.players)) for memory in saved["traces"]}
    for memory, sums in saved["traces"].items():
        seats.traces[memory][numbers] = sums
    for block in saved["memories"]:
        own = numbers[block.pop("seat")]
        for name, values in block.items():
            seats.behaviours[own[0]].columns.write(name, own, values)
    for rows in saved["rows"]:
        table.restore({**rows, "seat": numbers[rows["seat"]]})


def save_draws(contexts: Contexts, spec: Spec) -> dict[str, Any]:
    """Return the generators that users' code draws from. Nothing else uses the global ones."""
    shared = (random.getstate(), np.random.get_state()) if spec.runner_code() else None
    return {"contexts": contexts.generators(), "globals": shared}


def restore_draws(contexts: Contexts, saved: dict[str, Any]) -> None:
    """Undo `save_draws`."""
    contexts.restore_generators(saved["contexts"])
    if saved["globals"]:
        random.setstate(saved["globals"][0])
        np.random.set_state(saved["globals"][1])


class _Replay(Listener):
    """Has the seats take the actions that they took before."""

    # [seats, width]
    actions: np.ndarray

    def before_step(self, groups: Sequence[Group]) -> None:
        for group in groups:
            group.behaviour.columns["action"][group.index] = self.actions[group.index]
            group.behaviour.columns["logits"][group.index] = np.nan  # They were not saved.


def _seats_of(episodes: Sequence[Episode]) -> np.ndarray:
    return np.array([seat for each in episodes for seat in each.seats.values()], np.int64)
