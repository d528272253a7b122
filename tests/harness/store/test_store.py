"""Checkpoints, logs and run folders, also after damage."""

import json

import numpy as np
import pytest

from harness.errors import InputError
from harness.store.checkpoints import Checkpoints, PolicyState, TrainingState
from harness.store.formats import encode_lines
from harness.store.run_folder import RunFolder
from harness.store.storage import Storage
from harness.store.tensorboard import EventFile
from tests.support import tensorboard_points


def state_at(env_steps, red=None, blue=None):
    """Return a state of two policies with these scores, whose weights equal `env_steps`."""
    state = PolicyState({"w": np.full(3, env_steps, np.float32)}, {"w/step": np.array(2.0)})
    progress = {"counters": {"env_steps": env_steps}}
    return TrainingState({"red": state, "blue": state}, progress, {"red": red, "blue": blue})


@pytest.fixture
def checkpoints(tmp_path):
    """Return an empty folder of checkpoints."""
    return Checkpoints(Storage(tmp_path))


def test_the_last_few_and_each_policys_best_are_kept(checkpoints):
    scores = [(None, None), (9, 1), (2, 2), (1, 8), (3, 3), (1, 1), (2, 2)]
    for env_steps, (red, blue) in enumerate(scores, start=1):
        checkpoints.save(state_at(env_steps, red, blue), "")
        checkpoints.prune(keep=2)
    assert list(map(int, checkpoints.names())) == [2, 4, 6, 7]


def test_pruning_reads_each_manifest_only_once(checkpoints, monkeypatch):
    read, folders = Storage.read, []
    monkeypatch.setattr(Storage, "read", lambda s, name: folders.append(s.root) or read(s, name))
    for env_steps in range(1, 6):
        checkpoints.save(state_at(env_steps), "", is_milestone=True, experience={"games": b"x"})
        checkpoints.prune(keep=None)
    assert len(folders) == len(set(folders)) == 5
    assert [(each / "experience").exists() for each in folders] == [False] * 3 + [True] * 2


@pytest.mark.parametrize("file", ["manifest.json", "state.json", "spec.yaml", "red.safetensors"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-4] + b"\x00\x01\x02\x03"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(checkpoints, file, damage):
    checkpoints.save(state_at(100), "seed: 0")
    damage(checkpoints.save(state_at(200), "seed: 0") / file)
    found, [problem] = checkpoints.latest()
    assert "000000000200" in problem
    assert found.snapshot.policies["red"].weights["w"].tolist() == [100] * 3
    assert found.snapshot.policies["red"].optimizer["w/step"].shape == ()


def test_a_newer_checkpoint_is_refused_not_skipped(checkpoints):
    checkpoints.save(state_at(100), "")
    manifest = checkpoints.save(state_at(200), "") / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format_version": 99}))
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        checkpoints.latest()


def test_a_log_cut_at_any_byte_trims_to_its_whole_lines(tmp_path):
    content = encode_lines([{"env_steps": n} for n in (1, 2, 3)])
    line = len(content) // 3
    for size in range(len(content) + 1):
        (tmp_path / "log").write_bytes(content[:size])
        assert RunFolder(tmp_path).size_up_to("log", env_steps=2) == min(2, size // line) * line


@pytest.mark.parametrize("cut", [0, 1, 9, 30])
def test_tensorboard_events_continue_from_the_checkpoint(tmp_path, cut):
    events = EventFile(Storage(tmp_path), 0)
    for env_steps in (1, 2, 3):
        events.add({"env_steps": env_steps, "a": {"b": 0.5}, "none": None})
    [file] = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[: -cut or None])
    EventFile(Storage(tmp_path), 2).add({"env_steps": 3, "a": {"b": 0.25}})
    assert tensorboard_points(tmp_path, "a/b") == [(1, 0.5), (2, 0.5), (3, 0.25)]


def test_runs_made_at_once_get_their_own_folders(tmp_path):
    made = [RunFolder.create(tmp_path, None, {"spec.yaml": b"%d" % n}) for n in range(3)]
    assert [run.storage.read("spec.yaml") for run in made] == [b"0", b"1", b"2"]
    with pytest.raises(InputError, match="never overwritten"):
        RunFolder.create(tmp_path, made[0].path.name, {"spec.yaml": b"other"})
    assert len(list(tmp_path.iterdir())) == 3
