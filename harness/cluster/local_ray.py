"""A private Ray for one run: on loopback, with no dashboard, and gone when the run ends.

`ray.init()` always starts the dashboard's process, which asks cloud metadata addresses who hosts
it, whatever the settings. So we start the node without that process, and connect to it.
"""

import contextlib
import ctypes
import os
import shlex
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from harness.cluster import reaper
from harness.paths import IMPORT_ROOT
from harness.store.storage import writing

_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system: use loopback only.
    "RAY_USAGE_STATS_ENABLED": "0",
    # Huge pages for large tensors, which are otherwise slow to get.
    "THP_MEM_ALLOC_ENABLE": os.environ.get("THP_MEM_ALLOC_ENABLE", "1"),
    "NCCL_SOCKET_IFNAME": "lo",
}
if not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
    # Threads that spin for long make learning many times slower when another program is using a
    # core. Linux's OpenMP can spin just across the gap between two operations.
    _ENVIRONMENT |= {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "5000"}
if sys.platform != "win32":  # There, an interface has no such short name.
    _ENVIRONMENT["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
# A Unix socket's path has at most 103 bytes, of which Ray adds about 50. It also wants ASCII.
_LONGEST_TEMPORARY_FOLDER = 45
_SET_CHILD_SUBREAPER = 36


@contextlib.contextmanager
def confined_to_loopback() -> Iterator[None]:
    """Also needed without a node: a Trainable finds its address by opening a socket outward."""
    with environment(_ENVIRONMENT):
        from ray._private import ray_constants

        # Ray reads the variable when it is imported, which a user's program may have done.
        before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
        try:
            yield
        finally:
            ray_constants.ENABLE_RAY_CLUSTER = before


class LocalRay:
    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        if os.name != "nt" and (len(parent) > _LONGEST_TEMPORARY_FOLDER or not parent.isascii()):
            parent = "/tmp"
        with writing(Path(parent)):
            self.folder = Path(tempfile.mkdtemp(prefix="harness-", dir=parent))
        self._services: dict[str, Any] = {}
        self._first_processes: set[psutil.Process] = set()
        self._logs: Path | None = None
        # In a session of its own, so that a signal to our whole group spares it.
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", reaper.__file__, str(self.folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    def start(self, cpus: int, logs: Path, log_level: str) -> None:
        """`cpus` is what the run asks for, so that it is placed even on fewer cores."""
        import ray

        with environment({reaper.MARK: str(self.folder)}):
            node = _start_node(self.folder, cpus, logs)
        self._services = {name: infos[0].process for name, infos in node.all_processes.items()}
        self._first_processes, self._logs = (
            reaper.marked_processes(str(self.folder)),
            logs.resolve(),
        )
        # Ray puts the working directory first on its workers' path, where it could hide a library.
        with contextlib.chdir(self.folder):
            ray.init(
                address=node.address,
                job_config=ray.job_config.JobConfig(_py_driver_sys_path=_own_import_path()),
                runtime_env=_quoted_python(),
                log_to_driver=False,
                logging_level=log_level,
            )

    def lost_service(self) -> str | None:
        """The name of one of Ray's own processes that has died."""
        return next((name for name, p in self._services.items() if p.poll() is not None), None)

    def stop(self) -> None:
        import ray

        try:
            ray.shutdown()
        finally:
            self.kill()
        # Ray's native loggers keep their files, and would write to them during a later run.
        for file in psutil.Process().open_files():
            if self._logs and Path(file.path).is_relative_to(self._logs) and file.fd > 2:
                with Path(os.devnull).open("wb") as nowhere:
                    os.dup2(nowhere.fileno(), file.fd, inheritable=False)

    def kill(self) -> None:
        services, self._services = self._services, {}
        with _adopting_orphans():
            ended = reaper.sweep(str(self.folder), self._first_processes)
            for process in [*services.values(), self._reaper]:
                process.kill()
                process.wait()
            psutil.wait_procs(ended, timeout=3)
        if self._reaper.stdin:
            self._reaper.stdin.close()


def _start_node(folder: Path, cpus: int, logs: Path) -> Any:
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.resource_isolation_config import ResourceIsolationConfig

    class NodeWithoutDashboard(Node):
        def start_api_server(self, **kwargs: Any) -> None:
            pass

    with writing(logs):
        logs.mkdir(parents=True, exist_ok=True)
        (folder / "session").mkdir()
        _link(folder / "session" / "logs", logs.absolute())
    ensure_token_if_auth_enabled(create_token_if_missing=True)
    parameters = RayParams(
        num_cpus=cpus,
        temp_dir=str(folder),
        session_name="session",
        no_monitor=True,
        include_dashboard=False,
        include_log_monitor=False,
        resource_isolation_config=ResourceIsolationConfig(),
        _system_config={
            "preload_python_modules": ["harness.cluster.worker_start"],
            # Only a dashboard reads the history of calls, which would grow as the run goes on.
            "task_events_report_interval_ms": 0,
            # Tune's actors set variables of their own, so they cannot use workers started ahead.
            "enable_worker_prestart": False,
            "prestart_worker_first_driver": False,
        },
    )
    # Or, with ray[default] installed, the node's agent would serve jobs and metrics over HTTP.
    with mock.patch("ray._private.utils.get_dashboard_dependency_error", ImportError):
        return NodeWithoutDashboard(
            parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True
        )


def _link(name: Path, folder: Path) -> None:
    if sys.platform == "win32":
        import _winapi

        _winapi.CreateJunction(str(folder), str(name))  # A symbolic link needs a privilege.
    else:
        name.symlink_to(folder, target_is_directory=True)


def _quoted_python() -> dict[str, str]:
    """Ray gives Python's path to a shell as it is, so no worker would start if it has a space."""
    quoted = shlex.quote(sys.executable)
    return {} if quoted == sys.executable or os.name == "nt" else {"py_executable": quoted}


def _own_import_path() -> list[str]:
    """Where workers find the harness, if it runs from a checkout that may not be installed."""
    root = str(IMPORT_ROOT)
    return [] if root in [*site.getsitepackages(), site.getusersitepackages()] else [root]


@contextlib.contextmanager
def _adopting_orphans() -> Iterator[None]:
    """Lets us reap Ray's workers. A container's first process often leaves them as zombies."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *arguments: 0
    prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
