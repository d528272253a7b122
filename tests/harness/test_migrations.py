"""A file's version decides how it is read, and nothing else does."""

import json

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from harness.errors import InputError
from harness.migrations import FORMAT_VERSION, upgrade_spec
from harness.store import formats
from harness.store.run_folder import RunFolder
from tests.support import phases_of
from tests.support.stored_runs import STORED

ARRAYS = {"a": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.int64(7), "c": np.zeros(0)}


def test_only_a_stored_spec_of_version_1_is_read_without_masks():
    stored = yaml.safe_load((STORED / "format-1" / "spec.yaml").read_text())
    assert "find_masks" not in stored["env"]
    typed = {"format_version": 1, "env": stored["env"], "stop": stored["stop"]}
    newer = stored | {"format_version": FORMAT_VERSION}
    specs = [phases_of(data)[0].spec for data in (stored, typed, newer)]
    assert [spec.env.find_masks for spec in specs] == [False, True, True]
    assert {spec.format_version for spec in specs} == {FORMAT_VERSION}


@pytest.mark.parametrize(
    ("env", "kind", "observations"),
    [
        ({"config": "mine"}, "spec", ["permitted"]),
        ({"substrate": "my_level"}, "spec", ["permitted"]),
        ({"config": "mine", "observations": ["RGB"]}, "spec", ["RGB"]),
        ({"substrate": "coins"}, "spec", None),
        ({"config": "mine"}, "source", None),
    ],
)
def test_a_substrate_of_ones_own_keeps_the_observations_of_version_1(env, kind, observations):
    data = {"format_version": 1, "phases": [{"env": dict(env)}]}
    upgrade_spec(data, kind)
    assert data["phases"][0]["env"].get("observations") == observations


def test_a_single_curriculum_of_version_1_is_found_among_the_named_ones():
    progress = RunFolder(STORED / "format-1-games").checkpoints.latest()[0].snapshot.progress
    assert "lesson" not in progress
    assert {name: each["lesson"] for name, each in progress["curricula"].items()} == {"": "plain"}


def test_stored_runs_have_ids_that_last_and_differ():
    runs = [RunFolder(STORED / "format-1-seeds" / seed) for seed in ("seed-0", "seed-1", "seed-0")]
    first, second, again = (run.summary()["id"] for run in runs)
    assert first == again != second


def test_an_episode_of_version_1_may_have_no_id():
    ids = {
        name: {record["id"] for record in RunFolder(STORED / name).records("episodes.jsonl")}
        for name in ("format-1", "format-1-games")
    }
    assert ids["format-1"] == {None}
    assert None not in ids["format-1-games"]


@pytest.mark.parametrize(
    ("kind", "data"),
    [("state", {}), ("summary", {"attempts": 3}), ("evaluation", {"settings": [1]})],
)
def test_an_old_file_of_another_shape_is_called_damaged(kind, data):
    with pytest.raises(InputError, match="file is damaged"):
        formats.decode_json(json.dumps({"format_version": 1, **data}), "file", kind)


def test_only_arrays_with_a_checksum_count_as_verified():
    read = formats.decode_arrays(formats.encode_arrays(ARRAYS, {"env_steps": 1}), "file")
    assert (read.is_verified, read.notes) == (True, {"env_steps": 1})
    old = (STORED / "format-1" / "policies" / "shared" / "latest.safetensors").read_bytes()
    assert not formats.decode_arrays(old, "file").is_verified


@given(back=st.integers(1, 32), bit=st.integers(0, 7))
def test_any_flipped_bit_of_an_array_is_noticed(back, bit):
    content = bytearray(formats.encode_arrays(ARRAYS, {}))
    content[-back] ^= 1 << bit
    with pytest.raises(InputError, match="do not match their checksum"):
        formats.decode_arrays(bytes(content), "file")
