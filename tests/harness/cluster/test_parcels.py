"""Builds, bots, demonstrations and large files on their way to a node. No Ray is started."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from envs import sent
from envs.meltingpot.bots.assets import models_folder
from envs.unity.builds import build_identity, find_program
from harness.cluster import parcels, shipping
from harness.data import demonstrations
from harness.errors import InputError
from harness.store import remote
from tests.support import QUICK, phases_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Nodes play builds for Linux.")

LIMIT = 20_000
MONO = "game_Data/MonoBleedingEdge/etc/mono/config"


def make_build(folder, script="#!/bin/sh", size=100):
    """Write the files of a Unity build whose one level has `size` bytes. Return its program."""
    texts = {"game.x86_64": script, "UnityPlayer.so": "engine", MONO: "password = plain"}
    for name, text in (texts | {"notes.txt": "", "game_Data/level0": "level"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    os.truncate(folder / "game_Data" / "level0", size)
    (folder / "game.x86_64").chmod(0o755)
    return folder / "game.x86_64"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Return the folder that the user works in. Ray's packages hold `LIMIT` bytes."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(parcels, "PACKAGE_BYTES", LIMIT)
    # Our own code and Melting Pot are not what these tests look at.
    monkeypatch.setattr(shipping, "_NEVER", lambda folder, names: names)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield folder
    sent.listing.cache_clear()


@pytest.fixture
def pack(project, tmp_path_factory):
    """Return a function that packs a run, into a folder that is named like one of Ray's."""

    def pack(spec, **options):
        (scratch := tmp_path_factory.mktemp("node") / sent.RAY_UNPACKED).mkdir()
        return shipping.pack(scratch, phases_of(QUICK | spec), **options)

    return pack


def become_node(runtime_env, project):
    """Lose the user's files, unpack the job's, and return its working directory."""
    work = Path(runtime_env["working_dir"])
    os.chdir(work)
    shutil.rmtree(project)
    sys.path[:0] = [str(work), *(str(Path(each).parent) for each in runtime_env["py_modules"])]
    sent.listing.cache_clear()
    parcels.unpack()
    return work


def test_a_build_and_demonstrations_arrive_without_their_neighbours(project, pack):
    build = make_build(project / "build")
    identity = build_identity(str(build))
    (project / "demos").mkdir()
    for name in ("a.demo", "diary.txt"):
        (project / "demos" / name).write_text(name)
    spec = {"env": {"kind": "unity", "path": "build"}, "algorithm": {"cloning": "demos"}}
    first, second = (pack(spec | {"seed": seed})["py_modules"][2:] for seed in (1, 2))
    assert [Path(each).name for each in first] == [Path(each).name for each in second] != []
    work = become_node(pack(spec), project)
    assert find_program(str(project / "build")).is_relative_to(work)
    assert build_identity(str(project / "build"))["digest"] == identity["digest"]
    (demo,) = demonstrations.files_at(str(project / "demos"))
    assert demo.read_text() == "a.demo"
    assert not [*work.rglob("notes.txt"), *work.rglob("diary.txt")]
    # As when a flag or an ML-Agents file names them.
    assert phases_of(QUICK | spec)[0].spec.env.path == str(project / "build")


def test_only_the_models_in_a_folder_of_bots_arrive(project, pack):
    names = ["coins/puppet/saved_model.pb", "coins/puppet/variables/variables.index", "coins/diary"]
    for name in names:
        (file := project / "saved_models" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name)
    become_node(pack({}, bots=str(project)), project)
    found = models_folder(str(project)).rglob("*")
    assert sorted(file.read_text() for file in found if file.is_file()) == names[:2]


def test_without_a_store_what_is_too_large_gets_the_remedy(project, pack, capsys):
    build = make_build(project, size=LIMIT)
    assert len(pack({"env": {"kind": "unity", "path": str(build)}})["py_modules"]) == 2
    told = capsys.readouterr().err
    assert f"{build} is too large" in told and "--results-dir s3://" in told
    with pytest.raises(InputError, match=r"above all .*level0\. With --results-dir s3://"):
        pack({}, extras=[project / "game_Data"])


@pytest.mark.system
def test_large_files_go_through_the_store_once_and_are_checked(project, pack, s3_url, capsys):
    build = make_build(project / "build", size=LIMIT)
    (project / "tool").write_bytes(b"#" * 2 * LIMIT)
    (project / "tool").chmod(0o755)
    spec = {"env": {"kind": "unity", "path": str(build)}}
    options = {"extras": [project / "tool"], "results": remote.locate(s3_url)}
    pack(spec, **options)
    assert "Sending 4 files" in capsys.readouterr().err
    (project / "build" / "UnityPlayer.so").write_text("another engine")
    runtime_env, again = pack(spec, **options), pack(spec, **options)
    assert capsys.readouterr().err.splitlines() == [f"Sending 1 file (0 MB) to {s3_url}/.sent."]
    identity = build_identity(str(build))
    work = become_node(runtime_env, project)
    assert build_identity(str(build)) == identity
    assert os.access(work / "tool", os.X_OK) and (work / "tool").stat().st_size == 2 * LIMIT
    stored = remote.locate(f"{s3_url}/.sent/{sent.listing()[1]['files']['tool'][0]}")
    remote.put(stored, b"cut short")
    project.mkdir()
    with pytest.raises(InputError, match="Submit the job again"):
        become_node(again, project)
    assert remote.get(stored) is None
