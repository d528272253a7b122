"""A private Ray for one command: on loopback, with no dashboard, and gone when the command ends."""

import contextlib
import ctypes
import os
import shlex
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from envs import scratch
from harness.cluster import ray_private, reaper
from harness.console.signals import Interrupts
from harness.paths import IMPORT_ROOT
from harness.store.storage import writing

_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system: use loopback only.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # Workers that start ahead get no variables from Tune.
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
_SESSION = "session"
_SET_CHILD_SUBREAPER = 36


@contextlib.contextmanager
def confined_to_loopback() -> Iterator[None]:
    """Keep Ray and torch to loopback, in this process and in those that it starts.

    A run without Ray needs this too: Tune's `Trainable` finds its address by opening a socket.
    """
    with ray_private.single_node_mode(), environment(_ENVIRONMENT):
        yield


class LocalRay:
    """A Ray of one node. Its processes and its temporary `folder` go even if this one is killed."""

    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        if os.name != "nt" and (len(parent) > _LONGEST_TEMPORARY_FOLDER or not parent.isascii()):
            parent = "/tmp"
        with writing(Path(parent)):
            self.folder = scratch.make(parent=parent)
        self._services: dict[str, subprocess.Popen[bytes]] = {}
        self._first_processes: set[psutil.Process] = set()
        self._logs: Path | None = None
        self._logs_are_linked = False
        # In a session of its own, so that a signal to our whole group spares it.
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", reaper.__file__, str(self.folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    @contextlib.contextmanager
    def running(
        self, cpus: int, workers: int, logs: Path, log_level: str, interrupts: Interrupts
    ) -> Iterator[None]:
        """Call `start` and at last `stop`, and keep the command's signal handlers through both."""
        try:
            with interrupts.around_ray():
                self.start(cpus, logs, log_level, workers)
            yield
        finally:
            with interrupts.around_ray():
                self.stop()

    def start(self, cpus: int, logs: Path, log_level: str, workers: int = 0) -> None:
        """Start Ray with its logs in `logs`, and connect to it.

        It offers `cpus` cores even on a machine with fewer, so that the run can be placed.
        `workers` processes import torch and RLlib meanwhile, and then become the first actors.
        """
        import ray

        with writing(logs):
            logs.mkdir(parents=True, exist_ok=True)
            (self.folder / _SESSION).mkdir()
            self._logs_are_linked = _link(self.folder / _SESSION / "logs", logs.absolute())
        runtime_env = _quoted_python()
        ahead = 0 if runtime_env else workers  # Those would have none, and so never be used.
        with environment({reaper.MARK: str(self.folder), **_own_import_path()}):
            node = ray_private.start_head_node(self.folder, _SESSION, cpus, ahead)
        self._services = node.services
        self._first_processes = reaper.marked_processes(str(self.folder))
        self._logs = logs.resolve()
        # Ray puts the working directory first on its workers' path, where it could hide a library.
        with contextlib.chdir(self.folder):
            ray.init(
                address=node.address,
                runtime_env=runtime_env,
                log_to_driver=False,
                logging_level=log_level,
            )

    def lost_service(self) -> str | None:
        """Return the name of one of Ray's own processes that has died, or None."""
        return next((name for name, p in self._services.items() if p.poll() is not None), None)

    def stop(self) -> None:
        """Disconnect from Ray, and end its processes."""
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
        """End Ray's processes and remove `folder`, without any call into Ray that could block."""
        services, self._services = self._services, {}
        if self._logs and not self._logs_are_linked:
            with contextlib.suppress(OSError):
                shutil.copytree(self.folder / _SESSION / "logs", self._logs, dirs_exist_ok=True)
        with _adopting_orphans():
            ended = reaper.kill_all(str(self.folder), self._first_processes)
            for process in [*services.values(), self._reaper]:
                process.kill()
                process.wait()
            psutil.wait_procs(ended, timeout=3)
        scratch.remove(self.folder)
        if self._reaper.stdin:
            self._reaper.stdin.close()


def is_connected() -> bool:
    """Return whether this process has joined a Ray, as on a cluster or in a user's program."""
    ray = sys.modules.get("ray")
    return ray is not None and ray.is_initialized()


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these environment variables, and put back what they were on leaving."""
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


def _link(name: Path, folder: Path) -> bool:
    """Make `name` lead to `folder`, and return whether that was possible.

    A junction cannot lead to a network share, and some file systems have no links.
    """
    try:
        if sys.platform == "win32":
            import _winapi

            _winapi.CreateJunction(str(folder), str(name))  # A symbolic link needs a privilege.
        else:
            name.symlink_to(folder, target_is_directory=True)
        return name.samefile(folder)
    except OSError:
        with contextlib.suppress(OSError):
            name.rmdir()  # A junction that leads nowhere.
        return False


def _quoted_python() -> dict[str, str]:
    """Return the `runtime_env` that quotes Python's path, which Ray gives to a shell as it is."""
    quoted = shlex.quote(sys.executable)
    return {} if quoted == sys.executable or os.name == "nt" else {"py_executable": quoted}


def _own_import_path() -> dict[str, str]:
    """Return the variable by which workers find this harness, unless it is in site-packages."""
    root = str(IMPORT_ROOT)
    if root in [*site.getsitepackages(), site.getusersitepackages()]:
        return {}
    return {"PYTHONPATH": os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))}


@contextlib.contextmanager
def _adopting_orphans() -> Iterator[None]:
    """Become the parent of orphaned workers. A container's first process leaves them as zombies."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *arguments: 0
    prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
