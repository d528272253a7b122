import pytest

from harness.planning.checks import resources as resource_checks
from harness.runs.setup.preparing import prepare
from harness.runs.setup.request import Request
from harness.spec import machine, resolving
from harness.spec.draft import Setting
from tests.support import QUICK, plan_of

CLEAN_UP = {
    "name": "any",
    "env": {"substrate": "clean_up", "engine": "lua"},
    "stop": {"env_steps": 10},
}
COMPILED = {"name": "any", "env": "clean_up", "stop": {"env_steps": "10M"}}
FUNCTION = {"shaping.function": "tests.harness.rollout.test_dense_collector:pay_for_being_ready"}
INDEPENDENT = {"policies.sharing": "independent"}


def phases_of(spec, overrides=None, **options):
    settings = [Setting.of(key, value, "test") for key, value in (overrides or {}).items()]
    return prepare(Request(spec, settings=settings, **options), locks=None).phases


@pytest.fixture
def own(monkeypatch):
    def own(cores, gigabytes):
        monkeypatch.setattr(machine, "available_cores", lambda: cores)
        monkeypatch.setattr(machine, "memory_bytes", lambda: gigabytes * 10**9)

    return own


@pytest.mark.parametrize(
    ("cores", "gigabytes", "settings", "expected"),
    [
        (1, 16, {}, (1, 1)),
        (8, 16, {}, (8, 1)),
        (8, 6, {}, (4, 1)),
        (8, 1, {}, (1, 1)),
        (64, 256, {}, (16, 1)),
        (64, 256, {"algorithm.env_steps_per_update": "16k"}, (64, 1)),
        (64, 256, {"algorithm.agent_steps_per_update": 1024}, (2, 1)),
        (8, 16, {"seeds": 3}, (2, 1)),
        (64, 256, {"resources.envs_per_runner": 4}, (4, 4)),
        (2, 16, INDEPENDENT, (2, 4)),
        (8, 16, INDEPENDENT, (8, 2)),
        (8, 16, INDEPENDENT | {"resources.runners": 0}, (0, 4)),
        (8, 16, INDEPENDENT | {"resources": {"runners": 3, "envs_per_runner": 1}}, (3, 1)),
    ],
)
def test_the_lua_engine_is_sized_for_the_machine(own, cores, gigabytes, settings, expected):
    own(cores, gigabytes)
    resources = phases_of(CLEAN_UP, settings)[0].spec.resources
    assert (resources.runners, resources.envs_per_runner) == expected


@pytest.mark.parametrize(
    ("cores", "settings", "expected"),
    [
        (2, {}, (2, 8, True)),
        (64, {}, (4, 4, True)),
        (2, {"algorithm.env_steps_per_update": "1M"}, (2, 512, True)),
        # Each game gets four episodes, so that a short run sees them end.
        (2, {"stop.env_steps": "20k"}, (1, 5, True)),
        (2, {"stop.env_steps": 10}, (1, 1, True)),
        (8, FUNCTION, (8, 2, False)),
        (8, {"resources.runners": 8}, (8, 2, False)),
    ],
)
def test_the_compiled_engine_is_sized_for_the_update_and_the_budget(own, cores, settings, expected):
    own(cores, 16)
    resources = phases_of(COMPILED, settings)[0].spec.resources
    assert (resources.runners, resources.envs_per_runner, resources.runner_threads) == expected


@pytest.mark.parametrize(
    ("spec", "settings", "explanation"),
    [
        (CLEAN_UP, {}, "needs Melting Pot's compiled"),
        (COMPILED, FUNCTION, "would share any random"),
    ],
)
def test_processes_take_the_place_of_threads_that_cannot_work(spec, settings, explanation):
    chosen = settings | {"resources": {"runners": 2, "runner_threads": True}}
    request = Request(spec, settings=[Setting.of(*each, "test") for each in chosen.items()])
    (prepared,) = prepare(request, locks=None).prepared_phases
    assert prepared.plan.spec.resources.runner_processes == 2
    assert any(explanation in warning for warning in prepared.warnings)


@pytest.mark.parametrize("has_instructions", [False, True])
def test_bfloat16_is_warned_about_where_it_is_slower(monkeypatch, has_instructions):
    monkeypatch.setattr(resource_checks, "has_bfloat16", lambda: has_instructions)
    plan = plan_of({"algorithm.precision": "bfloat16"})
    assert any(resource_checks.slow_precision(plan, False)) != has_instructions
    assert not any(resource_checks.slow_precision(plan_of(), False))


def test_a_resolved_spec_keeps_its_sizes_on_another_machine(own, tmp_path):
    own(8, 16)
    (tmp_path / "spec.yaml").write_text(resolving.to_yaml(phases_of(CLEAN_UP)))
    own(3, 16)
    assert phases_of(tmp_path / "spec.yaml")[0].spec.resources.runners == 8


def test_neither_a_cluster_nor_another_game_is_sized_for_the_machine(own):
    own(8, 16)
    assert phases_of(CLEAN_UP, address="auto")[0].spec.resources.runners == 2
    assert phases_of(QUICK)[0].spec.resources.runners == 2
