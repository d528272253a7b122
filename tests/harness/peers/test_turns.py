"""How a worker's thread is scheduled."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.peers.turns import take_long_turns


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has such turns.")
def test_long_turns_keep_the_niceness_and_pass_to_the_threads_that_play():
    def worker():
        niceness = os.nice(1)
        take_long_turns()
        with ThreadPoolExecutor(1) as runners:
            return runners.submit(os.sched_getscheduler, 0).result(), os.nice(0) - niceness

    before = os.sched_getscheduler(0)
    if before != os.SCHED_OTHER:
        pytest.skip("The tests run under another scheduling policy.")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(worker).result() == (os.SCHED_BATCH, 0)
    assert os.sched_getscheduler(0) == before
