"""No shipped experiment falls from the fast path that it is meant to take."""

import pytest

from harness.planning import planner
from harness.spec import sources
from tests.support import phases_of

FAST = "compiled dense kernels threads"
OTHER_PATHS = {
    "coins": "compiled dense threads",  # It has an encoder.
    "cooking": "compiled dense tiles threads",
    "own_parts": "compiled",  # It has a hook on episodes.
    "connect_four": "",
    "unity": "kernels",
    "unity_appo": "kernels",
}


@pytest.mark.parametrize("name", sources.shipped_experiments())
def test_a_shipped_experiment_takes_its_path(name):
    plan = planner.make_plan(planner.with_default_resources(phases_of(name)[0], True), local=False)
    taken = {
        "compiled": plan.engine == "compiled",
        "dense": plan.is_dense,
        "kernels": plan.uses_kernels,
        "tiles": plan.uses_tiles,
        "threads": plan.spec.resources.runner_threads,
    }
    assert " ".join(part for part in taken if taken[part]) == OTHER_PATHS.get(name, FAST)
