"""PettingZoo's turn-based games, and masks wherever they put them."""

import gymnasium as gym
import numpy as np
import pytest
from pettingzoo import AECEnv

import harness
from tests.support import lines

TICTACTOE = "pettingzoo.classic.tictactoe_v3:env"


class Countdown(AECEnv):
    """Take 1 to 3 from a heap of 6. Whoever takes the last one wins. The mask is in the info."""

    possible_agents = ("first", "second")

    def observation_space(self, agent):
        return gym.spaces.Discrete(7)

    def action_space(self, agent):
        return gym.spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.heap, self.agent_selection = 6, "first"
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self._set_masks()

    def _set_masks(self):
        mask = np.int8(np.arange(3) < self.heap)
        self.infos = {agent: {"action_mask": mask} for agent in self.agents}

    def observe(self, agent):
        return self.heap

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert action < self.heap, "a forbidden move"
        self.heap -= int(action) + 1
        self.agent_selection = "second" if mover == "first" else "first"
        if not self.heap:
            self.rewards = {mover: 1, self.agent_selection: -1}
            self.terminations = dict.fromkeys(self.agents, True)
        self._set_masks()
        return None


def test_the_first_player_learns_to_win_and_never_makes_a_forbidden_move(train):
    overrides = {"env": f"{__name__}:Countdown", "stop.env_steps": 6000, "algorithm.entropy": 0}
    episodes = lines(train(overrides).folder, "episodes.jsonl")
    returns = [[agent["return"] for agent in e["agents"].values()] for e in episodes]
    assert {tuple(each) for each in returns} == {(1, -1), (-1, 1)}
    assert returns[-100:].count([1, -1]) >= 90


def test_an_env_step_is_a_turn_and_self_play_rates_the_games(train):
    result = train({"env": TICTACTOE, "self_play": {"save_every": 100}, "stop.env_steps": 600})
    episodes = lines(result.folder, "episodes.jsonl")
    # A forbidden move would end the game early, and cost only its player.
    assert {each["length"] for each in episodes} <= {5, 6, 7, 8, 9}
    assert {each["total_return"] for each in lines(result.folder)} != {None}
    assert all(sum(a["return"] for a in each["agents"].values()) == 0 for each in episodes)
    assert result.agent_steps == result.env_steps == 600
    assert lines(result.folder)[-1]["self_play"]


@pytest.mark.learning
def test_connect_four_beats_random_play(train, cli):
    run = train({"stop.env_steps": "100k", "report": False}, "connect_four").folder
    assert cli("evaluate", run, "random", "--cross-play", "--episodes", 200, "--local")[0] == 0
    table = harness.load_results(run).evaluations
    assert table.query("partner == 'random'")["win_rate"].item() > 0.85
