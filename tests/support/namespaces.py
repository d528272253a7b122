"""A Ray cluster whose nodes are network namespaces, which reach each other and nothing else.

A bridge in one more namespace joins them, so the machine's own network is not touched. As
containers might, all nodes have one host name, and each has its own /dev/shm of 64 MB and its own
`disk`.
"""

import os
import secrets
import subprocess
import sys

import numpy as np

from envs.cache import cache_root
from tests.support.commands import LEARNER_TITLE, Command
from tests.support.ray_cluster import Cluster
from tests.support.servers import Service

_PORT = 6379
SWITCH = "10.77.0.254"
_IS_SWITCH = "IN_THE_SWITCHS_NAMESPACE"
# Someone who is not root becomes root in a user namespace.
_IS_ROOT = sys.platform == "linux" and os.geteuid() == 0
_UNSHARE = ["unshare", *([] if _IS_ROOT else ["--map-root-user"])]
_NSENTER = ["nsenter", *([] if _IS_ROOT else ["--user", "--preserve-credentials"])]
# Without an address of its own, a bridge takes another whenever a port comes or goes.
_BRIDGE = "ip link add bridge0 address 02:00:00:00:00:01 type bridge && ip link set bridge0 up"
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


def become_the_switch():
    """Start this script again in a network namespace that holds the bridge and has no way out.

    There it has the address `SWITCH`, so it can reach the nodes and serve them.
    """
    if problem := namespaces_problem():
        sys.exit(problem)
    if _IS_SWITCH not in os.environ:
        script = f"ip link set lo up && {_BRIDGE} && ip address add {SWITCH}/24 dev bridge0"
        command = [*_UNSHARE, "--net", "sh", "-c", f'{script} && exec "$@"', "sh"]
        variables = {
            _IS_SWITCH: "1",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_AUTH_MODE": "token",
        }
        variables |= {"AWS_EC2_METADATA_DISABLED": "true", "WANDB_ERROR_REPORTING": "false"}
        os.execvpe("unshare", [*command, sys.executable, *sys.argv], os.environ | variables)


def sent_bytes(folder):
    """Return [updates, nodes]: what each node sent in each update so far, headers included."""
    return np.diff(np.loadtxt(folder / "sent", ndmin=2), axis=0)


class NamespaceCluster(Cluster):
    """Nodes that are numbered from 0, which is the head."""

    def __init__(self):
        # The nodes share the compiled code, which each would otherwise compile for itself.
        own = {"HARNESS_CACHE_DIR": str(cache_root()), "RAY_USAGE_STATS_ENABLED": "0"}
        own["RAY_USAGE_STATS_REPORT_URL"] = "http://127.0.0.1:9"
        own["RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT"] = "240"  # For a busy machine.
        super().__init__(own | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"})
        self.address = f"{host(0)}:{_PORT}"
        self.folder, self.disk = self._folder, self._folder / "disk"
        self.disk.mkdir()
        self._pids = []
        self._rays = {}
        is_here = _IS_SWITCH in os.environ
        self._switch = os.getpid() if is_here else self._hold([*_UNSHARE, "--net"], _BRIDGE)

    def start(self, cpus):
        """Start a node for each of these numbers of CPUs."""
        # Ray gives a node up after five checks, which by default take a minute in all.
        self._variables["RAY_health_check_timeout_ms"] = "4000"
        self._variables["RAY_health_check_period_ms"] = "100"
        nodes = {self.add_node(): count for count in cpus}
        head = ["--head", f"--port={_PORT}", "--include-dashboard=false"]
        self.start_rays({0: [*head, *ray_flags(0, nodes.pop(0))]})
        other = {
            n: [f"--address={self.address}", f"--temp-dir={self.folder / str(n)}"] for n in nodes
        }
        self.start_rays({node: [*other[node], *ray_flags(node, nodes[node])] for node in nodes})

    def add_node(self, setup="true"):
        """Plug in a machine that runs nothing but the script `setup`, and return its number."""
        node = len(self._pids)
        (disk := self.folder / f"disk-{node}").mkdir()
        script = f"{_OWN_SHM} && mount --bind {disk} {self.disk} && ip link set lo up && {setup}"
        unshare = [*_inside(self._switch), "unshare", "--net", "--mount", "--uts"]
        self._pids.append(pid := self._hold(unshare, script))
        _run(self._switch, f"{_CABLE.format(port=f'port{node}')} netns {pid}")
        self.set_link(node, is_up=True)
        _run(pid, f"ip address add {host(node)}/24 dev eth0 && ip link set eth0 up")
        _run(pid, "ip route add default dev eth0")  # By this route, Ray finds its own address.
        return node

    def on(self, node, *command):
        """Return the command line that runs a command on a node."""
        return [*_inside(self._pids[node]), "--mount", "--uts", f"--wd={self.folder}", *command]

    def serve(self, node, *command, **variables):
        """Start a command on a node, and return its `Service`."""
        return self._serve(self.on(node, *command), env=self._variables | variables)

    def start_rays(self, flags, **variables):
        """Start Ray on each node that has `flags`, and wait until it runs there."""
        start = [self._python, "-m", "ray.scripts.scripts", "start", "--block"]
        started = {node: self.serve(node, *start, *flags[node], **variables) for node in flags}
        self._rays |= started
        for ray in started.values():
            ray.until(lambda log=ray.log: "Ray runtime started" in log.read_text())
        for node in (node for node in flags if "--dashboard-host=0.0.0.0" in flags[node]):
            self.url = f"http://{host(node)}:8265"
            started[node].until(self.job_listing)

    def set_link(self, node, is_up):
        """Connect a node to the bridge, or have all that it sends and is sent get lost."""
        _run(self._switch, f"ip link set port{node} {'master bridge0 up' if is_up else 'nomaster'}")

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
        return [len(workers.intersection(ray.descendants())) for ray in self._rays.values()]

    def cut_power(self, node):
        """End a node as a power cut does. It goes silent, and closes none of its connections."""
        self.set_link(node, is_up=False)
        self._rays[node].kill()

    def _hold(self, unshare, script):
        """Make namespaces and run a script in them. Return the process that keeps them alive."""
        # It ends with this process, which holds the other end of its input.
        command = [*unshare, "sh", "-c", f"{script} && echo ready && exec cat"]
        holder = self._serve(command, stdin=subprocess.PIPE)
        holder.until(lambda: "ready" in holder.log.read_text())
        return holder.process.pid

    def _serve(self, command, **options):
        log = self._folder / f"service-{len(self._nodes)}.log"
        self._nodes.append(Service(command, log, **options))
        return self._nodes[-1]


def host(node):
    """Return a node's address."""
    return f"10.77.0.{node + 1}"


def ray_flags(node, cpus):
    """Return the flags of `ray start` for a small node."""
    flags = [f"--num-cpus={cpus}", "--num-gpus=0", f"--node-ip-address={host(node)}"]
    return [*flags, "--disable-usage-stats", "--object-store-memory=200000000"]


def _inside(pid):
    return [*_NSENTER, f"--target={pid}", "--net"]


def _run(pid, script):
    subprocess.run([*_inside(pid), "sh", "-c", script], check=True)
