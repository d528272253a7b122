"""Temporary folders go, however their processes end, unless they hold work."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from envs import scratch
from tests.support import ROOT

OWNER = """
import os, sys
from envs import scratch
print(folder := scratch.make("test-", sys.argv[1]), flush=True)
exec(input())
"""


def owner_in(parent):
    """Return a process that has made a folder and waits for a line to run, and that folder."""
    command = [sys.executable, "-c", OWNER, str(parent)]
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT
    )
    return process, Path(process.stdout.readline().strip())


@pytest.mark.parametrize(
    ("ending", "is_left", "is_left_for_good"),
    [
        ("pass", False, False),
        ("os._exit(1)", True, False),
        ("scratch.keep(folder)", True, True),
        ("scratch.keep(folder); os._exit(1)", True, True),
        ("scratch.keep(folder); scratch.keep(folder, False); os._exit(1)", True, False),
    ],
)
def test_the_next_process_removes_what_a_dead_one_left(tmp_path, ending, is_left, is_left_for_good):
    (unrelated := tmp_path / f"{scratch.PREFIX}mine").mkdir()
    process, folder = owner_in(tmp_path)
    scratch.remove(scratch.make(parent=str(tmp_path)))
    assert folder.exists()
    process.communicate(ending)
    assert folder.exists() == is_left
    scratch.remove(scratch.make(parent=str(tmp_path)))
    assert set(tmp_path.iterdir()) == {unrelated, *[folder][:is_left_for_good]}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs fork.")
def test_a_forked_child_that_exits_leaves_the_folder(tmp_path):
    process, _ = owner_in(tmp_path)
    line = "os.fork() or sys.exit(); os.wait(); scratch.make(parent=sys.argv[1])"
    assert process.communicate(f"{line}; print(folder.exists())")[0].strip() == "True"


@pytest.mark.skipif(sys.platform == "win32", reason="A held lock cannot be deleted there.")
def test_a_folder_in_use_stays_when_a_cleaner_has_deleted_its_lock(tmp_path):
    process, folder = owner_in(tmp_path)
    (folder / scratch._LOCK).unlink()
    scratch.remove(scratch.make(parent=str(tmp_path)))
    is_left = folder.exists()
    process.communicate("pass")
    assert is_left
