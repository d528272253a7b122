"""Whether `lua/quick_*.lua` and the compiled engine may stand in for Melting Pot's Lua code."""

import functools
import hashlib
import logging
from pathlib import Path

# The fingerprint of dm-meltingpot 2.4.1, against which the parity script has checked both.
_CHECKED = "2031f67bdd67626260919656a84e0b761a81161a0febffcbf9d50aa341627a71"

logger = logging.getLogger(__name__)


@functools.cache
def is_unchanged(root: Path) -> bool:
    """Return whether the Lua source is as published. Our stand-ins would undo a user's edits."""
    return fingerprint(root / "meltingpot" / "lua") == _CHECKED


@functools.cache
def are_safe(root: Path) -> bool:
    """Return `is_unchanged`, and warn once if the Lua engine must do without its shortcuts."""
    if is_unchanged(root):
        return True
    logger.warning(
        "Melting Pot's Lua files are not those of version 2.4.1, so the game runs as it is "
        "written there, at about half the speed."
    )
    return False


def fingerprint(folder: Path) -> str:
    """Return a hash of all the Lua source under a folder, without its tests."""
    found = (path for path in folder.rglob("*.lua") if not path.stem.endswith("_test"))
    sources = sorted(found, key=lambda path: path.parts)  # Windows would ignore the letters' case.
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
