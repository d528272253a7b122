"""Runs that a release stored still load, evaluate, export, report and resume.

The folders in `stored_runs/` are never regenerated. Those that `tests.support.storing` has a kind
for were made by commit d18833b, and the others by 85c2338. `stored_runs/actions.json` holds what
`greedy_actions` gave for each policy then. The paths in their specs do not exist: a run
must work after it has been moved.
"""

import json
import shutil

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

import harness
from harness.data.experience import Experience
from harness.store.run_folder import RunFolder
from tests.golden.expectations import departures
from tests.golden.outcome import differences, last_checkpoint, read_checkpoint, read_json, runs_in
from tests.support import (
    ROOT,
    assert_curves_are_whole,
    lines,
    score,
    storing,
    summary,
    tensorboard_points,
)
from tests.support.fixed_actions import exported_actions, greedy_actions

STORED = ROOT / "tests" / "stored_runs"
NAMES = sorted(path.name for path in STORED.iterdir() if path.is_dir())
# For these, it is recorded how the release that made them went on with them.
CONTINUED = [name for name in NAMES if name.split("-", 2)[-1] in storing.KINDS]
# That release dealt each batch out to its learners, which no run of equal workers repeats.
CONTINUED.remove("format-1-learners")
UNITY_BUILD = ROOT / "tests" / "players" / "duel.x86_64"
# With gradients clipped to nothing, a step leaves the weights alone and only decays Adam's moments.
STANDSTILL = {"algorithm.learning_rate": 0, "algorithm.max_gradient_norm": 1e-30}
REPLAY_STANDSTILL = {"algorithm.tau": 1e-30, "algorithm.warmup": 0}
DECAYS = {"exp_avg": 0.9, "exp_avg_sq": 0.999}

# Someone else made these runs.
TRUST = "--trust-code"
OPTIONS = {"local": True, "quiet": True, "trust_code": True}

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
    status, _, errors = cli("export", run if "phases" in summary(run) else folder, TRUST)
    assert status == 0, errors
    for name in read_json(last_checkpoint(folder) / "manifest.json")["scores"]:
        policy = folder / "policies" / name
        model = folder / "exports" / f"{name}.onnx"
        assert_recorded(exported_actions(model, read_json(policy / "policy.json")), policy, run)


@every_run
def test_it_is_evaluated(run, cli):
    before = set(run.rglob("results.json"))
    flags = [f"--set={key}={value}" for key, value in moved_build(run).items()]
    status, output, errors = cli("evaluate", run, *flags, *storing.EVALUATION, TRUST)
    assert status == 0, errors
    entries = json.loads(output)
    assert [entry["episodes"] for entry in entries] == [3] * len(open_runs(run))
    assert len(set(run.rglob("results.json")) - before) == len(entries)
    for folder, entry in zip(open_runs(run), entries, strict=True):
        # A run's first evaluation was made with the same flags.
        for stored in sorted(before & set(folder.glob("evaluations/*/results.json")))[:1]:
            (then,) = read_json(stored)["scenarios"]
            for key in ("length", "focal_per_capita_return", "standard_error"):
                assert entry[key] == pytest.approx(then[key], abs=1e-4)


@every_run
def test_every_stored_score_is_loaded(run):
    stored = [read_json(path) for path in run.rglob("results.json")]
    kinds = ("scenarios", "line_ups", "cross_play")
    entries = [entry for each in stored for kind in kinds for entry in each.get(kind, [])]
    results = harness.load_results(run)
    scores = [entry["focal_per_capita_return"] for entry in entries]
    loaded = results.evaluations.get("focal_per_capita_return", [])
    np.testing.assert_array_equal(
        np.sort(np.array(loaded, float)), np.sort(np.array(scores, float))
    )
    assert len(results.metrics) == sum(len(lines(folder)) for folder in runs_in(run))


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
    firsts = [sorted(run.glob("evaluations/*/results.json"))[:1] for run in runs]
    evaluations = [e for paths in firsts for p in paths for e in read_json(p).get("scenarios", [])]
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


@pytest.mark.parametrize("name", CONTINUED)
def test_it_goes_on_as_it_did_in_the_release_that_stored_it(name, run):
    found = departures(name, storing.resume(run).folder)
    assert not found, "\n".join([f"{len(found)} differences:", *found[:20]])


@pytest.mark.parametrize("name", ["format-1-games", "format-1-replay", "format-1-code"])
def test_it_would_go_on_otherwise_without_what_was_in_play(name, run):
    shutil.rmtree(last_checkpoint(run) / "experience")
    assert departures(name, storing.resume(run).folder)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in CONTINUED])
def test_it_resumes_with_all_of_its_state(run):
    """It goes on for two env steps, in which no episode ends."""
    steps = summary(open_runs(run)[0])["env_steps"]
    overrides = standstill(run) | {"stop.env_steps": steps + 2}
    result = harness.run(resume=run, overrides=overrides, **OPTIONS)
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


@pytest.mark.parametrize("name", ["format-1-learners"])
def test_each_of_several_learners_goes_on_with_its_replay_buffer_and_its_share_of_the_games(run):
    def replay():
        return Experience.from_files(RunFolder(run).checkpoints.latest()[0].experience()).replay

    old = replay()
    harness.run(resume=run, overrides={"stop.env_steps": storing.STORED_AT + 2}, **OPTIONS)
    new = replay()
    assert len(old) == 2
    assert new.keys() == old.keys()
    for key, rows in old.items():
        added = new[key].added - rows.added
        assert added > 0
        for name, column in rows.columns.items():
            kept = new[key].columns[name][:-added]
            np.testing.assert_array_equal(kept, column[-len(kept) :])
    resources = spec_of(run)["resources"]
    assert (resources["runners"], resources["envs_per_runner"]) == (2, 1)


@pytest.mark.parametrize("name", ["format-1-pbt"])
def test_a_population_of_trials_goes_on_in_its_generation(run):
    """It was interrupted as its second generation ended, before a copy had been taken up."""
    stored = read_json(run / "trials.json")
    harness.run(resume=run, **OPTIONS)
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
    harness.run(resume=run, overrides={"stop.env_steps": 160}, **OPTIONS)
    episodes = lines(run, "episodes.jsonl")[before:]
    assert "veteran" in {agent["policy"] for each in episodes for agent in each["agents"].values()}


@pytest.mark.parametrize("name", ["format-1-mappo", "format-1-sac"])
def test_a_new_run_takes_over_its_weights_and_critics(run, tmp_path):
    overrides = standstill(run) | {"stop.env_steps": 2}
    options = {"results_dir": tmp_path, **OPTIONS}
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
    result = harness.run(resume=run, overrides={"stop.env_steps": 1100}, **OPTIONS)
    assert_curves_are_whole(run, range(100, 1101, 100))
    assert score(result.policies["shared"], "envs.probes:Identity") == 10
