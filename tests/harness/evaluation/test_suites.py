"""A suite from training to its table, and its small copy. A kitchen's scenario 2 needs no bots."""

import importlib.util
import json
import shutil

import numpy as np
import pytest

import harness
from harness.evaluation.results import Evaluation
from harness.store.evaluations import evaluations_in
from harness.store.run_folder import open_run
from tests.support import ROOT, fingerprint, summary, weights

pytestmark = pytest.mark.usefixtures("no_cached_baselines")

KITCHENS = [f"collaborative_cooking__{name}" for name in ("asymmetric", "cramped", "ring")]
SUITE = {
    "name": "suite",
    "substrates": KITCHENS,
    "network": {"hidden": [64], "normalize": True},
    "stop": {"env_steps": 10},
    "report": False,
}
FLAGS = ("--baselines=table.csv", "--episodes=1", "--local", "--bots=.")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return harness.run(SUITE, results_dir=tmp_path_factory.mktemp("suite"), local=True).folder


@pytest.fixture
def suite(original, tmp_path):
    """A copy of the suite, beside a table by which any return scores 0.25. `ring` needs bots."""
    scenarios = [f"{KITCHENS[0]}_2", f"{KITCHENS[1]}_2", f"{KITCHENS[2]}_0"]
    rows = [f"{name},{row}" for name in scenarios for row in ("random,-1e6", "acb,3e6")]
    (tmp_path / "table.csv").write_text(
        "\n".join(["scenario,mapla,focal_per_capita_return", *rows])
    )
    return shutil.copytree(original, tmp_path / "suite")


