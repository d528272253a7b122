"""Chooses the workers, runners, games and threads that a spec leaves out.

The games follow from the work alone wherever they can. The machine only decides how they are dealt
out: to several workers if the run is long enough to repay their start, and otherwise to the
threads or runner processes of one.
"""

import math
from dataclasses import dataclass, replace

from harness.data.plan import Plan
from harness.planning import devices, hooks
from harness.planning.room import Room, replay_bytes
from harness.planning.work import Work
from harness.rollout.adapters.kind import kind_of
from harness.spec.blocks.algorithms import PolicyGradientSpec
from harness.spec.blocks.resources import MOST_GAMES_PER_RUNNER, ResourcesSpec

# With fewer, a worker spends more of a step in Python than in its games and its network.
_GAMES_PER_WORKER = 4
# More do not stay in the CPU's cache, so a worker plays them as several runners, in turn.
_MOST_GAMES_PER_RUNNER = 64
# Threads hold the GIL between their kernels. So each needs more games, and few are of any use.
_GAMES_PER_THREAD = 8
_MOST_PLAYING_THREADS = 4
_MOST_THREADS = 8
# Each further core adds so much of a core's speed to one worker, up to a limit.
_GAIN_PER_THREAD, _MOST_SPEED_OF_THREADS = 0.6, 2.5
# Further processes take two or three seconds to start, and must clearly repay that.
_LEAST_SECONDS_SAVED = 5.0
# Further Lua engines in one process lose more in the CPU's cache than larger batches gain.
_MOST_LUA_GAMES_PER_RUNNER = 4
# With fewer products in a minibatch, a core is better spent on building Lua's next episodes.
_SMALL_MINIBATCH = 1.5 * 10**8


@dataclass(frozen=True)
class _Limit:
    """A bound on the number of workers, with its cause and the key that lifts it."""

    workers: int
    cause: str
    key: str | None = None


