"""Small games, each of which one method is for."""

import time

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from envs.probes import Identity


class Pair(MultiAgentEnv):
    """Two agents, who see four numbers. Subclasses give `play`."""

    length = 1
    action = gym.spaces.Discrete(2)

    def __init__(self):
        self.agents = self.possible_agents = ["a", "b"]
        self.observation_spaces = dict.fromkeys(self.agents, gym.spaces.Box(-9, 9, (4,)))
        self.action_spaces = dict.fromkeys(self.agents, self.action)
        super().__init__()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tick = 0
        return self.seen(self.begin()), {}

    def begin(self):
        return {"a": [1], "b": [0, 1]}

    def seen(self, values):
        return {agent: np.float32([*own, 0, 0, 0, 0][:4]) for agent, own in values.items()}

    def step(self, actions):
        self.tick += 1
        values, rewards, *leaving = self.play(actions)
        ended = dict.fromkeys(leaving, True) | {"__all__": self.tick == self.length}
        return self.seen(values), rewards, ended, {"__all__": False}, {}


class Sacrifice(Pair):
    """`a` leaves at once, with 0.3 or with nothing. If with nothing, `b` earns 1 at the end."""

    length = 4

    def play(self, actions):
        if self.tick == 1:
            self.gave = actions["a"]
            return {"a": [], "b": [0, 1, 1, self.gave]}, {"a": 0.3 * (1 - self.gave)}, "a"
        return {"b": [0, 1, self.tick, self.gave]}, {"b": self.gave * (self.tick == self.length)}


class Weather(Pair):
    """Both are paid by the weather, which only `b` sees."""

    def begin(self):
        self.weather = self.np_random.choice([-1, 1])
        return {"a": [1], "b": [0, self.weather]}

    def play(self, actions):
        return {"a": [], "b": []}, dict.fromkeys("ab", float(self.weather))


class Dilemma(Pair):
    """Giving costs 1, and pays the other 3."""

    def play(self, actions):
        pay = {"a": 3 * actions["b"] - actions["a"], "b": 3 * actions["a"] - actions["b"]}
        return {"a": [], "b": []}, pay


class Stag(Pair):
    """Action 1 pays 3 if both take it. Action 2 pays 0.6 alone. Each sees the other's last one."""

    length = 5
    action = gym.spaces.Discrete(3)

    def begin(self):
        return {"a": [0, 0, 0, 1], "b": [0, 0, 0, 1]}

    def play(self, actions):
        together = 3 * (actions["a"] == actions["b"] == 1)
        seen = {own: np.eye(3)[actions[other]] for own, other in ("ab", "ba")}
        return seen, {agent: together + 0.6 * (actions[agent] == 2) for agent in "ab"}


class Quiz(Pair):
    """Whoever alone names its own symbol wins. The two sides see theirs in different ways."""

    action = gym.spaces.Discrete(4)
    agent_teams = {"a": "red", "b": "blue"}  # noqa: RUF012

    def begin(self):
        self.symbols = dict(zip("ab", self.np_random.integers(4, size=2), strict=True))
        return {"a": np.eye(4)[self.symbols["a"]], "b": -np.eye(4)[self.symbols["b"]]}

    def play(self, actions):
        lead = int(actions["a"] == self.symbols["a"]) - int(actions["b"] == self.symbols["b"])
        return {"a": [], "b": []}, {"a": lead, "b": -lead}


class Aim(Pair):
    """Two steps. The second pays for having been near the first's number. The best score is 1."""

    length = 2
    action = gym.spaces.Box(2, 6, (1,))

    def begin(self):
        self.goals = dict(zip("ab", self.np_random.uniform(-0.7, 0.7, 2), strict=True))
        return {agent: [goal] for agent, goal in self.goals.items()}

    def play(self, actions):
        if self.tick == 1:
            self.misses = {a: abs((actions[a][0] - 4) / 2 - self.goals[a]) for a in "ab"}
            return {agent: [0, 1, miss] for agent, miss in self.misses.items()}, {"a": 0}
        return {"a": [], "b": []}, {agent: 1 - miss for agent, miss in self.misses.items()}


class Unbounded(Aim):
    action = gym.spaces.Box(-np.inf, np.inf, (1,))


class Uneven(Identity):
    """It waits, and for longer in the second runner."""

    def __init__(self, config):
        super().__init__()
        self._seconds = config["seconds"] * (1 + 3 * (config.worker_index == 2))

    def step(self, actions):
        time.sleep(self._seconds)
        return super().step(actions)


class SlowLearner(RLlibCallback):
    def on_train_result(self, **kwargs):
        time.sleep(0.3)


class Squares(torch.nn.Module):
    def __init__(self, shapes, width=8):
        super().__init__()
        self.layer = torch.nn.Linear(sum(int(np.prod(shape)) for shape in shapes.values()), width)

    def forward(self, observations):
        return self.layer(torch.cat([each.flatten(1) for each in observations.values()], 1)) ** 2


class Spectral(Squares):
    def forward(self, observations):
        return torch.fft.fft(super().forward(observations)).abs()


class Contrary:
    """It counts its steps, to show that each episode has an instance of its own."""

    steps = 0

    def __call__(self, rewards, observations, infos):
        self.steps += 1
        return {agent: self.steps - reward for agent, reward in rewards.items()}


def wordy(rewards, observations, infos):
    return dict.fromkeys(rewards, "much")


class LearnersAgree(RLlibCallback):
    def on_train_result(self, *, algorithm, metrics_logger, **kwargs):
        def states(learner):
            with learner.worker.lock:
                return learner.worker.learning.states()

        results = algorithm.learner_group.foreach_learner(states)
        first, second = (
            {k: state.to_arrays() for k, state in each.get().items()} for each in results
        )
        # With `max_lag`, one may have a behaviour that the other hears of in the next update.
        both = first.keys() & second.keys()
        gaps = [abs(first[n][key] - second[n][key]).max() for n in both for key in first[n]]
        metrics_logger.log_value("gap", float(max(gaps)), reduce="mean", window=1)


class Turns(Pair):
    """`a` moves, then `b` does and wins. Nobody gets a last observation."""

    length = 2

    def begin(self):
        return {"a": [1]}

    def play(self, actions):
        return ({"b": [0, 1]}, {}) if self.tick == 1 else ({}, {"a": -1, "b": 1})


class Solitaire(Pair):
    """`b` is possible, but never plays."""

    def begin(self):
        return {"a": [1]}

    def play(self, actions):
        return {"a": []}, {"a": 0}
