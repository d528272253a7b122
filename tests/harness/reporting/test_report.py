"""Reports on copies of the stored runs, which are edited to have known results."""

import contextlib
import csv
import json
import re
import shutil

import pytest

from harness.reporting.drawing import render
from harness.reporting.page import build_report
from harness.store.run_folder import RunFolder
from tests.support import QUICK, ROOT, lines, scored_game, summary

STORED = ROOT / "tests" / "stored_runs"
pytestmark = pytest.mark.usefixtures("unrendered_figures")


def table(folder, name):
    """Return the rows of a table that the `report` command has written into a folder."""
    with (folder / "report-files" / f"{name}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@contextlib.contextmanager
def editing(path):
    """Yield a JSON file's data, and write it back afterwards."""
    data = json.loads(path.read_text())
    yield data
    path.write_text(json.dumps(data))


def copy_run(target, name="format-1-lstm"):
    """Copy a stored run to `target`, and return that path."""
    return shutil.copytree(STORED / name, target)


def seeds_with(folder, returns, gamma=0.5):
    """Make a folder of seeds that ended with these returns, and return it."""
    for seed, value in enumerate(returns):
        run = copy_run(folder / f"seed-{seed}")
        with editing(run / "summary.json") as facts:
            facts |= {"seed": seed, "return_per_capita": value}
        spec = (run / "spec.yaml").read_text()
        (run / "spec.yaml").write_text(re.sub(r"gamma: .*", f"gamma: {gamma}", spec))
    for name in ("spec.yaml", "source.yaml"):
        shutil.copy(folder / "seed-0" / name, folder)
    return folder


def test_settings_are_compared_over_their_seeds(cli, tmp_path):
    low = seeds_with(tmp_path / "low", [1, 2, 5], gamma=1e-6)
    high = seeds_with(tmp_path / "high", [4, 6, 11], gamma=0.9)
    status, out, err = cli("report", low, high)
    assert status == 0, err
    _, row = table(tmp_path, "result")
    assert row["setting"] == "high"
    assert row["runs"] == "3"
    numbers = [float(row[key]) for key in ("mean", "95% low", "95% high")]
    assert numbers == pytest.approx([7, -1.957, 15.957], abs=0.001)
    (pair,) = table(tmp_path, "probability-of-improvement")
    assert [pair["first"], pair["second"]] == ["low", "high"]
    # Of the nine pairs of runs, the first wins only 5 against 4.
    assert float(pair["probability"]) == pytest.approx(1 / 9)
    assert [row["algorithm.gamma"] for row in table(tmp_path, "settings")] == ["1e-06", "0.9"]
    assert "Student's t" in out


@pytest.mark.parametrize("order", [("before", "after"), ("after", "before")])
def test_the_part_that_got_slower_is_named(cli, tmp_path, order):
    copy_run(tmp_path / "before")
    after = copy_run(tmp_path / "after")
    with editing(after / "timers.json") as timers:
        added = timers["seconds"]
        sampling = timers["children"]["sampling"]
        for timer in (timers, sampling, sampling["children"]["reset"]):
            timer["seconds"] += added
    with editing(after / "summary.json") as facts:
        facts["attempts"][-1]["packages"]["torch"] = "=9.9"
    _, out, _ = cli("report", *order)
    verdict = (
        "after takes 2.00 times as long per env step as before. "
        "The part that grew most is sampling/reset, from 0.0385 to 3.52 ms."
    )
    assert verdict in out
    assert verdict in (tmp_path / "report.html").read_text()
    (version,) = table(tmp_path, "versions")
    assert version["version of"] == "torch"
    assert version["after"] == "'=9.9"  # The quote keeps a spreadsheet from running it.


@pytest.mark.parametrize("part", ["reset", "simulator", "decoding"])
def test_a_games_delay_is_timed_under_its_part(train, part):
    """The game sleeps for half a second in all."""
    run = train(scored_game("Sluggish", slow=part) | {"stop.env_steps": 100}).folder
    (time,) = [
        t for s in build_report([RunFolder(run)]).sections for t in s.tables if t.name == "time"
    ]
    seconds = {name.rpartition("/")[2]: ms / 10 for name, ms in time.rows}
    assert seconds[part] > 0.45
    assert all(
        seconds.get(other, 0) < 0.45 for other in {"reset", "simulator", "decoding"} - {part}
    )
    assert seconds.keys() >= {"reset", "simulator", "acting", "transfer", "learning", "checkpoints"}


def test_a_long_run_in_progress_gives_a_small_page(tmp_path):
    run = copy_run(tmp_path / "run")
    last = lines(run)[-1]
    with (run / "metrics.jsonl").open("a") as log:
        for update in range(4, 10_000):
            line = last | {"env_steps": 100 * update, "return_per_capita": update % 17}
            print(json.dumps(line), file=log)
        log.write(json.dumps(last)[:50])
    (run / "summary.json").write_text('{"format_version": 1, "sta')
    report = build_report([RunFolder(run)])
    assert "999,900" in report.page
    assert "has not finished" in report.page
    assert len(report.page) < 30_000
    (returns,) = report.sections[1].plots
    assert len(render(returns, "svg")) < 30_000


def test_a_run_in_phases_without_episodes_writes_its_report(train):
    phases = {"phases": [{"name": "a"}, {"name": "b"}]}
    page = train({"stop.env_steps": 2, "report": True}, QUICK | phases).report.read_text()
    assert "No episode has ended" in page
    assert ">4<" in page


def test_env_steps_are_counted_through_all_phases(cli, tmp_path):
    run = copy_run(tmp_path / "run", "format-1-phases")
    assert cli("report", run)[0] == 0
    first, second = ([line["env_steps"] for line in lines(p)] for p in sorted(run.glob("?-*")))
    steps = [int(row["env_steps"]) for row in table(run, "curves")]
    assert steps == first + [first[-1] + count for count in second]
    assert steps[-1] == summary(run)["env_steps"]


def test_a_run_without_episodes_is_shown_beside_others(train, cli, tmp_path):
    empty = train({"stop.env_steps": 2}).folder
    status, _, err = cli("report", STORED / "format-1", STORED / "format-1-phases", empty)
    assert status == 0, err
    assert [bool(row["return per capita"]) for row in table(tmp_path, "runs")] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("arguments", "explanation"),
    [
        ([STORED / "format-1", "--out", "folder"], "must end in .html"),
        (["nowhere"], "is not a run's folder"),
    ],
)
def test_refusals(cli, arguments, explanation):
    status, _, err = cli("report", *arguments)
    assert status == 2
    assert explanation in err


