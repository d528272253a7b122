"""The choice of an engine, and whole runs on each."""

import json
import subprocess
import sys

import pytest

import harness
from envs.errors import EnvSetupError
from envs.meltingpot import MeltingPotEnv, forks
from envs.meltingpot.components import plain_copy
from envs.meltingpot.engines import choose_engine
from envs.meltingpot.settings.changes import change_components
from envs.meltingpot.settings.declarations import Declaration
from envs.meltingpot.substrate import Substrate
from envs.meltingpot.variant import Variant
from harness.planning.describe import describe_plan
from tests.support import ROOT, lines, plan_of, same_arrays, summary, weights
from tests.support.bots import real_bots
from tests.support.drawn_variants import substrates_by_level

SPEC = {
    "name": "engines",
    "env": "coins",
    "network": {"hidden": [8]},
    "algorithm": {"env_steps_per_update": 1024, "minibatch_size": 512},
    "resources": {"runners": 2, "envs_per_runner": 1},
    "stop": {"env_steps": 3072},
    "report": False,
}


class WithOwnLua(Substrate):
    is_stock_level = False

    def __init__(self, name):
        super().__init__(None, variant=Variant(config=f"meltingpot.configs.substrates.{name}"))


class WithOwnComponent(Substrate):
    def _draw_settings(self, seed):
        settings, is_random = super()._draw_settings(seed)
        scene = settings["simulation"]["scene"]
        scene = {**scene, "components": [*scene["components"], {"component": "Weather"}]}
        return {**settings, "simulation": {**settings["simulation"], "scene": scene}}, is_random


class WithOwnArgument(Substrate):
    def _draw_settings(self, seed):
        settings, is_random = super()._draw_settings(seed)
        settings = plain_copy(settings)
        declared = {"Zapper": {"bend": Declaration()}}
        change_components(settings["simulation"], {"Zapper": {"bend": 1}}, declared)
        return settings, is_random


@pytest.mark.parametrize(
    ("make", "deterministic", "reason"),
    [
        (lambda: WithOwnLua("coins"), True, "its level, coins, is not compiled"),
        (lambda: Substrate("coins"), False, "deterministic is off"),
        (lambda: WithOwnComponent("clean_up"), True, "Weather"),
        (lambda: WithOwnArgument("clean_up"), True, "bend"),
    ],
)
def test_another_game_falls_back_to_lua_or_is_refused(make, deterministic, reason):
    engine, note = choose_engine(make(), "auto", deterministic)
    assert engine == "lua"
    assert reason in note
    with pytest.raises(EnvSetupError, match=f"{reason}.*Choose the engine auto or lua"):
        choose_engine(make(), "compiled", deterministic)


def test_changed_lua_files_are_played_by_lua(monkeypatch):
    assert MeltingPotEnv(substrate="coins").engine == "compiled"
    monkeypatch.setattr(forks.Package, "has_stock_rules", property(lambda _: False))
    assert MeltingPotEnv(substrate="coins").engine == "lua"


def test_a_plan_says_why_it_falls_back_and_names_the_key_that_forbids_it():
    env = {"substrate": "daycare", "deterministic": False}
    assert "daycare runs on the slower Lua engine" in "".join(describe_plan(plan_of({"env": env})))
    with pytest.raises(harness.InputError, match="The compiled engine cannot play daycare"):
        plan_of({"env": env | {"engine": "compiled"}})


def run(folder, local=True, **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return harness.run(
        SPEC, overrides=overrides, results_dir=folder, local=local, quiet=True
    ).folder


def outcome(folder):
    return [(each["id"], each["agents"]) for each in lines(folder, "episodes.jsonl")]


def test_both_engines_train_to_the_same_bits_and_the_run_records_its_own(tmp_path):
    compiled, lua = run(tmp_path), run(tmp_path, env__engine="lua")
    assert [summary(folder)["engine"] for folder in (compiled, lua)] == ["compiled", "lua"]
    assert same_arrays(weights(compiled), weights(lua))
    assert outcome(compiled) == outcome(lua) != []


@pytest.mark.system
def test_runners_give_the_same_bits_as_threads_as_processes_and_locally(tmp_path):
    local = run(tmp_path)
    for threads in (True, False):
        folder = run(tmp_path, local=False, resources__runner_threads=threads)
        assert same_arrays(weights(folder), weights(local))
        assert outcome(folder) == outcome(local)


WITHOUT_DMLAB2D = """
import platform, sys
from envs.meltingpot import install
find = install.find_package
install.find_package = lambda name: None if name == "dmlab2d" else find(name)
platform.libc_ver = lambda: ("glibc", "2.17")
class Absent:
    def find_spec(name, path=None, target=None):
        if name == "dmlab2d":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Absent)
import harness
from harness.commands import run_command
"""


def without_dmlab2d(code):
    command = [sys.executable, "-c", WITHOUT_DMLAB2D + code]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.system
def test_every_level_trains_and_one_is_filmed_without_dmlab2d(tmp_path):
    names = [each[0] for each in substrates_by_level().values()]
    on_lua = SPEC | {"env": {"substrate": "coins", "engine": "lua"}}
    short = SPEC | {"resources": {"runners": 1}, "stop": {"env_steps": 32}}
    short |= {"algorithm": {"env_steps_per_update": 32, "minibatch_size": 32, "epochs": 1}}
    printed = without_dmlab2d(f"""
options = dict(results_dir={str(tmp_path)!r}, local=True, quiet=True)
for name in {names!r}:
    env = dict(substrate=name, max_length=16)
    done = harness.run({short!r} | dict(name=name, env=env), **options)
try:
    harness.run({on_lua!r}, **options)
except harness.InputError as error:
    print(error)
run_command("evaluate", [str(done.folder), "--episodes", "1", "--video", "--local"])
""")
    for name in names:
        (folder,) = (path.parent for path in tmp_path.glob(f"{name}/*/summary.json"))
        assert summary(folder)["engine"] == "compiled"
        assert {each["length"] for each in lines(folder, "episodes.jsonl")} == {16}
    assert list(tmp_path.rglob("*.mp4"))
    assert "glibc 2.17 is not supported" in printed
    assert "COMPILED_SUBSTRATES run without it" in printed


@pytest.mark.system
def test_a_scenario_with_a_bot_is_played_without_dmlab2d(tmp_path):
    flags = ["--bots", str(real_bots()), "--results-dir", str(tmp_path), "--local", "--json"]
    flags += ["--episodes", "1", "--max-length", "20"]
    arguments = ["random", "--scenario", "hidden_agenda_0", *flags]
    (entry,) = json.loads(without_dmlab2d(f"run_command('evaluate', {arguments!r})"))
    assert (entry["scenario"], entry["episodes"]) == ("hidden_agenda_0", 1)
