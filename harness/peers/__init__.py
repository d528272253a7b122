"""How the workers of a run exchange gradients: in shared memory, and once for each machine."""

from harness.peers.base import PeerLostError, Peers
from harness.peers.group import Group, join
from harness.peers.threads import ThreadGroup

__all__ = ["Group", "PeerLostError", "Peers", "ThreadGroup", "join"]
