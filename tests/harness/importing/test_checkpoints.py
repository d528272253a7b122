"""Checkpoints of `mlagents-learn`: exporting them, starting from them, and going on with them."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import yaml

from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.sac import Sac
from harness.importing.checkpoint import MlAgentsCheckpoint
from harness.importing.exporting import describe
from harness.importing.weights import convert
from harness.planning.pairing import pair_policies
from harness.policy.network import load_arrays
from harness.policy.onnx.runtime import session_for
from harness.policy.saved import network_with
from harness.spec.blocks.algorithms import PpoSpec
from harness.spec.model import Spec
from tests.harness.importing.cases import CASES, ROWS, STEPS, observations_for
from tests.support import fingerprint, lines, summary
from tests.support.unity import player, unity_file

system = pytest.mark.system


def outputs_of(model, inputs):
    session = session_for(Path(model).read_bytes())
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def inputs_for(case):
    rng = np.random.default_rng(0)
    arrays = [a.transpose(0, 3, 1, 2) if a.ndim == 4 else a for a in observations_for(case)]
    inputs = {f"obs_{index}": array for index, array in enumerate(arrays)}
    if case.branches:
        inputs["action_masks"] = np.ones((ROWS, sum(case.branches)), np.float32)
        inputs["action_masks"][::2, 0] = 0
    if memory := case.network.get("memory"):
        inputs["recurrent_in"] = rng.random((ROWS, 1, memory["memory_size"]), np.float32)
    return inputs


def assert_same_model(ours, theirs, case):
    found, expected = (outputs_of(each, inputs_for(case)) for each in (ours, theirs))
    assert found.keys() == expected.keys()
    if case.trainer == "sac":  # Their model forgets to squash its deterministic actions.
        name = "deterministic_continuous_actions"
        expected[name] = np.tanh(expected[name])
    for name in expected.keys() - {"continuous_actions", "discrete_actions"}:
        assert found[name].ravel() == pytest.approx(expected[name].ravel(), abs=2e-5), name


@system
@pytest.mark.parametrize("name", CASES)
def test_an_exported_checkpoint_equals_its_own_model(reference, cli, tmp_path, name):
    case = CASES[name]
    folder = reference / name / case.behaviour
    # As after a crash, with no model beside it.
    (alone := tmp_path / "crashed" / case.behaviour).mkdir(parents=True)
    shutil.copy(folder / "checkpoint.pt", alone)
    shapes = ", ".join("x".join(map(str, shape)) for shape in case.shapes)
    status, _, err = cli("export", alone.parent, "--observations", shapes)
    assert status == 0, err
    ours = Path("exports", f"{case.behaviour}.onnx")
    assert_same_model(ours, folder / f"{case.behaviour}-{STEPS}.onnx", case)
    assert cli("export", folder, "--out", "beside")[0] == 0
    assert Path("beside", ours.name).read_bytes() == ours.read_bytes()


@system
@pytest.mark.parametrize("name", [n for n, case in CASES.items() if case.trainer != "poca"])
def test_the_critic_is_taken_over(reference, name):
    case = CASES[name]
    checkpoint = MlAgentsCheckpoint(reference / name / case.behaviour / "checkpoint.pt")
    description = describe(checkpoint, case.shapes)
    seen = {f"observation/obs_{i}": torch.tensor(a) for i, a in enumerate(observations_for(case))}
    seen["observation/action_mask"] = torch.ones(ROWS, sum(case.branches))
    expected = torch.load(reference / name / "expected.pth", weights_only=True)["critic"]
    if case.trainer == "sac":
        state, has_critic = convert(checkpoint, description, spec := Sac.Settings(name="sac"))
        network = network_with(description, state.weights)
        sac = Sac(spec, {"a": network}, LearnerInfo(torch.device("cpu")))
        load_arrays(sac.aux_modules, state.aux_modules)
        choices = torch.tensor([1.0, 0, 0, 0, 1][: sum(case.branches)]).expand(ROWS, -1)
        values = sac.target(
            network.prepare(seen), torch.full((ROWS, case.continuous), 0.5), choices
        )
        values, expected = (
            values[0, :, 0],
            expected[:, [0, 4]].mean(1) if case.branches else expected,
        )
    else:
        description = description.with_network(shared_trunk=case.shared_critic)
        state, has_critic = convert(checkpoint, description, PpoSpec(name="ppo"))
        network = network_with(description, state.weights)
        memory = torch.zeros(ROWS, size) if (size := network.rnn_state_size) else None
        values = network.values(network(seen, memory)[1])
    assert has_critic
    assert values.tolist() == pytest.approx(expected.tolist(), abs=2e-5)


def test_a_real_checkpoint_with_discrete_actions_equals_its_model(cli):
    folder = unity_file("checkpoints/surfers")
    assert cli("export", folder / "checkpoint.pt")[0] == 0
    rng = np.random.default_rng(0)
    inputs = {f"obs_{i}": rng.normal(0, 3, (300, size)) for i, size in enumerate([45, 45, 3])}
    inputs = {k: np.float32(v) for k, v in (inputs | {"action_masks": np.ones((300, 3))}).items()}
    ours, theirs = (
        outputs_of(model, inputs)["deterministic_discrete_actions"]
        for model in ("exports/surfers.onnx", folder / "My Behavior.onnx")
    )
    assert len(np.unique(theirs)) == 3
    assert (ours == theirs).all()


def test_a_real_checkpoint_with_continuous_actions_samples_as_its_model_does(cli):
    folder = unity_file("checkpoints/hideseek-ppo")
    assert cli("export", folder)[0] == 0
    seen = np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32).repeat(10_000, 0)
    ours, theirs = (
        outputs_of(model, {"obs_0": seen})["continuous_actions"].reshape(8, -1, 2)
        for model in ("exports/hideseek-ppo.onnx", folder / "Seeker.onnx")
    )
    assert ours.mean(1) == pytest.approx(theirs.mean(1), abs=0.015)
    assert ours.std(1) == pytest.approx(theirs.std(1), abs=0.015)
    assert theirs.mean(1).std() > 0.05


class Command:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("content", [{"Policy": Command()}, {"Policy": {}}, b"not a checkpoint"])
def test_a_file_that_is_not_only_weights_is_refused_and_never_run(cli, content):
    file = Path("checkpoint.pt")
    file.write_bytes(content) if isinstance(content, bytes) else torch.save(content, file)
    status, _, err = cli("export", file)
    assert (status, "is damaged, or holds more than" in err) == (2, True)
    assert not Path("ran").exists()


@pytest.fixture
def project(reference, cli):
    """Return a function that copies a case's run to results/first, and writes its config.yaml."""

    def project(name, more=None, **settings):
        case = CASES[name]
        shutil.copytree(reference / name, "results/first")
        block = case.block() | {"max_steps": STEPS + 400} | settings
        block["hyperparameters"] = {"buffer_size": 200, "batch_size": 50, "learning_rate": 0}
        Path("config.yaml").write_text(
            yaml.safe_dump({"behaviors": {case.behaviour: block}, **(more or {})})
        )
        return [
            "--exp",
            "config.yaml",
            "--env",
            player(name)["path"],
            "--local",
            "--set=report=false",
        ]

    return project


