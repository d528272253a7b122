"""Every use of a private name of Ray, except for the learner's device in `training.rllib`.

Check this file first when upgrading Ray. An override whose name Ray has changed is silently never
called, so `test_ray_private.py` checks that each name still exists.

Each function imports its part of Ray, so that a command loads only the parts that it uses.
"""

import contextlib
import functools
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from harness.cluster.reaper import MARK
from harness.errors import RunError

# The package whose import tells Ray that its dashboard's dependencies are installed.
DASHBOARD_DEPENDENCIES = "ray.dashboard.optional_deps"
SYSTEM_CONFIG = {
    "preload_python_modules": ["harness.training.rllib.worker_start"],
    # Only a dashboard reads the history of calls, which would grow as the run goes on.
    "task_events_report_interval_ms": 0,
    # Even a minimal agent would serve them over HTTP, to every user of the machine.
    "enable_metrics_collection": False,
    "enable_worker_prestart": True,
    # With Ray's 15, a worker gets a thirtieth of any core that another program wants too.
    "worker_niceness": 0,
}
_UNUSED_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port")
_AGENT_SECONDS = 600


# Starting a node


@dataclass(frozen=True)
class HeadNode:
    """A running Ray of one node."""

    address: str
    # Ray's own processes, by its names for them.
    services: dict[str, subprocess.Popen[bytes]]


def start_head_node(folder: Path, session_name: str, cpus: int, workers: int) -> HeadNode:
    """Start a Ray of one node, with its files in `folder` and with no dashboard or HTTP server.

    `ray.init()` always starts the dashboard's process, which asks cloud metadata addresses who
    hosts it, whatever the settings. `workers` processes start at once and wait to become actors.
    """
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.resource_isolation_config import ResourceIsolationConfig
    from ray._raylet import get_port_filename, persist_port  # type: ignore[attr-defined]

    class NodeWithoutDashboard(Node):
        def start_api_server(self, **kwargs: object) -> None:
            pass

        def start_raylet(self, *arguments: object, **options: object) -> None:
            spec = self.get_resource_and_label_spec()
            offered = spec.to_resource_dict()
            # Ray would start a worker for each core.
            spec.num_cpus, spec.to_resource_dict = workers, lambda: offered
            # The raylet dies if an agent needs over 15 s to write down its port, and no setting
            # changes that. So it is told beforehand, with -1 for those that nothing here calls.
            for name in _UNUSED_PORTS:
                persist_port(self.get_session_dir_path(), self.node_id, name, -1)
            self._ray_params.runtime_env_agent_port = _reserved_port()
            # Ray starts the node's agent without its server for jobs only where it finds a
            # minimal installation.
            with _unimportable(DASHBOARD_DEPENDENCIES):
                super().start_raylet(*arguments, **options)

    try:
        ensure_token_if_auth_enabled(create_token_if_missing=True)
    except RuntimeError:  # Ray cannot write its token into the home folder.
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        ensure_token_if_auth_enabled(create_token_if_missing=True)
    parameters = RayParams(
        num_cpus=cpus,
        temp_dir=str(folder),
        session_name=session_name,
        no_monitor=True,
        include_dashboard=False,
        include_log_monitor=False,
        resource_isolation_config=ResourceIsolationConfig(),
        # It keeps so many idle workers, also while a trial has reserved every core.
        _system_config=SYSTEM_CONFIG | {"num_workers_soft_limit": workers},
    )
    node = NodeWithoutDashboard(
        parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True
    )
    services = {name: infos[0].process for name, infos in node.all_processes.items()}
    # No request may go to that port before the agent has it.
    name = get_port_filename(node.node_id, "runtime_env_agent_port")
    deadline = time.monotonic() + _AGENT_SECONDS
    while not Path(node.get_session_dir_path(), name).exists():
        if services["raylet"].poll() is not None or time.monotonic() > deadline:
            raise RunError("Ray's agent did not start. See runtime_env_agent.* in the run's logs.")
        time.sleep(0.02)
    return HeadNode(node.address, services)


def _reserved_port() -> int:
    """Return a port on loopback that the system hands to nobody for a minute, as it is closing."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()):
            server.accept()[0].close()
        return int(server.getsockname()[1])


@contextlib.contextmanager
def _unimportable(module: str) -> Iterator[None]:
    """Make importing `module` raise `ImportError`, as Python does for None in `sys.modules`."""
    modules: dict[str, Any] = sys.modules
    imported = modules.get(module)
    modules[module] = None
    try:
        yield
    finally:
        del modules[module]
        if imported is not None:
            modules[module] = imported


@contextlib.contextmanager
def single_node_mode() -> Iterator[None]:
    """Make Ray take loopback as this machine's address, even if Ray is imported already."""
    from ray._private import ray_constants

    before = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def free_resources(node_id: str) -> dict[str, float]:
    """Return the amounts of CPU, GPU and so on that nothing has reserved on one node."""
    from ray._private import state

    return state.available_resources_per_node().get(node_id, {})


