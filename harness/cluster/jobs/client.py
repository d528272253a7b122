"""A cluster's Jobs API, with its errors in plain words."""

import contextlib
import importlib
import logging
import sys
import time
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from harness.cluster import ray_private
from harness.cluster.connection import TOKEN_REMEDY
from harness.cluster.local_ray import environment
from harness.errors import HarnessError, InputError, RunError

_POLL_SECONDS = 1.0
_REQUEST_SECONDS = (10, 300)
# A port-forward or a laptop's network can be away for a while.
_OUTAGE_SECONDS = 120.0
_PENDING_SECONDS = 20.0
_STOPPED = 143
# A log is fetched whole, so a long one is asked for less often.
_BYTES_PER_SECOND = 100_000


class Jobs:
    """A client for the Jobs API at a dashboard's `address`. Jobs are named by their ids."""

    def __init__(self, address: str) -> None:
        if not address.startswith(("http://", "https://")) or "@" in address:
            raise InputError(
                "--address must be the cluster's dashboard, as in http://HEAD:8265, with no "
                "password in it."
            )
        self.address = address.rstrip("/")
        importlib.import_module("ray.job_submission")  # This sets both levels to INFO.
        for name in ("ray", "ray.dashboard.modules.dashboard_sdk"):
            logging.getLogger(name).setLevel(logging.ERROR)
        # Ray prefers its variables to the address that it is given.
        with (
            self._explaining_errors(InputError),
            environment({"RAY_API_SERVER_ADDRESS": self.address}),
        ):
            self._client = ray_private.jobs_client(self.address, _REQUEST_SECONDS)

    def check_version(self) -> None:
        """Raise `InputError` unless the cluster has our minor version of Ray."""
        ours = metadata.version("ray")
        theirs = ray_private.server_version(self._client)
        if ours.split(".")[:2] != theirs.split(".")[:2]:
            raise InputError(
                f"The cluster runs Ray {theirs}, and marl-harness needs {ours}. "
                "Give its nodes the image of scripts/cluster/Dockerfile, "
                "or install that version there."
            )

    def submit(self, **job: Any) -> str:
        """Submit a job with the arguments of Ray's `submit_job`, and return its id."""
        with self._explaining_errors(InputError):
            return str(self._client.submit_job(**job))

    def all(self) -> list[Any]:
        """Return Ray's `JobDetails` of every submitted job, the oldest first."""
        with self._explaining_errors(RunError):
            jobs = [job for job in self._client.list_jobs() if job.submission_id]
        return sorted(jobs, key=lambda job: job.start_time or 0)

    def info(self, job: str) -> Any:
        """Return Ray's `JobDetails` of one job."""
        with self._explaining_errors(RunError):
            known = {each.submission_id: each for each in self.all()}
        if job not in known:
            raise InputError(f"{self.address} has no job '{job}'. --list shows those that it has.")
        return known[job]

    def log(self, job: str) -> str:
        """Return all that the job has printed."""
        with self._explaining_errors(RunError):
            return str(self._client.get_job_logs(job))

    def stop(self, job: str) -> None:
        """Ask the job to stop, without waiting for it."""
        with self._explaining_errors(RunError):
            self._client.stop_job(job)

    def follow(self, job: str, start: int = 0) -> int:
        """Print the log from character `start` until the job ends, and return its exit status."""
        heard_at = pending_since = time.monotonic()
        while True:
            try:
                with self._explaining_errors(RunError):
                    info = self._client.get_job_info(job)
                    log = "" if info.status == "PENDING" else self.log(job)
                heard_at = time.monotonic()
            except RunError as error:
                if time.monotonic() - heard_at > _OUTAGE_SECONDS:
                    raise RunError(f"{error} The job may still be running.") from None
                time.sleep(5 * _POLL_SECONDS)
                continue
            print(log[start:], end="", flush=True)
            start = max(start, len(log))
            if info.status.is_terminal():
                return _exit_status(info)
            if info.status == "PENDING" and heard_at - pending_since > _PENDING_SECONDS:
                pending_since = heard_at + 2 * _PENDING_SECONDS
                print(f"Waiting for the job to start. Ray says: {info.message}", flush=True)
            time.sleep(_POLL_SECONDS + len(log) / _BYTES_PER_SECOND)

    @contextlib.contextmanager
    def _explaining_errors(self, kind: type[HarnessError]) -> Iterator[None]:
        """Raise the API's errors as this `kind`, with a remedy."""
        from ray.exceptions import AuthenticationError

        try:
            yield
        except AuthenticationError:
            raise InputError(
                f"{self.address} refuses us without its token. {TOKEN_REMEDY}"
            ) from None
        except (OSError, RuntimeError, ValueError, TypeError, KeyError) as error:
            cause = str(error).strip().splitlines()[-1:] or [type(error).__name__]
            raise kind(
                f"Ray's Jobs API at {self.address} failed: {cause[0][:300].rstrip('.')}. "
                "Check the address (the dashboard's port, usually 8265) and any port-forward."
            ) from None


def _exit_status(info: Any) -> int:
    """Return an ended job's exit status as a shell would give it."""
    code = info.driver_exit_code
    if info.status != "FAILED":
        return 0 if info.status == "SUCCEEDED" else _STOPPED
    if code is None or code < 0:  # Then its log does not say why.
        print(f"The job failed. Ray says: {str(info.message).splitlines()[0]}", file=sys.stderr)
    if not code:
        return 1
    return 128 - code if code < 0 else int(code)
