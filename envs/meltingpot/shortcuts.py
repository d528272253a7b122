"""Whether `lua/quick_*.lua` may stand in for parts of the installed Melting Pot."""

import functools
import hashlib
import logging
from pathlib import Path

# The fingerprint of dm-meltingpot 2.4.1, against which the parity script has checked the shortcuts.
_CHECKED = "2031f67bdd67626260919656a84e0b761a81161a0febffcbf9d50aa341627a71"

logger = logging.getLogger(__name__)


@functools.cache
def are_safe(root: Path) -> bool:
    """Return whether the Lua source is unchanged. Shortcuts would silently undo a user's edits."""
    if fingerprint(root / "meltingpot" / "lua") == _CHECKED:
        return True
    logger.warning(
        "Melting Pot's Lua files are not those of version 2.4.1, so the game runs as it is "
        "written there, at about half the speed."
    )
    return False


def fingerprint(folder: Path) -> str:
    """Return a hash of all the Lua source under a folder, without its tests."""
    sources = sorted(path for path in folder.rglob("*.lua") if not path.stem.endswith("_test"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
