"""The cache of compiled code, with a small package and real processes."""

import os
import subprocess
import sys

import filelock
import pytest

from tests.support import ROOT

pytestmark = pytest.mark.system

RULE = "from envs.compiling import compiled\n@compiled\ndef rule(x):\n    return {factor} * x\n"
MAIN = """
from envs.compiling import Kernel
from rules import rule
def _play(x):
    return rule(x)
play = Kernel(_play, "the test game")
"""


@pytest.fixture
def package(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/game.py").write_text(MAIN)
    (tmp_path / "package/rules.py").write_text(RULE.format(factor=2))
    return tmp_path / "package"


def start(package, cache):
    return subprocess.Popen(
        [sys.executable, "-B", "-c", "import game; print(game.play(21))"],
        env=os.environ | {"HARNESS_CACHE_DIR": str(cache), "PYTHONPATH": str(ROOT)},
        cwd=package,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output(package, cache):
    return start(package, cache).communicate()[0]


def test_concurrent_first_starts_compile_once_and_write_only_to_the_cache(package, tmp_path):
    running = [start(package, tmp_path / "my caché") for _ in range(3)]
    printed = [process.communicate()[0] for process in running]
    assert "".join(printed).count("Compiling") == 1
    assert "Compiling the test game. This happens once" in "".join(printed)
    assert [each.splitlines()[-1] for each in printed] == ["42"] * 3
    assert sorted(path.name for path in package.iterdir()) == ["game.py", "rules.py"]


def test_a_process_that_keeps_the_lock_stops_no_other(package, tmp_path):
    (package / "game.py").write_text(f"{MAIN}import envs.compiling as c; c.PATIENCE_SECONDS = 0.1")
    output(package, tmp_path / "cache")
    (folder,) = (tmp_path / "cache/compiled").iterdir()
    with filelock.FileLock(folder / "lock"):
        assert output(package, tmp_path / "cache") == "42\n"
        for path in folder.glob("*.nb?"):
            path.unlink()
        waiting, compiling, result = output(package, tmp_path / "cache").splitlines()
    assert waiting == "Waiting up to 0.1 seconds for another process, which is compiling."
    assert compiling.endswith("If it is suspended, resume or end it.")
    assert result == "42"
    assert not list(folder.glob("*.nb?"))


def test_an_upgrade_of_a_function_that_it_calls_compiles_it_again(package, tmp_path):
    output(package, tmp_path / "cache")
    (package / "rules.py").write_text(RULE.format(factor=3))
    assert output(package, tmp_path / "cache").endswith("\n63\n")


def test_code_that_checks_bounds_is_kept_apart_from_the_usual(package, tmp_path, monkeypatch):
    output(package, tmp_path / "cache")
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
    assert output(package, tmp_path / "cache").startswith("Compiling")
    monkeypatch.delenv("NUMBA_BOUNDSCHECK")
    assert output(package, tmp_path / "cache") == "42\n"


def test_a_cache_that_cannot_be_written_is_named_and_the_game_still_plays(package):
    printed = output(package, package / "game.py")
    assert "Set HARNESS_CACHE_DIR" in printed
    assert printed.endswith("\n42\n")


def test_a_damaged_cache_is_compiled_again(package, tmp_path):
    output(package, tmp_path / "cache")
    for suffix in ("nbc", "nbi"):
        (path,) = tmp_path.rglob(f"*.{suffix}")
        path.write_bytes(path.read_bytes()[:40])
        assert output(package, tmp_path / "cache").endswith("\n42\n")
    assert output(package, tmp_path / "cache") == "42\n"


RECORDS = """
import sys
import numpy as np
from envs.compiling import Kernel

def first_field(records):
    return records[0].a

(kernel := Kernel(first_field))(np.zeros(1, [("a", sys.argv[1]), ("b", "i8")]))
print(*(form.fndesc.mangled_name for form in kernel._loaded.overloads.values()))
"""


def test_forms_that_different_processes_compile_have_different_names(package, no_cached_baselines):
    (script := package / "records.py").write_text(RECORDS)
    names = {subprocess.check_output([sys.executable, script, kind]) for kind in ("i8", "f8")}
    assert len(names) == 2


def test_each_kind_of_cpu_has_code_of_its_own(package, tmp_path, monkeypatch):
    def is_cached():
        command = [sys.executable, "-B", "-c", "import game; print(game.play.is_cached)"]
        variables = {"HARNESS_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT)}
        return subprocess.check_output(command, env=os.environ | variables, cwd=package, text=True)

    output(package, tmp_path / "cache")
    assert is_cached() == "True\n"
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    assert is_cached() == "False\n"
