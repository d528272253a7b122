"""What a run that has GPUs does on them, and what it says of the rest."""

import importlib.util

import pytest
from ray.rllib.callbacks.callbacks import RLlibCallback

from harness.errors import InputError
from harness.planning import devices, planner
from harness.planning.describe import describe_path, describe_plan
from harness.planning.room import Room
from tests.support import phases_of
from tests.support.devices import needs_the_extra

pytestmark = needs_the_extra

ROOM = Room(cores=16, memory=10**11, threads=16)
LARGE = "benchmark_large"
LONG = {"stop.iterations": 10**4}


class Watching(RLlibCallback):
    def on_episode_step(self, **arguments):
        pass


class Reading(RLlibCallback):
    def on_train_result(self, **arguments):
        pass


def plan_for(name, overrides=None):
    phase = phases_of(name, {"resources.gpus": 1} | (overrides or {}))[0]
    return planner.make_plan(phase, False, ROOM, is_new=True)


@pytest.fixture
def keeps_the_gpu(monkeypatch):
    monkeypatch.setattr(devices, "is_faster_without_gpu", lambda *_: False)


@pytest.mark.parametrize(
    ("name", "is_used"),
    [
        *((name, False) for name in ("clean_up", "benchmark", "clean_up_dqn", "pd_arena")),
        *((name, True) for name in (LARGE, "clean_up_gpu", "baseline_gpu")),
    ],
)
def test_a_run_that_a_gpu_would_slow_is_the_run_without_one_and_says_so(name, is_used):
    plan, phase = plan_for(name), phases_of(name, {"resources.gpus": 1})[0]
    warnings = list(planner.warnings_about(phase, plan, False))
    assert plan.path.device_games == is_used
    assert any("The GPU is not used" in each for each in warnings) != is_used
    if not is_used:
        on_cpu = plan_for(name, {"resources.gpus": 0})
        assert (plan.spec, plan.path) == (on_cpu.spec, on_cpu.path)


def test_a_run_says_that_users_code_has_no_graphs_until_it_is_vouched_for():
    own = {"callbacks": f"{__name__}:Reading"}
    assert any("Reading. If that keeps" in line for line in describe_path(plan_for(LARGE, own)))
    vouched = plan_for(LARGE, own | {"resources.cuda_graphs": True})
    assert not any("CUDA graphs" in line for line in describe_path(vouched))


@pytest.mark.parametrize(
    ("name", "overrides", "workers", "games"),
    [
        (LARGE, {}, 1, 2048),
        (LARGE, {"stop.iterations": 32}, 1, 512),
        (LARGE, LONG | {"resources.gpus": 3}, 3, 512),
        (LARGE, {"resources.runners": 3, "resources.envs_per_runner": 100}, 1, 300),
        ("benchmark", LONG, 1, 128),
        ("clean_up", {"env.device": "cuda"}, 1, 32),
    ],
)
def test_each_gpu_plays_its_games_in_one_batch(keeps_the_gpu, name, overrides, workers, games):
    plan = plan_for(name, overrides)
    path, resources = plan.path, plan.spec.resources
    assert (path.device_games, path.device_samples, plan.shares_networks) == (True,) * 3
    assert (path.device, path.kernels, path.runner_processes) == ("cuda", False, False)
    assert (resources.runner_count, resources.envs_per_runner) == (workers, games)
    is_merged = name == "benchmark" or "resources.runners" in overrides
    assert any("as one runner" in line for line in describe_plan(plan)) == is_merged


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"env.engine": "lua"}, "only Melting Pot's compiled engine"),
        ({"callbacks": f"{__name__}:Watching"}, "Watching has a hook"),
        ({"shaping.function": "tests.saved_games:Streaks"}, "a shaping function"),
        ({"shaping.svo": {"choices": [0, 45]}, "network.preferences": []}, "social preferences"),
        ({"algorithm.name": "appo"}, "with max_lag"),
        ({"algorithm.name": "mappo", "algorithm.global_state": True}, "the global state"),
        ({"stop.policy_agent_steps": 10**7}, "a count of agent steps"),
        (
            {"curriculum": [{"name": "short", "env": {"max_length": 70}}]},
            "a lesson changes or resets them",
        ),
        (
            {
                "population.guests.moody": {"script": "tests.saved_games:Moody"},
                "population.mix": {"learner": 0.5, "moody": 0.5},
            },
            "a scripted policy",
        ),
    ],
)
def test_what_needs_the_host_plays_on_the_cpu_and_is_refused_if_the_gpu_is_demanded(
    keeps_the_gpu, overrides, words
):
    plan = plan_for(LARGE, overrides)
    (line,) = (each for each in describe_path(plan) if each.startswith("The games play on"))
    assert not plan.path.device_games
    assert "the CPU, because" in line and words in line
    with pytest.raises(InputError, match=f"env.device: .*{words}.*Set it to auto"):
        plan_for(LARGE, overrides | {"env.device": "cuda"})


def test_the_gpu_must_be_asked_for_and_the_extra_installed(keeps_the_gpu, monkeypatch):
    with pytest.raises(InputError, match="--num-gpus 1"):
        plan_for(LARGE, {"resources.gpus": 0, "env.device": "cuda"})
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: n != "numba_cuda" and find(n, *a)
    )
    assert any('pip install ".[gpu]"' in line for line in describe_path(plan_for(LARGE)))


@pytest.mark.parametrize(
    ("name", "overrides", "acting", "learning"),
    [
        ("clean_up", {}, "cpu", "cuda"),
        ("benchmark", {}, "cpu", "cuda"),
        ("connect_four", {}, "cpu", "cuda"),
        ("connect_four", {"network": {"kind": "mlp", "hidden": [16]}}, "cpu", "cpu"),
        ("clean_up_dqn", {}, "cpu", "cpu"),
        ("clean_up_dqn", {"algorithm.minibatch_size": 8192}, "cpu", "cuda"),
        (LARGE, {"env.device": "cpu", "resources.runners": 1}, "cuda", "cuda"),
    ],
)
def test_games_on_the_cpu_act_and_learn_where_that_is_faster(
    keeps_the_gpu, name, overrides, acting, learning
):
    plan = plan_for(name, overrides)
    assert not plan.path.device_games
    assert (plan.path.acting_device, plan.path.device) == (acting, learning)
    warnings = planner.warnings_about(phases_of(name)[0], plan, False)
    assert any("The GPU is not used" in each for each in warnings) == (learning == "cpu")


def test_a_dry_run_says_where_the_games_and_their_samples_are(cli):
    _, output, errors = cli("train", "--exp", "baseline_gpu", "--dry-run")
    assert "It plays 512 games on 1 GPU, and it learns on a GPU." in output + errors
    assert "The samples stay on the GPU." in output + errors
