"""Games that step together into arrays, held equal to the same games played one by one."""

import dataclasses

import numpy as np
import pytest
import torch

from envs.games import WAIT, Games
from envs.meltingpot.compiled.games import CompiledGames
from envs.meltingpot.substrate import Substrate
from harness.data import trajectories
from harness.data.messages import OpponentPool
from harness.metrics.env_settings import EnvSettings, ShapingWeights
from harness.policy.network import arrays_of
from harness.policy.tiles import TiledImages
from harness.rollout.adapters.kind import kind_of
from tests.frozen_games import Signals
from tests.support import plan_of
from tests.support.rollouts import Runner

COINS = {"env": {"substrate": "coins"}}
HARVEST = {"env": {"substrate": "commons_harvest__open", "roles": ["default"] * 3}}
SHAPED = ShapingWeights(sharing=0.3, svo=20, envy=0.5, guilt=0.1, memory=0.9)
CASES = {
    "shared": COINS,
    "lua": {"env": {"substrate": "coins", "engine": "lua"}},
    "independent": HARVEST | {"policies.sharing": "independent"},
    "lstm": COINS
    | {"network": {"kind": "lstm", "lstm": 4, "sequence_length": 7, "previous_action": True}},
    "mappo": HARVEST | {"algorithm.name": "mappo", "network.agent_id": True},
    "dqn": COINS | {"algorithm.name": "dqn"},
    "population": HARVEST | {"population.mix": {"learner": 2, "random": 1, "idle": 1}},
    "function": HARVEST | {"shaping.function": f"{__name__}:pay_for_being_ready"},
}


def pay_for_being_ready(rewards, observations, infos):
    return {
        agent: reward + float(observations[agent]["READY_TO_SHOOT"].item())
        for agent, reward in rewards.items()
    }


@pytest.fixture(autouse=True)
def short_episodes(monkeypatch):
    draw = Substrate._draw_settings

    def draw_short(self, seed):
        settings, is_random = draw(self, seed)
        return {**settings, "maxEpisodeLengthFrames": 60}, is_random

    monkeypatch.setattr(Substrate, "_draw_settings", draw_short)


def on_path(plan, **path):
    return dataclasses.replace(plan, path=dataclasses.replace(plan.path, **path))


def play(plan, quotas, settings=None, with_pool=False):
    """Return one rollout for each quota, from networks that depend on nothing but the plan."""
    torch.manual_seed(0)
    runner = Runner(plan)
    for network in runner.networks.values():
        torch.nn.init.normal_(network.action_head.weight, std=0.3)
    weights = {name: arrays_of(network) for name, network in runner.networks.items()}
    pool = None
    if with_pool:
        snapshots = {name: {5: {k: v / 2 for k, v in own.items()}} for name, own in weights.items()}
        pool = OpponentPool(0, {name: {None: 0.5, 5: 0.5} for name in weights}, snapshots)
    return [runner.roll_out(n, version, pool, settings) for version, n in enumerate(quotas)]


def in_order(fragment):
    """Return a fragment's columns, with its sequences in one order for both ways of playing."""
    sequences = fragment.sequences
    fragment = fragment.select(np.lexsort((sequences["track"], sequences["episode_id"])))
    decisions = fragment.is_decision()
    # Of a bootstrap row, only the inputs and the tick mean anything.
    steps = {k: v if k == "tick" else v[decisions] for k, v in fragment.steps.items()}
    steps.pop("value", None)
    inputs = {
        name: column.pixels() if isinstance(column, TiledImages) else column
        for name, column in fragment.inputs.items()
    }
    memories = {} if fragment.memories is None else {"memories": fragment.memories}
    return inputs | steps | fragment.sequences | memories


def assert_same_rollouts(overrides, quotas=(100, 71, 150), **options):
    """Check that both ways of playing give the same rollouts, and return those of the arrays."""
    plan = plan_of(overrides | {"resources.envs_per_runner": 3})
    assert plan.path.arrays
    one_by_one = play(on_path(plan, arrays=False, tiles=False), quotas, **options)
    together = play(plan, quotas, **options)
    for expected, found in zip(one_by_one, together, strict=True):
        assert (found.env_steps, found.agent_steps) == (expected.env_steps, expected.agent_steps)
        assert found.fragments.keys() == expected.fragments.keys()
        for policy, fragment in expected.fragments.items():
            theirs, ours = in_order(fragment), in_order(found.fragments[policy])
            assert ours.keys() == theirs.keys()
            for name, column in theirs.items():
                assert ours[name].dtype == column.dtype, name
                np.testing.assert_allclose(ours[name], column, 1e-5, 1e-5, err_msg=name)
        assert rounded(found.episodes) == rounded(expected.episodes)
    assert sum(len(rollout.episodes) for rollout in together) >= 3
    return together


def rounded(value):
    if isinstance(value, dict):
        return {key: rounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(rounded, value))
    return round(value, 6) if isinstance(value, float) else value


