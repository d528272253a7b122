"""Real servers on loopback: an S3 store, and small HTTP servers that a test scripts."""

import contextlib
import http.server
import json
import os
import shutil
import socket
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

from tests.support.commands import wait_until

# Below the ports that the system hands out, with a separate range for each xdist worker. Other
# processes differ too, as SeaweedFS names sockets in /tmp by its ports, in any network namespace.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", f"gw{os.getpid()}")[2:])
_FIRST_PORT = 20_000 + 500 * (_WORKER % 24)
_PORTS = iter(range(_FIRST_PORT, _FIRST_PORT + 500))
_S3_ACCESS_KEY = "tester"
_S3_SECRET_KEY = "an-s3-secret"


def free_port():
    """Return a loopback port that nothing listens on, and that no other test is given."""
    for port in _PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")


def program(*names):
    """Return the path of the first of these programs that is installed, or skip the test.

    `.ci/run` installs them, and sets `CI` so that a missing one fails the test instead.
    """
    path = os.pathsep.join([os.environ["PATH"], str(Path(sys.prefix, "tools", "bin"))])
    found = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
    if found is None:
        skip_outside_ci(f"{names[0]} is not installed")
    return found


def skip_outside_ci(reason):
    """Skip the test because the machine lacks something. In CI, fail the test."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@contextlib.contextmanager
def answering(answer):
    """Serve HTTP and yield the URL. `answer(path, body)` returns each status and content."""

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
        poll_seconds = 0.05  # `shutdown` waits for this long.
        threading.Thread(target=server.serve_forever, args=[poll_seconds], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Service:
    """A server's process, with both of its streams written to the file `log`."""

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
        """Wait until `condition` holds without an `OSError`. Fail if the server ends first."""

        def check():
            assert self.process.poll() is None, self.log.read_text()[-3000:]
            with contextlib.suppress(OSError):
                return condition()

        return wait_until(check)

    def descendants(self):
        """Return the processes that the server has started."""
        with contextlib.suppress(psutil.Error):
            return self.process.children(recursive=True)
        return []

    def kill(self):
        """Kill the server and its descendants."""
        for process in [self.process, *self.descendants()]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()


@contextlib.contextmanager
def s3_store(host="127.0.0.1"):
    """Run SeaweedFS with a bucket `runs`, and yield the environment variables that lead to it."""
    weed = program("weed")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        keys = {"accessKey": _S3_ACCESS_KEY, "secretKey": _S3_SECRET_KEY}
        identity = {"name": "tester", "credentials": [keys], "actions": ["Admin", "Read", "Write"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        parts = ("master", "volume", "filer", "s3")
        ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
        flags = [f"-{key}={port}" for key, port in ports.items()]
        flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3"]
        flags += [f"-s3.ip.bind={host}"] if host != "127.0.0.1" else []
        flags += ["-s3.port.iceberg=0", f"-s3.config={folder / 's3.json'}", f"-dir={folder}"]
        flags += ["-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.minFreeSpace=0"]
        server = Service([weed, "server", *flags], folder / "log", cwd=folder)
        try:
            server.until(lambda: _make_bucket(host, ports["s3.port"]))
            yield {
                "AWS_ENDPOINT_URL": f"http://{host}:{ports['s3.port']}",
                "AWS_ACCESS_KEY_ID": _S3_ACCESS_KEY,
                "AWS_SECRET_ACCESS_KEY": _S3_SECRET_KEY,
            }
        finally:
            server.kill()


def google_variables(folder, logins, store):
    """Return the variables that send Google's client to these URLs, for tokens and for objects."""
    login = dict.fromkeys(["client_id", "client_secret", "refresh_token"], "made-up")
    file = folder / "login.json"
    file.write_text(json.dumps(login | {"type": "authorized_user", "token_uri": logins}))
    return {"GOOGLE_APPLICATION_CREDENTIALS": str(file), "CLOUD_STORAGE_EMULATOR_ENDPOINT": store}


@contextlib.contextmanager
def gcs_store(folder):
    """Run an emulator of Google Cloud Storage with a bucket `runs`, and yield its variables."""
    packages = Path(sys.prefix, "tools", "gcs")
    if not packages.is_dir():
        skip_outside_ci(f"the emulator is not installed in {packages}, as .ci/run does")
    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory"]
    command += ["--host=127.0.0.1", f"--port={port}", "--default-bucket=runs"]
    server = Service(command, folder / "log", cwd=folder, env={"PYTHONPATH": str(packages)})
    try:
        server.until(lambda: socket.create_connection(("127.0.0.1", port)).close() is None)
        token = {"access_token": "made-up", "token_type": "Bearer", "expires_in": 3600}
        with answering(lambda *_: (200, json.dumps(token).encode())) as logins:
            yield google_variables(folder, logins, f"http://127.0.0.1:{port}")
    finally:
        server.kill()


def _make_bucket(host, port):
    """Make the bucket, write to it and return True. Raise `OSError` until the server is ready."""
    from pyarrow import fs

    socket.create_connection((host, port)).close()
    store = fs.S3FileSystem(
        access_key=_S3_ACCESS_KEY,
        secret_key=_S3_SECRET_KEY,
        endpoint_override=f"{host}:{port}",
        scheme="http",
        region="us-east-1",
        allow_bucket_creation=True,
    )
    store.create_dir("runs")
    with store.open_output_stream("runs/ready") as file:
        file.write(b"x" * 10_000)
    return True
