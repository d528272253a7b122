"""Real servers on loopback: an S3 store, a Ray cluster, and small ones of a test's own."""

import contextlib
import http.server
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
import urllib.request
import venv
from pathlib import Path

import psutil
import pytest

from tests.support import title_of, wait_until

TOKEN = "a-token-for-tests"
# The variable that keeps Ray on loopback also forbids a second node, but only in this command.
_START = """
from ray._private import ray_constants, services
from ray.scripts import scripts
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda address=None: "127.0.0.1"
scripts.main()
"""
_FIRST_PORT = 20_000 + 500 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 24)
_PORTS = iter(range(_FIRST_PORT, _FIRST_PORT + 500))
_NOT_ON_NODES = ("meltingpot", "dm_meltingpot", "dmlab2d", "marl_harness", "tensorflow")


def free_port():
    """Below those that the system hands out, and in a range of this test process's own."""
    for port in _PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")


def program(*names):
    """`.ci/run` installs these, and sets CI so that a missing one fails."""
    path = os.pathsep.join([os.environ["PATH"], str(Path(sys.prefix, "tools", "bin"))])
    found = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")
    return found


@contextlib.contextmanager
def answering(answer):
    """`answer(path, body)` gives a status and bytes. Yields the URL."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, content = answer(self.path, body)
            with contextlib.suppress(OSError):
                self.send_response(status)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Service:
    def __init__(self, command, log, **options):
        self.log = log
        with log.open("w") as output:
            self.process = psutil.Popen(
                list(map(str, command)),
                stdout=output,
                stderr=output,
                start_new_session=True,
                **options,
            )

    def until(self, condition):
        def check():
            assert self.process.poll() is None, self.log.read_text()[-3000:]
            with contextlib.suppress(OSError):
                return condition()

        return wait_until(check)

    def kill(self):
        with contextlib.suppress(psutil.Error):
            for process in [self.process, *self.process.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self.process.wait()


@contextlib.contextmanager
def s3_store():
    """SeaweedFS, with a bucket `runs`. Yields the variables that lead to it."""
    from pyarrow import fs

    weed = program("weed")
    with tempfile.TemporaryDirectory() as name:
        folder, keys = Path(name), {"accessKey": "tester", "secretKey": "an-s3-secret"}
        identity = {"name": "tester", "credentials": [keys], "actions": ["Admin", "Read", "Write"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        parts = ("master", "volume", "filer", "s3")
        ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
        flags = [f"-{key}={port}" for key, port in ports.items()]
        flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3"]
        flags += ["-s3.port.iceberg=0", f"-s3.config={folder / 's3.json'}", f"-dir={folder}"]
        flags += ["-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.minFreeSpace=0"]
        server = Service([weed, "server", *flags], folder / "log", cwd=folder)
        address = f"127.0.0.1:{ports['s3.port']}"

        def make_bucket():
            socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
            options = {"endpoint_override": address, "scheme": "http", "region": "us-east-1"}
            store = fs.S3FileSystem(
                access_key="tester",
                secret_key=keys["secretKey"],
                allow_bucket_creation=True,
                **options,
            )
            store.create_dir("runs")
            with store.open_output_stream("runs/ready") as file:
                file.write(b"x" * 10_000)
            return True

        try:
            server.until(make_bucket)
            yield {
                "AWS_ENDPOINT_URL": f"http://{address}",
                "AWS_ACCESS_KEY_ID": "tester",
                "AWS_SECRET_ACCESS_KEY": keys["secretKey"],
            }
        finally:
            server.kill()


class Cluster:
    """It asks for a token. Its Python has our libraries, but neither our code nor Melting Pot."""

    def __init__(self, variables):
        self._folder = Path(tempfile.mkdtemp(prefix="cl-", dir="/tmp"))
        self._nodes = []
        venv.create(self._folder / "venv", symlinks=True)
        self.python = self._folder / "venv" / "bin" / "python"
        (packages,) = self._folder.glob("venv/lib/*/site-packages")
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if not any(name in entry.name for name in _NOT_ON_NODES):
                (packages / entry.name).symlink_to(entry)
        # Without this file, a head asks cloud metadata addresses who hosts it.
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": TOKEN}
        self.variables = {key: own for key, own in os.environ.items() if key != "PYTHONPATH"}
        self.variables |= variables | self.token | {"HOME": str(self._folder)}
        self.variables["PATH"] = f"{self.python.parent}{os.pathsep}{os.environ['PATH']}"
        self.variables |= {"RAY_TMPDIR": str(self._folder), "PYTHONUNBUFFERED": "1"}
        self.address, self.url = f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for node in reversed(self._nodes):
            node.kill()
        shutil.rmtree(self._folder, ignore_errors=True)

    def start_head(self, cpus):
        ports = {"port": self.address, "dashboard-port": self.url}
        flags = [f"--{name}={place.rpartition(':')[2]}" for name, place in ports.items()]
        head = self._start(cpus, ["--head", f"--ray-client-server-port={free_port()}", *flags], {})
        head.until(self.jobs_answer)

    def add_node(self, cpus, **variables):
        """With a folder of its own, as on a machine of its own."""
        flags = [f"--address={self.address}", f"--temp-dir={self._folder / str(len(self._nodes))}"]
        return self._start(cpus, flags, variables)

    def titled(self, titles):
        family = [each for node in self._nodes for each in node.process.children(recursive=True)]
        return [process for process in family if title_of(process).startswith(titles)]

    def jobs_answer(self):
        request = urllib.request.Request(f"{self.url}/api/jobs/")
        request.add_header("Authorization", f"Bearer {TOKEN}")
        with urllib.request.urlopen(request, timeout=30) as answer:
            return answer.read().decode()

    def ray(self, *arguments):
        command = [self.python, "-m", "ray.scripts.scripts", *map(str, arguments)]
        options = {"env": self.variables, "cwd": self._folder, "text": True, "timeout": 300}
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)

    def _start(self, cpus, flags, variables):
        command = [self.python, "-c", _START, "start", "--block", *flags]
        command += [f"--num-cpus={cpus}", "--num-gpus=0", "--node-ip-address=127.0.0.1"]
        command += [f"--dashboard-agent-listen-port={free_port()}", "--disable-usage-stats"]
        command += ["--min-worker-port=0", "--max-worker-port=0", "--object-store-memory=200000000"]
        log = self._folder / f"node-{len(self._nodes)}.log"
        node = Service(command, log, env=self.variables | variables, cwd=self._folder)
        self._nodes.append(node)
        node.until(lambda: "Ray runtime started" in log.read_text())
        return node
