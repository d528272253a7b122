"""Noticing that a cluster's head is gone. A listening socket stands in for it."""

import socket
import sys
import threading
from types import SimpleNamespace

from harness.cluster import connection


def test_a_head_is_lost_only_once_it_has_refused_for_half_of_rays_patience(monkeypatch):
    looks, is_lost = [], threading.Event()

    def wait(seconds):
        """Stands for the pause after each look. The head is there for the first 20."""
        looks.append(is_lost.is_set())
        if len(looks) == 20:
            head.close()

    with socket.create_server(("127.0.0.1", 0), backlog=100) as head:
        context = SimpleNamespace(gcs_address=f"127.0.0.1:{head.getsockname()[1]}")
        monkeypatch.setitem(
            sys.modules, "ray", SimpleNamespace(get_runtime_context=lambda: context)
        )
        monkeypatch.setenv("RAY_gcs_rpc_server_reconnect_timeout_s", "90")
        connection.watch_head(is_lost, until=SimpleNamespace(wait=wait))
        assert is_lost.wait(240)
    assert looks == [False] * (20 + 15)