@pytest.mark.parametrize("name", CASES)
def test_both_give_the_same_rollouts(name):
    assert_same_rollouts(CASES[name])


def test_both_shape_rewards_alike():
    shaping = dataclasses.replace(SHAPED, bonuses={"zap": 2.0})
    settings = EnvSettings(shaping, {"player_1": ShapingWeights(svo=-45)}, shapes_every_step=True)
    rollouts = assert_same_rollouts(CASES["independent"], settings=settings)
    rewards = np.concatenate([each.fragments["player_0"].steps["reward"] for each in rollouts])
    assert len(set(rewards.tolist())) > 20


def test_both_meet_the_same_opponents_in_self_play():
    teams = {"policies.sharing": "independent", "self_play.swap_every": 0}
    rollouts = assert_same_rollouts(COINS | teams, with_pool=True)
    learned = sum(f.agent_steps for each in rollouts for f in each.fragments.values())
    assert learned == 100 + 71 + 150


def test_tiles_stand_for_the_pixels_of_a_single_game():
    convolutions = [{"filters": 2, "kernel": 8, "stride": 8}]
    full = {
        "env": {"substrate": "coins", "downsample": False},
        "network": {"kind": "conv", "conv": convolutions},
    }
    rollouts = assert_same_rollouts(full, quotas=(100, 90))
    assert isinstance(rollouts[0].fragments["shared"].inputs["observation/RGB"], TiledImages)


class SignalsGames(Games):
    """`Signals` as a batch. Melting Pot has no masks to test with."""

    max_steps = 10**6
    description = None

    def __init__(self, game, count):
        self._envs = [Signals(**game.env.args) for _ in range(count)]
        self._seen = [None] * count
        self._agents = list(game.agents)
        self.is_running = np.zeros(count, bool)
        self.steps = np.zeros(count, int)
        self.rewards = np.zeros((count, len(self._agents)))
        self.event_counts = np.zeros((*self.rewards.shape, len(game.event_names)), int)

    def start(self, games, seeds):
        for game, seed in zip(games, seeds, strict=True):
            self._seen[game], _ = self._envs[game].reset(seed=seed)
            self.is_running[game], self.steps[game] = True, 0

    def advance(self, actions):
        for game, row in enumerate(actions):
            if row[0] == WAIT:
                continue
            chosen = dict(zip(self._agents, row, strict=True))
            self._seen[game], _, ended, cut, _ = self._envs[game].step(chosen)
            self.is_running[game] = not (ended["__all__"] or cut["__all__"])
            self.steps[game] += 1

    def observations(self, games):
        seen = self._seen[games]
        keys = seen[0][self._agents[0]]
        return {k: np.float32([[game[a][k] for a in self._agents] for game in seen]) for k in keys}


def test_arrays_obey_masks(monkeypatch):
    env = {"factory": "tests.frozen_games:Signals", "args": {"senses": ["action_mask"]}}
    plan = plan_of({"env": env, "resources.envs_per_runner": 3})
    kind = type(kind_of(plan.spec.env))
    monkeypatch.setattr(kind, "make_games", lambda _, game, count: SignalsGames(game, count))
    fragment = trajectories.join(
        [r.fragments["shared"] for r in play(on_path(plan, arrays=True), [300])]
    )
    decisions = fragment.is_decision()
    masks = fragment.inputs["observation/action_mask"][decisions]
    assert not masks.all()
    assert np.take_along_axis(masks, fragment.steps["action"][decisions].astype(int), 1).all()


def test_the_values_from_acting_are_the_critics():
    plan = plan_of(COINS | {"resources.envs_per_runner": 3})
    (rollout,) = play(plan, [200])
    torch.manual_seed(0)
    network = Runner(plan).networks["shared"]
    fragment = rollout.fragments["shared"]
    _, features, _ = network({k: torch.tensor(v) for k, v in fragment.inputs.items()}, None)
    expected = network.value_head(features)[:, 0].detach().numpy()
    assert expected.std() > 0
    np.testing.assert_allclose(fragment.steps["value"], expected, atol=1e-5)


def test_many_games_end_their_episodes_at_different_times_and_log_only_whole_ones():
    plan = dataclasses.replace(
        plan_of(COINS | {"resources.envs_per_runner": 12}), episode_length=60
    )
    episodes = play(plan, [12 * 119])[0].episodes
    assert [episode["length"] for episode in episodes] == [60] * 12
    assert np.diff([episode["env_steps"] for episode in episodes]).min() >= 12 * 4
    assert len({episode["id"] for episode in episodes}) == 12


def test_a_crash_of_the_simulator_is_one_fault_and_play_goes_on(monkeypatch):
    runner = Runner(plan_of(COINS | {"resources.envs_per_runner": 3}))
    runner.roll_out(30)
    with monkeypatch.context() as patch:
        patch.setattr(CompiledGames, "advance", lambda *_: 1 / 0)
        assert runner.attempt(30) is None
    assert "ZeroDivisionError" in runner.collector.faults.pop().cause
    assert runner.roll_out(30).fragments["shared"].agent_steps == 60
