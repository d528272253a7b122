"""Make or update .venv with the locked versions, for `train` with its flags or for `test`.

This script runs on whichever Python the user has, from 3.6 on, so it imports only the standard
library.
"""

import contextlib
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
IS_WINDOWS = sys.platform == "win32"
PYTHON = VENV / "Scripts" / "python.exe" if IS_WINDOWS else VENV / "bin" / "python"
LOCK = ROOT / "requirements.lock"
# The versions of Python for which Ray, onnxruntime and the locked NumPy have builds.
SUPPORTED = ("3.14", "3.13", "3.12", "3.11")

# How a flag or a spec asks for a GPU.
ASKS_FOR_A_GPU = re.compile(r"""gpus["']?[\s:=]+["']?[0.]*[1-9]|device["']?[\s:=]+["']?cuda""")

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


def run(*command: "str | Path") -> None:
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


def supported_python() -> str:
    """Return this Python if it is supported, or else one on the path, unless PYTHON chose this."""
    own = "{}.{}".format(*sys.version_info)
    if own in SUPPORTED:
        return sys.executable
    for name in [] if os.environ.get("PYTHON") else SUPPORTED:
        # pyenv leaves commands on the path for versions that are not active.
        found = shutil.which(f"python{name}")
        if found and not subprocess.call(
            [found, "-V"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ):
            return found
    sys.exit(
        f"This needs Python {SUPPORTED[-1]} to {SUPPORTED[0]}, not {own}. Name one in the "
        "environment variable PYTHON."
    )


def has_usable_venv() -> bool:
    """Return whether .venv has pip and a supported Python."""
    config = VENV / "pyvenv.cfg"
    if not all(map(Path.exists, [config, PYTHON, PYTHON.with_name(f"pip{PYTHON.suffix}")])):
        return False
    version = re.search(rb"^version\w* = (\d+\.\d+)", config.read_bytes(), re.MULTILINE)
    return version is not None and version[1].decode() in SUPPORTED


def fingerprint() -> str:
    """Return what a stamp holds. The path counts, as an editable install cannot be moved."""
    inputs = [bytes(ROOT), LOCK.read_bytes(), (ROOT / "pyproject.toml").read_bytes()]
    return hashlib.sha256(b"".join(inputs)).hexdigest()


def asks_for_a_gpu(flags: "list[str]") -> bool:
    """Return whether train's flags ask for a GPU, or a spec or a run that they name does."""
    texts = [" ".join(flags)]
    for word in (flag.rpartition("=")[2] for flag in flags):
        for path in (Path(word), Path(word, "spec.yaml"), ROOT / "experiments" / f"{word}.yaml"):
            with contextlib.suppress(OSError, ValueError):
                if path.suffix in (".yaml", ".yml") and path.is_file():
                    texts.append(re.sub("#.*", "", path.read_text(encoding="utf-8")))
    return any(map(ASKS_FOR_A_GPU.search, texts))


def is_ready(purpose: str) -> bool:
    """Return whether the venv's stamp says that nothing has changed since it was prepared."""
    stamp = VENV / f"ready-to-{purpose}"
    return PYTHON.exists() and stamp.exists() and stamp.read_text() == fingerprint()


def prepare(purpose: str) -> None:
    """Install what `purpose` needs."""
    python = None if has_usable_venv() else supported_python()
    print(f"Setting up {VENV}. The first time takes a few minutes.", file=sys.stderr)
    if python:
        run(python, "-m", "venv", "--clear", VENV)
    wanted = fingerprint()
    install("")
    (VENV / "ready-to-train").write_text(wanted)
    if purpose == "train-on-a-gpu":
        install("[gpu]")
        (VENV / f"ready-to-{purpose}").write_text(wanted)
    if purpose == "test":
        run(PYTHON, "-c", INSTALL_MELTING_POT)
        install("[dev]" if IS_WINDOWS else "[dev,meltingpot]")
        (VENV / "ready-to-test").write_text(wanted)


def main() -> None:
    """Prepare the venv for the purpose that the command line names."""
    if (sys.platform, platform.machine()) == ("darwin", "x86_64"):
        sys.exit(
            "Ray and torch no longer have builds for Intel Macs. Use Linux, as in Docker. On Apple "
            "silicon, name an arm64 Python in the environment variable PYTHON."
        )
    purpose = "train-on-a-gpu" if asks_for_a_gpu(sys.argv[2:]) else sys.argv[1]
    if is_ready(purpose):
        return
    try:
        # Two commands may start at once. NFS locks only files that are open for writing.
        with (ROOT / ".venv.lock").open("a") as lock_file:
            if sys.platform != "win32":
                import fcntl

                with contextlib.suppress(OSError):  # Some clusters' disks have no locks.
                    fcntl.flock(lock_file, fcntl.LOCK_EX)
            if not is_ready(purpose):
                prepare(purpose)
    except OSError as error:
        sys.exit(f"Could not set up {VENV}: {error}. Copy the checkout to a folder of your own.")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
