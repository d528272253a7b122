"""The page on bringing an RLlib project, with short budgets, on the package as a wheel has it."""

import pytest

from tests.support import ROOT, summary, weights
from tests.support.manual import run_on_wheel, shortened_script, write_files

PAGE = ROOT / "docs" / "from-rllib.md"
SHORTER = {
    "harness.train": "harness.train --local --set stop.env_steps=256 --set env.max_length=20 "
    "--set report=false",
    "--run-id first": "--run-id first --set algorithm.config_args.batch=256",
    "--episodes 10": "--episodes 2 --local",
}


@pytest.mark.system
def test_the_project_trains_in_all_three_ways(wheel, tmp_path):
    write_files(PAGE, tmp_path)
    script = shortened_script(PAGE, SHORTER)
    run_on_wheel(wheel, script, tmp_path)
    runs = [each.parent for each in tmp_path.glob("results/*/*/summary.json")]
    assert [summary(run)["env_steps"] for run in runs] == [256] * 3
    # All three have trained a network of the same layers.
    sizes = [[a.size for a in weights(run).values() if a.dtype.kind == "f"] for run in runs]
    assert sorted(sizes[0]) == sorted(sizes[1]) == sorted(sizes[2])
