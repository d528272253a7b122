"""Make or update .venv with the locked versions, for `train` or for `test`.

This script runs on whichever Python the user has, so it imports only the standard library.
"""

from __future__ import annotations

import hashlib
import os
import platform
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
IS_WINDOWS = sys.platform == "win32"
PYTHON = VENV / "Scripts" / "python.exe" if IS_WINDOWS else VENV / "bin" / "python"
LOCK = ROOT / "requirements.lock"

# Parity tests need the whole package, but not the bots that its build would download. Its Lua
# engine has no build for Windows.
INSTALL_MELTING_POT = """
import sys
from envs.meltingpot import install
names = ["meltingpot"] if sys.platform == "win32" else ["meltingpot", "dmlab2d"]
pins = [f"--requirement={install.PINNED / name}.txt" for name in names]
done = install.pip_install_without_bots(["--require-hashes", *pins])
sys.exit(done.stderr if done.returncode else 0)
"""


def run(*command: str | Path) -> None:
    """Run a command in the checkout, and exit with advice if the command fails."""
    environment = {**os.environ, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    if subprocess.run(command, cwd=ROOT, env=environment, stdout=sys.stderr).returncode != 0:
        sys.exit(
            f"Could not set up {VENV}; the cause is above. Check that pip reaches a package index "
            "and that Python has its venv module, then try again."
        )


def install(extras: str) -> None:
    """Install the harness in editable form, with extras such as `[dev]`."""
    run(PYTHON, "-m", "pip", "install", "--quiet", "-c", LOCK.name, "--editable", f".{extras}")


def prepare(purpose: str) -> None:
    """Install what `purpose` needs, unless the venv's stamp says that nothing has changed."""
    # The folder's path counts too: an editable install does not survive a move.
    inputs = [bytes(ROOT), LOCK.read_bytes(), (ROOT / "pyproject.toml").read_bytes()]
    wanted = hashlib.sha256(b"".join(inputs)).hexdigest()
    stamp = VENV / f"ready-to-{purpose}"
    if PYTHON.exists() and stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Setting up {VENV}. The first time takes a few minutes.", file=sys.stderr)
    if not PYTHON.with_stem("pip").exists() or not PYTHON.exists():
        run(sys.executable, "-m", "venv", "--clear", VENV)
    install("")
    (VENV / "ready-to-train").write_text(wanted)
    if purpose == "test":
        run(PYTHON, "-c", INSTALL_MELTING_POT)
        install("[dev]" if IS_WINDOWS else "[dev,meltingpot]")
        stamp.write_text(wanted)


def main() -> None:
    """Prepare the venv for the purpose that the command line names."""
    if sys.version_info < (3, 11) and not PYTHON.exists():
        sys.exit("This needs Python 3.11 or newer. Name one in the environment variable PYTHON.")
    if (sys.platform, platform.machine()) == ("darwin", "x86_64"):
        sys.exit(
            "Ray and torch no longer have builds for Intel Macs. Use Linux, as in Docker. On Apple "
            "silicon, name an arm64 Python in the environment variable PYTHON."
        )
    with LOCK.open() as lock_file:  # Two commands may start at once.
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(lock_file, fcntl.LOCK_EX)
        try:
            prepare(sys.argv[1])
        except KeyboardInterrupt:
            sys.exit(130)


if __name__ == "__main__":
    main()
