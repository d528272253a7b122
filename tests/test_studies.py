"""The studies of co-play and of opponent shaping, with short budgets, from a wheel."""

import pandas as pd
import pytest

from tests.support import ROOT, lines, summary
from tests.support.manual import run_on_wheel, shortened_script, write_files


def table_of(wheel, folder, page, shorter, analysis, name):
    """Run a page's commands, and return a table that its script `analysis` has made."""
    page = ROOT / "docs" / page
    write_files(page, folder)
    keep = f"import runpy; runpy.run_path('{analysis}')['{name}'].to_pickle('table')"
    script = shortened_script(page, shorter | {f"python {analysis}": f'python -c "{keep}"'})
    run_on_wheel(wheel, script, folder)
    return pd.read_pickle(folder / "table")


@pytest.mark.system
def test_co_play_trains_beside_checkpoints_and_is_scored_beside_others(wheel, tmp_path):
    small = ["env.max_length=10", "algorithm.env_steps_per_update=256", "stop.env_steps=512"]
    small += ["checkpoints.every_env_steps=256", "resources.envs_per_runner=4", "report=false"]
    shorter = {
        "--exp kitchen.yaml": f"--exp kitchen.yaml --set {' --set '.join(small)}",
        "--seeds 4": "--seeds 2",
        "--seeds 3": "--seeds 1",
        "--set stop.env_steps=4M": "",
        "--episodes 10": "--episodes 2",
    }
    table = table_of(wheel, tmp_path, "co-play.md", shorter, "strangers.py", "table")
    assert list(table.index) == [256, 512]
    assert table.shape == (2, 6) and table.notna().all(axis=None)
    results = tmp_path / "results" / "kitchen"
    (run,) = {each.parent for each in results.glob("co-play/**/metrics.jsonl")}
    agents = [agent for each in lines(run, "episodes.jsonl") for agent in each["agents"].values()]
    members = {f"seed-{seed}@{env_steps}" for seed in (0, 1) for env_steps in (256, 512)}
    assert {agent.get("member") for agent in agents} == {None, *members}
    ids = [summary(each)["id"] for each in results.glob("self-play/seed-*")]
    assert summary(run)["attempts"][0]["partners"] == sorted(ids)


@pytest.mark.learning
def test_aligned_agents_learn_to_reciprocate_where_ppo_defects(wheel, tmp_path):
    shorter = {"--seeds 3": "--seeds 1 --set stop.env_steps=70k --set report=false"}
    runs = table_of(wheel, tmp_path, "opponent-shaping.md", shorter, "reciprocity.py", "runs")
    ppo, aligned = (row for _, row in runs.iterrows())
    assert aligned["return_per_capita"] > ppo["return_per_capita"] + 3
    assert aligned["with cooperator"] - aligned["with defector"] > 0.3
    assert ppo["with cooperator"] - ppo["with defector"] < 0.15
