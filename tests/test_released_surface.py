"""What the docs of a release promise: names, flags, spec keys, and what their code receives.

An addition passes these tests. A removal, a rename or a changed default fails them, and breaks
somebody's script or stored run. So they import only public names, and are extended but not edited.
"""

import importlib
import inspect
import json
import runpy
import shlex
import sys
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

import envs.meltingpot
import envs.probes
import envs.unity
import harness
import harness.methods
from tests.support import QUICK, ROOT, lines, summary

HERE = "tests.test_released_surface"
BUILD = ROOT / "tests" / "players" / "balance.x86_64"


def lacking(holder, names):
    """Returns those of the space-separated `names` that are not attributes of `holder`."""
    return [name for name in names.split() if not hasattr(holder, name)]


def find(reference):
    module, _, path = reference.partition(":")
    found = importlib.import_module(module)
    for name in path.split("."):
        found = getattr(found, name)
    return found


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """A finished run of the identity probe."""
    folder = tmp_path_factory.mktemp("released")
    return harness.run(QUICK, results_dir=folder, local=True, quiet=True)


# Python names


def released_run(
    spec=None,
    *,
    overrides=None,
    results_dir=None,
    run_id=None,
    resume=False,
    init_from=None,
    local=False,
    quiet=False,
    address=None,
): ...


def vector_env(
    substrate,
    games,
    *,
    roles=None,
    observations=None,
    downsample=True,
    deterministic=True,
    engine="auto",
): ...


# For each public callable, a function that has its released parameters.
SIGNATURES = {
    "harness:run": released_run,
    "harness:load_policy": lambda folder, weights="latest", seed=None: ...,
    "harness:Policy.act": lambda self, observations, greedy=False: ...,
    "harness:Policy.reset": lambda self: ...,
    **{
        f"harness:Policy.{name}": lambda self, observations: ...
        for name in ("probabilities", "logits", "values")
    },
    "harness:load_results": lambda *paths: ...,
    "harness:load_population": lambda run, weights="latest", greedy=False: ...,
    "harness.methods:Algorithm": lambda spec, networks, learner: ...,
    "harness.methods:Algorithm.prepare_batch": lambda self, batch: ...,
    "harness.methods:Algorithm.minibatches": lambda self, data, count, seed: ...,
    "harness.methods:Algorithm.loss": lambda self, minibatch, schedules: ...,
    "harness.methods:Algorithm.after_step": lambda self: ...,
    "harness.methods:Algorithm.steps": lambda self, batch: ...,
    "harness.methods:Algorithm.spaces": lambda self, policy=None: ...,
    "harness.methods:Algorithm.log": lambda self, name, value: ...,
    "harness.methods:Ppo.loss_terms": lambda self, minibatch, outputs, schedules: ...,
    "harness.methods:RewardModel": lambda spec, spaces: ...,
    "harness.methods:RewardModel.reward": lambda self, steps: ...,
    "harness.methods:RewardModel.loss": lambda self, steps: ...,
    "harness.methods:Steps.discounted_sums": lambda self, values, factor: ...,
    "harness.methods:Network.forward": lambda self, inputs, state: ...,
    "harness.methods:Network.critic": lambda self, inputs, outputs: ...,
    "harness.methods:teammate_mean": lambda messages, team: ...,
    "harness.methods:teammate_mask": lambda team: ...,
    "envs.meltingpot:MeltingPotEnv.state": lambda self: ...,
    "envs.meltingpot:MeltingPotEnv": lambda config=None, **settings: ...,
    "envs.meltingpot:MeltingPotEnv.reset": lambda self, *, seed=None, options=None: ...,
    "envs.meltingpot:MeltingPotEnv.step": lambda self, action_dict: ...,
    "envs.meltingpot:MeltingPotEnv.render": lambda self: ...,
    "envs.meltingpot:MeltingPotEnv.events": lambda self: ...,
    "envs.meltingpot:MeltingPotEnv.close": lambda self: ...,
    "envs.meltingpot:MeltingPotVectorEnv": vector_env,
    "envs.meltingpot:MeltingPotVectorEnv.reset": lambda self, seed=None: ...,
    "envs.meltingpot:MeltingPotVectorEnv.step": lambda self, actions: ...,
    "envs.meltingpot:MeltingPotVectorEnv.render": lambda self, game=0: ...,
    "envs.unity:UnityEnv": lambda config=None, **options: ...,
    "envs.unity:UnityEnv.reset": lambda self, *, seed=None, options=None: ...,
    "envs.unity:UnityEnv.step": lambda self, action_dict: ...,
    "envs.unity:UnityEnv.set_parameters": lambda self, parameters: ...,
    "envs.unity:UnityEnv.take_statistics": lambda self: ...,
    "envs.unity:UnityEnv.close": lambda self: ...,
    "envs.unity:SideChannel.on_message": lambda self, message: ...,
    "envs.unity:SideChannel.send": lambda self, payload: ...,
    "envs.unity:Reader": lambda payload: ...,
    "envs.unity:pack": lambda *values: ...,
    # Stored specs name the rest, so their modules cannot move either.
    "envs.probes:Identity": lambda players=2: ...,
    "envs.probes:Memory": lambda players=2, length=4: ...,
    "envs.probes:Memory.set_parameters": lambda self, parameters: ...,
    "envs.probes:Truncation": lambda: ...,
    "harness.recipes.coins:OwnColour": lambda shapes: ...,
    "harness.recipes.commons_harvest:spare_the_last_apples": lambda rewards, observations, infos: (
        ...
    ),
    "harness.recipes.territory_rooms:FirstClaims": lambda: ...,
    "harness.recipes.territory_rooms:FirstClaims.__call__": (
        lambda self, rewards, observations, infos: ...
    ),
}


