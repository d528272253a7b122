"""A suite's table, from folders that are written with known returns."""

import json
import os

import pytest

import harness
from envs.meltingpot import SUBSTRATES
from harness.metrics import scores
from harness.reporting.blocks import Table
from harness.store.baselines import find_baselines
from harness.store.evaluations import EvaluationFiles, script_record
from harness.store.run_folder import RunFolder
from tests.harness.reporting.test_likeness import plots, report_on, typeset
from tests.harness.reporting.test_typesetting import compiled
from tests.support.bots import real_table

pytestmark = pytest.mark.usefixtures("unrendered_figures", "no_cached_baselines")

KITCHEN = "collaborative_cooking__cramped"
# On this scale a return of 50 scores 0.5. The kitchen's scenario 2 has only idle bots.
METHODS = {
    "coins_0": {"acb": 90, "vmpo": 30},
    f"{KITCHEN}_0": {"acb": 10, "vmpo": 20},
    f"{KITCHEN}_2": {"acb": 10, "vmpo": 80},
    "daycare_0": {"acb": 26, "vmpo": 40},
    "territory__open_0": {"acb": 50, "vmpo": 50},
}
SMALL = {name: {"lowest": 0, "highest": 100, "methods": own} for name, own in METHODS.items()}


def write_run(
    suite,
    substrate,
    seed,
    returns,
    baselines=SMALL,
    table="small.csv",
    keys=(),
    greedy=False,
    **summary,
):
    """Write a run that earned `returns` by scenario. None stands for bots that are missing."""
    for folder, spec in [(suite, {"substrates": "all"}), (suite / f"{substrate}-seed-{seed}", {})]:
        run = RunFolder(folder)
        own = {"env": {"substrate": substrate}, **dict(keys)}
        run.storage.write("spec.yaml", json.dumps(spec or own).encode())
        facts = {} if spec else {"seed": seed, "env_steps": 10, **summary}
        run.write_json("summary.json", {"status": "finished", **facts})
    entries = []
    for name, earned in returns.items():
        entry = scores.skipped(name, "Name their folder with --bots.")
        if earned is not None:
            entry = scores.summarise(name, []) | {"episodes": 1, scores.FOCAL: earned}
            entry |= {"standard_error": 1, "background_per_capita_return": earned}
            entry |= {"background_standard_error": 1, "social": dict.fromkeys(entry["social"], 0.5)}
        entries.append(scores.with_baseline(entry, baselines[name]))
    side = script_record("run") | {"weights": "latest", "env_steps": {"shared": 10}}
    how = {"weights": "latest", "greedy": greedy, "max_length": 10**5, "sides": [side]}
    known = {"name": table, "digest": str(baselines[next(iter(baselines))])}
    known["baselines"] = {name: baselines[name] for name in returns}
    found = {"baseline_table": known, "substrate_scenarios": list(returns), "scenarios": entries}
    EvaluationFiles([run.path]).write_results({"game_changes": [], **how, **found})


def write_as_method(suite, method):
    """Write the suite that earns what one of DeepMind's methods did, where the bots can be had."""
    table = find_baselines(str(real_table()))
    for substrate in SUBSTRATES:
        lacks_bots = substrate.startswith(("territory", "predator_prey"))
        own = {
            n: each["methods"][method]
            for n, each in table.items()
            if n.rpartition("_")[0] == substrate
        }
        returns = dict.fromkeys(own) if lacks_bots else own
        write_run(suite, substrate, 0, returns, table, real_table().name)
    return suite


@pytest.fixture
def suite(tmp_path):
    for seed in (0, 1):
        write_run(tmp_path / "ours", "coins", seed, {"coins_0": 40 + 20 * seed})
        write_run(tmp_path / "ours", KITCHEN, seed, {f"{KITCHEN}_0": -20, f"{KITCHEN}_2": 300})
        write_run(tmp_path / "ours", "daycare", seed, {"daycare_0": 30})
    write_run(tmp_path / "ours", "territory__open", 0, {"territory__open_0": None})
    return tmp_path / "ours"


