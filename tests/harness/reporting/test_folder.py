"""A report's folder of files: it matches the page, and neither loses nor leaks anything."""

import json

import pytest

import harness
from tests.support.stored_runs import copy_stored

pytestmark = pytest.mark.usefixtures("unrendered_figures")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def runs(tmp_path):
    """A run that has been evaluated, and one that has not."""
    return copy_stored(tmp_path / "a", "mappo"), copy_stored(tmp_path / "b", "lstm")


def test_nothing_of_an_earlier_report_stays(cli, runs, tmp_path):
    assert cli("report", runs[0], "--out", "p.html", "--figures", "pdf")[0] == 0
    assert (tmp_path / "p-files" / "evaluation.tex").exists()
    for page in ("p.html", "fresh.html"):
        assert cli("report", runs[1], "--out", page)[0] == 0
    assert contents(tmp_path / "p-files") == contents(tmp_path / "fresh-files")
    assert not list(tmp_path.glob("*.old-*"))


@pytest.mark.parametrize("is_listed", [True, False], ids=["listed", "as the release left it"])
def test_the_users_files_and_edits_are_kept(cli, runs, tmp_path, is_listed):
    cli("report", runs[0], "--out", "p.html")
    files = tmp_path / "p-files"
    theirs = {"notes.tex": b"1", "diagram.svg": b"2"}
    edited = {"evaluation.tex": b"3", "training.tex": b"4"}
    for name, content in (theirs | edited).items():
        (files / name).write_bytes(content)
    if not is_listed:
        (files / "contents.json").unlink()
    _, out, _ = cli("report", runs[1], "--out", "p.html")
    cli("report", runs[1], "--out", "fresh.html")
    assert contents(files) == contents(tmp_path / "fresh-files") | theirs
    assert edited.items() <= contents(tmp_path / "p-files.old-1").items()
    assert "p-files.old-1" in out


def test_a_list_of_contents_cannot_reach_outside_its_folder(cli, runs, tmp_path):
    cli("report", runs[1], "--out", "p.html")
    listing = tmp_path / "p-files" / "contents.json"
    data = json.loads(listing.read_text())
    (tmp_path / "runs.csv").write_bytes((listing.parent / "runs.csv").read_bytes())
    data["files"]["../runs.csv"] = data["files"]["runs.csv"]
    listing.write_text(json.dumps(data))
    assert cli("report", runs[1], "--out", "p.html")[0] == 0
    assert (tmp_path / "runs.csv").exists()


def test_a_resume_renews_the_files_with_the_page(train, cli):
    run = train({"report": True, "stop.env_steps": 100}).folder
    cli("report", run, "--label", "Ours", "--figures", "pdf")
    harness.run(resume=run, overrides={"stop.env_steps": 200}, local=True)
    renewed = contents(run / "report-files")
    assert b",finished,200," in renewed["runs.csv"]
    cli("report", run, "--label", "Ours", "--figures", "pdf")
    assert contents(run / "report-files") == renewed


def test_no_key_and_no_local_folder_is_shown(train, cli, tmp_path):
    runs = []
    for seed in (0, 1):
        runs.append(train({"seed": seed, "stop.env_steps": 20}, run_id=f"r{seed}").folder)
        spec = runs[-1] / "spec.yaml"
        args = f"args: {{api_key: CANARY-{seed}-a1b2c3, data: {tmp_path / 'maps' / 'a.txt'}}}"
        spec.write_text(spec.read_text().replace("args: {}", args))
    assert cli("report", *runs, "--out", "p.html")[0] == 0
    everything = b"".join(
        [(tmp_path / "p.html").read_bytes(), *contents(tmp_path / "p-files").values()]
    )
    assert b"a.txt" in everything
    assert b"CANARY" not in everything
    assert str(tmp_path).encode() not in everything
    assert harness.load_results(*runs).estimates["runs"][0] == 2
