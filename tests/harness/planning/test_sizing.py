import random

import pytest
from safetensors.numpy import load_file

import harness
from harness.errors import InputError
from harness.planning import planner
from harness.planning.checks import resources as resource_checks
from harness.planning.describe import describe_path, describe_plan
from harness.planning.room import BYTES_PER_PROCESS, Room, concurrent_runs
from harness.planning.sizing import Sizing
from harness.planning.work import Work
from harness.runs.setup.preparing import prepare
from harness.runs.setup.request import Request
from harness.spec import machine, resolving
from harness.spec.draft import Setting
from tests import support
from tests.support import QUICK, plan_of, spec_of

CLEAN_UP = {
    "name": "any",
    "env": {"substrate": "clean_up", "engine": "lua"},
    "stop": {"env_steps": 10},
}
COMPILED = {"name": "any", "env": "clean_up", "stop": {"env_steps": "10M"}}
FUNCTION = {"shaping.function": f"{__name__}:pay_nothing"}
ONE_WORKER = {"resources.learners": 1}
LARGE = "benchmark_large"
INDEPENDENT = {"policies.sharing": "independent"}


def pay_nothing(rewards, observations, infos):
    return {}


def prepared(spec, overrides=None, **options):
    changes = [Setting.of(key, value, "test") for key, value in (overrides or {}).items()]
    return prepare(Request(spec, settings=changes, **options), locks=None)


def phases_of(spec, overrides=None, **options):
    return prepared(spec, overrides, **options).phases


def plan_for(spec, overrides=None, **options):
    return prepared(spec, overrides, **options).prepared_phases[0].plan


def layout(plan):
    """Return the workers, the runners, the games of each runner and the threads of each learner."""
    resources = plan.spec.resources
    return resources.learners, resources.runners, resources.envs_per_runner, resources.threads


