"""The command as `mlagents-learn`'s users know it: their files, flags and players."""

import re
import shlex
from pathlib import Path

import pytest
import yaml

import harness
from harness.commands import run_command
from harness.spec import sources
from harness.store.run_folder import RunFolder
from tests.support import fingerprint, lines, same_arrays, summary, weights
from tests.support.servers import free_port
from tests.support.unity import PLAYERS, assert_exported, log_entries, player, unity_file

CONFIG = {
    "behaviors": {
        "Balance": {
            "hyperparameters": {"buffer_size": 240, "batch_size": 120},
            "network_settings": {"hidden_units": 16, "normalize": True},
            "max_steps": 480,
        }
    }
}


@pytest.fixture
def learn(tmp_path, monkeypatch, capsys):
    """A function that runs `train` on an ML-Agents file, and returns its status and all output."""
    monkeypatch.chdir(tmp_path)

    def learn(*flags, config=CONFIG, game="balance"):
        (tmp_path / "game.yaml").write_text(yaml.safe_dump(config))
        build = ["--env", PLAYERS / game] if game else []
        with pytest.raises(SystemExit) as exit:
            run_command("train", list(map(str, ["--exp", "game.yaml", "--local", *build, *flags])))
        return exit.value.code, "".join(capsys.readouterr())

    learn.runs = tmp_path / "results" / "game"
    return learn


@pytest.mark.system
def test_curricula_go_side_by_side_and_survive_a_crash_and_a_resume(learn, tmp_path):
    def lessons(*thresholds, **more):
        ends = [
            {"behavior": "Balance", "measure": "progress", "threshold": t, **more}
            for t in thresholds
        ]
        listed = [
            {"name": f"L{i}", "value": i + 1, "completion_criteria": end}
            for i, end in enumerate(ends)
        ]
        return {"curriculum": [*listed, {"name": "last", "value": 9}]}

    config = {"behaviors": {"Balance": {**CONFIG["behaviors"]["Balance"], "max_steps": 1200}}}
    config["environment_parameters"] = {
        "mass": lessons(0.2, 0.9),
        "scale": lessons(0.4, require_reset=True),
    }
    crash = ["--steps", 5, "--crash-after", 50, "--once", tmp_path / "crashed"]
    status, out = learn(
        "--run-id", "a", "--set", "stop.iterations=4", "--env-args", *crash, config=config
    )
    assert status == 0
    assert "exited with status 3" in out
    assert "Restart 1 of" in out
    assert "NullReference" in out
    assert learn("--resume", "--set", "stop.iterations=null", config=config)[0] == 0
    run = learn.runs / "a"
    updates = lines(run)
    assert [list(line["lesson_index"].values()) for line in updates] == [
        [1, 0],
        *[[1, 1]] * 3,
        [2, 1],
    ]
    assert [line["game"]["Balance/Mass"] for line in (updates[0], updates[3])] == [1, 2]
    assert (summary(run)["restarts"], summary(run)["dropped_episodes"]) == (1, 12)
    logs = [run / "logs" / f"player-1{launch}.log" for launch in ("", "-launch2", "-launch3")]
    told = [[(name, value) for name, _, (value,) in log_entries(log, "parameter")] for log in logs]
    assert told == [
        [("mass", 1), ("scale", 1), ("mass", 2), ("scale", 9)],
        *[[("mass", 2), ("scale", 9)]] * 2,
    ]
    assert len(log_entries(logs[0], "reset")) == 2
    assert learn("--resume", "--inference", config=config)[0] == 0
    played = log_entries(learn.runs / "a-inference" / "logs" / "player-1.log", "parameter")
    assert played == [["mass", "constant", [9]], ["scale", "constant", [9]]]
    assert len({log_entries(log, "welcome")[0][0] for log in logs}) == 3


@pytest.mark.system
def test_a_player_that_keeps_hanging_fails_the_run_with_its_log(learn):
    flags = ["--timeout-wait", 4, "--set", "faults.max_restarts=1", "--run-id", "a"]
    status, out = learn(
        *flags, "--set", "stop.policy_agent_steps=1M", "--env-args", "--hang-after", 25
    )
    *_, last = out.splitlines()
    assert status == 1
    assert last.startswith("Failed: No agent has asked")
    assert "No restart is left" in last
    assert "NullReferenceException" in out
    assert_exported(learn.runs / "a", "Balance")


@pytest.mark.system
def test_a_player_that_never_played_is_not_restarted(learn):
    status, out = learn("--run-id", "a", "--env-args", "--crash-after", 0)
    assert status == 1
    assert out.splitlines()[-1].startswith("Failed: The Unity player exited with status 3")
    assert summary(learn.runs / "a")["restarts"] == 0
    assert learn("--resume", "--env-args")[0] == 0


