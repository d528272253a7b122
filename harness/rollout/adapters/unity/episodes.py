"""Sorts a scene's entries into episodes. An episode is one agent's life, or one group's."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from envs.unity.scene import Entry
from harness.rollout.adapters.unity.names import GROUP_REWARD
from harness.rollout.episode import Episode

# A group that never empties must still have episodes that end.
MOST_MEMBERS = 256


@dataclass
class _Group:
    episode: Episode
    unity_ids: set[int] = field(default_factory=set)


class EpisodeTracker:
    """A group's episode lasts until its last member has ended, and newcomers join it.

    Unity sends no signal for a group's end. So a member that ends and comes back while the others
    play on is taken to begin the group's next episode, which later newcomers then join.
    """

    def __init__(self) -> None:
        # In the order in which they began.
        self.episodes: dict[Episode, int] = {}
        self._episode_of: dict[str, Episode] = {}
        self._groups: dict[int, _Group] = {}

    def sort(
        self, entries: Sequence[Entry], new_episode: Callable[[], Episode]
    ) -> dict[Episode, list[Entry]]:
        sorted_entries: dict[Episode, list[Entry]] = {}
        newcomers, leaving = [], Counter[Episode]()
        for entry in entries:
            if (episode := self._episode_of.get(entry.agent)) is None:
                newcomers.append(entry)
                continue
            sorted_entries.setdefault(episode, []).append(entry)
            if entry.done:
                del self._episode_of[entry.agent]
                leaving[episode] += 1
        for episode, count in leaving.items():
            if count == len(episode.trajectories):
                number = self.episodes.pop(episode)
                if number in self._groups and self._groups[number].episode is episode:
                    del self._groups[number]
        for entry in newcomers:
            episode = self._episode_of[entry.agent] = self._place(entry, new_episode)
            sorted_entries.setdefault(episode, []).append(entry)
        return sorted_entries

    def _place(self, entry: Entry, new_episode: Callable[[], Episode]) -> Episode:
        group = self._groups.get(entry.group)
        if not group or entry.unity_id in group.unity_ids or len(group.unity_ids) >= MOST_MEMBERS:
            group = _Group(new_episode())
            self.episodes[group.episode] = entry.group
            if entry.group:
                self._groups[entry.group] = group
        group.unity_ids.add(entry.unity_id)
        return group.episode


def as_step(entries: Sequence[Entry], is_over: bool) -> tuple[dict[Any, Any], ...]:
    """One episode's entries, as a `MultiAgentEnv` would give them."""
    observations, rewards, infos = {}, {}, {}
    terminated: dict[str, bool] = {}
    truncated: dict[str, bool] = {}
    for entry in entries:
        observations[entry.agent] = entry.observation
        rewards[entry.agent] = entry.reward + entry.group_reward
        if entry.group_reward:
            infos[entry.agent] = {"events": {GROUP_REWARD: entry.group_reward}}
        if entry.done:
            (truncated if entry.truncated else terminated)[entry.agent] = True
    was_cut_short = is_over and bool(truncated)
    terminated["__all__"], truncated["__all__"] = is_over and not was_cut_short, was_cut_short
    return observations, rewards, terminated, truncated, infos
