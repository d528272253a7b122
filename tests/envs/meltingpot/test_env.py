"""`MeltingPotEnv` on the real engine: spaces, endings, seeds, events and memory layout."""

import functools
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from envs.errors import EnvSetupError
from envs.meltingpot import SUBSTRATES, MeltingPotEnv, jit, pixels
from envs.meltingpot.events import count_events
from envs.meltingpot.substrate import Substrate
from tests.support import ROOT

COOKING = "collaborative_cooking__cramped"

FRAMES = """
import hashlib, sys
import numpy as np
from envs.meltingpot.lua_engine import LuaEpisode
from envs.meltingpot.substrate import Substrate

for seed in (1, 2):
    engine = LuaEpisode(Substrate("clean_up"), seed, deterministic=True)
    digest, rng = hashlib.sha256(), np.random.default_rng(0)
    for _ in range(200):
        engine.advance(rng.integers(9, size=7))
        digest.update(engine.read("WORLD.RGB").tobytes())
    print(digest.hexdigest())
"""

CROWDED = """
import mmap
import numpy  # First, or its libraries may fill the gap.
crowd = [mmap.mmap(-1, 2**24, prot=0) for _ in range(400)]
crowd += [mmap.mmap(-1, 2**20, prot=0) for _ in range(200)]  # These fill any earlier gaps.
del crowd[200:204]  # A gap in the middle of it, where the engine would be loaded.
from envs.meltingpot import imports, jit
imports.import_dmlab2d()
crowd += [mmap.mmap(-1, 2**24, prot=0) for _ in range(400)]
print(jit.free_share(open("/proc/self/maps").read()))
"""


def python(code, **variables):
    """Run code in a new Python with these variables, and return the words that it printed."""
    command = [sys.executable, "-c", code]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def play_idle(env):
    """Play an episode of no-ops, and return (steps, terminated, truncated)."""
    env.reset(seed=0)
    for steps in range(1, 6000):
        _, _, terminated, truncated, _ = env.step(dict.fromkeys(env.agents, 0))
        if terminated["__all__"] or truncated["__all__"]:
            return steps, terminated["player_0"], truncated["player_0"]
    return None


def test_every_substrate_is_described():
    players = {name: len(Substrate(name).describe().agents) for name in SUBSTRATES}
    assert len(players) == 49
    assert players["clean_up"] == 7
    assert players["allelopathic_harvest__open"] == 16
    assert players["coins"] == 2


def test_the_time_limit_truncates_and_a_random_end_terminates():
    assert play_idle(MeltingPotEnv(substrate=COOKING)) == (1000, False, True)
    steps, *ending = play_idle(MeltingPotEnv(substrate="coins"))
    assert steps < 5000
    assert ending == [True, False]


def test_a_step_after_the_end_is_refused():
    env = MeltingPotEnv(substrate=COOKING)
    play_idle(env)
    with pytest.raises(RuntimeError, match="Call reset"):
        env.step(dict.fromkeys(env.agents, 0))


@pytest.mark.parametrize(("downsample", "side"), [(True, 11), (False, 88)])
def test_observations_fit_their_space(downsample, side):
    env = MeltingPotEnv({"substrate": "clean_up", "downsample": downsample})
    seen = env.reset(seed=0)[0]["player_6"]
    assert env.observation_spaces["player_6"].contains(seen)
    assert (seen["RGB"].shape, seen["RGB"].dtype) == ((side, side, 3), np.uint8)
    assert env.render().shape == (168, 240, 3)


@pytest.mark.parametrize(
    ("settings", "explanation"),
    [
        ({"substrate": "cleanup"}, "Did you mean 'clean_up'"),
        ({"substrate": "clean_up", "observations": ["WORLD.RGB"]}, "that a policy may see"),
        ({"substrate": "clean_up", "roles": ["chef"]}, "no role 'chef'"),
        ({"substrate": "clean_up", "downsampled": True}, "Did you mean 'downsample'"),
    ],
)
def test_wrong_settings_are_explained(settings, explanation):
    with pytest.raises(EnvSetupError, match=explanation):
        MeltingPotEnv(settings)


@pytest.mark.system
def test_a_seed_repeats_frame_for_frame_across_processes():
    first, second = python(FRAMES, PYTHONHASHSEED="1"), python(FRAMES, PYTHONHASHSEED="2")
    assert first == second
    assert first[0] != first[1]


