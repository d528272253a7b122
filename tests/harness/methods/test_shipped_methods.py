"""HAPPO and advantage alignment, against numbers that are worked out by hand."""

import ast
import math

import pytest
import torch

import harness
from harness.methods.happo import Happo
from harness.spec.blocks.algorithm import METHODS
from tests.harness.algorithms.batches import (
    learn,
    learning_for,
    record_advantages,
    signals_plan,
    worked_batch,
)
from tests.harness.algorithms.test_workers import LSTM, WHOLE, alone, apart, assert_alike
from tests.support import ROOT, method_game, plan_of

INDEPENDENT = {"policies.sharing": "independent"}
ALIGNED = {"algorithm.name": "advantage_alignment", "algorithm.gae_lambda": 0}
# Together and apart, these have mean 0 and deviation 1.
REWARDS = [[1, 1, -1, -1], [1, -1, -1, 1]]


@pytest.mark.parametrize("name", METHODS)
def test_it_is_written_with_public_names_alone(name):
    source = ROOT / f"{METHODS[name].partition(':')[0].replace('.', '/')}.py"
    nodes = list(ast.walk(ast.parse(source.read_text(encoding="utf-8"))))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {each for each in modules if each.startswith(("harness", "envs"))} == {"harness.methods"}
    manual = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    members = (node for node in nodes if isinstance(node, ast.Attribute))
    used = {node.attr for node in members if ast.unparse(node.value) in ("steps", "steps.all")}
    assert {each for each in used if f"`{each}" not in manual} == set()


@pytest.mark.parametrize("network", [{}, INDEPENDENT | LSTM])
def test_alignment_adds_the_mean_of_its_past_times_the_others_advantage(monkeypatch, network):
    plan = signals_plan(ALIGNED | network | {"algorithm.beta": 0.5})
    seen, learning = record_advantages(monkeypatch), learning_for(plan)
    learn(learning, worked_batch(plan, REWARDS, is_open=True))
    learn(learning, worked_batch(plan, REWARDS, first_tick=4))
    # The first agent's past has the means 0, 1, 1, 1/3, and then 0, 1/5, 1/3, 1/7.
    first = [1, 1 - 1 / 2, -1 - 1 / 2, -1 + 1 / 6, 1, 1 - 1 / 10, -1 - 1 / 6, -1 + 1 / 14]
    # The second's has 0, 1, 0, −1/3, and then 0, 1/5, 0, −1/7.
    second = [1, -1 + 1 / 2, -1, 1 + 1 / 6, 1, -1 + 1 / 10, -1, 1 + 1 / 14]
    assert [list(seen[agent].values()) for agent in (0, 1)] == [
        *map(pytest.approx, (first, second))
    ]


def test_the_papers_form_discounts_the_past_and_sums_over_the_others(monkeypatch):
    settings = {"algorithm.past": "discounted", "algorithm.gamma": 0.5, "algorithm.beta": 2}
    plan = signals_plan(ALIGNED | settings, players=3)
    seen = record_advantages(monkeypatch)
    rewards = [[3 * each + 7 for each in own] for own in (*REWARDS, REWARDS[1])]
    learn(learning_for(plan), worked_batch(plan, rewards))
    # γ Σ γ^(t − k) A[k] is 0, 1/4, 3/8, −1/16, and the others have 2, −2, −2, 2.
    assert list(seen[0].values()) == pytest.approx([1, 1 - 1, -1 - 1.5, -1 - 0.25], abs=1e-6)


class Jumping(Happo):
    """In its turn, a policy goes from a third for each action to 1/2, 1/4 and 1/4."""

    @torch.no_grad()
    def after_step(self):
        self.network.action_head.weight.zero_()
        self.network.action_head.bias.copy_(torch.tensor([2.0, 1, 1]).log())


@pytest.mark.parametrize(("teams", "earlier"), [(0, [0, 1, 2]), (3, [0, 0, 0])])
def test_happo_weights_advantages_by_the_ratios_of_earlier_teammates(monkeypatch, teams, earlier):
    overrides = {"algorithm.name": f"{__name__}:Jumping", "algorithm.gae_lambda": 0}
    plan = signals_plan(overrides | INDEPENDENT, players=3, teams=teams)
    seen, learning, orders = record_advantages(monkeypatch), learning_for(plan), set()
    columns = {"action": [[0], [1], [0], [2]], "log_prob": [math.log(1 / 3)] * 4}
    for update in range(4):
        seen.clear()
        learn(learning, worked_batch(plan, [[4, 4, 0, 0]] * 3, **columns), update)
        orders.add(tuple(seen))
        for own, n in zip(seen.values(), earlier, strict=True):
            assert list(own.values()) == pytest.approx([1.5**n, 0.75**n, -(1.5**n), -(0.75**n)])
    assert len(orders) > 1


@pytest.mark.parametrize("name", METHODS)
def test_workers_learn_what_one_would(name):
    plan = signals_plan(WHOLE | INDEPENDENT | LSTM | {"algorithm.name": name}, True, players=3)
    assert_alike(apart(plan), alone(plan))


@pytest.mark.parametrize("sharing", [{}, INDEPENDENT])
def test_alignment_keeps_ppos_path_and_its_compiled_loss(sharing):
    overrides = {"env": "coins"} | LSTM | sharing
    plan = plan_of(overrides | ALIGNED)
    assert plan.path == plan_of(overrides).path
    assert plan.path.values_from_acting
    assert all(each._shortcut for each in learning_for(plan).updaters.values())


def test_happo_learns_what_is_best_for_the_team_and_resumes(train):
    overrides = method_game("Dilemma") | INDEPENDENT | {"algorithm.name": "HAPPO"}
    result = train({"stop.env_steps": 1600}, None, resume=train(overrides).folder)
    assert result.return_per_capita > 1.8
    with pytest.raises(harness.InputError, match="sees more than an agent's observation"):
        harness.load_policy(result.policies["a"]).values({"a": [1, 0, 0, 0]})


def test_happo_says_that_one_policy_takes_no_turns(cli):
    status, _, errors = cli("train", "--exp", "quick.yaml", "--algo", "happo", "--dry-run")
    assert status == 0
    assert "no effect with only one" in errors
