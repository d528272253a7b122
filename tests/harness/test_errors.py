"""Errors pass between processes, and Tune copies them."""

import copy
import pickle

import pytest

from envs.watchdog import HangError
from harness.console.signals import Interrupted
from harness.data.trial_result import INTERRUPTED, TrialResult
from harness.errors import RunError
from harness.store.formats import DamagedError, NewerFormatError
from harness.training.rllib.learner_group import WorkerFailedError

ERRORS = [
    DamagedError("state.json", "it is empty"),
    NewerFormatError("state.json", 9),
    RunError("It has failed."),
    HangError(),
    Interrupted(2),
    WorkerFailedError(TrialResult(outcome=INTERRUPTED)),
]


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_a_copy_of_an_error_says_the_same(error):
    error.add_note("A note.")
    for other in (copy.copy(error), copy.deepcopy(error), pickle.loads(pickle.dumps(error))):
        assert (type(other), str(other), vars(other)) == (type(error), str(error), vars(error))
