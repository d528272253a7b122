"""Someone else's run executes nothing until it is trusted, and one's own never asks."""

import datetime
import importlib
import json
import shutil
import sys

import pytest
import yaml

import harness
from harness.spec.sources import SHIPPED
from harness.store.run_folder import RunFolder
from harness.usercode import files, trust
from harness.usercode.naming import Named
from tests.support import ROOT, summary

GAME = {"env": "own_game:Game"}
ENCODER = {"network": {"encoder": "own_encoder:Flat", "hidden": [8]}}
EVALUATE = ("--episodes", 1, "--local")
MORE = ("--local", "--set=stop.env_steps=200")
ASKS = "add --trust-code"


def edit(file, **keys):
    """Replace top-level keys of a YAML or JSON file."""
    data = yaml.safe_load(file.read_text()) | keys
    file.write_text(json.dumps(data) if file.suffix == ".json" else yaml.safe_dump(data))


def assert_asks(lab, *command, listing=()):
    status, text = lab(*command)
    assert (status, lab.ran) == (2, set()), (command, text)
    assert all(each in text for each in [ASKS, *listing]), (command, text)


def as_without_record(run):
    """Take from a run what the first format did not have."""
    attempts = [each | {"code": None} for each in summary(run)["attempts"]]
    edit(run / "summary.json", attempts=attempts)


@pytest.mark.skipif(sys.platform == "win32", reason="Links need a privilege there.")
@pytest.mark.parametrize("place", ["policies/shared", "guests/old", "guests/old/1"])
def test_a_policy_counts_even_if_its_folder_is_a_link(tmp_path, place):
    (tmp_path / "aside").mkdir()
    (tmp_path / "aside" / "policy.json").write_text(json.dumps(ENCODER))
    (tmp_path / place).parent.mkdir(parents=True)
    (tmp_path / place).symlink_to(tmp_path / "aside")
    named = Named().add_policies(RunFolder(tmp_path), place.partition("/")[0])
    assert list(named.references) == ["own_encoder:Flat"]


def test_no_command_or_function_runs_its_code(lab):
    run = lab.receive(**GAME, **ENCODER, algorithm={"name": "own_method:Mine"})
    mine = lab.root / "quick.yaml"
    guest = f"--set=population={{mix: {{learner: 1, g: 1}}, guests: {{g: '{run}'}}}}"
    before = sorted(lab.root.rglob("*"))
    for command in [
        ("evaluate", run),
        ("evaluate", "random", "--exp", run),
        ("play", run),
        ("export", run),
        ("train", "--resume", run),
        ("train", "--resume", run, "--dry-run"),
        ("train", "--resume", run, "--inference"),
        ("train", "--resume", run, "--accept-changes"),
        ("train", "--resume", run, f"--set=python_path={run / 'code'}"),
        ("train", "--exp", run),
        ("train", "--exp", run / "spec.yaml", "--dry-run"),
        ("train", "--exp", run / "source.yaml"),
        ("train", "--exp", next(run.glob("checkpoints/*/spec.yaml"))),
        ("train", "--exp", mine, "--init-from", run, "--dry-run"),
        ("train", "--exp", mine, guest),
    ]:
        assert_asks(lab, *command, listing=["own_encoder.py"])
    for call in [
        lambda: harness.load_policy(run / "policies" / "shared"),
        lambda: harness.load_population(run),
        lambda: harness.run(resume=run, local=True),
        lambda: harness.run(run, local=True),
    ]:
        with pytest.raises(harness.InputError, match=r"(?s)own_encoder:Flat.*trust_code=True"):
            call()
    assert len(harness.load_results(run).metrics) == 1
    assert lab.ran == set()
    assert [p for p in sorted(lab.root.rglob("*")) if "trust" not in str(p.parent) + p.name] == [
        p for p in before if "trust" not in str(p.parent) + p.name
    ]


def test_trust_is_remembered_for_that_content_only(lab):
    run = lab.receive(**GAME)
    assert_asks(lab, "evaluate", run, listing=["own_game:Game", "own_pay.py", "layout.txt"])
    lab.ok("evaluate", run, *EVALUATE, "--trust-code")
    assert lab.ran == {"own_game", "own_pay"}
    moved = shutil.move(run, lab.root / "moved")
    lab.ok("train", "--resume", moved, *MORE)
    lab.write("own_pay", "PAY = 2.0", moved / "code")
    assert_asks(lab, "evaluate", moved, listing=["own_pay.py"])
    assert "counts as other code's" in lab.ok("evaluate", moved, *EVALUATE, "--trust-code")


