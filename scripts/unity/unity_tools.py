"""What the scripts that compare us with Unity's own packages share."""

import argparse
import json
import socket
import subprocess
from pathlib import Path
from typing import Any

from envs.unity.settings import Settings

ROOT = Path(__file__).resolve().parents[2]
PLAYERS = ROOT / "tests" / "players"
PEER = Path(__file__).with_name("mlagents_peer.py")


def command_line(description: str | None) -> argparse.ArgumentParser:
    """Return a parser whose first argument is the peer's Python."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("python", help="a Python with mlagents, as in results/reference/README.md")
    return parser


def free_port() -> int:
    """Return a port on loopback that nothing listens on."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def run_peer(python: str, command: str, settings: Settings, folder: Path, **job: Any) -> Any:
    """Run a command of `mlagents_peer.py`, and return its JSON. Its arrays are in `peer.npz`."""
    job = {
        "parameters": {},
        **vars(settings),
        "port": free_port(),
        "log_folder": str(folder),
        **job,
    }
    (folder / "job.json").write_text(json.dumps(job))
    subprocess.run([python, PEER, command, folder / "job.json", folder / "peer"], check=True)
    return json.loads((folder / "peer.json").read_text())
