"""What the trainer is told when a remote learner fails while policies are added."""

from types import SimpleNamespace

import pytest
from ray.exceptions import RayActorError, RayTaskError

from harness.data.job import LearnerLostError
from harness.errors import RunError
from harness.training.rllib.learner_group import RllibLearnerPool


def pool_that_gives(*results):
    pool = object.__new__(RllibLearnerPool)
    replies = [SimpleNamespace(get=lambda result=result: result) for result in results]
    pool.group = SimpleNamespace(foreach_learner=lambda function: replies)
    return pool


def remote(error):
    return RayTaskError("apply", f"Traceback\n{error!r}", error).as_instanceof_cause()


@pytest.mark.parametrize("order", [1, -1])
def test_a_death_is_noticed_whichever_learner_answers_first(order):
    results = [remote(RuntimeError("Connection closed by peer")), RayActorError()][::order]
    with pytest.raises(LearnerLostError, match="A learner died"):
        pool_that_gives(*results).add_policies({}, {})


def test_an_error_of_ours_is_no_death():
    with pytest.raises(RunError, match=r"^Other layers") as raised:
        pool_that_gives(remote(RunError("Other layers"))).add_policies({}, {})
    assert not isinstance(raised.value, LearnerLostError)
