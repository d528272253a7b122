"""The golden runs: tiny runs of about three updates that cover every way of acting and learning.

This module uses only the public interface, because `scripts/parity/same_weights.py` runs it
against other revisions. Every case states its resources, so that none depends on the
machine's size. The networks are so small that the learner uses one thread on any machine.
"""

import threading
from pathlib import Path

from ray.rllib.callbacks.callbacks import RLlibCallback

import harness

_ON_POLICY = {"env_steps_per_update": 32, "minibatch_size": 24, "learning_rate": 0.003}
_REPLAY = _ON_POLICY | {"warmup": 40, "agent_steps_per_gradient": 16, "replay_size": 150}
_EXPLORATION = {"start": 1, "end": 0.2, "over": 128}
_CONV = [{"filters": 2, "kernel": 3, "stride": 2}]

_PLAYERS = Path(__file__).parents[1] / "players"

_MAX_LAG, _LAGGED_UPDATES = 2, 5
_LAGGED = {
    "callbacks": "tests.golden.cases:FullLag",
    "resources": {"runners": 1, "envs_per_runner": 2, "learners": 1},
    "stop": {"env_steps": _LAGGED_UPDATES * _ON_POLICY["env_steps_per_update"]},
}


class FullLag(RLlibCallback):
    """Holds back each update's weights until the runner is as far ahead as it may be.

    Timing then no longer decides which weights play which rollout, so that the run repeats.
    """

    changed = threading.Condition()
    rollouts = updates = 0

    def on_algorithm_init(self, **kwargs):
        FullLag.rollouts = FullLag.updates = 0

    def on_sample_end(self, **kwargs):
        with self.changed:
            FullLag.rollouts += 1
            self.changed.notify_all()

    def on_train_result(self, **kwargs):
        FullLag.updates += 1
        due = min(FullLag.updates + _MAX_LAG, _LAGGED_UPDATES)
        with self.changed:
            assert self.changed.wait_for(lambda: FullLag.rollouts >= due, timeout=30)


def case(name="ppo", game=None, network=None, algorithm=None, **blocks):
    """Return a spec that trains the named algorithm on `Signals`, made with the args in `game`."""
    defaults = _REPLAY if name in ("dqn", "sac", "vdn", "qmix") else _ON_POLICY
    return {
        "name": "golden",
        "seed": 1,
        "env": {"factory": "tests.frozen_games:Signals", "args": game or {}},
        "network": {"hidden": [6], **(network or {})},
        "algorithm": {"name": name, **defaults, **(algorithm or {})},
        "resources": {"runners": 2, "envs_per_runner": 1, "learners": 1},
        "stop": {"env_steps": 96},
        "report": False,
        **blocks,
    }


def melting_pot(name="ppo", substrate="commons_harvest__open", env=None, **blocks):
    """Return `case` on the compiled engine, with episodes so short that several end."""
    resources = {"runners": 2, "envs_per_runner": 2, "runner_threads": True, "learners": 1}
    game = {"substrate": substrate, "players": 3, "max_length": 10, **(env or {})}
    return case(name, resources=resources, **blocks) | {"env": game}


def unity(name, player, env_steps, **blocks):
    """Return `case` on a stand-in for a Unity build."""
    resources = {"runners": 1, "envs_per_runner": 1, "learners": 1}
    spec = case(name, resources=resources, stop={"env_steps": env_steps}, **blocks)
    spec["algorithm"] |= {"env_steps_per_update": None, "agent_steps_per_update": 96}
    return spec | {"env": {"path": str(_PLAYERS / f"{player}.x86_64")}}


