"""Whole Unity runs: behaviours, curricula, faults, the Editor, and `mlagents-learn`'s flags."""

import signal
import socket
import subprocess

import onnx
import psutil
import pytest
import yaml

import harness
from harness.commands import run_command
from harness.exporting import contract, to_onnx
from harness.runs import transfer
from harness.store.run_folder import RunFolder
from tests.support import Command, fingerprint, lines, same_arrays, summary, weights
from tests.unity_support import PLAYERS, Echo, heard, player, two_behaviours, unity_spec, unitys

CONFIG = {
    "behaviors": {
        "Balance": {
            "hyperparameters": {"buffer_size": 240, "batch_size": 120},
            "network_settings": {"hidden_units": 16, "normalize": True},
            "max_steps": 480,
        }
    }
}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def assert_exported(folder, policy):
    model = (folder / "exports" / f"{policy}.onnx").read_bytes()
    assert contract.breaches(onnx.load_from_string(model)) == []
    description = transfer.stored_policies(RunFolder(folder))[policy]
    assert model == to_onnx(description, weights(folder, policy))


@pytest.fixture
def learn(tmp_path, monkeypatch, capsys):
    """The command, in this process, on an ML-Agents file."""
    monkeypatch.chdir(tmp_path)

    def learn(*flags, config=CONFIG, game="balance"):
        (tmp_path / "game.yaml").write_text(yaml.safe_dump(config))
        build = ["--env", PLAYERS / game] if game else []
        with pytest.raises(SystemExit) as exit:
            run_command("train", list(map(str, ["--exp", "game.yaml", "--local", *build, *flags])))
        return exit.value.code, "".join(capsys.readouterr())

    learn.runs = tmp_path / "results" / "game"
    return learn


def test_behaviours_have_settings_budgets_and_updates_of_their_own(train, tmp_path, capsys):
    spec = unity_spec(two_behaviours(tmp_path), {"Early": 120, "Late": 60, "Never": 5}, 40)
    own = {"network": {"hidden": [5]}, "algorithm": {"agent_steps_per_update": 25}}
    own["algorithm"]["learning_rate"] = {
        "start": 1e-3,
        "end": 0,
        "over": 100,
        "unit": "agent_steps",
    }
    result = train({"policies.overrides.Late": own}, spec)
    learned = {
        name: [
            (line["policy_agent_steps"][name], line["policies"][name]["schedules"]["learning_rate"])
            for line in lines(result.folder)
            if "policy_loss" in line["policies"].get(name, {})
        ]
        for name in ("Early", "Late")
    }
    assert [steps for steps, _ in learned["Early"]] == [40, 80, 120]
    assert [steps for steps, _ in learned["Late"]] == [25, 50, 60]
    assert learned["Late"][-1][1] == pytest.approx(5e-4)
    assert result.stop_reason.endswith("of 120, Late has had 60 of 60, Never never played")
    assert weights(result.folder, "Late")["action_head.weight"].shape == (3, 5)
    assert "Early has had its budget" in capsys.readouterr().out
    for policy in ("Early", "Late"):
        assert_exported(result.folder, policy)


def test_a_late_behaviour_that_is_not_named_is_reported(train, tmp_path, capsys):
    result = train({"env.behaviours": "Early"}, unity_spec(two_behaviours(tmp_path), 100, 50))
    assert list(result.policies) == ["Early"]
    out = capsys.readouterr().out
    assert "Late?team=1 (observations 2; actions branches of 3) is not trained" in out


def test_a_late_behaviour_inherits_also_after_a_resume(train, tmp_path, capsys):
    spec = unity_spec(two_behaviours(tmp_path), 100, 20)
    first = train(spec=spec)
    frozen = {"policies.frozen": "Late", "stop.env_steps": 20}
    second = train(frozen, spec, init_from=first.folder)
    assert list(second.policies) == ["Early"]
    train({"stop.env_steps": 60}, None, resume=second.folder)
    assert same_arrays(weights(second.folder, "Late"), weights(first.folder, "Late"))
    assert "Late starts from the latest weights of Late" in capsys.readouterr().out
    with pytest.raises(harness.InputError, match="does not fit"):
        train({"network.hidden": [7]}, spec, init_from=first.folder)


