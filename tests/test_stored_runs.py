"""Runs that a release stored still load, evaluate, export, report and resume.

The folders in `stored_runs/` are never regenerated. Those named `format-1-KIND` were made by commit
85c2338, as was `stored_runs/actions.json`, which holds what `greedy_actions` gave for each policy.
The paths under /srv in their specs do not exist: a run must work after it has been moved.
"""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import yaml
from safetensors.numpy import load_file

import harness
from tests.golden.outcome import differences, last_checkpoint, read_checkpoint, read_json, runs_in
from tests.support import ROOT, assert_curves_are_whole, lines, score, summary, tensorboard_points

STORED = ROOT / "tests" / "stored_runs"
NAMES = sorted(path.name for path in STORED.iterdir() if path.is_dir())
UNITY_BUILD = ROOT / "tests" / "players" / "duel.x86_64"
STEPS = 12
# With gradients clipped to nothing, a step leaves the weights alone and only decays Adam's moments.
STANDSTILL = {"algorithm.learning_rate": 0, "algorithm.max_gradient_norm": 1e-30}
REPLAY_STANDSTILL = {"algorithm.tau": 1e-30, "algorithm.warmup": 0}
DECAYS = {"exp_avg": 0.9, "exp_avg_sq": 0.999}

every_run = pytest.mark.parametrize("name", NAMES)


@pytest.fixture
def run(name, tmp_path):
    """Return a copy of the named stored run."""
    return shutil.copytree(STORED / name, tmp_path / name)


def open_runs(run):
    """Return the folders that commands act on: the run itself, its last phase, or its trials."""
    return runs_in(run)[-1:] if "phases" in summary(run) else runs_in(run)


def spec_of(run):
    """Return a run's stored spec as plain data."""
    return yaml.safe_load((run / "spec.yaml").read_text())


def moved_build(run):
    """Return the override that tells a Unity run where its build is now."""
    return {"env.path": str(UNITY_BUILD)} if run.name.endswith("unity") else {}


def standstill(run):
    """Return the overrides under which the run takes gradient steps that change no network."""
    if spec_of(open_runs(run)[0])["algorithm"]["name"] in ("dqn", "sac"):
        return STANDSTILL | REPLAY_STANDSTILL | {"algorithm.agent_steps_per_gradient": 1}
    return STANDSTILL | moved_build(run)


def fixed_observations(description):
    """Yield the same observations every time: for each step, a batch of two for each part."""
    random = np.random.RandomState(0)  # Its numbers are frozen across NumPy's versions.
    for _ in range(STEPS):
        batches = {}
        for part in description["observations"]:
            shape = (2, *part["shape"])
            if part["kind"] == "pixels":
                batch = random.randint(256, size=shape) * (random.rand(*shape) < random.rand())
            elif part["kind"] == "mask":
                batch = np.arange(shape[1]) != random.randint(shape[1], size=(2, 1))
            else:
                batch = random.uniform(-3, 3, shape) * (part["kind"] == "numbers")
            batches["/".join(part["path"])] = batch.astype(part["dtype"])
        yield batches


def greedy_actions(folder):
    """Return the saved policy's actions, as [step, agent, number], for the fixed observations."""
    description = read_json(folder / "policy.json")
    policy = harness.load_policy(folder)
    agents = [*description["agents"], "a", "b"][:2]
    steps = []
    for batches in fixed_observations(description):
        seen = [{key: batch[row] for key, batch in batches.items()} for row in (0, 1)]
        observations = {
            agent: parts.get("", parts) for agent, parts in zip(agents, seen, strict=True)
        }
        actions = policy.act(observations, greedy=True).values()
        steps.append([np.hstack([*a.values()] if isinstance(a, dict) else [a]) for a in actions])
    return np.array(steps, float)


def exported_actions(model, description):
    """Return what `greedy_actions` does, from an ONNX file with the documented inputs."""
    session = onnxruntime.InferenceSession(model)
    shapes = {each.name: each.shape[1:] for each in session.get_inputs()}
    names = [each.name for each in session.get_outputs()]
    carried = {"memory": "next_memory", "previous_action": "greedy_next_previous_action"}
    state = {key: np.zeros((2, *shapes[key]), np.float32) for key in carried if key in shapes}
    if "previous_action" in state:
        choices = sum(len(part["sizes"]) for part in description["actions"])
        state["previous_action"][:, :choices] = -1
    steps = []
    for batches in fixed_observations(description):
        if description.get("is_for_unity"):
            inputs = {"obs_0": batches["obs_0"], "action_masks": batches["action_mask"]}
            wanted = ["deterministic_discrete_actions"]
        else:
            inputs = {f"observation/{key}".rstrip("/"): batch for key, batch in batches.items()}
            inputs |= state | {"agent_index": np.arange(2)}
            wanted = ["/".join(["greedy_action", *part["path"]]) for part in description["actions"]]
        found = session.run(None, {key: inputs[key] for key in shapes})
        outputs = dict(zip(names, found, strict=True))
        state = {key: outputs[carried[key]] for key in state}
        steps.append(np.hstack([outputs[key].reshape(2, -1) for key in wanted]))
    return np.array(steps, float)


