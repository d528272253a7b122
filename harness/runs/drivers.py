"""The two ways to drive a trial to its end: through Tune, or in this process."""

import functools
import math
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.experimental import internal_kv
from ray.tune.schedulers import FIFOScheduler

from harness.errors import RunError
from harness.learning.job import Job
from harness.runs.local_ray import environment
from harness.runs.report import Report
from harness.runs.trial import Trial

# How long a trial that is asked to stop may go on learning. Its last update is saved already.
_GRACE_SECONDS = 10.0
_PLACEMENT_SECONDS = 120.0
_TUNE_VARIABLES = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Tune's would stop without saving.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
}

Receiver = Callable[[Report], None]


class _AbandonedError(Exception):
    """Ends Tune's loop without waiting for the trial."""


def drive_locally(job: Job, receive: Receiver, stop_requested: Callable[[], bool]) -> None:
    trial = Trial({"job": job, "stop_requested": lambda: stop_requested()})
    try:
        done = False
        while not done:
            result = trial.train()
            receive(result["report"].open())
            done = result["done"]
    finally:
        trial.stop()


@environment(_TUNE_VARIABLES)
def drive_with_tune(
    job: Job, receive: Receiver, stop_requested: Callable[[], bool], scratch: Path
) -> None:
    """Tune's own files go to `scratch`: the run's folder holds all that is worth keeping."""
    request = job.plan.spec.resources.bundles()
    _check_grantable(request)
    stop_key = f"harness-stop-{uuid.uuid4().hex}".encode()
    relay = _Relay(receive, stop_requested, stop_key)
    polled = functools.partial(internal_kv._internal_kv_exists, stop_key)
    trainable = tune.with_parameters(Trial, job=job, stop_requested=polled)
    tuner = tune.Tuner(
        tune.with_resources(trainable, tune.PlacementGroupFactory(request)),
        tune_config=tune.TuneConfig(scheduler=_Forgetful()),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=str(scratch),
            callbacks=[relay],
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )
    try:
        results = tuner.fit()
    except Exception:
        if relay.error is None:
            raise
    if relay.error is None and results.errors:
        cause = str(results.errors[0]).strip().splitlines()[-1][:300]
        raise RunError(f"The trial's process, which holds the learner, died. Ray says: {cause}")
    if relay.error is not None and not isinstance(relay.error, _AbandonedError):
        raise relay.error


def _check_grantable(request: list[dict[str, float]]) -> None:
    """Tune would wait for ever."""
    offered = ray.cluster_resources()
    for kind, flag in [("GPU", "--num-gpus"), ("CPU", "--num-workers")]:
        wanted = math.fsum(bundle.get(kind, 0) for bundle in request)
        if wanted > offered.get(kind, 0):
            raise RunError(
                f"The run asks for {wanted:g} {kind}, but Ray has {offered.get(kind, 0):g} and "
                f"can never grant it. Lower {flag}, or use a machine that has enough."
            )


class _Forgetful(FIFOScheduler):
    """Tune holds on to every result of a trial, which would keep each update's weights in memory.

    Only a scheduler is handed the controller that holds them.
    """

    def on_trial_result(self, tune_controller: Any, trial: Any, result: Any) -> str:
        controller = tune_controller._tune_controller
        controller._actor_manager.clear_actor_task_futures(controller._trial_to_actor[trial])
        return str(self.CONTINUE)


class _Relay(tune.Callback):
    """Passes reports to the writer, and a stop request to the trial."""

    def __init__(self, receive: Receiver, stop_requested: Callable[[], bool], stop_key: bytes):
        self.error: Exception | None = None
        self._receive = receive
        self._stop_requested = stop_requested
        self._stop_key = stop_key
        self._created_at = time.monotonic()
        self._asked_at: float | None = None
        self._is_placed = self._has_reported = self._has_ended = False

    def __reduce__(self) -> Any:
        """Tune stores its settings, for a kind of restoring that we do not use."""
        return tune.Callback, ()

    def __deepcopy__(self, memo: Any) -> "_Relay":
        return self

    def on_trial_start(self, **info: Any) -> None:
        self._is_placed = True

    def on_trial_result(self, result: dict[str, Any], **info: Any) -> None:
        self._has_reported = True
        if (report := result["report"].open()) and self.error is None:
            self._has_ended = report.ending is not None
            try:
                self._receive(report)
            except Exception as error:
                self.error = error

    def on_step_end(self, **info: Any) -> None:
        now = time.monotonic()
        if self.error is None and not self._has_ended and self._stop_requested():
            if self._asked_at is None:
                internal_kv._internal_kv_put(self._stop_key, b"1")
                self._asked_at = now
            if not self._has_reported or now - self._asked_at > _GRACE_SECONDS:
                self.error = _AbandonedError()
        elif not self._is_placed and now - self._created_at > _PLACEMENT_SECONDS:
            self.error = RunError(
                f"Ray has not started the trial in {_PLACEMENT_SECONDS:g}s. Other work may hold "
                "its CPUs or GPUs; if not, see raylet.err in the logs."
            )
        if self.error is not None:
            raise self.error
