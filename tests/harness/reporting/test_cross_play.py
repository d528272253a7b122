"""Self-play against cross-play for each method, from a real matrix whose returns are replaced."""

import json
import shutil

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import harness
from harness.commands import run_command
from tests.harness.reporting.test_likeness import WAGE, play, plots, report_on, typeset
from tests.support import QUICK

pytestmark = pytest.mark.usefixtures("unrendered_figures")

PLAYERS = [*(f"sp/seed-{seed}" for seed in range(3)), "fcp/seed-0", "fcp/seed-1", "idle"]
RETURNS = np.array(
    [
        [90, 10, 20, 70, 80, 1],
        [10, 96, 60, 30, 40, 2],
        [20, 60, 99, 50, 56, 3],
        [70, 30, 50, 72, 64, 7],
        [80, 40, 56, 64, 78, 9],
        [1, 2, 3, 7, 9, 0],
    ]
)


def train_methods(folder):
    """Return the folders `sp` and `fcp`. The second trained with idle and with sp's first seed."""
    options = {"results_dir": folder, "local": True}
    short = WAGE | {"stop.env_steps": 20}
    sp = harness.run(QUICK, overrides=short | {"seeds": 3}, run_id="sp", **options).folder
    mix = {"mix": {"learner": 1, "pool": 1, "idle": 1}, "guests": {"pool": str(sp / "seed-0")}}
    overrides = short | {"seeds": 2, "population": mix, "algorithm.learning_rate": 0.1}
    fcp = harness.run(QUICK, overrides=overrides, run_id="fcp", **options).folder
    with pytest.raises(SystemExit, match="0"):
        flags = ["--cross-play", "--episodes=2", "--local"]
        run_command("evaluate", [str(sp), str(fcp), "idle", *flags])
    for file in folder.rglob("results.json"):
        data = json.loads(file.read_text())
        for cell in data["cross_play"]:
            pair = PLAYERS.index(cell["run"]), PLAYERS.index(cell["partner"])
            cell["focal_per_capita_return"] = float(RETURNS[pair])
        file.write_text(json.dumps(data))
    return sp, fcp


@pytest.fixture(scope="module")
def methods(tmp_path_factory):
    return train_methods(tmp_path_factory.mktemp("methods"))


def means(*folders):
    table = harness.load_results(*folders, labels=["SP", "FCP"]).cross_play
    return table.set_index(["setting", "partners"])


def test_each_kind_of_partners_has_its_mean_and_training_partners_count_in_no_other(methods):
    assert means(*methods)["value"].to_dict() == pytest.approx(
        {
            ("SP", "self-play"): 95,
            ("SP", "cross-play"): 30,
            ("SP", "held-out"): (15 + 35 + 46.5) / 3,
            ("SP", "training partners"): 75,
            ("SP", "with SP"): 30,
            ("SP", "with FCP"): 44,
            ("SP", "with idle"): 2,
            ("FCP", "self-play"): 75,
            ("FCP", "cross-play"): 64,
            ("FCP", "held-out"): (48 + 160 / 3) / 2,
            ("FCP", "training partners"): (38.5 + 44.5) / 2,
            ("FCP", "with SP"): 44,
            ("FCP", "with FCP"): 64,
        }
    )


def test_an_evaluation_that_names_no_training_partners_takes_them_from_its_runs(methods, tmp_path):
    sp, fcp = (shutil.copytree(each, tmp_path / each.name) for each in methods)
    for file in tmp_path.rglob("results.json"):  # As the release has stored it.
        data = json.loads(file.read_text()) | {"format_version": 1}
        file.write_text(json.dumps({key: data[key] for key in data.keys() - {"sides"}}))
    found = means(sp, fcp)
    assert found["value"].to_dict() == means(*methods)["value"].to_dict()
    assert not found["conditions"].str.contains("unknown").any()
    alone = typeset(report_on(sp), "cross-play.tex")
    assert "unknown training partners of fcp/seed-0, fcp/seed-1, which may count" in alone


def test_an_interval_allows_for_seeds_that_are_each_others_partners(methods):
    margins = means(*methods).eval("(high - low) / 2")
    assert margins["SP", "self-play"] == pytest.approx(
        stats.t.ppf(0.975, 2) * stats.sem([90, 96, 99])
    )
    assert margins["FCP", "with SP"] == pytest.approx(stats.t.ppf(0.975, 1) * stats.sem([40, 48]))
    # Without each seed in turn, the other two earn 60, 20 and 10. That is the jackknife's error.
    error = np.sqrt(2 / 3 * (30**2 + 10**2 + 20**2))
    assert margins["SP", "cross-play"] == pytest.approx(stats.t.ppf(0.975, 2) * error)
    assert np.isnan(margins["FCP", "cross-play"])  # Two seeds are a single pair.


def test_the_tables_and_figures_have_the_labels_and_mark_training_partners(methods):
    report = report_on(*methods, labels=["SP", "FCP"])
    table = typeset(report, "cross-play.tex")
    assert "Self-play & Cross-play & Held-out & Training partners" in table
    assert r"FCP & 2 & $75 \pm 38$ & $64$" in table
    assert "1 of the setting's 3 seeds" in table
    assert "with SP & with FCP" in typeset(report, "cross-play-partners.tex")
    assert any(line.split()[:4] == ["SP", "self-play", "3", "95"] for line in report.lines)

    matrix, bars = Figure().subplots(2)
    plots(report)["Cross-play"].draw(matrix)
    assert [each.get_text() for each in matrix.get_yticklabels()] == ["SP", "FCP", "idle"]
    marked = {tuple(map(int, corner.get_xy()[1])) for corner in matrix.patches}
    assert marked == {pair for a in (3, 4) for b in (0, 5) for pair in [(a, b), (b, a)]}
    plots(report)["cross-play-methods"].draw(bars)
    assert [bar.get_height() for bar in bars.patches][:2] == [95, 30]


def test_a_common_reward_gives_no_win_rates(methods, cli, tmp_path):
    sp = shutil.copytree(methods[0], tmp_path / "sp")
    assert "win rate" not in play(cli, sp, "--cross-play")
    assert "win rate" not in report_on(sp).page


def test_a_partner_that_has_trained_on_counts_once(methods, cli, tmp_path):
    sp, fcp = (shutil.copytree(each, tmp_path / each.name) for each in methods)
    harness.run(resume=fcp, overrides={"stop.env_steps": 40}, local=True)
    assert means(sp, fcp).loc[("SP", "with FCP at 20"), "value"] == 44
    assert play(cli, sp, fcp, "--cross-play").count(" *") == 4
    assert means(sp, fcp).loc[("SP", "held-out"), "value"] == 10  # All earn the wage.
