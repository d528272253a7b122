"""Joins a Ray cluster from one of its nodes, and checks every node before training."""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from envs import scratch, sent
from harness.cluster import credentials, node_check, parcels, shipping
from harness.cluster.local_ray import is_connected
from harness.console import redirect
from harness.console.display import Display
from harness.console.signals import Interrupts
from harness.errors import InputError, refuse
from harness.spec.resolving import Phase
from harness.store import remote
from harness.store.storage import Storage, StorageError

STOP_WAIT = "RAY_JOB_STOP_WAIT_TIME_S"
TOKEN_REMEDY = "Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN to the cluster's token."
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
# A worker may import RLlib before any of our code, which would keep it from importing these.
_WORKER_VARIABLES = {"RLLIB_TEST_NO_TF_IMPORT": "1", "RLLIB_TEST_NO_JAX_IMPORT": "1"}
_CONNECT_SECONDS = 10.0
_LOOK_SECONDS = 3.0
# A node may have to fetch our code, or to install Melting Pot.
_CHECK_SECONDS = 600.0
_SHARED = "Use --results-dir s3://BUCKET/..., or a folder on a disk that all nodes mount."


def in_job() -> bool:
    """Return whether this process was started by Ray's Jobs API."""
    return _JOB_CONFIG in os.environ


def job_address(named: str | None) -> str | None:
    """Return the address that the user `named`, or in a job that of the cluster that runs it."""
    return named or (os.environ.get("RAY_ADDRESS", "auto") if in_job() else None)


def check_lasts(home: Path) -> None:
    """Raise `InputError` if results in the folder `home` would be deleted with the job."""
    if sent.RAY_UNPACKED in home.parts:
        raise InputError(f"{home} is in the job's own folder, which Ray deletes. {_SHARED}")


def join(
    address: str | None,
    phases: Sequence[Phase],
    home: Path,
    display: Display,
    interrupts: Interrupts,
    leave: contextlib.ExitStack,
) -> bool:
    """Join the cluster, if there is one, check its nodes, and return whether there is one.

    `home` is the folder for the results. Closing `leave` disconnects again.
    """
    if not address and not (is_connected() and len(_living_nodes()) > 1):
        return False
    if address:
        leave.enter_context(connected(address, phases, interrupts, home))
    if in_job() and STOP_WAIT not in os.environ:
        display.warn(
            "Ray kills a stopped job after 3 seconds, which may be too few to save it. "
            f"Set {STOP_WAIT}=120 in the job's env_vars, as `harness submit` does."
        )
    check_nodes(phases, home, display)
    return True


@contextlib.contextmanager
def connected(
    address: str, phases: Sequence[Phase], interrupts: Interrupts, home: Path | None = None
) -> Iterator[None]:
    """Connect to the cluster for the block. Outside a job, send it our code and the user's."""
    import ray

    if not in_job():
        refuse([problem for phase in phases for problem in credentials.in_spec(phase.draft)])
    if ray.is_initialized():
        yield
        return
    _check_reachable(address)
    try:
        with scratch.temporary() as folder:
            shipped = {} if in_job() else shipping.pack(folder, phases, results=home)
            if parcels.are_listed(shipped.get("working_dir") or sent.listing()[0]):
                shipped["worker_process_setup_hook"] = f"{parcels.__name__}.unpack"
            # Ray refuses a variable that the job has set too.
            job = json.loads(os.environ.get(_JOB_CONFIG, "{}")).get("runtime_env") or {}
            taken = job.get("env_vars") or {}
            shipped["env_vars"] = {k: v for k, v in _WORKER_VARIABLES.items() if k not in taken}
            with redirect.output_to(folder / "log", None), interrupts.around_ray():
                ray.init(address, runtime_env=shipped, logging_level="ERROR")
    except InputError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:500].rstrip(".")
        remedy = "Check the address."
        if "mismatch" in cause.lower():
            remedy = "Run this with the cluster's own Python and Ray, or use `harness submit`."
        elif "auth" in cause.lower() or "token" in cause.lower():
            remedy = TOKEN_REMEDY
        raise InputError(f"Cannot join the cluster at {address}: {cause}. {remedy}") from None
    try:
        yield
    finally:
        with interrupts.around_ray():
            ray.shutdown()