@pytest.mark.parametrize("reference", SIGNATURES)
def test_a_call_that_worked_still_works(reference):
    released = inspect.signature(SIGNATURES[reference]).parameters
    current = inspect.signature(find(reference)).parameters

    def described(parameters):
        return [(each.name, each.kind, each.default) for each in parameters]

    def positional(parameters):
        return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    kept = [each for each in current.values() if each.name in released]
    assert described(kept) == described(released.values())
    assert positional(current.values())[: len(positional(kept))] == positional(kept)
    for added in [each for each in current.values() if each.name not in released]:
        is_variadic = added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD)
        assert is_variadic or added.default is not added.empty, f"{added.name} needs a default"


@pytest.mark.parametrize(
    ("module", "names"),
    [
        (harness, "InputError Policy Results RunError RunResult load_policy load_results run"),
        (
            harness.methods,
            "Algorithm Distribution Dqn Mappo Needs Network Ppo Qmix RewardModel Sac Schedule "
            "Spaces Steps Vdn teammate_mask teammate_mean",
        ),
        (
            envs.meltingpot,
            "MeltingPotEnv MeltingPotVectorEnv VectorStep SUBSTRATES COMPILED_SUBSTRATES",
        ),
        (envs.unity, "Reader SideChannel UnityEnv UnityError pack"),
    ],
    ids=["harness", "harness.methods", "envs.meltingpot", "envs.unity"],
)
def test_packages_export_their_names(module, names):
    assert lacking(module, names) == []
    assert set(module.__all__) >= set(names.split())


def test_a_result_has_its_fields_and_its_policy_plays(result):
    assert isinstance(result, harness.RunResult)
    assert (result.status, result.stop_criterion) == ("finished", "env_steps")
    assert (result.env_steps, result.agent_steps, result.episodes) == (300, 600, 30)
    assert (result.exports, result.phases, result.runs) == ({}, (), ())
    assert (result.report, result.url) == (None, None)
    assert lacking(result, "stop_reason seconds return_per_capita") == []
    assert result.policies == {"shared": result.folder / "policies" / "shared"}

    policy = harness.load_policy(result.policies["shared"], "best")
    assert isinstance(policy, harness.Policy)
    observations, _ = envs.probes.Identity().reset(seed=0)
    assert policy.act(observations).keys() == observations.keys()


class Failing(RLlibCallback):
    def on_train_result(self, **kwargs):
        raise KeyError("on purpose")


def test_errors_have_their_classes(train):
    assert issubclass(envs.unity.UnityError, Exception)
    with pytest.raises(harness.InputError):
        train({"no_such_key": 1})
    with pytest.raises(harness.RunError) as failure:
        train({"callbacks": f"{HERE}:Failing"})
    assert failure.value.result.status == "failed"