def test_a_misspelt_behaviour_fails_with_the_games_own_names(train):
    with pytest.raises(harness.RunError, match=r"shown only Duel.*Did you mean 'Duel'"):
        train({"env.behaviours": "Dual"}, unity_spec(player("duel"), per_update=5000))


@pytest.mark.parametrize(
    ("sharing", "policies"),
    [
        ("by_role", ["Duel", "Duel"]),
        ("by_team", ["Duel-team0", "Duel-team1"]),
        ({"Duel?team=1": "blue", "*": "red"}, ["red", "blue"]),
    ],
)
def test_teams_share_a_policy_or_not(train, sharing, policies):
    result = train({"policies.sharing": sharing}, unity_spec(player("duel"), 200))
    agents = [a for line in lines(result.folder, "episodes.jsonl") for a in line["agents"].values()]
    assert {(int(agent["team"]), agent["policy"]) for agent in agents} == set(enumerate(policies))


def test_a_groups_return_has_its_reward_and_hooks_see_its_episode(train):
    result = train({"callbacks": "tests.games:CountsSteps"}, unity_spec(player("relay")))
    for episode in lines(result.folder, "episodes.jsonl"):
        first, second = episode["agents"].values()
        shared = second["behaviour"].get("group_reward", 0)
        assert shared == pytest.approx((first["return"] + second["return"] - shared) / 3)
        assert (first["agent_steps"], second["agent_steps"], first["behaviour"]) == (3, 3, {})
    assert lines(result.folder)[-1]["custom"]["agent_steps_in_an_episode"] == 6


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
    assert "exited with status 3" in out and "Restart 1 of" in out and "NullReference" in out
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
    told = [[(name, value) for name, _, (value,) in heard(log, "parameter")] for log in logs]
    assert told == [
        [("mass", 1), ("scale", 1), ("mass", 2), ("scale", 9)],
        *[[("mass", 2), ("scale", 9)]] * 2,
    ]
    assert len(heard(logs[0], "reset")) == 2
    assert learn("--resume", "--inference", config=config)[0] == 0
    played = heard(learn.runs / "a-inference" / "logs" / "player-1.log", "parameter")
    assert played == [["mass", "constant", [9]], ["scale", "constant", [9]]]
    assert len({heard(log, "welcome")[0][0] for log in logs}) == 3


def test_a_player_that_keeps_hanging_fails_the_run_with_its_log(learn):
    flags = ["--timeout-wait", 4, "--set", "faults.max_restarts=1", "--run-id", "a"]
    status, out = learn(
        *flags, "--set", "stop.policy_agent_steps=1M", "--env-args", "--hang-after", 25
    )
    *_, last = out.splitlines()
    assert status == 1
    assert last.startswith("Failed: No agent has asked") and "No restart is left" in last
    assert "NullReferenceException" in out
    assert_exported(learn.runs / "a", "Balance")


def test_a_player_that_never_played_is_not_restarted(learn):
    status, out = learn("--run-id", "a", "--env-args", "--crash-after", 0)
    assert status == 1
    assert out.splitlines()[-1].startswith("Failed: The Unity player exited with status 3")
    assert summary(learn.runs / "a")["restarts"] == 0
    assert learn("--resume", "--env-args")[0] == 0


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
        ((arguments,),) = heard(log, "started")
        assert arguments[-2:] == ["--steps", "9"]
        assert ("-nographics" in arguments) == (number == 2)
        assert heard(log, "engine")[:3] == [[0, 320, 200], [1, 1], [2, 7]]
        assert (heard(log, "welcome")[0][1], heard(log, "quit")) == (3, [[]])
    assert lines(learn.runs / "a")[0]["agent_steps"] == 4 * 2 * 36
    assert learn("--run-id", "b", "--base-port", port, "--no-graphics")[0] == 0
    ((arguments,),) = heard(learn.runs / "b" / "logs" / "player-1.log", "started")
    assert arguments[:4] == ["--mlagents-port", str(port), "-nographics", "-batchmode"]


