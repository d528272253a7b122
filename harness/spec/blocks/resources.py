"""The `resources` block: a run's workers, and how they share its runners, games and GPUs."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from harness.spec.quantities import Count, Flag, Number
from harness.spec.section import PositiveCount, PositiveDuration, Section

MOST_GAMES_PER_RUNNER = 65_536


class ResourcesSpec(Section):
    """The `resources` block. `harness.planning.sizing` chooses the keys that a new run leaves out.

    A run is `learner_count` workers, each with a learner and some of the runners. Workers have a
    rank and runners a number, both counted from 0.
    """

    # In all workers together. With 0, each worker plays games itself.
    runners: Annotated[Count, Field(ge=0, le=10_000)] = 2
    envs_per_runner: Annotated[Count, Field(gt=0, le=MOST_GAMES_PER_RUNNER)] = 1
    # Whether the runners live in their worker's process, which suits the compiled engine.
    runner_threads: Flag = False
    # The number of workers. 0 is one for each GPU, and at least one.
    learners: Annotated[Count, Field(ge=0, le=1000)] = 0
    # Of each learner.
    threads: Annotated[Count, Field(gt=0, le=1024)] | None = None
    # The total, split evenly between the learners.
    gpus: Annotated[Number, Field(ge=0, le=1000)] = 0.0
    # Whether a GPU replays its work as CUDA graphs. By default, all that has none of users' code.
    cuda_graphs: Flag | None = None
    # Seeds or trials that train at once. By default as many as the machine has room for.
    concurrent_runs: PositiveCount | None = None
    # Seconds to wait for a cluster that is too small to grow.
    wait: PositiveDuration = 900.0

    @model_validator(mode="after")
    def _gpus_can_be_split(self) -> Self:
        share = self.gpus / self.learner_count
        if share not in (0, 1) and (share > 1 or self.learner_count > 1):
            raise ValueError(
                f"{self.gpus:g} GPUs cannot be split between {self.learner_count} learners. "
                "Give each learner one GPU, or a single learner part of one."
            )
        return self

    @property
    def learner_count(self) -> int:
        """The number of workers, with the default filled in."""
        return self.learners or max(1, int(self.gpus))

    @property
    def runner_count(self) -> int:
        """The number of runners. Every worker has at least one."""
        return max(self.runners, self.learner_count)

    @property
    def runner_processes(self) -> int:
        """The number of runners that are processes. One of several workers plays a lone runner."""
        is_one_each = self.learner_count > 1 and self.runners <= self.learner_count
        return 0 if self.runner_threads or is_one_each else self.runners

    @property
    def actors(self) -> int:
        """The number of Ray's actors: the trial, any workers outside it, and runners' processes."""
        return 1 + (self.learner_count if self.learner_count > 1 else 0) + self.runner_processes

    @property
    def env_count(self) -> int:
        """The number of games in all runners together."""
        return self.runner_count * self.envs_per_runner

    @property
    def worker_cpus(self) -> int:
        """The cores that a worker's own process reserves."""
        threads = self.threads or 1
        if self.runner_processes:  # Those wait while it learns, so its threads can use their cores.
            return max(1, threads - self.runner_count // self.learner_count)
        return self.threads or len(self.runners_of(0))

    @property
    def cpus(self) -> int:
        """The number of cores in `bundles`."""
        return self.learner_count * self.worker_cpus + self.runner_processes

    def runners_of(self, rank: int) -> range:
        """Return the numbers of a worker's runners. The first workers may have one more."""
        runners, workers = self.runner_count, self.learner_count
        return range(_before(rank, runners, workers), _before(rank + 1, runners, workers))

    def share_of(self, runners: range, total: int) -> int:
        """Return these runners' part of a total for the whole run, such as an update's env steps.

        The parts add up to the total, and a runner's does not depend on the number of workers.
        """
        count = self.runner_count
        return _before(runners.stop, total, count) - _before(runners.start, total, count)

    def bundles(self) -> list[dict[str, float]]:
        """Return Ray's resource bundles: each worker's, and then each runner process's."""
        worker = {"CPU": float(self.worker_cpus), "GPU": self.gpus / self.learner_count}
        return [worker] * self.learner_count + [{"CPU": 1.0}] * self.runner_processes


def _before(index: int, total: int, parts: int) -> int:
    """Return the sum of the first `index` of so many nearly equal parts of `total`."""
    share, extra = divmod(total, parts)
    return index * share + min(index, extra)
