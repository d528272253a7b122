"""Only like results are pooled, and every table and figure says what sets the others apart."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

import harness
from harness.reporting.options import ReportOptions
from harness.reporting.page import build_report
from harness.reporting.setting import setting_of
from harness.store.run_folder import RunFolder
from tests.support import QUICK, scored_game, summary
from tests.support.bots import real_bots, real_table
from tests.support.stored_runs import STORED
from tests.support.unity import PLAYERS, unity_spec

pytestmark = pytest.mark.usefixtures("unrendered_figures", "no_cached_baselines")

RATE = "algorithm.learning_rate"
# Each episode pays exactly 10.
WAGE = scored_game("Wage") | {"stop.env_steps": 200}
PAID = """from tests.scored_games import Wage

class Paid(Wage):
    def __init__(self):
        super().__init__(wage={})
"""


def estimates(*runs, scenario="training", metric="return_per_capita"):
    """Return (setting, conditions, number of runs, value) of each pooled number."""
    table = harness.load_results(*runs).estimates
    table = table[table["scenario"].str.startswith(scenario) & (table["metric"] == metric)]
    return list(
        table[["setting", "conditions", "runs", "value"]].itertuples(index=False, name=None)
    )


def report_on(*runs, **options):
    return build_report(list(map(RunFolder, runs)), ReportOptions(**options))


def typeset(report, name):
    """Return what a LaTeX table prints, without its comments, as one line."""
    text = re.sub(r"(?m)^%.*", "", report.latex[name])
    return re.sub(r"\} \\\\\n  \\multicolumn\{\d+\}\{l\}\{\\footnotesize \\quad", "", text)


def plots(report):
    return {plot.name: plot for section in report.sections for plot in section.plots}


def play(cli, *arguments):
    status, out, err = cli("evaluate", *arguments, "--local", "--episodes", 2)
    assert status == 0, err
    return out


def resume(run, overrides):
    return harness.run(resume=run, overrides=overrides, local=True)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wage")
    return harness.run(QUICK, overrides=WAGE | {"seeds": 3}, results_dir=folder, local=True).folder


@pytest.fixture
def seeds(originals, tmp_path):
    """A folder of three finished seeds."""
    return shutil.copytree(originals, tmp_path / "ours")


def test_a_crashed_seed_is_kept_apart_everywhere(seeds):
    file = seeds / "seed-2" / "summary.json"
    crashed = {"status": "failed", "return_per_capita": 1.0, "env_steps": 100}
    file.write_text(json.dumps(summary(file.parent) | crashed))
    assert estimates(seeds) == [
        ("ours", "", 2, 10),
        ("ours (unfinished)", "at 100 env steps", 1, 1),
    ]
    report = report_on(seeds, labels=["Ours"])
    table = typeset(report, "training.tex")
    assert r"Ours & 2 & $10.0 \pm 0.0$" in table
    assert r"Ours (unfinished)\textsuperscript{a} & 1 & $1.0$" in table
    assert r"\textsuperscript{a}at 100 env steps" in table


def test_what_does_not_bear_on_results_splits_no_seeds(train, seeds, tmp_path):
    incidental = {
        "name": "other",
        "checkpoints.every_env_steps": 100,
        "faults.max_restarts": 9,
        "evaluation": {"every_env_steps": 100, "episodes": 1},
        "stop.env_steps": 100,
    }
    run = train(WAGE | incidental | {"seed": 3}).folder
    resources = {"resources.learners": 2, "resources.runners": 4}
    resume(run, {"stop.env_steps": 200, "checkpoints.keep": 7, **resources})
    resume(run, {RATE: 1})  # The run is done, so this trains nothing.
    moved = run.rename(tmp_path / "moved")
    assert [row[2:] for row in estimates(seeds, moved)] == [(4, 10)]
    assert RATE not in harness.load_results(seeds, moved).settings


def test_a_guest_counts_by_its_weights_and_not_by_its_path(train, seeds, tmp_path):
    def beside(guest, seed):
        population = {"mix": {"learner": 1, "g": 1}, "guests": {"g": str(guest)}}
        return train(WAGE | {"seed": seed, "population": population}, run_id=f"r{seed}").folder

    guest = seeds / "seed-0"
    runs = [beside(guest, 0), beside(shutil.copytree(guest, tmp_path / "moved"), 1)]
    resume(guest, {"stop.env_steps": 300})
    found = estimates(*runs, beside(guest, 2))
    assert [row[2] for row in found] == [2, 1]
    assert found[1][0].startswith("r2 (weights ")


@pytest.mark.parametrize("parent", ["", "seed-0"], ids=["seed by seed", "from one seed"])
def test_seeds_that_start_from_another_run_are_one_setting(train, seeds, parent):
    folder = train(WAGE | {"seeds": 2, "stop.env_steps": 20}, init_from=seeds / parent).folder
    assert [row[2] for row in estimates(folder)] == [2] == [summary(folder)["score"]["runs"]]


def test_a_parent_that_trained_on_in_between_gives_another_setting(train, seeds):
    parent = shutil.copytree(seeds / "seed-0", seeds.with_name("parent"))
    runs = [train(WAGE | {"seed": n}, init_from=parent, run_id=f"r{n}").folder for n in (0, 1)]
    resume(parent, {"stop.env_steps": 300})
    runs.append(train(WAGE | {"seed": 2}, init_from=parent, run_id="r2").folder)
    assert [row[2] for row in estimates(*runs)] == [2, 1]


def test_a_change_in_an_earlier_phase_sets_a_run_apart(train):
    spec = QUICK | {"phases": [{"name": "a"}]}
    runs = [train(WAGE | {"seed": n}, spec, run_id=f"r{n}").folder for n in (0, 1)]
    runs.append(
        train(WAGE | {"seed": 2, RATE: 0.1, "stop.env_steps": 100}, spec, run_id="r2").folder
    )
    resume(runs[2], {RATE: 0.005, "stop.env_steps": 200})
    longer = QUICK | {"phases": [{"name": "a"}, {"name": "b"}]}
    for seed, run in enumerate(runs):
        harness.run(longer, overrides=WAGE | {"seed": seed}, resume=run, local=True)
    assert [row[2] for row in estimates(*runs)] == [2, 1]
    assert [row[2] for row in estimates(*(run / "2-b" for run in runs))] == [2, 1]
    assert "was 0.1 until 100 env steps of phase 1" in report_on(*runs).page


def test_the_trials_of_population_based_training_are_no_seeds_of_each_other():
    trials = RunFolder(STORED / "format-1-pbt").members()
    assert len({setting_of(trial).lineage for trial in trials} - {None}) == len(trials)
    table = typeset(report_on(STORED / "format-1-pbt"), "training.tex")
    assert "population-based training changed its settings" in table


def test_runs_that_ended_in_different_lessons_are_kept_apart(train, cli):
    lessons = [
        {"name": "poor", "parameters": {"wage": 1}, "until": {"env_steps": 100}},
        {"name": "rich", "parameters": {"wage": 3}},
    ]
    runs = [
        train(WAGE | {"curriculum": lessons, "stop.env_steps": n}, run_id=f"r{n}").folder
        for n in (60, 300)
    ]
    assert [row[1] for row in estimates(*runs)] == ["lesson poor (not the last)", "lesson rich"]
    assert "different games: env.parameters.wage" in cli("evaluate", *runs, "--cross-play")[2]


def test_a_setting_that_changed_in_training_is_another_one(train, seeds):
    run = train(WAGE | {"seed": 3, RATE: 1e-6, "stop.env_steps": 100}, run_id="slow").folder
    resume(run, {"stop.env_steps": 200, RATE: 0.005})
    assert [(row[0], row[2]) for row in estimates(seeds, run)] == [
        ("ours", 3),
        ("slow (changed in training)", 1),
    ]
    table = typeset(report_on(seeds, run), "training.tex")
    assert r"algorithm.learning\_rate was 1e-06 until 100 env steps" in table


def test_seeds_that_a_resume_adds_with_other_settings_are_not_in_the_score(seeds, capsys):
    resume(seeds, {"seeds": 4, "env.parameters.wage": 5})
    stored = summary(seeds)
    assert (stored["score"]["value"], stored["score"]["runs"]) == (10, 3)
    assert stored["return_per_capita"] == 10
    out = capsys.readouterr().out
    assert "mean 10 over 3 seeds (95% interval 10 to 10, by Student's t)" in out
    assert "The score leaves out seed-3" in out
    assert [row[2:] for row in estimates(seeds)] == [(3, 10), (1, 50)]


@pytest.mark.system
def test_other_code_is_another_setting_and_another_game(cli, tmp_path):
    for seed, wage in enumerate([1, 100]):
        (tmp_path / "paid.py").write_text(PAID.format(wage))
        flags = ["--set=env.factory=paid:Paid", "--seed", seed, "--run-id", f"w{wage}"]
        run_alone(tmp_path, "train", "--exp=quick.yaml", "--local", *flags)
    old, new = (tmp_path / "results/quick" / name for name in ("w1", "w100"))
    found = estimates(old, new)
    assert [row[2:] for row in found] == [(1, 10), (1, 1000)]
    assert re.fullmatch(r"w1 \(code \w{6}\)", found[0][0])
    assert "trained with paid.py in version" in typeset(report_on(old, new), "training.tex")
    run_alone(tmp_path, "evaluate", old, "--accept-changes", "--episodes", 2)
    (row,) = harness.load_results(old).evaluations.to_dict("records")
    assert re.fullmatch(r"own with changed paid\.py \w{6}", row["scenario"])
    assert "evaluation.tex" not in report_on(old).latex


@pytest.mark.system
def test_another_build_is_another_game_and_a_moved_one_is_not(train, cli, tmp_path):
    def build(folder, steps):
        (tmp_path / folder).mkdir()
        file = tmp_path / folder / "Game.x86_64"
        file.write_text(f'#!/bin/sh\nexec "{PLAYERS}/launch" balance "$@" --steps {steps}\n')
        file.chmod(0o755)
        return file

    run = train(spec=unity_spec({"path": str(build("short", 20))})).folder
    play(cli, run, "--env", build("moved", 20))
    play(cli, run, "--env", build("long", 200))
    own, other = [
        row[0]
        for s in report_on(run).sections
        for t in s.tables
        if t.name == "scenarios"
        for row in t.rows
    ]
    assert own == "own"
    assert re.fullmatch(r"own with Game \w{6}", other)


def run_alone(folder, command, *arguments):
    """Run a command in a process of its own, which has imported no version of the user's code."""
    words = [sys.executable, "-m", f"harness.{command}", *map(str, arguments)]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_copy_counts_once_and_brings_its_evaluations(seeds, cli, tmp_path):
    copy = shutil.copytree(seeds / "seed-1", tmp_path / "backup")
    play(cli, copy)
    assert [row[2] for row in estimates(seeds, copy)] == [3]
    assert estimates(seeds, copy, scenario="own") == [("ours", "latest weights, sampled", 1, 10)]
    assert "backup is a copy of seed-1, and counts once" in report_on(seeds, copy).page


