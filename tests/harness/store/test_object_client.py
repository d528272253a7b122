"""The process that talks to object storage, against a server that has no objects."""

import contextlib
import http.server
import os
import signal
import subprocess
import sys
import threading

import pytest

from harness.store import object_client, remote
from harness.store.storage import StorageError
from tests.support.servers import answering, google_variables, program

# Like libc's, but in other threads than the first it pauses once it has the table of variables.
SLOW_GETENV = """
#define _GNU_SOURCE
#include <string.h>
#include <unistd.h>

char *getenv(const char *name) {
    char **volatile table = environ;
    size_t length = strlen(name);
    if (gettid() != getpid()) usleep(2000);
    for (char **entry = table; entry && *entry; entry++)
        if (!strncmp(*entry, name, length) && (*entry)[length] == '=') return *entry + length + 1;
    return NULL;
}
"""
# Each new variable may make libc move that table.
READS_WHILE_VARIABLES_ARE_ADDED = """
import itertools, os, time
from concurrent.futures import ThreadPoolExecutor
from harness.store import remote

path = remote.locate("s3://bucket/object")
reads = ThreadPoolExecutor(1).submit(lambda: [remote.get(path) for _ in range(5)])
for index in itertools.takewhile(lambda _: not reads.done(), itertools.count()):
    os.environ[f"ADDED_{index}"] = "1"
    time.sleep(0.0005)
print(reads.result())
"""


class Empty(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(404)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(handler, monkeypatch, path=""):
    """Stand in for S3 with this handler, and yield the path of an object."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}{path}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "made-up")
        try:
            yield remote.locate("s3://bucket/object")
        finally:
            server.shutdown()


@pytest.fixture
def missing(monkeypatch):
    """Return the path of an object that the server does not have."""
    with serving(Empty, monkeypatch) as path:
        yield path


def test_a_write_is_one_request_to_the_gateways_path_in_the_buckets_own_region(monkeypatch):
    accepted = []

    class InIreland(Empty):
        protocol_version = "HTTP/1.1"

        def do_HEAD(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if is_right := "/eu-west-1/" in self.headers.get("Authorization", ""):
                accepted.append((self.command, self.path))
            self.send_response(200 if is_right else 301)
            self.send_header("x-amz-bucket-region", "eu-west-1")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_PUT = do_POST = do_HEAD

    monkeypatch.setenv("AWS_REGION", "us-east-2")
    with serving(InIreland, monkeypatch, "/gateway/") as path:
        remote.put(path, b"one")
        remote.put(path, b"two")
    assert accepted == [("PUT", "/gateway/bucket/object")] * 2


@pytest.mark.parametrize("later", [b"short", b"a much longer text"])
def test_an_object_that_is_replaced_while_it_is_read_comes_whole(monkeypatch, tmp_path, later):
    versions = []

    class Replaced(Empty):
        def do_HEAD(self):
            content = versions.pop() if versions else later
            self.send_response(200)
            self.send_header("ETag", f'"{content.hex()}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()

        def do_GET(self):
            content = later[: int(self.headers["Range"].partition("-")[2]) + 1]
            self.send_response(206)
            self.send_header("Content-Range", f"bytes 0-{len(content) - 1}/{len(later)}")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    with serving(Replaced, monkeypatch) as path:
        versions.append(b"the first")
        assert remote.get(path) == later
        versions.append(b"the first")
        assert remote.get_file(path, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == later


def test_an_expired_login_to_gcs_is_a_failure_of_storage_with_its_remedy(monkeypatch, tmp_path):
    """pyarrow raises no `OSError` for it, and uploads are tried again only after our own error."""
    path = remote.locate("gs://bucket/object")
    with answering(lambda *_: (400, b'{"error": "invalid_grant"}')) as url:
        for name, value in google_variables(tmp_path, url, url).items():
            monkeypatch.setenv(name, value)
        with (
            pytest.raises(StorageError, match=r"invalid_grant.*gcloud auth"),
            remote.reaching(path),
        ):
            remote.put(path, b"")


@pytest.mark.skipif(sys.platform != "linux", reason="It replaces a function of glibc.")
def test_a_process_can_add_variables_while_it_uses_s3(missing, tmp_path):
    library = tmp_path / "slow_getenv.so"
    build = [program("cc"), "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(build, input=SLOW_GETENV, text=True, check=True)
    # glibc then spoils the memory that it frees, so that reading an old table crashes.
    env = {**os.environ, "LD_PRELOAD": str(library), "MALLOC_PERTURB_": "165"}
    command = [sys.executable, "-c", READS_WHILE_VARIABLES_ARE_ADDED]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, str([None] * 5)), done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals.")
def test_the_process_outlasts_a_stop_signal_and_is_replaced_if_it_dies(missing):
    assert remote.get(missing) is None
    first = object_client._server._process
    first.send_signal(signal.SIGTERM)
    assert remote.get(missing) is None
    assert object_client._server._process is first
    first.kill()
    first.wait()
    assert remote.get(missing) is None
