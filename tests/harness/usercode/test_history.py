"""What a run's weights have met, and what is derived for attempts without records."""

import json
import shutil

import pytest

from harness.store import exposure
from harness.store.run_folder import RunFolder
from harness.usercode import history
from tests.support import summary

SCENARIO = "commons_harvest__open_0"


def forget_records(run):
    """Leave a run's attempts as the first format had them."""
    stored = summary(run)
    for attempt in stored["attempts"]:
        attempt |= dict.fromkeys(["env_steps", "code", "game", "changes", "met"])
    (run / "summary.json").write_text(json.dumps(stored))


def expose(run):
    """Make a run's last attempt one that trained in the scenario."""
    stored = summary(run)
    stored["attempts"][-1]["met"] = [SCENARIO]
    (run / "summary.json").write_text(json.dumps(stored))


def met(run):
    return summary(run)["attempts"][-1]["met"]


def test_exposure_passes_through_init_from_and_phases_and_outlives_the_parent(lab):
    parent = lab.train("parent")
    assert met(parent) == []
    expose(parent)
    child = lab.train("child", "--init-from", parent, phases=[{"name": "a"}, {"name": "b"}])
    shutil.rmtree(parent)
    grandchild = lab.train("grandchild", "--init-from", child)
    shutil.rmtree(child)
    lab.ok("train", "--resume", grandchild, "--local", "--set=stop.env_steps=200")
    assert met(grandchild) == [SCENARIO]


def test_a_run_records_which_weights_it_started_from(lab):
    parent = lab.train("parent")
    children = [lab.train(name, "--init-from", parent) for name in ("first", "second")]
    lab.ok("train", "--resume", parent, "--local", "--set=stop.env_steps=200")
    children.append(lab.train("late", "--init-from", parent))
    first, second, late = (summary(each)["attempts"][0]["parent"] for each in children)
    assert first == second != late
    assert summary(parent)["attempts"][0]["parent"] is None


def test_exposure_passes_through_population_based_training(lab):
    sweep = {
        "parameters": {"algorithm.learning_rate": [1e-9, 0.02]},
        "scheduler": {"name": "pbt", "env_steps": 200},
    }
    run = lab.train(sweep=sweep, stop={"env_steps": 600})
    copy = json.loads((run / "trials.json").read_text())["copies"][0]
    expose(run / copy["from"])
    lab.ok("train", "--resume", run, "--local", "--set=stop.env_steps=700")
    assert met(run / copy["trial"]) == [SCENARIO]


def test_without_records_exposure_is_read_from_the_specs(lab):
    parent = lab.train("parent")
    child = lab.train("child", "--init-from", parent)
    for run in (parent, child):
        forget_records(run)
    spec = parent / "spec.yaml"
    spec.write_text(spec.read_text().replace("env:\n", f"env:\n  scenario: {SCENARIO}\n", 1))
    assert SCENARIO in exposure.met_by(RunFolder(child))


def test_credentials_that_were_copied_before_still_serve_and_are_pointed_out(lab):
    lab.write("own_pay", "PAY = 1.0\nopen(__file__.replace('own_pay.py', 'keys.json')).close()")
    (lab.project / "keys.json").write_text('{"api_key": "made-up-12345"}')
    run = lab.train(env="own_game:Game")
    forget_records(run)
    shutil.copy(lab.project / "keys.json", run / "code")
    shutil.rmtree(lab.project)
    said = lab.ok("train", "--resume", run, "--local", "--set=stop.env_steps=200", "--trust-code")
    assert "before you share it: keys.json" in said


@pytest.mark.parametrize("by_file", [False, True])
def test_without_records_code_and_changes_are_read_from_the_folder(lab, by_file):
    run = lab.train("run", "--set", "algorithm.entropy=0.25", env="own_game:Game")
    lab.write("own_pay", "PAY = 2.0")
    flags = ("--local", "--set=stop.env_steps=200", "--accept-changes")
    if by_file:
        (spec := run / "spec.yaml").write_text(spec.read_text().replace("py: 0.25", "py: 0.5"))
    lab.ok("train", "--resume", run, *flags, *["--set=algorithm.entropy=0.5"] * (not by_file))
    recorded = summary(run)["attempts"]
    forget_records(run)
    (run / "code" / "earlier-versions").rename(run / "code" / ".earlier")
    lab.forget()
    for derived, known in zip(history.attempts_of(RunFolder(run)), recorded, strict=True):
        assert derived["code"] == known["code"]
        assert sorted(map(str, derived["changes"])) == sorted(map(str, known["changes"]))
    assert lab.ran == set()
