"""What the runner records, and the advantages that the learner draws from it."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner

from harness.algorithms.common import returns
from harness.algorithms.common.minibatches import OnPolicyData, unit_count
from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.ppo import Ppo
from harness.algorithms.step_source import StepSource
from harness.data import trajectories
from harness.data.messages import Rollout
from harness.policy.forward import OnnxForward
from harness.training.rllib.rl_module import module_of, no_policies
from harness.training.rounds import episodes_in_order
from tests.games import Scripted, Unbuffered
from tests.support import game
from tests.support.rollouts import start_runner

CPU = LearnerInfo(torch.device("cpu"))


def as_rllib_batch(minibatch):
    batch = {
        Columns.OBS: minibatch.observations,
        Columns.STATE_IN: minibatch.rnn_state,
        Columns.ACTIONS: minibatch.actions,
        Columns.ACTION_LOGP: minibatch.log_probs,
        Columns.ADVANTAGES: minibatch.advantages,
        Columns.VALUE_TARGETS: minibatch.value_targets,
        Columns.LOSS_MASK: minibatch.weights > 0,
    }
    return {key: column for key, column in batch.items() if column is not None}


def test_advantages_by_hand():
    # γ = 0.5, λ = 0.5. Two decisions that end in termination, then two that are cut short.
    rewards = torch.tensor([1.0, 2, 0, 1, 2, 0])
    values = torch.tensor([4.0, 2, 8, 4, 2, 8])
    gains, targets = returns.gae(
        rewards, values, np.array([2, 2]), np.array([True, False]), gamma=0.5, gae_lambda=0.5
    )
    # Errors: 1 + 1 − 4 = −2 and 2 + 0 − 2 = 0; then −2 and 2 + 4 − 2 = 4.
    assert gains[[0, 1, 3, 4]].tolist() == [-2, 0, -2 + 0.25 * 4, 4]
    assert targets[[0, 1, 3, 4]].tolist() == [2, 2, 3, 6]


def test_a_horizon_cuts_each_sequence_from_its_own_start():
    lengths, ended = np.array([3, 5]), np.array([True, True])
    rewards = torch.tensor([1.0, 1, 1, 0, 1, 1, 1, 1, 1, 0])
    gains, _ = returns.gae(rewards, torch.zeros(10), lengths, ended, 1, 1, horizon=2)
    assert gains.tolist() == [2, 1, 1, 0, 2, 1, 2, 1, 1, 0]


@pytest.mark.parametrize("network", [{}, {"kind": "lstm", "lstm": 4, "sequence_length": 4}])
def test_the_loss_equals_rllibs(network):
    settings = {"network": network, "algorithm.value_weight": 0.7}
    runner = start_runner(game("Scripted") | settings)
    module = module_of(runner.networks["shared"])
    ppo = Ppo(runner.plan.spec.algorithm, {"shared": module.network}, CPU)
    data = ppo.prepare_batch(trajectories.TrainBatch(runner.roll_out(21).fragments))
    (minibatch,) = data.minibatches(data.shuffled_parts(1, 1, np.random.default_rng(0)))
    batch = as_rllib_batch(minibatch)
    torch.nn.init.normal_(module.network.action_head.weight)
    outputs = module.forward_train(batch)
    # Put ratios below, within and above the clip, whatever weights were drawn.
    now = module.action_dist_cls(outputs[Columns.ACTION_DIST_INPUTS]).logp(minibatch.actions)
    minibatch.log_probs.copy_(now.detach() + torch.linspace(-0.5, 0.5, now.numel()).view_as(now))
    loss, _ = ppo.loss(minibatch, {"clip": 0.1, "entropy": 0.3})
    changes = (minibatch.new_log_probs - minibatch.log_probs).expm1().abs()
    assert 0 < (changes > 0.1).float() @ minibatch.weights < 1

    config = PPOConfig().training(
        clip_param=0.1, vf_loss_coeff=0.7, entropy_coeff=0.3, vf_clip_param=1e9, use_kl_loss=False
    )
    modules = no_policies().build()
    modules.add_module("shared", module)
    stock = config.multi_agent(policies={"shared"}).learner_class(config=config, module=modules)
    stock.build()
    batch[Columns.ACTION_DIST_INPUTS] = outputs[Columns.ACTION_DIST_INPUTS]  # For a KL that is off.
    theirs = stock.compute_losses(fwd_out={"shared": outputs}, batch={"shared": batch})["shared"]
    assert loss.item() == pytest.approx(theirs.item(), rel=1e-5)


@settings(max_examples=25)
@given(st.integers(0, 99), st.lists(st.integers(1, 12), min_size=1, max_size=6), st.booleans())
def test_every_decision_arrives_once_with_its_reward_and_next_observation(seed, quotas, shared):
    sharing = {"policies.sharing": "shared" if shared else "independent"}
    runner = start_runner(game("Scripted", seed=seed) | sharing)
    quotas = [*quotas, -sum(quotas) % 7 + 7]  # to the end of an episode
    recorded, version_at = [], [v for v, quota in enumerate(quotas) for _ in range(quota)]
    for version, quota in enumerate(quotas):
        for part in runner.roll_out(quota, version).fragments.values():
            seen = part.inputs["observation"].astype(int).tolist()
            is_final = (
                np.repeat(part.sequences["terminated"], part.row_counts) & ~part.is_decision()
            )
            assert [row[0] for row in seen] == np.repeat(
                part.sequences["agent"], part.row_counts
            ).tolist()
            assert [row[2] for row in seen] == part.steps["tick"].tolist()
            for row in np.flatnonzero(part.is_decision()):
                reward, acted_with = part.steps["reward"][row], part.steps["weight_version"][row]
                recorded.append((seen[row], seen[row + 1], reward, is_final[row + 1], acted_with))

    expected = []
    for episode in range(sum(quotas) // 7):
        for agent, (first, every, last, for_good) in enumerate(Scripted(seed).script(episode)):
            for tick in range(first, last, every):
                then = min(tick + every, last)
                reward = sum(Scripted.reward(agent, paid) for paid in range(tick + 1, then + 1))
                seen = [agent, episode, tick], [agent, episode, then]
                expected.append(
                    (*seen, reward, for_good and then == last, version_at[7 * episode + tick])
                )
    assert sorted(recorded) == sorted(expected)


@pytest.mark.parametrize("shared_trunk", [True, False])
@pytest.mark.parametrize("length", [1, 2, 3, 32])
def test_the_learner_replays_the_lstm_exactly_as_it_acted(shared_trunk, length):
    network = {"kind": "lstm", "lstm": 8, "sequence_length": length, "shared_trunk": shared_trunk}
    network |= {"previous_action": True, "agent_id": True}
    overrides = game("Scripted", length=11) | {"network": network, "resources.envs_per_runner": 2}
    runner = start_runner(overrides)
    module = module_of(runner.networks["shared"])
    torch.nn.init.normal_(module.network.action_head.weight)
    whole = trajectories.join([runner.roll_out(quota).fragments["shared"] for quota in (9, 14, 21)])
    replayed = 0
    for shard in map(whole.select, np.array_split(np.arange(len(whole.row_counts)), 3)):
        data = OnPolicyData(
            StepSource(shard, module.network.description, CPU),
            module.network,
            runner.plan.spec.algorithm,
        )
        parts = data.shuffled_parts(unit_count(shard), 1, np.random.default_rng(0))
        for minibatch in data.minibatches(parts):
            batch = as_rllib_batch(minibatch)
            mask, logits = (
                batch[Columns.LOSS_MASK],
                module.forward_train(batch)[Columns.ACTION_DIST_INPUTS],
            )
            assert mask.any()
            now = module.action_dist_cls(logits).logp(batch[Columns.ACTIONS])
            assert torch.allclose(now[mask], batch[Columns.ACTION_LOGP][mask], atol=1e-5)
            replayed += int(mask.sum())
    assert replayed == whole.agent_steps


def test_one_forward_pass_per_policy_per_step(monkeypatch):
    mapping = {"policies.sharing": {"a0": "one", "*": "rest"}, "resources.envs_per_runner": 4}
    runner = start_runner(game("Scripted", regular=True) | mapping)
    batch_sizes = []
    forward = OnnxForward.__call__

    def counting(self, inputs):
        batch_sizes.append(len(inputs["observation"]))
        return forward(self, inputs)

    monkeypatch.setattr(OnnxForward, "__call__", counting)
    runner.roll_out(4 * 5)
    assert batch_sizes == [4, 8] * 5


def test_episodes_are_stamped_as_if_runners_took_turns():
    def rollout(env_steps, ends):
        return Rollout(env_steps, 0, {}, [{"env_steps": end} for end in ends], {})

    records = episodes_in_order([rollout(4, [1, 4]), rollout(2, [1, 2])], env_steps_before=100)
    assert [record["env_steps"] for record in records] == [101, 102, 104, 106]


class StockModule(TorchRLModule, ValueFunctionAPI):
    """Our critic, behind stock RLlib's interface."""

    def setup(self):
        self.ours = self.model_config["ours"]

    def _forward(self, batch, **kwargs):
        return {Columns.ACTION_DIST_INPUTS: torch.zeros(len(batch[Columns.OBS]), 3)}

    def compute_values(self, batch, embeddings=None):
        return self.ours.compute_values({Columns.OBS: {"observation": batch[Columns.OBS]}})


