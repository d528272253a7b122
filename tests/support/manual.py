"""Reads the code examples of the manual's pages."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.specs import ROOT

CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# An example that begins with this comment is a file, which the page's other examples can use.
FILE_NAME = re.compile(r"(?:#|--) ([\w/]+\.(?:py|yaml|lua))\n")


def examples(page, language):
    """Return the text of each of a page's examples in this language."""
    blocks = CODE_BLOCK.findall(page.read_text(encoding="utf-8"))
    return [code for marked_as, code in blocks if marked_as == language]


def write_files(page, folder=Path()):
    """Write the examples that are files into a folder."""
    for code in [*examples(page, "python"), *examples(page, "yaml"), *examples(page, "lua")]:
        if named := FILE_NAME.match(code):
            (folder / named[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / named[1]).write_text(code, encoding="utf-8")


def install_wheel(folder):
    """Build the package's wheel, and return the folder that it is unpacked in."""
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "installed")
    return folder / "installed"


def run_on_wheel(installed, script, folder):
    """Run a shell script in a folder, on the package as a wheel has it, and return its output."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"PATH": path, "PYTHONPATH": str(installed)}
    done = subprocess.run(
        ["sh", "-ec", script], cwd=folder, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def shortened_script(page, shorter):
    """Return a page's shell commands, with each key of `shorter` replaced by its value."""
    script = "".join(examples(page, "sh"))
    for long, short in shorter.items():
        assert long in script
        script = script.replace(long, short)
    return script
