"""A run keeps a copy of its code, and changed code or a changed game never passes as the same."""

import json
import shutil
import stat
import sys

import pytest

import harness
from harness.store import remote
from harness.usercode import reading
from tests.support import QUICK, ROOT, lines, summary

GAME = {"env": "own_game:Game"}
ENCODER = {"network": {"encoder": "own_encoder:Flat", "hidden": [8]}}
MORE = ("--local", "--set=stop.env_steps=200")
# An episode has ten steps.
PAID, RAISED = 10, 1000


def evaluated(lab, *flags):
    """Return the focal return of the first entry, and all that was printed."""
    text = lab.ok("evaluate", *flags, "--episodes", 1, "--local", "--json")
    return json.JSONDecoder().raw_decode(text)[0][0]["focal_per_capita_return"], text


def last_return(run):
    return lines(run, "episodes.jsonl")[-1]["return_per_capita"]


def kept(run):
    return {p.relative_to(run / "code").as_posix() for p in run.glob("code/**/*") if p.is_file()}


def codes(run):
    return [each["code"] for each in summary(run)["attempts"]]


def test_the_copy_says_what_it_took_and_takes_no_credentials(lab):
    reads = "PAY = 1.0\nopen(__file__.replace('own_pay.py', 'credentials.json')).close()"
    lab.write("own_pay", reads)
    (lab.project / "credentials.json").write_text('{"token": "made-up-12345"}')
    (lab.project / "layout.txt").chmod(0o600)
    run = lab.train(**GAME)
    assert kept(run) == codes(run)[0].keys() == {"own_game.py", "own_pay.py", "layout.txt"}
    assert "code/: layout.txt, own_game.py, own_pay.py." in lab.said
    assert "hold credentials: credentials.json." in lab.said
    (lab.project / "credentials.json").write_text('{"token": "renewed-12345"}')
    (lab.project / "layout.txt").write_bytes(b"#\r\n")
    assert "changed" not in evaluated(lab, run)[1]
    lab.write("own_pay", reads.replace("1.0", "100.0"))
    assert evaluated(lab, run)[0] == PAID  # The copy finds the credentials where they are.
    (lab.project / "layout.txt").write_text("# #")
    lab.ok("train", "--resume", run, *MORE, "--accept-changes")
    if sys.platform != "win32":
        assert [stat.S_IMODE(p.stat().st_mode) for p in run.rglob("layout.txt")] == [0o600] * 2


def test_a_run_is_played_with_its_own_code_unless_the_user_asks(lab):
    run = lab.train(**GAME)
    lab.write("own_pay", "PAY = 100.0")
    score, text = evaluated(lab, run)
    assert score == PAID
    assert "own_pay.py changed" in text
    for name, source in [("folder", run), ("file", run / "spec.yaml")]:
        lab.ok("train", "--exp", source, "--local", "--run-id", name)
        assert (last_return(run.with_name(name)), codes(run.with_name(name))) == (PAID, codes(run))
    lab.ok("train", "--resume", run, *MORE)
    assert last_return(run) == PAID
    assert codes(run)[0] == codes(run)[1]

    assert evaluated(lab, run, "--accept-changes")[0] == RAISED
    assert evaluated(lab, run, f"--set=python_path={lab.project}")[0] == RAISED
    lab.ok("train", "--resume", run, "--local", "--set=stop.env_steps=300", "--accept-changes")
    assert last_return(run) == summary(run)["return_per_capita"] == RAISED
    assert [n for n in codes(run)[0] if codes(run)[0][n] != codes(run)[2][n]] == ["own_pay.py"]
    assert "PAY = 1.0" in (run / "code" / "earlier-versions" / "1" / "own_pay.py").read_text()
    assert [each["env_steps"] for each in summary(run)["attempts"]] == [0, 100, 200]


