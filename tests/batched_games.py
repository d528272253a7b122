"""Games with a `Tuple` of spaces, and batches. Observations say which step of what they are."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces


class Listed(gym.Env):
    """Each of two agents earns 1 for naming its own cue. `leaves_at` ends the first one early."""

    observation_space = spaces.Tuple([spaces.Discrete(3)] * 2)
    action_space = spaces.Tuple([spaces.Discrete(3)] * 2)

    def __init__(self, leaves_at=None, pools=False, rewards=2):
        self._leaves_at, self._pools, self._rewards = leaves_at, pools, rewards

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._time = 0
        return self._show(), {}

    def step(self, actions):
        assert self.action_space.contains(actions)
        rewards = [float(a == cue) for a, cue in zip(actions, self._cues, strict=True)]
        rewards = sum(rewards) if self._pools else (rewards * 2)[: self._rewards]
        self._time += 1
        ended = (self._time == self._leaves_at, False) if self._leaves_at else False
        return self._show(), rewards, ended, self._time == 8, {"time": self._time}

    def _show(self):
        self._cues = tuple(self.np_random.integers(3, size=2))
        return self._cues


class Afar(torch.Tensor):
    """Stands in for a tensor on a GPU: it says that it is there, and NumPy cannot read it."""

    device = torch.device("cuda", 0)

    @classmethod
    def of(cls, array):
        tensor = torch.as_tensor(np.array(array))
        return tensor.requires_grad_(tensor.is_floating_point()).as_subclass(cls)

    @classmethod
    def taken(cls, tensor):
        assert isinstance(tensor, cls), "the game was given something that is not on its device"
        return tensor.numpy(force=True)

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.as_subclass(torch.Tensor).numpy(force=True)

    def __array__(self, *_, **__):
        return self.numpy()


@pytest.fixture
def afar(monkeypatch):
    """Let `torch.tensor` make tensors on the device of `Afar`."""
    made = torch.tensor

    def tensor(data, device=None, **options):
        return Afar.of(data) if device == Afar.device else made(data, device=device, **options)

    monkeypatch.setattr(torch, "tensor", tensor)


class Step(NamedTuple):
    observations: Any
    rewards: Any
    terminated: Any
    truncated: Any
    events: Any
    final_observations: Any


class Clocks:
    """Game g lasts 3 + g % 3 steps, and is truncated if g is odd.

    A player sees (game, player, step, noise). It earns its action, which is also an event.
    """

    players = 2
    observation_space = spaces.Box(0, 99, (4,))
    action_space = spaces.Discrete(3, start=1)
    state_space = spaces.Box(0, 99, (1,))
    event_names = ("pushed",)

    def __init__(self, games, in_torch=False, crashes_at=None):
        self.games, self._in_torch, self._crashes_at = games, in_torch, crashes_at
        self._calls = 0

    def reset(self, seed):
        self._rng, self._times = np.random.default_rng(seed), np.zeros(self.games, int)
        return self._observe()

    def step(self, actions):
        actions = Afar.taken(actions) if self._in_torch else actions
        self._calls += 1
        if self._calls == self._crashes_at:
            raise OSError("the simulator has died")
        rewards, games = np.asarray(actions, float), np.arange(self.games)
        self._times = self._final_times = self._times + 1
        ended, final = self._times == 3 + games % 3, self._observe()
        self._times = np.where(ended, 0, self._times)
        flags = ended & (games % 2 == 0), ended & (games % 2 == 1)
        return Step(self._observe(), *map(self._out, (rewards, *flags, rewards[..., None])), final)

    def state(self):
        return self._times[:, None]

    def final_state(self):
        return self._final_times[:, None]

    def render(self, game):
        return np.full((8, 8, 3), 60 * self._times[game], np.uint8)

    def save_game(self):
        return self._rng.bit_generator.state, self._times

    def restore_game(self, saved):
        self._rng.bit_generator.state, self._times = saved

    def set_parameters(self, parameters):
        assert set(parameters) == {"wind"}

    def _observe(self):
        games, players = np.indices((self.games, 2))
        noise = self._rng.random(games.shape)
        return self._out(np.stack([games, players, self._times[games], noise], 2))

    def _out(self, array):
        return Afar.of(array) if self._in_torch else array


class Unlike:
    """A `namer` earns 1 for the one action that its mask allows, and an `aimer` for its aim."""

    players = 2

    def __init__(self, games):
        self.games = games
        view = spaces.Dict({"cue": spaces.Discrete(3), "action_mask": spaces.MultiBinary(3)})
        self.observation_spaces = {"namer": view, "aimer": spaces.Box(2, 4, (1,))}
        self.action_spaces = {"namer": spaces.Discrete(3), "aimer": spaces.Box(2, 4, (1,))}

    def reset(self, seed):
        self._rng, self._time = np.random.default_rng(seed), 0
        return self._observe()

    def step(self, actions):
        assert (actions["namer"] == self._cues).all()
        assert (abs(actions["aimer"] - 3) <= 1).all()
        misses = abs(actions["aimer"] - self._aims)[:, 0]
        rewards = {"namer": np.ones(self.games), "aimer": 1 - misses}
        self._time += 1
        ended, seen = self._time % (4 + np.arange(self.games) % 2) == 0, self._observe()
        return seen, rewards, ended, np.zeros(self.games, bool), seen

    def _observe(self):
        self._cues = self._rng.integers(3, size=self.games)
        self._aims = self._rng.uniform(2, 4, (self.games, 1))
        namer = {"cue": self._cues, "action_mask": np.eye(3)[self._cues]}
        return {"namer": namer, "aimer": self._aims}


def broken(games, field, how):
    """Return `Clocks` with one part of its steps spoiled."""
    spoil = {
        "swapped": lambda array: array.swapaxes(0, 1),
        "nan": lambda array: array * np.nan,
        "missing": lambda array: None,
    }[how]
    batch = Clocks(games)
    step = batch.step

    def spoiled(actions):
        result = step(actions)
        return result._replace(**{field: spoil(getattr(result, field))})

    batch.step = spoiled
    return batch


def ignores_games(games):
    return Clocks(4)


def takes_no_games():
    return Clocks(4)


def counts_rounds(games=3):
    """Here `games` means something else, and the result is no batch."""
    assert games == 3
    return Listed()


class Clock(gym.Env):
    """One agent in one of the games of `Clocks`."""

    observation_space = Clocks.observation_space
    action_space = Clocks.action_space

    def __init__(self, game):
        self._game = game

    def reset(self, *, seed=None, options=None):
        self._time = 0
        return np.float32([self._game, 0, 0, 0]), {}

    def step(self, action):
        self._time += 1
        ended, is_odd = self._time == 3 + self._game % 3, self._game % 2 == 1
        seen = np.float32([self._game, 0, self._time, 0])
        return seen, float(action), ended and not is_odd, ended and is_odd, {}


class InTorch(gym.vector.VectorWrapper):
    """A vector environment that takes and gives only tensors on its device."""

    def reset(self, *, seed=None, options=None):
        options = options and {"reset_mask": Afar.taken(options["reset_mask"])}
        observations, infos = self.env.reset(seed=seed, options=options)
        return Afar.of(observations), infos

    def step(self, actions):
        *arrays, infos = self.env.step(Afar.taken(actions))
        if "final_obs" in infos:
            infos["final_obs"] = Afar.of(
                [np.zeros(4) if e is None else e for e in infos["final_obs"]]
            )
        return *map(Afar.of, arrays), infos


def vector_clocks(num_envs, mode, in_torch=False):
    makers = [lambda game=game: Clock(game) for game in range(num_envs)]
    env = gym.vector.SyncVectorEnv(makers, autoreset_mode=gym.vector.AutoresetMode[mode])
    return InTorch(env) if in_torch else env


def require_simulator(name, monkeypatch):
    """Make one of the packages in `tests/support/simulators.txt` importable, or skip the test."""
    monkeypatch.syspath_prepend(Path(sys.prefix, "tools", "simulators"))
    pytest.importorskip(name, reason=".ci/run installs it")
