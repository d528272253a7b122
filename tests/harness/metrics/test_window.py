"""The final window, against statistics that are computed from all the episodes."""

import json
import pickle
import random
import statistics

import pytest

from harness.metrics.run_state import RunState
from tests.support import spec_of

LESSONS = [{"name": "easy", "until": {"env_steps": 100}}, {"name": "hard"}]


def episode(earned, policy="red", lesson=None, zaps=0, **social):
    behaviour = {"zap": zaps} if zaps else {}
    agent = {"policy": policy, "return": earned, "shaped_return": 0, "behaviour": behaviour}
    return {"length": 10, "agents": {"a": agent}, "lesson": lesson, "social": social}


def state_of(overrides=None, saved=None):
    spec = spec_of({"stop.env_steps": "1000M", **(overrides or {})})
    return RunState(spec, ["red", "blue"], saved)


def update(state, episodes, env_steps=100):
    state.counters.env_steps += env_steps
    state.add_episodes(episodes)
    state.advance_lessons()


@pytest.mark.parametrize("seed", range(8))
def test_its_means_are_those_of_the_last_tenth_however_often_it_is_restored(seed):
    rng = random.Random(seed)
    whole, restored = state_of(), state_of()
    most = rng.choice([1, 5, 40])
    played, ends = [], []
    for _ in range(rng.choice([3, 40, 400])):
        episodes = [
            episode(1e6 + rng.gauss(len(played) / 100, 3), zaps=rng.randrange(2), **social)
            for social in rng.choices([{}, {"peace": rng.random()}], k=rng.randint(0, most) + 1)
        ]
        env_steps = rng.randint(1, 100)
        update(whole, episodes, env_steps)
        update(restored, episodes, env_steps)
        if rng.random() < 0.05:
            restored = state_of(saved=json.loads(json.dumps(restored.to_data())))
        played += episodes
        ends += [whole.counters.env_steps] * len(episodes)

    final = whole.final_statistics()
    assert restored.final_statistics() == final
    count = final["return_episodes"]
    assert count >= max(min(20, len(played)), sum(end > 0.9 * ends[-1] for end in ends))
    assert count < sum(end > 0.89 * ends[-1] - 200 for end in ends) + 20 + 5 * most
    assert count == len(played) or ends[-count - 1] < ends[-count], "an update is cut in two"
    agents = [each["agents"]["a"] for each in played[-count:]]
    returns = [agent["return"] for agent in agents]
    assert final["return_per_capita"] == pytest.approx(statistics.fmean(returns), rel=1e-12)
    assert final["return_standard_error"] == pytest.approx(statistics.stdev(returns) / count**0.5)
    zaps = statistics.fmean(agent["behaviour"].get("zap", 0) for agent in agents)
    assert final["behaviour"].get("zap", 0) == pytest.approx(zaps)
    peace = [each["social"]["peace"] for each in played[-count:] if each["social"]]
    assert final["social"]["peace"] == pytest.approx(statistics.fmean(peace) if peace else None)
    assert final["policies"]["red"] == {key: final[key] for key in final["policies"]["red"]}


def test_it_takes_no_more_memory_as_the_run_goes_on():
    state = state_of()
    sizes = []
    for _ in range(5000):
        update(state, [episode(1.0), episode(2.0)])
        sizes.append(len(pickle.dumps(state.window)))
    assert state.final_statistics()["return_episodes"] >= 1000
    assert max(sizes[1000:]) <= max(sizes[:1000]) < 5000


def test_a_short_last_update_is_not_all_that_it_holds():
    state = state_of()
    update(state, [episode(0)] * 500, env_steps=1000)
    update(state, [episode(6)] * 100, env_steps=200)
    assert state.final_statistics()["return_per_capita"] == 1
    assert state.statistics()["return_per_capita"] == 6


def test_it_holds_an_episode_for_each_game_before_weights_have_a_score():
    state = state_of({"resources": {"runners": 2, "envs_per_runner": 30}})
    for _ in range(2):
        update(state, [episode(1)] * 25)
    assert state.scores()["red"] is None
    for _ in range(2):
        update(state, [episode(1)] * 25)
    assert (state.scores()["red"], state.final_statistics()["return_episodes"]) == (1, 75)


def test_it_reaches_further_back_only_for_a_policy_that_seldom_plays():
    state = state_of()
    for number in range(100):
        update(state, [episode(1)] * 10 + [episode(number, "blue")])
    policies = state.final_statistics()["policies"]
    assert [policies[name]["return_episodes"] for name in ("red", "blue")] == [100, 20]
    assert policies["blue"]["return_per_capita"] == 89.5


def test_a_target_and_a_plateau_count_only_episodes_that_began_in_the_last_lesson():
    stop = {
        "stop.target": {"at_least": 9, "over_episodes": 2},
        "stop.plateau": {"patience_env_steps": 200, "over_episodes": 2},
    }
    state = state_of({"curriculum": LESSONS, **stop})
    update(state, [episode(20, lesson="easy")] * 5)
    assert (state.stop(), state.final_statistics()["return_per_capita"]) == (None, None)
    for earned in (1, 2, 3):
        update(state, [episode(earned, lesson="hard")] * 2 + [episode(20, lesson="easy")] * 2)
        assert state.stop() is None
    assert state.final_statistics()["return_per_capita"] == 2
    update(state, [episode(9, lesson="hard")] * 2)
    assert state.stop().criterion == "target"


def test_with_several_curricula_each_must_have_come_to_its_last_lesson():
    later = [{"name": "easy", "until": {"env_steps": 300}}, {"name": "hard"}]
    target = {"at_least": 9, "over_episodes": 2}
    state = state_of({"curriculum": {"a": LESSONS, "b": later}, "stop.target": target})
    for lessons in (("easy", "easy"), ("hard", "easy"), ("hard", "easy"), ("hard", "easy")):
        update(state, [episode(20, lesson=dict(zip("ab", lessons, strict=True)))] * 2)
        assert state.stop() is None
    update(state, [episode(9, lesson={"a": "hard", "b": "hard"})] * 2)
    assert state.stop().criterion == "target"
    assert state.final_statistics()["return_per_capita"] == 9
