"""DeepMind's real models in NumPy, against TensorFlow, and models that are not recognised."""

import dataclasses
import importlib.util
import random
from pathlib import Path

import dm_env
import numpy as np
import pytest

from envs.meltingpot import imports, scenarios
from envs.meltingpot.bots import catalogue, players
from envs.meltingpot.bots.graph import UnknownModelError
from envs.meltingpot.bots.network import BotNetwork, softmax
from envs.meltingpot.bots.recognition import recognise
from envs.meltingpot.engines import make_games
from envs.meltingpot.substrate import Substrate
from tests.support.bots import real_bots

# One substrate for each kind of network and each kind of puppeteer's input.
KINDS = [
    "clean_up",
    "coins",
    "collaborative_cooking__cramped",
    "commons_harvest__open",
    "fruit_market__concentric_rivers",
    "hidden_agenda",
    "prisoners_dilemma_in_the_matrix__repeated",
]
COINS = Path("coins", "puppet_1")


def seat_in(substrate):
    """Return (roles, slot, bot) for a bot of this substrate whose model is at hand."""
    return next(
        (scenario.roles, slot, bot)
        for scenario in scenarios.scenarios_of(substrate)
        for slot, role in enumerate(scenario.roles)
        for bot in scenario.bots_by_role.get(role, ())
        if bot != catalogue.NO_OP_BOT and catalogue.are_present([bot], real_bots())
    )


def gumbel_noise(key, count):
    """Return the noise that a model adds to its logits in the step that has this key."""
    import jax

    with jax.threefry_partitionable(False):
        noise_key = jax.random.split(jax.random.split(np.asarray(key))[1])[1]
        return np.asarray(jax.random.gumbel(noise_key, [count]))


@pytest.mark.system
@pytest.mark.parametrize("substrate", KINDS)
def test_a_whole_episode_has_tensorflows_actions_and_memory(substrate, monkeypatch):
    """With TensorFlow's own noise, equal actions at every step mean equal probabilities."""
    roles, slot, name = seat_in(substrate)
    imports.import_dmlab2d()
    import meltingpot
    import tree

    model = real_bots() / catalogue.all_bots()[name].model
    config = dataclasses.replace(meltingpot.bot.get_config(name), model_path=str(model))
    theirs = meltingpot.bot.build_from_config(config)
    games = make_games(Substrate(substrate, roles), 1, "auto", True)
    games.start([0], [5])
    ours = players.BotPlayers(games, real_bots())
    ours.seat(0, {slot: name}, 5)
    (seat,) = ours._seats[catalogue.all_bots()[name].model]
    logits = []
    monkeypatch.setattr(players, "softmax", lambda rows: logits.append(rows[0]) or softmax(rows))
    rng = np.random.default_rng(0)
    random.seed(0)
    state = theirs.initial_state()
    taken = []
    while games.is_running[0]:
        step = int(games.steps[0])
        kind = dm_env.StepType.MID if step else dm_env.StepType.FIRST
        (seen,) = games.official_observations(0, [slot])
        timestep = dm_env.TimeStep(kind, np.array(games.rewards[0, slot]), np.array(1.0), seen)
        key = (state[1] if config.puppeteer_builder else state)[0]
        random.seed(seat.seed << 32 | step)
        action, state = theirs.step(timestep, state)
        actions = rng.integers(len(games.substrate.action_set), size=(1, len(roles)))
        ours.act(actions)
        assert np.argmax(logits[-1] + gumbel_noise(key, len(logits[-1]))) == action
        parts = tree.flatten((state[1] if config.puppeteer_builder else state)[1])
        memory = np.concatenate([np.ravel(part) for part in parts if np.size(part) > 1])
        assert seat.state == pytest.approx(memory, rel=1e-3, abs=1e-3)
        seat.action = actions[0, slot] = action
        taken.append(action)
        games.advance(actions)
    assert len(set(taken)) > 3


def test_every_model_is_recognised_and_converted_once(no_cached_baselines, tmp_path, monkeypatch):
    folders = [file.parent for file in real_bots().glob("*/*/saved_model.pb")]
    catalogue._network_in.cache_clear()
    first = [catalogue.network_in(folder) for folder in folders]
    assert {type(network) for network in first} == {BotNetwork}
    catalogue._network_in.cache_clear()
    monkeypatch.setattr("envs.meltingpot.bots.recognition.recognise", None)
    assert catalogue.network_in(folders[0]).lstm.kernel.tolist() == first[0].lstm.kernel.tolist()


@pytest.mark.parametrize(
    ("op", "other"),
    [(b"Tanh", b"Sinh"), (b"Maximum", b"Minimum"), (b"Exp", b"Erf"), (b"Log", b"Abs")],
)
def test_a_graph_with_another_operation_is_not_recognised(op, other):
    content = (real_bots() / COINS / "saved_model.pb").read_bytes()
    field = b"\x12" + bytes([len(op)])  # A node's `op`.
    with pytest.raises(UnknownModelError, match=other.decode()):
        recognise(content.replace(field + op, field + other))


@pytest.mark.system
def test_an_unknown_model_goes_to_tensorflow_or_is_named(monkeypatch):
    bot = "coins__puppet_defector_0"
    for module in (catalogue, players):
        monkeypatch.setattr(module, "network_in", lambda _: "it lacks a view")
    assert catalogue.why_unplayable([bot], real_bots()) is None
    games = make_games(Substrate("coins"), 1, "compiled", True)
    games.start([0], [1])
    bots = players.BotPlayers(games, real_bots())
    bots.seat(0, {1: bot}, 1)
    earned = 0
    while games.is_running[0] and games.steps[0] < 300:
        actions = np.zeros((1, 2), np.int64)
        bots.act(actions)
        games.advance(actions)
        earned += games.rewards[0, 1]
    assert earned > 5
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    assert f"{COINS.as_posix()} is not a known network" in catalogue.why_unplayable(
        [bot], real_bots()
    )
