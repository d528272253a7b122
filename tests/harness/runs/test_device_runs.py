"""Whole runs whose games are on the device: on a CPU in a GPU's place, and on any real one."""

import contextlib
import itertools

import pytest
import torch
from ray.rllib.callbacks.callbacks import RLlibCallback

import harness
from envs.errors import EnvSetupError
from harness.methods import Ppo
from harness.rollout.adapters.meltingpot import MeltingPotKind
from harness.rollout.device.play import Play
from harness.training.optimization import Updater
from tests.harness.runs.test_exact_resume import BASE as ON_THE_CPU
from tests.harness.runs.test_exact_resume import (
    CELLS_AND_MIN_GRU,
    MATRIX,
    MEMORY,
    WEAK_PARTNERS,
    assert_same,
    interrupted,
)
from tests.support import lines, same_arrays, summary, weights
from tests.support.devices import needs_cuda, needs_the_extra
from tests.support.graphs import ON_A_GPU, Recorder, cpu_as_gpu, recording

pytestmark = needs_the_extra

SCHEDULES = {
    "algorithm.learning_rate": {"start": 0.01, "end": 0.001},
    "algorithm.entropy": {"start": 0.1, "end": 0},
    "algorithm.clip": {"start": 0.2, "end": 0.01},
    "shaping.bonuses.zap": {"start": 1, "end": 0},
}
CASES = {
    "ppo": SCHEDULES | {"algorithm.intrinsic_rewards": {"name": "rnd", "gamma": 0.5}},
    "lasting": {
        "algorithm.learning_rate": SCHEDULES["algorithm.learning_rate"],
        "algorithm.optimizer": "muon",
        "algorithm.normalize_rewards": True,
        "algorithm.intrinsic_rewards": "rare_colours",
        "network.hidden": [32],
    },
    "memory": MEMORY | {"shaping.inequity": {"envy": 1}, "network.normalize": True},
    "mappo": {"algorithm.name": "mappo", "population.mix": {"learner": 0.7, "random": 0.3}},
    "weak partners and muon": WEAK_PARTNERS,
    "poca": {"algorithm.name": "poca", "policies.pool": 2},
    "self-play": {
        "env": {"substrate": MATRIX, "max_length": 40},
        "self_play": {"save_every": 100, "window": 2, "team_change": 200, "latest": 0.2},
    },
    "convolutions": {
        "network": {"kind": "conv", "conv": [{"filters": 2, "kernel": 3, "stride": 2}]}
    },
    "tiles": {
        "env.downsample": False,
        "network": {"kind": "deepmind", "lstm": 8, "sequence_length": 8},
    },
    "cells and min_gru": CELLS_AND_MIN_GRU,
    "happo": {"algorithm.name": "happo", "policies.sharing": "independent"},
    "dqn": {"algorithm.name": "dqn", "algorithm.warmup": 200},
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[needs_cuda, pytest.mark.system])])
def gpu(request):
    with cpu_as_gpu() if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


@pytest.fixture
def stand_in(monkeypatch):
    with cpu_as_gpu():
        yield
        monkeypatch.undo()  # First, as tests patch over the stand-in.


@pytest.mark.parametrize("case", CASES)
def test_a_seed_repeats_a_run_however_often_it_is_resumed(gpu, train, monkeypatch, capsys, case):
    settings = CASES[case] | ON_A_GPU
    if gpu == "cuda" and case in ("lasting", "memory", "tiles"):
        settings |= {"algorithm.precision": "bfloat16"}
    whole = train(settings, ON_THE_CPU, run_id="whole").folder
    assert_same(whole, interrupted(train, monkeypatch, settings, at=(3,)))
    assert summary(whole)["env_steps"] == 780
    output = capsys.readouterr().out
    assert "The games go on where they were" in output
    assert case == "poca" or "without a CUDA graph" not in output


def test_so_does_a_run_of_two_workers(stand_in, train, monkeypatch):
    settings = ON_A_GPU | {"resources.gpus": 2, "policies.pool": 6, "algorithm.minibatch_size": 32}
    whole = train(settings, ON_THE_CPU, run_id="whole").folder
    assert_same(whole, interrupted(train, monkeypatch, settings, at=(3,)))


