"""How a worker's threads are scheduled."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

WORKER = """
import os
from concurrent.futures import ThreadPoolExecutor
from harness.peers.turns import take_long_turns
other = ThreadPoolExecutor(1)
niceness = other.submit(os.nice, 1).result()
take_long_turns()
assert other.submit(os.nice, 0).result() == niceness
print(os.sched_getscheduler(0), other.submit(os.sched_getscheduler, 0).result())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has such turns.")
def test_all_threads_take_long_turns_and_keep_their_niceness():
    if os.sched_getscheduler(0) not in (os.SCHED_OTHER, os.SCHED_BATCH):
        pytest.skip("The tests run under another scheduling policy.")
    policies = subprocess.check_output([sys.executable, "-c", WORKER], cwd=ROOT, text=True)
    assert policies.split() == [str(os.SCHED_BATCH)] * 2
