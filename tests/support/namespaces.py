"""A Ray cluster whose nodes are network namespaces, which reach each other and nothing else.

A bridge in one more namespace joins them, so the machine's own network is not touched. As
containers might, all nodes have one host name, and each has its own /dev/shm of 64 MB.
"""

import os
import subprocess
import sys
from pathlib import Path

from envs.cache import cache_root
from tests.support.commands import Command
from tests.support.ray_cluster import Cluster
from tests.support.servers import Service

_PORT = 6379
# Someone who is not root becomes root in a user namespace.
_IS_ROOT = sys.platform == "linux" and os.geteuid() == 0
_UNSHARE = ["unshare", *([] if _IS_ROOT else ["--map-root-user"])]
_NSENTER = ["nsenter", *([] if _IS_ROOT else ["--user", "--preserve-credentials"])]
_BRIDGE = "ip link add bridge0 type bridge && ip link set bridge0 up"
_OWN_SHM = "mount -t tmpfs -o size=64m shm /dev/shm"
_CABLE = "ip link add {port} type veth peer name eth0"


def namespaces_problem():
    """Return why this machine cannot make such a cluster, or None."""
    script = f"{_BRIDGE} && {_OWN_SHM} && {_CABLE.format(port='port0')} && nsenter --version"
    try:
        trial = subprocess.run(
            [*_UNSHARE, "--net", "--mount", "sh", "-c", script], capture_output=True, text=True
        )
    except OSError as error:
        return f"network namespaces cannot be made: {error}"
    return f"network namespaces cannot be made: {trial.stderr}" if trial.returncode else None


def sent_bytes(pid):
    """Return the bytes that a process's node has sent to the others, headers included."""
    table = Path(f"/proc/{pid}/net/dev").read_text()
    return int(table.partition("eth0:")[2].split()[8])


class NamespaceCluster(Cluster):
    """Nodes that are numbered from 0, which is the head. `pids` has a process of each."""

    def __init__(self):
        # The nodes share the compiled code, which each would otherwise compile for itself.
        variables = {"HARNESS_CACHE_DIR": str(cache_root()), "RAY_USAGE_STATS_ENABLED": "0"}
        variables["RAY_USAGE_STATS_REPORT_URL"] = "http://127.0.0.1:9"
        super().__init__(variables | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"})
        self.address = f"{_host(0)}:{_PORT}"
        self.pids = []
        self._rays = []

    def start(self, cpus):
        """Start a node for each of these numbers of CPUs."""
        self._switch = self._hold([*_UNSHARE, "--net"], _BRIDGE)
        for node in range(len(cpus)):
            unshare = [*_inside(self._switch), "unshare", "--net", "--mount"]
            self.pids.append(pid := self._hold(unshare, f"{_OWN_SHM} && ip link set lo up"))
            port = f"port{node}"
            _run(self._switch, f"{_CABLE.format(port=port)} netns {pid}")
            _run(self._switch, f"ip link set {port} master bridge0 up")
            _run(pid, f"ip address add {_host(node)}/24 dev eth0 && ip link set eth0 up")
        for nodes in ([0], range(1, len(cpus))):
            started = [self._start_ray(node, cpus[node]) for node in nodes]
            for ray in started:
                ray.until(lambda log=ray.log: "Ray runtime started" in log.read_text())

    def train(self, folder, *flags, overrides=None):
        """Return the `Command` that trains on the cluster, from its head."""
        names = ("HARNESS_CACHE_DIR", "RAY_AUTH_MODE", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
        variables = [f"{name}={self._variables[name]}" for name in names]
        python = [*_inside(self.pids[0]), "--mount", f"--wd={folder}", "env", *variables]
        flags = (*flags, "--address", self.address)
        return Command(folder, *flags, python=[*python, sys.executable], overrides=overrides)

    def titled_on(self, node, title):
        """Return one node's processes whose title starts with `title`."""
        return list(set(self.titled(title)) & set(self._rays[node].descendants()))

    def cut_power(self, node):
        """End a node as a power cut does. It goes silent, and closes none of its connections."""
        _run(self._switch, f"ip link set port{node} nomaster")
        self._rays[node].kill()

    def _hold(self, unshare, script):
        """Make namespaces and run a script in them. Return the process that keeps them alive."""
        # It ends with this process, which holds the other end of its input.
        command = [*unshare, "sh", "-c", f"{script} && echo ready && exec cat"]
        holder = self._serve(command, stdin=subprocess.PIPE)
        holder.until(lambda: "ready" in holder.log.read_text())
        return holder.process.pid

    def _start_ray(self, node, cpus):
        head = ["--head", f"--port={_PORT}", "--include-dashboard=false"]
        other = [f"--address={self.address}", f"--temp-dir={self._folder / str(node)}"]
        command = [*_inside(self.pids[node]), "--mount", f"--wd={self._folder}", self._python]
        command += ["-m", "ray.scripts.scripts", "start", "--block", *(other if node else head)]
        command += [f"--num-cpus={cpus}", "--num-gpus=0", f"--node-ip-address={_host(node)}"]
        command += ["--disable-usage-stats", "--object-store-memory=200000000"]
        self._rays.append(self._serve(command, env=self._variables))
        return self._rays[-1]

    def _serve(self, command, **options):
        log = self._folder / f"service-{len(self._nodes)}.log"
        self._nodes.append(Service(command, log, **options))
        return self._nodes[-1]


def _host(node):
    return f"10.77.0.{node + 1}"


def _inside(pid):
    return [*_NSENTER, f"--target={pid}", "--net"]


def _run(pid, script):
    subprocess.run([*_inside(pid), "sh", "-c", script], check=True)
