"""The episodes that hooks are given equal those that RLlib builds, however late they are read."""

import contextlib
import copy

import numpy as np
import pytest
import tree
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from envs.meltingpot import MeltingPotEnv
from harness.rollout.hook_names import EPISODE_HOOKS
from harness.training.rllib import episodes
from harness.training.rllib.user_callbacks import _EpisodeHooks
from tests.games import Unbuffered
from tests.support.rollouts import start_runner

MELTING_POT = {"substrate": "commons_harvest__open", "max_length": 25}


class Vanishing(Unbuffered):
    """All act at every step until the last, in which they terminate without an observation."""

    def _advance(self):
        observations, rewards, terminated, truncated, _ = super()._advance()
        if terminated["__all__"] or truncated["__all__"]:
            return {}, rewards, dict.fromkeys(terminated, True), {}, {}
        return observations, rewards, terminated, truncated, {"a1": {"tick": self._tick}}


def ended(settings, env_steps, read=lambda episode: None, hooks=EPISODE_HOOKS):
    """Return the seed and RLlib's object of each episode that ends. `read` sees it at each step."""
    runner, found = start_runner(settings), []
    loop = runner.collector.loop

    def fire(hook, episode, env_index, **_):
        if hook == "on_episode_step":
            read(episode)
        elif hook == "on_episode_end":
            found.extend((each.seed, episode) for each in loop.stepped if each.game == env_index)

    loop.listeners.append(_EpisodeHooks(loop, hooks, fire))
    runner.roll_out(env_steps)
    assert len(found) > 1
    return found


def replayed(env, seed, episode):
    """Return what RLlib builds of a game that is given the episode's actions."""
    built, actions = MultiAgentEpisode(), {}
    observations, infos = env.reset(seed=seed)
    built.add_env_reset(observations=observations, infos=infos)
    taken = {agent: iter(own.get_actions()) for agent, own in episode.agent_episodes.items()}
    while not built.is_done:
        actions = {a: next(taken[a]) for a in observations if not built.agent_episodes[a].is_done}
        observations, rewards, terminated, truncated, infos = env.step(actions)
        rewards = dict.fromkeys(actions.keys() & observations.keys(), 0.0) | rewards
        flags = {"terminateds": terminated, "truncateds": truncated}
        built.add_env_step(observations, actions, rewards, infos, **flags)
        observations = observations.keys() & built.agent_episodes.keys()
    return built


def contents(episode):
    by_agent = {
        agent: [list(each) for each in (own.observations, own.actions, own.rewards, own.infos)]
        + [len(own), own.is_terminated, own.is_truncated, list(episode.env_t_to_agent_t[agent])]
        for agent, own in episode.agent_episodes.items()
    }
    return [by_agent, len(episode), episode.is_terminated, episode.is_truncated]


def assert_same(found, expected):
    tree.map_structure(np.testing.assert_array_equal, contents(found), contents(expected))


def read_last(episode):
    episode.get_observations(-1), episode.get_actions(-1), episode.get_return()


@pytest.mark.parametrize("read", [lambda episode: None, read_last], ids=["at the end", "each step"])
@pytest.mark.parametrize(
    ("game", "args"),
    [(Unbuffered, {"regular": True}), (Vanishing, {"regular": True}), (Unbuffered, {"agents": 2})],
)
def test_a_game_that_speaks_in_dicts(game, args, read):
    settings = {"env": {"factory": f"{game.__module__}:{game.__name__}", "args": args}}
    env = game(**args)
    for seed, episode in ended(settings | {"resources.envs_per_runner": 1}, 140, read):
        assert_same(episode, replayed(env, seed, episode))


@pytest.mark.parametrize("is_tiled", [False, True])
def test_games_that_step_together(is_tiled):
    env = MELTING_POT | {"downsample": not is_tiled}
    settings = {"env": env, "resources.envs_per_runner": 3}
    settings |= {"network": {"kind": "deepmind"}} if is_tiled else {}
    assert start_runner(settings).plan.path.tiles == is_tiled
    found = ended(settings, 100, read_last if is_tiled else lambda episode: None)
    with contextlib.closing(MeltingPotEnv(env)) as game:
        for seed, episode in found:
            assert_same(episode, replayed(game, seed, episode))
            assert episode.observation_space == game.observation_spaces
    lives = [own for _, episode in found for own in episode.agent_episodes.values()]
    assert any("events" in info for own in lives for info in own.get_infos())
    for own in map(copy.deepcopy, lives):
        logits = np.array(own.get_extra_model_outputs("action_dist_inputs"))
        expected = logits[np.arange(25), own.get_actions()] - np.log(np.exp(logits).sum(1))
        assert own.get_extra_model_outputs("action_logp") == pytest.approx(expected, abs=1e-5)
        assert own.to_numpy().get_rewards().shape == (25,)


def test_a_batch_gives_each_game_its_own_steps():
    settings = {"env.factory": "tests.batched_games:Clocks", "resources.envs_per_runner": 3}
    for _, episode in ended(settings, 40):
        for player, own in enumerate(episode.agent_episodes.values()):
            seen = np.array(own.get_observations())
            game = int(seen[0, 0])
            assert seen[:, :3].tolist() == [[game, player, time] for time in range(4 + game)]
            assert own.get_rewards() == own.get_actions()
            assert own.get_infos()[1:] == [{"events": {"pushed": a}} for a in own.get_actions()]
            assert (own.is_truncated, own.is_terminated) == (game == 1, game != 1)


def test_a_hook_on_ends_pays_only_for_the_last_step_and_for_what_it_reads(monkeypatch):
    add, added = MultiAgentEpisode.add_env_step, []
    monkeypatch.setattr(
        MultiAgentEpisode, "add_env_step", lambda *a, **k: added.append(add(*a, **k))
    )
    monkeypatch.setattr(episodes, "unstack_observations", None)
    settings = {"env": MELTING_POT, "resources.envs_per_runner": 2}
    found = ended(settings, 100, hooks=["on_episode_end"])
    assert [len(episode) for _, episode in found] == [25] * len(added)
    assert sum(episode.get_return() for _, episode in found) > 0
