"""Self-play and mixed populations."""

import collections
import contextlib
import itertools
import shutil
import statistics

import pytest

import harness
from envs.unity.scene import Scene
from envs.unity.settings import Settings
from harness.metrics.league import League, expected_score
from harness.policy.description import PolicyDescription
from harness.policy.saved import actor_with
from harness.spec.blocks.partners import SelfPlaySpec
from tests.method_games import Stag
from tests.support import (
    game,
    last_checkpoint,
    lines,
    method_game,
    plan_of,
    same_arrays,
    summary,
    weights,
)
from tests.support.unity import player, unity_spec


def match(result, opponents, policy="p"):
    return {
        "agents": {"a": {"policy": policy}},
        "match": {"result": result, "opponents": opponents},
    }


def test_ratings_by_hand():
    assert expected_score(1400, 1000) == pytest.approx(10 / 11)
    league = League(SelfPlaySpec(), {})
    league.enter("p", 0)
    league.enter("q", 0)
    records = [match(1, {"p": 0}), match(0, {"p": None}), match(None, {"p": 0}), match(1, {"p": 5})]
    for record in records:
        league.rate(record)
    assert [record["agents"]["a"]["elo"] for record in records] == [1208] * 4
    assert league.standings["p"].pool[0].elo == 1192
    league.rate(match(0.5, {"q": None}))
    change = 16 * (0.5 - 1 / (1 + 10**-0.02))
    assert [league.standings[n].elo for n in "pq"] == pytest.approx([1208 + change, 1200 - change])


def test_the_pool_keeps_a_window_and_priority_prefers_who_wins():
    spec = SelfPlaySpec(save_every=10, window=2, latest=0.2, sampling="priority")
    league = League(spec, {})
    assert [league.enter("p", steps) for steps in (0, 9, 10, 25)] == [True, False, True, True]
    assert league.chances("p") == pytest.approx({None: 0.2, 10: 0.4, 25: 0.4})
    league.rate(match(1, {"p": 10}))
    share = 0.475**2 / (0.475**2 + 0.5**2)
    again = League(spec, league.to_data())
    assert again.chances("p") == pytest.approx({None: 0.2, 10: 0.8 * share, 25: 0.8 * (1 - share)})


def duel_score(ours, theirs):
    """The mean return of the first, on team 0."""
    with contextlib.closing(Scene(Settings(**player("duel")))) as scene:
        entries, returns = scene.reset(), []
        while len(returns) < 200:
            actions = {}
            for team, policy in enumerate([ours, theirs]):
                own = [
                    entry for entry in entries if entry.behaviour.team == team and not entry.done
                ]
                actions |= policy.act({entry.agent: entry.observation for entry in own})
            entries = scene.step(actions)
            returns += [
                entry.reward for entry in entries if entry.done and not entry.behaviour.team
            ]
    return statistics.fmean(returns)


@pytest.mark.learning
def test_in_the_duel_the_final_policy_beats_its_early_snapshots(train):
    config = {"batch_size": 128, "buffer_size": 512, "learning_rate": 0.003}
    self_play = {"save_steps": 1000, "window": 30, "team_change": 5000, "swap_steps": 200}
    trainer = {"hyperparameters": config, "max_steps": 20_000, "self_play": self_play}
    result = train(
        {"env.path": player("duel")["path"]}, {"behaviors": {"Duel": trainer}}, quiet=True
    )
    snapshot = last_checkpoint(result.folder)
    description = PolicyDescription.model_validate(snapshot.descriptions["Duel"])
    pool = list(snapshot.policies["Duel"].pool.values())
    final = harness.load_policy(result.policies["Duel"], seed=0)
    assert len(pool) == 20
    for early in pool[:3]:
        assert duel_score(final, harness.Policy(actor_with(description, early, seed=1))) > 0.7
    assert summary(result.folder)["self_play"]["elo"]["Duel"] > 1300
    episodes = lines(result.folder, "episodes.jsonl")
    assert {line["match"]["team"] for line in episodes if "match" in line} == {"0", "1"}
    assert summary(result.folder)["agent_steps"] == pytest.approx(2 * 20_000, rel=0.01)


