"""Chooses the workers, runners, games and threads that a spec leaves out.

The games follow from the work alone wherever they can. The machine only decides how they are dealt
out: to several workers if the run is long enough to repay their start, and otherwise to the
threads or runner processes of one.
"""

import math
from dataclasses import dataclass
from typing import Self

from harness.data.plan import Plan
from harness.planning import hooks
from harness.planning.work import ENV_STEPS_PER_GAME, Work
from harness.rollout.adapters.kind import kind_of
from harness.spec import machine
from harness.spec.blocks.algorithms import PolicyGradientSpec
from harness.spec.blocks.resources import ResourcesSpec

_IS_ONE_TRAINER = True
BYTES_PER_PROCESS = 10**9
# For the driver, the trainer and Ray.
_BYTES_BESIDE = 2 * 10**9
# With fewer, a runner spends more of a step in Python than in its games and its network.
GAMES_PER_RUNNER = 4
# Threads hold the GIL between their kernels, so further ones gain a worker nothing.
MOST_PLAYING_THREADS = 4
MOST_THREADS = 8
# Each further core gives one worker so much more speed, up to a limit.
_GAIN_PER_THREAD, _MOST_GAIN_OF_THREADS = 0.6, 2.5
# Several workers must save twice the time that their processes take to start.
_LEAST_SECONDS_SAVED = 10.0
# Further Lua engines in one process lose more in the CPU's cache than larger batches gain.
_MOST_LUA_GAMES_PER_RUNNER = 4
# With fewer products in a minibatch, a core is better spent on building Lua's next episodes.
_SMALL_MINIBATCH = 1.5 * 10**8


