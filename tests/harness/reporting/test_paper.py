"""From a sweep over seeds to DataFrames, figures and LaTeX tables."""

import json
import re
import shutil

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import harness
from harness.commands import run_command
from harness.metrics import uncertainty
from harness.reporting import latex
from harness.reporting.options import ReportOptions
from harness.reporting.page import build_report
from harness.store.run_folder import RunFolder
from tests.support import QUICK, lines
from tests.support.stored_runs import STORED

RATE = "algorithm.learning_rate"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Two settings of three seeds each, evaluated with trajectories."""
    overrides = {"sweep.parameters": {RATE: [0, 0.01]}, "seeds": 3, "stop.env_steps": 600}
    folder = tmp_path_factory.mktemp("sweep")
    folder = harness.run(QUICK, overrides=overrides, results_dir=folder, local=True).folder
    with pytest.raises(SystemExit, match="0"):
        run_command("evaluate", [str(folder), "--episodes", "5", "--observations", "--local"])
    return folder


def test_each_table_has_a_row_for_each_thing_and_the_swept_key(sweep):
    results = harness.load_results(sweep)
    assert results.settings == [RATE]
    assert sorted(zip(results.runs[RATE], results.runs["seed"], strict=True)) == [
        (rate, seed) for rate in (0, 0.01) for seed in range(3)
    ]
    tables = ("runs", "metrics", "episodes", "agents", "evaluations", "trajectories")
    assert [len(getattr(results, name)) / 6 for name in tables] == [1, 6, 60, 120, 1, 100]
    final = results.episodes.groupby("run").tail(20).groupby("run")["return_per_capita"].mean()
    stated = results.runs.set_index("run")["return_per_capita"]
    assert final.to_dict() == pytest.approx(stated.to_dict())


def test_a_trajectorys_reward_follows_its_observation_and_action(sweep):
    results = harness.load_results(sweep)
    steps = results.trajectories
    symbols = np.array(steps["observation"].tolist()).argmax(1)
    assert ((symbols == steps["action"]) == steps["reward"]).all()
    scores = results.evaluations.set_index("run")["focal_per_capita_return"]
    assert (steps.groupby("run")["reward"].sum() / 10).to_dict() == pytest.approx(scores.to_dict())


@pytest.mark.parametrize("engine", ["compiled", "lua"])
def test_a_substrates_trajectories_have_positions_and_events(cli, tmp_path, engine):
    run = shutil.copytree(STORED / "format-1-commons-harvest", tmp_path / "run")
    flags = ["--episodes", 2, "--max-length", 60, "--set", f"env.engine={engine}", "--local"]
    assert cli("evaluate", run, "--trajectories", *flags)[0] == 0
    steps = harness.load_results(run).trajectories
    assert len(steps) == 2 * 60 * 7
    assert (steps["event/edible_consumed"] == steps["reward"]).all()
    following = steps.groupby(["episode", "agent"])[["x", "y"]].shift(-1)
    moved = (following - steps[["x", "y"]]).abs().sum(axis=1, skipna=False).dropna()
    assert set(moved) == {0, 1}
    assert set(steps.loc[moved[moved == 1].index, "action"]) == {1, 2, 3, 4}


def test_the_phases_of_a_run_are_counted_through():
    metrics = harness.load_results(STORED / "format-1-phases").metrics
    assert metrics["phase"].nunique() == 2
    assert (metrics["env_steps"].diff().dropna() > 0).all()


def test_the_table_has_the_mean_and_interval_of_each_setting(sweep, cli, tmp_path):
    flags = ["--metric", "return_per_capita", "--size", "column", "--out", "paper.html"]
    status, out, err = cli("report", sweep, *flags)
    assert status == 0, err
    files = tmp_path / "paper-files"
    table = (files / "training.tex").read_text()
    for rate, runs in harness.load_results(sweep).runs.groupby(RATE):
        values = runs["return_per_capita"]
        row = re.search(rf"learning\\_rate={rate:g} & 3 & \$(\S+) \\pm (\S+)\$ \\\\", table)
        margin = stats.t.ppf(0.975, 2) * values.sem()
        assert [float(each) for each in row.groups()] == pytest.approx(
            [values.mean(), margin], abs=0.06
        )
    assert "Equality" not in table
    assert all('width="234pt"' in each.read_text() for each in files.glob("*.svg"))
    assert "learning_rate=0.01" in out.splitlines()[-4]


def test_labels_name_the_settings_and_stay_text(sweep, cli, tmp_path):
    flags = ["--label", "50% & x_1$", "--label", "ours", "--metric", "entropy"]
    assert cli("report", sweep, *flags, "--out", "paper.html")[0] == 0
    table = (tmp_path / "paper-files" / "training.tex").read_text()
    assert r"50\% \& x\_1\$ & 3" in table
    assert "ours & 3" in table


def test_smoothing_is_a_moving_average(sweep):
    run = RunFolder(sweep).members()[0]
    raw = [each["return_per_capita"] for each in lines(run.path)]
    plots = (p for s in build_report([run], ReportOptions(smoothing=200)).sections for p in s.plots)
    axes = Figure().add_subplot()
    next(plots).draw(axes)
    drawn = axes.lines[0].get_ydata()
    assert drawn[1:-1] == pytest.approx(np.convolve(raw, np.ones(3) / 3, "valid"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--metric", "entrpy"], "entropy"),
        (["--label", "a", "--label", "b", "--label", "c"], "--label"),
        (["--size", "A4"], "column, page"),
    ],
)
def test_a_wrong_flag_is_explained(sweep, cli, flags, message):
    status, _, err = cli("report", sweep, *flags, "--out", "paper.html")
    assert (status, message in err) == (2, True), err


@pytest.mark.parametrize(
    ("values", "cell"),
    [
        ([100, 110, 120], r"$110 \pm 25$"),
        ([0.61, 0.62, 0.63], r"$0.620 \pm 0.025$"),
        ([-0.0001], "$-0.000100$"),
        ([0, 0], r"$0 \pm 0$"),
    ],
    ids=json.dumps,
)
def test_cells_are_rounded_to_their_interval(values, cell):
    assert latex.rounded([uncertainty.estimate(values)]) == [cell]
