"""How a worker's thread is scheduled."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.peers.turns import take_long_turns


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has such turns.")
def test_long_turns_keep_the_niceness_and_concern_only_that_thread():
    def worker():
        niceness = os.nice(1)
        take_long_turns()
        return os.sched_getscheduler(0), os.nice(0) - niceness

    before = os.sched_getscheduler(0)
    if before != os.SCHED_OTHER:
        pytest.skip("The tests run under another scheduling policy.")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(worker).result() == (os.SCHED_BATCH | os.SCHED_RESET_ON_FORK, 0)
    assert os.sched_getscheduler(0) == before
