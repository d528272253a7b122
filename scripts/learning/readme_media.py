"""Makes the README's picture and clip from a run that has a report and a video. Needs Chromium."""

import argparse
import itertools
import shutil
from pathlib import Path

import av
from PIL import Image
from playwright.sync_api import sync_playwright

MEDIA = Path(__file__).resolve().parents[2] / "docs" / "media"
_QUIET = ["--disable-background-networking", "--host-resolver-rules=MAP * ^NOTFOUND"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run = parser.parse_args().run.absolute()
    MEDIA.mkdir(exist_ok=True)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)
        page = browser.new_page(viewport={"width": 1180, "height": 1240})
        page.goto((run / "report.html").as_uri())
        page.screenshot(path=MEDIA / "report.png")
    with av.open(str(min(run.rglob("evaluations/*/own.mp4")))) as video:
        frames = [each.to_image() for each in itertools.islice(video.decode(video=0), 400, 520)]
    # One palette for all frames, at the world's own size, keeps the file small.
    frames = [frame.reduce(2) for frame in frames]
    palette = frames[-1].quantize(48, Image.Quantize.MAXCOVERAGE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(MEDIA / "clean_up.gif", save_all=True, append_images=rest, duration=80, loop=0)


if __name__ == "__main__":
    main()