def assert_recorded(actions, policy_folder, run):
    """Check `actions` against those that the release's policy took."""
    recorded = read_json(STORED / "actions.json")[run.name]
    expected = recorded[policy_folder.relative_to(run).as_posix()]
    np.testing.assert_allclose(actions, expected, atol=2e-5)


@every_run
def test_its_policies_act_as_they_did(run):
    for folder in runs_in(run):
        policies = sorted(folder.glob("policies/*"))
        assert [each.name for each in policies] == sorted(
            read_json(last_checkpoint(folder) / "manifest.json")["scores"]
        )
        for policy in policies:
            assert_recorded(greedy_actions(policy), policy, run)


@every_run
def test_its_exports_act_as_its_policies_did(run, cli):
    folder = open_runs(run)[0]
    shutil.rmtree(folder / "exports", ignore_errors=True)
    status, _, errors = cli("export", run if "phases" in summary(run) else folder)
    assert status == 0, errors
    for name in read_json(last_checkpoint(folder) / "manifest.json")["scores"]:
        policy = folder / "policies" / name
        model = folder / "exports" / f"{name}.onnx"
        assert_recorded(exported_actions(model, read_json(policy / "policy.json")), policy, run)


@every_run
def test_it_is_evaluated(run, cli):
    before = set(run.rglob("results.json"))
    flags = [f"--set={key}={value}" for key, value in moved_build(run).items()]
    flags += ["--local", "--json", "--episodes=3", "--max-length=10"]
    status, output, errors = cli("evaluate", run, *flags)
    assert status == 0, errors
    entries = json.loads(output)
    assert [entry["episodes"] for entry in entries] == [3] * len(open_runs(run))
    assert len(set(run.rglob("results.json")) - before) == len(entries)
    for stored in before:  # It was made with the same flags.
        (then,) = read_json(stored)["scenarios"]
        for key in ("length", "focal_per_capita_return", "standard_error"):
            assert entries[0][key] == pytest.approx(then[key], abs=1e-4)


@pytest.mark.system  # Drawing a report takes seconds.
@pytest.mark.parametrize("name", ["format-1-self-play", "format-1-phases", "format-1-pbt"])
def test_it_has_a_report(run, cli):
    status, _, errors = cli("report", run)
    assert status == 0, errors
    page = (run / "report.html").read_text()
    for each in runs_in(run) if "runs" in summary(run) else [run]:
        assert f">{summary(each)['env_steps']:,}<" in page


def test_one_report_shows_them_all(cli, tmp_path):
    """Drawing a report takes seconds, so all kinds share one in the quick tier."""
    runs = [shutil.copytree(STORED / name, tmp_path / name) for name in NAMES]
    status, _, errors = cli("report", *runs, "--out", "all.html")
    assert status == 0, errors
    page = (tmp_path / "all.html").read_text()
    assert [name for name in NAMES if name not in page] == []
    evaluations = [read_json(path)["scenarios"][0] for path in tmp_path.rglob("results.json")]
    assert len(evaluations) >= 3
    tables = "".join(path.read_text() for path in tmp_path.glob("all-files/*.csv"))
    for entry in evaluations:
        assert str(entry["focal_per_capita_return"])[:6] in tables


def progress_in(checkpoint):
    """Return a checkpoint's progress, with a single curriculum where version 1 has it."""
    progress = read_json(checkpoint / "state.json")["progress"]
    return progress | progress.get("curricula", {}).get("", {})


def assert_arrays_went_on(old, new):
    """Check that every stored array was taken up, given only steps under `standstill` since."""
    assert old.keys() == new.keys()
    steps = {key: (new[key] - old[key]).item() for key in old if key.endswith("/step")}
    assert min(steps.values()) >= 0
    assert max(steps.values()) > 0
    for key, was in old.items():
        parameter, _, last = key.rpartition("/")
        if last in DECAYS:
            decayed = was * DECAYS[last] ** steps[f"{parameter}/step"]
            np.testing.assert_allclose(new[key], decayed, rtol=1e-5, atol=1e-25, err_msg=key)
        elif key.endswith("normalizer.count"):
            assert was <= new[key] < 1.2 * was, key
        elif "normalizer." in key:  # It has taken in a few more observations.
            assert np.abs(new[key] - was).sum() < 0.2 * np.abs(was).sum(), key
        elif last != "step":
            np.testing.assert_allclose(new[key], was, rtol=0, atol=1e-25, err_msg=key)