def test_the_working_directory_does_not_hide_the_copy(lab, monkeypatch):
    run = lab.train(**GAME)
    monkeypatch.chdir(lab.project)
    lab._path.insert(0, str(lab.project))  # As `python -m` has it.
    lab.write("own_pay", "PAY = 100.0")
    assert evaluated(lab, run)[0] == PAID
    assert evaluated(lab, run, f"--set=python_path={run / 'code'}")[0] == PAID
    (lab.project / "layout.txt").write_text("# #")
    status, text = lab("evaluate", run)
    assert status == 2
    assert "may read that and not the run's copy" in text
    lab._path.pop(0)


def test_a_changed_file_without_a_copy_is_refused(lab):
    (lab.project / "layout.txt").write_text("#" * 2**21)
    run = lab.train(**GAME)
    assert "larger than 1 MB: layout.txt" in lab.said
    lab.write("own_pay", "PAY = 100.0")
    assert evaluated(lab, run)[0] == PAID
    (lab.project / "layout.txt").write_text("# #")
    status, text = lab("evaluate", run)
    assert status == 2
    assert "layout.txt changed or went" in text
    assert "--accept-changes" in text


def test_a_mended_callback_takes_one_flag(lab):
    mended = (lab.project / "own_callback.py").read_text()
    (lab.project / "own_callback.py").write_text(mended.replace("pass", "raise KeyError"))
    with pytest.raises(AssertionError, match="KeyError") as failure:
        lab.train(callbacks="own_callback:Watch")
    assert "If you mend your own code, add --accept-changes" in str(failure.value)
    (lab.project / "own_callback.py").write_text(mended)
    resume = ("train", "--resume", "run", "--local")
    assert "add --accept-changes" in lab(*resume)[1]
    lab.ok(*resume, "--accept-changes")


def test_runs_with_two_versions_of_a_module_are_not_played_with_one(lab):
    first = lab.train("first", **GAME)
    lab.write("own_pay", "PAY = 100.0")
    second = lab.train("second", **GAME)
    for runs in [(first, second), (second, first), (second, "--with", first)]:
        status, text = lab("evaluate", *runs)
        assert status == 2
        assert "another own_pay.py" in text


def test_a_guest_brings_its_code_and_the_host_keeps_it(lab):
    guest = lab.train("guest", **ENCODER)
    (lab.project / "own_encoder.py").unlink()
    population = {"mix": {"learner": 1, "old": 1}, "guests": {"old": str(guest)}}
    host = lab.train("host", population=population)
    shutil.rmtree(guest)
    lab.ok("train", "--resume", host, *MORE)
    assert kept(host) == {"own_encoder.py"}
    (host / "guests" / "old" / "latest.safetensors").write_bytes(b"cut")
    assert "is damaged" in lab("train", "--resume", host, *MORE)[1]


def test_a_program_keeps_its_own_modules_and_trains_with_its_edits(lab, train):
    spec = QUICK | GAME | {"python_path": [str(lab.project)], "stop": {"env_steps": 100}}
    first = train(spec=spec).folder
    lab.write("own_pay", "PAY = 100.0")
    second = train(spec=spec).folder
    assert (last_return(first), last_return(second)) == (PAID, RAISED)
    mine = sys.modules["own_pay"]
    harness.run(resume=first, overrides={"stop.env_steps": 200}, local=True)
    assert last_return(first) == PAID
    assert sys.modules["own_pay"] is mine


def test_a_second_run_of_a_program_does_not_take_the_first_ones_module(lab, train):
    other = shutil.copytree(lab.project, lab.root / "other")
    lab.write("own_pay", "PAY = 100.0", other)
    spec = QUICK | GAME | {"stop": {"env_steps": 100}}
    runs = [train({"python_path": str(each)}, spec).folder for each in (lab.project, other)]
    assert list(map(last_return, runs)) == [PAID, RAISED]


