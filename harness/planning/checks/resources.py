"""Checks the numbers of runners and learners against the way in which the run is started."""

import math
from collections.abc import Iterator

import numpy as np
import psutil

from harness.data.plan import Plan
from harness.rollout.adapters.kind import kind_of
from harness.spec.machine import available_cores, has_bfloat16
from harness.spec.model import FaultsSpec, Spec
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


def replay_problems(phase: Phase, plan: Plan) -> Iterator[str]:
    """Yield a problem if the replay buffers' observations alone are more than this machine has."""
    needed = sum(
        getattr(plan.spec.algorithm_for(name), "replay_size", 0)
        * sum(part.size * np.dtype(part.dtype).itemsize for part in description.observations)
        for name, description in plan.policies.items()
    )
    if needed > (memory := psutil.virtual_memory().total):
        yield phase.problem(
            "algorithm.replay_size",
            f"the replay buffers need {needed / 2**30:,.1f} GB, and this machine has "
            f"{memory / 2**30:.1f} GB. Lower it, to at most half of what fits.",
        )


def why_not_threads(spec: Spec) -> str | None:
    """Return why runners that are meant to be threads cannot be, or None."""
    if not spec.resources.runner_threads:
        return None
    if not kind_of(spec.env).can_run_in_threads:
        return "it needs Melting Pot's compiled engine"
    if code := spec.runner_code():
        return f"threads would share any random generator that {code[0]} uses"
    return None


def unused_threads(phase: Phase) -> Iterator[str]:
    """Yield a warning, and no problem: a run that was sized for threads may go on in other ways."""
    if reason := why_not_threads(phase.spec):
        yield f"resources.runner_threads is not used, because {reason}. The runners are processes."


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
    samples_in_trainer = local or not spec.resources.runner_processes
    cannot_see_hangs = samples_in_trainer and not kind_of(spec.env).notices_hangs
    if cannot_see_hangs and spec.faults.hang_timeout != FaultsSpec().hang_timeout:
        yield "faults.hang_timeout has no effect unless runners have processes of their own."


def slow_precision(plan: Plan, on_cluster: bool) -> Iterator[str]:
    """Yield a warning if bfloat16 is asked for where it makes learning slower."""
    spec = plan.spec
    if spec.resources.gpus or all(
        b.precision == "float32" for b in spec.blocks("algorithm").values()
    ):
        return
    if on_cluster or not has_bfloat16():
        whose = "the cluster's CPUs have" if on_cluster else "this CPU has"
        yield (
            f"algorithm.precision: bfloat16 is many times slower than float32 unless {whose} "
            "AVX-512 BF16 or AMX" + ("." if on_cluster else ", which it does not appear to.")
        )
    elif plan.is_dense and plan.uses_kernels:
        yield (
            "algorithm.precision: bfloat16 does without the compiled learner, which is usually "
            "faster for a network of hidden layers and an LSTM."
        )
