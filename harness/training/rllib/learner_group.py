"""RLlib's learner group, as the trainer's `LearnerPool`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import ray

from harness.cluster import ray_private
from harness.data.experience import ReplayRows
from harness.data.job import LearnerLostError
from harness.data.learning import LearnerReply, LearnerRequest
from harness.errors import HarnessError
from harness.policy.description import PolicyDescription
from harness.store.checkpoints import PolicyState
from harness.training.rllib.config import PlanConfig
from harness.training.rllib.learner import FragmentLearner
from harness.training.rllib.rl_module import module_spec

T = TypeVar("T")


class RllibLearnerPool:
    """One learner in this process, or several as Ray actors. `group` is RLlib's `LearnerGroup`."""

    def __init__(self, config: PlanConfig) -> None:
        with contextlib.ExitStack() as stack:
            if config.plan.spec.resources.learner_count > 1 and not config.plan.on_cluster:
                stack.enter_context(ray_private.learners_meeting_in_a_file())
            try:
                self.group = config.build_learner_group(rl_module_spec=module_spec({}))
            except Exception as error:
                # Ray Train may itself fail while it handles the death.
                causes = error, error.__context__
                if any(isinstance(each, ray.exceptions.RayError) for each in causes):
                    raise LearnerLostError("A learner died as it started.") from error
                raise

    def add_policies(
        self, descriptions: Mapping[str, PolicyDescription], states: Mapping[str, PolicyState]
    ) -> dict[str, PolicyState]:
        def add(learner: FragmentLearner) -> dict[str, PolicyState]:
            return learner.add_policies(descriptions, states)

        return self._on_each(add)[0]

    def restore_replay(self, replay: Mapping[str, ReplayRows]) -> list[str]:
        keys = self._on_each(lambda learner: learner.restore_replay(replay))
        return [key for own in keys for key in own]

    def update(self, requests: Sequence[LearnerRequest]) -> list[LearnerReply]:
        with _noticing_loss():
            return self.group.update(batches=requests)

    def _on_each(self, function: Callable[[FragmentLearner], T]) -> list[T]:
        with _noticing_loss():
            results = [result.get() for result in self.group.foreach_learner(function)]
            for result in results:
                if isinstance(result, Exception):
                    raise result
        return results


@contextlib.contextmanager
def _noticing_loss() -> Iterator[None]:
    """Raise `LearnerLostError` for a remote learner's failure, unless it is an error of ours.

    When one dies, the first error to arrive may be another's, which has lost its peer.
    """
    try:
        yield
    except ray.exceptions.RayError as error:
        if isinstance(getattr(error, "cause", None), HarnessError):
            raise error.cause from None
        print(error)
        cause = str(error).strip().splitlines()[-1][:200].rstrip(".")
        raise LearnerLostError(f"A learner died or lost its peers: {cause}.") from None
