"""The batch of games for a GPU, run on the CPU and held equal to the CPU engine."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from envs.compiling import Loop
from envs.errors import EnvSetupError
from envs.meltingpot import SUBSTRATES, MeltingPotEnv
from envs.meltingpot.compiled import frame, views
from envs.meltingpot.compiled.games import CompiledGames
from envs.meltingpot.device import episodes
from envs.meltingpot.device.self_check import first_difference
from envs.meltingpot.games import env_seed
from envs.meltingpot.substrate import Substrate
from envs.meltingpot.variant import Variant
from envs.seeding import episode_seed
from tests.support.devices import Graph, OnCpu

pytestmark = pytest.mark.system

STACKS = 2**15
# Episodes end by chance at every step, so that games end at all sorts of distances from each other.
SUDDEN_ENDS = {
    "StochasticIntervalEpisodeEnding": {
        "minimumFramesPerEpisode": 1,
        "intervalLength": 1,
        "probabilityTerminationPerInterval": 0.15,
    }
}


def sudden(name, **options):
    return Substrate(name, variant=Variant(components=SUDDEN_ENDS, max_length=12), **options)


@given(
    st.integers(-(10**89), 10**89),
    st.integers(0, 2**62),
    st.lists(st.integers(1, 1000), max_size=5),
)
@example(0, 0, [5, 4, 6, 6])
def test_the_device_derives_the_seeds_and_draws_that_python_does(seed, later, bounds):
    series = episodes.Series.empty(2, tuple(bounds), torch.device("cpu"))
    episodes.begin(series, seed)
    series.numbers[1] = later
    OnCpu()(episodes.prepare, 2, (series, torch.tensor([False, True])), None)
    assert series.next_seeds.tolist() == [episode_seed(seed, 0), episode_seed(seed, later + 2)]
    own = env_seed(episode_seed(seed, 1))
    assert series.play_seeds[1].tolist() == [own, np.random.RandomState(own).randint(0, 2**31)]
    draws = list(map(random.Random(own).randrange, bounds))
    assert series.draws[1] == (np.ravel_multi_index(draws, bounds) if bounds else 0)


def test_a_seed_that_is_too_long_is_refused():
    with pytest.raises(EnvSetupError, match="90 digits"):
        episodes.begin(episodes.Series.empty(1, (), torch.device("cpu")), 10**100)


def test_the_draws_of_coins_decide_its_settings_and_no_other_substrate_has_any():
    assert [name for name in SUBSTRATES if Substrate(name).draw_bounds != ()] == ["coins"]
    coins = Substrate("coins")
    pairs = {
        (tuple(map(random.Random(seed).randrange, coins.draw_bounds)), repr(coins.settings(seed)))
        for seed in range(1500)
    }
    assert 600 < len(pairs) == len(dict(pairs)) == len({settings for _, settings in pairs})


def test_a_config_that_draws_in_its_own_way_is_refused(tmp_path, monkeypatch):
    (tmp_path / "own_coins.py").write_text("from meltingpot.configs.substrates.coins import *")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(EnvSetupError, match=r"draws its settings in Python.*device to cpu"):
        OnCpu().games(Substrate(None, variant=Variant(config="own_coins")), 1)


@pytest.mark.parametrize(
    "name",
    [
        "clean_up",
        # A torus, four sides of stacks, and observations with several dimensions.
        *("territory__rooms", "fruit_market__concentric_rivers", "hidden_agenda"),
    ],
)
def test_games_that_reach_their_time_limit_equal_the_engines(name):
    games = OnCpu().games(Substrate(name).shortened(50), 3, stacks=STACKS)
    assert first_difference(games, 120) is None
    assert 100 < games._tables.size < STACKS


def test_games_that_end_at_any_time_equal_the_engines_with_a_new_map_for_each_episode():
    games = OnCpu().games(sudden("coins"), 5, stacks=STACKS)
    assert first_difference(games, 200) is None
    assert games._series.numbers.min() > 5 * 20
    # A second reset finds worlds, spares and tables that have been used.
    assert first_difference(games, 20, seed=1) is None


def test_an_episode_of_one_step_never_has_its_spare_ready():
    games = OnCpu().games(Substrate("clean_up").shortened(1), 2, stacks=STACKS)
    assert first_difference(games, 6) is None


def test_spares_are_started_together_and_only_when_a_game_lacks_one():
    games, starts = OnCpu().games(Substrate("clean_up").shortened(10), 4, stacks=STACKS), []

    def counting(body, count, arguments, *rest):
        if body is frame.play and (started := int((arguments[2][:, 0] == frame.START).sum())):
            starts.append((step, started))
        OnCpu()(body, count, arguments, *rest)

    games.reset(0)
    games._worlds["steps"][games._places] = torch.arange(4)
    games._launcher = counting
    for step in range(1, 31):  # noqa: B007
        games.step(torch.zeros(4, 7, dtype=torch.int64))
    assert starts == [(7, 4), (17, 4), (27, 4)]


@pytest.mark.parametrize("downsample", [True, False])
@pytest.mark.parametrize("stacks", [1, 64])
@pytest.mark.parametrize("name", ["territory__rooms", "predator_prey__open"])
def test_views_are_the_same_when_the_table_of_stacks_is_full(name, stacks, downsample):
    games = OnCpu().games(Substrate(name, downsample=downsample).shortened(5), 2, stacks=stacks)
    assert first_difference(games, 12) is None
    assert (games._views < 0).any()


def test_a_game_without_views_draws_none():
    games = OnCpu().games(sudden("clean_up", observations=["READY_TO_SHOOT"]), 2, stacks=STACKS)
    assert first_difference(games, 30) is None
    assert games._tables.size == 1


@pytest.mark.parametrize("name", ["clean_up", "coins"])
def test_a_recorded_step_can_be_replayed_without_python(name):
    games, eager = (OnCpu().games(sudden(name), 3, stacks=STACKS) for _ in range(2))
    actions = torch.zeros(3, len(games.substrate.agents), dtype=torch.int64)

    def step(batch):
        outcome = batch.step(actions)
        return [*outcome, *batch.observations().values(), *batch.final_observations().values()]

    games.reset(0)
    with Graph(games) as graph:
        outputs = step(games)
    endings = 0
    for batch in games, eager:
        batch.reset(7)
    for _ in range(60):
        actions.random_(7)
        graph.replay()
        assert all(map(torch.equal, outputs, step(eager)))
        endings += int(outputs[1].sum() + outputs[2].sum())
    assert endings > 15
    assert torch.equal(games.episode_seeds, eager.episode_seeds)


def test_the_recorder_refuses_a_wait_for_the_device():
    games = OnCpu().games(Substrate("clean_up"), 1, stacks=1)
    with pytest.raises(AssertionError, match="cannot be captured"), Graph(games):
        games.check()


def test_an_episodes_seed_starts_it_in_a_single_env_and_the_world_looks_the_same():
    games = OnCpu().games(Substrate("coins").shortened(2), 2, stacks=STACKS)
    games.reset(3)
    for _ in range(4):
        games.step(torch.ones(2, 2, dtype=torch.int64))
    assert games.episode_seeds.tolist() == [episode_seed(3, 4), episode_seed(3, 5)]
    single = MeltingPotEnv(substrate="coins")
    seen, _ = single.reset(seed=episode_seed(3, 5))
    assert np.array_equal(games.observations()["RGB"][1, 0], seen["player_0"]["RGB"])
    assert np.array_equal(games.world_view(1), single.render())


def test_threads_that_fill_one_table_add_each_stack_once():
    engine, threads = CompiledGames(Substrate("territory__rooms"), 8), 4
    engine.start(range(8), [0] * 8)
    tables = engine.renderer.empty_tables(STACKS)
    screens, found = engine._screens.copy(), np.zeros((8, 9, 11, 11), np.int32)
    restack, look = Loop(views.restack_part), Loop(views.look_along_row)

    def draw(places):
        out = found[places[0] : places[-1] + 1]
        restack(len(places), tables, screens, places, 1)
        look(out[..., 0].size, tables, screens, places, *engine.view_place, out)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(draw, np.split(np.arange(8), threads)))
    expected = engine.stacks(slice(None))
    assert np.array_equal(tables.pixels[found], engine.tiles[expected])
    assert tables.size[0] == len(engine.tiles)