def watch_head(is_lost: threading.Event, until: threading.Event) -> None:
    """Have a thread set `is_lost` if the cluster's head stops accepting connections.

    Ray waits for a head to come back, and then ends this process without a word. Half of that time
    is left to save the run.
    """
    import ray

    host, _, port = ray.get_runtime_context().gcs_address.rpartition(":")
    patience = float(os.environ.get("RAY_gcs_rpc_server_reconnect_timeout_s", "60")) / 2  # noqa: SIM112

    def watch() -> None:
        # Counted and not timed, as this process may have been suspended.
        misses = 0
        while misses * _LOOK_SECONDS < patience:
            began = time.monotonic()
            try:
                socket.create_connection((host.strip("[]"), int(port)), _LOOK_SECONDS).close()
                misses = 0
            except OSError:
                misses += 1
            if until.wait(max(0.0, began + _LOOK_SECONDS - time.monotonic())):
                return
        is_lost.set()

    threading.Thread(target=watch, name="harness-head", daemon=True).start()


def free_cpus() -> int:
    """Return the cluster's free cores, or 1 if there is none, which is then waited for."""
    import ray

    return max(1, int(ray.available_resources().get("CPU", 0)))


def check_nodes(phases: Sequence[Phase], home: Path | None, display: Display) -> None:
    """Raise `InputError` unless every node can run these phases, and warn of lesser faults.

    A node should also see the results' folder `home`. In a job it must.
    """
    nodes = _living_nodes()
    with _probe(home) as probe:
        reports = _inspect_nodes(nodes, node_check.NodeCheck.about(phases, probe))
    problems = []
    without_storage = []
    versions_here = node_check.versions()
    for node, report in zip(nodes, reports, strict=True):
        name = f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})"
        if isinstance(report, str):
            problems.append(f"Node {name} cannot run marl-harness: {report}")
            continue
        # No game is played on a node without cores, such as many a head.
        found = report.problems if node["Resources"].get("CPU") else []
        problems += [f"Node {name}: {problem}" for problem in found]
        if report.storage:
            without_storage.append(f"Node {name} {report.storage}")
        for package, version in report.versions.items():
            if version != (here := versions_here.get(package, version)):
                display.warn(f"Node {name} has {package} {version}, and this one {here}.")
    if without_storage and in_job():
        problems += [
            f"{each} A resubmitted job may start there. {_SHARED}" for each in without_storage
        ]
    refuse(problems)
    for each in without_storage:
        display.warn(f"{each} Only this node writes there, so resume from this one.")


def _living_nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def _check_reachable(address: str) -> None:
    """Raise `InputError` unless this machine can join. Ray would try for minutes, or abort."""
    if "://" in address:
        raise InputError(
            f"--address {address} is for use from outside the cluster: `harness submit --address "
            "http://HEAD:8265 -- ...`. On one of its nodes, use --address auto or HEAD:6379."
        )
    host, _, port = address.rpartition(":")
    try:
        if address != "auto":
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (ValueError, OverflowError):
        raise InputError(f"--address {address} must be auto or HOST:PORT.") from None
    except OSError as error:
        raise InputError(
            f"No Ray cluster answers at {address}: {error.strerror or error}. "
            "Check the address, and that its head is running."
        ) from None
    if not any(each.info["name"].startswith("raylet") for each in psutil.process_iter(["name"])):
        raise InputError(
            "This machine is not a node of any Ray cluster. Join one with `ray start`, or use "
            "`harness submit`, which works from anywhere."
        )


@contextlib.contextmanager
def _probe(home: Path | None) -> Iterator[str | None]:
    """Yield what a node that shares the storage can see: its URL, or a temporary file in it."""
    if home is None or remote.url_of(home):
        yield remote.url_of(home) if home else None
        return
    holder = next(folder for folder in [home, *home.parents] if folder.is_dir())
    storage, name = Storage(holder), f".probe-{uuid.uuid4().hex}"
    try:
        storage.write(name, b"")
    except StorageError as error:
        raise InputError(f"Cannot write in {holder}. {_SHARED}") from error
    try:
        yield str(holder / name)
    finally:
        storage.remove(name)


def _inspect_nodes(
    nodes: Sequence[dict[str, Any]], check: node_check.NodeCheck
) -> list[node_check.NodeReport | str]:
    """Return each node's report, or why it gave none."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task = ray.remote(num_cpus=0, max_retries=0)(node_check.inspect)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    reports: list[node_check.NodeReport | str] = []
    for pending in [task.options(scheduling_strategy=each).remote(check) for each in places]:
        try:
            reports.append(ray.get(pending, timeout=_CHECK_SECONDS))
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1][:300].rstrip(".")
            reports.append(f"{cause}. Install it there, or use `harness submit`.")
    return reports
