"""Which of the user's files go to a cluster."""

import sys
from pathlib import Path

import pytest

from envs.meltingpot import forks
from harness.cluster import shipping
from tests.support import QUICK
from tests.support.forks import make_fork
from tests.support.specs import phases_of

NEIGHBOURS = {"local_settings.py": "DEBUG = True", "other/__init__.py": "", "notes.txt": ""}
OWN_LEVEL = """
from pathlib import Path
from meltingpot.configs.substrates import clean_up

get_config = clean_up.get_config

def build(roles, config):
    here = str(Path(__file__).parent / "levels")
    return {**clean_up.build(roles, config), "levelDirectory": here, "levelName": "mine"}
"""


@pytest.fixture
def sent(tmp_path, monkeypatch):
    """Return a function that writes a project, packs an `env` block, and lists what is sent."""
    project, scratch = tmp_path / "project", tmp_path / "scratch"
    scratch.mkdir()
    project.mkdir()
    monkeypatch.chdir(project)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def sent(files, env, include=()):
        for name, text in (NEIGHBOURS | files).items():
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            (project / name).write_text(text)
        phases = phases_of(QUICK | {"env": env, "python_path": []})
        work = Path(shipping.pack(scratch, phases, map(project.joinpath, include))["working_dir"])
        names = {path.relative_to(work).as_posix() for path in work.rglob("*") if path.is_file()}
        return names - {"shipped-by-marl-harness"}

    return sent


def test_only_what_the_run_imports_is_sent_with_its_packages_data(sent):
    needed = {
        "maze/__init__.py": "",
        "maze/game.py": "import walls\ndef make():\n    from . import doors",
        "maze/doors.py": "",
        "maze/sprites/door.png": "",
        "walls.py": "open('walls.txt')",
        "walls.txt": "",
    }
    unused = {"maze/editor.py": "", "maze/tools/__init__.py": "", "maze/tools/icon.png": ""}
    assert sent(needed | unused, "maze.game:make") == needed.keys()


@pytest.mark.parametrize(
    ("call", "module"),
    [
        ("import_module(f'levels.{name}')", "levels/first.py"),
        ("import_module('level_' + name)", "level_first.py"),
        ("import_module('.' + name, __package__)", "maze/first.py"),
        ("import_module(name)", "first.py"),
        ("[__import__(each) for each in ('listed',)]", "listed.py"),
    ],
)
def test_a_module_with_a_computed_name_is_sent(sent, call, module):
    needed = {"maze/game.py": f"def make(name):\n    {call}", module: "import used", "used.py": ""}
    assert sent(needed, {"factory": "maze.game:make", "args": {"name": "first"}}) == needed.keys()


def test_no_file_of_credentials_is_sent_and_the_user_is_told(sent, capsys):
    needed = {"maze/game.py": "open('credentials.json')", "more/map.txt": "key: red"}
    keys = {"credentials.json": "{}", "maze/login.ini": "password = plain", "more/id_rsa": ""}
    assert sent(needed | keys | {"more/.env": ""}, "maze.game:make", ["more"]) == needed.keys()
    told = capsys.readouterr().err
    assert all(name in told for name in keys)


def test_a_fork_and_a_level_of_the_users_own_are_sent(sent, tmp_path):
    fork = make_fork(tmp_path / "project", pay=1)
    entry = (fork / "meltingpot/lua/levels/clean_up/init.lua").read_text()
    needed = {"own_level.py": OWN_LEVEL, "levels/mine/init.lua": entry}
    assert sent(needed, {"config": "own_level"}) == needed.keys()
    copy = forks.shipped_folder(str(fork), tmp_path / "scratch" / "code" / "envs" / "meltingpot")
    assert forks.package(copy).digest == forks.package(fork).digest