@pytest.mark.parametrize("seed", range(4))
def test_advantages_equal_those_of_rllibs_stock_path(seed):
    """Over fragments of 5 and episodes of 7, which end in both ways."""
    args = {"seed": seed, "regular": True, "agents": 1 + seed % 2 * 2}
    runner = start_runner(
        game("Scripted", **args) | {"algorithm.gamma": 0.9, "algorithm.gae_lambda": 0.8}
    )
    module, env = module_of(runner.networks["shared"]), Unbuffered(**args)
    spaces = env.observation_spaces["a0"], env.action_spaces["a0"]
    stock_spec = RLModuleSpec(StockModule, *spaces, model_config={"ours": module})
    config = (
        PPOConfig()
        .environment(StockGame, env_config=args, disable_env_checking=True)
        .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        .rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs={"shared": stock_spec}))
        .training(gamma=0.9, lambda_=0.8)
    )
    stock_runner = MultiAgentEnvRunner(config)
    stock_learner = config.build_learner(spaces=stock_runner.get_spaces())
    outcomes = set()
    for _ in range(10):
        ours = runner.roll_out(5).fragments["shared"]
        data = OnPolicyData(
            StepSource(ours, module.network.description, CPU),
            module.network,
            runner.plan.spec.algorithm,
        )
        theirs = stock_learner._learner_connector(
            rl_module=stock_learner.module,
            batch={},
            episodes=stock_runner.sample(num_timesteps=5),
            shared_data={},
        )["shared"]
        real = theirs[Columns.LOSS_MASK].numpy()
        our_rows = _ordered(ours.inputs["observation"], ours.is_decision())
        their_rows = _ordered(theirs[Columns.OBS].numpy(), real)
        assert (
            ours.inputs["observation"][our_rows] == theirs[Columns.OBS].numpy()[their_rows]
        ).all()
        assert np.allclose(
            data.value_targets[our_rows], theirs[Columns.VALUE_TARGETS][their_rows], atol=1e-4
        )
        # RLlib hands its advantages over already standardised.
        gains = (
            data.advantages[our_rows].numpy(),
            np.asarray(theirs[Columns.ADVANTAGES])[their_rows],
        )
        assert np.allclose(*[(gain - gain.mean()) / gain.std() for gain in gains], atol=1e-3)
        at_the_end = ours.steps["tick"][~ours.is_decision()] == 7
        outcomes |= set(ours.sequences["terminated"][at_the_end].tolist())
    assert outcomes == {True, False}


class StockGame(Unbuffered):
    def __init__(self, config):
        super().__init__(**config)


def _ordered(observations, mask):
    return sorted(np.flatnonzero(mask), key=lambda row: observations[row].tolist())


def test_a_runner_builds_ahead_the_episodes_that_its_games_play_next():
    coins = {"substrate": "coins", "engine": "lua"}
    runner = start_runner({"env": coins, "resources.envs_per_runner": 2})
    runner.roll_out(10)
    games = runner.collector.loop.adapter.games
    for count in (1, 2, 2):
        runner.collector.build_ahead()
        built = {game: episode for game, (_, episode) in games._built_ahead.items()}
        assert len(built) == count
    runner.collector.loop.abandon()
    runner.roll_out(10)
    assert games.episodes == built