def test_melting_pot_takes_its_settings_and_has_its_attributes():
    settings = {"roles": ["default"] * 2, "observations": ["RGB"], "deterministic": True}
    env = envs.meltingpot.MeltingPotEnv({"substrate": "coins"}, downsample=True, **settings)
    assert isinstance(env, MultiAgentEnv)
    assert env.possible_agents == ["player_0", "player_1"]
    assert env.observation_spaces["player_0"]["RGB"].shape == (11, 11, 3)
    optional = "agent_roles agent_teams event_names episode_length decoding_seconds"
    assert lacking(env, f"agents action_spaces {optional}") == []
    assert len(envs.meltingpot.SUBSTRATES) >= 49


class Channel(envs.unity.SideChannel):
    channel_id = "621f0a70-4f87-11ea-a6bf-784f4387d1f7"


def test_unity_takes_its_options(tmp_path):
    """Options are checked by name first, so the error about the build shows that all are known."""
    options = yaml.safe_load(
        """{args: [], parameters: {}, num_areas: 1, timeout: 5, no_graphics: true, seed: 0,
        port: null, episode_steps: 1000, max_agents: 256, time_scale: 20, width: 84, height: 84,
        quality_level: 5, target_frame_rate: -1, capture_frame_rate: 60}"""
    )
    options |= {"side_channels": [Channel], "log_folder": str(tmp_path)}
    with pytest.raises(envs.unity.UnityError, match="absent_build"):
        envs.unity.UnityEnv({"path": str(tmp_path / "absent_build")}, **options)
    assert issubclass(envs.unity.UnityEnv, MultiAgentEnv)


def test_a_side_channel_message_is_read_as_it_was_packed():
    payload = envs.unity.pack(True, 3, 0.5, "level", [1.0, 2.0])
    message = envs.unity.Reader(payload)
    assert (message.read_bool(), message.read_int(), message.read_float()) == (True, 3, 0.5)
    assert (message.read_string(), message.read_floats()) == ("level", [1.0, 2.0])
    assert message.payload == payload


# Commands and flags

# For each command: its positional arguments, then each flag with a value that it takes.
FLAGS = {
    "train": """
        --exp x --list --dry-run --set a=1 --results-dir x --run-id x --resume --resume x
        --resume-or-start --init-from x --seed 1 --seeds 2 --address x --num-workers 1
        --num-learners 1 --num-gpus 1 --algo ppo --downsample --downsample False --local --no-tune
        --as-test --logging DEBUG --logging INFO --logging WARN --logging WARNING --logging ERROR
        --framework torch --wandb --wandb False --force --initialize-from x --inference
        --deterministic --env x --num-envs 1 --num-areas 1 --base-port 1 --timeout-wait 1
        --no-graphics --no-graphics False --no-graphics-monitor --no-graphics-monitor False
        --time-scale 1 --width 1 --height 1 --quality-level 1 --target-frame-rate 1
        --capture-frame-rate 1""",
    "evaluate": """RUN OTHER
        --scenario x --episodes 1 --weights latest --weights best --greedy --seed 1 --video
        --cross-play --baselines x --bots x --json --max-length 1 --set a=1 --env x
        --num-workers 1 --local --address x --wandb --exp x --results-dir x --with x --players 1
        --trajectories --observations""",
    "play": "RUN --player 1 --scenario x --bots x --weights best --fps 1 --seed 1 --set a=1",
    "report": """RUN OTHER
        --out x --figures svg --figures pdf --label x --metric x --smooth 1 --size column""",
    "export": "RUN --out x --weights latest --weights best --policy x",
    "submit": """
        --address x --detach --include x --runtime-env x --python x --list --show x --follow x
        --stop x""",
    "dashboard": " --project x --entity x --name x",
    "sync": "RUN --include-online",
}


@pytest.mark.parametrize("command", FLAGS)
@pytest.mark.parametrize("separator", "-_")
def test_every_flag_is_taken(cli, command, separator):
    """A command names the first argument that it does not know, and then does nothing."""
    positional, *flags = FLAGS[command].split(" --")
    for flag in flags:
        arguments = f"{positional} --{flag.replace('-', separator)} --sentinel".split()
        status, _, errors = cli(command, *arguments)
        assert status == 2, flag
        assert "--sentinel is not a flag" in errors, flag