CASES = {
    # The entropy has hardly any gradient until the policy has moved away from the uniform one.
    "ppo": case(algorithm={"learning_rate": 0.03}),
    "ppo_continuous": case(
        game={"actions": "continuous"},
        network={"activation": "tanh", "shared_trunk": False, "action_scale": 0.5},
    ),
    "ppo_hybrid_masks": case(game={"actions": "hybrid", "senses": ["action_mask"]}),
    "ppo_uneven": case(
        game={"players": 3, "uneven": True, "actions": "branches"},
        algorithm={"env_steps_per_update": None, "agent_steps_per_update": 60, "horizon": 3},
        resources={"runners": 0, "envs_per_runner": 2, "learners": 1},
    ),
    "lstm_normalizer": case(
        game={"actions": "hybrid", "uneven": True},
        network={
            "lstm": 4,
            "sequence_length": 3,
            "normalize": True,
            "agent_id": True,
            "previous_action": True,
        },
    ),
    "conv": case(game={"senses": ["picture"]}, network={"kind": "conv", "conv": _CONV}),
    "conv_residual": case(
        game={"senses": ["picture"]},
        network={"kind": "conv", "conv": [_CONV[0] | {"residual_blocks": 1}]},
    ),
    "attention": case(
        game={"senses": ["entities"]}, network={"attention": 4, "activation": "swish"}
    ),
    # Three or more policies of one shape act together, through a path of their own.
    "independent": case(
        game={"players": 4},
        network={"normalize": True},
        policies={
            "sharing": "independent",
            "overrides": {"agent_2": {"algorithm": {"gamma": 0.8}}},
        },
        resources={"runners": 1, "envs_per_runner": 2, "learners": 1},
    ),
    "mixed_algorithms": case(
        policies={
            "sharing": "independent",
            "overrides": {"agent_1": {"algorithm": {"name": "dqn", "warmup": 20}}},
        }
    ),
    "mappo": case("mappo", game={"players": 4, "teams": 2}),
    "mappo_several_policies": case(
        "mappo", game={"players": 3, "uneven": True}, policies={"sharing": "independent"}
    ),
    "mappo_lstm": case(
        "mappo",
        game={"players": 3, "uneven": True, "actions": "continuous"},
        network={"lstm": 4, "sequence_length": 3, "normalize": True},
    ),
    "appo": case("appo", game={"actions": "hybrid"}, **_LAGGED),
    "impala": case("impala", game={"uneven": True}, **_LAGGED),
    "impala_no_lag": case("impala", algorithm={"max_lag": 0}),
    "dqn": case("dqn", game={"senses": ["action_mask"]}, algorithm={"exploration": _EXPLORATION}),
    "dqn_branches": case(
        "dqn",
        game={"actions": "branches", "players": 3, "uneven": True},
        network={"normalize": True},
        algorithm={"exploration": _EXPLORATION, "n_step": 2},
    ),
    "sac_discrete": case("sac", game={"senses": ["action_mask"]}),
    "sac_continuous": case("sac", game={"actions": "continuous"}, network={"normalize": True}),
    "sac_hybrid": case("sac", game={"actions": "hybrid", "uneven": True}, algorithm={"n_step": 2}),
    "self_play": case(
        game={"teams": 2},
        policies={"sharing": "by_team"},
        self_play={"save_every": 20, "window": 2, "team_change": 50, "sampling": "priority"},
        stop={"env_steps": 128},
    ),
    "population": case(
        game={"players": 3, "senses": ["action_mask"]},
        population={
            "mix": {"learner": 3, "veteran": 2, "random": 1, "idle": 1},
            "guests": {"veteran": {"run": "earlier"}},
        },
    ),
    "shaping": case(
        game={"players": 3},
        algorithm={"reward_scale": 0.5},
        shaping={
            "bonuses": {"scored": 0.3},
            "sharing": 0.25,
            "svo": 20,
            "inequity": {"envy": 0.2, "guilt": 0.1},
            "function": "tests.frozen_games:tax",
        },
    ),
    "schedules": case(
        algorithm={
            "learning_rate": {"start": 0.005, "end": 0.001},
            "entropy": [[0, 0.05], [32, 0.05], [96, 0]],
            "clip": {"start": 0.02, "end": 0.005, "over": 150, "unit": "agent_steps"},
        },
        shaping={"bonuses": {"scored": {"start": 1, "end": 0}}},
    ),
    "curriculum": case(
        curriculum=[
            {
                "name": "short",
                "parameters": {"length": 4},
                "shaping": {"bonuses": {"scored": 0.5}},
                "until": {"env_steps": 32},
            },
            {"name": "long", "parameters": {"length": {"uniform": [5, 9]}}, "reset": True},
        ]
    ),
    "phases": case(
        "mappo",
        phases=[
            {"name": "together", "stop": {"env_steps": 64}},
            {
                "name": "apart",
                "policies": {"sharing": "independent", "frozen": ["agent_1"]},
                "stop": {"env_steps": 32},
            },
        ],
    ),
    "poca": case("poca", game={"players": 4, "teams": 2, "uneven": True}),
    "vdn": case("vdn", game={"players": 3}, algorithm={"exploration": _EXPLORATION}),
    "qmix": case(
        "qmix",
        game={"players": 3, "uneven": True},
        network={"lstm": 4, "sequence_length": 3},
        algorithm={"exploration": _EXPLORATION, "mixer_width": 4},
    ),
    "reward_models": case(
        algorithm={
            "normalize_rewards": True,
            "intrinsic_rewards": [
                {"name": "rnd", "hidden": [4], "weight": 0.5},
                {"name": "curiosity", "hidden": [4], "weight": 0.5, "gamma": 0.9},
            ],
        }
    ),
    # As `--exp clean_up` trains.
    "kernels": melting_pot(
        substrate="clean_up",
        env={"players": 7},
        network={"agent_id": True, "normalize": True, "shared_trunk": False},
        shaping={"bonuses": {"player_cleaned": 1}},
    ),
    "kernels_lstm": melting_pot(network={"lstm": 4, "sequence_length": 3, "previous_action": True}),
    "kernels_independent": melting_pot(
        policies={"sharing": "independent"}, shaping={"svo": 20, "inequity": {"envy": 0.2}}
    ),
    "dense_mappo": melting_pot("mappo", population={"mix": {"learner": 3, "random": 1}}),
    "dense_dqn": melting_pot("dqn", algorithm={"exploration": _EXPLORATION}),
    "tiles": melting_pot(
        env={"downsample": False},
        network={"kind": "conv", "conv": [{"filters": 2, "kernel": 8, "stride": 8}, *_CONV]},
    ),
    "unity": unity("ppo", "balance", 40, network={"normalize": True}),
    "unity_poca": unity("poca", "relay", 40, network={"attention": 4}),
}


def train(spec, results_dir, overrides=None):
    """Train a case in this process and return its run folder. Its guests are trained first."""
    options = {"results_dir": results_dir, "local": True, "quiet": True}
    overrides = dict(overrides or {})
    for guest in spec.get("population", {}).get("guests", {}):
        alone = {key: value for key, value in spec.items() if key != "population"}
        earlier = harness.run(alone | {"seed": 2}, run_id=guest, **options)
        overrides[f"population.guests.{guest}.run"] = str(earlier.folder)
    return harness.run(spec, overrides=overrides, run_id="run", **options).folder
