"""A user's whole network: its memory, further heads, critic, messages and export."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import harness
from harness.exporting import to_onnx
from harness.methods import teammate_mask, teammate_mean
from tests.support import game, lines, score, weights

OWN = "tests.own_methods"


def network(name, **args):
    return {"network": {"module": f"{OWN}:{name}", "module_args": args or None}}


def test_teammates_hear_each_other_and_nobody_else():
    team = torch.tensor([[7, 1], [7, 2], [7, 2], [3, 4]])
    messages = torch.tensor([[1.0, 10], [2, 20], [6, 60], [9, 90]])[..., None]
    assert teammate_mean(messages, team)[..., 0].tolist() == [[4, 0], [3.5, 60], [1.5, 20], [0, 0]]
    assert teammate_mask(team)[1].nonzero().tolist() == [[1, 2], [2, 1]]


@pytest.mark.parametrize("env", [game("Scripted", seed=3), {"env": "coins"}])
@pytest.mark.parametrize(
    "own", [network("Gru"), network("Window"), network("Talking"), network("Talking", memory=True)]
)
def test_the_learner_computes_what_the_runner_did(train, env, own):
    """With weights that stand still, the ratio is 1 only if memories and messages are the same."""
    overrides = {"algorithm.learning_rate": 0, "resources.envs_per_runner": 3}
    result = train(env | own | overrides | {"network.sequence_length": 4})
    assert max(abs(line["policies"]["shared"]["kl"]) for line in lines(result.folder)) < 1e-7


@pytest.mark.learning
def test_a_gru_remembers_and_its_further_head_learns(train):
    overrides = {"env.factory": "envs.probes:Memory", "algorithm.name": f"{OWN}:Guessing"}
    overrides |= {"stop.env_steps": 6000, "algorithm.learning_rate": 0.01}
    result = train(network("Gru") | overrides)
    assert score(result.policies["shared"], "envs.probes:Memory", episodes=20) == 1
    assert lines(result.folder)[-1]["policies"]["shared"]["guess_loss"] < 0.05


@pytest.mark.learning
@pytest.mark.parametrize(("name", "talks"), [("ppo", True), ("ppo", False), ("vdn", True)])
def test_a_secret_is_passed_on_only_with_messages(train, name, talks):
    overrides = {"env.factory": f"{OWN}:Secret", "algorithm.name": name, "stop.env_steps": 2500}
    overrides |= {"algorithm.gamma": 0.1, "algorithm.learning_rate": 0.01}
    result = train(network("Talking", talks=talks) | overrides)
    assert (score(result.policies["shared"], f"{OWN}:Secret", episodes=20) == 3) == talks


@pytest.mark.parametrize(
    ("overrides", "is_informed"),
    [
        (network("Informed"), True),
        ({"algorithm.name": "mappo", "algorithm.global_state": True}, True),
        ({"algorithm.name": "mappo"}, False),
    ],
)
def test_a_critic_can_see_the_global_state_and_the_policy_plays_without(
    train, overrides, is_informed
):
    settings = {
        "env.factory": f"{OWN}:Luck",
        "algorithm.learning_rate": 0.03,
        "stop.env_steps": 600,
    }
    result = train(overrides | settings)
    explained = lines(result.folder)[-1]["policies"]["shared"]["explained_variance"]
    assert (explained > 0.9) == is_informed
    policy = harness.load_policy(result.policies["shared"])
    assert policy.act({"a": np.zeros(4)})["a"] in (0, 1)
    with pytest.raises(harness.InputError, match="policy alone has no values"):
        policy.values({"a": np.zeros(4)})


@pytest.mark.parametrize(
    "overrides",
    [
        network("Gru") | {"network.normalize": True},
        network("Window"),
        network("Talking", memory=True),
        {"network.encoder": f"{OWN}:Attending"},
    ],
)
def test_the_export_acts_as_the_policy_does(train, overrides):
    result = train(overrides | {"env.factory": f"{OWN}:Secret", "algorithm.learning_rate": 0.05})
    policy = harness.load_policy(result.policies["shared"])
    description = policy.module.description
    model = to_onnx(description, weights(result.folder))
    onnx.checker.check_model(model)
    session = onnxruntime.InferenceSession(model)
    given = {
        "team": np.zeros(7, np.int64),
        "memory": np.zeros((7, description.rnn_state_size), "f"),
    }
    for seen in np.random.default_rng(0).normal(size=(4, 7, 4)).astype(np.float32):
        inputs = {
            each.name: (given | {"observation": seen})[each.name] for each in session.get_inputs()
        }
        outputs = dict(
            zip([o.name for o in session.get_outputs()], session.run(None, inputs), strict=True)
        )
        actions = policy.act(dict(enumerate(seen)), greedy=True)
        assert outputs["greedy_action"].tolist() == list(actions.values())
        if description.rnn_state_size:
            given["memory"] = outputs["next_memory"]
            assert np.allclose(given["memory"], list(policy.memory.values()), atol=1e-4)


def test_a_trace_that_is_wrong_is_not_written(train, cli):
    result = train({"network.encoder": f"{OWN}:Branching"})
    status, _, errors = cli("export", result.folder)
    assert (status, "its trace gives other results" in errors) == (2, True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (network("Flattened"), "must return a `value`|`logits` of shape"),
        (network("Gru", depth=2), "unexpected keyword argument 'depth'"),
        (network("Attending"), "subclass of harness.methods.Network"),
        (network("Informed"), "sees a global state, but this game has none"),
        (network("Gru") | {"network.lstm": 8}, "takes the place of all layers. Remove lstm"),
        (network("Gru") | {"algorithm.name": "mappo"}, "builds its critics"),
        (network("Talking") | {"algorithm.name": "dqn"}, "cannot train messages"),
        (network("Talking") | {"policies.sharing": "independent"}, "teammates who share a policy"),
    ],
)
def test_what_cannot_work_is_refused(train, overrides, message):
    with pytest.raises(harness.InputError, match=message):
        train({"env.factory": f"{OWN}:Secret"} | overrides)
