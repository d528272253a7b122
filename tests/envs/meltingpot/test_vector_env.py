"""The batch environment, held equal to single games."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from envs.errors import EnvSetupError
from envs.meltingpot import MeltingPotEnv, MeltingPotVectorEnv
from envs.meltingpot.substrate import Substrate


def test_each_game_plays_the_episodes_of_its_seeds_and_starts_anew_by_itself():
    batch = MeltingPotVectorEnv("coins", 3)
    observations = batch.reset(seed=5)
    singles = [MeltingPotEnv(substrate="coins") for _ in range(3)]
    seen = [env.reset(seed=seed)[0] for env, seed in zip(singles, batch.episode_seeds, strict=True)]
    seeds = set(batch.episode_seeds)
    for actions in np.random.default_rng(0).integers(7, size=(1500, 3, 2)):
        for game, own in enumerate(seen):
            assert np.array_equal(observations["RGB"][game, 1], own["player_1"]["RGB"])
        step = batch.step(actions)
        observations = step.observations
        for game, env in enumerate(singles):
            chosen = dict(zip(env.agents, actions[game], strict=True))
            seen[game], rewards, ended, cut, infos = env.step(chosen)
            assert step.rewards[game].tolist() == list(rewards.values())
            assert step.events[game, 0].sum() == sum(infos["player_0"].get("events", {}).values())
            assert (step.terminated[game], step.truncated[game]) == (
                ended["__all__"],
                cut["__all__"],
            )
            final = step.final_observations["RGB"][game, 1]
            assert np.array_equal(final, seen[game]["player_1"]["RGB"])
            if ended["__all__"] or cut["__all__"]:
                seen[game], _ = env.reset(seed=batch.episode_seeds[game])
                seeds.add(batch.episode_seeds[game])
    assert len(seeds) > 3
    assert np.array_equal(batch.render(2), singles[2].render())


def test_the_time_limit_truncates():
    batch = MeltingPotVectorEnv("collaborative_cooking__cramped", 2)
    batch.reset(seed=0)
    steps = [batch.step(np.zeros((2, 2), int)) for _ in range(1000)]
    assert [step.truncated.tolist() for step in steps[-2:]] == [[False, False], [True, True]]
    assert not any(step.terminated.any() for step in steps)


def test_a_game_that_is_not_compiled_plays_on_lua():
    batch = MeltingPotVectorEnv("daycare", 2, deterministic=False)
    assert batch.engine == "lua"
    batch.reset(seed=0)
    step = batch.step(np.ones((2, batch.players), int))
    assert batch.observation_space.contains({k: v[1, 0] for k, v in step.observations.items()})


@pytest.mark.parametrize(
    ("actions", "explanation"),
    [
        ([0, 0], r"shape \(1, 2\)"),
        ([[0.0, 1.0]], "whole numbers"),
        ([[0, 7]], "from 0 to 6"),
        ([[-1, 0]], "from 0 to 6"),
    ],
)
def test_wrong_actions_are_explained(actions, explanation):
    batch = MeltingPotVectorEnv("coins", 1)
    with pytest.raises(RuntimeError, match="reset"):
        batch.step([[0, 0]])
    batch.reset()
    with pytest.raises(ValueError, match=explanation):
        batch.step(actions)


@pytest.mark.parametrize("games", [0, 2.0, 10**6])
def test_an_impossible_number_of_games_is_refused(games):
    with pytest.raises(EnvSetupError, match="from 1 to 4096"):
        MeltingPotVectorEnv("coins", games)


def test_threads_draw_the_maps_of_their_own_seeds():
    """Melting Pot draws the map and the colours of `coins` from the global generator."""
    substrate = Substrate("coins")
    alone = [repr(substrate.settings(seed)) for seed in range(40)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            together = list(map(repr, threads.map(substrate.settings, range(40))))
    finally:
        sys.setswitchinterval(interval)
    assert len(set(alone)) > 20
    assert together == alone


@pytest.mark.parametrize("engine", ["compiled", "lua"])
def test_coins_of_the_own_and_of_the_others_colour_are_counted_apart(engine):
    quick = {"ChoiceCoinRegrow": {"regrowRate": 0.05}}
    env = MeltingPotVectorEnv("coins", 1, engine=engine, components=quick)
    assert env.event_names == ("coin_consumed", "coin_consumed_other", "coin_consumed_own")
    env.reset(seed=0)
    steps = [env.step(row) for row in np.random.default_rng(0).integers(7, size=(250, 1, 2))]
    every, other, own = np.array([step.events[0] for step in steps]).transpose(2, 0, 1)
    assert min(*own.sum(0), *other.sum(0)) > 5
    assert np.array_equal(every, own + other)
    # Each coin pays its collector 1, and one of the other's colour costs that player 2.
    assert np.array_equal([step.rewards[0] for step in steps], every - 2 * other[:, ::-1])
