"""Partners that need no knowledge of the game, and lessons that bring them in."""

import statistics

import pytest

import harness
from harness.policy.network import arrays_of
from harness.rollout.matchmaking import Matchmaker
from tests.method_games import Pair
from tests.support import lines, same_arrays, summary

EASY = {
    "env": {"factory": f"{__name__}:Easy"},
    "algorithm": {"env_steps_per_update": 100, "learning_rate": 0.02, "entropy": 0},
    "network": {"hidden": [8]},
    "resources": {"runners": 1, "envs_per_runner": 2},
    "stop": {"env_steps": 2000},
    "report": False,
}
FADING = [
    {"name": "alone", "until": {"target": {"metric": "reward_density", "at_least": 0.9}}},
    {"name": "together", "population": {"share": 0.5}},
]


class Easy(Pair):
    """The second action pays 1."""

    def play(self, actions):
        return self.begin(), {agent: float(action) for agent, action in actions.items()}


def has_guest(episode):
    return any(agent.get("guest") for agent in episode["agents"].values())


def returns_of(name, episodes):
    return [
        a["return"] for each in episodes for a in each["agents"].values() if a["policy"] == name
    ]


def test_partners_come_once_rewards_are_found_and_the_run_is_judged_beside_them(train):
    population = {"mix": {"idle": 1}, "share": 0}
    target = {"at_least": 0.9, "over_episodes": 400}
    run = train({"population": population, "curriculum": FADING, "stop.target": target}, EASY)
    episodes = lines(run.folder, "episodes.jsonl")
    alone, together = ([e for e in episodes if e["lesson"] == each["name"]] for each in FADING)
    assert not any(map(has_guest, alone))
    paid = [a["rewarded_steps"] for each in alone for a in each["agents"].values()]
    assert paid == returns_of("shared", alone)
    assert statistics.fmean(paid[:100]) < 0.8 < statistics.fmean(paid[-100:])
    assert len(together) >= 400
    assert summary(run.folder)["reward_density"] == pytest.approx(run.return_per_capita)
    assert statistics.fmean(map(has_guest, together)) == pytest.approx(0.5, abs=0.13)


def test_a_noisy_partner_follows_the_learner_but_for_its_share_of_random_actions(train):
    run = train({"population": {"mix": {"noisy": 1}, "noise": 0.5}}, EASY)
    late = lines(run.folder, "episodes.jsonl")[-800:]
    assert statistics.fmean(returns_of("shared", late)) > 0.95
    assert statistics.fmean(returns_of("noisy", late)) == pytest.approx(0.75, abs=0.08)


def test_past_is_a_snapshot_that_stays_as_it_was_and_nobody_is_rated(train, monkeypatch):
    met, cast = {}, Matchmaker.cast

    def watch(matchmaker, *arguments):
        players = cast(matchmaker, *arguments)
        for actor in (each.actor for each in players if each.is_guest):
            now = arrays_of(actor.network)
            assert same_arrays(met.setdefault(actor, now), now)
        assert len(matchmaker.opponent_pool.weights["shared"]) <= 2
        return players

    monkeypatch.setattr(Matchmaker, "cast", watch)
    population = {"mix": {"past": 1}, "save_every": 200, "window": 2}
    run = train({"population": population, "stop.env_steps": 1000}, EASY)
    assert len(met) == 5
    assert list(summary(run.folder)["policies"]) == ["shared", "past"]
    assert "self_play" not in summary(run.folder)


def test_a_guest_keeps_a_name_that_a_built_in_partner_has(train):
    other = train({"stop.env_steps": 1000}, EASY)
    guests = dict.fromkeys(["noisy", "past"], str(other.folder))
    population = {"mix": {"noisy": 1, "past": 1}, "guests": guests}
    run = train(
        {"population": population, "stop.env_steps": 400, "algorithm.learning_rate": 0}, EASY
    )
    for name in guests:
        assert statistics.fmean(returns_of(name, lines(run.folder, "episodes.jsonl"))) > 0.85


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"population": {"mix": {"idle": 1}, "noise": 0.1}}, "noise is for `noisy`"),
        ({"population": {"mix": {"idle": 1}, "window": 3}}, "window is for `past`"),
        ({"population": {"mix": {"idle": 1}, "share": 0}}, "never drawn"),
        ({"population": {"mix": {"idle": 1}, "share": 2}}, "between 0 and 1"),
        ({"population.mix": {"past": 1}, "self_play": True}, "snapshots of its own"),
        ({"curriculum": FADING}, "has nobody to draw"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(train, settings, message):
    with pytest.raises(harness.InputError, match=message):
        train(settings, EASY)
