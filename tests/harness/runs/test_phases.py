"""Runs that start from other policies: `init_from`, phases, and a curriculum's lessons."""

import shutil

import pytest

import harness
from tests.support import (
    QUICK,
    assert_curves_are_whole,
    fingerprint,
    game,
    lines,
    same_arrays,
    summary,
    weights,
)

STILL = {"algorithm.learning_rate": 0, "stop.env_steps": 100, "seed": 9}
APART = {"name": "apart", "policies": {"sharing": "independent", "frozen": "agent_1"}}
PHASED = {**QUICK, "phases": [{"name": "together"}, {**APART, "stop": {"env_steps": 200}}]}


def test_one_policy_into_several_of_which_one_is_frozen(train):
    source = train({"network.agent_id": True, "network.normalize": True}).folder
    overrides = {"policies": APART["policies"], "network.agent_id": True, "network.normalize": True}
    result = train(overrides, init_from=source)
    assert same_arrays(weights(result.folder, "agent_1"), weights(source))
    assert not same_arrays(weights(result.folder, "agent_0"), weights(source))
    assert weights(result.folder, "agent_0")["normalizer.count"] == 600 + 300
    assert lines(result.folder)[0]["env_steps"] == 100


def test_a_mapping_says_where_each_policy_starts(train):
    independent = {"policies.sharing": "independent"}
    source = train(independent | {"stop.env_steps": 20}).folder
    mapping = {"init_from.policies": {"agent_0": "agent_1"}}
    result = train(independent | mapping | STILL, init_from=source)
    assert same_arrays(weights(result.folder, "agent_0"), weights(source, "agent_1"))
    assert not same_arrays(weights(result.folder, "agent_1"), weights(source, "agent_1"))
    with pytest.raises(harness.InputError, match="nothing says where shared should start"):
        train(init_from=source)


def test_a_shape_mismatch_names_the_layer_and_loads_in_part_only_on_request(train, capsys):
    source = train({"network.hidden": [32, 16], "stop.env_steps": 20}).folder
    wider = {"network.hidden": [32, 24]} | STILL
    with pytest.raises(
        harness.InputError, match=r"trunk.hidden.1.weight is \[16, 32\] there and \[24, 32\]"
    ):
        train(wider, init_from=source)
    result = train(wider | {"init_from.partial": True}, init_from=source)
    first = "trunk.hidden.0.weight"
    assert (weights(result.folder)[first] == weights(source)[first]).all()
    assert "except action_head.weight" in capsys.readouterr().out


def test_each_phase_has_its_own_folder_and_starts_from_the_one_before(train, capsys):
    result = train(spec=PHASED)
    first, second = (phase.folder for phase in result.phases)
    assert (first.name, second.name, result.env_steps) == ("1-together", "2-apart", 500)
    assert_curves_are_whole(first, [100, 200, 300])
    assert_curves_are_whole(second, [100, 200])
    assert same_arrays(weights(second, "agent_1"), weights(first))
    assert summary(result.folder)["status"] == "finished"
    printed = capsys.readouterr().out.splitlines()
    assert len([line for line in printed if line.startswith("Checkpoint")]) == 2


def test_a_later_phase_that_cannot_start_is_refused_before_the_first(train, tmp_path):
    with pytest.raises(harness.InputError, match="does not fit"):
        train({"phases.apart.network.hidden": [5]}, spec=PHASED)
    assert not list(tmp_path.iterdir())


def test_resume_continues_in_the_right_phase_and_earlier_ones_never_change(train, tmp_path):
    crash = game("Faulty", fault="raise", at=75, once=str(tmp_path / "once"))["env"]
    failing = {"phases.apart.env": crash, "faults.max_restarts": 0}
    with pytest.raises(harness.RunError) as failure:
        train(failing, spec=PHASED)
    moved = shutil.move(failure.value.result.folder, tmp_path / "moved")
    assert [phase["status"] for phase in summary(moved)["phases"]] == ["finished", "failed"]
    before = fingerprint(moved / "1-together")

    with pytest.raises(harness.InputError, match="the phase together is over"):
        train({"phases.0.stop.env_steps": 900}, spec=None, resume=moved)
    result = train({"stop.env_steps": 400}, spec=None, resume=moved / "1-together")
    assert [phase.env_steps for phase in result.phases] == [300, 400]
    assert_curves_are_whole(moved / "2-apart", [100, 200, 300, 400])
    assert fingerprint(moved / "1-together") == before
    again = train(spec=moved / "2-apart" / "spec.yaml")
    assert same_arrays(weights(again.folder, "agent_1"), weights(moved / "1-together"))


def test_a_finished_run_gains_a_phase(train):
    folder = train(spec=PHASED).folder
    before = [fingerprint(folder / name) for name in ("1-together", "2-apart")]
    longer = {**PHASED, "phases": [*PHASED["phases"], {**APART, "name": "more"}]}
    result = train(spec=longer, resume=True)
    assert [phase.env_steps for phase in result.phases] == [300, 200, 300]
    assert [fingerprint(folder / name) for name in ("1-together", "2-apart")] == before


def test_lessons_set_parameters_and_shaping_and_are_logged(train, capsys):
    lessons = [
        {
            "name": "short",
            "until": {"target": {"metric": "length", "at_most": 2}, "min_episodes": 60},
        },
        {
            "name": "long",
            "parameters": {"length": {"uniform": [4.6, 9.4]}},
            "until": {"progress": 0.5},
        },
        {"name": "paid", "shaping": {"bonuses": {"scored": 2}}},
    ]
    env = {"factory": "envs.probes:Memory", "parameters": {"length": 2}}
    result = train({"env": env, "curriculum": lessons, "stop.env_steps": 800})
    logged = [line["lesson"] for line in lines(result.folder)]
    assert logged == ["short", "long", "long", *["paid"] * 5]
    assert "Lesson long begins at 200 env steps" in capsys.readouterr().out
    lengths = {}
    for episode in lines(result.folder, "episodes.jsonl"):
        assert episode["length"] == round(episode["parameters"]["length"])
        lengths.setdefault(episode["lesson"], set()).add(episode["length"])
        agent = episode["agents"]["agent_0"]
        assert agent["shaped_return"] == agent["return"] * (3 if episode["env_steps"] > 400 else 1)
    assert lengths["short"] == {2}
    assert lengths["long"] | lengths["paid"] == {5, 6, 7, 8, 9}