def test_weights_that_were_trained_on_are_no_longer_the_latest(seeds, cli):
    run = seeds / "seed-0"
    play(cli, run)
    resume(run, {"stop.env_steps": 300})
    assert "earlier weights (200 env steps)" in typeset(report_on(run), "evaluation.tex")
    play(cli, run)
    assert [row[1] for row in estimates(run, scenario="own")] == ["latest weights, sampled"]
    report = report_on(run)
    assert "Evaluations of earlier weights are left out" in typeset(report, "evaluation.tex")
    assert "checkpoints-own" in plots(report)


def test_cut_off_and_greedy_play_get_rows_and_marks_of_their_own(seeds, cli):
    play(cli, seeds / "seed-0", "--max-length", 3)
    play(cli, seeds / "seed-1", "--greedy")
    play(cli, seeds / "seed-2")
    assert [row[1:] for row in estimates(seeds, scenario="own")] == [
        ("latest weights, sampled, episodes cut off at 3 env steps", 1, 3),
        ("latest weights, greedy", 1, 10),
        ("latest weights, sampled", 1, 10),
    ]
    table = typeset(report_on(seeds), "evaluation.tex")
    notes = dict(re.findall(r"footnotesize \\textsuperscript\{(\w)\}(.*)\.\}", table))
    rows = re.findall(r"ours\\textsuperscript\{(.*?)\} & 1 & \$(\d+)", table)
    assert sorted((value, [notes[each] for each in marks.split(",")]) for marks, value in rows) == [
        ("10", ["greedy"]),
        ("10", ["sampled"]),
        ("3", ["sampled", "episodes cut off at 3 env steps"]),
    ]


