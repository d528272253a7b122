"""Weights that are damaged or not finite are refused wherever they are read."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import harness
from harness import InputError
from harness.importing.checkpoint import MlAgentsCheckpoint
from harness.store import soundness
from harness.store.formats import ArrayFile
from harness.store.run_folder import RunFolder
from tests.support import fingerprint, same_arrays, weights
from tests.support.stored_runs import copy_stored


def overwrite(file, fill, share):
    """Fill the last `share` of a safetensors file's data with a float32, and leave its header."""
    content = file.read_bytes()
    size = len(content) - 8 - int.from_bytes(content[:8], "little")
    count = max(1, int(size * share) // 4)
    file.write_bytes(content[: -4 * count] + np.full(count, fill, "<f4").tobytes())


def refill(run, fill):
    """Store other values as `latest`, with a checksum that fits them."""
    files = RunFolder(run).policy("shared")
    stored = files.read_weights("latest")
    arrays = {name: np.full(array.shape, fill, np.float32) for name, array in stored.arrays.items()}
    files.write_weights("latest", ArrayFile(arrays, stored.notes))


def latest(run):
    return run / "policies/shared/latest.safetensors"


def zeroed_without_checkpoints(run):
    shutil.rmtree(run / "checkpoints")
    overwrite(latest(run), 0, 2 / 3)


def one_value_changed_in_todays_format(run):
    refill(run, 0.5)
    overwrite(latest(run), 0.25, 0)


@pytest.fixture
def run(tmp_path):
    """A run whose files of weights have no checksum."""
    return copy_stored(tmp_path / "run")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda run: overwrite(latest(run), 0.25, 0), "differs from the same weights"),
        (lambda run: overwrite(latest(run), np.nan, 0.5), "not finite"),
        (zeroed_without_checkpoints, "overwritten with zeros"),
        (one_value_changed_in_todays_format, "do not match their checksum"),
        (lambda run: refill(run, np.inf), "not finite"),
    ],
)
def test_every_reader_refuses_them_with_the_cause_and_a_remedy(cli, run, damage, cause):
    damage(run)
    before = fingerprint(run)
    guest = json.dumps({"guests": {"old": {"run": str(run)}}, "mix": {"learner": 1, "old": 1}})
    train = ["train", "--exp", "quick.yaml", "--local"]
    for command in (
        ["evaluate", run, "--local"],
        ["export", run],
        [*train, "--init-from", run],
        [*train, "--set", f"population={guest}"],
    ):
        status, _, errors = cli(*command)
        assert (status, cause in errors, "resume its run" in errors) == (2, True, True), errors
    with pytest.raises(InputError, match=cause):
        harness.load_policy(latest(run).parent)
    assert fingerprint(run) == before


def test_resuming_rewrites_them(train, run):
    whole = weights(run)
    overwrite(latest(run), 0, 2 / 3)
    train(spec=None, resume=run)
    assert same_arrays(weights(run), whole)


def test_a_checkpoint_that_is_not_finite_is_passed_over(run):
    checkpoints = RunFolder(run).checkpoints
    last = checkpoints.latest()[0]
    state = last.snapshot.policies["shared"]
    state.weights["value_head.bias"] = np.array([np.nan], np.float32)
    progress = {**last.snapshot.progress, "counters": {"env_steps": 2000}}
    checkpoints.save(dataclasses.replace(last.snapshot, progress=progress), last.spec)
    found, [problem] = checkpoints.latest()
    assert (found.path, "value_head.bias has values that are not" in problem) == (last.path, True)


def test_a_users_own_buffer_may_hold_an_infinity():
    mask = np.array([0, -np.inf])
    assert soundness.non_finite({"own.module.causal_mask": mask}) is None
    assert soundness.non_finite({"weights/own.module.causal_mask": mask}) is None
    assert soundness.non_finite({"own.module.lstm.weight_hh_l0": mask})
    assert soundness.non_finite({"own.module.causal_mask": np.array([np.nan])})


def save_pt(file, critic=0.5):
    policy = {
        "network_body._body_endoder.seq_layers.0.weight": torch.full((64, 64), 0.25),
        "action_model._discrete_distribution.branches.0.bias": torch.ones(2),
    }
    parts = {"Policy": policy, "Optimizer:critic": {"bias": torch.tensor([critic])}}
    torch.save(parts | {"global_step": {"steps": torch.tensor(5)}}, file)
    return file


def test_a_pt_file_must_match_its_crcs(cli):
    file = save_pt(Path("checkpoint.pt"))
    assert MlAgentsCheckpoint(file).steps == 5
    values = np.full(512, 0.25, "<f4").tobytes()
    file.write_bytes(file.read_bytes().replace(values, bytes(len(values)), 1))
    status, _, errors = cli("export", file)
    assert (status, "checkpoint.pt is damaged" in errors) == (2, True)


def test_a_pt_files_critic_must_be_finite_too(tmp_path):
    checkpoint = MlAgentsCheckpoint(save_pt(tmp_path / "checkpoint.pt", critic=np.inf))
    with pytest.raises(InputError, match="NaN or infinite"):
        checkpoint.part("Optimizer:critic")
