"""One spec serves algorithms whose keys differ, and no key is dropped without a word."""

import pytest
import yaml

import harness
from tests.support import QUICK, phases_of

PULLED = "tests.own_methods:Pulled"
OWN = QUICK | {"algorithm": QUICK["algorithm"] | {"name": PULLED, "pull": 3}}
NAMES = {"algorithm.name": ["ppo", PULLED, "advantage_alignment"]}


def algorithms_of(result):
    specs = (yaml.safe_load((run.folder / "spec.yaml").read_text()) for run in result.runs)
    return [[spec["algorithm"].get(key) for key in ("name", "pull", "beta")] for spec in specs]


@pytest.mark.parametrize("name", [PULLED, "advantage_alignment", "never_imported:Method"])
def test_algo_replaces_a_method_that_has_its_own_keys(cli, tmp_path, name):
    spec = QUICK | {"algorithm": {"name": name, "pull": 3, "gamma": 0.5}}
    spec["policies"] = {"overrides": {"shared": {"algorithm": {"pull": 4}}}}
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(spec))
    status, output, errors = cli("train", "--exp", "own.yaml", "--algo", "ppo", "--dry-run")
    assert status == 0, errors
    assert errors.count("algorithm: ppo has no pull, so that has no effect") == 2
    assert yaml.safe_load(output)["algorithm"]["gamma"] == 0.5


def test_its_seeds_are_stored_so_that_they_resume(train):
    result = train({"algorithm.name": "ppo", "seeds": 1, "stop.env_steps": 100}, OWN)
    again = train({"stop.env_steps": 200}, None, resume=result.folder)
    assert algorithms_of(again) == [["ppo", None, None]]


def test_a_key_that_is_null_goes_without_a_word():
    (phase,) = phases_of(OWN, {"algorithm.name": "ppo", "algorithm.pull": None})
    assert not phase.draft.dropped_keys


def test_a_phase_may_have_another_algorithm():
    phases = phases_of(
        OWN | {"phases": [{"name": "a"}, {"name": "b", "algorithm": {"name": "ppo"}}]}
    )
    assert phases[0].spec.algorithm.pull.at(0) == 3
    assert [each.draft.dropped_keys for each in phases] == [set(), {("algorithm", "pull")}]


def test_a_sweep_gives_each_algorithm_its_own_keys(train, capsys):
    sweep = {"parameters": NAMES | {"algorithm.beta": [2]}}
    result = train({"sweep": sweep, "algorithm.pull": 3, "stop.env_steps": 100})
    expected = [["ppo", None, None], [PULLED, 3, None], ["advantage_alignment", None, 2]]
    assert algorithms_of(result) == expected
    assert "ppo has no beta, pull, so that has no effect" in capsys.readouterr().err
    again = train({"stop.env_steps": 200}, None, resume=result.folder)
    assert algorithms_of(again) == expected
    assert [run.env_steps for run in again.runs] == [200] * 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"algorithm.name": "ppo", "algorithm.clp": 1}, "algorithm.clp: unknown key"),
        ({"sweep.parameters": NAMES, "algorithm.bta": 1}, "algorithm.bta: unknown key"),
        ({"sweep.parameters": NAMES | {"algorithm.bta": [1, 2]}}, "algorithm.bta: unknown key"),
        (
            {"algorithm.name": "ppo", "sweep.parameters": {"algorithm.pull": [1, 2]}},
            "algorithm.pull has no effect with ppo",
        ),
    ],
)
def test_a_key_that_no_algorithm_takes_is_refused(train, overrides, message):
    with pytest.raises(harness.InputError, match=message):
        train(overrides, OWN)
