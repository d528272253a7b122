"""IMPALA, APPO, DQN and SAC."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ray.rllib.algorithms.impala.torch.vtrace_torch_v2 import vtrace_torch

import harness
from harness.algorithms.common import returns
from harness.algorithms.common.replay import ReplayBuffer
from harness.algorithms.dqn import action_values
from harness.data.trajectories import Fragment
from tests.support import (
    assert_curves_are_whole,
    game,
    last_checkpoint,
    lines,
    method_game,
    same_arrays,
    score,
)
from tests.unity_support import player, unity_spec

REPLAY = {"warmup": 200, "agent_steps_per_gradient": 4, "tau": 0.05, "learning_rate": 0.003}
REPLAY |= {"env_steps_per_update": 100, "minibatch_size": 64, "gamma": 0.8}
EXPLORATION = {"exploration": {"start": 1, "end": 0.02, "over": 1000}}


@given(st.integers(0, 2**32), st.integers(1, 9), st.booleans())
def test_v_trace_equals_rllibs(seed, length, terminated):
    rewards, values, log_ratios = np.random.default_rng(seed).normal(size=(3, length + 1))
    ours = returns.gae(
        rewards,
        values,
        np.array([length]),
        np.array([terminated]),
        0.9,
        1,
        None,
        np.exp(log_ratios),
    )
    discounts = np.full(length + 1, 0.9)
    discounts[-2] *= not terminated
    columns = [torch.tensor(each[:-1, None]) for each in (log_ratios, discounts, rewards, values)]
    targets, gains = vtrace_torch(
        target_action_log_probs=columns[0],
        behaviour_action_log_probs=torch.zeros_like(columns[0]),
        discounts=columns[1],
        rewards=columns[2],
        values=columns[3],
        bootstrap_values=torch.tensor(values[-1:]),
    )
    assert np.allclose([each[:-1] for each in ours], [gains[:, 0], targets[:, 0]], atol=1e-5)


@given(
    st.lists(
        st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1), min_size=1, max_size=4
    ),
    st.integers(2, 30),
    st.integers(1, 4),
)
def test_the_buffer_gives_whole_recent_transitions_however_it_has_wrapped(
    batches, capacity, n_step
):
    buffer, expected, count = ReplayBuffer(capacity), {}, 0
    for sequences in batches:
        first = count
        for length, terminated in sequences:
            for row in range(count, count + length):
                later = min(row + n_step, count + length)
                reward = sum(0.5 ** (each - row) * each for each in range(row, later))
                is_final = terminated and later == count + length
                expected[row] = (later, reward, 0 if is_final else 0.5 ** (later - row))
            count += length + 1
        rows = np.arange(first, count, dtype=np.float32)
        lengths, ends = map(np.array, zip(*sequences, strict=True))
        columns = {"length": lengths, "terminated": ends}
        buffer.add(
            Fragment({"row": rows}, {"action": rows, "reward": rows}, columns, None, 1), 0.5, n_step
        )
    now, steps, later = buffer.sample(500, np.random.default_rng(0))
    sampled = zip(now["row"], later["row"], steps["reward"], steps["discount"], strict=True)
    recent = {row: rest for row, rest in expected.items() if row >= count - capacity}
    assert {row: tuple(rest) for row, *rest in sampled} == recent
    assert (now["row"] == steps["action"]).all()


def test_dueling_values_by_hand():
    scores = [torch.tensor([[1.0, 4.0]]), torch.tensor([[2.0, -1e4, 3.0]])]
    assert action_values(torch.tensor([10.0]), scores, torch.tensor([[0, 0]])).item() == 10 - 3 - 1


@pytest.mark.parametrize(
    "algorithm",
    [
        {"name": "appo", "env_steps_per_update": 100, "minibatch_size": 50, "learning_rate": 0.005},
        {"name": "impala", "env_steps_per_update": 50, "learning_rate": 0.01, "gamma": 0.5},
        {"name": "dqn", **REPLAY, **EXPLORATION, "n_step": 1},
        {"name": "sac", **REPLAY},
    ],
    ids=lambda algorithm: algorithm["name"],
)
def test_it_meets_a_target_and_resumes_where_it_was(train, algorithm):
    stop = {"env_steps": 9000, "target": {"at_least": 9}}
    result = train({"algorithm": algorithm, "stop": stop})
    assert result.stop_criterion == "target"
    assert score(result.policies["shared"], "envs.probes:Identity") == 10

    before, end = last_checkpoint(result.folder).policies["shared"], result.env_steps + 400
    still = {"stop": {"env_steps": end}, "algorithm.learning_rate": 0}
    still |= {"algorithm.tau": 1e-30} if "tau" in algorithm else {}
    assert train(still, None, resume=result.folder).return_per_capita > 8.5
    after = last_checkpoint(result.folder).policies["shared"]
    assert same_arrays(before.weights, after.weights) and same_arrays(
        before.aux_modules, after.aux_modules
    )
    assert after.optimizer["action_head.bias/step"] > before.optimizer["action_head.bias/step"]
    size = algorithm["env_steps_per_update"]
    assert_curves_are_whole(result.folder, range(size, end + 1, size))


def test_sac_learns_continuous_actions_from_a_later_reward(train):
    overrides = {"algorithm": {"name": "sac", **REPLAY}, "stop.env_steps": 3000}
    result = train(method_game("Aim") | overrides)
    assert score(result.policies["shared"], "tests.method_games:Aim") > 0.9
    assert lines(result.folder)[-1]["policies"]["shared"]["temperature"] < 0.15


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_it_learns_the_maze_within_its_masks_and_exports(train, name):
    algorithm = {"name": name, **REPLAY, "agent_steps_per_gradient": 12, "learning_rate": 0.002}
    algorithm |= {"env_steps_per_update": 20, "temperature": 0.02}
    algorithm |= {"exploration": {"start": 1, "end": 0.02, "over": 300}}
    spec = unity_spec(player("maze"), 9000) | {"algorithm": algorithm, "network": {"hidden": [64]}}
    result = train(spec=spec, quiet=True)
    returns = [line["return_per_capita"] for line in lines(result.folder, "episodes.jsonl")]
    assert min(returns) == 0
    assert np.mean(returns[-150:]) > 0.9
    assert result.exports["Maze"].exists()


def test_policies_can_have_different_algorithms(train):
    own = {"agent_1": {"algorithm": {"name": "dqn", "warmup": 0}}}
    result = train({"policies": {"sharing": "independent", "overrides": own}})
    policies = lines(result.folder)[-1]["policies"]
    assert "policy_loss" in policies["agent_0"] and "q" in policies["agent_1"]
    assert train({"algorithm.max_lag": 1, "stop.env_steps": 400}, None, resume=result.folder)
    with pytest.raises(harness.InputError, match="cannot change from 'dqn' to 'sac'"):
        train({"policies.overrides.agent_1.algorithm": "sac"}, None, resume=result.folder)


def test_another_algorithms_keys_draw_a_warning(train, capsys):
    train({"algorithm.name": "dqn", "algorithm.entropy": 0.1, "algorithm.clip": 0.1})
    assert "dqn has no clip, entropy, so that has no effect" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        ({"algorithm": "dqn", **game("Mixed")}, "dqn cannot learn continuous actions"),
        ({"algorithm": "sac", **method_game("Unbounded")}, "sac needs bounds"),
        ({"algorithm": "sac", "network": "lstm"}, "cannot train an LSTM"),
        ({"algorithm": "dqn", "network.lstm": 8, "env": "unity"}, "cannot train an LSTM"),
        ({"policies.overrides.shared.algorithm.max_lag": 1}, "is the same for every policy"),
        ({"stop.target": {"metric": "elo", "at_least": 1}}, "only self-play gives a rating"),
        ({"self_play": True, "env.args.players": 1}, "needs two sides"),
        ({"population.mix": {"randon": 1}}, "Did you mean 'random'"),
        ({"population": {"mix": {"idle": 1}, "slots": "x"}}, "matches none of"),
        ({"population": {"mix": {"idle": 1}, "min_learners": 2}}, "leaves none"),
        ({"population": {"mix": {"old": 1}, "guests": {"old": "nowhere"}}}, "not a run's folder"),
        ({"self_play": True, "population.mix": {"learner": 1, "idle": 1}}, "leaves none"),
        ({"shaping.svo": 200}, "between -180 and 180"),
        ({"shaping.function": "tests.support:summary"}, "must take"),
        ({"network.encoder": "tests.method_games:Sqares"}, "Did you mean 'Squares'"),
        ({"network.encoder": "torch.nn:Identity"}, "must give a tensor"),
        ({"network.encoder": "torch.nn:Linear"}, "raised TypeError"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(train, tmp_path, overrides, problem):
    with pytest.raises(harness.InputError, match=problem):
        train(overrides, local=False)
    assert not list(tmp_path.iterdir())
