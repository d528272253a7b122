"""Chooses the node of a cluster on which a lost runner starts again."""

import socket
from collections import Counter
from collections.abc import Mapping
from typing import Any

import ray

_ANSWER_SECONDS = 3.0


def node_for(runner: int, places: Mapping[int, str]) -> str:
    """Return the id of the runner's node if it is alive, or else of the least loaded one.

    `places` has each runner's node. Load is counted as runners for each core.
    """
    loads = Counter(node for other, node in places.items() if other != runner)

    def rank(node: Mapping[str, Any]) -> tuple[bool, float]:
        name = node["NodeID"]
        return name != places.get(runner), loads[name] / node["Resources"]["CPU"]

    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    living = (node["NodeID"] for node in sorted(nodes, key=rank) if _is_reachable(node))
    return str(next(living, ray.get_runtime_context().get_node_id()))


def _is_reachable(node: Mapping[str, Any]) -> bool:
    """Return whether the node accepts a connection. Ray takes a while to call a node dead."""
    try:
        address = node["NodeManagerAddress"], node["NodeManagerPort"]
        socket.create_connection(address, _ANSWER_SECONDS).close()
    except OSError:
        return False
    return True
