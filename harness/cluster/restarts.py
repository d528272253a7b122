"""The limit on how often a runner, a trainer or an evaluation's worker is started again."""

import math
import time
from collections.abc import Callable

from harness.errors import RunError
from harness.spec.quantities import format_duration


class RestartBudget:
    """Allows `max_restarts` restarts in any stretch of `within` seconds."""

    def __init__(
        self,
        max_restarts: int,
        within: float = math.inf,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._max_restarts = max_restarts
        self._within = within
        self._clock = clock
        self._restart_times: list[float] = []

    def take(self) -> bool:
        """Count a restart and return True, or return False if none is left."""
        now = self._clock()
        self._restart_times = [then for then in self._restart_times if now - then < self._within]
        if len(self._restart_times) >= self._max_restarts:
            return False
        self._restart_times.append(now)
        return True

    def take_or_raise(self, cause: str, log: str = "") -> str:
        """Count a restart, and return a sentence that says how many have been used.

        If none is left, raise `RunError` with `cause`, a sentence without its full stop, and with
        the game's `log` below it.
        """
        allowance = f"{self._max_restarts} allowed"
        if math.isfinite(self._within):
            allowance += f" in {format_duration(self._within)}"
        if not self.take():
            last = f"No restart is left of the {allowance} (faults.max_restarts)."
            raise RunError(f"{cause}. {last}\n{log}".rstrip())
        return f"Restart {len(self._restart_times)} of the {allowance}."
