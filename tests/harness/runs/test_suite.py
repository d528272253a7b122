"""One spec on many substrates, with simulated training."""

import pytest
import torch

from envs.meltingpot import SUBSTRATES
from harness import InputError
from harness.planning.room import concurrent_runs
from harness.spec import machine, resolving
from tests.support import fingerprint, phases_of, plan_of, summary, weights

KITCHENS = ["collaborative_cooking__cramped", "collaborative_cooking__crowded"]
SUITE = {
    "name": "games",
    "substrates": "*_cooking__cr*",
    "algorithm": {"env_steps_per_update": 100},
    "stop": {"env_steps": 200},
    "report": False,
}


def names_length(spec, env_steps):
    return len(spec.env.substrate)


def statuses(folder):
    return {row["folder"]: row["status"] for row in summary(folder)["runs"]}


def test_the_shipped_suite_is_the_baseline_on_every_substrate():
    own = {"name", "description", "seeds", "substrates"}
    first = {"env.substrate": SUBSTRATES[0], "stop.agent_steps": "100M"}
    suite, recipe = phases_of("suite"), phases_of("baseline", first)
    assert suite[0].spec.substrates == list(SUBSTRATES)
    assert [p.spec.model_dump(exclude=own) for p in suite] == [
        p.spec.model_dump(exclude=own) for p in recipe
    ]


def test_a_spec_overrides_the_keys_of_the_experiment_that_it_extends():
    (plain,) = phases_of("clean_up")
    (own,) = phases_of({"extends": "clean_up", "algorithm": {"gamma": 0.5}})
    assert own.spec.algorithm == plain.spec.algorithm.model_copy(update={"gamma": 0.5})
    assert (own.spec.name, own.spec.shaping) == ("experiment", plain.spec.shaping)
    assert {p.spec.seed for p in phases_of({"extends": "clean_up_phases", "seed": 4})} == {4}


def test_each_substrate_has_its_runs_and_none_wins(simulate):
    result = simulate({"seeds": 2}, SUITE, names_length)
    assert [run.folder.name for run in result.runs] == [
        f"{name}-seed-{seed}" for name in KITCHENS for seed in (0, 1)
    ]
    assert [run.return_per_capita for run in result.runs] == [30] * 4
    assert (result.return_per_capita, summary(result.folder)["score"]) == (None, None)
    assert "winner" not in summary(result.folder)
    assert not (result.folder / "winner.yaml").exists()


def test_a_resume_adds_substrates_and_seeds_and_trains_nothing_again(simulate):
    folder = simulate({"substrates": KITCHENS[1]}, SUITE, names_length).folder
    first = folder / f"{KITCHENS[1]}-seed-0"
    before = fingerprint(first / "policies"), fingerprint(first / "checkpoints")
    assert simulate({"substrates": KITCHENS}, None, names_length, resume=folder).env_steps == 400
    result = simulate({"substrates": "coins", "seeds": 2}, None, names_length, resume=folder)
    assert result.status == "finished"
    assert statuses(folder) == dict.fromkeys(
        ["coins-seed-0", "coins-seed-1", *(f"{name}-seed-0" for name in KITCHENS)], "finished"
    )
    assert (fingerprint(first / "policies"), fingerprint(first / "checkpoints")) == before
    assert weights(folder / "coins-seed-1")["history"].tolist() == [5, 5]
    with pytest.raises(InputError, match="substrates: cannot change"):
        simulate({"substrates": None, "env.substrate": "coins"}, None, resume=folder)


def test_schedules_end_with_a_run_whose_agent_steps_run_out_first(simulate):
    overrides = {"substrates": ["coins", "clean_up"], "stop.agent_steps": 700}
    result = simulate(
        overrides | {"algorithm.entropy": {"start": 1, "end": 0}}, SUITE, names_length
    )
    specs = [phases_of(run.folder)[0].spec for run in result.runs]
    assert [(s.stop.env_steps, s.algorithm.entropy.over) for s in specs] == [(100, 100), (200, 200)]


def test_a_substrate_that_fails_stops_no_other_and_is_resumed(simulate):
    def failing(spec, env_steps):
        if spec.env.substrate == KITCHENS[0]:
            raise OSError("The stove is broken.")
        return 1

    result = simulate(None, SUITE, failing)
    assert list(statuses(result.folder).values()) == ["failed", "finished"]
    assert "1 of 2 runs failed" in result.stop_reason
    assert simulate(None, None, names_length, resume=result.folder).status == "finished"
    assert [row["score"] for row in summary(result.folder)["runs"]] == [30, 1]


@pytest.mark.parametrize(("gpus", "runs"), [(0, 32), (1, 2), (0.5, 4)])
def test_as_many_runs_train_at_once_as_there_are_cores_and_gpus_for(monkeypatch, gpus, runs):
    plan = plan_of()
    monkeypatch.setattr(machine, "available_cores", lambda: 32)
    monkeypatch.setattr(machine, "memory_bytes", lambda: 10**12)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    (phase,) = phases_of(SUITE, {"resources.gpus": gpus})
    assert concurrent_runs([phase.spec], plan, on_cluster=False) == runs


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set=substrates=cooking"], "Did you mean '*cooking*'?"),
        (["--set=substrates=coinz"], "coins"),
        (["--set=substrates=[]"], "substrates"),
        (["--set=env.substrate=coins"], "choose with `substrates`"),
        (["--set=env=coins", "--set=substrates=clean_up"], "choose with `substrates`"),
        (["--set=env.scenario=coins_0"], "names another game"),
        (["--set=sweep.parameters={algorithm.gamma: [0.5, 0.9]}"], "a suite has no `sweep`"),
    ],
)
def test_what_a_suite_cannot_honour_is_refused(cli, flags, message):
    status, _, err = cli("train", "--exp=suite", "--dry-run", *flags)
    assert (status, message in err) == (2, True), err


def test_only_a_shipped_experiment_can_be_extended():
    with pytest.raises(InputError, match=r"not a shipped experiment.*baseline"):
        phases_of({"extends": "basline"})


@pytest.mark.parametrize(
    "spec",
    [
        {"extends": "suite", "env": "coins"},
        {"extends": "baseline", "env": "coins", "substrates": "clean_up"},
        SUITE | {"env": "coins"},
        SUITE | {"env": {"substrate": KITCHENS[0]}},
        SUITE | {"phases": [{}, {"env": "coins"}]},
    ],
)
def test_a_suite_cannot_choose_with_env(spec):
    with pytest.raises(InputError, match=r"env\.substrate: has no effect on a suite"):
        phases_of(spec)


@pytest.mark.parametrize(
    ("spec", "flags"),
    [
        ({"extends": "suite", "substrates": "coins"}, {}),
        ({"extends": "baseline", "substrates": "coins"}, {}),
        ("baseline", {"substrates": "coins"}),
        ("clean_up", {"substrates": "coins"}),
    ],
)
def test_substrates_replace_an_inherited_substrate_and_the_stored_spec_opens(spec, flags, tmp_path):
    (phase,) = phases = phases_of(spec, flags)
    assert (phase.spec.substrates, phase.spec.env.substrate) == (["coins"], "coins")
    (tmp_path / "spec.yaml").write_text(resolving.to_yaml(phases))
    for stored in (tmp_path, phase.spec.to_data()):
        assert phases_of(stored)[0].spec == phase.spec
