"""The suite's kept policies play, and the published scores are theirs."""

import json
import shutil

from tests.support import ROOT

KEPT = ROOT / "results/reference/suite"
ROWS = json.loads((ROOT / "results/reference/scores.json").read_text())["rows"]
SCORED = [row for row in ROWS if row["substrate"]]


def test_the_manual_has_the_recorded_scores():
    page = (ROOT / "docs/scores.md").read_text()
    for row in SCORED:
        (line,) = [x for x in page.splitlines() if x.startswith(f"| `{row['substrate']}`")]
        assert f"| {row['score']:z.2f} | {row['uncapped_score']:z.2f} |" in line


def test_every_scored_substrate_has_a_policy_and_all_fit_into_25_megabytes():
    files = {each.parents[2].name: each for each in KEPT.glob("*/policies/*/latest.safetensors")}
    assert {f"{row['substrate']}-seed-0" for row in SCORED} <= files.keys()
    assert sum(each.stat().st_size for each in files.values()) < 25e6


def test_a_kept_cook_still_earns_its_return_beside_an_idle_partner(tmp_path, cli):
    substrate = "collaborative_cooking__cramped"
    run = shutil.copytree(KEPT / f"{substrate}-seed-0", tmp_path / "run")
    flags = "--scenario", f"{substrate}_2", "--episodes", "3", "--local", "--json"
    (entry,) = json.loads(cli("evaluate", run, *flags)[1])
    assert entry["focal_per_capita_return"] > 400