def test_neighbouring_seeds_do_not_replay_each_other():
    env = MeltingPotEnv(substrate=COOKING)
    seeds = []
    for seed in (0, None, 1, None):
        env.reset(seed=seed)
        seeds.append(env.episode_seed)
    assert len(set(seeds)) == 4


@given(st.integers(0, 2**32), st.integers(1, 3), st.integers(1, 3))
def test_downsampling_is_the_rounded_area_mean(seed, rows, columns):
    views = np.random.default_rng(seed).integers(
        256, size=(2, 8 * rows, 8 * columns, 3), dtype="u1"
    )
    expected = np.rint(views.reshape(2, rows, 8, columns, 8, 3).mean((2, 4)))
    assert np.array_equal(pixels.downsample(views), expected)


def test_events_count_for_the_doer_and_the_receiver():
    one, three = np.array(1.0), np.array(3.0)
    events = [
        ("zap", [b"dict", b"source", one, b"target", three]),
        ("player_cleaned", [b"dict", b"player_index", three]),
        ("AvatarStarted", [b"str", b"success"]),
    ]
    assert count_events(events) == {0: {"zap": 1}, 2: {"zap_received": 1, "player_cleaned": 1}}


def test_a_coin_without_colours_in_a_users_level_is_counted_once():
    events = [("coin_consumed", [b"dict", b"player_index", np.array(1.0)])]
    assert count_events(events) == {0: {"coin_consumed": 1}}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.system
def test_luajit_has_room_in_a_crowded_process():
    assert float(python(CROWDED)[0]) > 0.4
    unguarded = CROWDED.replace("imports.import_dmlab2d()", "import dmlab2d")
    # Linux chooses addresses at random, and once in about 100 starts leaves room by luck.
    assert any(float(python(unguarded)[0]) < 0.2 for _ in range(5))


def test_the_game_runs_without_the_compiler_where_there_is_no_room(monkeypatch, caplog):
    monkeypatch.setattr(jit, "has_room_for_compiled_code", lambda: False)
    assert play_idle(MeltingPotEnv(substrate=COOKING, engine="lua"))[0] == 1000
    assert "no room" in caplog.text


@pytest.mark.system
def test_training_imports_no_tensorflow_and_the_users_own_import_still_works(tmp_path):
    code = f"""
import sys, harness
options = dict(results_dir={str(tmp_path)!r}, local=True, quiet=True)
harness.run("coins", overrides={{"stop.env_steps": 20}}, **options)
print(sorted({{"tensorflow", "jax", "meltingpot"}} & sys.modules.keys()) == [])
import meltingpot
print(len(meltingpot.substrate.build("coins", roles=["default"] * 2).reset().observation))
from envs.meltingpot import MeltingPotEnv
print(len(MeltingPotEnv(substrate="coins").reset()[0]))
"""
    assert python(code) == ["True", "2", "2"]


def test_events_of_components_that_games_share_are_declared():
    assert "zap" in Substrate("paintball__king_of_the_hill").describe().event_names


def test_a_single_player_plays():
    env = MeltingPotEnv(substrate="clean_up", roles=["default"])
    env.reset(seed=0)
    observations, rewards, *_ = env.step({"player_0": 1})
    assert env.observation_spaces["player_0"].contains(observations["player_0"])
    assert rewards == {"player_0": 0}
    assert observations["player_0"]["READY_TO_SHOOT"] == 1


def test_an_episode_that_was_built_ahead_is_the_same_and_leaves_the_present_one_alone():
    def frames(env, seed, meanwhile):
        env.reset(seed=seed)
        meanwhile()
        for step in range(30):
            env.step(dict.fromkeys(env.agents, step % 7))
        return env.render()

    plain, eager = (MeltingPotEnv(substrate="coins", engine="lua") for _ in range(2))
    # The second is built ahead, and the third is not the one that was.
    for seed, ahead in [(1, 2), (2, 9), (3, 9)]:
        built = [episode for _, episode in eager._games._built_ahead.values()]
        ours = frames(eager, seed, functools.partial(eager.build_ahead, ahead))
        assert np.array_equal(ours, frames(plain, seed, lambda: None))
        assert (eager._games.episodes[0] in built) == (seed == 2)
        assert not eager.build_ahead(ahead)
