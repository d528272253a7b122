"""Checkpoints and folders of seeds, wherever weights are chosen."""

import collections
import json
import shutil
from pathlib import Path

import pytest
from ray.rllib.callbacks.callbacks import RLlibCallback

import harness
from harness.policy.network import arrays_of
from harness.store import remote, uploads
from harness.store.evaluations import evaluations_in
from harness.store.run_folder import RunFolder
from tests.harness.runs.test_exact_resume import OWN_GAME, assert_same
from tests.support import QUICK, lines, same_arrays, summary, weights
from tests.support.stored_runs import copy_stored

# Updates have 100 env steps, so the checkpoints are at 200 and 300, and at the end.
KEEPING = {"checkpoints.every_env_steps": 150, "checkpoints.every": "9d", "stop.env_steps": 400}
MEMBERS = [f"seed-{seed}@{steps}" for seed in (0, 1) for steps in (200, 300, 400)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    options = {"results_dir": tmp_path_factory.mktemp("seeds"), "local": True}
    return harness.run(QUICK, overrides=KEEPING | {"seeds": 2}, **options).folder


@pytest.fixture
def seeds(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "seeds")


def stored(run, env_steps):
    return RunFolder(run).checkpoints.policy_at(env_steps, "shared")[0]


def beside(run, which="all"):
    guest = {"run": str(run), "weights": which}
    return {"population": {"mix": {"old": 1}, "guests": {"old": guest}}}


def members_in(run):
    episodes = lines(run, "episodes.jsonl")
    return [a["member"] for each in episodes for a in each["agents"].values() if "guest" in a]


@pytest.mark.parametrize(("which", "env_steps"), [(200, 200), ("0.3k", 300), ("150", 200)])
def test_a_checkpoint_is_named_by_its_env_steps_or_those_it_was_written_for(
    seeds, which, env_steps
):
    run = seeds / "seed-1"
    for folder in (run, run / "policies" / "shared"):
        policy = harness.load_policy(folder, which)
        assert same_arrays(arrays_of(policy.module), stored(run, env_steps))


@pytest.mark.parametrize(
    ("place", "which", "message"),
    [
        ("seed-0", 250, "no checkpoint at 250 env steps. It has kept 200, 300, 400. To keep more"),
        ("seed-0", 0, "no checkpoint at 0"),
        ("seed-0", "450", "no checkpoint at 450"),
        ("seed-0", "all", "names 3 checkpoints, but one is needed.* 200, 300, 400. load_policies"),
        ("", "best", "holds 2 runs, but one is needed. Name one, such as .*seed-0"),
        ("seed-0", -1, "must be latest, best, all or"),
        ("seed-0", True, "must be latest, best, all or"),
        ("seed-0/policies/other", 200, "holds no policy"),
    ],
)
def test_what_names_no_policy_or_several_is_refused(seeds, place, which, message):
    with pytest.raises(harness.InputError, match=message):
        harness.load_policy(seeds / place, which)


def test_a_later_checkpoint_does_not_stand_in_for_a_lost_one(seeds):
    shutil.rmtree(seeds / "seed-0" / "checkpoints" / "000000000200")
    with pytest.raises(harness.InputError, match=r"seed-0 has no checkpoint at 150.*kept 300, 400"):
        harness.load_policies(seeds, 150)


def test_all_can_be_loaded_and_exported(seeds, cli, tmp_path):
    policies = harness.load_policies(seeds, "all")
    assert list(policies) == [f"{member}/shared" for member in MEMBERS]
    last = arrays_of(policies["seed-1@300/shared"].module)
    assert same_arrays(last, stored(seeds / "seed-1", 300))

    assert cli("export", seeds, "--weights", "all", "--out", "models")[0] == 0
    files = {f.relative_to(tmp_path).as_posix(): f.read_bytes() for f in tmp_path.glob("m*/*/*")}
    assert sorted(files) == [f"models/{each.replace('@', '/shared.')}.onnx" for each in MEMBERS]
    assert len(set(files.values())) == len(MEMBERS)
    assert cli("export", seeds)[0] == 0
    latest = (seeds / "seed-1" / "exports" / "shared.onnx").read_bytes()
    assert latest == files["models/seed-1/shared.400.onnx"]


def test_each_seed_starts_from_a_checkpoint_of_its_own(seeds, train):
    start = {"init_from": {"run": str(seeds), "weights": 150}, "algorithm.learning_rate": 0}
    run = train(start | {"seeds": 2, "stop.env_steps": 100}).folder
    for seed in ("seed-0", "seed-1"):
        assert same_arrays(weights(run / seed), stored(seeds / seed, 200))
    with pytest.raises(harness.InputError, match=r"names 3 checkpoints.*sweep init_from"):
        train({"init_from": {"run": str(seeds / "seed-0"), "weights": "all"}})


def test_checkpoints_meet_in_line_ups_and_cross_play(seeds, cli):
    flags = ["--episodes", 2, "--local", "--json"]
    partners = ["--with", seeds, "--with-weights", "all", "--players", 1]
    entries = json.loads(cli("evaluate", seeds / "seed-0", *partners, *flags)[1])
    assert [each["partner"] for each in entries] == MEMBERS
    assert len({each.sides[1]["checksum"] for each in evaluations_in(seeds / "seed-0")}) == 6
    cells = json.loads(
        cli("evaluate", seeds / "seed-1", "--cross-play", "--weights=all", *flags)[1]
    )
    assert len(cells) == 9 and {each["run"] for each in cells} == set(MEMBERS[3:])
    assert cli("report", seeds)[0] == 0


def test_members_are_drawn_alike_and_their_runs_are_remembered(seeds, train, cli):
    run = train(beside(seeds) | {"stop.env_steps": 3000, "algorithm.epochs": 1}).folder
    drawn = collections.Counter(members_in(run))
    assert sorted(drawn) == MEMBERS and min(drawn.values()) > 20
    ids = sorted(summary(seeds / seed)["id"] for seed in ("seed-0", "seed-1"))
    child = train({"init_from": str(run), "stop.env_steps": 100}).folder
    shutil.rmtree(seeds)
    assert cli("evaluate", child, "--episodes", 1, "--local")[0] == 0
    assert evaluations_in(child)[0].sides[0]["partners"] == ids


def test_trials_of_other_shapes_are_one_guest_and_resume(train):
    sweep = {"sweep.parameters": {"network.lstm": [0, 4]}}
    trials = train(KEEPING | OWN_GAME | sweep).folder
    partners = beside(trials) | OWN_GAME | {"algorithm.name": "mappo"}
    whole = train(partners | {"stop.env_steps": 800}).folder
    broken = train(partners | {"stop.env_steps": 400}).folder
    shutil.rmtree(trials)
    train({"stop.env_steps": 800}, None, resume=broken)
    assert_same(whole, broken)
    assert {each.partition("@")[0] for each in members_in(whole)} == {"trial-000", "trial-001"}


class Breaking(RLlibCallback):
    """Fails the first time that a run has trained, after it has deleted the partners' folder."""

    def __init__(self, folder):
        self._folder = Path(folder)

    def on_train_result(self, **_):
        if self._folder.exists():
            shutil.rmtree(self._folder)
            raise RuntimeError("The partners are gone.")


@pytest.mark.parametrize("later", ["seed-1", "2-mixed"])
def test_what_begins_later_gets_the_guests_that_the_run_began_with(seeds, train, later):
    spec = QUICK | beside(seeds) | {"seeds": 2}
    if later == "2-mixed":
        spec = QUICK | {"phases": [{"name": "alone"}, {"name": "mixed", **beside(seeds)}]}
    whole = train(None, spec).folder
    breaking = [{"name": f"{__name__}:Breaking", "args": {"folder": str(seeds)}}]
    with pytest.raises(harness.RunError) as failure:
        train({"callbacks": breaking, "faults.max_restarts": 0}, spec)
    broken = train(None, None, resume=failure.value.result.folder).folder
    assert members_in(whole / later) == members_in(broken / later)
    assert not seeds.exists() and len(set(members_in(broken / later))) > 1


def test_a_copy_that_lacks_a_member_is_not_played(seeds, train):
    run = train(beside(seeds)).folder
    shutil.rmtree(run / "guests" / "old" / "3")
    with pytest.raises(harness.InputError, match="Restore it, or delete it"):
        train({"stop.env_steps": 400}, None, resume=run)


def test_the_releases_checkpoints_are_partners_too(train, tmp_path):
    old = copy_stored(tmp_path / "old")
    run = train(beside(old)).folder
    first = RunFolder(old).checkpoints.completed()[0]
    copy = RunFolder(run).guest("old").read_weights("latest").arrays
    assert same_arrays(copy, stored(old, int(first)))
    assert summary(run)["attempts"][0]["partners"] == [RunFolder(old).summary()["id"]]


@pytest.mark.system
def test_only_what_is_named_is_fetched_from_object_storage(s3_url, seeds, train, monkeypatch):
    uploads.upload(shutil.copytree(seeds, remote.locate(url := f"{s3_url}/seeds")))
    monkeypatch.setattr(remote, "_root", None)  # As on another machine.
    assert list(harness.load_policies(url, 150)) == ["seed-0@200/shared", "seed-1@200/shared"]
    fetched = remote.locate(url).glob("*/checkpoints/*/*.safetensors")
    assert [int(each.parent.name) for each in fetched] == [200, 200]
    run = train(beside(url) | {"stop.env_steps": 1500}).folder
    assert sorted(set(members_in(run))) == MEMBERS
