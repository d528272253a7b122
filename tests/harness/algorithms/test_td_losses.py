"""DQN's and SAC's targets and losses, against numbers worked out by hand.

The networks are tables: an observation is one-hot, and a head's weights hold a row for each state.
"""

import math

import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from harness.algorithms.common.off_policy import Transitions
from harness.algorithms.dqn import action_values
from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.registry import algorithm_class
from harness.policy.network import PolicyNetwork
from tests.support import method_game, plan_of

NETWORK = {"hidden": [4], "activation": "relu", "shared_trunk": True, "normalize": False}


def make_algorithm(settings, game):
    """Return an algorithm whose trunks pass a four-number observation on unchanged."""
    plan = plan_of({"algorithm": settings, "network": NETWORK, **method_game(game)})
    network = PolicyNetwork(plan.policies["shared"])
    spec = plan.spec.algorithm
    algorithm = algorithm_class(spec)(spec, {"shared": network}, LearnerInfo(torch.device("cpu")))
    for name, layer in [*network.named_modules(), *algorithm.aux_modules.named_modules()]:
        if name.endswith("hidden.0"):
            torch.nn.init.eye_(layer.weight)
            torch.nn.init.zeros_(layer.bias)
    return algorithm


@torch.no_grad()
def set_table(head, *rows):
    """Make a head give `rows[state]` for each of the first states."""
    head.bias.zero_()
    head.weight.zero_()
    head.weight[:, : len(rows)] = torch.tensor(rows).T


def from_state_0_to_1(algorithm, actions, rewards, discounts):
    (part,) = algorithm.network.description.observations
    first, second = ({part.name: torch.eye(4)[[state] * len(rewards)]} for state in (0, 1))
    columns = (torch.tensor(each, dtype=torch.float32) for each in (actions, rewards, discounts))
    return Transitions(first, *columns, second)


def test_dueling_values_ignore_a_masked_action():
    advantages = [torch.tensor([[1.0, 4.0]]), torch.tensor([[2.0, -1e4, 3.0]])]
    q = action_values(torch.tensor([10.0]), advantages, torch.tensor([[0, 0]]))
    assert q.item() == 10 + (1 - 4) + (2 - 3)


def test_dqn_takes_the_online_networks_action_at_the_target_networks_value():
    dqn = make_algorithm({"name": "dqn"}, "Dilemma")
    set_table(dqn.network.value_head, [1.0], [100.0])
    set_table(dqn.network.action_head, [2.0, 1.0], [0.0, 2.0])
    set_table(dqn.target.value_head, [-100.0], [10.0])
    set_table(dqn.target.action_head, [0.0, 0.0], [5.0, 3.0])
    batch = from_state_0_to_1(dqn, [[1], [0]], rewards=[1, 1.5], discounts=[0.5, 0])

    # In state 1 the online network prefers action 1, which the target values at 10 + 3 − 5 = 8.
    assert dqn.td_target(batch).tolist() == [1 + 0.5 * 8, 1.5]
    # Q is 1 + 1 − 2 = 0 and 1 + 2 − 2 = 1. Their Huber losses are 5 − 0.5 and 0.5² / 2.
    loss, statistics = dqn.loss(batch, {})
    assert loss.item() == (4.5 + 0.125) / 2
    assert statistics["q"].item() == 0.5


def test_a_target_network_moves_by_tau():
    dqn = make_algorithm({"name": "dqn", "tau": 0.25}, "Dilemma")
    set_table(dqn.network.value_head, [8.0])
    set_table(dqn.target.value_head, [4.0])
    dqn.after_step()
    assert dqn.target.value_head.weight[0, 0].item() == 5


