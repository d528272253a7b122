"""Runs a copy of this checkout with Windows' own Python, under Wine 8.

    wine.py FOLDER install         fetches Windows' Python and wheels into FOLDER
    wine.py FOLDER check           runs scripts/windows/windows_checks.py
    wine.py FOLDER run COMMAND...  runs a command in cmd, such as: scripts\\test --quick

It needs wine, micromamba and binutils. Only `install` uses the network, and it starts no Wine.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from envs.meltingpot.install import PINNED, pip_install_without_bots

ROOT = Path(__file__).resolve().parents[2]
# Only the extra `meltingpot` needs these, and Windows cannot have that.
NOT_FOR_WINDOWS = (
    *("dmlab2d", "dm-meltingpot", "tensorflow", "jax", "opencv", "libclang", "keras"),
    *("cuda-", "nvidia-", "numba-cuda"),
)
# The lock is Linux's, and names no tool that builds a package.
ALSO_NEEDED = ("colorama", "editables", "setuptools", "pip", "wheel")
# Wine 8 lacks the library that Rust's extensions get random bytes from.
RANDOM_BYTES = "LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n"


def install(folder: Path) -> None:
    """Fetch what `scripts\\test` would, so that it can set itself up without a network."""
    python = ["--platform", "win-64", "--prefix", str(folder / "python"), "python=3.11"]
    subprocess.check_call(["micromamba", "create", "--yes", "--channel", "conda-forge", *python])
    lock = (ROOT / "requirements.lock").read_text().splitlines()
    wanted = [line for line in lock if not line.startswith(("#", *NOT_FOR_WINDOWS))]
    download = ["download", "--quiet", "--no-deps", "--platform", "win_amd64"]
    download += ["--python-version", "3.11", "--dest", str(folder / "wheels")]
    subprocess.check_call([sys.executable, "-m", "pip", *download, *wanted, *ALSO_NEEDED])
    (folder / "random.def").write_text(RANDOM_BYTES)
    library = ["-m", "i386pep", "--shared", "--entry", "0", "-o", "bcryptprimitives.dll"]
    subprocess.check_call(["ld", *library, "random.def"], cwd=folder)
    source = ["--dest", str(folder / "wheels"), "--requirement", str(PINNED / "meltingpot.txt")]
    pip_install_without_bots(source, action="download").check_returncode()


def environment(folder: Path) -> dict[str, str]:
    """Return the variables for Wine, in which drive Z is this machine's root."""

    def path(name: str) -> str:
        return f"Z:{folder / name}".replace("/", "\\")

    return {
        "HOME": str(folder),
        "PATH": os.defpath,
        "LANG": "C.UTF-8",
        "WINEPREFIX": str(folder / "prefix"),
        "WINEDEBUG": "-all",
        # Use the C runtime that comes with Python, and download neither .NET nor a browser.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml=",
        "KMP_AFFINITY": "disabled",
        "WINEPATH": ";".join(map(path, ("python", "python/Library/bin"))),
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": path("wheels"),
        "PIP_COMPILE": "0",
        "HARNESS_CACHE_DIR": path("cache"),
    }


def run(folder: Path, command: list[str]) -> int:
    """Bring the copy of the checkout up to date, and run a command in it."""
    if not (folder / "prefix").exists():
        subprocess.check_call(["wineboot", "--init"], env=environment(folder))
        shutil.copy(folder / "bcryptprimitives.dll", folder / "prefix/drive_c/windows/system32")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    checkout = folder / "checkout"
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")[:-1]:
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / name, checkout / name)
    with subprocess.Popen(
        ["wine", "cmd", "/c", *command],
        cwd=checkout,
        env=environment(folder),
        # Python under Wine accepts pipes as its streams, but not every kind of file.
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as wine:
        for line in wine.stdout or ():
            print(line.decode(errors="replace").rstrip(), flush=True)
    return wine.returncode


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("action", choices=["install", "check", "run"])
    parser.add_argument("command", nargs=argparse.REMAINDER)
    flags = parser.parse_args()
    folder = flags.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if flags.action == "install":
        install(folder)
        return 0
    if flags.action == "run":
        return run(folder, flags.command)
    checks = [r".venv\Scripts\python", r"scripts\windows\windows_checks.py", *flags.command]
    return run(folder, [r"scripts\train", "--list"]) or run(folder, checks)


if __name__ == "__main__":
    sys.exit(main())
