"""A report, from training to a real browser."""

import pytest

from tests.harness.reporting.test_suite_table import KITCHEN, SMALL, write_run
from tests.scored_games import Rude
from tests.support.servers import program

pytestmark = pytest.mark.system

QUIET_BROWSER = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-quic", "--no-first-run", "--host-resolver-rules=MAP * ^NOTFOUND"),
]


def test_no_table_is_cut_off_in_a_window_of_a_usual_width(cli, tmp_path):
    from playwright.sync_api import sync_playwright

    browser = program("chromium", "chromium-browser", "google-chrome")
    substrate = "chemistry__three_metabolic_cycles_with_plentiful_distractors"
    baselines = dict.fromkeys([f"{substrate}_0", f"{KITCHEN}_2"], SMALL["coins_0"])
    for name in baselines:
        write_run(tmp_path / "suite", name[:-2], 0, {name: -1234.5}, baselines)
    assert cli("report", "suite", "--label", r"A long name, with $\beta=0.5$")[0] == 0
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser, args=QUIET_BROWSER).new_page()
        page.set_viewport_size({"width": 1200, "height": 800})
        page.goto((tmp_path / "suite" / "report.html").as_uri())
        hidden = page.eval_on_selector_all(
            ".table", "a => a.map(t => t.scrollWidth - t.clientWidth)"
        )
        assert hidden == [0] * 5
        assert 20 < page.locator("th img").evaluate("image => image.naturalWidth") < 80


def test_three_commands_give_a_page_that_a_browser_shows_without_a_network(cli, tmp_path):
    from playwright.sync_api import sync_playwright

    browser = program("chromium", "chromium-browser", "google-chrome")
    sets = [
        "env.factory=tests.scored_games:Rude",
        "description='</pre><img src=//x>'",
        "report=true",
    ]
    flags = [f"--set={each}" for each in [*sets, "policies=independent"]]
    status, out, _ = cli("train", "--exp=quick.yaml", "--local", "--seeds=2", "--run-id=a", *flags)
    run = tmp_path / "results" / "quick" / "a"
    assert status == 0
    assert out.split()[-1] == str(run / "report.html")
    assert (run / "seed-1" / "report.html").exists()
    assert cli("evaluate", run, "--video", "--episodes", 4)[0] == 0
    assert cli("evaluate", run, "--cross-play", "--episodes", 4)[0] == 0
    assert cli("report", run, "--figures", "pdf")[0] == 0

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser, args=QUIET_BROWSER).new_page()
        asked = []
        errors = []
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto((run / "report.html").as_uri())
        assert page.locator("h2").all_inner_texts() == [
            *("Result", "Learning curves", "Evaluation", "Cross-play", "Behaviour"),
            *("Social measures", "Learning", "Video", "Where the time went", "Settings"),
        ]
        images = page.eval_on_selector_all("img", "all => all.map(i => [i.alt, i.naturalWidth])")
        assert all(width > 100 for _, width in images)
        assert Rude.EVENT in [alt for alt, _ in images]
        played = "async v => { await v.play(); return [v.videoWidth, v.duration > 0.5] }"
        assert page.eval_on_selector("video", played) == [640, True]
        assert page.title() == "quick/a"
        assert page.locator("script").count() == 0
        assert "</pre><img src=//x>" in page.locator("pre").text_content()
        assert "stop.env_steps was met" in page.inner_text("body")
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert [url for url in asked if not url.startswith("data:")] == [(run / "report.html").as_uri()]
    assert errors == []
    assert (run / "report-files" / "return.pdf").read_bytes().startswith(b"%PDF")
    header = (run / "report-files" / "curves.csv").read_text().splitlines()[0]
    assert f"behaviour/{Rude.EVENT}" in header