def test_sacs_loss_for_discrete_actions():
    sac = make_algorithm({"name": "sac", "temperature": 0.5}, "Dilemma")
    # The policy is (3/4, 1/4) in state 0, with entropy 0.562335, and uniform in state 1.
    set_table(sac.network.action_head, [math.log(3), 0.0], [0.0, 0.0])
    # A critic's outputs are a common term, and a term for each action.
    set_table(sac.critics.heads[0], [1.0, 0.0, 2.0])
    set_table(sac.critics.heads[1], [0.0, 2.0, 1.0])
    set_table(sac.target.heads[0], [0.0, 0.0, 0.0], [4.0, 0.0, 4.0])
    set_table(sac.target.heads[1], [0.0, 0.0, 0.0], [5.0, 0.0, 0.0])
    batch = from_state_0_to_1(sac, [[1]], rewards=[1], discounts=[0.9])
    loss, statistics = sac.loss(batch, {})

    # The targets expect 6 and 5 in state 1, so the TD target is 1 + 0.9 (5 + 0.5 ln 2) = 5.811916.
    # The critics give 3 and 1 for the action taken: (2.811916² + 4.811916²) / 2.
    assert statistics["value_loss"].item() == pytest.approx(15.530705)
    # They expect 1.5 and 1.75 in state 0: −(1.5 + 0.5 × 0.562335).
    assert statistics["policy_loss"].item() == pytest.approx(-1.781168)
    # The entropy exceeds its target of 0.2 ln 2 by 0.423706, and ln 0.5 × that is −0.293690.
    assert loss.item() == pytest.approx(15.530705 - 1.781168 - 0.293690)

    loss.backward()
    assert sac.log_temperatures.grad.tolist() == pytest.approx([0.423706, 0], abs=1e-6)
    # The critics learn from their own loss alone: Q − target for the action taken, 0 for the other.
    assert sac.critics.heads[0].bias.grad.tolist() == pytest.approx([-2.811916, 0, -2.811916])
    # For logit 0: −p₀ p₁ ((Q₀ − Q₁) − α ln(p₀ / p₁)) = 0.1875 × (2 + 0.5 ln 3).
    assert sac.network.action_head.bias.grad.tolist() == pytest.approx([0.477995, -0.477995])


def test_sacs_loss_for_continuous_actions():
    sac = make_algorithm({"name": "sac", "temperature": 0.5}, "Aim")
    # The outputs are the mean and the log of the deviation.
    set_table(sac.network.action_head, [0.3, math.log(0.5)], [-0.2, 0.0])
    for critics, slopes in [(sac.critics, (1.0, 2.0)), (sac.target, (4.0, 3.0))]:
        for trunk, head, slope in zip(critics.trunks, critics.heads, slopes, strict=True):
            with torch.no_grad():  # Feature 3 becomes the action + 1, and Q is slope × that.
                trunk.hidden[0].weight[3, 4] = trunk.hidden[0].bias[3] = 1
            set_table(head, [0.0], [0.0], [0.0], [slope])
    batch = from_state_0_to_1(sac, [[0.5]], rewards=[1], discounts=[0.9])
    sac.generator.manual_seed(0)
    loss, statistics = sac.loss(batch, {})

    generator = torch.Generator().manual_seed(0)

    def sample(mean, std):
        """Return the next action, and its negative log-probability by torch's own formula."""
        action = torch.tanh(mean + std * torch.randn(1, 1, generator=generator))
        squashed = TransformedDistribution(Normal(mean, std), TanhTransform())
        return action.item(), -squashed.log_prob(action).item()

    next_action, next_entropy = sample(-0.2, 1.0)
    action, entropy = sample(0.3, 0.5)
    target = 1 + 0.9 * (3 * (next_action + 1) + 0.5 * next_entropy)
    value_loss = ((1 * 1.5 - target) ** 2 + (2 * 1.5 - target) ** 2) / 2
    policy_loss = -(1 * (action + 1) + 0.5 * entropy)
    temperature_loss = math.log(0.5) * (entropy - -1)
    assert statistics["value_loss"].item() == pytest.approx(value_loss, rel=1e-5)
    assert statistics["policy_loss"].item() == pytest.approx(policy_loss, rel=1e-5)
    assert loss.item() == pytest.approx(value_loss + policy_loss + temperature_loss, rel=1e-5)
