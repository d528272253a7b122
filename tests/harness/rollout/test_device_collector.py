"""A rollout on a device equals what the CPU's loop makes of the same episodes and actions."""

import copy
import functools
from unittest import mock

import numpy as np
import pytest
import torch

from envs.errors import EnvSetupError
from envs.meltingpot.device import self_check
from envs.meltingpot.device.games import DeviceGames
from envs.seeding import episode_id, episode_seed
from harness.data.messages import Orders
from harness.metrics.counters import Counters
from harness.metrics.env_settings import env_settings_at
from harness.policy.network import PolicyNetwork
from harness.policy.tiles import TiledImages
from harness.rollout.adapters.meltingpot import MeltingPotKind
from harness.rollout.collector import Collector
from harness.rollout.device.collector import DeviceCollector
from harness.rollout.listener import Listener
from tests.support import plan_of
from tests.support.devices import needs_the_extra
from tests.support.graphs import ON_A_GPU, Launcher, Recorder, cpu_as_gpu, recording

pytestmark = needs_the_extra

SEED, GAMES, PLAYERS = 5, 8, 3
CPU = torch.device("cpu")
BASE = {
    "env": {"substrate": "commons_harvest__open", "players": PLAYERS, "max_length": 30},
    "resources": {"runners": 1, "envs_per_runner": GAMES},
    "network": {"hidden": [16], "agent_id": True},
}
MEMORY = {"network.lstm": 8, "network.sequence_length": 4, "network.previous_action": True}
MEMORY |= {"network.previous_reward": True}
SOCIAL = {"sharing": 0.3, "altruism": 0.2, "svo": 20, "inequity": {"envy": 0.7, "guilt": 0.1}}
# Its episodes end by chance, and its players have further observations.
BY_CHANCE = {
    "substrate": "clean_up",
    "players": PLAYERS,
    "components": {
        "StochasticIntervalEpisodeEnding": {
            "minimumFramesPerEpisode": 5,
            "intervalLength": 5,
            "probabilityTerminationPerInterval": 0.3,
        }
    },
}
CASES = {
    "shared": {"shaping": SOCIAL | {"bonuses": {"zap": -0.3}}},
    "independent": MEMORY
    | {"policies.sharing": "independent", "policies.overrides.player_1.shaping": SOCIAL},
    "endings": MEMORY | {"env": BY_CHANCE, "network.shared_trunk": False},
    "convolutions": {"env.downsample": False, "network": {"kind": "deepmind", "lstm": 8}},
}


def collector_for(overrides, device=CPU):
    torch.set_num_threads(1)  # As in a runner.
    plan = plan_of(BASE | overrides | ON_A_GPU)
    collector = DeviceCollector(plan, 1, SEED, device)
    networks = {name: PolicyNetwork(each).to(device) for name, each in plan.policies.items()}
    for name, network in networks.items():
        collector.add_policy(name, network)
    return collector, networks, Orders(3, env_settings_at(plan.spec, {}, Counters()))


def sequences_of(fragment):
    """Return each sequence's columns, by its episode and its player."""
    found = {}
    for index in range(len(fragment.row_counts)):
        own = fragment.select(np.array([index])).on_host()
        key = own.sequences["episode_id"].item(), own.sequences["track"].item()
        inputs = {n: v.pixels() if isinstance(v, TiledImages) else v for n, v in own.inputs.items()}
        found[key] = inputs | own.steps | own.sequences
        found[key] |= {} if own.memories is None else {"memories": own.memories}
    return found


class Imitating(Listener):
    """Has a loop's seats take the actions of some rollouts."""

    def __init__(self, loop, rollouts):
        self._seats, self._actions = loop.seats, {}
        for fragment in (each for rollout in rollouts for each in rollout.fragments.values()):
            for key, own in sequences_of(fragment).items():
                for tick, action in zip(own["tick"][:-1], own["action"], strict=False):
                    self._actions[*key, tick] = action

    def before_step(self, groups):
        seats = self._seats
        for seat in groups[0].numbers:
            key = seats.episodes[seat].id, seat % PLAYERS, seats.ticks[seat]
            groups[0].behaviour.columns["action"][seat] = self._actions[key]


def on_the_cpu(overrides, networks, rollouts):
    """Return a `Collector` whose games have the device's episodes, and take its actions."""
    plan = plan_of(BASE | overrides)
    collector = Collector(plan, 1, SEED, lambda loop: [Imitating(loop, rollouts)])
    casting, new_episode = collector.loop.casting, collector.loop.casting.new_episode

    def numbered_alike(game):
        number, episode = game + GAMES * casting.counts[game], new_episode(game)
        episode.id, episode.seed = episode_id(SEED, number), episode_seed(SEED, number)
        return episode

    casting.new_episode = numbered_alike
    for name, network in networks.items():
        collector.add_policy(name, copy.deepcopy(network))
    return collector