@system
def test_resuming_keeps_the_steps_the_lesson_and_the_rating_and_changes_no_file(project, cli):
    until = {"behavior": "Recall", "threshold": 99}
    lessons = [{"name": n, "value": 1, "completion_criteria": until} for n in "abc"]
    more = {"environment_parameters": {"delay": {"curriculum": lessons}}}
    flags = [*project("recall", more, self_play={}), "--run-id", "first", "--resume"]
    Path("results/first/run_logs").mkdir()
    status = {"delay": {"lesson_num": 1}, "Recall": {"elo": 1350.5}, "metadata": {}}
    Path("results/first/run_logs/training_status.json").write_text(json.dumps(status))
    before = fingerprint(Path("results/first"))
    status, _, err = cli("train", *flags)
    assert status == 0, err
    run = Path("results/config/first")
    first = lines(run)[0]
    assert STEPS < first["policy_agent_steps"]["Recall"] < STEPS + 300
    assert first["lesson"] == {"delay": "b"}
    assert first["self_play"]["elo"]["Recall"] == 1350.5
    assert fingerprint(Path("results/first")) == before

    # The same command then goes on with our run.
    assert cli("train", *flags, f"--set=behaviors.Recall.max_steps={STEPS + 800}")[0] == 0
    assert len(summary(run)["attempts"]) == 2


@system
@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({"init_path": "results/first/Relay/checkpoint.pt"}, ["--run-id", "second"]),
        ({}, ["--initialize-from", "first", "--run-id", "second"]),
        ({}, ["--resume", "--run-id", "first", "--inference"]),
    ],
    ids=["init_path", "initialize-from", "inference"],
)
def test_a_run_starts_as_the_checkpoint_with_its_own_kind_of_attention(
    project, cli, settings, flags
):
    status, out, err = cli("train", *project("relay", max_steps=400, **settings), *flags)
    assert status == 0, err
    assert f"checkpoint.pt, at step {STEPS:,}." in out + err
    (run,) = Path("results/config").iterdir()
    assert summary(run)["policy_agent_steps"]["Relay"] < STEPS
    theirs = f"results/first/Relay/Relay-{STEPS}.onnx"
    assert_same_model(run / "exports" / "Relay.onnx", theirs, CASES["relay"])


