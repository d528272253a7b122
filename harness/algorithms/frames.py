"""Arranges the rows of several fragments by the env step at which they were observed."""

from collections.abc import Sequence

import numpy as np

from harness.data.trajectories import Fragment, labels

# Stands in a table of rows where an agent has none.
NOBODY = -1


class Frames:
    """A table with a line for each frame, which is one episode at one tick, in time order.

    Rows are numbered through the fragments, one after another. Each declared agent has the column
    of its index. An episode's other agents follow, in the order in which they joined.
    """

    def __init__(self, fragments: Sequence[Fragment], agents: int, by_team: bool = False) -> None:
        """With `by_team`, each team has frames of its own."""

        def column(key: str) -> np.ndarray:
            return np.concatenate([fragment.by_row(key) for fragment in fragments])

        # [fragments + 1]: the number of each one's first row.
        self.starts = np.cumsum([0, *(fragment.row_counts.sum() for fragment in fragments)])
        self.is_decision = np.concatenate([fragment.is_decision() for fragment in fragments])
        self.is_terminal = column("terminated") & ~self.is_decision
        episodes = column("episode_id")
        ticks = np.concatenate([fragment.steps["tick"] for fragment in fragments])
        series = labels(episodes, column("group")) if by_team else labels(episodes)
        # [rows]
        self.frame_of = labels(series, ticks)
        self.column_of = _columns(series, column("agent"), column("track"), agents)
        count = self.frame_of.max() + 1
        # [frames, columns]. Where one rollout ends and the next begins, the decision counts.
        self.rows = np.full((count, max(agents, self.column_of.max() + 1)), NOBODY)
        for rows in map(np.flatnonzero, (~self.is_decision, self.is_decision)):
            self.rows[self.frame_of[rows], self.column_of[rows]] = rows
        # [frames]: a number that the frames of one episode, or of one team in it, share.
        self.series = np.empty(count, np.int64)
        self.series[self.frame_of] = series
        self._keys = np.empty((2, count), np.int64)
        self._keys[:, self.frame_of] = episodes, ticks

    def find(self, episodes: np.ndarray, ticks: np.ndarray) -> np.ndarray:
        """Return the frame for each episode's id and tick. It must exist, and not be by team."""
        count = len(self.series)
        return labels(*np.concatenate([self._keys, [episodes, ticks]], axis=1))[count:]

    def rows_after(self, frames: np.ndarray) -> np.ndarray:
        """Return the `rows` of the frames that follow these. After a series' last is nobody."""
        later = np.minimum(frames + 1, len(self.series) - 1)
        goes_on = (later > frames) & (self.series[later] == self.series[frames])
        return np.where(goes_on[:, None], self.rows[later], NOBODY)


def _columns(series: np.ndarray, agent: np.ndarray, track: np.ndarray, agents: int) -> np.ndarray:
    columns = agent.astype(np.int64)
    if len(others := np.flatnonzero(agent >= agents)):
        numbers = labels(series[others], track[others])
        firsts = np.full(series.max() + 1, len(others))
        np.minimum.at(firsts, series[others], numbers)
        columns[others] = agents + numbers - firsts[series[others]]
    return columns
