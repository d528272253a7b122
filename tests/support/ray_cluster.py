"""A real Ray cluster on loopback, whose nodes are set up like machines without a checkout."""

import contextlib
import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
import urllib.request
import venv
from pathlib import Path

from tests.support.commands import title_of
from tests.support.servers import Service, free_port

# The variable that keeps Ray on loopback also forbids a second node, but only in this command.
_RAY_START = """
from ray._private import ray_constants, services
from ray.scripts import scripts
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda address=None: "127.0.0.1"
scripts.main()
"""
_NOT_ON_NODES = ("meltingpot", "dm_meltingpot", "dmlab2d", "marl_harness", "tensorflow")


class Cluster:
    """A cluster that asks for this process's token. Leaving the `with` block kills its nodes.

    The nodes' Python has our libraries, but neither our code nor Melting Pot. `variables` are
    added to the environment of every node.
    """

    def __init__(self, variables):
        self._folder = Path(tempfile.mkdtemp(prefix="cl-", dir="/tmp"))
        self._nodes = []
        self._python = _make_node_python(self._folder / "venv")
        # Without this file, a head asks cloud metadata addresses who hosts it.
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.token = os.environ["RAY_AUTH_TOKEN"]
        self._variables = {
            **{name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            **variables,
            "HOME": str(self._folder),
            "PATH": f"{self._python.parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_TMPDIR": str(self._folder),
        }
        self._port = free_port()
        self._dashboard_port = free_port()
        self.address = f"127.0.0.1:{self._port}"
        self.url = f"http://127.0.0.1:{self._dashboard_port}"

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for node in reversed(self._nodes):
            node.kill()
        shutil.rmtree(self._folder, ignore_errors=True)

    def start_head(self, cpus):
        """Start the head node, and wait until its Jobs API answers."""
        flags = ["--head", f"--port={self._port}", f"--dashboard-port={self._dashboard_port}"]
        flags += [f"--ray-client-server-port={free_port()}"]
        self._start_node(cpus, flags, {}).until(self.job_listing)

    @contextlib.contextmanager
    def extra_node(self, cpus, **variables):
        """Add a node and yield its `Service`. Afterwards, wait until the head is alone again."""
        # A separate folder, as on a separate machine.
        flags = [f"--address={self.address}", f"--temp-dir={self._folder / str(len(self._nodes))}"]
        node = self._start_node(cpus, flags, variables)
        try:
            yield node
        finally:
            node.kill()
            self._nodes[0].until(lambda: self.living_node_count() == 1)

    def titled(self, title):
        """Return the cluster's processes whose title starts with `title`, or one of several."""
        processes = [process for node in self._nodes for process in node.descendants()]
        return [process for process in processes if title_of(process).startswith(title)]

    def job_listing(self):
        """Return the text that the Jobs API gives to anyone who lists the jobs."""
        return self._get("/api/jobs/")

    def ray(self, *arguments, timeout=300):
        """Run the `ray` command as on a node. Both of its streams are in the result's `stdout`."""
        return subprocess.run(
            [self._python, "-m", "ray.scripts.scripts", *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self._variables,
            cwd=self._folder,
            text=True,
            timeout=timeout,
        )

    def living_node_count(self):
        """Return how many nodes the dashboard takes for alive."""
        nodes = json.loads(self._get("/api/v0/nodes"))["data"]["result"]["result"]
        return sum(node["state"] == "ALIVE" for node in nodes)

    def _get(self, path):
        headers = {"Authorization": f"Bearer {self.token}"}
        request = urllib.request.Request(self.url + path, headers=headers)
        with urllib.request.urlopen(request, timeout=30) as response:
            return response.read().decode()

    def _start_node(self, cpus, flags, variables):
        command = [self._python, "-c", _RAY_START, "start", "--block", *flags]
        command += [f"--num-cpus={cpus}", "--num-gpus=0", "--node-ip-address=127.0.0.1"]
        command += [f"--dashboard-agent-listen-port={free_port()}", "--disable-usage-stats"]
        command += ["--min-worker-port=0", "--max-worker-port=0", "--object-store-memory=200000000"]
        log = self._folder / f"node-{len(self._nodes)}.log"
        node = Service(command, log, env=self._variables | variables, cwd=self._folder)
        self._nodes.append(node)
        node.until(lambda: "Ray runtime started" in log.read_text())
        return node


def _make_node_python(folder):
    """Make a venv that links to each of our packages but `_NOT_ON_NODES`, and return its Python."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in entry.name for name in _NOT_ON_NODES):
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"
