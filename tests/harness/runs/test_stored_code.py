"""The copy that a run keeps of the user's modules."""

import sys

import pytest

GAME = """
from pathlib import Path

import own_helper
from envs.probes import Identity

LAYOUT = Path(__file__).with_name("layout.txt").read_text()


class Game(Identity):
    pass
"""


@pytest.fixture
def project(tmp_path, monkeypatch, cli):
    """Train a game that has a helper and a data file. Return their folder and the run's."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = tmp_path / "project"
    folder.mkdir()
    files = {"own_game.py": GAME, "own_helper.py": "", "layout.txt": "#.#\n", "unused.py": ""}
    for name, text in files.items():
        (folder / name).write_text(text)
    sets = ["--set=env=own_game:Game", f"--set=python_path={folder}"]
    status, _, err = cli("train", "--exp", "quick.yaml", "--local", "--run-id", "run", *sets)
    assert status == 0, err
    forget()
    yield folder, tmp_path / "results" / "quick" / "run"
    forget()


def forget():
    for name in ("own_game", "own_helper"):
        sys.modules.pop(name, None)


def test_what_the_spec_uses_is_kept_and_nothing_is_said_while_it_is_the_same(project, cli):
    folder, run = project
    kept = {each.name for each in (run / "code").iterdir()}
    assert kept == {"own_game.py", "own_helper.py", "layout.txt"}
    (folder / "layout.txt").write_bytes(b"#.#\r\n")
    _, out, err = cli("evaluate", run, "--episodes", 1, "--local")
    assert "changed" not in out + err


def test_a_change_is_named_and_the_earlier_text_is_kept(project, cli):
    folder, run = project
    (folder / "layout.txt").write_text("...\n")
    evaluate = ["evaluate", run, "--episodes", 1]
    for command in (evaluate, ["train", "--resume", run, "--set=stop.env_steps=400"]):
        status, out, err = cli(*command, "--local")
        assert status == 0, err
        assert "layout.txt changed since run was last trained" in out + err
    assert (run / "code" / "layout.txt").read_text() == "...\n"
    assert (run / "code" / ".earlier" / "1" / "layout.txt").read_text() == "#.#\n"


def test_the_copy_is_used_where_the_modules_are_gone(project, cli):
    folder, run = project
    folder.rename(folder.with_name("elsewhere"))
    status, out, err = cli("evaluate", run, "--episodes", 1, "--local")
    assert status == 0, err
    assert "its copy" in out + err