def test_evaluate_prints_the_means_that_a_report_has(seeds, cli):
    out = play(cli, seeds)
    assert re.search(r"ours +own +3 +10 +10 +10 +latest weights, sampled", out)
    assert "Mean over seeds, with its 95% interval (Student's t)" in out


def test_greedy_evaluations_during_training_are_not_pooled_with_sampled_ones(train):
    rule = {"every_env_steps": 100, "episodes": 1}
    runs = [
        train(WAGE | {"seed": n, "evaluation": rule | {"greedy": bool(n)}}, run_id=f"r{n}").folder
        for n in (0, 1)
    ]
    assert [row[2] for row in estimates(*runs)] == [2]
    report = report_on(*runs, metrics=["evaluation/own"])
    assert len(re.findall(r" & 1 & \$10", report.latex["training.tex"])) == 2
    plots(report)["evaluation/own"].draw(axes := Figure().add_subplot())
    assert ["greedy" in text.get_text() for text in axes.get_legend().texts] == [False, True]


@pytest.mark.parametrize(
    ("statistic", "name", "value"), [("mean", "mean", 22), ("iqm", "interquartile mean", 3)]
)
def test_one_statistic_is_in_every_table_and_figure(seeds, statistic, name, value):
    for seed, earned in enumerate([1, 2, 3, 4, 100]):
        run = seeds / f"seed-{seed}"
        if not run.exists():
            shutil.copytree(seeds / "seed-0", run)
        changed = {"seed": seed, "return_per_capita": earned}
        (run / "summary.json").write_text(json.dumps(summary(run) | changed))
    report = report_on(seeds, statistic=statistic)
    table = report.sections[0].tables[0]
    assert (table.header[3], table.rows[0][3]) == (name, value)
    assert re.search(rf"ours & 5 & \${value}\b", report.latex["training.tex"])
    assert f"{name.capitalize()} over seeds" in typeset(report, "training.tex")
    assert plots(report)["return"].note.startswith(f"{name.capitalize()} over seeds")
    loaded = harness.load_results(seeds, statistic=statistic).estimates.iloc[0]
    assert [loaded["value"], loaded["low"], loaded["high"]] == table.rows[0][3:6]


