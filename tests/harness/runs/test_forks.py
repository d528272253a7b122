"""A fork of Melting Pot is the game, wherever it lies and whichever process plays it."""

import shutil
import sys
import types

import numpy as np
import pytest
import yaml

import harness
from envs.meltingpot import MeltingPotVectorEnv, forks
from harness.errors import InputError
from harness.rollout.adapters.kind import kind_of
from harness.spec import resolving, sources
from harness.spec.draft import Setting
from tests.support import ROOT, Command, summary
from tests.support.forks import PAY, UPDATERS, edit, make_fork
from tests.support.manual import write_files

SPEC = {
    "name": "forked",
    "env": {"substrate": "clean_up", "max_length": 10},
    "stop": {"env_steps": 20},
    "algorithm": {"env_steps_per_update": 20},
    "resources": {"runners": 1, "envs_per_runner": 1},
    "report": False,
}
WRAPPER = """
from envs.meltingpot import forks
from envs.meltingpot import MeltingPotEnv

def make():
    return MeltingPotEnv("clean_up", max_length=10)
"""


def env_of(spec=SPEC, *settings):
    parsed = [Setting.parse(each) for each in settings]
    return resolving.resolve(sources.find(spec), parsed)[0].spec.env


def pay_in(fork):
    """Return the engine that plays a fork, and what it gives a player in a step."""
    games = MeltingPotVectorEnv("clean_up", 1, fork=fork and str(fork))
    games.reset(seed=0)
    return games.engine, games.step(np.zeros((1, games.players), int)).rewards[0, 0]


def train(folder, **changes):
    return summary(harness.run(SPEC | changes, local=True, results_dir=folder).folder)


