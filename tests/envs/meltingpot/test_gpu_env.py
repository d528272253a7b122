"""`MeltingPotVectorEnv` on a GPU, and on numba-cuda's own code under a stand-in for the driver.

scripts/parity/gpu_parity.py does for all substrates what is done here for a sample.
"""

import contextlib

import numba
import numpy as np
import pytest
import torch

from envs.compiling import compiled
from envs.cuda import numba_private
from envs.cuda.launching import Gpu
from envs.errors import EnvSetupError
from envs.meltingpot import MeltingPotVectorEnv
from envs.meltingpot.compiled import frame, hooks, levels
from envs.meltingpot.compiled.world import MAX_REQUESTS
from envs.meltingpot.device import self_check
from envs.meltingpot.device.games import DeviceGames
from envs.meltingpot.substrate import Substrate
from tests.support.devices import DRIVER, emulated_gpu, needs_cuda, needs_the_extra
from tests.support.drawn_variants import substrates_by_level
from tests.support.engine_parity import VARIANTS, Case

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("gpu_env"), needs_the_extra]

NAME = "clean_up"
on_both = pytest.mark.parametrize(
    "card", ["emulated", pytest.param("real", marks=needs_cuda)], indirect=True
)


@pytest.fixture
def card(request, tmp_path, monkeypatch):
    """Give a card that has never been checked. The emulated one gets a shorter check."""
    monkeypatch.setattr(self_check, "cache_root", lambda: tmp_path)
    is_real = getattr(request, "param", None) == "real"
    for name, value in {} if is_real else {"GAMES": 2, "EPISODE_LENGTH": 8, "STEPS": 20}.items():
        monkeypatch.setattr(self_check, name, value)
    with contextlib.nullcontext() if is_real else emulated_gpu():
        yield


def on_a_gpu(games=2, name=NAME, **options):
    return MeltingPotVectorEnv(name, games, device="cuda", **options)


@on_both
@pytest.mark.parametrize("downsample", [True, False])
def test_the_first_episodes_are_those_of_the_cpu_in_tensors(card, downsample):
    options = {"max_length": 25, "downsample": downsample}
    env, on_cpu = on_a_gpu(3, **options), MeltingPotVectorEnv(NAME, 3, **options)
    assert (env.engine, env.device, env.episode_seeds) == ("compiled", "cuda", [])

    def check(found, expected):
        if isinstance(expected, dict):
            assert list(found) == list(expected)
            return [check(found[name], expected[name]) for name in expected]
        return np.testing.assert_array_equal(found.cpu().numpy(), expected, strict=True)

    check(env.reset(seed=4), on_cpu.reset(seed=4))
    actions = np.random.default_rng(0).integers(9, size=(30, 3, 7))
    # All steps are kept before any is compared, as a later one must not write into them.
    steps = [(env.step(torch.from_numpy(row)), on_cpu.step(row)) for row in actions]
    for found, expected in steps:
        list(map(check, found, expected))
    assert steps[24][0].truncated.all()
    assert env.episode_seeds == on_cpu.episode_seeds
    assert np.array_equal(env.render(-1), on_cpu.render(-1))


@on_both
@pytest.mark.parametrize("action", [-2, -1, 9])
def test_an_error_in_a_kernel_spoils_the_rewards_and_is_raised_until_a_reset(card, action):
    env, still = on_a_gpu(), np.zeros((2, 7), np.uint8)
    env.reset(seed=0)
    assert env.step([[0] * 7, [action] * 7]).rewards.isnan().all()
    for call in env.check, lambda: env.step(still):
        with pytest.raises(RuntimeError, match="An action is outside the action space"):
            call()
    first = env.reset(seed=0)["RGB"].cpu()
    assert np.array_equal(first, MeltingPotVectorEnv(NAME, 2).reset(seed=0)["RGB"])
    assert not env.step(still).rewards.any()
    env.check()


@pytest.mark.parametrize(
    "actions", [torch.zeros(2, 7), torch.zeros(7).long(), "up", [[True] * 7] * 2]
)
def test_wrong_actions_are_explained(card, actions):
    env = on_a_gpu()
    env.reset()
    with pytest.raises(ValueError, match=r"whole numbers of the shape \(2, 7\)"):
        env.step(actions)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"engine": "lua"}, "engine lua is asked for.*device to cpu"),
        ({"deterministic": False}, "because deterministic is off.*device to cpu"),
        ({"games": 10**6}, "from 1 to 65536"),
    ],
)
def test_what_cannot_play_on_a_gpu_is_refused(options, words):
    with pytest.raises(EnvSetupError, match=words):
        on_a_gpu(**options)


def test_a_lack_of_memory_gets_the_remedy(card, monkeypatch):
    monkeypatch.setattr(DRIVER, "cuLaunchKernel", lambda *_: 2)
    with pytest.raises(EnvSetupError, match=r"too little free memory for 2 games.*fewer games"):
        on_a_gpu()


