"""Sorts a scene's entries into episodes. An episode is one agent's life, or one group's."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from envs.description import GROUP_REWARD, AgentId
from envs.unity.scene import Entry
from harness.rollout.episode import Episode, Step

# A group that never empties must still have episodes that end, so each takes only so many agents.
MAX_GROUP_AGENTS = 256


@dataclass
class _Group:
    """The episode that a Unity group's newcomers join, and the agents that have joined it."""

    episode: Episode
    unity_ids: set[int] = field(default_factory=set)


class EpisodeTracker:
    """Knows which episode each of a scene's agents is in.

    A group's episode lasts until its last agent has ended, and newcomers join it. Unity sends no
    signal for a group's end. So an agent that ends and comes back while the others play on is
    taken to begin the group's next episode, which later newcomers then join.
    """

    def __init__(self) -> None:
        # The episodes in progress, in the order in which they began, with their Unity group ids.
        self.episodes: dict[Episode, int] = {}
        self._episode_of: dict[str, Episode] = {}
        self._groups: dict[int, _Group] = {}

    def by_episode(
        self, entries: Sequence[Entry], new_episode: Callable[[], Episode]
    ) -> dict[Episode, list[Entry]]:
        """Return one exchange's entries by episode, and forget the episodes that they end.

        `new_episode` is called for each newcomer that has no episode to join.
        """
        grouped: dict[Episode, list[Entry]] = {}
        newcomers = []
        leaving = Counter[Episode]()
        for entry in entries:
            if (episode := self._episode_of.get(entry.agent)) is None:
                newcomers.append(entry)
                continue
            grouped.setdefault(episode, []).append(entry)
            if entry.done:
                del self._episode_of[entry.agent]
                leaving[episode] += 1
        for episode, count in leaving.items():
            if count == len(episode.tracks):
                group_id = self.episodes.pop(episode)
                if group_id in self._groups and self._groups[group_id].episode is episode:
                    del self._groups[group_id]
        for entry in newcomers:
            episode = self._episode_of[entry.agent] = self._episode_for(entry, new_episode)
            grouped.setdefault(episode, []).append(entry)
        return grouped

    def _episode_for(self, entry: Entry, new_episode: Callable[[], Episode]) -> Episode:
        """Return the episode that a newcomer joins: its group's, or a new one."""
        group = self._groups.get(entry.group)
        if (
            not group
            or entry.unity_id in group.unity_ids
            or len(group.unity_ids) >= MAX_GROUP_AGENTS
        ):
            group = _Group(new_episode())
            self.episodes[group.episode] = entry.group
            if entry.group:
                self._groups[entry.group] = group
        group.unity_ids.add(entry.unity_id)
        return group.episode


def as_step(entries: Sequence[Entry], is_over: bool) -> Step:
    """Return one episode's entries in the form of a `MultiAgentEnv`'s step."""
    observations: dict[AgentId, object] = {}
    rewards: dict[AgentId, float] = {}
    terminated: dict[AgentId, bool] = {}
    truncated: dict[AgentId, bool] = {}
    infos: dict[AgentId, object] = {}
    for entry in entries:
        observations[entry.agent] = entry.observation
        rewards[entry.agent] = entry.reward + entry.group_reward
        if entry.group_reward:
            infos[entry.agent] = {"events": {GROUP_REWARD: entry.group_reward}}
        if entry.done:
            (truncated if entry.truncated else terminated)[entry.agent] = True
    was_cut_short = is_over and bool(truncated)
    terminated["__all__"] = is_over and not was_cut_short
    truncated["__all__"] = was_cut_short
    return observations, rewards, terminated, truncated, infos
