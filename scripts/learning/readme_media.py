"""Makes the README's picture of a run's report, and its clips of the suite's policies.

The picture needs Chromium.
"""

import argparse
import itertools
import shutil
import tempfile
from pathlib import Path

import av
from learning_results import ROOT, run
from PIL import Image

MEDIA = ROOT / "docs" / "media"
# Each clip's substrate, and its first frame.
CLIPS = {"clean_up": 400, "collaborative_cooking__ring": 100, "coop_mining": 100}
_FRAMES = 120
_QUIET = ["--disable-background-networking", "--host-resolver-rules=MAP * ^NOTFOUND"]


def write_picture(folder: Path) -> None:
    """Write the top of a run's report."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)
        page = browser.new_page(viewport={"width": 1180, "height": 1240})
        page.goto((folder.absolute() / "report.html").as_uri())
        page.screenshot(path=MEDIA / "report.png")


def write_clip(substrate: str, start: int) -> None:
    """Write a part of an episode in which the suite's policy plays with copies of itself."""
    with tempfile.TemporaryDirectory() as scratch:
        kept = ROOT / f"results/reference/suite/{substrate}-seed-0"
        copy = shutil.copytree(kept, Path(scratch, "run"), ignore=shutil.ignore_patterns("eval*"))
        run(["evaluate", str(copy), "--episodes", "1", "--video", "--local"])
        with av.open(str(min(copy.rglob("own.mp4")))) as video:
            shown = itertools.islice(video.decode(video=0), start, start + _FRAMES)
            # One palette for all frames, at half the size, keeps the file small.
            frames = [each.to_image().reduce(2) for each in shown]
    palette = frames[-1].quantize(48, Image.Quantize.MAXCOVERAGE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(MEDIA / f"{substrate}.gif", save_all=True, append_images=rest, duration=80, loop=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, nargs="?", help="without it, the picture stays")
    if folder := parser.parse_args().run:
        write_picture(folder)
    for substrate, start in CLIPS.items():
        write_clip(substrate, start)


if __name__ == "__main__":
    main()
