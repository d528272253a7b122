"""Brings games back to where a saved run left them, by playing their actions again.

That needs nothing of an engine's memory, whose layout may change. It also gives bots, scripted
players and users' shaping classes the memories that they had.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from envs.games import WAIT, Games
from harness.metrics.env_settings import EnvSettings
from harness.rollout.dense.acting import Players
from harness.rollout.dense.episode import DenseEpisode, actions_of


def replay_episodes(
    games: Games,
    players: Players,
    episodes: Mapping[int, DenseEpisode],
    saved: Mapping[int, dict[str, Any]],
    env_settings: EnvSettings,
) -> Iterator[None]:
    """Play each game's episode up to its `saved` state, and yield after each step.

    Raise `ValueError` if a game goes otherwise than it did.
    """
    count = len(games.steps)
    for game in range(count):
        # One without an episode is started too, since all are observed together.
        games.start([game], [episodes[game].episode.seed if game in episodes else 1])
        yield
    # The games wait, and then end together, since a bot cannot wait once it has begun.
    histories = {game: actions_of(each) for game, each in saved.items()}
    longest = max(map(len, histories.values()), default=0)
    actions = np.full((longest, count, players.count), WAIT)
    for game, history in histories.items():
        actions[longest - len(history) :, game] = history
    followers = any(each.has_own_memories for each in episodes.values())
    shaped = [game for game, each in episodes.items() if each.has_functions(env_settings)]
    events = np.zeros(games.event_counts.shape, np.int64)
    rewards = np.zeros(games.rewards.shape)
    for step in range(longest + 1):
        for game in [game for game, own in histories.items() if longest - len(own) == step]:
            players.begin(game, episodes[game], games.observations(slice(game, game + 1)))
        if step == longest:
            break
        if followers:
            players.act(count)
        games.advance(actions[step])
        is_playing = actions[step, :, 0] != WAIT
        events[is_playing] += games.event_counts[is_playing]
        rewards[is_playing] += games.rewards[is_playing]
        if followers or shaped or step == longest - 1:
            players.observe(games.observations(slice(None)))
        for game in filter(is_playing.__getitem__, shaped):
            seen = players.observations_of(game)
            results = games.rewards[game, None], games.event_counts[game, None]
            episodes[game].add_steps(*results, env_settings, seen.copy, is_last=False)
        yield
    for game, episode in episodes.items():
        is_same = np.array_equal(events[game], saved[game]["events"]) and games.is_running[game]
        if not (is_same and np.allclose(rewards[game], saved[game]["totals"][0])):
            raise ValueError("a game went otherwise than before, with the same actions")
        episode.restore(saved[game])