@every_run
def test_it_resumes_with_all_of_its_state(run):
    """It goes on for two env steps, in which no episode ends."""
    steps = summary(open_runs(run)[0])["env_steps"]
    overrides = standstill(run) | {"stop.env_steps": steps + 2}
    result = harness.run(resume=run, overrides=overrides, local=True, quiet=True)
    assert result.stop_criterion == "env_steps"
    for folder in open_runs(run):
        stored = STORED / run.name / folder.relative_to(run)
        # A trial of PBT goes on from the checkpoint that it has just inherited.
        start = next(stored.glob("inherited/*"), last_checkpoint(stored))
        assert_arrays_went_on(read_checkpoint(start), read_checkpoint(last_checkpoint(folder)))

        old, new = (progress_in(each) for each in (start, last_checkpoint(folder)))
        was = old.pop("counters")
        now = new["counters"]
        assert now["iterations"] == was["iterations"] + 1
        assert now["episodes"] == was["episodes"]
        assert now["agent_steps"] > was["agent_steps"]
        for policy, count in was.get("policy_agent_steps", {}).items():
            assert now["policy_agent_steps"][policy] >= count
        if "league" in old:
            old["league"]["steps_in_turn"] += 2
        # The recent episodes, the lesson, the ratings and the pool.
        assert list(differences(old, new, tolerance=lambda *_: 0)) == []

        curve = [*(line["env_steps"] for line in lines(stored)), steps + 2]
        assert lines(folder)[:-1] == lines(stored)
        assert [line["env_steps"] for line in lines(folder)] == curve
        assert [step for step, _ in tensorboard_points(folder)] == curve
        assert len(summary(folder)["attempts"]) > len(summary(stored)["attempts"])


@pytest.mark.parametrize("name", ["format-1-pbt"])
def test_a_population_of_trials_goes_on_in_its_generation(run):
    """It was interrupted as its second generation ended, before a copy had been taken up."""
    stored = read_json(run / "trials.json")
    harness.run(resume=run, local=True, quiet=True)
    trials = read_json(run / "trials.json")
    assert stored["generations"] == 2
    assert trials["generations"] == 3
    assert [copy for copy in trials["copies"] if copy["generation"] < 3] == stored["copies"]
    for folder, settings in zip(runs_in(run), stored["trials"], strict=True):
        _, _, third, _ = lines(folder)
        assert third["policies"]["shared"]["schedules"]["entropy"] == settings["algorithm.entropy"]


@pytest.mark.parametrize("name", ["format-1-population"])
def test_a_population_goes_on_with_its_copy_of_a_guest(run):
    before = len(lines(run, "episodes.jsonl"))
    harness.run(resume=run, overrides={"stop.env_steps": 160}, local=True, quiet=True)
    episodes = lines(run, "episodes.jsonl")[before:]
    assert "veteran" in {agent["policy"] for each in episodes for agent in each["agents"].values()}


@pytest.mark.parametrize("name", ["format-1-mappo", "format-1-sac"])
def test_a_new_run_takes_over_its_weights_and_critics(run, tmp_path):
    overrides = standstill(run) | {"stop.env_steps": 2}
    options = {"results_dir": tmp_path, "local": True, "quiet": True}
    result = harness.run(spec_of(run), overrides=overrides, init_from=run, **options)
    old, new = (load_file(last_checkpoint(f) / "shared.safetensors") for f in (run, result.folder))
    critics = [key for key in old if key.startswith("helpers/")]
    assert critics
    for key in [*critics, *(key for key in old if key.startswith("weights/"))]:
        np.testing.assert_allclose(new[key], old[key], rtol=0, atol=1e-25, err_msg=key)


@pytest.mark.learning
@pytest.mark.parametrize("name", ["format-1"])
def test_a_trained_run_keeps_its_score_when_it_learns_on(run):
    assert score(run / "policies" / "shared", "envs.probes:Identity") == 10
    result = harness.run(resume=run, overrides={"stop.env_steps": 1100}, local=True, quiet=True)
    assert_curves_are_whole(run, range(100, 1101, 100))
    assert score(result.policies["shared"], "envs.probes:Identity") == 10
