"""The user's cache folder, which holds what is installed or compiled on first use."""

import os
from pathlib import Path

import platformdirs


def cache_root() -> Path:
    """Return the folder in `HARNESS_CACHE_DIR`, or else the platform's usual one."""
    root = os.environ.get("HARNESS_CACHE_DIR") or platformdirs.user_cache_dir("marl-harness")
    return Path(root).expanduser().absolute()