@pytest.mark.system
def test_rays_runners_play_the_copy_too(lab, monkeypatch):
    run = lab.train(**GAME, resources={"runners": 1})
    lab.write("own_pay", "PAY = 100.0")
    monkeypatch.chdir(lab.project)
    lab.ok("train", "--resume", run, "--set=stop.env_steps=300")
    assert last_return(run) == PAID


def test_earlier_versions_reach_object_storage(lab, s3_url):
    lab.train("run", "--results-dir", s3_url, **GAME)
    lab.write("own_pay", "PAY = 100.0")
    lab.ok("train", "--resume", f"{s3_url}/quick/run", *MORE, "--accept-changes")
    earlier = remote.locate(f"{s3_url}/quick/run/code/earlier-versions/1/own_pay.py")
    assert b"PAY = 1.0" in remote.get(earlier)


@pytest.mark.skipif(sys.platform == "win32", reason="the build is a shell script")
def test_a_rebuilt_game_is_refused_unless_the_user_asks(lab):
    build = lab.project / "Game.x86_64"
    build.write_text(f'#!/bin/sh\nexec "{ROOT}/tests/players/relay.x86_64" "$@"\n')
    build.chmod(0o755)
    algorithm = {"agent_steps_per_update": 20, "minibatch_size": 20}
    run = lab.train(env={"path": str(build)}, algorithm=algorithm, stop={"env_steps": 20})
    lab.ok("train", "--resume", run, "--dry-run")
    build.write_text(build.read_text() + "# rebuilt\n")
    for command in [("evaluate", run), ("train", "--resume", run), ("train", "--exp", run)]:
        status, text = lab(*command)
        assert status == 2
        assert "Game has changed since" in text
    lab.ok("train", "--resume", run, "--dry-run", "--accept-changes")
    lab.ok("train", "--resume", run, "--local", "--set=stop.env_steps=60", "--env", build)
    first, second = (each["game"] for each in summary(run)["attempts"])
    assert first["name"] == second["name"]
    assert first["digest"] != second["digest"]


def test_attempts_record_their_changes_and_the_run_keeps_its_id(lab):
    run = lab.train()
    identity = summary(run)["id"]
    assert identity != summary(lab.train("other"))["id"]
    moved = shutil.move(run, lab.root / "moved")
    lab.ok("train", "--resume", moved, "--local", "--set=algorithm.entropy=0.25")
    assert summary(moved)["id"] == identity
    first, idle = summary(moved)["attempts"]
    assert (first["changes"], first["code"], idle["env_steps"]) == ([], {}, 100)
    assert [(each["key"], each["to"]) for each in idle["changes"]] == [("algorithm.entropy", 0.25)]


@pytest.mark.parametrize(
    ("source", "used", "unused"),
    [
        ("from . import a; import b.c", ["p/a.py", "b/c.py", "b/__init__.py"], ["a.py"]),
        ("from .. import a; import harness, meltingpot", ["a.py"], ["harness.py", "meltingpot.py"]),
        ("import_module('late'); x = 'other:Thing'", ["late.py", "other.py"], []),
        ("HERE / 'maps' / 'a.txt'; join(D, 'b', 'c.json')", ["p/maps/a.txt", "b/c.json"], []),
        ("open('../up.txt'); open('/abs.txt'); open('in.csv')", ["in.csv"], ["up.txt", "abs.txt"]),
        ("LOG = HERE / 'log.csv'; open(LOG, 'a'); np.save('x.npy', y)", [], ["log.csv", "x.npy"]),
        ("self.out = 'o.json'; Path(self.out).write_text(t)", [], ["o.json"]),
        ("def f(to='d.csv'):\n s.p = Path(to); s.p.open('a'); open('m.txt')", ["m.txt"], ["d.csv"]),
    ],
)
def test_what_a_module_is_seen_to_use(source, used, unused):
    found = set(reading.files_used(source.encode(), "p/module.py"))
    assert found >= set(used)
    assert found.isdisjoint(unused)
