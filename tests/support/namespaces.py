"""A Ray cluster whose nodes are network namespaces, which reach each other and nothing else.

A bridge in one more namespace joins them, so the machine's own network is not touched. As
containers might, all nodes have one host name, and each has its own /dev/shm of 64 MB.
"""

import os
import subprocess
import sys

import numpy as np

from envs.cache import cache_root
from tests.support.commands import LEARNER_TITLE, Command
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
# It notes, at the same point of every update, how many bytes each node has sent so far.
_METER = """
from pathlib import Path
from ray.rllib.callbacks.callbacks import RLlibCallback

class Meter(RLlibCallback):
    def on_sample_end(self, *, env_runner, **_):
        if env_runner.worker_index == 1:
            tables = [Path(f"/proc/{{pid}}/net/dev").read_text() for pid in {pids}]
            with open({log!r}, "a") as log:
                print(*(table.partition("eth0:")[2].split()[8] for table in tables), file=log)
"""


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


def sent_bytes(folder):
    """Return [updates, nodes]: what each node sent in each update so far, headers included."""
    return np.diff(np.loadtxt(folder / "sent", ndmin=2), axis=0)


class NamespaceCluster(Cluster):
    """Nodes that are numbered from 0, which is the head."""

    def __init__(self):
        # The nodes share the compiled code, which each would otherwise compile for itself.
        variables = {"HARNESS_CACHE_DIR": str(cache_root()), "RAY_USAGE_STATS_ENABLED": "0"}
        variables["RAY_USAGE_STATS_REPORT_URL"] = "http://127.0.0.1:9"
        # Ray gives a node up after five checks, which by default take a minute in all.
        variables |= {"RAY_health_check_timeout_ms": "4000", "RAY_health_check_period_ms": "100"}
        super().__init__(variables | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"})
        self.address = f"{_host(0)}:{_PORT}"
        self._pids = []
        self._rays = []

    def start(self, cpus):
        """Start a node for each of these numbers of CPUs."""
        self._switch = self._hold([*_UNSHARE, "--net"], _BRIDGE)
        for node in range(len(cpus)):
            unshare = [*_inside(self._switch), "unshare", "--net", "--mount"]
            self._pids.append(pid := self._hold(unshare, f"{_OWN_SHM} && ip link set lo up"))
            port = f"port{node}"
            _run(self._switch, f"{_CABLE.format(port=port)} netns {pid}")
            _run(self._switch, f"ip link set {port} master bridge0 up")
            _run(pid, f"ip address add {_host(node)}/24 dev eth0 && ip link set eth0 up")
        for nodes in ([0], range(1, len(cpus))):
            started = [self._start_ray(node, cpus[node]) for node in nodes]
            for ray in started:
                ray.until(lambda log=ray.log: "Ray runtime started" in log.read_text())

    def train(self, folder, *flags, overrides=None):
        """Return the `Command` that trains on the cluster, from its head, and meters the bytes."""
        meter = _METER.format(pids=self._pids, log=str(folder / "sent"))
        (folder / "meter.py").write_text(meter)
        overrides = {**(overrides or {}), "callbacks": "meter:Meter"}
        names = ("HARNESS_CACHE_DIR", "RAY_AUTH_MODE", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
        variables = [f"{name}={self._variables[name]}" for name in names]
        python = [*_inside(self._pids[0]), "--mount", f"--wd={folder}", "env", *variables]
        flags = (*flags, "--address", self.address)
        return Command(folder, *flags, python=[*python, sys.executable], overrides=overrides)

    def workers_by_node(self):
        """Return how many workers each node has."""
        workers = set(self.titled(LEARNER_TITLE))
        return [len(workers.intersection(ray.descendants())) for ray in self._rays]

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
        command = [*_inside(self._pids[node]), "--mount", f"--wd={self._folder}", self._python]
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
