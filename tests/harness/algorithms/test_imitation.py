"""Demonstrations, from Unity and from `evaluate`, and learning from them."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import harness
from envs.errors import EnvSetupError
from envs.unity.demos import read_demo
from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.rewards import base as rewards_base
from harness.algorithms.rewards.gail import Gail
from harness.algorithms.step_source import StepSource
from harness.algorithms.steps import Steps
from harness.data import demonstrations
from harness.peers import ThreadGroup
from harness.policy.description import PolicyDescription
from harness.policy.inputs import Spaces
from harness.policy.network import PolicyNetwork
from harness.spec.blocks.algorithm import CloningSpec
from harness.spec.blocks.network import NetworkSpec
from harness.training.cloning import Cloner
from tests.envs.unity import recordings
from tests.envs.unity.recordings import write_demo
from tests.players import lock
from tests.support import last_checkpoint, lines
from tests.support.stored_runs import copy_stored
from tests.support.unity import player, unity_file, unity_spec

CPU = LearnerInfo(torch.device("cpu"))


def description_for(path, **network):
    behaviour = read_demo(path).behaviour
    spaces = behaviour.observation_space, behaviour.action_space
    return PolicyDescription.for_spaces(NetworkSpec(kind="unity", **network), *spaces)


@pytest.fixture
def expert(tmp_path):
    return write_demo(tmp_path / "expert.demo", recordings.lock_expert())


def test_a_decision_is_paired_with_the_action_and_the_reward_of_the_next_record(expert):
    fragment = demonstrations.load(str(expert), description_for(expert))
    is_decision = fragment.is_decision()
    places = fragment.inputs["observation/obs_0"].argmax(1)[is_decision]
    assert places.tolist() == list(range(12)) * 4
    assert fragment.steps["action"][is_decision, 0].tolist() == list(lock.CODE) * 4
    assert (fragment.steps["reward"][is_decision] == (places == 11)).all()
    assert fragment.sequences["terminated"].all()


def test_continuous_actions_are_in_the_networks_units_and_a_folder_is_read_whole(tmp_path):
    for name in ("a.demo", "B.DEMO"):
        path = write_demo(tmp_path / name, recordings.stand_in_ball())
    (tmp_path / "a.demo.meta").write_text("Unity's note on the file")
    fragment = demonstrations.load(str(tmp_path), description_for(path))
    assert fragment.sequences["length"].tolist() == [2] * 4
    assert not fragment.sequences["terminated"].any()
    assert fragment.steps["action"][fragment.is_decision()].tolist() == [[1.5, -1.5]] * 8


@pytest.mark.parametrize(
    "name", ["ExpertBasic", "ExpertGridWorld", "test", "testdcvis", "testhybridvis"]
)
def test_unitys_own_recordings_are_read_and_obey_their_masks(name):
    path = unity_file(f"{name}.demo")
    description = description_for(path)
    fragment = demonstrations.load(str(path), description)
    is_decision = fragment.is_decision()
    assert 0.7 * len(is_decision) < fragment.agent_steps
    if description.mask:
        first = fragment.steps["action"][is_decision, :1].astype(int)
        assert np.take_along_axis(
            fragment.inputs[description.mask.name][is_decision], first, 1
        ).all()


@given(st.data())
def test_a_cut_or_changed_file_is_read_or_named_as_damaged(tmp_path_factory, data):
    path = write_demo(tmp_path_factory.mktemp("demo") / "a.demo", recordings.stand_in_collector())
    content = bytearray(path.read_bytes())
    at = data.draw(st.integers(0, len(content) - 5))
    path.write_bytes(content[:at])
    with pytest.raises(EnvSetupError, match=r"a\.demo is damaged"):
        read_demo(path)
    content[at] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content)
    try:
        assert len(read_demo(path).observations) in (2, 3, 4)
    except EnvSetupError as error:
        assert "a.demo is damaged" in str(error)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.mkdir(), "has no .demo or .parquet file"),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
            "git lfs pull",
        ),
        (lambda path: write_demo(path, recordings.lock_expert(), 1), "holds no whole step"),
    ],
)
def test_missing_demonstrations_are_refused_before_the_game_starts(train, tmp_path, write, message):
    write(path := tmp_path / "expert.demo")
    with pytest.raises(harness.InputError, match=f"algorithm.cloning.demonstrations: .*{message}"):
        train({"algorithm.cloning": str(path)}, unity_spec(player("lock")))


def test_another_games_demonstrations_are_named_when_the_game_connects(train, expert):
    with pytest.raises(
        harness.RunError, match="recorded with observations 13; actions branches of 3"
    ):
        train({"algorithm.cloning": str(expert)}, unity_spec(player("balance")))


def test_clonings_loss_by_hand(tmp_path):
    path = write_demo(tmp_path / "a.demo", recordings.stand_in_collector())
    network = PolicyNetwork(description_for(path, conv=[]))
    torch.nn.init.zeros_(network.action_head.weight)
    network.action_head.bias.data[:] = torch.tensor([math.log(3), 0, 0.3, 0, 0])
    cloner = Cloner(CloningSpec(demonstrations=str(path)), network, CPU, {})
    # The first decision is the choice 1, which has the chance 1/4, with the numbers 0.1, −0.3 and
    # 1. The network's are three times those. Each has the variance 1.
    expected = math.log(4) + (0 + 0.9**2 + 3**2) / 3 + 1
    assert cloner.loss(np.array([0])).item() == pytest.approx(expected)


def test_gails_reward_and_loss_by_hand(expert):
    description = description_for(expert)
    spec = Gail.Settings(name="gail", demonstrations=str(expert), vail=True)
    model = Gail(spec, Spaces.of(description, None))
    steps = Steps(StepSource(demonstrations.load(str(expert), description), description, CPU))
    for layer in (model.code_mean, model.head):
        torch.nn.init.zeros_(layer.weight)
    model.head.bias.data[:] = math.log(3)
    model.code_mean.bias.data[:] = 0.5
    model.beta[:] = 2
    # D is 3/4 everywhere, so its gradient is 0. The code's divergence is 128 × 0.25.
    assert model.reward(steps).unique().tolist() == pytest.approx([math.log(4)], rel=1e-5)
    expected = -math.log(3 / 4) - math.log(1 / 4) + 10 * 1 + 2 * (32 - 0.5)
    assert model.loss(steps).item() == pytest.approx(expected, rel=1e-3)
    assert model.beta.item() == pytest.approx(2 + 5e-4 * 31.5)


@pytest.mark.parametrize(
    "method",
    [
        {"cloning": {"learning_rate": 0.01}},
        {"intrinsic_rewards": {"name": "gail", "weight": 1, "use_actions": True, "epochs": 4}},
    ],
    ids=["cloning", "gail"],
)
def test_an_evaluations_trajectories_teach_another_run(train, cli, tmp_path, method):
    teacher = copy_stored(tmp_path / "teacher")
    assert (
        cli("evaluate", teacher, "--observations", "--episodes", 10, "--local", "--greedy")[0] == 0
    )
    ((key, block),) = method.items()
    block = block | {"demonstrations": str(next(teacher.glob("evaluations/*")))}
    block |= {"learning_rate": 0.01, "minibatch_size": 50}
    overrides = {f"algorithm.{key}": block, "stop.env_steps": 1500, "algorithm.gamma": 0}
    # The game's own reward is hidden from it.
    result = train(overrides | {"shaping.bonuses.scored": -1})
    assert result.return_per_capita > 7
    before = last_checkpoint(result.folder).policies["shared"].rewards
    train({"stop.env_steps": 1600}, None, resume=result.folder)
    after = last_checkpoint(result.folder).policies["shared"].rewards
    step = next(key for key in before if key.endswith("/step"))
    assert after[step] == pytest.approx(before[step] * 16 / 15)
    assert (
        f"{'gail' if 'name' in block else key}_loss"
        in lines(result.folder)[-1]["policies"]["shared"]
    )


def test_workers_scale_gails_inputs_from_different_rows_of_the_demonstrations(expert, monkeypatch):
    description = description_for(expert)
    fragment = demonstrations.load(str(expert), description)
    monkeypatch.setattr(rewards_base, "ROWS_PER_PASS", 2 * fragment.agent_steps)  # Every other row.
    group = ThreadGroup(2, take_turns=True)

    def mean_of_inputs(rank):
        encoder = rewards_base.ObservationEncoder(description, [4])
        learner = LearnerInfo(CPU.device, group.peers[rank])
        encoder.observe(Steps(StepSource(fragment, description, learner)))
        return encoder.normalizer.mean

    expected = fragment.inputs["observation/obs_0"][fragment.is_decision()].mean(0)
    for mean in group.run(mean_of_inputs):
        np.testing.assert_allclose(mean, expected, atol=5e-3)
