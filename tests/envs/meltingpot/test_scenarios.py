"""The list of scenarios, and what a substrate reports for their social measures."""

import numpy as np

from envs.meltingpot import MeltingPotEnv, scenarios
from envs.meltingpot.bots import catalogue


def test_twelve_scenarios_need_no_bots(tmp_path):
    every = scenarios.all_scenarios().values()
    assert len(every) == 312
    assert sum(catalogue.are_present(each.bots, tmp_path) for each in every) == 12


def test_every_bot_has_a_name_of_the_form_that_marks_one():
    assert all(map(catalogue.may_be_bot, catalogue.all_bots()))
    assert not any(map(catalogue.may_be_bot, ["first", "results/a__b", "clean_up"]))


def test_steps_out_of_play_follow_from_the_zaps():
    """A hit takes a player out of clean_up for 50 steps."""
    env = MeltingPotEnv(substrate="clean_up", deterministic=True)
    rng = np.random.default_rng(0)
    hits = []
    env.reset(seed=0)
    over = False
    step = 0
    while not over:
        actions = dict(zip(env.agents, rng.integers(8, size=7), strict=True))
        _, _, ended, cut, infos = env.step(actions)
        over = ended["__all__"] or cut["__all__"]
        step += 1
        hits += [step for info in infos.values() if "zap_received" in info.get("events", {})]
    expected = sum(min(50, step - at) for at in hits)
    assert len(hits) > 5
    reported = sum(info["steps_out_of_play"] for info in infos.values())
    assert abs(reported - expected) <= 3 * len(hits)