@pytest.fixture
def keep_suite():
    spec = importlib.util.spec_from_file_location("keep", ROOT / "scripts/learning/keep_suite.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.keep_within


def test_an_evaluation_goes_on_where_it_stopped_and_ends_in_the_table(suite, cli, monkeypatch):
    played, add = [], Evaluation.add

    def add_or_fail(evaluation, result):
        played.append(result.match.name)
        if len(played) == 2:
            raise harness.RunError("The power failed.")
        add(evaluation, result)

    monkeypatch.setattr(Evaluation, "add", add_or_fail)
    status, out, _ = cli("evaluate", suite, *FLAGS)
    assert (status, f"(not evaluated): {KITCHENS[1]}." in out) == (1, True)
    status, out, err = cli("evaluate", suite, *FLAGS)
    assert status == 0, err
    assert ["Mean", "of", "2", "2", "1", "0.25", "0.25"] in [
        x.split()[:7] for x in out.splitlines()
    ]
    assert f"(bots are missing): {KITCHENS[2]}." in out
    entries = json.loads(cli("evaluate", suite, *FLAGS, "--json")[1])
    assert [entry["episodes"] for entry in entries] == [1, 1, 0]
    assert played == [f"{KITCHENS[0]}_2", f"{KITCHENS[1]}_2", f"{KITCHENS[1]}_2"]
    (stored,) = evaluations_in(suite / f"{KITCHENS[0]}-seed-0")
    assert stored.data["is_complete"]
    assert stored.data["capped_substrate_score"] == pytest.approx(0.25, abs=1e-3)
    table = json.loads((suite / "suite.json").read_text())
    loaded = harness.load_results(suite).suite
    assert list(loaded["score"].dropna()) == [row["score"] for row in table["rows"]]
    assert list(loaded["cause"].dropna()) == ["bots are missing"]

    assert cli("evaluate", suite, *FLAGS, "--greedy", "--scenario=*cramped_2")[0] == 0
    assert played[3:] == [f"{KITCHENS[1]}_2"]


def test_two_evaluations_at_once_lose_nothing(suite, cli, monkeypatch):
    first, add = f"--scenario={KITCHENS[0]}_2", Evaluation.add
    without_bots = f"--scenario={KITCHENS[0]}_0"

    def add_after_another_command(evaluation, result):
        monkeypatch.setattr(Evaluation, "add", add)
        assert cli("evaluate", suite, *FLAGS, first)[0] == 0
        add(evaluation, result)

    run = suite / f"{KITCHENS[0]}-seed-0"
    assert cli("evaluate", suite, *FLAGS, without_bots)[0] == 2  # Both go on from this one.
    monkeypatch.setattr(Evaluation, "add", add_after_another_command)
    others = ("--scenario=own", without_bots, "--scenario=*cramped_2")
    assert cli("evaluate", suite, *FLAGS, *others)[0] == 0
    before = fingerprint(run / "evaluations")
    entries = json.loads(cli("evaluate", suite, *FLAGS, first, "--json")[1])
    assert [each["scenario"] for each in entries if each["episodes"]] == ["own", f"{KITCHENS[0]}_2"]
    assert fingerprint(run / "evaluations") == before
    rows = json.loads((suite / "suite.json").read_text())["rows"]
    assert [row["substrate"] for row in rows[:2]] == KITCHENS[:2]


def test_a_suite_is_trained_in_parts_with_more_seeds_for_some(suite, keep_suite, cli):
    def resume(substrates, seeds, **keys):
        overrides = {"substrates": substrates, "seeds": seeds, **keys}
        assert harness.run(resume=suite, overrides=overrides, local=True).status == "finished"

    # As if the machine had other room by now.
    resume(KITCHENS[1], 2, resources={"envs_per_runner": 3})
    resume(KITCHENS[0], 1)
    assert len(summary(suite)["runs"]) == len(open_run(str(suite)).members()) == 4
    assert cli("evaluate", suite, *FLAGS)[0] == 0
    table = harness.load_results(suite).suite.set_index("substrate")
    assert table.loc[KITCHENS[:2], "seeds"].tolist() == [1, 2]
    keep_suite(open_run(str(suite)), kept := suite.with_name("kept"), 25)
    assert open_run(str(kept)).spec_data()["substrates"] == KITCHENS
    assert [row["folder"] for row in summary(kept)["runs"]] == [f"{k}-seed-0" for k in KITCHENS]


def test_a_copy_takes_the_substrates_that_its_suite_lacks_from_an_earlier_one(
    suite, keep_suite, cli, train
):
    keep_suite(open_run(str(suite)), earlier := suite.with_name("earlier"), 25)
    part = train({"substrates": KITCHENS[1], "stop.env_steps": 20}, SUITE).folder
    keep_suite(open_run(str(part)), kept := suite.with_name("kept"), 25, open_run(str(earlier)))
    assert summary(kept)["env_steps"] == 40
    assert sorted(open_run(str(kept)).spec_data()["substrates"]) == KITCHENS
    run = f"{KITCHENS[0]}-seed-0"
    assert fingerprint(kept / run) == fingerprint(earlier / run)
    assert "Mean of 2" in cli("evaluate", kept, *FLAGS)[1]
    table = harness.load_results(kept).suite.set_index("substrate")
    assert table.loc[KITCHENS[:2], "env_steps"].tolist() == [10, 20]


def test_a_damaged_run_holds_up_no_other_and_a_table_is_asked_for(suite, cli):
    status, _, err = cli("evaluate", suite)
    assert (status, "Add --baselines" in err) == (2, True)
    (suite / f"{KITCHENS[0]}-seed-0/policies/shared/latest.safetensors").write_bytes(b"")
    status, out, err = cli("evaluate", suite, *FLAGS)
    assert (status, f"{KITCHENS[0]}-seed-0 is left out" in out + err) == (0, True)
    assert "Mean of 1" in out


def test_the_kept_policies_give_the_table_and_are_partners_and_starts(
    suite, keep_suite, cli, train
):
    half, small = suite.with_name("half"), suite.with_name("small")
    assert "float16" in keep_suite(open_run(str(suite)), half, 25)
    size = sum(file.stat().st_size for file in half.rglob("*") if file.is_file()) / 1e6
    assert "int8" in keep_suite(open_run(str(suite)), small, size * 0.9)
    with pytest.raises(harness.InputError, match="Even in int8"):
        keep_suite(open_run(str(suite)), suite.with_name("none"), size * 0.3)
    run = f"{KITCHENS[1]}-seed-0"
    exact = weights(suite / run)
    for folder, error in [(half, 1 / 2048), (small, 1 / 253)]:
        for name, array in weights(folder / run).items():
            assert array.dtype == exact[name].dtype
            assert np.abs(array - exact[name]).max() <= error * np.abs(exact[name]).max()

    assert "Mean of 2" in cli("evaluate", small, *FLAGS)[1]
    assert [row["notes"] for row in json.loads((small / "suite.json").read_text())["rows"]] == [
        ["latest weights", "sampled"]
    ] * 5
    guests = {"mix": {"learner": 1, "kept": 1}, "guests": {"kept": str(small / run)}}
    overrides = {"substrates": KITCHENS[1], "seed": 7, "algorithm.learning_rate": 0}
    (started,) = train(overrides | {"population": guests}, SUITE, init_from=small).runs
    layers = {name: each for name, each in weights(small / run).items() if name.endswith("weight")}
    assert layers
    assert all((weights(started.folder)[name] == each).all() for name, each in layers.items())
