"""Several workers without Ray. They are threads, but meet and exchange as processes do."""

import secrets
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch import distributed

from harness.peers import Group, PeerLostError, Peers


def run_peers(count, work, *, machines=None, timeout=120):
    """Call `work(peers)` for each of `count` workers at once, and return the results by rank.

    `machines` gives each rank's machine, as a small number. A worker's own error is raised in
    preference to the `PeerLostError` that it causes in the others. The workers share the global
    random generators, so draw from those beforehand.
    """
    results = outcomes(count, work, machines=machines, timeout=timeout)
    errors = [each for each in results if isinstance(each, BaseException)]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, PeerLostError))
    return results


def outcomes(count, work, *, machines=None, timeout=120):
    """Do as `run_peers`, but return a worker's error in place of its result."""
    if machines and any(machines) and sys.platform == "darwin":
        pytest.skip("macOS has only one loopback address")
    store, secret = distributed.HashStore(), secrets.token_bytes(32)

    def worker(rank):
        host = f"127.0.0.{1 + (machines[rank] if machines else 0)}"
        peers = Group(store, rank, count, secret, host, timeout) if count > 1 else Peers()
        try:
            return work(peers)
        finally:
            peers.close()

    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(worker, rank) for rank in range(count)]
    return [future.exception() or future.result() for future in futures]
