"""Makes NAME.exe for each stand-in, since Windows cannot start the shell scripts NAME.x86_64."""

from pathlib import Path

from distlib.scripts import ScriptMaker

FOLDER = Path(__file__).resolve().parent
SCRIPT = """
import os, runpy, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"
sys.path[0] = os.path.join(sys.path[0], "..", "..", "..")
runpy.run_module("%(module)s", run_name="__main__")
"""


def make_launchers():
    """Write the launchers that are missing. Each starts its game with this Python."""
    maker = ScriptMaker(None, str(FOLDER))
    maker.script_template, maker.variants = SCRIPT, {""}
    for build in FOLDER.glob("*.x86_64"):
        if not build.with_suffix(".exe").exists():
            maker.make(f"{build.stem} = tests.players.{build.stem}:main")


if __name__ == "__main__":
    make_launchers()
