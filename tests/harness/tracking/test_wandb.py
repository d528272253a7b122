"""Tracking with W&B's real client. Its servers are out of reach, or are stand-ins on loopback."""

import gzip
import json
import re
import shlex
import threading
import tomllib

import psutil
import pytest
from packaging.requirements import Requirement

from harness.spec.blocks.reporting import WandbSpec
from harness.store import formats
from harness.store.evaluations import script_record
from harness.store.run_folder import RunFolder
from harness.tracking import dashboard, tracker
from tests.support import QUICK, ROOT, Command, game, last_checkpoint, lines, summary, wait_until
from tests.support.servers import answering
from tests.support.wandb_files import Recorded

pytestmark = pytest.mark.system

KEY = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture(autouse=True)
def private_wandb_home(tmp_path, monkeypatch):
    """Keep W&B's cache and settings out of the developer's home folder."""
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))


def test_a_run_is_recorded_whole_and_every_panel_has_data(train, cli):
    lessons = [{"name": "first", "until": {"env_steps": 100}}, {"name": "second"}]
    overrides = {"wandb": {"project": "p", "tags": "t"}, "self_play": True, "curriculum": lessons}
    overrides |= {"evaluation": {"every_env_steps": 200, "episodes": 2, "video": True}}
    overrides["env"] = {"factory": "tests.scored_games:Complete"}
    run = train(overrides).folder
    recorded = Recorded(run)
    for point, line in zip(recorded.history, lines(run), strict=True):
        assert point["_step"] == point["env_steps"] == line["env_steps"]
        assert point["returns/policy/shared"] == line["policies"]["shared"]["return_per_capita"]
    assert (recorded.runs[0].project, list(recorded.runs[0].tags)) == ("p", ["t"])
    assert recorded.config["algorithm"]["learning_rate"] == 0.005
    assert recorded.summary["stop_reason"].startswith("stop.env_steps was met")
    (policy,) = [each for each in recorded.artifacts if each.type == "model"]
    stored = {entry.path for entry in policy.manifest.contents}
    assert stored == {"policy.json", "latest.safetensors", "best.safetensors"}
    assert list(run.glob("wandb/*/files/media/videos/**/*.mp4"))

    logged = {name for point in recorded.history for name in point}
    *sections, suite, scaling = dashboard.build_workspace("e", "p", "n").sections
    assert [each.name for each in sections] == ["Returns", "Behaviour", "Learning", "Speed"]
    for panel in (panel for section in sections for panel in section.panels):
        assert panel.x in logged
        pattern = panel.metric_regex or f"^{panel.y[0]}$"
        assert any(re.search(pattern, name) for name in logged), panel.title
    *scattered, by_time = scaling.panels
    assert {axis.name for each in scattered for axis in (each.x, each.y)} <= recorded.summary.keys()
    assert {by_time.x, *by_time.y} <= logged
    # The two scores come from an evaluation on scenarios.
    assert [each.metrics[0] in recorded.summary for each in suite.panels] == [0, 0, 1, 1]

    status, out, _ = cli("evaluate", run, "--wandb", "--episodes", 3)
    again = Recorded(run)
    assert status == 0
    assert len(again.history) == 3
    assert len({each.run_id for each in again.runs}) == 1
    assert again.summary["final/own"] == 2
    assert all(each.resume for each in again.runs)
    command = shlex.split(re.search(r"wandb sync .*", out)[0])
    assert sorted(command[2:]) == sorted(map(str, run.glob("wandb/offline-run-*")))

    assert again.summary["final/return_per_capita"] == summary(run)["return_per_capita"]
    assert cli("evaluate", run, "--wandb", "--episodes=3", "--greedy", "--max-length=1")[0] == 0
    unlike = Recorded(run).summary
    assert unlike["final/own"] == 2
    assert "final/own (greedy, episodes cut off at 1 env steps)" in unlike


def test_a_fast_runs_history_is_thinned_and_its_scores_fill_the_suites_panels(train):
    run = RunFolder(train().folder)
    line = lines(run.path)[-1]
    # 10^9 env steps at 15 updates a second, with 50 evaluations.
    fast = [
        line | {"env_steps": 66_667 * n, "iterations": n, "seconds": n / 15}
        for n in range(1, 15_001)
    ]
    for each in fast[10::300]:
        each["evaluation"] = {"own": {"scenario": "own", "focal_per_capita_return": 1}}
    run.storage.write("metrics.jsonl", formats.encode_lines(fast))
    for name, episodes, score in [("1", 20, 0.5), ("2", 2, 0.9)]:
        entry = {"scenario": "s_0", "episodes": episodes, "cut_short": 0}
        data = {"scenarios": [entry | {"focal_per_capita_return": 1}], "is_complete": True}
        data |= {"sides": [script_record("run")], "greedy": False, "max_length": None}
        data |= {"substrate_score": score, "capped_substrate_score": score / 2}
        run.write_json(f"evaluations/{name}/results.json", data)
    sender = tracker.Tracker(run.path, print, print)
    sender.follow(run.path, WandbSpec())
    sender.release(run.path)
    wait_until(lambda: Recorded(run.path).exits)
    sender.close()
    recorded = Recorded(run.path)
    steps = [point["_step"] for point in recorded.history]
    assert 1000 < len(steps) < 1200 and steps[-1] == fast[-1]["env_steps"]
    assert sum("evaluation/own" in point for point in recorded.history) == 50
    assert [recorded.summary[key] for key in [*dashboard.SUITE.values()][:2]] == [0.25, 0.5]
    assert not recorded.system  # This process did not train the run.