@pytest.mark.system
def test_the_everyday_flags_reach_each_player(learn):
    port = free_port()
    status, _ = learn(
        *["--run-id", "a", "--num-envs", 2, "--num_areas", 3, "--no-graphics-monitor"],
        *["--time-scale", 7, "--width", 320, "--height", 200, "--quality-level", 1],
        *["--env-args", "--steps", 9],
    )
    assert status == 0
    for number in (1, 2):
        log = learn.runs / "a" / "logs" / f"player-{number}.log"
        ((arguments,),) = log_entries(log, "started")
        assert arguments[-2:] == ["--steps", "9"]
        assert ("-nographics" in arguments) == (number == 2)
        assert log_entries(log, "engine")[:3] == [[0, 320, 200], [1, 1], [2, 7]]
        assert log_entries(log, "welcome")[0][1] == 3
        assert log_entries(log, "quit") == [[]]
    assert lines(learn.runs / "a")[0]["agent_steps"] == 4 * 2 * 36
    assert learn("--run-id", "b", "--base-port", port, "--no-graphics")[0] == 0
    ((arguments,),) = log_entries(learn.runs / "b" / "logs" / "player-1.log", "started")
    assert arguments[:4] == ["--mlagents-port", str(port), "-nographics", "-batchmode"]


@pytest.mark.system
def test_force_initialize_from_and_inference_lose_nothing(learn):
    assert learn("--run-id", "a")[0] == 0
    before = fingerprint(learn.runs / "a")
    status, out = learn("--run-id", "a")
    assert status == 2
    assert "--force" in out
    assert learn("--run-id", "a", "--force", "--initialize-from", "a")[0] == 2
    assert learn("--run-id", "a", "--force", "--width", "wide")[0] == 2
    with RunFolder(learn.runs / "a").locked():
        assert "Another process is writing" in learn("--run-id", "a", "--force")[1]

    assert learn("--run-id", "a", "--resume", "--inference", "--deterministic")[0] == 0
    watched = learn.runs / "a-inference"
    assert same_arrays(weights(watched, "Balance"), weights(learn.runs / "a", "Balance"))
    assert summary(watched)["episodes"] > 0
    assert "already done" in learn("--resume")[1]

    status, out = learn("--run-id", "b", "--initialize-from", "a")
    assert status == 0
    assert "Balance starts from the latest weights of Balance" in out
    assert fingerprint(learn.runs / "a") == before
    assert learn("--run-id", "a", "--force", "--seed", 1)[0] == 0
    assert fingerprint(learn.runs / "a.old-1") == before != fingerprint(learn.runs / "a")


@pytest.mark.system
def test_checkpoint_settings_stand_for_flags_and_raising_max_steps_goes_on(learn, tmp_path):
    options = {"run_id": "mine", "results_dir": "elsewhere"}
    config = {**CONFIG, "checkpoint_settings": options, "env_settings": {"seed": 3}}
    assert learn(config=config)[0] == 0
    config["checkpoint_settings"] = {**options, "resume": True}
    config["behaviors"] = {"Balance": {**CONFIG["behaviors"]["Balance"], "max_steps": 960}}
    assert learn(config=config)[0] == 0
    run = tmp_path / "elsewhere" / "game" / "mine"
    rates = [line["policies"]["Balance"]["schedules"]["learning_rate"] for line in lines(run)]
    assert rates == pytest.approx([3e-4, 1.5e-4, 1.5e-4, 0.75e-4])
    assert summary(run)["seed"] == 3


@pytest.mark.system
def test_flags_on_the_files_own_keys_still_hold_after_a_resume(learn):
    assert learn("--set", "behaviors.Balance.max_steps=720", "--set", "stop.iterations=1")[0] == 0
    assert "has had 720 of 720" in learn("--resume", "--set", "stop.iterations=null")[1]