class Logging(Ppo):
    """Its term has a weight that changes between updates."""

    def prepare_batch(self, batch):
        self.state["updates"] = self.state.get("updates", 0) + 1
        return super().prepare_batch(batch)

    def loss_terms(self, minibatch, outputs, schedules):
        self.log("size", outputs.logits.abs())
        minibatch.advantages *= 2
        own = {"calm": self.state["updates"] * outputs.values.square()}
        return super().loss_terms(minibatch, outputs, schedules) | own


class Counting(Ppo):
    def after_step(self):
        self.state["steps"] = self.state.get("steps", 0) + 1

    def loss_weights(self, schedules):
        return {"value_loss": float(self.state.get("steps", 0) % 9 > 4)}


class Looking(Ppo):
    def loss_terms(self, minibatch, outputs, schedules):
        own = {"late": outputs.values * minibatch.steps.ticks / 100}
        return super().loss_terms(minibatch, outputs, schedules) | own


def counted_in_a_closure():
    calls = itertools.count()
    return lambda: float(next(calls) % 9 > 4)


class Hiding(Ppo):
    """No look at its attributes shows its count, and the first steps all have one weight."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.weight = counted_in_a_closure()

    def loss_weights(self, schedules):
        return {"value_loss": self.weight()}


class Hooking(RLlibCallback):
    """It hides a count in the networks' forward passes."""

    def on_algorithm_init(self, *, algorithm, **others):
        weight = counted_in_a_closure()
        head = algorithm.env_runner_group.local_env_runner.module["shared"].network.action_head
        head.register_forward_hook(lambda layer, given, logits: logits * (1 + 9 * weight()))


VOUCHED = {"resources.cuda_graphs": True}


def learned(folder):
    """Return the numbers that learning has logged. A mean's last digits depend on alignment."""
    tables = [line["policies"]["shared"].items() for line in lines(folder, "metrics.jsonl")]
    return {(i, n): v for i, own in enumerate(tables) for n, v in own if isinstance(v, float)}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        *((CASES[case], None) for case in ("ppo", "lasting", "memory", "mappo", "tiles")),
        (VOUCHED | {"algorithm.name": f"{__name__}:Logging"}, None),
        ({"network": {"encoder": "harness.recipes.coins:OwnColour"}}, None),
        (VOUCHED | {"algorithm.name": f"{__name__}:Counting"}, "it changes Python objects"),
        (VOUCHED | {"algorithm.name": f"{__name__}:Looking"}, "it reads minibatch.steps"),
    ],
)
def test_graphs_change_no_bit_of_a_run(stand_in, train, capsys, monkeypatch, settings, words):
    settings = settings | ON_A_GPU | {"stop.env_steps": 390}
    with recording():
        before = Recorder.replays
        graphed = train(settings, ON_THE_CPU, run_id="graphed").folder
        replays = Recorder.replays - before
        said = [line for line in capsys.readouterr().out.splitlines() if "CUDA graph" in line]
        monkeypatch.setattr(Recorder, "capture", None)  # Every capture fails.
        eager = train(settings, ON_THE_CPU, run_id="eager").folder
    assert "step runs without a CUDA graph, because capturing it" in capsys.readouterr().out
    assert same_arrays(weights(graphed), weights(eager))
    assert learned(graphed) == pytest.approx(learned(eager), rel=1e-5, abs=1e-7)
    assert [str(words) in line for line in said] == [True] * bool(words), said
    # Acting and the games have at most 3 × 17 steps each. The others are gradient steps.
    assert (replays > 102) == (words is None)


@pytest.mark.parametrize(
    "settings", [{"algorithm.name": f"{__name__}:Hiding"}, {"callbacks": f"{__name__}:Hooking"}]
)
def test_a_count_that_users_code_hides_goes_on_as_without_graphs(stand_in, train, settings):
    settings = settings | ON_A_GPU | {"stop.env_steps": 260}
    found = []
    with recording():
        for graphs in ({"resources.cuda_graphs": False}, {}):
            before = Recorder.replays
            found.append(weights(train(settings | graphs, ON_THE_CPU).folder))
            assert (Recorder.replays > before) == (not graphs)  # The games' step is still one.
    assert same_arrays(*found)


SHORT = {"algorithm.epochs": 1, "algorithm.minibatch_size": 10_000}


