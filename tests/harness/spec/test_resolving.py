"""From a spec and flags to checked phases, or to messages about their mistakes."""

import random
import statistics

import pytest

from harness.errors import InputError
from harness.runs.setup.preparing import prepare
from harness.runs.setup.request import Request
from harness.spec import resolving, sources
from harness.spec.blocks.parameter import Parameter
from harness.spec.draft import Setting
from tests.support import QUICK, phases_of, spec_of


def test_all_problems_come_at_once_with_file_line_and_key(tmp_path):
    path = tmp_path / "my spec.yaml"
    path.write_text(
        "env: {substrate: clean_upp}\n"
        "algoritm: {}\n"
        "seed: 1\n"
        "seed: 2\n"
        "stop:\n"
        "  env_steps: 0\n"
        "  target: {metric: return_per_capital, at_least: 1}\n"
    )
    with pytest.raises(InputError) as refusal:
        phases_of(path)
    assert set(str(refusal.value).replace(str(path), "F").splitlines()) == {
        "5 problems:",
        "  F:1: env.substrate: 'clean_upp' is not known. Did you mean 'clean_up'?",
        "  F:2: algoritm: unknown key. Did you mean 'algorithm'?",
        "  F:4: seed: already set on line 3. Keep one.",
        "  F:6: stop.env_steps: must be more than 0, not 0.",
        "  F:7: stop.target.metric: 'return_per_capital' is not a metric. "
        "Did you mean 'return_per_capita'?",
    }


@pytest.mark.parametrize(
    ("overrides", "explanation"),
    [
        ({"stop": None}, "needs a budget"),
        ({"stop": {"target": {"at_least": 1}}}, "needs a budget"),
        ({"stop.time": "-5m"}, "stop.time: must be more than 0"),
        ({"stop.target": {"metric": "length"}}, "needs at_least or at_most"),
        ({"stop": {"episodes": 5}, "algorithm.entropy": {"start": 1, "end": 0}}, "needs `over`"),
        ({"algorithm.entropy": [[5, 1], [5, 0]]}, "rising env steps"),
        ({"shaping.sharing": 1.5}, "between 0 and 1"),
        ({"network.conv": [{"filters": 1, "kernel": 1}]}, "kind mlp has no conv"),
        ({"policies.sharing": "independant"}, "Did you mean 'independent'"),
        ({"policies.sharing": {"*": "../up"}}, "cannot name a folder"),
        ({"format_version": 99}, "Upgrade marl-harness"),
        ({"resources.gpus": 3, "resources.learners": 2}, "cannot be split"),
        ({"curriculum": [{"name": "a"}, {"name": "b"}]}, "needs `until`"),
        ({"env.parameters.x": {"uniform": [2, 1]}}, r"\[low, high\]"),
        ({"env.downsample": True}, "env.downsample: unknown key"),
        ({"env.time_scale": 3}, "env.time_scale: is for Unity games"),
        ({"env": {"kind": "unit"}}, "the kind 'unit' is not known. Did you mean 'unity'"),
        ({"env": {"kind": ["unity"]}}, r"the kind \['unity'\] is not known"),
        ({"env": 5}, "env: must be a mapping"),
        ({"algorithm": "dq"}, "algorithm.name: 'dq' is not known. Did you mean 'dqn'"),
        ({"algorithm.epoch": 3}, "algorithm.epoch: unknown key. Did you mean 'epochs'"),
        ({"algorithm.agent_steps_per_update": 5}, "Set the other to null"),
        ({"network.hidden.3": 5}, "is a list of 1"),
        ({"init_from.partial": True}, "needs `run`"),
    ],
)
def test_refusals(overrides, explanation):
    with pytest.raises(InputError, match=explanation):
        spec_of(overrides)


def test_schedules():
    spec = spec_of(
        {
            "algorithm.learning_rate": {"start": 1, "end": 0.4},
            "algorithm.entropy": [[100, 1], ["0.2k", 3], [400, 2]],
        }
    )
    assert [spec.algorithm.learning_rate.at(n) for n in (0, 150, 300, 900)] == [1, 0.7, 0.4, 0.4]
    assert [spec.algorithm.entropy.at(n) for n in (0, 150, 300, 900)] == [1, 2, 2.5, 2]


def test_a_flag_keeps_the_rest_of_a_block_written_in_short():
    [phase] = phases_of({**QUICK, "network": "lstm"}, {"network.sequence_length": 8})
    assert phase.spec.network.lstm == 128
    assert phase.spec.network.sequence_length == 8


def test_set_reads_its_value_as_yaml():
    assert Setting.parse("network.hidden=[1e2, 8]").value == [100, 8]
    assert Setting.parse("description=a=b").value == "a=b"


def test_null_removes_an_argument_and_none_passes_a_real_null():
    source = sources.find(QUICK | {"env": {"factory": "envs.probes:Memory", "args": {"a": 1}}})
    for value, args in [("null", {}), ("None", {"a": None})]:
        (phase,) = resolving.resolve(source, [Setting.parse(f"env.args.a={value}")])
        assert phase.spec.env.args == args


def test_samplers():
    rng = random.Random(0)

    def draws(**kind):
        return [Parameter(**kind).draw(rng) for _ in range(2000)]

    uniform = draws(uniform=[2, 4])
    gaussian = draws(gaussian=[10, 2])
    assert (min(uniform), max(uniform)) == pytest.approx((2, 4), abs=0.01)
    assert (statistics.mean(gaussian), statistics.stdev(gaussian)) == pytest.approx(
        (10, 2), abs=0.15
    )
    ranges = draws(ranges=[[0, 1], [10, 13]])
    assert not [value for value in ranges if 1 < value < 10]
    assert statistics.mean(value > 5 for value in ranges) == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("name", [*sources.shipped_experiments(), "coop_mining"])
def test_an_experiment_passes_preflight_and_its_resolved_spec_repeats_it(name, tmp_path):
    prepared = prepare(Request(name), locks=None)
    assert not [
        warning
        for prepared_phase in prepared.prepared_phases
        for warning in prepared_phase.warnings
        if "core" not in warning
    ]
    (tmp_path / "spec.yaml").write_text(resolving.to_yaml(prepared.phases))
    again = phases_of(tmp_path / "spec.yaml")
    assert [(p.name, p.spec) for p in again] == [(p.name, p.spec) for p in prepared.phases]


def test_a_phase_overrides_keys_and_flags_reach_every_phase_or_the_one_named():
    data = {
        **QUICK,
        "phases": [
            {"name": "a"},
            {"name": "b", "algorithm": {"epochs": 5}, "stop": {"env_steps": 7}},
        ],
    }
    first, second = (p.spec for p in phases_of(data, {"seed": 4, "phases.a.algorithm.clip": 0.1}))
    assert first.algorithm.epochs == 2
    assert second.algorithm.epochs == 5
    assert first.stop.env_steps == 300
    assert second.stop.env_steps == 7
    assert first.algorithm.clip.at(0) == 0.1
    assert second.algorithm.clip.at(0) == 0.2
    assert second.algorithm.minibatch_size == 50
    assert first.seed == second.seed == 4
