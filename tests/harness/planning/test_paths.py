"""No shipped experiment falls from the fast path that it is meant to take."""

import sys

import pytest
from ray.rllib.callbacks.callbacks import RLlibCallback

from harness.methods import Ppo
from harness.planning import planner
from harness.planning.room import Room
from harness.spec import sources
from tests.support import phases_of

TWO_CORES = Room(cores=2, memory=10**10, threads=2)
FAST = "arrays kernels values"
OTHER_PATHS = {
    **dict.fromkeys(["baseline_gpu", "clean_up_gpu"], "arrays values"),
    "coins": "arrays values",  # It has an encoder.
    "cooking": "arrays tiles values",
    "own_parts": "arrays values processes",  # It has an encoder, and code for each step.
    "connect_four": "processes",
    "unity": "kernels",
    "unity_appo": "kernels processes",
} | {f"clean_up_{name}": "arrays kernels" for name in ("dqn", "sac", "impala", "mappo")}


class Reports(RLlibCallback):
    def on_train_result(self, **arguments):
        pass


class Samples(RLlibCallback):
    def on_sample_end(self, **arguments):
        pass


class Own(Ppo):
    pass


def plan_for(name, overrides=None):
    return planner.make_plan(phases_of(name, overrides)[0], False, TWO_CORES, is_new=True)


def parts_of(path):
    taken = {
        "arrays": path.arrays,
        "kernels": path.kernels,
        "tiles": path.tiles,
        "values": path.values_from_acting,
        "processes": path.runner_processes,
    }
    return " ".join(part for part in taken if taken[part])


@pytest.mark.parametrize("name", sources.shipped_experiments())
def test_a_shipped_experiment_takes_its_path(name):
    if name.endswith("_gpu") and sys.platform != "linux":
        pytest.skip("the extra gpu is not installed")
    plan = plan_for(name)
    assert parts_of(plan.path) == OTHER_PATHS.get(name, FAST)
    assert plan.engine == ("compiled" if plan.spec.env.kind == "meltingpot" else None)


@pytest.mark.parametrize("name", ["clean_up", "cooking", "benchmark_large"])
@pytest.mark.parametrize(("key", "code"), [("callbacks", "Reports"), ("algorithm.name", "Own")])
def test_a_subclass_of_ppo_or_a_callback_that_reads_results_loses_nothing(name, key, code):
    plain, with_code = plan_for(name), plan_for(name, {key: f"{__name__}:{code}"})
    assert (with_code.path, with_code.spec.resources) == (plain.path, plain.spec.resources)


def test_each_loss_is_explained_by_what_causes_it():
    path = plan_for("cooking", {"callbacks": f"{__name__}:Samples"}).path
    assert parts_of(path) == "arrays processes"
    assert (
        f"Views are kept as pixels, because {__name__}:Samples is given the samples."
        in path.reasons
    )
