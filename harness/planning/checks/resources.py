"""Checks the numbers of runners and learners against the way in which the run is started."""

import math
from collections.abc import Iterator

from harness.data.plan import Plan
from harness.rollout.adapters.kind import kind_of
from harness.spec.machine import available_cores
from harness.spec.model import FaultsSpec
from harness.spec.resolving import Phase


def problems(phase: Phase, local: bool) -> Iterator[str]:
    """Yield a problem for too many learners, and for too many environments for one update."""
    spec = phase.spec
    if local and spec.resources.learner_count > 1:
        yield "--local is one process, so it has one learner. Drop it, or the other learners."
    if (spec.algorithm.env_steps_per_update or math.inf) < spec.resources.env_count:
        yield phase.problem(
            "algorithm.env_steps_per_update",
            f"must be at least {spec.resources.env_count}, one for each environment.",
        )


def shared_cores(plan: Plan, local: bool, on_cluster: bool) -> Iterator[str]:
    """Yield a warning if this machine is to run more runner processes than it has cores."""
    runners = plan.spec.resources.runners
    if not (local or on_cluster) and runners > available_cores():
        yield (
            f"{runners} runners share {available_cores()} cores. "
            "They all run, but fewer would be as fast."
        )


def unused_hang_timeout(plan: Plan, local: bool) -> Iterator[str]:
    """Yield a warning if `faults.hang_timeout` is set, but the games run in the trainer."""
    spec = plan.spec
    samples_in_trainer = local or not spec.resources.runners
    cannot_see_hangs = samples_in_trainer and not kind_of(spec.env).runs_in_own_process
    if cannot_see_hangs and spec.faults.hang_timeout != FaultsSpec().hang_timeout:
        yield "faults.hang_timeout has no effect unless runners have processes of their own."