def test_cross_play_needs_one_game_and_says_which(train, seeds, cli):
    rich = train(scored_game("Wage", wage=5) | {"stop.env_steps": 20}, run_id="rich").folder
    poor = seeds / "seed-0"
    status, _, err = cli("evaluate", poor, rich, "--cross-play")
    assert (status, "different games: env.args.wage" in err) == (2, True)
    assert not (poor / "evaluations").exists()
    out = play(cli, poor, rich, "--cross-play", "--set", "env.args.wage=2")
    assert "All played with env.args.wage=2" in out
    cells = harness.load_results(poor, rich).evaluations
    assert list(cells["focal_per_capita_return"]) == [20] * 4
    note = plots(report_on(poor, rich))["Cross-play"].note
    assert note.endswith("env.args.wage=2, runs that were trained with different env.args.wage")

    assert "differs from its own in env.args.wage" in play(cli, poor, "--with", rich)
    (diagram,) = [plot for name, plot in plots(report_on(poor)).items() if "schelling" in name]
    assert "the partner trained in a game that differs in env.args.wage" in diagram.note


def test_what_the_release_evaluated_is_reported_whole_and_apart():
    run = STORED / "format-1-seeds"
    found = harness.load_results(run).estimates.query("metric == 'return_per_capita'")
    assert found[["scenario", "conditions", "runs"]].values.tolist() == [
        ["training", "", 2],
        ["own", "best weights, greedy", 2],
        ["own", "latest weights, sampled", 2],
        ["own with env.args.players=3", "latest weights, sampled", 2],
    ]
    drawn = plots(report_on(run))
    assert drawn["Cross-play"].note == "Played with the then latest weights, sampled"
    assert sum("schelling" in name for name in drawn) == 2


def test_a_matrix_belongs_to_the_runs_that_played_it(train, seeds, cli):
    theirs = train(WAGE | {"seeds": 2, RATE: 0.1}, run_id="theirs").folder
    play(cli, seeds, "--cross-play")
    cells = harness.load_results(seeds, theirs).evaluations
    assert (len(cells), set(cells["setting"])) == (9, {"ours"})


