import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.algorithms import mappo
from harness.algorithms.common.teams import NOBODY, TeamIndex
from harness.data.messages import OpponentPool
from harness.data.trajectories import Fragment
from tests.support import game, last_checkpoint, lines, method_game, same_arrays
from tests.support.rollouts import start_runner
from tests.support.unity import player, unity_spec


def fragment_of(sequences):
    """Each is (episode, track, ticks, how it ends)."""
    episodes, trajectories, ticks, outcomes = zip(*sequences, strict=True)
    columns = {
        "length": [len(own) - 1 for own in ticks],
        "terminated": [outcome == "terminated" for outcome in outcomes],
        "is_open": [outcome == "open" for outcome in outcomes],
        "episode_id": episodes,
        "track": trajectories,
        "group": [0] * len(trajectories),
    }
    steps = {"tick": np.concatenate(ticks)}
    return Fragment({}, steps, {key: np.array(each) for key, each in columns.items()}, None, 1)


def test_a_group_by_hand():
    first = fragment_of([(7, 0, [0, 2], "terminated"), (7, 1, [1, 3, 4], "terminated")])
    second = fragment_of([(7, 2, [2], "open"), (8, 0, [0, 2], "terminated")])
    groups = TeamIndex([first, second])
    mates = [sorted(row[row != NOBODY].tolist()) for row in groups.teammate_rows]
    assert mates == [[0], [1, 2, 5], [0, 2], [3, 5], [4, 5], [1, 2, 5], [6], [7]]
    assert groups.early_terminated.tolist() == [0, 1]
    assert groups.posthumous_values(np.array([9, 9, 2, 9, 9, 5, 9, 9])).tolist() == [3.5, 5]


@given(st.integers(0, 2**32))
def test_each_row_sees_the_latest_row_of_every_member_in_play(seed):
    rng, sequences, lives = random.Random(seed), [], []
    for episode, trajectory in ((e, t) for e in range(2) for t in range(rng.randint(1, 4))):
        ticks = sorted(rng.sample(range(9), rng.randint(1, 5)))
        outcome, cut = rng.choice(["terminated", "truncated", "open"]), rng.randrange(len(ticks))
        start = sum(len(each[2]) for each in sequences)
        # A life that spans two rollouts repeats the row at which it was cut.
        parts = [(ticks[: cut + 1], "open"), (ticks[cut:], outcome)] if cut else [(ticks, outcome)]
        sequences += [(episode, trajectory, *part) for part in parts]
        lives.append(
            (episode, list(enumerate([t for own, _ in parts for t in own], start)), outcome)
        )
    groups = TeamIndex([fragment_of(sequences)])
    for episode, rows, _ in lives:
        for row, now in rows:
            expected = {
                max(other for other, tick in theirs if tick <= now)
                for their_episode, theirs, outcome in lives
                if their_episode == episode
                and theirs[0][1] <= now
                and (outcome == "open" or now <= theirs[-1][1])
            }
            assert set(groups.teammate_rows[row].tolist()) - {NOBODY} == expected


@pytest.mark.parametrize("sharing", ["shared", "independent"])
@pytest.mark.learning
def test_an_agent_gives_up_its_own_reward_for_what_the_group_earns_after_it_left(train, sharing):
    def total_return(name):
        overrides = {"algorithm.name": name, "policies.sharing": sharing, "shaping.sharing": 1}
        # Rollouts of 51 steps end at every point of an episode.
        overrides |= {"stop.env_steps": 4000, "algorithm.env_steps_per_update": 102}
        return lines(train(method_game("Sacrifice") | overrides).folder)[-1]["total_return"]

    assert total_return("mappo") > 0.95
    assert total_return("ppo") < 0.35


@pytest.mark.learning
def test_the_critic_knows_what_only_another_policys_agent_sees(train):
    def explained(name):
        overrides = {"algorithm.name": name, "policies.sharing": "independent"}
        result = train(method_game("Weather") | overrides | {"stop.env_steps": 2500})
        return lines(result.folder)[-1]["policies"]["a"]["explained_variance"]

    assert explained("mappo") > 0.9
    assert explained("ppo") < 0.1


@pytest.mark.parametrize(
    ("overrides", "leavers"),
    [
        (method_game("Sacrifice"), 2),
        (method_game("Sacrifice") | {"self_play": True}, 0),
        (method_game("Turns"), 0),
    ],
)
def test_neither_a_rival_nor_the_last_mover_is_left_behind(overrides, leavers):
    runner = start_runner(overrides | {"algorithm.name": "mappo"})
    opponent_pool = OpponentPool(0, {"shared": {None: 1}}, {}) if "self_play" in overrides else None
    rollout = runner.roll_out(8, opponent_pool=opponent_pool)
    fragments = [rollout.fragments["shared"], *rollout.critic_only.get("shared", ())]
    assert len(TeamIndex(fragments).early_terminated) == leavers


def test_a_later_phase_keeps_the_critics_of_the_same_algorithm(train):
    first = train({"algorithm.name": "mappo"})
    aux_modules = last_checkpoint(first.folder).policies["shared"].aux_modules
    second = train(
        {"algorithm.name": "mappo", "algorithm.learning_rate": 0}, init_from=first.folder
    )
    assert same_arrays(last_checkpoint(second.folder).policies["shared"].aux_modules, aux_modules)
    assert train({"algorithm.name": "sac"}, init_from=first.folder).status == "finished"


def test_members_come_and_go_with_memory_guests_and_a_resume(train):
    overrides = game("Scripted") | {"algorithm.name": "mappo", "policies.sharing": "independent"}
    overrides |= {"network": {"lstm": 8, "sequence_length": 3, "previous_action": True}}
    overrides |= {"population.mix": {"learner": 3, "random": 1}, "policies.frozen": "a1"}
    result = train(overrides)
    before = last_checkpoint(result.folder).policies["a0"]
    train({"stop.env_steps": 400, "algorithm.learning_rate": 0}, None, resume=result.folder)
    after = last_checkpoint(result.folder).policies["a0"]
    assert before.aux_modules and same_arrays(before.aux_modules, after.aux_modules)
    key = "helpers.encoder.hidden.0.weight/step"
    assert after.optimizer[key] > before.optimizer[key] > 0


@pytest.mark.learning
def test_it_learns_the_relay_and_exports_an_actor_that_needs_no_group(train):
    spec = unity_spec(player("relay"), 16_000) | {"network": {"hidden": [64], "attention": 32}}
    spec["algorithm"] = {"name": "mappo", "agent_steps_per_update": 1024, "minibatch_size": 256}
    result = train({"algorithm.epochs": 4, "algorithm.learning_rate": 0.003}, spec, quiet=True)
    assert result.return_per_capita > 0.8
    assert result.exports["Relay"].exists()


def test_in_a_large_team_a_critic_sees_its_agent_some_others_and_the_mean():
    table = np.full((23, 20), NOBODY)
    table[:20], table[20:, :3] = np.arange(20)[::-1], [22, 21, 20]
    seen = mappo._with_mean_of_team(table, np.full(23, 99))
    assert seen[3].tolist() == [3, 2, 1, 0, *range(19, 8, -1), 99]
    assert seen[21].tolist() == [22, 21, 20, *[NOBODY] * 13]
