"""A Unity build is known by its content."""

import shutil

import pytest

from envs import digests
from envs.unity.builds import build_identity


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Return the program of a made-up build."""
    monkeypatch.setenv("HARNESS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "_SETTLED_SECONDS", -1)
    for name in ("Maze", "UnityPlayer.so", "Maze_Data/level0", "Maze_Data/Managed/Game.dll"):
        (tmp_path / "build" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "build" / name).write_text(name)
    program = tmp_path / "build" / "Maze"
    program.chmod(0o755)
    monkeypatch.setattr("envs.unity.builds.find_program", lambda path: tmp_path / path)
    return program


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        *[(name, True) for name in ("Maze", "UnityPlayer.so", "Maze_Data/Managed/Game.dll")],
        ("Maze_Data/StreamingAssets/new.json", True),
        ("Maze_Data/ML-Agents/Timers/Maze_timers.json", False),
        ("Maze_Data/Demonstrations/mine.demo", False),
        ("Other_Data/level0", False),
    ],
)
def test_a_builds_digest_follows_the_game_and_not_what_a_player_writes(build, name, counts):
    before = build_identity(str(build))
    (build.parent / name).parent.mkdir(parents=True, exist_ok=True)
    (build.parent / name).write_text("another text of another length")
    assert (build_identity(str(build)) != before) == counts


def test_a_build_keeps_its_digest_elsewhere_and_is_read_only_once(build, tmp_path, monkeypatch):
    moved = shutil.copytree(build.parent, tmp_path / "moved")
    (moved / "Maze_Data").rename(moved / "Copy_Data")
    first = build_identity(str(build))
    assert build_identity(str((moved / "Maze").rename(moved / "Copy")))["digest"] == first["digest"]
    monkeypatch.setattr(digests, "_file_digest", lambda path: pytest.fail(f"{path} was read again"))
    assert build_identity(str(build)) == first