@pytest.fixture
def own(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def own(cores, gigabytes):
        monkeypatch.setattr(machine, "available_cores", lambda: cores)
        monkeypatch.setattr(machine, "memory_bytes", lambda: int(gigabytes * 10**9))

    return own


@pytest.mark.parametrize(
    ("cores", "gigabytes", "settings", "expected"),
    [
        (1, 16, {}, (1, 1)),
        (8, 16, {}, (8, 1)),
        (8, 5, {}, (4, 1)),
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
        (2, {"algorithm.env_steps_per_update": "1M"}, (16, 64, True)),
        # Each game gets four episodes, so that a short run sees them end.
        (2, {"stop.env_steps": "20k"}, (1, 5, True)),
        (2, {"stop.env_steps": 10}, (1, 1, True)),
        (8, FUNCTION | ONE_WORKER, (8, 2, False)),
        (8, {"resources.runners": 8} | ONE_WORKER, (8, 2, False)),
        # A worker with a core of its own needs no further process for the user's code.
        (2, FUNCTION, (2, 8, True)),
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
    chosen = settings | {"resources": {"runners": 2, "runner_threads": True, "learners": 1}}
    (phase,) = prepared(spec, chosen).prepared_phases
    assert phase.plan.spec.resources.runner_processes == 2
    assert any(explanation in warning for warning in phase.warnings)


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


@pytest.mark.parametrize(
    ("cores", "gigabytes", "settings", "expected"),
    [
        (1, 16, {}, (1, 8, 64, 1)),
        (2, 16, {}, (2, 8, 64, 1)),
        (16, 32, {}, (16, 16, 32, 1)),
        (128, 256, {}, (128, 128, 4, 1)),
        # Threads use the cores for whose workers there is no memory.
        (16, 4.5, {}, (4, 16, 32, 4)),
        (16, 32, {"resources.threads": 4}, (4, 16, 32, 4)),
        (16, 32, {"resources.learners": 0}, (0, 8, 64, 8)),
        (16, 32, {"resources.runners": 6}, (6, 6, 85, 2)),
        (8, 32, {"resources.runners": 12}, (6, 12, 42, 1)),
        (16, 32, {"env.engine": "lua"}, (2, 16, 1, 8)),
        (4, 32, {"resources.gpus": 2, "env.device": "cpu"}, (2, 4, 128, 2)),
        (16, 32, {"stop.iterations": 1}, (1, 2, 8, 8)),
    ],
)
def test_the_large_work_uses_the_whole_machine(own, cores, gigabytes, settings, expected):
    own(cores, gigabytes)
    assert layout(plan_for(LARGE, settings)) == expected
    assert layout(plan_for(LARGE, settings, local=True)) == expected


@pytest.mark.parametrize("name", ["benchmark", "clean_up"])
@pytest.mark.parametrize("cores", [2, 4, 16, 128])
def test_a_short_run_starts_no_further_process(own, name, cores):
    own(cores, 256)
    assert len(plan_for(name).spec.resources.bundles()) == 1


@pytest.mark.parametrize("name", [LARGE, "baseline", "clean_up_long"])
def test_the_machine_is_not_overbooked_and_hardly_changes_the_games(name):
    plan, rng = planner.make_plan(support.phases_of(name)[0], local=False), random.Random(0)
    games = Work.of(plan).games
    for _ in range(40):
        cores, processes, threads = (round(2 ** rng.uniform(0, most)) for most in (8, 9, 4))
        room = Room(cores, processes * BYTES_PER_PROCESS, min(cores, threads))
        sizing = Sizing(plan, room)
        resources = sizing.resources()
        assert resources.cpus <= cores
        assert len(resources.bundles()) <= processes
        assert max(resources.threads, sizing.playing_threads(resources)) <= threads
        assert resources.runners % resources.learners == 0
        assert 0.88 * games <= resources.env_count <= games, (room, resources)


def test_openmps_variable_limits_each_workers_threads_but_not_on_a_cluster(own, monkeypatch):
    own(4, 16)
    assert layout(plan_for("clean_up")) == (1, 1, 8, 2)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert layout(plan_for("clean_up")) == (1, 1, 8, 1)
    assert plan_for("benchmark").path.playing_threads == 1
    assert layout(plan_for(LARGE)) == (4, 8, 64, 1)
    assert plan_for("clean_up", {"resources.threads": 3}).path.threads == 3
    assert layout(plan_for("clean_up", address="auto")) == (1, 1, 8, 2)


def test_a_cluster_gets_the_workers_that_are_asked_for(own):
    own(2, 8)
    assert layout(plan_for(LARGE, address="auto"))[0] == 1
    assert layout(plan_for(LARGE, {"resources.learners": 32}, address="auto")) == (32, 32, 16, 1)


def test_the_runs_of_a_sweep_share_the_cores_and_the_memory(own):
    own(16, 32)
    assert layout(plan_for(LARGE, runs=4)) == (4, 8, 64, 1)
    assert concurrent_runs([spec_of()], plan_of(), on_cluster=False) == 8
    (compiled,) = support.phases_of("baseline")
    assert concurrent_runs([compiled.spec], plan_for("baseline"), on_cluster=False) == 16
    # A buffer of 30M views takes 11 GB.
    replaying = plan_for("clean_up_dqn", {"algorithm.replay_size": "30M"})
    assert concurrent_runs([replaying.spec], replaying, on_cluster=False) == 2
    own(16, 2 + 7 * BYTES_PER_PROCESS / 10**9)
    assert concurrent_runs([spec_of()], plan_of(), on_cluster=False) == 2


@pytest.mark.parametrize(
    ("spec", "settings", "keys"),
    [
        (LARGE, {}, None),
        (LARGE, ONE_WORKER, "resources.learners."),
        (COMPILED, {}, "algorithm.minibatch_size and algorithm.env_steps_per_update."),
        (QUICK, {}, "resources.runners."),
        ("unity", {"env.path": "game"}, "resources.envs_per_runner."),
        ("unity", {}, None),
    ],
)
def test_one_line_says_which_keys_would_use_idle_cores(own, spec, settings, keys):
    own(32, 64)
    lines = [line for line in describe_plan(plan_for(spec, settings)) if "32 cores" in line]
    assert [line.partition("raise ")[2] for line in lines] == [keys] * bool(keys)


def test_a_dry_run_says_why_there_are_so_many_workers(own):
    own(16, 32)
    assert describe_path(plan_for("clean_up"))[:2] == [
        "It has 1 worker, because the run is too short to repay the start of more.",
        "It plays 8 games in 1 thread, and it learns on 2 threads.",
    ]


def test_the_editor_has_one_worker(own):
    (phase,) = prepared("unity", {"resources.gpus": 2}).prepared_phases
    resources = phase.plan.spec.resources
    assert (resources.learner_count, resources.env_count, resources.gpus) == (1, 1, 1)
    assert "one learner trains, and not 2" in phase.warnings[0]


def test_a_replay_buffer_must_fit_the_limit_of_the_process(own):
    own(2, 1)
    with pytest.raises(InputError, match=r"this machine has 0\.9 GB"):
        plan_for("clean_up_dqn", {"algorithm.replay_size": "10M"})


def test_a_run_from_a_larger_machine_goes_on_with_the_same_games(own):
    own(128, 256)
    spec = plan_for(LARGE, {"resources.threads": 2}).spec
    room = Room(cores=6, memory=12 * BYTES_PER_PROCESS, threads=1)
    lowered, notes = resource_checks.for_resuming(spec, room)
    resources = lowered.resources
    assert (resources.learners, resources.threads, resources.runner_processes) == (4, 1, 0)
    assert (resources.runners, resources.envs_per_runner, len(notes)) == (64, 8, 2)
    assert resource_checks.for_resuming(spec, Room.here()) == (spec, [])


def test_a_stored_run_repeats_and_resumes_on_a_smaller_machine(own, tmp_path):
    def train(*experiment, **options):
        return harness.run(*experiment, results_dir=tmp_path, local=True, quiet=True, **options)

    own(4, 16)
    sizes = {"algorithm.env_steps_per_update": 64, "stop.iterations": 2, "report": False}
    workers = {"resources": {"learners": 2, "envs_per_runner": 2, "runners": 4, "threads": 2}}
    first = train(LARGE, overrides=sizes | workers, run_id="first")
    own(1, 2)
    again = train(first.folder / "spec.yaml", run_id="again")
    weights = "policies/shared/latest.safetensors"
    for name, array in load_file(first.folder / weights).items():
        assert (load_file(again.folder / weights)[name] == array).all()
    assert layout(plan_for(None, resume=str(first.folder))) == (1, 4, 2, 1)
    assert train(resume=first.folder, overrides={"stop.iterations": 3}).env_steps == 192
    assert layout(plan_for(first.folder / "spec.yaml")) == (2, 4, 2, 2)
