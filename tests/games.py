"""Games and callbacks that tests name as `tests.games:NAME`."""

import copy
import os
import random
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import ray
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from envs.probes import Identity
from harness.policy.network import arrays_of


def make_script(seed, length, agents=3, regular=False):
    """For each agent: when it joins, how often it decides, when it leaves, and whether for good."""
    rng = random.Random(seed)
    script = []
    for index in range(agents):
        first = 0 if regular or index == 0 else rng.randrange(length)
        last = length if regular or index == 0 else rng.randint(first + 1, length)
        # Where some agents terminate as the episode is truncated, stock RLlib terminates them all.
        for_good = script[0][3] if regular and script else rng.random() < 0.5
        script.append((first, 1 if regular else rng.randint(1, 3), last, for_good))
    return script


class Scripted(MultiAgentEnv):
    """Observations are (agent, episode, tick), and rewards say when they were paid."""

    def __init__(self, seed=0, length=7, agents=3, regular=False):
        self._plan = (seed, length, agents, regular)
        self.possible_agents = [f"a{index}" for index in range(agents)]
        self.agents = list(self.possible_agents)
        self.observation_spaces = dict.fromkeys(self.agents, gym.spaces.Box(0, 1e4, (3,)))
        self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(3))
        self.episode = -1
        # The engine reuses its buffers, as real ones do.
        self._buffers = np.zeros((agents, 3), np.float32)
        super().__init__()

    def script(self, episode):
        seed, length, agents, regular = self._plan
        return make_script(seed * 1000 + episode, length, agents, regular)

    @staticmethod
    def reward(agent, tick):
        return (agent + 1) * 0.25 + tick

    def reset(self, *, seed=None, options=None):
        self.episode, self._tick = self.episode + 1, 0
        return self._advance()[0], {}

    def step(self, action_dict):
        assert action_dict.keys() == self._deciding
        self._tick += 1
        return self._advance()

    def _advance(self):
        tick, script = self._tick, self.script(self.episode)
        observations, rewards, terminated, truncated = {}, {}, {}, {}
        for index, (first, every, last, for_good) in enumerate(script):
            agent = f"a{index}"
            if first < tick <= last:
                rewards[agent] = self.reward(index, tick)
            if tick == last or (first <= tick < last and (tick - first) % every == 0):
                self._buffers[index] = index, self.episode, tick
                observations[agent] = self._buffers[index]
            if tick == last:
                terminated[agent], truncated[agent] = for_good, not for_good
        self._deciding = observations.keys() - terminated.keys()
        over = tick == script[0][2]
        terminated["__all__"] = over and all(terminated.values())
        truncated["__all__"] = over and not terminated["__all__"]
        return observations, rewards, terminated, truncated, {}


class Unbuffered(Scripted):
    """For stock RLlib, which keeps the arrays that it is given."""

    def _advance(self):
        observations, *rest = super()._advance()
        return {agent: seen.copy() for agent, seen in observations.items()}, *rest


class ScriptedWithState(Scripted):
    """Also has a global state, [[episode, tick]], in an array that it reuses."""

    state_space = gym.spaces.Box(0, 1e4, (1, 2))

    def __init__(self, **args):
        super().__init__(**args)
        self._state = np.zeros((1, 2))

    def state(self):
        self._state[0] = self.episode, self._tick
        return self._state


class Faulty(Identity):
    """Misbehaves on one step of a runner's first environment. `once` names a file that says so."""

    def __init__(self, config):
        super().__init__()
        self._config, self._age = config, 0

    def step(self, action_dict):
        observations, rewards, *rest = super().step(action_dict)
        self._age += 1
        time.sleep(self._config.get("delay", 0))
        once, fault = self._config.get("once"), self._config.get("fault")
        is_ours = (self._config.worker_index, self._config.vector_index) == (1, 0)
        if not is_ours or self._age != self._config.get("at") or (once and Path(once).exists()):
            return observations, rewards, *rest
        if once:
            Path(once).touch()
        if fault == "raise":
            raise OSError("the reactor melted")
        if fault == "exit":
            raise SystemExit(0)
        if fault == "die":
            os._exit(1)
        if fault == "hang":
            time.sleep(3600)
        if fault == "nan_observation":
            observations["agent_0"] = np.full(4, np.nan, np.float32)
        rewards["agent_0"] = {"nan_reward": np.nan, "huge_reward": 1e38}.get(fault, 0.0)
        return observations, rewards, *rest


class Deserted(Identity):
    """Nobody ever acts, and it never ends."""

    def reset(self, *, seed=None, options=None):
        return {}, {}

    def step(self, action_dict):
        return {}, {}, {"__all__": False}, {"__all__": False}, {}