def test_the_machines_use_is_logged_for_the_process_that_trains(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_X_STATS_SAMPLING_INTERVAL", "0.2")
    overrides = game("Faulty", delay=0.01) | {"stop.env_steps": 10**9}
    with Command(tmp_path, "--local", "--wandb", overrides=overrides) as command:
        command.until_updates(1)
        megabytes = command.process.memory_info().rss / 2**20

        def has_seen_the_trainer():
            system = Recorded(command.run).system
            return {"cpu", "memory_percent"} <= system.keys() and (
                system["proc.memory.rssMB"] > 0.9 * megabytes
            )

        command.until(has_seen_the_trainer)
        command.process.terminate()
        assert command.finish() == 143


def test_seeds_and_phases_are_runs_of_one_group(train):
    spec = QUICK | {"phases": [{"name": "a"}, {"name": "b"}]}
    group = train({"seeds": 2, "wandb": True}, spec, run_id="r")
    runs = [Recorded(phase.folder).runs[0] for run in group.runs for phase in run.phases]
    assert {run.run_group for run in runs} == {"quick-r"}
    assert len({run.run_id for run in runs}) == 4
    assert runs[-1].display_name == "r/seed-1/2-b"


def test_a_run_that_moves_to_another_project_is_sent_whole(train, monkeypatch):
    monkeypatch.setenv("TZ", "UTC0")
    run = train({"wandb.project": "mistyped"}).folder
    # Further west, the later record gets a name that sorts first.
    monkeypatch.setenv("TZ", "EST5")
    train({"wandb.project": "right", "stop.env_steps": 400}, spec=None, resume=run)
    recorded = Recorded(run)
    assert len({(each.project, each.run_id) for each in recorded.runs}) == 2
    assert [point["_step"] for point in recorded.history] == [100, 200, 300, 100, 200, 300, 400]


def test_after_a_hard_kill_the_same_run_skips_ahead(tmp_path, train):
    overrides = game("Faulty", delay=0.002) | {"stop.env_steps": 10**9}
    overrides |= {"checkpoints.every_env_steps": 1000}
    with Command(tmp_path, "--local", "--wandb", overrides=overrides) as command:
        command.until_updates(13)
        command.process.kill()
    wait_until(lambda: Recorded(command.run).exits)
    sent = lines(command.run)[-1]["env_steps"]
    saved = last_checkpoint(command.run).env_steps
    train({"stop.env_steps": sent + 200}, spec=None, resume=command.run)
    recorded = Recorded(command.run)
    assert saved < sent
    assert [point["_step"] for point in recorded.history] == list(range(100, sent + 201, 100))
    assert recorded.exits == [1, 0]
    assert len({run.run_id for run in recorded.runs}) == 1


def test_without_a_network_it_records_offline_and_stores_no_key(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    status, out, err = cli("train", "--exp=quick.yaml", "--local", "--wandb", "--run-id=r")
    assert status == 0, err
    assert "does not answer" in out
    assert "wandb sync" in out
    assert len(Recorded(tmp_path / "results" / "quick" / "r").history) == 3
    files = [path.read_bytes() for path in (tmp_path / "results").rglob("*") if path.is_file()]
    assert not any(KEY.encode() in content for content in [*files, (out + err).encode()])


def test_if_the_server_refuses_the_run_it_is_recorded_offline(train, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    with answering(lambda *_: (403, b'{"errors": [{"message": "not your team"}]}')) as url:
        monkeypatch.setenv("WANDB_BASE_URL", url)
        run = train({"wandb": True}).folder
    assert "its server did not take the run" in capsys.readouterr().out
    assert len(Recorded(run).history) == 3


def test_a_server_that_hangs_does_not_stall_training(train, monkeypatch, capsys):
    is_hanging = threading.Event()
    released = threading.Event()

    def hang(path, body):
        if path != "/":
            is_hanging.set()
            released.wait(120)
        return 200, b"{}"

    def close_once_it_hangs(self, *arguments, close=tracker.Tracker.close):
        assert is_hanging.wait(120)
        close(self, *arguments)

    monkeypatch.setattr(tracker.Tracker, "close", close_once_it_hangs)
    monkeypatch.setattr(tracker, "_FINISH_SECONDS", 0.5)
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    with answering(hang) as url:
        monkeypatch.setenv("WANDB_BASE_URL", url)
        result = train({"wandb": True})
        released.set()
    assert result.status == "finished"
    assert "W&B did not finish in time" in capsys.readouterr().err


def test_a_sender_that_dies_costs_the_run_nothing(tmp_path):
    overrides = game("Faulty", delay=0.005) | {"stop.env_steps": 1500}

    def senders():
        found = psutil.process_iter(["cmdline"])
        return [each for each in found if str(command.run) in (each.info["cmdline"] or ())]

    with Command(tmp_path, "--local", "--wandb", overrides=overrides) as command:
        command.until_updates(2)
        for sender in senders():
            sender.kill()
        assert command.finish() == 0
    assert "W&B's process died" in command.output


def test_the_dashboard_is_saved_on_the_server(tmp_path, monkeypatch):
    saved = []

    def answer(path, body):
        request = json.loads(body or "{}")
        view = {"id": "1", "name": "nw-abc-v", "updatedAt": "2026-01-01T00:00:00"}
        if "upsertView" in request.get("query", ""):
            saved.append(request["variables"])
            return 200, json.dumps(
                {"data": {"upsertView": {"view": view, "inserted": True}}}
            ).encode()
        viewer = {
            "id": "1",
            "entity": "team",
            "username": "u",
            "flags": "{}",
            "teams": {"edges": []},
        }
        return 200, json.dumps({"data": {"viewer": viewer}}).encode()

    with Command(tmp_path, name="dashboard") as command:
        assert command.finish() == 2
    assert "has no key" in command.output
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    with answering(answer) as url:
        monkeypatch.setenv("WANDB_BASE_URL", url)
        with Command(tmp_path, "--entity", "team", name="dashboard") as command:
            assert command.finish() == 0, command.output
    assert "/team/marl-harness?nw=abc" in command.output
    assert "returns/per_capita" in saved[0]["spec"]


def test_the_oldest_workspaces_that_we_allow_work_with_our_wandb():
    """0.4.0 and 0.4.1 import a module that `wandb` has dropped."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (wanted,) = [r for r in map(Requirement, project["dependencies"]) if "workspaces" in r.name]
    assert list(wanted.specifier.filter(["0.4.0", "0.4.1", "0.4.2"])) == ["0.4.2"]


def test_in_the_mode_disabled_nothing_is_recorded(train, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    run = train({"wandb": True}).folder
    out = capsys.readouterr().out
    assert ("W&B records nothing" in out, "wandb sync" in out) == (True, False)
    assert not (run / "wandb").exists()


def test_online_a_resumed_run_goes_on_from_what_the_server_has(train, monkeypatch, capsys):
    """The state in the run's folder lags, as when it had not been uploaded yet.

    Once the run has been deleted there, it is sent whole as a new one.
    """
    steps = []
    names = set()
    deleted = set()

    def answer(path, body):
        body = gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body
        request = json.loads(body) if body.startswith(b"{") else {}
        history = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
        steps.extend(json.loads(line)["_step"] for line in history)
        name = request.get("variables", {}).get("name") if "upsertBucket" in str(request) else None
        if name in deleted:
            return 410, b'{"errors": [{"message": "run was previously created and deleted"}]}'
        names.update(filter(None, [name]))
        project = {"id": "1", "name": "p", "entity": {"id": "1", "name": "team"}}
        tail = json.dumps([json.dumps({"_step": step}) for step in steps[-1:]])
        known = {"id": "1", "name": "r", "historyLineCount": len(steps), "historyTail": tail}
        known |= {
            "eventsTail": "[]",
            "summaryMetrics": "{}",
            "config": "{}",
            "wandbConfig": '{"t": 1}',
        }
        known |= {"eventsLineCount": 0, "logLineCount": 0}
        data = {
            "viewer": {"id": "1", "entity": "team", "flags": "{}", "teams": {"edges": []}},
            "upsertBucket": {"bucket": {"id": "1", "name": name, "project": project}},
            "model": {**project, "bucket": known if steps else None},
            "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []},
        }
        if "Artifact" in request.get("query", ""):
            return 400, b'{"errors": [{"message": "this server keeps no artifacts"}]}'
        return 200, json.dumps({"data": data}).encode()

    monkeypatch.setenv("WANDB_API_KEY", KEY)
    with answering(answer) as url:
        monkeypatch.setenv("WANDB_BASE_URL", url)
        run = train({"wandb": True}).folder
        state = json.loads((run / "wandb" / "state.json").read_text())
        (run / "wandb" / "state.json").write_text(json.dumps(state | {"env_steps": 100}))
        train({"stop.env_steps": 500}, spec=None, resume=run)
        assert steps == [100, 200, 300, 400, 500]
        assert names == {state["id"]}
        assert f"/team/p/runs/{state['id']}" in capsys.readouterr().out
        deleted.add(state["id"])
        steps.clear()
        train({"stop.env_steps": 600}, spec=None, resume=run)
    assert steps == [100, 200, 300, 400, 500, 600]
    assert len(names) == 2
    assert "wandb sync" not in capsys.readouterr().out
    files = [path for path in run.rglob("*") if path.is_file()]
    assert not any(KEY.encode() in path.read_bytes() for path in files)