def test_a_card_is_checked_once_for_each_level_and_version(card, monkeypatch):
    checks, compare = [], self_check.first_difference
    monkeypatch.setattr(self_check, "first_difference", lambda *a: checks.append(1) or compare(*a))

    def is_checked(**options):
        checks.clear()
        on_a_gpu(**options)
        return bool(checks)

    assert is_checked()
    assert not is_checked(games=3, max_length=10)
    assert is_checked(downsample=False)
    monkeypatch.setattr(DRIVER, "version", 13010)
    assert is_checked()
    monkeypatch.setattr(torch.cuda.get_device_properties(0), "name", "another card")
    assert is_checked()
    assert not is_checked()


def spoil_a_draw(worlds, error):
    worlds["rng"]["used"].add_(1)


def spoil_a_reward(worlds, error):
    worlds["players"]["reward"].add_(1e-12)


def fill_the_queue(worlds, error):
    worlds["requests"]["size"].fill_(MAX_REQUESTS)


def lose_an_error(worlds, error):
    error.zero_()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (spoil_a_draw, "a difference in"),
        (spoil_a_reward, "a difference in rewards at step 1"),
        (fill_the_queue, "at step 1 it alone has raised.*outgrown"),
        (lose_an_error, "an error in the rules goes unreported"),
    ],
)
def test_a_card_that_plays_differently_is_refused_every_time(card, monkeypatch, fault, words):
    launch = Gpu.__call__

    def faulty(gpu, body, count, arguments, error, label=None):
        launch(gpu, body, count, arguments, error, label)
        if body is frame.play:
            fault(arguments[0], error)

    monkeypatch.setattr(Gpu, "__call__", faulty)
    monkeypatch.setattr(self_check, "GAMES", 8)
    for _ in range(2):
        with pytest.raises(EnvSetupError, match=f"emulated H100.*{words}.*device to cpu"):
            on_a_gpu()


@on_both
@pytest.mark.parametrize(
    "case",
    [
        # A new map for each episode; the binomial's `lgamma`; four sides of stacks, and queries.
        Case("coins", 0, "random"),
        Case(name := "externality_mushrooms__dense", 0, "random", changes=VARIANTS[name][0]),
        Case("predator_prey__open", 0, "random"),
    ],
    ids=lambda case: case.name,
)
def test_a_level_compiles_and_equals_the_cpus(card, case):
    games = DeviceGames(case.substrate().shortened(80), 2, Gpu("cuda"), 2**14)
    assert self_check.first_difference(games, 170) is None
    assert games.world.itemsize < 0.6 * levels.find(games.substrate.level_name).world.itemsize


@compiled
def call_every_hook(index, worlds):
    world = worlds[0]
    piece, other = world.pieces[0], world.pieces[index]
    hooks.start(world, piece)
    hooks.post_start(world, piece)
    hooks.update(world, piece)
    hooks.run_rule(world, piece, index)
    hooks.on_enter(world, piece, other)
    hooks.on_leave(world, piece, other)
    hooks.on_hit(world, piece, other, index)
    hooks.on_state_change(world, piece, other.state)
    hooks.observe(world, piece)


PLAYED_ABOVE = {"clean_up", "coins", "externality_mushrooms", "predator_prey"}


@pytest.mark.parametrize("name", sorted(substrates_by_level().keys() - PLAYED_ABOVE))
def test_the_rules_of_every_other_level_compile_for_a_gpu(name):
    """All levels share the rest of a frame. Without it and the assembler, this takes a third."""
    level = levels.find(name)
    worlds = numba.types.Tuple([numba.from_dtype(level.world)[:]])
    ptx, modules = numba_private.to_ptx(call_every_hook, worlds, (9, 0))
    assert ".entry" in ptx
    code = "".join(modules)
    for component, rule in level.rules:
        assert f"{component.__name__}{len(rule.__name__)}{rule.__name__}" in code


@needs_cuda
def test_thousands_of_games_that_fill_an_empty_table_equal_the_cpus():
    games = DeviceGames(Substrate(NAME).shortened(20), 8192, Gpu("cuda"))
    assert self_check.first_difference(games, 45) is None


@needs_cuda
@pytest.mark.parametrize("name", [NAME, "coins"])
def test_a_captured_step_equals_an_eager_one(name):
    env, eager = (on_a_gpu(64, name, max_length=20) for _ in range(2))
    actions = torch.zeros(64, env.players, dtype=torch.int64, device="cuda")
    for each in env, eager:
        each.reset(seed=0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = env.step(actions)
    for _ in range(70):
        actions.random_(7)
        graph.replay()
        torch.testing.assert_close(found, eager.step(actions), rtol=0, atol=0)
    env.check()
