"""What passes between the trainer and its learners."""

from dataclasses import dataclass, field

from harness.data.experience import ReplayRows
from harness.data.trajectories import TrainBatch
from harness.store.checkpoints import PolicyState


@dataclass(frozen=True)
class LearnerRequest:
    """One learner's part of an update. All but `batch` is the same for every learner."""

    batch: TrainBatch
    # `Algorithm.count_minibatches` of each instance that learns, by the policies that it trains.
    minibatches: dict[tuple[str, ...], int]
    # By policy: `AlgorithmSpec.schedules_at` this update.
    schedules: dict[str, dict[str, float]]
    # By policy: its decisions in all learners' batches together.
    agent_steps: dict[str, int]
    seed: int
    threads: int


@dataclass(frozen=True)
class LearnerReply:
    """What one learner reports of an update."""

    # By policy, for those that learned.
    statistics: dict[str, dict[str, float | None]]
    # Where its time went, by timer.
    seconds: dict[str, float]
    # The new states, by policy. All learners hold the same, so only the first sends them.
    states: dict[str, PolicyState]
    # What its replay buffers have gained.
    replay: dict[str, ReplayRows] = field(default_factory=dict)
