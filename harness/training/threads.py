"""Decides how many threads a learner uses. `scripts/benchmark.py` measures these choices."""

from collections.abc import Mapping
from dataclasses import dataclass

from harness.data.plan import Plan
from harness.policy.description import PolicyDescription
from harness.rollout.adapters.kind import kind_of
from harness.spec.machine import available_cores
from harness.store.checkpoints import PolicyState

_MAX_THREADS = 8
# Work is counted as a network's weights times the rows in a minibatch.
_WORK_PER_THREAD = 10**7
# With less work, the other cores are better spent on building the games' next episodes.
_SMALL_WORK = 1.5 * 10**8


@dataclass(frozen=True)
class ThreadPlan:
    """How the cores are used while the learners work."""

    # For each learner.
    threads: int
    # Whether the runners prepare their next resets meanwhile. They do so only on a spare core,
    # because threads that share an operation all wait for one that has lost its core.
    build_ahead: bool


def plan_threads(
    plan: Plan, descriptions: Mapping[str, PolicyDescription], states: Mapping[str, PolicyState]
) -> ThreadPlan:
    """Give the learners the cores that the games leave idle, if their networks can use them."""
    spec = plan.spec
    resources = spec.resources
    kind = kind_of(spec.env)
    work = max(
        (
            sum(array.size for array in state.weights.values())
            * spec.algorithm_for(name).minibatch_size
            for name, state in states.items()
        ),
        default=0,
    )
    useful = work // _WORK_PER_THREAD
    has_images = any(description.images for description in descriptions.values())
    if kind.can_build_ahead and work < _SMALL_WORK and not has_images:
        useful = min(useful, len(states))
    if spec.algorithm.max_lag:  # The games go on during learning, and keep their cores.
        idle = available_cores() - (
            resources.runner_count if plan.is_dense else resources.env_count
        )
    elif kind.can_run_in_threads and plan.is_alone and not plan.on_cluster:
        idle = available_cores()
    else:
        idle = resources.env_count + 1 if kind.runs_in_own_process else resources.runners
    cores = min(available_cores(), idle, _MAX_THREADS) // resources.learner_count
    threads = max(1, min(cores, useful))
    has_spare_core = threads * resources.learner_count < available_cores()
    return ThreadPlan(threads, build_ahead=kind.can_build_ahead and has_spare_core)