@pytest.mark.parametrize(
    ("changing", "settings", "graphs"),
    [("learning_rate", {}, 1), ("learning_rate", SHORT, 1), ("entropy", SHORT, 0)],
)
def test_built_in_ppo_captures_only_a_step_that_it_will_replay(
    stand_in, train, monkeypatch, changing, settings, graphs
):
    captures, capture = [], Recorder.capture
    monkeypatch.setattr(Recorder, "capture", lambda *given: captures.append(1) or capture(*given))
    schedule = {f"algorithm.{changing}": SCHEDULES[f"algorithm.{changing}"]}
    with recording():
        train(schedule | settings | ON_A_GPU | {"stop.env_steps": 390}, ON_THE_CPU)
    assert len(captures) == 2 + graphs  # Acting and the games' step have one each.


def test_a_checkpoint_moves_between_the_two_kinds_of_games(gpu, train, capsys):
    """Nothing is learned after the first part, so the weights must stay."""
    run = train(MEMORY | {"stop.env_steps": 260}, ON_THE_CPU).folder
    first = weights(run)
    for part, gpus in enumerate([1, 0, 1], 2):
        capsys.readouterr()
        device = {"resources.gpus": gpus, "env.device": "cuda" if gpus else "auto"}
        changes = {"stop.env_steps": 260 * part, "algorithm.learning_rate": 0}
        train(device | changes, None, resume=run)
        assert "The games begin new episodes" in capsys.readouterr().out
        assert same_arrays(weights(run), first)
    assert summary(run)["env_steps"] == 1040
    ids = [each["id"] for each in lines(run, "episodes.jsonl")]
    assert len(set(ids)) == len(ids)


def test_a_run_that_demanded_a_gpu_is_evaluated_without_one(train, cli):
    with cpu_as_gpu():
        run = train(ON_A_GPU | {"stop.env_steps": 130}, ON_THE_CPU).folder
    assert cli("evaluate", run, "--episodes", 1)[0] == 0
    status, _, errors = cli("evaluate", run, "--set", "env.device=cuda")
    assert status == 2 and "Leave out env.device" in errors


def test_games_that_go_otherwise_on_resuming_begin_anew(stand_in, train, capsys, monkeypatch):
    run = train(ON_A_GPU | {"stop.env_steps": 260}, ON_THE_CPU).folder

    def shorter(kind, count, device, make=MeltingPotKind.make_device_games):
        return make(MeltingPotKind(kind.env.model_copy(update={"max_length": 9})), count, device)

    monkeypatch.setattr(MeltingPotKind, "make_device_games", shorter)
    train({"stop.env_steps": 780}, None, resume=run)
    assert "one went otherwise than before" in capsys.readouterr().out
    assert {each["length"] for each in lines(run, "episodes.jsonl")} == {9}


def test_an_unfit_card_leaves_the_games_on_the_cpu_unless_it_was_demanded(
    stand_in, train, capsys, monkeypatch
):
    def refuse(*_):
        raise EnvSetupError("The card is unfit.")

    monkeypatch.setattr(MeltingPotKind, "make_device_games", refuse)
    monkeypatch.setattr("harness.planning.devices.is_faster_without_gpu", lambda *_: False)
    settings = {"resources.gpus": 1, "resources.envs_per_runner": 32, "stop.env_steps": 130}
    assert summary(train(settings, ON_THE_CPU).folder)["status"] == "finished"
    assert "play on the CPU, in new episodes. The card is unfit." in capsys.readouterr().out
    with pytest.raises(harness.RunError, match=r"env\.device: The card is unfit"):
        train(settings | ON_A_GPU, ON_THE_CPU)


@pytest.mark.parametrize("place", [(Play, "__init__"), (Play, "step"), (Updater, "step")])
def test_a_lack_of_memory_gets_the_keys_to_lower(stand_in, train, monkeypatch, place):
    def exhaust(*_):
        if place[1] == "__init__":
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(*place, exhaust)
    with pytest.raises(harness.RunError, match=r"too little free memory.*envs_per_runner"):
        train(ON_A_GPU, ON_THE_CPU)


@pytest.mark.learning
def test_it_learns_to_eat(gpu, train):
    settings = {
        "env.max_length": 20,
        "network": {"hidden": [32], "normalize": True},
        "algorithm": {"env_steps_per_update": 640, "minibatch_size": 320, "learning_rate": 0.003},
        "resources.envs_per_runner": 16,
        "stop.env_steps": 12_800,
    }
    folder = train(settings | ON_A_GPU, ON_THE_CPU).folder
    returns = [each["return_per_capita"] for each in lines(folder, "episodes.jsonl")]
    assert sum(returns[-100:]) > 2 * sum(returns[:100]) > 0
