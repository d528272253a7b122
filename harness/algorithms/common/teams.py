"""Which rows of an update's fragments were seen by one group at one time."""

from collections.abc import Sequence

import numpy as np

from harness.data.trajectories import Fragment, concatenate

NOBODY = -1


class TeamIndex:
    """Rows are numbered through the fragments, one after another, and so are sequences.

    A member's row is in force from its tick until that member's next. Its last row holds only at
    its own tick, unless the member plays on. So members may join, leave and decide at any rate.
    """

    def __init__(self, fragments: Sequence[Fragment]) -> None:
        sequences = concatenate([fragment.sequences for fragment in fragments])
        ticks = np.concatenate([fragment.steps["tick"] for fragment in fragments])
        ends = (sequences["length"] + 1).cumsum()
        starts = ends - sequences["length"] - 1
        # By group, then by member: its sequences, which lie in time order.
        groups: dict[tuple[int, int], dict[int, list[int]]] = {}
        keys = zip(*(sequences[key].tolist() for key in ("episode", "group", "track")), strict=True)
        for index, (episode, group, track) in enumerate(keys):
            groups.setdefault((episode, group), {}).setdefault(track, []).append(index)
        tables = []
        for members in groups.values():
            own = [
                np.concatenate([np.arange(starts[i], ends[i]) for i in each])
                for each in members.values()
            ]
            stay = [sequences["is_open"][each[-1]] for each in members.values()]
            tables.append(_rows_in_force(own, stay, ticks))
        # [rows, the largest group]: for each row, its whole group's, its own among them.
        self.teammate_rows = np.full(
            (len(ticks), max(table.shape[1] for _, table in tables)), NOBODY
        )
        for rows, table in tables:
            self.teammate_rows[rows, : table.shape[1]] = table
        # By row: a number that the rows of one group at one time share.
        self.timestep_ids = self.teammate_rows[:, 0]

        # The sequences that terminated while others played on, and those others' rows.
        is_over = np.zeros(len(ticks) + 1, bool)
        is_over[ends[sequences["terminated"]] - 1] = is_over[NOBODY] = True
        ended = np.flatnonzero(sequences["terminated"])
        others = self.teammate_rows[ends[ended] - 1]
        is_survived = ~is_over[others].all(1)
        self.early_terminated = ended[is_survived]
        self._survivors = np.where(is_over[others], NOBODY, others)[is_survived]

    def posthumous_values(self, values: np.ndarray) -> np.ndarray:
        """For each of `leavers`: the mean of these values over those that it leaves behind."""
        present = self._survivors != NOBODY
        return (values[self._survivors] * present).sum(1) / present.sum(1)


def _rows_in_force(
    members: Sequence[np.ndarray], plays_on: Sequence[bool], ticks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    rows = np.concatenate(members)
    now, table = ticks[rows], np.empty((len(rows), len(members)), int)
    for column, (own, stays) in enumerate(zip(members, plays_on, strict=True)):
        latest = np.searchsorted(ticks[own], now, side="right") - 1
        is_there = (latest >= 0) & (stays | (now <= ticks[own[-1]]))
        table[:, column] = np.where(is_there, own[latest], NOBODY)
    # Those who are there come first, so that a group with many lives needs few columns.
    table = -np.sort(-table, axis=1)
    return rows, table[:, : (table != NOBODY).sum(1).max()]
