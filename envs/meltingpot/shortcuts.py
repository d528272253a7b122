"""Whether `lua/quick_*.lua` may stand in for Melting Pot's Lua code."""

import functools
import logging

from envs.meltingpot.forks import Package

logger = logging.getLogger(__name__)


@functools.cache
def are_safe(package: Package) -> bool:
    """Return whether the rules are as published, and say once if they are not."""
    if not package.has_stock_rules:
        logger.warning(
            f"The rules in {package.folder} are not those of Melting Pot 2.4.1, so the game runs "
            "as it is written there, at about half the speed."
        )
    return package.has_stock_rules
