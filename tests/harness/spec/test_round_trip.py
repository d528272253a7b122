"""The stored spec.yaml resolves to the spec that was in force, whatever flags made it."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from harness.errors import InputError
from harness.spec import resolving, sources, yaml_text
from harness.spec.blocks.algorithms import ALGORITHMS
from harness.spec.draft import Setting

SHARE = st.floats(0, 1)
COUNT = st.integers(1, 10**6) | st.sampled_from(["2k", "1e4", "1,000"])
# Some of these look like another type in YAML.
TEXT = st.text(min_size=1, max_size=6) | st.sampled_from(["1e6", "null", "no", "007", "a: b"])
SCHEDULE = st.one_of(
    SHARE,
    st.fixed_dictionaries(
        {"start": SHARE, "end": SHARE}, optional={"over": COUNT, "unit": st.just("env_steps")}
    ),
    st.builds(lambda first, last: [[0, first], ["5k", last]], SHARE, SHARE),
)
PARAMETER = SHARE | st.sampled_from(
    [{"uniform": [0, 2]}, {"gaussian": [1, 0.5]}, {"ranges": [[0, 1], [3, 4]]}]
)
ALGORITHM = st.sampled_from([*ALGORITHMS, "PPO"])
NETWORK = st.sampled_from(["mlp", "conv", "lstm", "unity"])
LESSONS = st.builds(
    lambda name, share, bonus: [
        {"name": f"first {name}", "until": {"progress": share}},
        {"name": "last", "shaping": {"bonuses": {"scored": bonus}}},
    ],
    TEXT,
    SHARE,
    SCHEDULE,
)
VALUES = {
    "description": TEXT,
    "seed": st.integers(0, 2**31),
    "seeds": st.integers(1, 3),
    "sweep.parameters": st.just({"algorithm.gamma": [0.9, 0.99]}),
    "algorithm.name": ALGORITHM,
    "algorithm.learning_rate": SCHEDULE,
    "algorithm.entropy": SCHEDULE,
    "algorithm.exploration": SCHEDULE,
    "algorithm.gamma": SHARE,
    "algorithm.horizon": st.integers(1, 99),
    "algorithm.intrinsic_rewards": st.sampled_from(["rnd", ["rnd", "curiosity"]]),
    "network.encoder": st.just("a:B"),
    "algorithm.max_lag": st.integers(0, 3),
    "algorithm.agent_steps_per_update": COUNT,
    "algorithm.minibatch_size": COUNT,
    "network.kind": NETWORK,
    "network.hidden": st.integers(1, 64) | st.lists(st.integers(1, 64), min_size=1, max_size=3),
    "network.lstm": st.integers(0, 64),
    "network.normalize": st.booleans() | st.sampled_from(["yes", "off"]),
    "policies.sharing": st.sampled_from(["independent", "by_role", {"agent_*": "all"}]),
    "policies.frozen": st.just("agent_0"),
    "policies.overrides.agent_1.algorithm.name": ALGORITHM,
    "policies.overrides.agent_1.algorithm.learning_rate": SCHEDULE,
    "policies.overrides.agent_1.network.kind": NETWORK,
    "policies.overrides.agent_1.network.lstm": st.integers(0, 64),
    "policies.overrides.agent_1.shaping.sharing": SCHEDULE,
    "shaping.inequity.envy": SCHEDULE,
    "shaping.bonuses": st.dictionaries(TEXT, SCHEDULE, max_size=2),
    "curriculum": LESSONS | st.fixed_dictionaries({"a": LESSONS, "b": LESSONS}),
    "self_play": st.booleans() | st.fixed_dictionaries({"window": st.integers(1, 9)}),
    "population.mix": st.just({"learner": 3, "random": 1}),
    "stop.env_steps": COUNT,
    "stop.time": st.sampled_from(["90s", "1h30m", 0.5]),
    "stop.policy_agent_steps": COUNT | st.dictionaries(TEXT, COUNT, max_size=2),
    "stop.target.at_least": SHARE,
    "evaluation.every_env_steps": COUNT,
    "resources.runners": st.integers(0, 4),
    "wandb": st.booleans(),
}
SETTING = st.one_of(st.tuples(st.just(key), value) for key, value in VALUES.items())
ENV = st.one_of(
    st.just("clean_up"),
    st.fixed_dictionaries({"factory": st.just("a:b"), "args": st.dictionaries(TEXT, TEXT)}),
    st.fixed_dictionaries(
        {"path": st.just("game"), "parameters": st.dictionaries(TEXT, PARAMETER)}
    ),
)
PHASES = [{"name": "a"}, {"name": "b", "algorithm": {"gamma": 0.5}}]


def resolve(data, overrides=()):
    """Return the phases of a spec, given (dotted key, value) pairs."""
    flags = [Setting.of(key, value, "test") for key, value in overrides]
    return resolving.resolve(sources.find(data), flags)


def assert_round_trip(phases):
    """Check that the phases' YAML resolves to the same phases."""
    again = resolve(yaml_text.parse(resolving.to_yaml(phases), "spec.yaml").data)
    assert [(p.name, p.spec) for p in again] == [(p.name, p.spec) for p in phases]


@settings(max_examples=100)
@given(ENV, st.lists(SETTING, min_size=3, max_size=12), st.booleans())
def test_the_yaml_of_a_spec_with_overrides_resolves_to_the_same_spec(env, overrides, has_phases):
    data = {"env": env, "stop": {"env_steps": 1000}}
    try:
        phases = resolve({**data, "phases": PHASES} if has_phases else data, overrides)
    except InputError:
        assume(False)
    assert_round_trip(phases)


@pytest.mark.parametrize(
    ("block", "top_level", "override"),
    [
        ("algorithm", {"horizon": 8}, {"name": "ppo"}),
        ("network", {"encoder": "a:B"}, {"kind": "mlp"}),
    ],
)
def test_an_override_that_starts_from_the_defaults_stays_so(block, top_level, override):
    data = {"env": "clean_up", "stop": {"env_steps": 1000}, block: top_level}
    assert_round_trip(resolve(data, [(f"policies.overrides.a.{block}", override)]))


@pytest.mark.parametrize(
    ("top", "override"),
    [
        ({"network": {"encoder": "a:B"}}, {"network": "mlp"}),
        ({"algorithm": {"horizon": 8}}, {"algorithm": "ppo"}),
    ],
)
def test_an_override_that_only_names_the_same_kind_is_kept(top, override):
    data = {"env": "clean_up", "stop": {"env_steps": 9}, "policies": {"overrides": {"a": override}}}
    (first,) = resolving.resolve(sources.find(data | top))
    (again,) = resolving.resolve(sources.find(first.spec.to_data()))
    assert again.spec == first.spec
    assert (again.spec.network_for("a").encoder, again.spec.algorithm_for("a").horizon) == (
        None,
    ) * 2