@pytest.mark.parametrize("command", FLAGS)
@pytest.mark.parametrize("form", ["python -m harness.COMMAND", "harness COMMAND"])
def test_every_command_starts_in_both_ways(monkeypatch, capsys, command, form):
    module = f"harness.{command}" if form.startswith("python") else "harness"
    arguments = ["--help"] if form.startswith("python") else [command, "--help"]
    monkeypatch.setattr(sys, "argv", [module, *arguments])
    with pytest.raises(SystemExit) as exit_:
        runpy.run_module(module, run_name="__main__")
    assert exit_.value.code == 0
    assert f"harness {command}" in capsys.readouterr().out


def test_evaluate_keeps_its_defaults(cli, result):
    status, output, errors = cli("evaluate", result.folder, "--local", "--json")
    assert status == 0, errors
    (entry,) = json.loads(output)
    assert (entry["scenario"], entry["episodes"]) == ("own", 100)
    assert entry.keys() >= {"focal_per_capita_return", "standard_error"}
    (stored,) = result.folder.glob("evaluations/*/results.json")
    assert_contains(
        json.loads(stored.read_text()), {"weights": "latest", "greedy": False, "seed": 0}
    )


def test_every_shipped_experiment_is_listed(cli):
    released = """al_harvest benchmark chicken_self_play clean_up clean_up_dqn clean_up_impala
        clean_up_long clean_up_mappo clean_up_phases clean_up_sac clean_up_social clean_up_sweep
        coins commons_harvest cooking cooking_partners own_parts pd_arena territory_rooms unity
        unity_appo baseline connect_four social_influence"""
    _, output, _ = cli("train", "--list")
    listed = {line.split()[0] for line in output.splitlines() if line.strip()}
    assert listed >= set(released.split())


# Spec keys

CASES = yaml.safe_load(Path(__file__).with_name("released_specs.yaml").read_text())


def assert_contains(actual, expected, key="spec"):
    """Mappings may have gained keys. An expected None is a key without a value."""
    if isinstance(expected, dict) and expected:
        assert isinstance(actual, dict), key
        for name, value in expected.items():
            assert_contains(actual.get(name), value, f"{key}.{name}")
    elif isinstance(expected, list) and isinstance(actual, list):
        assert len(actual) == len(expected), key
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{key}.{index}")
    else:
        assert actual == expected, key


