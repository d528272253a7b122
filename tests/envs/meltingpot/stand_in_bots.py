"""Small SavedModels with the signature of DeepMind's bots, and the checks that need them."""

import contextlib
import dataclasses
import io
import json
import shutil
from pathlib import Path

import dm_env
import meltingpot
import numpy as np
import tensorflow as tf

from envs.meltingpot import scenarios
from envs.meltingpot.scenario_env import ScenarioEnv
from harness.commands import evaluate
from harness.errors import RunError

# Its bots are puppets, whose puppeteers read rewards and the other players' colours.
SCENARIO = "coins_0"
KEY = tf.TensorSpec([2], tf.uint32)
COUNT = tf.TensorSpec([], tf.int32)


class Bot(tf.Module):
    """A bot that counts its steps, and acts on that count and on its view."""

    @tf.function(input_signature=[])
    def function_tables(self):
        return {}

    @tf.function(input_signature=[])
    def function_signatures(self):
        names = {"initial_state": ["random_key"], "step": ["key", "timestep", "prev_state"]}
        return {
            call: [(tf.constant(n), tf.constant(1)) for n in args] for call, args in names.items()
        }

    @tf.function(input_signature=[KEY])
    def initial_state(self, random_key):
        return random_key, tf.constant(0)

    @tf.function(
        input_signature=[
            KEY,
            dm_env.TimeStep(
                COUNT,
                tf.TensorSpec([], tf.float32),
                tf.TensorSpec([], tf.float32),
                {
                    "RGB": tf.TensorSpec([88, 88, 3], tf.uint8),
                    "GOAL": tf.TensorSpec([None], tf.int32),
                },
            ),
            COUNT,
        ]
    )
    def step(self, key, timestep, prev_state):
        seen = tf.reduce_sum(tf.cast(timestep.observation["RGB"], tf.int32))
        return key, (((seen + prev_state // 3) % 7, {}), prev_state + 1)


def save_bots(folder):
    """Save a `Bot` for each trained bot of the scenario, and return their configs by name."""
    bots = scenarios.all_scenarios()[SCENARIO].trained_bots
    configs = {name: meltingpot.bot.get_config(name) for name in bots}
    paths = {
        name: folder / bot.substrate / Path(bot.model_path).name for name, bot in configs.items()
    }
    for path in set(paths.values()):
        tf.saved_model.save(Bot(), str(path))
    return {
        name: dataclasses.replace(bot, model_path=str(paths[name])) for name, bot in configs.items()
    }


def official_timesteps(configs):
    """Return the first two timesteps that a bot sees in DeepMind's scenario."""
    config = meltingpot.scenario.get_config(SCENARIO)
    factory = meltingpot.utils.scenarios.scenario_factory.ScenarioFactory(
        substrate=meltingpot.substrate.get_factory(config.substrate),
        bots={name: meltingpot.bot.get_factory_from_config(bot) for name, bot in configs.items()},
        bots_by_role=config.bots_by_role,
        roles=config.roles,
        is_focal=config.is_focal,
        permitted_observations=meltingpot.scenario.PERMITTED_OBSERVATIONS,
    )
    seen = []
    with factory.build() as env:
        env.observables().background.timestep.subscribe(seen.append)
        env.reset()
        env.step([0])
    return [each._replace(reward=each.reward[0], observation=each.observation[0]) for each in seen]


def our_timesteps(folder):
    """Return the first two timesteps that a bot sees in `ScenarioEnv`, and check that it acts."""
    env = ScenarioEnv(scenarios.all_scenarios()[SCENARIO], folder)
    seen = []
    actions = set()
    for policy in env._policies.values():
        policy.step = lambda now, state, step=policy.step: seen.append(now) or step(now, state)
    observations, _ = env.reset(seed=0)
    for _ in range(20):
        env.step(dict.fromkeys(observations, 0))
        actions |= set(env._bot_actions.values())
    assert len(actions) > 2
    return seen[:2]


def form(timestep):
    """Return a timestep's type and discount, and the dtype and shape of each array."""
    arrays = {**timestep.observation, "reward": timestep.reward}
    forms = {name: (np.asarray(each).dtype, np.shape(each)) for name, each in arrays.items()}
    return timestep.step_type, timestep.discount, forms


def main(name):
    """Run the checks in the folder `name`, and write an evaluation and an error to found.json."""
    folder = Path(name, "assets", "saved_models")
    configs = save_bots(folder)
    assert list(map(form, our_timesteps(folder))) == list(map(form, official_timesteps(configs)))
    flags = f"random --scenario {SCENARIO} --episodes 2 --local --json".split()
    flags += ["--bots", name, "--results-dir", name]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert evaluate.main(flags) == 0
    for config in configs.values():
        shutil.rmtree(Path(config.model_path, "variables"), ignore_errors=True)
        Path(config.model_path, "saved_model.pb").write_bytes(b"cut short")
    try:
        evaluate.main(flags)
    except RunError as error:
        found = [json.loads(output.getvalue())[0], str(error)]
    Path(name, "found.json").write_text(json.dumps(found))
