"""The tutorial's files and commands, with short budgets, on the package as a wheel has it."""

import pytest

from tests.support import ROOT
from tests.support.bots import DATA
from tests.support.manual import run_on_wheel, shortened_script, write_files

PAGE = ROOT / "docs" / "tutorial.md"
SHORTER = {
    "--seeds 3": "--seeds 2 --local --set stop.env_steps=4096 --set env.max_length=50",
    "--episodes 20": "--episodes 2",
    "--episodes 5": "--episodes 1 --local",
    "--bots download": f"--bots '{DATA}/bots'",
    "--baselines download": f"--baselines '{DATA}/meltingpot-results-2.1.1.feather'",
}


@pytest.mark.system
def test_the_tutorial_ends_with_a_figure_and_a_table(wheel, tmp_path):
    write_files(PAGE, tmp_path)
    script = shortened_script(PAGE, SHORTER)
    if not DATA.exists():  # DeepMind's bots are not part of the project.
        script = "".join(line for line in script.splitlines(True) if "--bots" not in line)
    output = run_on_wheel(wheel, script, tmp_path)
    assert "social/sustainability" in output
    files = tmp_path / "paper-files"
    assert len(list(files.glob("*.pdf"))) >= 3
    table = (files / "evaluation.tex").read_text()
    assert [f"weight={each} & 2 & $" in table for each in (0, 0.5, 2)] == [True] * 3
    assert ("Scenario score" in table) == DATA.exists()