def rows_of(*folders, **options):
    table = harness.load_results(*folders, **options).suite
    return table.set_index(table["substrate"].fillna(table["mean_over"]))


def test_deepminds_methods_get_their_published_means(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    table = rows_of(write_as_method(tmp_path / "acb", "acb"))
    means = table.loc[["all", "not tuned", "tuned"]]
    assert list(means["substrates"]) == [42, 32, 10]
    assert list(means["single_method"]) == ["acb", "acb", "vmpo"]
    assert list(means["single_method_score"]) == pytest.approx([0.521, 0.533, 0.529], abs=0.001)
    assert list(means["best_method_score"]) == pytest.approx([0.615, 0.605, 0.649], abs=0.001)
    assert list(means["score"][:2]) == pytest.approx(list(means["single_method_score"][:2]))
    assert list(table["cause"].dropna()) == ["bots are missing"] * 7


def test_scenarios_are_capped_and_idle_ones_have_a_mean_without_them(suite):
    table = rows_of(suite)
    columns = ["score", "uncapped_score", "single_method_score", "best_method_score"]
    expected = {
        KITCHEN: [0.4, 1.4, 0.1, 0.5],
        "all": [1.2 / 3, 2.2 / 3, 1.26 / 3, 1.8 / 3],
        "all, without idle scenarios": [0.6 / 3, 0.6 / 3, 1.26 / 3, 1.5 / 3],
        "tuned": [0.45, 0.95, 0.5, 0.7],
        "not tuned": [0.3, 0.3, 0.4, 0.4],
    }
    for name, values in expected.items():
        assert list(table.loc[name, columns]) == pytest.approx(values), name
    assert table.loc["all", "idle_scenarios"] == [f"{KITCHEN}_2"]
    # The seeds' means are 0.1 / 3 to either side. Student's t is 12.706.
    assert table.loc["all", "high"] - 0.4 == pytest.approx(12.706 * 0.1 / 3, abs=1e-3)
    assert table.loc["territory__open", "cause"] == "bots are missing"


def test_every_form_of_the_table_has_its_numbers_and_its_marks(suite, cli, tmp_path):
    status, out, err = cli("report", suite, "--label", r"$\beta$ 5%")
    assert status == 0, err
    assert any(
        line.split()[:7] == ["Mean", "of", "3", "4", "2", "0.40", "±"] for line in out.splitlines()
    )
    assert f"only idle bots: {KITCHEN}_2." in out
    assert "(bots are missing): territory__open." in out
    files = suite / "report-files"
    stored = json.loads((files / "suite.json").read_text())
    assert (stored["rows"][0]["suite"], stored["rows"][0]["score"]) == (r"$\beta$ 5%", 0.5)
    assert "only idle" in (files / "scenarios.csv").read_text()
    latex = (files / "suite.tex").read_text()
    assert r"Mean of 3 & 2 & $0.40 \pm 0.42$ & $0.73$" in latex
    assert (files / "suite.svg").exists()
    compiled(tmp_path, latex)


def test_unlike_runs_are_marked_and_each_mean_covers_the_same_substrates(suite, tmp_path):
    other = tmp_path / "theirs"
    write_run(other, "coins", 0, {"coins_0": 10})
    write_run(other, "coins", 1, {"coins_0": 99}, status="failed")
    write_run(other, "daycare", 0, {"daycare_0": 20}, status="running")
    table = rows_of(suite, other).set_index("suite", append=True)
    assert table.loc[("coins", "theirs"), "score"] == 0.1
    assert "1 of its 2 seeds" in table.loc[("coins", "theirs"), "notes"]
    assert table.loc["shared", "score"].to_dict() == pytest.approx({"ours": 0.4, "theirs": 0.15})
    assert table.loc["all", "substrates"].to_dict() == {"ours": 3}
    assert "in part: unfinished" in table.loc[("shared", "theirs"), "notes"]
    report = report_on(suite, other)
    assert "Mean of the 2 shared" in typeset(report, "suite.tex")
    assert "in part: unfinished" in plots(report)["suite"].note


def test_one_greedy_evaluation_takes_no_mean_from_the_others(suite):
    write_run(suite, "coins", 0, {"coins_0": 90}, greedy=True)
    means = rows_of(suite).dropna(subset="mean_over").set_index("suite", append=True)["score"]
    assert means.loc["all"].to_dict() == pytest.approx({"ours, sampled": 0.4})
    assert means.loc["shared"].to_dict() == {"ours, greedy": 0.9, "ours, sampled": 0.5}


def test_further_seeds_of_the_tuned_substrates_leave_a_mean_on_one_seed(suite):
    write_run(suite, "coins", 2, {"coins_0": 80})
    write_run(suite, KITCHEN, 2, {f"{KITCHEN}_0": -20, f"{KITCHEN}_2": 300})
    table = rows_of(suite).loc[["all", "all, first seed", "tuned"]]
    assert list(table["score"]) == pytest.approx([1.3 / 3, 1.1 / 3, 0.5])
    assert (list(table["seeds"]), list(table["most_seeds"])) == ([2, 1, 3], [3, 1, 3])
    # The tuned means are 0.4, 0.5 and 0.6. Student's t is 4.303.
    assert list(table["high"].dropna()) == pytest.approx([0.5 + 0.4303 / 3**0.5], abs=1e-4)
    assert "Interquartile mean" in typeset(report_on(suite, statistic="iqm"), "suite.tex")


def test_substrates_of_different_recipes_are_said_to_be(tmp_path):
    for name, steps, gamma in [("coins", 10, 0.9), ("daycare", 5, 0.5)]:
        algorithm = {"gamma": gamma, "entropy": {"start": 1, "end": 0, "over": steps}}
        keys = {
            "algorithm": algorithm,
            "stop": {"env_steps": steps},
            "resources": {"runners": steps},
        }
        write_run(tmp_path / "ours", name, 0, {f"{name}_0": 50}, keys=keys, env_steps=steps)
    latex = typeset(report_on(tmp_path / "ours"), "suite.tex")
    assert "The substrates of ours were trained with different algorithm.gamma." in latex
    assert "A run had 5 to 10 env steps" in latex


@pytest.mark.parametrize("name", ["wider.csv", "small.csv"])
def test_scores_of_two_tables_are_never_in_one_mean(suite, name):
    wider = {name: each | {"highest": 200} for name, each in SMALL.items()}
    write_run(suite, "coins", 0, {"coins_0": 40}, wider, name)
    write_run(suite, "daycare", 0, {"daycare_0": 30}, table="renamed.csv")
    report = report_on(suite)
    assert [row["score"] for row in report.suite_table.rows[:4]] == pytest.approx(
        [0.5, 0.4, 0.3, 0.4]
    )
    assert f"Evaluations with another table ({name}) are left out." in report.lines
    for seed in (0, 1):
        write_run(suite, "coins", seed, {"coins_0": 40}, wider, name)
        write_run(suite, KITCHEN, seed, {f"{KITCHEN}_0": -20, f"{KITCHEN}_2": 300}, wider, name)
        write_run(suite, "daycare", seed, {"daycare_0": 30}, wider, name)
    assert rows_of(suite).loc["all", "score"] == pytest.approx((0.2 + 0.45 + 0.15) / 3)


def test_a_negative_score_stays_a_number_in_a_spreadsheet():
    table = Table("t", ["-0.25", "-1e-05", "-1+2", " =A1", "-0.25 ± 0.1"], [])
    assert table.to_csv().decode().strip() == "-0.25,-1e-05,'-1+2,' =A1,'-0.25 ± 0.1"