def test_force_initialize_from_and_inference_lose_nothing(learn):
    assert learn("--run-id", "a")[0] == 0
    before = fingerprint(learn.runs / "a")
    status, out = learn("--run-id", "a")
    assert status == 2 and "--force" in out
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
    assert status == 0 and "Balance starts from the latest weights of Balance" in out
    assert fingerprint(learn.runs / "a") == before
    assert learn("--run-id", "a", "--force", "--seed", 1)[0] == 0
    assert fingerprint(learn.runs / "a.old-1") == before != fingerprint(learn.runs / "a")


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


def test_flags_on_the_files_own_keys_still_hold_after_a_resume(learn):
    assert learn("--set", "behaviors.Balance.max_steps=720", "--set", "stop.iterations=1")[0] == 0
    assert "has had 720 of 720" in learn("--resume", "--set", "stop.iterations=null")[1]


def test_a_file_works_with_a_policy_for_each_team(learn):
    config = {"behaviors": {"Duel": {**CONFIG["behaviors"]["Balance"], "self_play": {}}}}
    status, out = learn("--set", "policies.sharing=by_team", config=config, game="duel")
    assert status == 0 and "Duel-team1 has had 480 of 480" in out


def test_a_budget_that_can_never_be_met_fails_the_run(train, tmp_path):
    with pytest.raises(harness.RunError, match="no policy that it names has played"):
        train(spec=unity_spec(player("duel"), {"Dual": 100}, 32))
    game = two_behaviours(tmp_path)
    game["args"][-1] = "33"
    with open(game["args"][0], "r+") as file:  # noqa: PTH123
        file.truncate(len("".join(file.readlines()[:34])))
    with pytest.raises(harness.RunError, match="Late has not played"):
        train(spec=unity_spec(game, 100, 20))


def test_a_named_behaviour_may_take_its_time(train, tmp_path):
    spec = unity_spec(two_behaviours(tmp_path, late_at=2400), 20, 100)
    assert list(train({"env.behaviours": "Late"}, spec).policies) == ["Late"]


def test_settings_that_need_a_group_or_name_no_behaviour_are_reported(train, capsys):
    population = {"mix": {"learner": 1, "idle": 1}, "slots": "Dual"}
    train({"shaping.svo": 45, "population": population}, unity_spec(player("duel"), 100))
    out = capsys.readouterr().out
    assert "Agents of Duel are in no group" in out and "population.slots has 'Dual'" in out


def test_checkpoints_by_count_outlive_those_by_the_clock(train):
    rule = {"every": 1e-9, "every_agent_steps": 480, "keep": 2}
    result = train({"checkpoints": rule}, unity_spec(player("balance", "--steps", 500), 1680, 120))
    assert {80, 120, 130, 140} <= set(map(int, RunFolder(result.folder).checkpoints.names()))


