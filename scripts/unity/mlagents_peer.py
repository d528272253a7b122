"""Unity's own Python packages, bound to loopback. It runs in their Python 3.10, not in ours.

mlagents_peer.py learn ARGS...    is `mlagents-learn ARGS...`
mlagents_peer.py play JOB OUT     drives a player as the JSON file JOB says; saves all it saw
mlagents_peer.py time JOB OUT     saves the seconds that an exchange takes
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import grpc
import numpy as np

_make_server = grpc.server


def loopback_server(*arguments: Any, **options: Any) -> Any:
    """Return a gRPC server that listens on loopback, where Unity's would take every interface."""
    server: Any = _make_server(*arguments, **options)
    add_port = server.add_insecure_port
    server.add_insecure_port = lambda address: add_port(address.replace("[::]", "127.0.0.1"))
    return server


def scripted_action(step: int, unity_id: int, continuous: int, branches: Any) -> tuple[Any, Any]:
    """Return an agent's continuous and discrete actions, which are the same in both Pythons."""
    rng = np.random.RandomState([step, unity_id])
    values = rng.uniform(-1, 1, continuous).astype(np.float32)
    return values, np.array([rng.randint(size) for size in branches], np.int32)


def start(job: dict[str, Any]) -> tuple[Any, Any]:
    """Start the job's player, and return the environment and its statistics channel."""
    from mlagents_envs.environment import UnityEnvironment
    from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
    from mlagents_envs.side_channel.environment_parameters_channel import (
        EnvironmentParametersChannel,
    )
    from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel

    engine, parameters = EngineConfigurationChannel(), EnvironmentParametersChannel()
    engine.set_configuration_parameters(84, 84, 5, 20, -1, 60)
    for name, (method, arguments) in job["parameters"].items():
        getattr(parameters, method)(name, *arguments)
    statistics = StatsSideChannel()
    env = UnityEnvironment(
        job["path"],
        base_port=job["port"],
        seed=job["seed"],
        num_areas=job["num_areas"],
        additional_args=job["args"],
        log_folder=job["log_folder"],
        side_channels=[engine, parameters, statistics],
    )
    env.reset()
    return env, statistics


def play(job: dict[str, Any], out: str) -> None:
    """Play scripted actions, and save all that was observed as `out`.npz and `out`.json."""
    from mlagents_envs.base_env import ActionTuple

    env, statistics = start(job)
    rows, arrays = [], {}
    for step in range(job["steps"]):
        for name, spec in env.behavior_specs.items():
            decisions, endings = env.get_steps(name)
            for done, batch in [(True, endings), (False, decisions)]:
                for index, unity_id in enumerate(batch.agent_id.tolist()):
                    key = f"{step} {name} {unity_id} {done}"
                    cut_short = done and bool(batch.interrupted[index])
                    rewards = [float(batch.reward[index]), float(batch.group_reward[index])]
                    rows.append([key, *rewards, int(batch.group_id[index]), cut_short])
                    for sensor, values in enumerate(batch.obs):
                        arrays[f"{key} obs_{sensor}"] = values[index]
                    if not done and batch.action_mask is not None:
                        forbidden = np.concatenate([each[index] for each in batch.action_mask])
                        arrays[f"{key} action_mask"] = ~forbidden
            sizes = spec.action_spec.continuous_size, spec.action_spec.discrete_branches
            if chosen := [scripted_action(step, each, *sizes) for each in decisions.agent_id]:
                env.set_actions(name, ActionTuple(*map(np.array, zip(*chosen, strict=True))))
        env.step()
    reported = {k: [value for value, _ in v] for k, v in statistics.get_and_reset_stats().items()}
    env.close()
    np.savez(f"{out}.npz", **arrays)
    Path(f"{out}.json").write_text(json.dumps({"rows": rows, "statistics": reported}))


def time_exchanges(job: dict[str, Any], out: str) -> None:
    """Save the mean seconds of an exchange as `out`.json."""
    env, _ = start(job)
    ((name, spec),) = env.behavior_specs.items()
    actions = spec.action_spec.random_action(len(env.get_steps(name)[0]))
    began = time.perf_counter()
    for _ in range(job["steps"]):
        env.set_actions(name, actions)
        env.step()
        env.get_steps(name)
    Path(f"{out}.json").write_text(json.dumps((time.perf_counter() - began) / job["steps"]))
    env.close()


if __name__ == "__main__":
    grpc.server = loopback_server
    if (command := sys.argv.pop(1)) == "learn":
        from mlagents.trainers.learn import main

        main()
    else:
        work = {"play": play, "time": time_exchanges}[command]
        work(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
