"""Makes the stored runs of a format, with whichever marl-harness is imported.

Run `python -m tests.support.storing KIND...` in an empty folder, whose path the runs will name. It
adds each run to `tests/stored_runs/` as `format-N-KIND`, with an evaluation. It also records how
its policies act, and as a golden run's expectations, how it goes on when it is resumed.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import harness
from tests.golden import expectations
from tests.golden.outcome import runs_in
from tests.support.fixed_actions import greedy_actions
from tests.support.stored_runs import STORED

EVALUATION = ["--local", "--json", "--episodes=3", "--max-length=10"]
# Episodes of ten env steps are then still in play, as they are again after resuming.
STORED_AT, RESUMED_TO = 64, 128

_REPLAY = {"warmup": 20, "agent_steps_per_gradient": 16, "replay_size": 100}
_HARVEST = {"substrate": "commons_harvest__open", "players": 2, "max_length": 10}
_MEMORY = {"hidden": [3], "lstm": 3, "sequence_length": 4}
_TILES = [{"filters": 2, "kernel": 8, "stride": 8}, {"filters": 2, "kernel": 3, "stride": 2}]

_OWN_FILES = {
    "levels/pay.txt": "2\n",
    "stored_parts.py": '''"""An encoder, and a shaping function that has a state."""

import torch


class Squares(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.layer = torch.nn.Linear(shapes["observation"][0], 3)

    def forward(self, observations):
        return self.layer(observations["observation"].square())


def fading(rewards, observations, infos, context):
    calls = context.state["calls"] = context.state.get("calls", 0) + 1
    return {agent: reward + context.rng.random() / calls for agent, reward in rewards.items()}
''',
    "stored_game.py": '''"""A game that can be saved, and that reads a file beside it."""

from pathlib import Path

import gymnasium as gym
import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv

PAY = float((Path(__file__).parent / "levels/pay.txt").read_text())


class Counting(MultiAgentEnv):
    def __init__(self):
        self.agents = self.possible_agents = ["a", "b"]
        self.observation_spaces = dict.fromkeys(self.agents, gym.spaces.Box(-9, 9, (2,)))
        self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(3))
        super().__init__()

    def reset(self, *, seed=None, options=None):
        self.tick, self.count = 0, (seed or 0) % 3
        return self.observe(), {}

    def step(self, actions):
        rewards = {agent: PAY * float(action == self.count) for agent, action in actions.items()}
        self.tick, self.count = self.tick + 1, int(1 + sum(actions.values())) % 3
        return self.observe(), rewards, {"__all__": self.tick == 10}, {"__all__": False}, {}

    def observe(self):
        return dict.fromkeys(self.agents, np.float32([self.count, self.tick / 5]))

    def save_game(self):
        return [self.tick, self.count]

    def restore_game(self, saved):
        self.tick, self.count = saved
''',
    "stored_turns.py": '''"""A game that can be saved, whose agents take turns or leave."""

import gymnasium as gym
import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv


class Turns(MultiAgentEnv):
    state_space = gym.spaces.Box(0, 99, (2,))

    def __init__(self):
        self.agents = self.possible_agents = ["a", "b", "c", "d"]
        self.observation_spaces = dict.fromkeys(self.agents, gym.spaces.Box(-9, 9, (2,)))
        self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(3))
        super().__init__()

    def reset(self, *, seed=None, options=None):
        self.tick, self.count = 0, (seed or 0) % 3
        return dict.fromkeys("da", self.state() / 5), {}

    def step(self, actions):
        self.tick, self.count = self.tick + 1, int(1 + sum(actions.values())) % 3
        rewards = {agent: float(self.count == index) for index, agent in enumerate("abc")}
        infos = {agent: {"events": {"moved": int(action)}} for agent, action in actions.items()}
        if self.tick == 1:
            infos["d"]["steps_out_of_play"] = 3
        ended = {"__all__": False, "d": self.tick == 1}
        seen = dict.fromkeys("abc" if self.tick == 13 else "abc"[self.tick % 3], self.state() / 5)
        return seen, rewards, ended, {"__all__": self.tick == 13}, infos

    def state(self):
        return np.float32([self.count, self.tick])

    def save_game(self):
        return [self.tick, self.count]

    def restore_game(self, saved):
        self.tick, self.count = saved
''',
}


def _spec(name="ppo", env=_HARVEST, algorithm=None, **blocks):
    sizes = {"env_steps_per_update": 32, "minibatch_size": 32, "learning_rate": 0.003}
    return {
        "name": "stored",
        "env": env,
        "network": {"hidden": [3]},
        "algorithm": {"name": name, **sizes, **(algorithm or {})},
        "resources": {"runners": 1, "envs_per_runner": 2},
        "stop": {"env_steps": STORED_AT},
        "report": False,
        **blocks,
    }


KINDS = {
    "games": _spec(
        network=_MEMORY | {"normalize": True},
        resources={"runners": 2, "envs_per_runner": 1},
        curriculum=[
            {"name": "paid", "shaping": {"sharing": 1}, "until": {"env_steps": 32}},
            {"name": "plain"},
        ],
    ),
    "replay": _spec("dqn", algorithm=_REPLAY),
    "poca": _spec("poca"),
    "mixer": _spec("qmix", algorithm=_REPLAY | {"mixer_width": 2, "global_state": False}),
    "reward-models": _spec(
        algorithm={
            "normalize_rewards": True,
            "intrinsic_rewards": [
                {"name": "rnd", "hidden": [2]},
                {"name": "curiosity", "hidden": [2], "gamma": 0.9},
                {"name": "rare_colours"},
            ],
        }
    ),
    "pool": _spec(policies={"sharing": "shared", "pool": 3}),
    "tiles": _spec(
        env=_HARVEST | {"downsample": False},
        network={"kind": "conv", "conv": _TILES, "hidden": [3]},
    ),
    "guests": _spec(
        env=_HARVEST | {"players": 3},
        network=_MEMORY,
        population={
            "mix": {"learner": 1, "veteran": 2, "random": 1},
            "guests": {"veteran": {"run": "results/stored/veteran"}},
        },
    ),
    "learners": _spec(
        "sac",
        algorithm=_REPLAY,
        resources={"runners": 0, "envs_per_runner": 2, "learners": 2},
    ),
    "code": _spec(
        env={"factory": "stored_game:Counting"},
        network={"hidden": [3], "encoder": "stored_parts:Squares"},
        shaping={"function": "stored_parts:fading"},
    ),
    "turns": _spec(
        "qmix",
        env={"factory": "stored_turns:Turns"},
        algorithm=_REPLAY | {"mixer_width": 2, "global_state": True},
        network=_MEMORY | {"previous_action": True},
        shaping={"inequity": {"envy": 0.5}},
        population={"mix": {"learner": 3, "random": 1}},
    ),
    "seeds": _spec(env={"factory": "envs.probes:Identity"}, seeds=2),
}
# The flags of the further evaluations that a kind has.
_MORE_EVALUATIONS = {
    "seeds": [
        ["--cross-play"],
        ["--with=random"],
        ["--weights=all", "--trajectories"],
        ["--greedy", "--weights=best"],
        ["--set=env.args.players=3"],
    ]
}


def resume(run, **options):
    """Go on with a stored run until `RESUMED_TO`."""
    overrides = {"stop.env_steps": RESUMED_TO}
    options = {"local": True, "quiet": True, "trust_code": True, **options}
    return harness.run(resume=run, overrides=overrides, **options)


def store(kind):
    """Train the run of this kind in the working directory, and add it to the stored runs."""
    spec = KINDS[kind]
    for name, text in _OWN_FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    if "guests" in spec.get("population", {}):
        alone = {key: value for key, value in spec.items() if key != "population"}
        harness.run(alone | {"seed": 1}, run_id="veteran", local=True, quiet=True)
    run = harness.run(spec, run_id=kind, local=kind != "learners", quiet=True).folder
    for flags in [[], *_MORE_EVALUATIONS.get(kind, [])]:
        command = [sys.executable, "-m", "harness.evaluate", run, *EVALUATION, *flags]
        subprocess.run(command, check=True)

    name = f"format-{json.loads((run / 'summary.json').read_text())['format_version']}-{kind}"
    shutil.copytree(run, STORED / name, ignore=shutil.ignore_patterns("logs", ".lock"))
    actions = json.loads((STORED / "actions.json").read_text())
    actions[name] = {
        policy.relative_to(run).as_posix(): greedy_actions(policy).round(6).tolist()
        for folder in runs_in(run)
        for policy in sorted(folder.glob("policies/*"))
    }
    rows = [json.dumps({run: own}, separators=(",", ":"))[1:-1] for run, own in actions.items()]
    (STORED / "actions.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")
    expectations.write(name, resume(run).folder)


if __name__ == "__main__":
    if not sys.argv[1:] or not set(sys.argv[1:]) <= KINDS.keys():
        sys.exit(f"Name one or more of the kinds: {' '.join(KINDS)}")
    for kind in sys.argv[1:]:
        store(kind)