def test_unequal_teams_learn_in_turn_and_a_resume_keeps_the_books(train):
    self_play = {"save_every": 200, "team_change": 300, "window": 3}
    overrides = method_game("Quiz") | {"policies.sharing": "by_team", "self_play": self_play}
    result = train(overrides | {"stop.env_steps": 400})
    before = last_checkpoint(result.folder)
    train({"stop.env_steps": 1200}, None, resume=result.folder)
    updates = lines(result.folder)
    learned = [[name for name, own in line["policies"].items() if "kl" in own] for line in updates]
    assert learned == [[team] for team in 2 * ["blue", "red"] for _ in range(3)]
    after = last_checkpoint(result.folder)
    assert list(before.policies["blue"].pool) == [0, 200]
    assert list(after.policies["blue"].pool) == [200, 400, 600]
    assert same_arrays(before.policies["blue"].pool[200], after.policies["blue"].pool[200])
    assert updates[4]["self_play"]["elo"]["blue"] != 1200
    for episode in lines(result.folder, "episodes.jsonl"):
        team = episode["match"]["team"]
        (own,) = [agent for agent in episode["agents"].values() if not agent.get("guest")]
        assert (own["team"], own["policy"]) == (team, team)
        assert episode["match"]["result"] == (own["return"] + 1) / 2


def test_equals_keep_their_rating_among_many_sides(train):
    overrides = {"self_play": {"latest": 0, "save_every": 100}, "env.args.players": 5}
    result = train(overrides | {"algorithm.learning_rate": 0, "stop.env_steps": 3000})
    results = [line["match"]["result"] for line in lines(result.folder, "episodes.jsonl")]
    assert statistics.fmean(results) == pytest.approx(0.5, abs=0.06)


def test_a_team_that_is_spent_or_absent_does_not_hold_the_turn(train):
    overrides = {"policies.sharing": "independent", "self_play": True}
    overrides |= game("Scripted", regular=True, agents=2, length=100)
    result = train(overrides | {"stop": {"policy_agent_steps": {"a0": 100, "a1": 600}}})
    assert summary(result.folder)["self_play"]["turn"] == 1
    result = train(
        method_game("Solitaire") | {"self_play": {"team_change": 400}, "stop.env_steps": 1000}
    )
    assert summary(result.folder)["policy_agent_steps"] == {"shared": 600}


def test_paintball_has_its_teams():
    plan = plan_of({"env": "paintball__king_of_the_hill", "policies.sharing": "by_team"})
    assert list(plan.assignment.values()) == ["red", "blue"] * 4


def test_updates_in_which_only_guests_play_are_no_standstill(train):
    population = {"mix": {"learner": 1, "idle": 20}, "min_learners": 0}
    overrides = {"population": population, **game("Scripted", regular=True, agents=1, length=300)}
    result = train(overrides | {"stop.env_steps": 600})
    assert (result.status, result.env_steps) == ("finished", 600)
    assert not any("policy_loss" in line["policies"]["shared"] for line in lines(result.folder))


def test_elo_ends_a_lesson_and_the_run(train):
    def rating(value):
        return {"metric": "elo", "at_least": value, "over_episodes": 100}

    lessons = [{"name": "novice", "until": {"target": rating(1260)}}, {"name": "expert"}]
    overrides = {
        "self_play": {"latest": 0.2, "save_every": 1000, "elo_k": 4},
        "curriculum": lessons,
    }
    overrides |= {"stop": {"env_steps": 20_000, "target": rating(1330)}}
    result = train(method_game("Quiz") | overrides)
    assert result.stop_reason.startswith("stop.target was met: elo over 100 episodes")
    assert [line["lesson"] for line in lines(result.folder)[:: len(lines(result.folder)) - 1]] == [
        "novice",
        "expert",
    ]