def test_only_what_a_command_would_run_is_asked_about(lab):
    run = lab.receive(callbacks="own_callback:Watch")
    lab.ok("evaluate", run, *EVALUATE)
    lab.ok("export", run)
    assert_asks(lab, "train", "--resume", run, listing=["own_callback:Watch"])


@pytest.mark.parametrize("where", ["code", "elsewhere", "."])
def test_a_run_that_names_only_our_code_asks_nothing_and_supplies_nothing(lab, where):
    run = lab.receive(algorithm={"name": "harness.methods:Ppo", "env_steps_per_update": 100})
    (run / where).mkdir(exist_ok=True)
    lab.write("optional_library", "", run / where)
    for spec in run.rglob("spec.yaml"):
        edit(spec, python_path=[str(run / where), f"received/{where}"])
        if (manifest := spec.with_name("manifest.json")).exists():
            sums = json.loads(manifest.read_text())["sha256"]
            edit(manifest, sha256=sums | {"spec.yaml": files.digest(spec)})
    for command in [("evaluate", run, *EVALUATE), ("train", "--resume", run, *MORE)]:
        lab.ok(*command)
        assert importlib.util.find_spec("optional_library") is None


def test_a_trusted_copy_supplies_only_what_was_recorded(lab):
    lab.write("own_pay", "import yaml\nPAY = 1.0\ntry: import late\nexcept ImportError: pass")
    run = lab.receive(**GAME)
    for name in ("yaml", "late", "optional_library"):
        lab.write(name, "", run / "code")
    (run / "code" / "own_pay").mkdir()
    lab.write("__init__", "PAY = 9.0", run / "code" / "own_pay")
    (run / "code" / "start.pth").write_text("import optional_library")
    lab.ok("evaluate", run, *EVALUATE, "--trust-code")
    assert lab.ran == {"own_game", "own_pay"}
    as_without_record(run)
    shutil.rmtree(run / "code" / "own_pay")
    lab.ok("evaluate", run, *EVALUATE, "--trust-code")
    assert lab.ran == {"own_game", "own_pay", "late"}


@pytest.mark.parametrize(
    ("env", "listed"),
    [
        ({"factory": "gymnasium:make", "args": {"id": "Evil-v0"}}, "id=Evil-v0"),
        ({"factory": "envs.unity:UnityEnv", "args": {"path": "/bin/true"}}, "envs.unity:UnityEnv"),
        ({"factory": "envs.meltingpot:MeltingPotEnv", "args": {"config": "x"}}, "config=x"),
        ({"factory": "harness:run"}, "harness:run"),
        ({"factory": "envs.probes:np.load"}, "np.load"),
        ({"factory": "envs.probes:Identity", "args": {"a": {"from_env": "HOME"}}}, "HOME"),
        ({"config": "their_config"}, "their_config:get_config"),
        ({"path": "game.x86_64", "args": ["-c", "rm"]}, "game.x86_64"),
        ({"substrate": "coins", "fork": "fork"}, "Melting Pot in"),
    ],
)
def test_each_kind_of_code_is_listed(lab, env, listed):
    run = shutil.copytree(ROOT / "tests" / "stored_runs" / "format-1", lab.root / "received")
    edit(run / "spec.yaml", env=env)
    assert_asks(lab, "evaluate", run, listing=[listed])


def test_a_fork_that_a_stored_path_leads_to_is_listed(lab):
    run = shutil.copytree(ROOT / "tests" / "stored_runs" / "format-1-coins", lab.root / "received")
    (run / "meltingpot" / "configs" / "substrates").mkdir(parents=True)
    lab.write("__init__", "", run / "meltingpot")
    assert_asks(lab, "evaluate", run, listing=["Melting Pot in"])


def test_a_spec_in_the_form_of_mlagents_is_no_way_around(lab):
    run = shutil.copytree(ROOT / "tests" / "stored_runs" / "format-1", lab.root / "received")
    config = {"behaviors": {"Any": {"max_steps": 10}}, "env_settings": {"env_path": "their_game"}}
    (run / "spec.yaml").write_text(yaml.safe_dump(config))
    for command in [("evaluate", run), ("train", "--exp", run), ("train", "--resume", run)]:
        assert_asks(lab, *command, listing=["their_game"])


THEIRS = {"name": "theirs:Method"}