@pytest.fixture(autouse=True)
def own_search_path(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.chdir(tmp_path)


def test_games_in_one_process_keep_their_own_rules_and_follow_an_edit(tmp_path):
    one, two = make_fork(tmp_path / "one", pay=1), make_fork(tmp_path / "two", pay=2)
    played = [pay_in(fork) for fork in (one, None, two, one)]
    assert played == [("lua", 1), ("compiled", 0), ("lua", 2), ("lua", 1)]
    copy = make_fork(tmp_path / "copy")
    assert pay_in(copy) == ("compiled", 0)
    edit(copy, "lua/modules/avatar_library.lua", UPDATERS, UPDATERS + PAY % 3)
    assert pay_in(copy) == ("lua", 3)


def test_an_edited_config_is_compiled_and_an_edited_builder_is_not(tmp_path):
    fork = make_fork(tmp_path / "fork")
    edit(fork, "configs/substrates/clean_up.py", "=5000,", "=7,")
    games = MeltingPotVectorEnv("clean_up", 1, fork=str(fork))
    assert (games.engine, games._batch._games.max_steps) == ("compiled", 7)
    assert MeltingPotVectorEnv("clean_up", 1)._batch._games.max_steps == 5000
    edit(fork, "utils/substrates/builder.py", "import copy", "import copy, os")
    assert pay_in(fork)[0] == "lua"


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_users_config_builds_on_the_fork_of_each_game(tmp_path, monkeypatch, is_imported):
    """Also when the program has imported Melting Pot itself, as the stand-in here says."""
    stand_in = types.ModuleType("meltingpot")
    stand_in.__path__ = [str(forks.published().folder)] if is_imported else []
    name = f"on_a_fork_{is_imported}"
    fork = make_fork(tmp_path / "fork")
    edit(fork, "configs/substrates/clean_up.py", "=5000,", "=7,")
    (tmp_path / f"{name}.py").write_text("from meltingpot.configs.substrates.clean_up import *")
    monkeypatch.syspath_prepend(tmp_path)
    others = forks.take_modules()
    sys.modules["meltingpot"] = stand_in
    try:
        games = [MeltingPotVectorEnv(None, 1, config=name, fork=f) for f in (None, str(fork), None)]
    finally:
        forks.take_modules()
        sys.modules.update(others)
    assert [each._batch._games.max_steps for each in games] == [5000, 7, 5000]


def test_a_fork_is_found_in_each_place_and_known_by_its_content(tmp_path, monkeypatch):
    fork = make_fork(tmp_path / "fork", pay=1)
    (fork / "spec.yaml").write_text(yaml.safe_dump(SPEC))
    assert env_of().fork is None
    found = [env_of(SPEC, "python_path=fork"), env_of(SPEC, "env.fork=fork")]
    found.append(env_of(fork / "spec.yaml"))
    with monkeypatch.context() as inside:
        inside.chdir(fork)
        found.append(env_of("clean_up"))
    monkeypatch.syspath_prepend(fork)
    found.append(env_of())
    assert {env.fork for env in found} == {str(fork)}

    identity = kind_of(found[0]).game_identity()
    moved = shutil.copytree(fork, tmp_path / "moved")
    level = moved / "meltingpot/lua/levels/clean_up/init.lua"
    level.write_bytes(level.read_bytes().replace(b"\n", b"\r\n"))
    assert kind_of(env_of(SPEC, "env.fork=moved")).game_identity()["digest"] == identity["digest"]
    edit(moved, "configs/substrates/clean_up.py", "=5000,", "=7,")
    assert kind_of(env_of(SPEC, "env.fork=moved")).game_identity()["digest"] != identity["digest"]
    make_fork(tmp_path / "copy")
    assert kind_of(env_of(SPEC, "env.fork=copy")).game_identity() is None


def test_runs_in_one_process_get_their_own_games_and_find_them_again(tmp_path, monkeypatch):
    fork = make_fork(tmp_path / "fork", pay=1)
    forked = harness.run(SPEC | {"python_path": [fork]}, local=True)
    assert summary(forked.folder)["return_per_capita"] >= 8
    assert train(tmp_path / "stock")["return_per_capita"] < 1
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    harness.run(resume=forked.folder, local=True, overrides={"stop.env_steps": 60})
    assert summary(forked.folder)["return_per_capita"] >= 8
    fork.rename(tmp_path / "gone")
    with pytest.raises(InputError, match="no fork of Melting Pot"):
        harness.run(resume=forked.folder, local=True, overrides={"stop.env_steps": 80})


def test_a_factory_that_wraps_melting_pot_gets_the_fork(tmp_path):
    fork = make_fork(tmp_path / "fork", pay=1)
    (tmp_path / "wraps_a_fork.py").write_text(WRAPPER)
    played = train(tmp_path / "a", env="wraps_a_fork:make", python_path=[fork])
    assert played["return_per_capita"] >= 8
    assert train(tmp_path / "b", env="wraps_a_fork:make")["return_per_capita"] < 1


def test_edited_wrappers_are_refused(tmp_path, cli):
    fork = make_fork(tmp_path, pay=1)
    assert cli("train", "--exp=clean_up", "--dry-run")[0] == 0
    edit(fork, "utils/substrates/wrappers/collective_reward_wrapper.py", "np.sum", "np.mean")
    status, _, errors = cli("train", "--exp=clean_up", "--dry-run")
    assert (status, "has edited the Python around its games" in errors) == (2, True)


def test_a_fork_of_an_older_layout_is_refused(tmp_path):
    (tmp_path / "meltingpot" / "python").mkdir(parents=True)
    (tmp_path / "meltingpot" / "__init__.py").touch()
    with pytest.raises(InputError, match="older layout"):
        train(tmp_path / "results")


def test_the_manuals_level_plays_in_the_form_of_deepminds_tutorial(tmp_path, monkeypatch):
    write_files(ROOT / "docs" / "levels.md", tmp_path)
    (tmp_path / "meadow.py").rename(tmp_path / "small_meadow.py")
    monkeypatch.syspath_prepend(tmp_path)
    games = MeltingPotVectorEnv(None, 1, config="small_meadow", players=1)
    assert (games.action_space.n, games.reset(0)["RGB"].shape) == (7, (1, 1, 7, 7, 3))
    rewards = [games.step([[action]]).rewards.item() for action in [1] * 3 + [2] * 3 + [0]]
    rewards += [games.step([[action]]).rewards.item() for action in [3] * 3 + [4] * 3 + [0]]
    assert set(rewards) == {0, 1}
    shutil.rmtree(tmp_path / "levels")
    with pytest.raises(InputError, match=r"no levels.meadow.init\.lua in .*beside"):
        train(tmp_path / "results", env={"config": "small_meadow"})


@pytest.mark.system
def test_rays_runners_and_evaluation_workers_play_a_forks_new_level(tmp_path):
    fork = make_fork(tmp_path / "fork", pay=1)
    package = fork / "meltingpot"
    shutil.copytree(package / "lua/levels/clean_up", package / "lua/levels/tidy")
    shutil.copy(package / "configs/substrates/clean_up.py", package / "configs/substrates/tidy.py")
    edit(fork, "configs/substrates/tidy.py", 'levelName="clean_up"', 'levelName="tidy"')
    spec = SPEC | {"env": {"substrate": "tidy", "max_length": 10}}
    (tmp_path / "forked.yaml").write_text(yaml.safe_dump(spec))
    run = fork / "results" / "forked" / "run"
    flags = ["--exp", "../forked.yaml", "--run-id", "run"]
    with Command(fork, *flags, python=(sys.executable, "-P")) as command:
        assert command.finish() == 0, command.output
    assert summary(run)["return_per_capita"] >= 8
    with Command(tmp_path, run, "--episodes=2", "--num-workers=2", name="evaluate") as command:
        assert command.finish() == 0, command.output
    (results,) = run.glob("evaluations/*/results.json")
    assert yaml.safe_load(results.read_text())["scenarios"][0]["focal_per_capita_return"] >= 8


def test_no_update_reads_melting_pots_files_again(tmp_path, monkeypatch):
    """Looking at them all takes a tenth of a small update."""
    looks = []
    look = forks.files_under
    monkeypatch.setattr(forks, "files_under", lambda *given: looks.append(1) or look(*given))
    counts = []
    for updates in (1, 1, 4):  # The first fills the caches.
        looks.clear()
        spec = {"env": "clean_up", "stop": {"iterations": updates}, "report": False}
        overrides = {"algorithm.env_steps_per_update": 128}
        harness.run(spec, overrides=overrides, results_dir=tmp_path, local=True, quiet=True)
        counts.append(len(looks))
    assert counts[1] == counts[2] > 0