class Endless(Identity):
    episode_length = 1

    def step(self, action_dict):
        return self._result(self._begin(), [0.0, 0.0], terminated=False)


class Mixed(gym.Env):
    """Every kind of space. One point each for naming the symbol, the lit corner and the level."""

    observation_space = gym.spaces.Dict(
        symbol=gym.spaces.Discrete(3, start=5),
        view=gym.spaces.Box(0, 255, (6, 6, 3), np.uint8),
        more=gym.spaces.Tuple([gym.spaces.Box(100, 300, ()), gym.spaces.MultiBinary(2)]),
    )
    action_space = gym.spaces.Dict(
        symbol=gym.spaces.Discrete(3, start=5),
        rest=gym.spaces.Tuple([gym.spaces.MultiDiscrete([2, 2]), gym.spaces.Box(100, 300, (1,))]),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._corner = self.np_random.integers(2, size=2)
        view = np.zeros((6, 6, 3), np.uint8)
        view[tuple(slice(3 * side, 3 * side + 3) for side in self._corner)] = 255
        more = (np.float32(self.np_random.choice([150, 250])), np.array([0, 1], np.int8))
        self._seen = {"symbol": int(self.np_random.integers(5, 8)), "view": view, "more": more}
        return self._seen, {}

    def step(self, action):
        assert self.action_space.contains(action)
        corner, level = action["rest"]
        reward = float(action["symbol"] == self._seen["symbol"]) + all(corner == self._corner)
        return self._seen, reward + 1 - abs(level[0] - self._seen["more"][0]) / 100, True, False, {}


class Teams(Identity):
    def __init__(self):
        super().__init__(players=3)
        self.agent_teams = {"agent_0": "red/1", "agent_1": "blue", "agent_2": "red/1"}


class Spy(RLlibCallback):
    """Keeps what its hooks were given, for tests that train in their own process."""

    calls: list = []  # noqa: RUF012

    def on_episode_created(self, *, episode, **kwargs):
        self.calls.append(("created", len(episode)))

    def on_episode_start(self, *, episode, env_runner, **kwargs):
        episode.custom_data["steps"] = 0
        weights = arrays_of(env_runner.module["shared"].network)
        self.calls.append(("start", (env_runner._collector._version, weights)))

    def on_episode_step(self, *, episode, **kwargs):
        episode.custom_data["steps"] += 1

    def on_episode_end(self, *, episode, metrics_logger, **kwargs):
        metrics_logger.log_value("steps_seen", episode.custom_data["steps"], reduce="mean")
        self.calls.append(("end", episode.get_return()))

    def on_train_result(self, *, result, **kwargs):
        self.calls.append(("result", result))

    def on_checkpoint_saved(self, **kwargs):
        self.calls.append(("checkpoint", kwargs))


class Clumsy(RLlibCallback):
    def on_episode_end(self, **kwargs):
        raise KeyError("oops")

    def on_evaluate_end(self, **kwargs):
        pass


class Agreement(RLlibCallback):
    """Logs, from inside the trial, whether every learner and runner holds the expected weights."""

    def on_algorithm_init(self, *, algorithm, **kwargs):
        self._before = copy.deepcopy(algorithm.get_weights()["shared"])

    def on_train_result(self, *, algorithm, metrics_logger, **kwargs):
        def gap(expected, holders):
            return max(float(abs(own[k] - expected[k]).max()) for own in holders for k in expected)

        learners = algorithm.learner_group.foreach_learner(
            lambda learner: learner.module["shared"].get_state()
        )
        if not all(result.ok for result in learners):  # The next update reports the loss.
            return
        learners = [result.get() for result in learners]
        runners = algorithm.env_runner_group.foreach_env_runner(
            lambda runner: runner.module["shared"].get_state()
        )
        after = algorithm.get_weights()["shared"]
        for name, value in [
            ("learner_count", len(learners)),
            ("learner_gap", gap(after, learners)),
            ("runners", len(runners)),
            ("runner_gap", min(gap(each, runners) for each in (self._before, after))),
            ("change", gap(after, [self._before])),
        ]:
            metrics_logger.log_value(name, value, reduce="mean", window=1)
        self._before = copy.deepcopy(after)

    def on_checkpoint_saved(self, **kwargs):
        """In the command's own process, where Tune runs."""
        if not ray.is_initialized():
            return
        references = ray._private.worker.global_worker.core_worker.get_all_reference_counts()
        Path("references").write_text(str(len(references)))


class CountsSteps(RLlibCallback):
    def on_episode_end(self, *, episode, metrics_logger, **kwargs):
        metrics_logger.log_value("agent_steps_in_an_episode", episode.agent_steps(), reduce="mean")