def dry_run(cli, given, flags=""):
    """Returns the resolved form of a small spec that has the top-level keys of `given`."""
    spec = {"env": {"factory": "envs.probes:Identity"}, "stop": {"env_steps": 100_000}, **given}
    Path("case.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    words = shlex.split(flags.replace("\\", "\\\\"))  # Windows' paths have backslashes.
    status, output, errors = cli("train", "--exp", "case.yaml", "--dry-run", *words)
    assert status == 0, errors
    return yaml.safe_load(output)


@pytest.mark.parametrize("name", CASES)
def test_spec_keys_are_taken_and_keep_their_defaults(cli, result, name):
    text = yaml.safe_dump(CASES[name], sort_keys=False)
    case = yaml.safe_load(text.replace("$RUN", str(result.folder)).replace("$BUILD", str(BUILD)))
    assert_contains(dry_run(cli, case["given"]), case.get("resolved", case["given"]))


def test_flags_set_their_spec_keys(cli, result):
    flags = f"""--seed 3 --algo dqn --num-workers 1 --num-learners 1 --num-gpus 0.5 --wandb False
        --init-from {result.folder} --set network.hidden=[32] --set stop.time=1m"""
    expected = """{seed: 3, algorithm: {name: dqn}, resources: {runners: 1, learners: 1, gpus: 0.5},
        wandb: {enabled: false}, network: {hidden: [32]}, stop: {time: 60}}"""
    resolved = dry_run(cli, {}, flags)
    assert_contains(resolved, yaml.safe_load(expected))
    assert resolved["init_from"]["run"] == str(result.folder)

    assert dry_run(cli, {"env": "coins"}, "--downsample False")["env"]["downsample"] is False
    assert int(dry_run(cli, {}, "--seeds 2")["seeds"]) == 2


def test_a_sweep_keeps_its_defaults(train):
    """The spec of a sweep leaves its defaults out, so only a run shows them."""
    sweep = {"parameters": {"algorithm.gamma": [0.9, 0.8]}}
    finished = train({"sweep": sweep, "stop.env_steps": 100})
    grid = [{"settings": {"algorithm.gamma": gamma}} for gamma in (0.9, 0.8)]
    expected = {"metric": "return_per_capita", "goal": "max", "runs": grid}
    assert_contains(summary(finished.folder), expected, "summary")
    assert [run.folder.name for run in finished.runs] == ["trial-000", "trial-001"]


@pytest.mark.parametrize("last_flag", ["--env-args", "--env_args"])
def test_unity_flags_set_their_spec_keys(cli, last_flag):
    flags = f"""--env {BUILD} --num-envs 2 --num-areas 3 --base-port 6000 --timeout-wait 5
        --no-graphics --no-graphics-monitor --time-scale 2 --width 10 --height 20 --quality-level 1
        --target-frame-rate 30 --capture-frame-rate 40 {last_flag} --own_flag two"""
    expected = """{resources: {envs_per_runner: 2}, env: {num_areas: 3, base_port: 6000, timeout: 5,
        no_graphics: true, no_graphics_monitor: true, time_scale: 2, width: 10, height: 20,
        quality_level: 1, target_frame_rate: 30, capture_frame_rate: 40,
        args: [--own_flag, two]}}"""
    resolved = dry_run(cli, {"env": "unity"}, flags)
    assert_contains(resolved, yaml.safe_load(expected))
    assert resolved["env"]["path"] == str(BUILD)


# What users' code receives

AGENTS = ["agent_0", "agent_1"]
# Two updates, in each of which both runners play one episode of the identity probe.
TWO_UPDATES = {
    "stop.env_steps": 40,
    "algorithm.env_steps_per_update": 20,
    "resources.runners": 2,
}
INSPECTED = {
    **TWO_UPDATES,
    "callbacks": f"{HERE}:Inspector",
    "network": {"hidden": [32], "lstm": 8, "sequence_length": 4},
    "network.agent_id": True,
    "network.previous_action": True,
    "shaping.bonuses.scored": 1,
}
LOGGING_HOOKS = {
    *("on_algorithm_init", "on_train_result", "on_environment_created", "on_sample_end"),
    *("on_episode_created", "on_episode_start", "on_episode_step", "on_episode_end"),
}


def check_algorithm(algorithm):
    assert lacking(algorithm, "config iteration metrics") == []
    assert list(algorithm.get_weights()) == ["shared"]
    assert list(algorithm.learner_group.get_weights()) == ["shared"]
    replies = algorithm.learner_group.foreach_learner(lambda learner: list(learner.module.keys()))
    assert [reply.get() for reply in replies] == [["shared"]]
    runners = algorithm.env_runner_group.foreach_env_runner(
        lambda runner: (runner.worker_index, list(runner.module.keys())), local_env_runner=False
    )
    assert sorted(runners) == [(1, ["shared"]), (2, ["shared"])]


def check_episode_hook(*, episode, env, env_index, env_runner, rl_module, **kwargs):
    assert isinstance(episode, MultiAgentEpisode)
    assert isinstance(env, envs.probes.Identity)
    assert env_index == 0
    assert env_runner.worker_index in (1, 2)
    assert lacking(env_runner, "config metrics") == []
    assert rl_module is env_runner.module
    module = rl_module["shared"]
    assert isinstance(module, torch.nn.Module)
    assert lacking(module, "forward_inference compute_values get_state") == []


def check_rollout(samples):
    assert (samples.env_steps, samples.agent_steps) == (10, {"shared": 20})
    assert list(samples.fragments) == ["shared"]
    (episode,) = samples.episodes
    assert_contains(episode, {"env_steps": 10, "length": 10, "truncated": False})
    assert episode.keys() >= {"return_per_capita", "seed", "social"}
    for agent in AGENTS:
        own = episode["agents"][agent]
        assert (own["policy"], own["agent_steps"]) == ("shared", 10)
        assert own["shaped_return"] == 2 * own["return"] == 2 * own["behaviour"].get("scored", 0)
    shaped_total = sum(own["shaped_return"] for own in episode["agents"].values())
    assert samples.fragments["shared"].steps["reward"].sum() == shaped_total


def check_fragment(fragment):
    """Each of two agents has ten decisions and a row to bootstrap from."""
    shapes = {
        "inputs": {"observation": (22, 4), "agent_index": (22,), "previous_action": (22, 1)},
        "steps": {
            "action": (22, 1),
            **dict.fromkeys(["log_prob", "reward", "tick", "weight_version"], (22,)),
        },
        "sequences": dict.fromkeys(
            ["length", "terminated", "is_open", "episode", "track", "agent", "group"], (2,)
        ),
    }
    for table, columns in shapes.items():
        assert {name: getattr(fragment, table)[name].shape for name in columns} == columns
    assert fragment.steps["tick"].tolist() == [*range(11), *range(11)]
    assert (fragment.chunk_length, fragment.memories.shape) == (4, (6, 16))
    assert fragment.agent_steps == 20
    assert np.flatnonzero(~fragment.is_decision()).tolist() == [10, 21]


class Inspector(RLlibCallback):
    """Checks each hook's arguments in the process that calls it, and logs that it has done so."""

    checkpoints: ClassVar[list] = []

    def on_algorithm_init(self, *, algorithm, metrics_logger, **kwargs):
        check_algorithm(algorithm)
        metrics_logger.log_value("on_algorithm_init", 1)

    def on_train_result(self, *, algorithm, metrics_logger, result, **kwargs):
        check_algorithm(algorithm)
        assert result["training_iteration"] == algorithm.iteration
        assert result["num_env_steps_sampled_lifetime"] == 20 * algorithm.iteration
        assert result["env_runners"]["episode_len_mean"] == 10
        assert result["env_runners"].keys() >= {"episode_return_mean", "on_episode_end"}
        assert result.keys() >= {"timers", "done", "time_this_iter_s", "time_total_s", "config"}
        metrics_logger.log_value("on_train_result", 1)

    def on_environment_created(self, *, env, env_context, env_runner, metrics_logger, **kwargs):
        assert isinstance(env, envs.probes.Identity)
        assert isinstance(env_context, EnvContext)
        assert (env_context.worker_index, env_context.vector_index) == (env_runner.worker_index, 0)
        metrics_logger.log_value("on_environment_created", 1)

    def on_episode_created(self, *, episode, metrics_logger, **kwargs):
        check_episode_hook(episode=episode, **kwargs)
        assert not episode.agent_ids
        metrics_logger.log_value("on_episode_created", 1)

    def on_episode_start(self, *, episode, metrics_logger, **kwargs):
        check_episode_hook(episode=episode, **kwargs)
        assert sorted(episode.get_observations(-1)) == AGENTS
        episode.custom_data["steps"] = 0
        metrics_logger.log_value("on_episode_start", 1)

    def on_episode_step(self, *, episode, metrics_logger, **kwargs):
        check_episode_hook(episode=episode, **kwargs)
        episode.custom_data["steps"] += 1
        assert len(episode) == episode.custom_data["steps"]
        assert sorted(episode.get_actions(-1)) == AGENTS
        metrics_logger.log_value("on_episode_step", 1)

    def on_episode_end(self, *, episode, prev_episode_chunks, metrics_logger, **kwargs):
        check_episode_hook(episode=episode, **kwargs)
        assert (episode.is_terminated, len(episode), prev_episode_chunks) == (True, 10, [])
        assert episode.module_for("agent_0") == "shared"
        own = episode.agent_episodes["agent_0"]
        assert own.extra_model_outputs.keys() >= {"action_logp", "action_dist_inputs"}
        # The rewards are the game's own, without the bonus.
        assert own.get_return() == sum("events" in info for info in own.get_infos())
        metrics_logger.log_value("on_episode_end", 1)

    def on_sample_end(self, *, samples, env_runner, metrics_logger, **kwargs):
        check_rollout(samples)
        check_fragment(samples.fragments["shared"])
        metrics_logger.log_value("on_sample_end", 1)

    def on_checkpoint_saved(
        self, *, policy, checkpoint, policy_folder, env_steps, statistics, **kwargs
    ):
        assert (checkpoint / "manifest.json").exists()
        assert "return_per_capita" in statistics
        self.checkpoints.append((policy, policy_folder, env_steps))


@pytest.mark.parametrize("local", [True, pytest.param(False, marks=pytest.mark.system)])
def test_every_hook_gets_its_arguments(train, local):
    Inspector.checkpoints.clear()
    finished = train(INSPECTED, local=local)
    logged = {name for line in lines(finished.folder) for name in line["custom"]}
    assert logged >= LOGGING_HOOKS
    assert Inspector.checkpoints[-1] == ("shared", finished.policies["shared"], 40)


class Doubling:
    """A shaping function that keeps, for each episode, the arguments of every call."""

    episodes: ClassVar[list] = []

    def __init__(self):
        self.calls = []

    def __call__(self, rewards, observations, infos, /):
        if not self.calls:
            self.episodes.append(self.calls)
        self.calls.append((dict(rewards), observations, infos))
        return {"agent_0": 2 * rewards["agent_0"]}


class Recording(RLlibCallback):
    episodes: ClassVar[list] = []

    def on_episode_end(self, *, episode, **kwargs):
        self.episodes.append(episode.agent_episodes["agent_0"])


def test_a_shaping_function_gets_shaped_rewards_and_what_the_step_returned(train):
    Doubling.episodes.clear()
    Recording.episodes.clear()
    shaping = {"function": f"{HERE}:Doubling", "bonuses": {"scored": 0.5}}
    finished = train({**TWO_UPDATES, "shaping": shaping, "callbacks": f"{HERE}:Recording"})

    assert [len(calls) for calls in Doubling.episodes] == [10] * 4
    for calls, episode in zip(Doubling.episodes, Recording.episodes, strict=True):
        for step, (rewards, observations, infos) in enumerate(calls):
            assert sorted(rewards) == sorted(observations) == AGENTS
            assert rewards["agent_0"] == 1.5 * episode.get_rewards(step)
            assert (observations["agent_0"] == episode.get_observations(step + 1)).all()
            assert infos.get("agent_0", {}) == episode.get_infos(step + 1)
    for line in lines(finished.folder, "episodes.jsonl"):
        changed, left_out = (line["agents"][agent] for agent in AGENTS)
        assert changed["shaped_return"] == 3 * changed["return"]
        assert left_out["shaped_return"] == 1.5 * left_out["return"]


class Encoder(torch.nn.Module):
    """Keeps the shapes that it was made from, and the first observation of every batch."""

    seen: ClassVar[list] = []

    def __init__(self, shapes, /, *, features):
        super().__init__()
        self.shapes = shapes
        self.layer = torch.nn.Linear(sum(map(np.prod, shapes.values())), features)

    def forward(self, observations, /):
        self.seen.append((self.shapes, {name: each[0] for name, each in observations.items()}))
        return self.layer(torch.cat([each.flatten(1) for each in observations.values()], 1))


class Pictured(envs.probes.Identity):
    """Always shows a white picture and the last of three choices."""

    def __init__(self):
        super().__init__()
        picture = gym.spaces.Box(0, 255, (2, 3, 1), np.uint8)
        space = gym.spaces.Dict(picture=picture, choice=gym.spaces.Discrete(3))
        self.observation_spaces = dict.fromkeys(AGENTS, space)
        self.shown = dict.fromkeys(AGENTS, {"picture": picture.high, "choice": 2})  # noqa: RUF024

    def reset(self, **kwargs):
        return self.shown, super().reset(**kwargs)[1]

    def step(self, action_dict):
        return self.shown, *super().step(action_dict)[1:]


def train_encoder(train, factory):
    """Returns the shapes that the encoder was made from, and the last observation that it saw."""
    network = {"encoder": f"{HERE}:Encoder", "encoder_args": {"features": 3}}
    Encoder.seen.clear()
    train({**TWO_UPDATES, "network": network, "env.factory": factory})
    return Encoder.seen[-1]


def test_an_encoder_gets_a_bare_observation_under_one_key(train):
    shapes, observation = train_encoder(train, "envs.probes:Identity")
    assert shapes == {"observation": (4,)}
    assert observation["observation"].shape == (4,)


def test_an_encoder_gets_pixels_from_0_to_1_and_choices_one_hot(train):
    shapes, observation = train_encoder(train, f"{HERE}:Pictured")
    assert shapes == {"picture": (2, 3, 1), "choice": (3,)}
    torch.testing.assert_close(observation["picture"], torch.ones(2, 3, 1))
    torch.testing.assert_close(observation["choice"], torch.tensor([0.0, 0.0, 1.0]))