class Sizing:
    """The choice of `resources` for one plan, whose policies have been described."""

    def __init__(self, plan: Plan, room: Room) -> None:
        self._plan = plan
        memory = room.memory - replay_bytes(plan.spec, plan)
        # An evaluation during training has a process for each core that plays.
        self._room = replace(room, memory=memory / 2 if plan.spec.evaluation else memory)
        self._given = plan.spec.resources
        self._kind = kind_of(plan.spec.env)
        self._is_fast = self._kind.can_run_in_threads
        self._work = Work.of(plan)

    def resources(self) -> ResourcesSpec:
        """Return the plan's `resources`, with a choice for each key that its spec leaves out."""
        workers = self._deciding_limit().workers
        chosen = (self._for_fast_games if self._is_fast else self._for_slow_games)(workers)
        chosen["learners"] = workers
        resources = self._given.model_copy(
            update={key: value for key, value in chosen.items() if not self._has(key)}
        )
        if self._plan.has_late_spaces:  # Those networks are not known yet.
            return resources
        return resources.model_copy(update={"threads": self.threads(resources)})

    def threads(self, resources: ResourcesSpec) -> int:
        """Return the threads that each learner has both cores and work for."""
        useful = self._work.threads(resources.learner_count)
        if self._kind.can_build_ahead and self._work.products < _SMALL_MINIBATCH:
            useful = min(useful, len(self._plan.policies))
        return resources.threads or max(1, min(useful, self.most_threads(resources)))

    def most_threads(self, resources: ResourcesSpec) -> int:
        """Return the threads that each learner has cores for."""
        idle = self._room.cores
        if self._plan.spec.algorithm.max_lag:  # The games go on during learning.
            idle -= self._playing_cores(resources)
        most = min(idle // resources.learner_count, self._room.threads, _MOST_THREADS)
        return resources.threads or max(1, most)

    def playing_threads(self, resources: ResourcesSpec) -> int:
        """Return how many runners of one worker play at once in its process."""
        room = self._room
        cores = min(room.cores // resources.learner_count, room.threads, _MOST_PLAYING_THREADS)
        most = max(cores, resources.threads or 1) if resources.runner_threads else 1
        return min(len(resources.runners_of(0)), most)

    @property
    def speed(self) -> float:
        """The speed of `resources()` on the CPU, as a multiple of one core's."""
        return self._speed(self._deciding_limit().workers)

    def why_so_many_workers(self) -> str:
        """Return the cause of the number of workers in `resources()`."""
        return self._deciding_limit().cause

    def advice(self, resources: ResourcesSpec) -> str | None:
        """Return which keys to raise, if these resources leave half of the machine idle."""
        room, workers = self._room, resources.learner_count
        if room.is_cluster or room.runs > 1 or resources.gpus or self._kind.is_single_instance:
            return None
        busy = max(self._playing_cores(resources), workers * self.threads(resources))
        if busy > min(room.cores / 2, room.cores - 2):
            return None
        limits = [self._games_limit()]
        if self._is_fast:
            limits = [*self._limits(), self._deciding_limit()]
        keys = dict.fromkeys(each.key for each in limits if each.key and each.workers < room.cores)
        remedy = "There is no memory for more processes."
        if keys and busy < room.processes:
            *others, last = keys
            remedy = f"To use more, raise {', '.join(others)}{' and ' * bool(others)}{last}."
        return f"This run keeps about {busy} of the {room.cores} cores busy. {remedy}"

    def _has(self, key: str) -> bool:
        return key in self._given.model_fields_set

    def _playing_cores(self, resources: ResourcesSpec) -> int:
        if self._kind.runs_in_own_process:
            return resources.env_count
        in_workers = resources.learner_count * self.playing_threads(resources)
        return resources.runner_processes or in_workers

    # Workers

    def _deciding_limit(self) -> _Limit:
        given, key = self._given, "resources.learners"
        if self._has("learners"):
            return _Limit(given.learner_count, "the spec says so", key)
        if given.gpus:
            return _Limit(given.learner_count, "there is one for each GPU")
        if self._room.is_cluster:
            return _Limit(1, f"a cluster's size is not known, so {key} must ask for more", key)
        for block in self._plan.spec.blocks("algorithm").values():
            for part in block.parts:
                if part.is_users and not isinstance(part, PolicyGradientSpec):
                    return _Limit(1, f"each would have its own state of {part.name}", key)
        limit = min(self._limits(), key=lambda each: each.workers)
        workers = max(1, limit.workers)
        while not self._can_share(workers):
            workers -= 1
        if workers > 1 and not self._pays(self._speed(1), self._speed(workers)):
            return _Limit(1, "the run is too short to repay the start of more", "the budget")
        return _Limit(workers, limit.cause, limit.key)

    def _can_share(self, workers: int) -> bool:
        """Return whether so many get equal parts of the runners, or of nearly all the games."""
        if self._has("runners"):
            return self._given.runner_count % workers == 0
        return not self._is_fast or self._work.games % workers <= self._work.games / 10

    def _limits(self) -> list[_Limit]:
        room, work = self._room, self._work
        processes = room.processes
        if not self._is_fast:
            processes -= self._slow_runners()
        return [
            _Limit(room.cores // (self._given.threads or 1), "there are no cores for more"),
            _Limit(work.workers, "a minibatch is too small for more", "algorithm.minibatch_size"),
            self._games_limit(),
            _Limit(processes, "there is no memory for more"),
        ]

    def _games_limit(self) -> _Limit:
        cause = "there are too few games for more"
        key = self._work.games_key if self._is_fast else "algorithm.env_steps_per_update"
        if self._has("runners") or not self._plan.engine:
            key = "resources.runners"
        if self._kind.runs_in_own_process:
            key = "resources.envs_per_runner"
        if not self._is_fast:  # One worker learns for as many runners as it can have threads.
            return _Limit(self._slow_runners() // _MOST_THREADS, cause, key)
        return _Limit(
            self._given.runners if self._has("runners") else self._fast_runners(_GAMES_PER_WORKER),
            cause,
            key,
        )

    def _speed(self, workers: int) -> float:
        """Return the speed of so many workers with their threads, as a multiple of one core's.

        A limit on threads does not count, or it would make a short run start more processes.
        """
        threads = min(self._room.cores // workers, self._work.threads(workers))
        each = min(1 + _GAIN_PER_THREAD * (threads - 1), _MOST_SPEED_OF_THREADS)
        return each * self._work.speed(workers)

    def _pays(self, speed: float, with_processes: float) -> bool:
        seconds = min(self._work.core_seconds / speed, self._work.seconds)
        return (
            with_processes > speed and seconds * (1 - speed / with_processes) > _LEAST_SECONDS_SAVED
        )

    # Runners and games

    def _fast_runners(self, least_games: int) -> int:
        """Return the most runners that the work has games for."""
        games = self._given.envs_per_runner if self._has("envs_per_runner") else least_games
        return max(1, self._work.games // games)

    def _for_fast_games(self, workers: int) -> dict[str, int]:
        """Deal the games out to runners, which live in their worker's process where they can."""
        given, room, games = self._given, self._room, self._work.games
        cores = max(1, room.cores // workers)
        # Threads would share any random generator that the user's code draws from.
        most_threads = 1 if hooks.runner_code(self._plan.spec) else _MOST_PLAYING_THREADS
        runners = given.runner_count if self._has("runners") else workers
        on_gpus = self._work.device_games(workers)
        if self._has("envs_per_runner"):
            on_gpus = runners * given.envs_per_runner
        if not devices.why_games_on_cpu(self._plan, room, on_gpus):
            return {"runners": runners, "envs_per_runner": -(-on_gpus // runners)}
        if self._has("runners"):
            each = max(1, math.ceil(given.runners / workers))
            # Runners that are asked of a cluster are meant to be spread over its nodes.
            in_worker = each <= (1 if room.is_cluster else most_threads)
            return {
                "runner_threads": in_worker,
                "envs_per_runner": max(1, games // max(given.runners, workers)),
            }
        # A GPU learns faster than a few threads play, so on a long run processes feed it.
        feeds_gpu = given.gpus > 0 and self._pays(_MOST_SPEED_OF_THREADS, cores / 2)
        in_worker = cores == 1 or not (feeds_gpu or most_threads == 1)
        if self._has("runner_threads"):
            in_worker = given.runner_threads
        if in_worker:
            threads = min(cores, given.threads or room.threads, _MOST_PLAYING_THREADS)
            each = max(1, min(threads, self._fast_runners(_GAMES_PER_THREAD) // workers))
            if most_threads > 1 and not (given.gpus or self._has("envs_per_runner")):
                each *= math.ceil(games / (workers * each * _MOST_GAMES_PER_RUNNER))
        else:
            each = min(
                cores, room.processes // workers - 1, games // given.envs_per_runner // workers
            )
        runners = workers * max(1, each)
        chosen = {"runners": runners, "envs_per_runner": max(1, games // runners)}
        return chosen | {"runner_threads": in_worker}

    def _slow_runners(self) -> int:
        """Return a runner for each core on the Lua engine. Other games' needs are not known."""
        if self._has("runners") or not self._sizes_lua:
            return self._given.runners
        most = self._work.games_per_update // self._given.envs_per_runner
        return max(1, min(self._room.cores, self._room.processes - 1, most))

    def _for_slow_games(self, workers: int) -> dict[str, int]:
        if self._plan.is_batch:
            # A step costs much the same for any number of games, so each worker has one batch.
            runners = self._given.runners if self._has("runners") else 0
            games = self._kind.stated_games or self._work.games // max(runners, workers)
            return {
                "runners": runners,
                "envs_per_runner": min(max(1, games), MOST_GAMES_PER_RUNNER),
            }
        runners = self._slow_runners()
        if runners and not self._has("runners"):
            runners = max(1, runners // workers) * workers
        chosen = {"runners": runners}
        # One game would give each policy's forward pass a single row.
        if self._sizes_lua and self._plan.spec.policies.sharing == "independent":
            games = self._work.games_per_update // max(runners, workers)
            chosen["envs_per_runner"] = max(1, min(games, _MOST_LUA_GAMES_PER_RUNNER))
        return chosen

    @property
    def _sizes_lua(self) -> bool:
        return bool(self._plan.engine and self._plan.spec.algorithm.env_steps_per_update)