def test_only_full_and_like_evaluations_are_pooled(cli, tmp_path):
    run = seeds_with(tmp_path / "run", [1, 2])
    for flags in (["--episodes=9"], ["--episodes=1"], ["--episodes=20", "--max-length=3"]):
        assert cli("evaluate", run, "--local", "--trust-code", *flags)[0] == 0
    cli("report", run)
    assert [row["episodes"] for row in table(run, "scenarios")] == ["9", "9"]
    stored = [json.loads(path.read_text()) for path in sorted(run.rglob("results.json"))]
    full = [entry for data in stored for entry in data["scenarios"] if entry["episodes"] == 9]
    shown = [float(row["focal return"]) for row in table(run, "scenarios")]
    assert shown == [entry["focal_per_capita_return"] for entry in full]
    assert table(run, "result")[-1]["measure"] == "evaluated return: latest weights, sampled"

    assert cli("evaluate", run / "seed-0", "--local", "--greedy", "--episodes=2")[0] == 0
    cli("report", run)
    assert [(row["measure"], row["runs"]) for row in table(run, "result")[1:]] == [
        ("evaluated return: latest weights, greedy", "1"),
        ("evaluated return: latest weights, sampled", "2"),
    ]
    assert "not all evaluated alike" in (run / "report.html").read_text()