# Several learners


@contextlib.contextmanager
def learners_meeting_in_a_file() -> Iterator[None]:
    """Let the learners that start in the block find each other through a temporary file.

    Ray offers only torch's TCP store, which listens on every interface.
    """
    from ray.train.torch import config

    set_up = config._setup_torch_process_group
    folder = os.environ.get(MARK) or tempfile.gettempdir()
    address = Path(folder, f"learners-{uuid.uuid4().hex}").as_uri()

    def set_up_with_file(**options: Any) -> None:
        _set_up_process_group(address, **options)

    config._setup_torch_process_group = set_up_with_file
    try:
        yield
    finally:
        config._setup_torch_process_group = set_up


def _set_up_process_group(address: str, **options: Any) -> None:
    from ray.train.torch import config

    config._setup_torch_process_group(**{**options, "init_method": unquote(address)})


def learner_actors(group: Any) -> list[Any]:
    """Return a `LearnerGroup`'s actors, by rank. Its own calls wait for all, also after a death."""
    return list(group._workers)


def kill_learners(group: Any) -> None:
    """End a `LearnerGroup`'s actors at once. Its own `shutdown` waits long for one that hangs."""
    group._is_shut_down = True
    if executor := vars(group).pop("_backend_executor", None):
        executor.shutdown(graceful_termination=False)


# The cluster's key-value store

_PART_BYTES = 2**26


def put_value(key: str, value: bytes) -> None:
    """Store a value that every process of the cluster can read."""
    from ray.experimental import internal_kv

    # The store's messages hold at most 512 MB. The part under the key itself comes last.
    for start in reversed(range(0, max(1, len(value)), _PART_BYTES)):
        internal_kv._internal_kv_put(f"{key}{start or ''}", value[start : start + _PART_BYTES])


def has_value(key: str) -> bool:
    """Return whether a value is stored under this key."""
    from ray.experimental import internal_kv

    return internal_kv._internal_kv_exists(key)


def get_value(key: str) -> bytes | None:
    """Return the small value that is stored under this key, if there is one."""
    from ray.experimental import internal_kv

    return internal_kv._internal_kv_get(key)


def pop_value(key: str) -> bytes:
    """Remove and return the value that is stored under this key."""
    from ray.experimental import internal_kv

    parts: list[bytes] = []
    while has_value(name := f"{key}{len(parts) * _PART_BYTES or ''}"):
        parts.append(internal_kv._internal_kv_get(name))
        internal_kv._internal_kv_del(name)
    return b"".join(parts)


# Tune


class WithoutLogFolder:
    """A first base class for a `tune.Trainable`, which would make a folder in `~/ray_results`."""

    def _setup_logdir(self) -> None:
        pass


class TuneController:
    """Tune's event loop, reached through the restricted view of it that a scheduler is given."""

    def __init__(self, schedulers_view: Any) -> None:
        self._controller = schedulers_view._tune_controller

    def use_idle_workers(self) -> None:
        """Give trials no environment variables of their own, for which Ray starts new processes."""
        import ray

        self._controller._class_cache.get = functools.cache(ray.remote)

    def stop_trial(self, trial_id: str) -> None:
        """End a trial, which may still be waiting for its resources."""
        self._controller.stop_trial(self._controller.get_trial(trial_id))

    def kill_trial(self, trial_id: str) -> None:
        """Kill a running trial's process, which Tune then reports as that trial's error."""
        import ray

        ray.kill(self._controller.get_trial(trial_id).temporary_state.ray_actor)

    def release_results(self, trial: Any) -> None:
        """Let go of a trial's results so far. Tune would hold each until the trial ends."""
        actor = self._controller._trial_to_actor[trial]
        self._controller._actor_manager.clear_actor_task_futures(actor)


# RLlib's episodes


def mark_last_step(episode: Any, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> None:
    """Note what `MultiAgentEpisode.add_env_step` does besides filling the buffers.

    RLlib repeats these for an agent that terminates without any. Its classes have `__slots__`, so
    a name that has changed raises an error.
    """
    episode._last_step_time = now = time.perf_counter()
    for agent, own in episode.agent_episodes.items():
        own._last_step_time = now
        own._last_added_observation = observations.get(agent)
        own._last_added_infos = infos.get(agent) or {}


# The Jobs API


def jobs_client(address: str, timeout: tuple[float, float]) -> Any:
    """Return a `JobSubmissionClient` that waits `timeout` seconds to connect and for a response.

    Ray's own waits for ever.
    """
    from ray.job_submission import JobSubmissionClient

    class ClientWithTimeout(JobSubmissionClient):
        def _do_request(self, *arguments: object, **options: object) -> Any:
            return super()._do_request(*arguments, timeout=timeout, **options)

    return ClientWithTimeout(address)


def server_version(client: Any) -> str:
    """Return the version of Ray on the cluster that a `JobSubmissionClient` has reached."""
    return str(client._server_ray_version)
