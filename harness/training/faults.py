"""Counts the games and runners that had to be started again, against `faults.max_restarts`."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from harness.cluster.restarts import RestartBudget
from harness.metrics.counters import Counters
from harness.spec.blocks.running import FaultsSpec

# Runners that die on one node within this time count as one fault.
_SAME_FAULT_SECONDS = 30.0


@dataclass(frozen=True)
class Loss:
    """A game or a runner has failed, and is started again."""

    # A sentence without its full stop.
    cause: str
    dropped_episodes: int
    # What a simulator printed last.
    log: str = ""
    # On a cluster, the id of the node that a dead runner was on.
    node: str | None = None
    # The number of a runner whose process was lost.
    runner: int | None = None


class FaultCounter:
    """Allows as many restarts as the spec's `faults` do."""

    def __init__(self, faults: FaultsSpec, clock: Callable[[], float] = time.monotonic) -> None:
        self._budget = RestartBudget(faults.max_restarts, faults.within, clock)
        self._clock = clock
        self._node_lost_at: dict[str | None, float] = {}

    def count(self, loss: Loss, counters: Counters) -> list[str]:
        """Add a loss to `counters`, and return lines for the user. One too many is a `RunError`."""
        lines = []
        if self._clock() - self._node_lost_at.get(loss.node, -math.inf) >= _SAME_FAULT_SECONDS:
            used = self._budget.take_or_raise(loss.cause, loss.log)
            lines.append(f"{loss.cause}. {used}\n{loss.log}".rstrip())
            counters.restarts += 1
            if loss.node:
                self._node_lost_at[loss.node] = self._clock()
        counters.dropped_episodes += loss.dropped_episodes
        return lines
