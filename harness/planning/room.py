"""The part of a machine that a run may use, and how many runs fit into one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from harness.data.plan import Plan
from harness.rollout.adapters.kind import kind_of
from harness.spec import machine
from harness.spec.blocks.resources import ResourcesSpec
from harness.spec.model import Spec

# A worker or a runner with torch, Ray and Numba loaded, and a few games.
BYTES_PER_PROCESS = 6 * 10**8
# For the driver, the trial, Ray and an update's experience.
_BYTES_BESIDE = 2 * 10**9
_UNLIMITED = 10**6


@dataclass(frozen=True)
class Room:
    """What one run may use. `threads` is the most that any one of its processes may have."""

    cores: int
    memory: float
    threads: int
    # The number of runs that share the machine.
    runs: int = 1
    is_cluster: bool = False

    @classmethod
    def here(cls, runs: int = 1) -> Self:
        """Return the share of each of so many runs that train on this machine at once."""
        cores = max(1, machine.available_cores() // runs)
        memory = (machine.memory_bytes() - _BYTES_BESIDE) / runs
        return cls(cores, memory, min(cores, machine.thread_limit() or cores), runs)

    @classmethod
    def on_cluster(cls, resources: ResourcesSpec) -> Self:
        """Return a core for each runner. A cluster's size is not known, and may change."""
        cores = resources.runner_count
        return cls(cores, math.inf, cores, is_cluster=True)

    @property
    def processes(self) -> int:
        """The number of workers and runner processes that its memory holds."""
        return max(1, int(min(self.memory / BYTES_PER_PROCESS, _UNLIMITED)))


def concurrent_runs(specs: Sequence[Spec], plan: Plan, on_cluster: bool) -> int:
    """Return how many of a sweep's runs may train at once. A cluster queues any that do not fit.

    `specs` are the runs' possible specs, and `plan` gives their spaces.
    """
    spec = specs[0]
    if kind_of(spec.env).has_fixed_ports:
        return 1
    if spec.resources.concurrent_runs or on_cluster:
        return spec.resources.concurrent_runs or _UNLIMITED
    room = Room.here()
    return max(1, min(_runs_that_fit(each, plan, room) for each in specs))


def replay_bytes(spec: Spec, plan: Plan) -> int:
    """Return the size of the observations in a spec's replay buffers, with the plan's spaces."""
    return sum(
        getattr(spec.algorithm_for(name), "replay_size", 0)
        * sum(part.size * np.dtype(part.dtype).itemsize for part in description.observations)
        for name, description in plan.policies.items()
    )


def _runs_that_fit(spec: Spec, plan: Plan, room: Room) -> int:
    resources, kind = spec.resources, kind_of(spec.env)
    workers, runners = resources.learner_count, resources.runner_processes
    playing = resources.runner_count
    if kind.can_run_in_threads and "runners" not in resources.model_fields_set:
        runners = playing = 0  # Runs of one core each do more in all than fewer runs of two.
    cores = max(playing, workers * (resources.threads or 1))
    if kind.runs_in_own_process:
        cores = resources.env_count + workers
    # Without runner processes, as much is counted for the games and their experience.
    memory = (workers + max(1, runners)) * BYTES_PER_PROCESS + replay_bytes(spec, plan)
    fitting = min(room.cores // cores, int(room.memory // memory))
    if resources.gpus:  # Otherwise the runs that wait for a GPU would have a share of the cores.
        import torch

        return min(fitting, int(torch.cuda.device_count() / resources.gpus))
    return fitting
