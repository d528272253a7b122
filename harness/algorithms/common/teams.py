"""Finds the rows of an update's fragments that one team observed at one time."""

from collections.abc import Sequence

import numpy as np

from harness.algorithms.frames import NOBODY
from harness.data.trajectories import Fragment, concatenate


class TeamIndex:
    """For each row of some fragments, the rows of the agent's teammates at that time.

    Rows are numbered through the fragments, one after another, and so are sequences. An agent's
    row is current from its tick until that agent's next row. Its last row is current only at its
    own tick, unless the agent plays on. So agents may join, leave and decide at any rate.
    """

    def __init__(self, fragments: Sequence[Fragment]) -> None:
        sequences = concatenate([fragment.sequences for fragment in fragments])
        ticks = np.concatenate([fragment.steps["tick"] for fragment in fragments])
        ends = (sequences["length"] + 1).cumsum()
        starts = ends - sequences["length"] - 1
        # By episode and team, then by agent: its sequences, which lie in time order.
        groups: dict[tuple[int, int], dict[int, list[int]]] = {}
        columns = (sequences[key].tolist() for key in ("episode_id", "group", "track"))
        keys = zip(*columns, strict=True)
        for index, (episode, group, track) in enumerate(keys):
            groups.setdefault((episode, group), {}).setdefault(track, []).append(index)
        tables = []
        for members in groups.values():
            member_rows = [
                np.concatenate([np.arange(starts[i], ends[i]) for i in each])
                for each in members.values()
            ]
            plays_on = [sequences["is_open"][each[-1]] for each in members.values()]
            tables.append(_current_rows(member_rows, plays_on, ticks))
        # [rows, the largest team]: each row's whole team, itself included, padded with `NOBODY`.
        self.teammate_rows = np.full(
            (len(ticks), max(table.shape[1] for _, table in tables)), NOBODY
        )
        for rows, table in tables:
            self.teammate_rows[rows, : table.shape[1]] = table
        # [rows]: a number that the rows of one team at one time share.
        self.timestep_ids = self.teammate_rows[:, 0]

        # The sequences that terminated while others played on, and those others' rows.
        # [rows + 1]: true for an agent's row after its termination, and for `NOBODY`.
        is_over = self.is_over = np.zeros(len(ticks) + 1, bool)
        is_over[ends[sequences["terminated"]] - 1] = is_over[NOBODY] = True
        ended = np.flatnonzero(sequences["terminated"])
        others = self.teammate_rows[ends[ended] - 1]
        is_survived = ~is_over[others].all(1)
        self.early_terminated = ended[is_survived]
        self._survivors = np.where(is_over[others], NOBODY, others)[is_survived]

    def posthumous_values(self, values: np.ndarray) -> np.ndarray:
        """Return for each of `early_terminated` the mean of `values` [rows] over its survivors."""
        present = self._survivors != NOBODY
        return (values[self._survivors] * present).sum(1) / present.sum(1)


def _current_rows(
    members: Sequence[np.ndarray], plays_on: Sequence[bool], ticks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return one team's rows [n], and for each the members' rows that are current [n, members]."""
    rows = np.concatenate(members)
    now = ticks[rows]
    table = np.empty((len(rows), len(members)), int)
    for column, (own, stays) in enumerate(zip(members, plays_on, strict=True)):
        latest = np.searchsorted(ticks[own], now, side="right") - 1
        is_there = (latest >= 0) & (stays | (now <= ticks[own[-1]]))
        table[:, column] = np.where(is_there, own[latest], NOBODY)
    # Those who are there come first, so that a team with many lives needs few columns.
    table = -np.sort(-table, axis=1)
    return rows, table[:, : (table != NOBODY).sum(1).max()]