@pytest.mark.parametrize("case", CASES)
def test_its_fragments_and_records_are_those_of_the_cpus_loop(case):
    # In the first rollout a game ends twice. In the others, not all games take equally many steps.
    sizes = [GAMES * 40, GAMES * 9 + 3, 5, GAMES * 20]
    with cpu_as_gpu(), recording():
        collector, networks, orders = collector_for(CASES[case])
        replays = Recorder.replays
        rollouts = [collector.collect(orders, size) for size in sizes]
    assert not collector.notes
    assert Recorder.replays - replays == 70 * (1 + len(networks))
    reference, columns = on_the_cpu(CASES[case], networks, rollouts), []
    for found, size in zip(rollouts, sizes, strict=True):
        expected = reference.collect(orders, size)
        assert (found.env_steps, found.agent_steps) == (size, expected.agent_steps)
        assert len(found.episodes) == len(expected.episodes)
        for ours, theirs in zip(found.episodes, expected.episodes, strict=True):
            for name, agent in theirs["agents"].items():
                agent["shaped_return"] = pytest.approx(agent["shaped_return"])
                assert ours["agents"][name] == agent
            assert ours == theirs
        assert found.fragments.keys() == expected.fragments.keys()
        for name, fragment in found.fragments.items():
            assert not any(isinstance(each, np.ndarray) for each in fragment.inputs.values())
            ours, theirs = sequences_of(fragment), sequences_of(expected.fragments[name])
            assert ours.keys() == theirs.keys()
            for key, own in theirs.items():
                assert ours[key].keys() == own.keys()
                for column, values in own.items():
                    assert ours[key][column].dtype == values.dtype, column
                    np.testing.assert_allclose(ours[key][column], values, 1e-4, 1e-5, True, column)
            columns += theirs.values()
    assert sum(len(each.episodes) for each in rollouts) > GAMES
    assert any(own["terminated" if case == "endings" else "reward"].any() for own in columns)


@pytest.mark.parametrize("exploration", [None, 0.0, 0.4])
def test_actions_have_the_chances_that_the_policy_gives_them(exploration):
    with cpu_as_gpu():
        name = "ppo" if exploration is None else "dqn"
        collector, networks, orders = collector_for({"algorithm.name": name})
        head = networks["shared"].action_head
        head.weight.data.zero_()
        head.bias.data = torch.linspace(0, 2, 8)
        orders.exploration["shared"] = exploration or 0
        fragment = collector.collect(orders, GAMES * 150).fragments["shared"]
    chances = head.bias.detach().softmax(0).numpy()
    if exploration is not None:
        chances = exploration / 8 + (1 - exploration) * (np.arange(8) == 7)
        assert isinstance(fragment.steps["action"], np.ndarray)
    actions = fragment.on_host().steps["action"][fragment.is_decision(), 0].astype(int)
    np.testing.assert_allclose(np.bincount(actions, minlength=8) / len(actions), chances, atol=0.03)


def test_each_seat_is_played_and_counted_as_its_episodes_record_says():
    mix = {"population.mix": {"learner": 0.5, "idle": 0.5}, "algorithm.name": "mappo"}
    with cpu_as_gpu():
        collector, _, orders = collector_for(mix)
        rollouts = [collector.collect(orders, GAMES * 20) for _ in range(6)]
    actions, is_guest = {}, {}
    for rollout in rollouts:
        ours, (guests,) = rollout.fragments["shared"], rollout.critic_only["shared"]
        assert rollout.agent_steps == {"shared": ours.agent_steps, "idle": guests.agent_steps}
        assert ours.agent_steps + guests.agent_steps == GAMES * 20 * PLAYERS
        for fragment in (ours, guests):
            for key, own in sequences_of(fragment).items():
                actions.setdefault(key, []).extend(own["action"][:-1, 0])
                assert is_guest.setdefault(key, fragment is guests) == (fragment is guests)
    records = [each for rollout in rollouts for each in rollout.episodes]
    for record in records:
        for player, agent in enumerate(record["agents"].values()):
            own = actions[record["id"], player]
            assert (len(own), any(own)) == (30, agent["policy"] == "shared")
            assert is_guest[record["id"], player] == ("guest" in agent)
    assert len({tuple(a["policy"] for a in each["agents"].values()) for each in records}) > 3


def test_a_rollout_that_must_pause_ends_with_the_steps_so_far():
    with cpu_as_gpu():
        collector, _, orders = collector_for({})
        pauses = functools.partial(next, iter([False, False, True, True]))
        assert collector.collect(orders, 800, pauses).fragments["shared"].agent_steps == 48
        assert collector.collect(orders, 800, pauses).env_steps == 0


def test_a_card_is_held_to_the_cpu_before_training_plays_on_it(monkeypatch, tmp_path):
    monkeypatch.setattr("envs.cuda.launching.Gpu", lambda name: Launcher())
    monkeypatch.setattr("envs.meltingpot.device.games.fitted", lambda world, _: world)
    monkeypatch.setattr(self_check, "cache_root", lambda: tmp_path)
    monkeypatch.setattr(self_check, "GAMES", 1)
    monkeypatch.setattr(self_check, "first_difference", lambda *_: "a pixel differs")
    with pytest.raises(EnvSetupError, match="a pixel differs"):
        collector_for({})


@pytest.mark.parametrize("case", CASES)
def test_no_step_reads_a_value(case):
    """Tensors on the meta device have only shapes, so whatever would wait for a GPU raises."""
    meta = torch.device("meta")
    launcher = mock.Mock(device=meta)

    def make_games(kind, count, device):
        return DeviceGames(kind._substrate(), count, launcher, stacks=4)

    mix = {"population.mix": {"learner": 0.5, "random": 0.5}}
    with (
        cpu_as_gpu(),
        mock.patch.object(MeltingPotKind, "make_device_games", make_games),
        mock.patch.object(DeviceGames, "check"),
    ):
        collector, _, orders = collector_for(CASES[case] | mix, meta)
        collector.connect(orders)
    collector._begin_rollout(2, orders)
    for games in (GAMES, 3):
        collector.play.step(games, None)
    columns = [*collector.play.rows.values(), *collector.play.by_step.values()]
    assert {each.device for each in columns} == {meta}
    assert {len(each) for each in collector.play.rows.values()} == {4 * GAMES * PLAYERS}