def test_partners_are_told_apart_by_their_weights(seeds, cli, tmp_path):
    run = seeds / "seed-0"
    good = shutil.copytree(seeds / "seed-1", tmp_path / "good" / "first")
    bad = shutil.copytree(seeds / "seed-2", tmp_path / "bad" / "first")
    play(cli, run, "--with", good, "--players", 0)
    play(cli, run, "--with", bad, "--players", 1)
    play(cli, run, "--with", good, "--players", 1)
    entries = harness.load_results(run).evaluations
    assert list(entries["partner"]) == ["good/first", "bad/first", "good/first"]
    resume(good, {"stop.env_steps": 300})
    play(cli, run, "--with", good, "--players", 1)
    assert [plot.title for name, plot in plots(report_on(run)).items() if "schelling" in name] == [
        "seed-0 and good/first at 200",
        "seed-0 and bad/first",
        "seed-0 and good/first at 300",
    ]


@pytest.mark.system
def test_scores_on_other_scales_are_not_pooled_and_name_their_table(train, cli, tmp_path):
    cooking = "collaborative_cooking__cramped"
    spec = {"env": cooking, "network": {"hidden": [8]}, "stop": {"env_steps": 10}, "report": False}
    shaping = {"shaping": {"bonuses": {"receiver_accepted_item": 1}}}
    folder = train({"seeds": 2}, spec | shaping | {"name": "cook"}).folder
    for name, highest in [("a.csv", 90), ("b.csv", 10), ("renamed.csv", 90)]:
        rows = f"{cooking}_2,random,-10\n{cooking}_2,acb,{highest}\n{cooking}_0,random,3"
        (tmp_path / name).write_text(f"scenario,mapla,focal_per_capita_return\n{rows}")
    for seed, name in [(0, "a.csv"), (1, "renamed.csv"), (1, "b.csv")]:
        play(cli, folder / f"seed-{seed}", "--scenario", f"{cooking}_2", "--baselines", name)
    found = estimates(folder, scenario="substrate", metric="normalised_score")
    assert [row[2:] for row in found] == [(2, pytest.approx(0.1)), (1, pytest.approx(0.5))]
    report = report_on(folder)
    table = typeset(report, "evaluation.tex")
    assert "over the 1 scenario in the table a.csv" in table
    assert "over the 1 scenario in the table b.csv" in table
    assert "trained with event bonuses" in typeset(report, "scenarios.tex")


@pytest.mark.system
def test_an_exploiter_is_marked_and_the_later_table_gives_a_score(train, cli):
    env = {"scenario": "clean_up_0", "bots": str(real_bots())}
    spec = {"name": "x", "env": env, "network": {"hidden": [8]}, "stop": {"env_steps": 10}}
    run = train(spec=spec | {"report": False}).folder
    table = real_table("later-edition")
    flags = ["--scenario", "clean_up_[0-8]", "--baselines", table, "--episodes", 1, "--local"]
    out = cli("evaluate", run, *flags)[1]
    assert f"over the 9 scenarios in the table {table.name} (clean_up 0-8)" in out
    scenarios = typeset(report_on(run), "scenarios.tex")
    (letter,) = re.findall(r"clean\\_up\\_0\\textsuperscript\{(\w)\}", scenarios)
    assert rf"\textsuperscript{{{letter}}}exploiter" in scenarios


@settings(derandomize=True, max_examples=60, deadline=None)
@given(*[st.lists(st.tuples(st.integers(0, 2), st.integers(1, 2)), min_size=1, max_size=4)] * 2)
def test_two_runs_are_one_setting_just_if_each_step_was_trained_alike(tmp_path_factory, one, other):
    """A history is a list of attempts, each with the env steps that it trained and its epochs."""

    def key_and_steps(history):
        attempts, steps, before = [], [], history[0][1]
        for length, epochs in [*history, (6, history[-1][1])]:
            change = {"key": "algorithm.epochs", "from": before, "to": epochs}
            known = {
                "code": {},
                "game": None,
                "met": [],
                "parent": None,
                "changes": [change] * (before != epochs),
            }
            attempts.append({"env_steps": len(steps), **known})
            steps, before = (steps + [epochs] * length)[:6], epochs
        run = RunFolder(tmp_path_factory.mktemp("run"))
        run.storage.write("spec.yaml", f"algorithm: {{epochs: {before}}}".encode())
        run.write_json("summary.json", {"env_steps": 6, "attempts": attempts})
        return setting_of(run).key, steps

    (key, steps), (other_key, other_steps) = key_and_steps(one), key_and_steps(other)
    assert (key == other_key) == (steps == other_steps)