@dataclass(frozen=True)
class Room:
    """The part of a machine that one run may use."""

    cores: int
    memory: float
    # The most threads of one process.
    threads: int
    # There a run has one worker unless its spec asks for more, as they may be on different nodes.
    is_cluster: bool = False

    @classmethod
    def here(cls, runs: int = 1) -> Self:
        """Return the share of each of so many runs that train on this machine at once."""
        cores = max(1, machine.available_cores() // runs)
        memory = (machine.memory_bytes() - _BYTES_BESIDE) / runs
        return cls(cores, memory, min(cores, machine.thread_limit() or cores))

    @classmethod
    def on_cluster(cls, resources: ResourcesSpec) -> Self:
        """Return a core for each runner. A cluster's size is not known, and may change."""
        cores = resources.runner_count
        return cls(cores, math.inf, cores, is_cluster=True)

    @property
    def processes(self) -> int:
        """The number of workers and runner processes that its memory holds."""
        return max(1, int(min(self.memory / BYTES_PER_PROCESS, 10**6)))


def default_resources(plan: Plan, room: Room) -> ResourcesSpec:
    """Return the plan's `resources`, with a choice for each key that its spec leaves out."""
    given, work = plan.spec.resources, Work.of(plan)
    if kind_of(plan.spec.env).can_run_in_threads:
        chosen = _for_fast_games(plan, work, room)
    else:
        chosen = _for_slow_games(plan, work, room)
    keys = chosen.keys() - given.model_fields_set
    resources = given.model_copy(update={key: chosen[key] for key in keys})
    if resources.threads or plan.has_late_spaces:  # Those networks are not known yet.
        return resources
    return resources.model_copy(update={"threads": learner_threads(plan, resources, room)})


def learner_threads(plan: Plan, resources: ResourcesSpec, room: Room) -> int:
    """Return the threads that each learner has both cores and work for."""
    work = Work.of(plan)
    useful = work.learning_cores // resources.learner_count
    if kind_of(plan.spec.env).can_build_ahead and work.products < _SMALL_MINIBATCH:
        useful = min(useful, len(plan.policies))
    return max(1, min(useful, learner_cores(plan, resources, room)))


def learner_cores(plan: Plan, resources: ResourcesSpec, room: Room) -> int:
    """Return the cores that the games leave each learner, as far as one can use them."""
    idle = room.cores
    if plan.spec.algorithm.max_lag:  # The games go on during learning, and keep their cores.
        idle -= playing_cores(plan, resources)
    return max(1, min(idle // resources.learner_count, room.threads, MOST_THREADS))


def playing_cores(plan: Plan, resources: ResourcesSpec) -> int:
    """Return the most cores that the games can keep busy."""
    is_own_process = kind_of(plan.spec.env).runs_in_own_process
    return resources.env_count if is_own_process else resources.runner_count


def why_one_worker(plan: Plan) -> str | None:
    """Return the name of any code of the user's whose state would be split between workers."""
    blocks = plan.spec.blocks("algorithm").values()
    parts = [part for block in blocks for part in block.parts if part.is_users]
    return next((part.name for part in parts if not isinstance(part, PolicyGradientSpec)), None)


def _for_fast_games(plan: Plan, work: Work, room: Room) -> dict[str, int]:
    """Deal the games out to workers that play them in their own processes, where that is safe."""
    given = plan.spec.resources
    each = given.envs_per_runner if "envs_per_runner" in given.model_fields_set else 0
    most_runners = max(1, work.games // (each or GAMES_PER_RUNNER))
    workers = _workers(plan, work, room, min(room.cores, most_runners))
    cores = max(1, room.cores // workers)
    # Threads would share any random generator that the user's code draws from.
    most_threads = 1 if hooks.runner_code(plan.spec) else MOST_PLAYING_THREADS
    if "runners" in given.model_fields_set:
        runners, per_worker = given.runners, math.ceil(given.runners / workers)
        in_worker = per_worker <= most_threads and not (room.is_cluster and per_worker > 1)
    else:
        # A GPU learns faster than a few threads play, so on a long run processes feed it.
        feeds_gpu = given.gpus > 0 and _pays(work, _MOST_GAIN_OF_THREADS, cores / 2)
        in_worker = cores == 1 or not (feeds_gpu or most_threads == 1)
        if "runner_threads" in given.model_fields_set:
            in_worker = given.runner_threads
        if in_worker:
            per_worker = min(cores, room.threads, MOST_PLAYING_THREADS, most_runners // workers)
        else:
            per_worker = min(cores, room.processes // workers, work.games // (each or 1) // workers)
        runners = workers * max(1, per_worker)
    return {
        "learners": workers,
        "runners": runners,
        "runner_threads": in_worker,
        "envs_per_runner": max(1, work.games // max(runners, workers)),
    }


def _for_slow_games(plan: Plan, work: Work, room: Room) -> dict[str, int]:
    """Give the Lua engine a runner for each core. Other games' costs and needs are not known."""
    spec, given = plan.spec, plan.spec.resources
    most_games = (
        (spec.algorithm.env_steps_per_update or 0) // ENV_STEPS_PER_GAME if plan.engine else 0
    )
    runners = given.runners
    if most_games and "runners" not in given.model_fields_set:
        runners = max(1, min(room.cores, room.processes, most_games // given.envs_per_runner))
    # One worker learns for as many runners as it can have threads.
    workers = _workers(plan, work, room, min(runners, room.processes - runners) // MOST_THREADS)
    if runners and "runners" not in given.model_fields_set:
        runners = max(1, runners // workers) * workers
    chosen = {"learners": workers, "runners": runners}
    # One game would give each policy's forward pass a single row.
    if most_games and spec.policies.sharing == "independent":
        games = min(_MOST_LUA_GAMES_PER_RUNNER, most_games // max(runners, workers))
        chosen["envs_per_runner"] = max(1, games)
    return chosen


def _workers(plan: Plan, work: Work, room: Room, most: int) -> int:
    """Return the spec's number of workers, or as many up to `most` as the work repays."""
    given = plan.spec.resources
    if "learners" in given.model_fields_set or given.gpus or room.is_cluster:
        return given.learner_count
    if why_one_worker(plan) or _IS_ONE_TRAINER:
        return 1
    most = min(most, work.workers, room.processes, room.cores // (given.threads or 1))
    counts = range(1, max(1, most) + 1)
    if "runners" in given.model_fields_set:  # Workers with fewer runners would wait for the rest.
        counts = [count for count in counts if max(1, given.runners) % count == 0]
    cores = min(room.cores, work.learning_cores)

    def speed(workers: int) -> float:
        threads = min(given.threads or room.threads, cores // workers)
        return workers * min(1 + _GAIN_PER_THREAD * (threads - 1), _MOST_GAIN_OF_THREADS)

    return counts[-1] if _pays(work, speed(1), speed(counts[-1])) else 1


def _pays(work: Work, speed: float, with_processes: float) -> bool:
    """Return whether further processes save enough time. Speeds are multiples of one core's."""
    seconds = min(work.core_seconds / speed, work.seconds)
    return with_processes > speed and seconds * (1 - speed / with_processes) > _LEAST_SECONDS_SAVED