def score_beside_an_idle_partner(result):
    policy, env = harness.load_policy(result.policies["shared"]), Stag()
    observations, total = env.reset(seed=0)[0], 0
    for _ in range(env.length):
        observations, rewards, *_ = env.step({**policy.act(observations, greedy=True), "b": 0})
        total += rewards["a"]
    return total


@pytest.mark.learning
def test_a_population_teaches_what_to_do_beside_a_stranger(train):
    overrides = method_game("Stag") | {"stop.env_steps": 6000, "algorithm.gamma": 0.5}
    assert score_beside_an_idle_partner(train(overrides)) == 0
    mixed = train(overrides | {"population.mix": {"learner": 2, "idle": 1}})
    assert score_beside_an_idle_partner(mixed) == pytest.approx(0.6 * 4)
    policies = summary(mixed.folder)["policies"]
    assert policies["idle"]["return_per_capita"] == 0 < policies["shared"]["return_per_capita"]


def test_slots_are_drawn_by_weight_and_only_learners_are_trained_on(train):
    expert = train(
        {"stop": {"env_steps": 9000, "target": {"at_least": 9.5}}, "env.args.players": 1}
    )
    population = {"mix": {"learner": 1, "old": 2, "random": 1}, "slots": "agent_[1-3]"}
    population["guests"] = {"old": str(expert.folder)}
    overrides = {"population": population, "env.args.players": 4, "algorithm.learning_rate": 0}
    result = train(overrides | {"network.hidden": [5], "stop.env_steps": 1000})
    shutil.rmtree(expert.folder)
    train({"stop.env_steps": 2000}, None, resume=result.folder)

    episodes = lines(result.folder, "episodes.jsonl")
    assert {line["agents"]["agent_0"]["policy"] for line in episodes} == {"shared"}
    drawn = collections.Counter(a["policy"] for e in episodes for a in [*e["agents"].values()][1:])
    assert [drawn[name] / 600 for name in ("shared", "old", "random")] == pytest.approx(
        [0.25, 0.5, 0.25], abs=0.06
    )
    last = summary(result.folder)
    assert last["policies"]["old"]["return_per_capita"] > 9
    assert last["return_per_capita"] == last["policies"]["shared"]["return_per_capita"] < 5
    assert last["policy_agent_steps"] == {"shared": 10 * (200 + drawn["shared"])}
    assert last["agent_steps"] == 8000
    own_steps = [0, *(line["policy_agent_steps"]["shared"] for line in lines(result.folder))]
    steps = sum(2 * -((then - now) // 50) for then, now in itertools.pairwise(own_steps))
    assert (
        last_checkpoint(result.folder).policies["shared"].optimizer["action_head.bias/step"]
        == steps
    )
    assert list(result.policies) == ["shared"] and weights(result.folder)


def test_an_episode_keeps_a_learner_and_scripted_players_act_in_any_space(train):
    train(
        game("Mixed")
        | {"population": {"mix": {"idle": 1, "random": 1, "learner": 2}, "min_learners": 0}}
    )
    result = train({"population.mix": {"idle": 1, "random": 1}})
    for episode in lines(result.folder, "episodes.jsonl"):
        assert sum(not agent.get("guest") for agent in episode["agents"].values()) == 1


def test_a_guest_must_fit_its_slots(train):
    other = train(method_game("Stag"))
    population = {
        "population": {"mix": {"old": 1, "learner": 1}, "guests": {"old": str(other.folder)}}
    }
    with pytest.raises(harness.InputError, match="does not have the observations and actions"):
        train(population)
    with pytest.raises(harness.RunError, match="does not have the observations and actions"):
        train(population, unity_spec(player("duel")))


def test_guests_obey_a_unity_games_masks(train):
    mix = {"population.mix": {"learner": 1, "random": 1, "idle": 1}}
    episodes = lines(train(mix, unity_spec(player("maze"))).folder, "episodes.jsonl")
    returns = collections.defaultdict(set)
    for agent in (agent for episode in episodes for agent in episode["agents"].values()):
        returns[agent["policy"]].add(agent["return"])
    assert returns == {"Maze": {0, 1}, "random": {0, 1}, "idle": {0}}