@system
@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--set=behaviors.Recall.max_steps=1000"], 2, "Raise max_steps"),
        (
            ["--set=behaviors.Recall.network_settings.num_layers=3"],
            2,
            "has network.hidden [24, 24]",
        ),
        (["--set=behaviors.Recall.trainer_type=sac"], 2, "need ppo or poca"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_explained(project, cli, flags, status, message):
    found, out, err = cli("train", *project("recall"), "--run-id", "first", "--resume", *flags)
    assert (found, message in out + err) == (status, True), out + err


@system
def test_a_checkpoint_of_another_build_is_explained(project, cli):
    flags = [*project("recall"), "--env", player("balance")["path"], "--run-id=first", "--resume"]
    Path("results/first/Recall").rename("results/first/Balance")
    Path("config.yaml").write_text(Path("config.yaml").read_text().replace("Recall", "Balance"))
    status, out, err = cli("train", *flags)
    assert (status, "but the game has" in out + err) == (1, True), out + err


@pytest.mark.parametrize("flags", [["--resume", "--run-id=first"], ["--initialize-from=first"]])
def test_a_behaviour_without_a_checkpoint_takes_no_other_behaviours(project, cli, flags):
    others = {"Hen": {"trainer_type": "ppo", "network_settings": {"hidden_units": 8}}}
    flags = [*project("recall"), *flags, "--dry-run"]
    config = yaml.safe_load(Path("config.yaml").read_text())
    Path("config.yaml").write_text(yaml.safe_dump({"behaviors": config["behaviors"] | others}))
    status, _, err = cli("train", *flags)
    assert status == 0, err


@pytest.mark.parametrize(
    ("behaviours", "progress", "sources"),
    [
        (["Fox", "Hen"], False, {"Fox": "Fox"}),
        (["Hen", "Owl"], True, {"Fox": "Fox"}),
        (["*"], True, {"Fox": "Fox"}),
        (["*"], False, {"Fox": "Fox", "Hen": "Fox"}),
        (["Hen"], True, {"Fox": "Fox", "Hen": "Fox"}),
    ],
)
def test_a_lone_behaviour_starts_others_only_if_it_does_not_go_on(behaviours, progress, sources):
    env = {"kind": "unity", "behaviours": behaviours}
    by_role = {"policies": {"sharing": "by_role"}}
    start = {"run": "first", "progress": progress}
    spec = Spec.model_validate(
        {"name": "next", "env": env, "init_from": start, "stop": {"env_steps": 1}} | by_role
    )
    assert pair_policies(spec, ["Fox"], ["Fox", "Hen"]) == sources


@system
def test_a_finished_behaviour_lets_the_others_go_on(project, cli):
    flags = [*project("recall"), "--run-id=first", "--resume"]
    shutil.copytree("results/first/Recall", "results/first/Done")
    (block,) = yaml.safe_load(Path("config.yaml").read_text())["behaviors"].values()
    behaviours = {"Recall": block, "Done": block | {"max_steps": STEPS}}
    Path("config.yaml").write_text(yaml.safe_dump({"behaviors": behaviours}))
    status, _, err = cli("train", *flags)
    assert status == 0, err
    steps = summary(Path("results/config/first"))["policy_agent_steps"]
    assert (steps["Done"], steps["Recall"] >= STEPS + 400) == (STEPS, True)


def test_an_older_model_beside_a_checkpoint_gives_the_size_of_its_vector(reference, cli):
    shutil.copytree(reference / "poca" / "Agent", "Agent")
    for file in Path("Agent").glob("*.onnx"):
        model = onnx.load(file)
        next(each for each in model.graph.input if each.name == "obs_0").name = "vector_observation"
        onnx.save(model, file)
    status, _, err = cli("export", "Agent/checkpoint.pt")
    assert status == 0, err
    assert_same_model(
        "exports/Agent.onnx", next(reference.glob("poca/Agent/*.onnx")), CASES["poca"]
    )


def test_a_checkpoint_without_actions_is_called_that(reference, cli):
    parts = torch.load(reference / "poca" / "Agent" / "checkpoint.pt")
    parts["Policy"] = {key: each for key, each in parts["Policy"].items() if "action" not in key}
    torch.save(parts, "checkpoint.pt")
    assert "has no layer that chooses actions" in cli("export", "checkpoint.pt")[2]