def test_a_changed_game_is_noticed_on_resuming(train, tmp_path):
    result = train(spec=unity_spec(player("maze"), 100))
    more = {"stop.policy_agent_steps": 200, "env.args": ["--camera", "grey"]}
    with pytest.raises(harness.RunError, match="does not have the sensors and actions"):
        train(more, None, resume=result.folder)
    assert train(more | {"env.args": []}, None, resume=result.folder).agent_steps >= 200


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
        (["--set", "env.side_channels=os:getcwd"], "subclass of envs.unity.SideChannel"),
        (["--set", "policies.frozen=Balanse"], "Did you mean 'Balance'"),
        (["--set", "behaviors.Ball.max_steps=5"], "no behaviour is 'Ball'"),
        (["--set", "env.behaviours=Ball"], "the file has no settings for 'Ball'"),
        (["--set", "population.mix={idle: 1}"], "leaves no slot to a learner"),
        (["--exp", "coins", "--no-graphics"], "--no-graphics: env.no_graphics: is for Unity games"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(learn, flags, problem):
    status, out = learn(*flags, game=None)
    assert (status, problem in out, learn.runs.exists()) == (2, True, False), out


def test_a_dry_run_needs_no_build_and_prints_a_spec_that_trains(learn, tmp_path):
    config = yaml.safe_load(unitys("configs/ppo_WallJump_curriculum.yaml").read_text())
    status, out = learn("--dry-run", config=config, game=None)
    assert (status, out.count("BigWallJump: 20000000")) == (0, 1)
    assert "Warning: --env: env.path: The Unity build" in learn("--dry-run", game="nowhere")[1]
    (tmp_path / "printed.yaml").write_text(learn("--dry-run")[1])
    assert harness.run(tmp_path / "printed.yaml", local=True).agent_steps == 480


def test_phases_and_side_channels(train):
    Echo.received.clear()
    spec = unity_spec({**player("recall"), "side_channels": "tests.unity_support:Echo"}, 200)
    spec["phases"] = [{"name": "a"}, {"name": "b", "inference": "greedy"}]
    first, second = train(spec=spec).phases
    assert same_arrays(weights(first.folder, "Recall"), weights(second.folder, "Recall"))
    assert Echo.received == [b"olleh"] * 2
    with pytest.raises(harness.InputError, match="does not fit"):
        train({"phases.b.network.hidden": [3]}, spec)


def unity_command(tmp_path, spec, *flags):
    (tmp_path / "game.yaml").write_text(yaml.safe_dump(spec))
    return Command(tmp_path, "--exp", "game.yaml", "--run-id", "run", *flags)


def players_of(command):
    return [each for each in command.family() if "tests.players." in " ".join(each.cmdline())]


def test_the_editor_dials_once_and_leaving_play_mode_keeps_the_model(tmp_path):
    port = free_port()
    with unity_command(
        tmp_path, unity_spec({"kind": "unity", "editor_port": port}, "1M")
    ) as command:
        command.until(lambda: f"Listening on port {port}. Press Play" in command.output)
        messages = two_behaviours(tmp_path, late_at=150)["args"][0]
        with open(messages, "a") as file:  # noqa: PTH123
            file.write("0a03089003\n")  # Status 400.
        editor = [PLAYERS / "replay.x86_64", messages, "--mlagents-port", str(port)]
        subprocess.run(editor, check=True, capture_output=True, timeout=120)
        assert command.finish() == 1
        assert command.output.endswith("Failed: The Unity Editor left Play mode.\n")
    assert summary(command.run)["agent_steps"] == 200
    assert_exported(command.run, "Early")


def test_several_learners_and_runners_take_a_late_behaviour_and_export_on_ctrl_c(tmp_path):
    spec = unity_spec(two_behaviours(tmp_path, late_at=150), "1M")
    with unity_command(tmp_path, spec, "--num-workers", 2, "--num-learners", 2) as command:
        command.until_updates(1)
        command.until(lambda: "policy_loss" in lines(command.run)[-1]["policies"].get("Late", {}))
        players_of(command)[0].kill()
        command.until(lambda: "was killed by SIGKILL" in command.output)
        command.process.send_signal(signal.SIGINT)
        assert command.finish() == 130
        assert "ONNX model:" in command.output
    for policy in ("Early", "Late"):
        assert_exported(command.run, policy)


@pytest.mark.parametrize(("flags", "number"), [([], signal.SIGKILL), (["--local"], signal.SIGINT)])
def test_a_player_that_never_connects_does_not_outlive_the_run(tmp_path, flags, number):
    spec = unity_spec({**player("duel", "--never-connect"), "timeout": "1h"})
    with unity_command(tmp_path, spec, "--num-envs", 2, *flags) as command:
        command.until(lambda: len(players_of(command)) == 2)
        command.process.send_signal(number)
        assert command.finish() == (130 if flags else -number)
    assert not [
        each for each in psutil.process_iter(["cmdline"]) if str(tmp_path) in str(each.info)
    ]