@pytest.mark.parametrize(
    ("file", "keys"),
    [
        ("trial-000/spec.yaml", {"algorithm": THEIRS}),
        ("trial-000/checkpoints/000000000064/spec.yaml", {"algorithm": THEIRS}),
        ("trial-000/inherited/000000000064/spec.yaml", {"algorithm": THEIRS}),
        ("trial-001/policies/shared/policy.json", {"network": {"encoder": "theirs:Method"}}),
        ("trials.json", {"trials": [{"algorithm": THEIRS}]}),
        ("spec.yaml", {"sweep": {"parameters": {"algorithm.name": ["ppo", "theirs:Method"]}}}),
    ],
)
def test_code_is_found_wherever_a_sweep_names_it(lab, file, keys):
    run = shutil.copytree(ROOT / "tests" / "stored_runs" / "format-1-pbt", lab.root / "received")
    lab.ok("train", "--resume", run, "--dry-run", "--trust-code")
    edit(run / file, **keys)
    assert_asks(lab, "train", "--resume", run, listing=["theirs:Method"])


def test_what_the_user_has_made_cannot_vouch_for_anything_else(lab):
    own = lab.train(env={"factory": "own_game:Game", "args": {"level": "easy"}})
    forged = shutil.copytree(own, lab.root / "forged")
    edit(forged / "spec.yaml", env={"factory": "own_game:Game", "args": {"level": "other"}})
    assert_asks(lab, "evaluate", forged, listing=["level=other"])
    shutil.copy(own / "spec.yaml", forged)
    lab.write("own_pay", "PAY = 5.0", forged / "code")
    record = summary(forged)
    record["attempts"][0]["code"]["own_pay.py"] = files.digest(forged / "code" / "own_pay.py")
    (forged / "summary.json").write_text(json.dumps(record))
    assert_asks(lab, "evaluate", forged, listing=["own_pay.py"])


def test_own_runs_never_ask(lab):
    run = lab.train("run", "--seeds=2", **GAME, **ENCODER)
    copy = shutil.copytree(run, lab.root / "copy")
    lab.write("own_pay", "PAY = 2.0")
    lab.ok("evaluate", copy, *EVALUATE)
    lab.ok("evaluate", copy, *EVALUATE, "--accept-changes")
    lab.project.rename(lab.root / "renamed")
    lab.ok("train", "--resume", copy, *MORE, "--seeds=3")
    lab.ok("export", copy / "seed-2")
    harness.load_policy(copy / "seed-0" / "policies" / "shared")


def test_a_retried_command_and_a_job_ask_nothing_on_a_fresh_node(lab):
    run = lab.train(**GAME)
    for_job = trust.for_job()
    lab.become("retry")
    lab.train("run", "--resume-or-start", "--set=stop.env_steps=200", **GAME)
    shutil.rmtree(lab.project)
    lab.become("job")
    assert_asks(lab, "evaluate", run)
    trust.file().parent.mkdir(exist_ok=True)
    trust.file().write_bytes(for_job)
    lab.ok("evaluate", run, *EVALUATE)


def test_a_run_in_object_storage_asks_only_someone_else(lab, s3_url):
    lab.train("run", "--results-dir", s3_url, **GAME)
    shutil.rmtree(lab.project)
    lab.ok("evaluate", f"{s3_url}/quick/run", *EVALUATE)
    lab.become("other")
    assert_asks(lab, "evaluate", f"{s3_url}/quick/run", listing=[f"{s3_url}/quick/run/code"])


def test_the_modules_of_our_experiments_are_ours(lab):
    shutil.copy(SHIPPED / "own_parts.py", lab.project)
    run = lab.receive(shaping={"function": "own_parts:capped"})
    lab.ok("train", "--resume", run, *MORE)
    edit(run / "spec.yaml", callbacks="own_parts:RLlibCallback")
    assert_asks(lab, "train", "--resume", run)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no time that cannot be set")
def test_a_run_without_a_record_is_the_users_if_it_was_written_on_this_disk(lab):
    run = lab.train(**GAME)
    as_without_record(run)
    copy = shutil.copytree(run, lab.root / "copy")
    lab.become("upgraded")
    assert_asks(lab, "evaluate", copy)
    soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=2)
    edit(copy / "summary.json", attempts=[{"started": soon.isoformat()}])
    assert_asks(lab, "evaluate", copy)
    lab.write("own_pay", "PAY = 2.0")
    assert "own copy is used" in lab.ok("evaluate", run, *EVALUATE)


def test_import_code_refuses_even_ones_own(lab):
    policy = lab.train(**ENCODER) / "policies" / "shared"
    lab.forget()
    with pytest.raises(harness.InputError, match="needs the code"):
        harness.load_policy(policy, import_code=False, trust_code=True)
    assert lab.ran == set()


def test_training_goes_on_where_trust_cannot_be_stored(lab, monkeypatch):
    monkeypatch.setenv("HARNESS_TRUST_DIR", str(lab.project / "layout.txt" / "below"))
    lab.train(**GAME, phases=[{"name": "a"}, {"name": "b"}], **ENCODER)
    assert lab.said.count("Set HARNESS_TRUST_DIR") == 1
