"""What the runner records from a scene, for seeded scripts of agents that come and go."""

import random

import numpy as np
import pytest

from harness.planning.planner import make_plan
from harness.rollout.adapters.unity.episodes import MAX_GROUP_AGENTS
from tests.players.script import announcement, report
from tests.support import phases_of
from tests.support.rollouts import Runner
from tests.support.unity import replaying, unity_spec


def play(tmp_path, messages, quotas):
    """Gives a rollout for each quota, making policies as the trial would."""
    (phase,) = phases_of(unity_spec(replaying(tmp_path, messages)))
    runner = Runner(make_plan(phase, local=True))
    try:
        return [runner.roll_out(quota) for quota in quotas]
    finally:
        runner.collector.close()


def random_script(rng, ticks):
    """Messages, and each decision in them: what it saw, what came next, its reward and ending."""
    messages, decisions, announced, last_seen, lives = [], [], set(), {}, 0
    for tick in range(ticks):
        reports = {}

        def send(unity_id, life, tick=tick, reports=reports, **fields):
            seen, own, shared = [life, tick], rng.randint(-3, 3), rng.randint(0, 2)
            fields |= {"reward": own, "group_reward": shared, "group": unity_id % 3}
            reports.setdefault("AB"[unity_id // 4], []).append(report(unity_id, seen, **fields))
            if before := last_seen.pop(unity_id, None):
                is_final = fields.get("done", False) and not fields["cut_short"]
                decisions.append((before, seen, own + shared, is_final))
            last_seen.update({} if fields.get("done") else {unity_id: seen})

        is_last = tick == ticks - 1
        for unity_id in range(4 if tick < 9 else 6):
            life = last_seen.get(unity_id, [None])[0]
            if life is not None and (is_last or rng.random() < 0.2):
                send(unity_id, life, done=True, cut_short=rng.random() < 0.5)
                life = None
            if not is_last and (rng.random() < 0.5 or tick == 0):
                lives += life is None
                send(unity_id, lives if life is None else life)
        new = [announcement(name, branches=[2]) for name in reports.keys() - announced]
        announced |= reports.keys()
        messages.append({"reports": reports, "announce": new})
    return messages, decisions


@pytest.mark.parametrize("seed", range(6))
def test_every_decision_arrives_once_with_its_reward_and_next_observation(tmp_path, seed):
    rng = random.Random(seed)
    quotas = [rng.randint(1, 9) for _ in range(12)]
    messages, expected = random_script(rng, ticks=sum(quotas) + 1)
    rollouts, recorded = play(tmp_path, messages, quotas), []
    for part in (part for rollout in rollouts for part in rollout.fragments.values()):
        seen = part.inputs["observation/obs_0"].astype(int).tolist()
        is_final = np.repeat(part.sequences["terminated"], part.row_counts) & ~part.is_decision()
        for row in np.flatnonzero(part.is_decision()):
            recorded.append(
                (seen[row], seen[row + 1], part.steps["reward"][row], is_final[row + 1])
            )
    assert sorted(recorded) == sorted(expected)
    agents = [a for each in rollouts for record in each.episodes for a in record["agents"].values()]
    sent = [each for message in messages for own in message["reports"].values() for each in own]
    assert sum(agent["agent_steps"] for agent in agents) == len(expected)
    assert sum(agent["return"] for agent in agents) == sum(r.reward + r.group_reward for r in sent)
    assert len(agents) == sum(each.done for each in sent)


def episodes_of(tmp_path, *steps):
    """A step lists ids: 3 asks for a decision, and -3 ends. Ids below 10 are in one group."""
    messages = [
        {
            "reports": {
                "A": [
                    report(abs(n), [0], done=n < 0, group=int(not 10 <= abs(n) < 20)) for n in step
                ]
            }
        }
        for step in steps
    ]
    messages[0]["announce"] = [announcement("A", continuous=1)]
    (rollout,) = play(tmp_path, messages, [len(steps) - 1])
    return [(record["env_steps"], list(record["agents"])) for record in rollout.episodes]


def test_a_group_is_one_episode_until_its_last_member_ends(tmp_path):
    steps = [1, 10], [2, -10], [-1], [3], [-2, 2, -3, 3], [-2, -3]
    expected = [(1, ["A_1"]), (4, ["A_0", "A_2", "A_3"]), (5, ["A_4", "A_5"])]
    assert episodes_of(tmp_path, *steps) == expected


def test_members_that_respawn_in_turn_still_end_episodes(tmp_path):
    steps = [1, 2], [-1, 1], [-2, 2], [-1, 1], [-2, 2]
    assert episodes_of(tmp_path, *steps) == [(2, ["A_0", "A_1"]), (4, ["A_2", "A_3"])]


def test_a_group_that_never_empties_still_ends_episodes(tmp_path):
    steps = [[20, 21], *([-n, n + 2] for n in range(20, 30 + MAX_GROUP_AGENTS))]
    assert [len(agents) for _, agents in episodes_of(tmp_path, *steps)] == [MAX_GROUP_AGENTS]
