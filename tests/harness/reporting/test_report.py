import csv
import json
import re

import pytest

from harness.reporting import build_report
from harness.store.run_folder import RunFolder
from tests.scored_games import Rude
from tests.servers import program
from tests.support import QUICK, ROOT, lines, scored_game, summary

QUIET_BROWSER = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-quic", "--no-first-run", "--host-resolver-rules=MAP * ^NOTFOUND"),
]


def table(folder, name):
    with (folder / "report-files" / f"{name}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_three_commands_give_a_page_that_a_browser_shows_without_a_network(cli, tmp_path):
    from playwright.sync_api import sync_playwright

    browser = program("chromium", "chromium-browser", "google-chrome")
    sets = [
        "env.factory=tests.scored_games:Rude",
        "description='</pre><img src=//x>'",
        "report=true",
    ]
    flags = [f"--set={each}" for each in [*sets, "policies=independent"]]
    status, out, _ = cli("train", "--exp=quick.yaml", "--local", "--seeds=3", "--run-id=a", *flags)
    run = tmp_path / "results" / "quick" / "a"
    assert (status, out.split()[-1]) == (0, str(run / "report.html"))
    assert (run / "seed-2" / "report.html").exists()
    assert cli("evaluate", run, "--video", "--episodes", 4)[0] == 0
    assert cli("evaluate", run, "--cross-play", "--episodes", 4)[0] == 0
    assert cli("report", run, "--figures", "pdf")[0] == 0

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser, args=QUIET_BROWSER).new_page()
        asked, errors = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto((run / "report.html").as_uri())
        assert page.locator("h2").all_inner_texts() == [
            *("Result", "Learning curves", "Evaluation", "Cross-play", "Behaviour"),
            *("Social measures", "Video", "Learning", "Where the time went", "Settings"),
        ]
        images = page.eval_on_selector_all("img", "all => all.map(i => [i.alt, i.naturalWidth])")
        assert all(width > 100 for _, width in images)
        assert Rude.EVENT in [alt for alt, _ in images]
        played = "async v => { await v.play(); return [v.videoWidth, v.duration > 0.5] }"
        assert page.eval_on_selector("video", played) == [64, True]
        assert (page.title(), page.locator("script").count()) == ("quick/a", 0)
        assert "</pre><img src=//x>" in page.locator("pre").text_content()
        assert "stop.env_steps was met" in page.inner_text("body")
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert [url for url in asked if not url.startswith("data:")] == [(run / "report.html").as_uri()]
    assert errors == []
    assert (run / "report-files" / "return.pdf").read_bytes().startswith(b"%PDF")
    assert f"behaviour/{Rude.EVENT}" in table(run, "curves")[0]


def test_settings_are_compared_over_their_seeds(train, cli, tmp_path):
    rates = {"slow": 1e-6, "fast": 0.01}
    for name, rate in rates.items():
        train({"seeds": 3, "algorithm.learning_rate": rate, "stop.env_steps": 800}, run_id=name)
    status, out, _ = cli("report", *(tmp_path / "quick" / name for name in rates))
    finals = [summary(run)["return_per_capita"] for run in tmp_path.glob("quick/fast/seed-*")]
    _, fast = table(tmp_path, "result")
    assert (status, fast["setting"], fast["runs"]) == (0, "fast", "3")
    assert float(fast["interquartile mean"]) == pytest.approx(sum(finals) / 3)
    assert min(finals) <= float(fast["95% low"]) < float(fast["95% high"]) <= max(finals) + 1e-9
    (pair,) = table(tmp_path, "probability-of-improvement")
    assert (pair["first"], pair["second"], float(pair["probability"])) == ("slow", "fast", 0)
    assert [row["algorithm.learning_rate"] for row in table(tmp_path, "settings")] == [
        "1e-06",
        "0.01",
    ]
    assert "fewer than 5 seeds" in out


@pytest.mark.parametrize("part", ["reset", "simulator", "decoding"])
def test_the_part_that_was_slowed_is_named(train, cli, tmp_path, part):
    train(run_id="warm-up")
    before = train(scored_game("Sluggish"), run_id="before").folder
    after = train(scored_game("Sluggish", slow=part), run_id="after").folder
    facts = json.loads((after / "summary.json").read_text())
    facts["attempts"][-1]["packages"]["torch"] = "=9.9"
    (after / "summary.json").write_text(json.dumps(facts))
    for order in ([before, after], [after, before]):
        out = cli("report", *order)[1]
        verdict = re.search(r"after takes .* as before\. The part that grew most is (\S+),.*", out)
        assert verdict[1] == f"sampling/{part}"
        assert verdict[0] in (tmp_path / "report.html").read_text()
    assert [(r["version of"], r["after"]) for r in table(tmp_path, "versions")] == [
        ("torch", "'=9.9")
    ]
    parts = {row["ms per env step"].rpartition("/")[2] for row in table(tmp_path, "slowdown")}
    assert parts >= {"reset", "simulator", "acting", "transfer", "learning", "checkpoints"}


def test_a_long_run_in_progress_gives_a_small_page(train):
    run = train().folder
    last, size = lines(run)[-1], len(build_report([RunFolder(run)]).page)
    with (run / "metrics.jsonl").open("a") as log:
        for update in range(4, 30_000):
            line = last | {"env_steps": 100 * update, "return_per_capita": update % 17}
            print(json.dumps(line), file=log)
        log.write(json.dumps(last)[:50])
    (run / "summary.json").write_text('{"format_version": 1, "sta')
    page = build_report([RunFolder(run)]).page
    assert ("2,999,900" in page, "has not finished" in page) == (True, True)
    assert len(page) < size + 150_000


def test_phases_runs_without_episodes_and_old_runs_have_reports(train, cli, tmp_path):
    phased = train({"report": True}, QUICK | {"phases": [{"name": "a"}, {"name": "b"}]})
    assert ">600<" in phased.report.read_text()
    empty = train({"stop.env_steps": 2, "report": True})
    assert "No episode has ended" in empty.report.read_text()
    old = ROOT / "tests" / "stored_runs" / "format-1"
    assert cli("report", old, phased.folder, empty.folder, "--out", tmp_path / "all.html")[0] == 0
    assert "must end in .html" in cli("report", old, "--out", tmp_path)[2]
    assert "is not a run's folder" in cli("report", "nowhere")[2]


def test_only_full_and_like_evaluations_are_pooled(train, cli):
    run = train(scored_game("Wage") | {"seeds": 2}).folder
    for flags in (["--episodes=9"], ["--episodes=1"], ["--episodes=20", "--max-length=3"]):
        cli("evaluate", run, *flags)
    cli("report", run)
    shown = [(row["episodes"], row["focal return"]) for row in table(run, "scenarios")]
    assert shown == [("9", "10.0")] * 2
    assert table(run, "result")[-1]["measure"] == "evaluated return: latest weights, sampled"
    cli("evaluate", run / "seed-0", "--greedy")
    cli("report", run)
    assert len(table(run, "result")) == 1
    assert "not all evaluated alike" in (run / "report.html").read_text()