@pytest.mark.system
def test_a_file_works_with_a_policy_for_each_team(learn):
    config = {"behaviors": {"Duel": {**CONFIG["behaviors"]["Balance"], "self_play": {}}}}
    status, out = learn("--set", "policies.sharing=by_team", config=config, game="duel")
    assert status == 0
    assert "Duel-team1 has had 480 of 480" in out


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--env", "nowhere"], "was not found"),
        (["--num-envs", 2], "the Editor is a single player"),
        (["--inference"], "needs policies"),
        (["--deterministic"], "is for --inference"),
        (["--initialize-from", "x"], "there is no run 'x'"),
        (["--force", "--resume"], "Give one"),
        (["--base-port", 70000], "--base-port: env.base_port: must be at most 65,535"),
        (["--set", "policies.sharing=independent"], "no lasting name"),
        (["--set", "network.agent_id=true"], "Unity could not give it"),
        (["--set", "env.parameters.größe=1"], "name in ASCII"),
        (["--set", "env.parameters.size=large"], "32-bit number"),
        (["--set", "env.side_channels=numpy:geterr"], "subclass of envs.unity.SideChannel"),
        (["--set", "policies.frozen=Balanse"], "Did you mean 'Balance'"),
        (["--set", "behaviors.Ball.max_steps=5"], "no behaviour is 'Ball'"),
        (["--set", "env.behaviours=Ball"], "the file has no settings for 'Ball'"),
        (["--set", "population.mix={idle: 1}"], "leaves no slot to a learner"),
        (["--exp", "coins", "--no-graphics"], "--no-graphics: env.no_graphics: is for Unity games"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(learn, flags, problem):
    status, out = learn(*flags, game=None)
    assert problem in out
    assert status == 2
    assert not learn.runs.exists()


def test_a_dry_run_translates_a_file_of_unitys(learn):
    config = yaml.safe_load(unity_file("configs/ppo_WallJump_curriculum.yaml").read_text())
    status, out = learn("--dry-run", config=config, game=None)
    assert status == 0
    assert out.count("BigWallJump: 20000000") == 1


def test_a_dry_run_needs_no_build(learn):
    status, out = learn("--dry-run", game="nowhere")
    assert status == 0
    assert "Warning: --env: env.path: The Unity build" in out


@pytest.mark.system
def test_a_dry_run_prints_a_spec_that_trains(learn, tmp_path):
    (tmp_path / "printed.yaml").write_text(learn("--dry-run")[1])
    assert harness.run(tmp_path / "printed.yaml", local=True).agent_steps == 480


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("checkpoint_settings: {run_id: first, resume: true}", "checkpoint_settings.resume"),
        ("checkpoint_settings: {initialize_from: first}", "checkpoint_settings.initialize_from"),
        ("default_settings: {init_path: a b/checkpoint.pt}", "default_settings.init_path"),
    ],
)
def test_a_start_that_is_missing_is_named_by_the_files_key_with_a_way_on(cli, text, key):
    Path("config.yaml").write_text(f"behaviors: {{Balance: }}\n{text}")
    status, _, err = cli("train", "--exp", "config.yaml", "--dry-run")
    assert status == 2
    assert f"config.yaml:2: {key}: " in err
    remedy = shlex.split(re.search(r"(--force|--set \S+)\.$", err.strip())[1])
    status, _, err = cli("train", "--exp", "config.yaml", "--dry-run", *remedy)
    assert status == 0, err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--torch-device cpu --debug --train --torch", {"max_restarts": 3}),
        ("--restarts-rate-limit-n 2 --num-envs 1", {"max_restarts": 2, "within": 60}),
        ("--restarts-rate-limit-n -1 --restarts-rate-limit-period-s 5", {"within": 5}),
        ("--max-lifetime-restarts 0", {"max_restarts": 0}),
    ],
)
def test_the_remaining_flags_of_mlagents_learn(cli, flags, expected):
    status, out, err = cli("train", "--exp", "unity", "--dry-run", *flags.split())
    assert status == 0, err
    assert yaml.safe_load(out)["faults"].items() >= expected.items()
    assert ("--train has no effect" in err) == ("--train" in flags)


def test_a_run_that_the_first_release_began_from_a_poca_file_resumes_as_mappo(cli):
    block = {"trainer_type": "poca", "max_steps": 300, "hyperparameters": {"buffer_size": 100}}
    Path("config.yaml").write_text(yaml.safe_dump({"behaviors": {"Relay": block}}))
    # What that release made of the file.
    old = sources.find("config.yaml").drafts[0].data | {"shaping": {"sharing": 1}}
    old["algorithm"]["name"] = "mappo"
    Path("old.yaml").write_text(yaml.safe_dump(old))
    flags = ["--env", player("relay")["path"], "--local", "--run-id", "a", "--set=report=false"]
    assert cli("train", "--exp", "old.yaml", *flags)[0] == 0
    source = Path("results/config/a/source.yaml")
    source.write_text(yaml.safe_dump(yaml.safe_load(source.read_text()) | {"format_version": 1}))
    more = "--set=behaviors.Relay.max_steps=500"
    status, _, err = cli("train", "--exp", "config.yaml", "--resume", more, *flags)
    assert status == 0, err
    spec = yaml.safe_load(Path("results/config/a/spec.yaml").read_text())
    assert (spec["algorithm"]["name"], spec["shaping"]["sharing"]) == ("mappo", 1)
    assert spec["stop"]["policy_agent_steps"] == {"Relay": 500}
