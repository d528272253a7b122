"""Runs trials through Ray Tune, as many at once as there are resources for."""

import pickle
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

import pyarrow.fs
import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from envs.errors import describe_exception
from harness.cluster import ray_private
from harness.cluster.local_ray import environment
from harness.data.job import LearnerLostError
from harness.runs.execution import placement
from harness.runs.execution.executor import AttemptSource
from harness.runs.execution.trainable import Trial
from harness.runs.output.attempt import Attempt

# How long a trial that is asked to stop may go on learning. Its last update is saved already.
_GRACE_SECONDS = 10.0
_TUNE_VARIABLES = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Tune's would stop without saving.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "1",
}


class _AbandonedError(Exception):
    """Ends Tune's loop without waiting for the trials."""


@environment(_TUNE_VARIABLES)
def run_with_tune(source: AttemptSource, scratch: Path | None) -> None:
    """Run each attempt as a Tune trial. This is the default `Executor`.

    Tune's own files go to `scratch`, since the run's folder holds all that is worth keeping.
    """
    if scratch is None:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            run_with_tune(source, Path(folder))
        return
    _start_pyarrow(scratch)
    bridge = TuneBridge(source)
    tuner = tune.Tuner(
        tune.with_resources(Trial, placement.request_of),
        tune_config=tune.TuneConfig(
            search_alg=QueueSearcher(bridge),
            scheduler=BridgeScheduler(bridge),
            num_samples=-1,
            # Tune's own name holds the config, which makes a path too long for Windows.
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=str(scratch),
            callbacks=[bridge],
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )
    try:
        tuner.fit()
    except Exception:
        if not bridge.is_abandoned:
            raise


def _start_pyarrow(scratch: Path) -> None:
    """Have pyarrow read its environment variables now, which it does on its first copy.

    Tune copies in a thread, where that read would crash if an import added a variable meanwhile.
    """
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        Path(folder, "from").mkdir()
        Path(folder, "from", "file").touch()
        pyarrow.fs.copy_files(str(Path(folder, "from")), folder)


def _cause_of_death(trial: TuneTrial) -> str:
    """Return a sentence that says why a trial has ended without an outcome."""
    # Tune's `get_pickled_error` looks in the storage, to which this file is copied only later.
    file = trial.pickled_error_file
    error = pickle.loads(Path(file).read_bytes()) if file else None
    if isinstance(cause := getattr(error, "cause", None), LearnerLostError):
        return str(cause)
    how = "died (a crash in native code, a signal, too little memory, or a lost node)"
    if isinstance(error, ray.exceptions.RayTaskError):
        how = f"raised {describe_exception(error.cause)}"
    return f"The trial's process, which holds the learner, {how}."


class TuneBridge(tune.Callback):
    """Passes jobs and a stop request to the trials, and their results to the supervisor.

    Jobs go through Ray's key-value store. Ray ends a process that holds anything in the object
    store when that store dies, and this process must live to save the run.
    """

    # Set by `BridgeScheduler`, since Tune hands it to nothing else.
    controller: ray_private.TuneController

    def __init__(self, source: AttemptSource) -> None:
        self.is_abandoned = False
        self._source = source
        self._stop_key = f"harness-stop-{uuid.uuid4().hex}"
        self._stop_sent_at: float | None = None
        # These three are by the trial's id.
        self._attempts: dict[str, Attempt] = {}
        self._unplaced: dict[str, placement.PendingPlacement] = {}
        self._without_result: set[str] = set()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickle as an empty callback. Tune stores its settings, which we never restore."""
        return tune.Callback, ()

    def __deepcopy__(self, memo: object) -> "TuneBridge":
        return self

    def next_config(self, trial_id: str) -> dict[str, Any] | str | None:
        """Return a new trial's config, None if there is none yet, or `Searcher.FINISHED`."""
        while (attempt := self._source.next_attempt()) is not None:
            pending = placement.PendingPlacement(attempt.job.plan, self._source.say)
            if refusal := pending.refusal():
                self._source.retire(attempt, refusal)
                continue
            self._attempts[trial_id] = attempt
            self._unplaced[trial_id] = pending
            self._without_result.add(trial_id)
            job_key = f"{self._stop_key}-job-{trial_id}"
            ray_private.put_value(job_key, ray.cloudpickle.dumps(attempt.job))
            return {"job_key": job_key, "stop_key": self._stop_key, **pending.config()}
        return None if self._attempts else Searcher.FINISHED

    def receive(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Pass a result on, unless that has been done, and return whether the trial is to go on."""
        attempt = self._attempts[trial_id]
        self._without_result.discard(trial_id)
        if trial_result := result["report"].open():
            self._source.receive(attempt, trial_result)
        return attempt.outcome is None

    def on_trial_start(self, trial: TuneTrial, **info: object) -> None:
        self._unplaced.pop(trial.trial_id, None)

    def on_trial_result(self, trial: TuneTrial, result: dict[str, Any], **info: object) -> None:
        if not self.receive(trial.trial_id, result) and result["done"]:
            self._source.retire(self._forget(trial.trial_id))

    def on_trial_error(self, trial: TuneTrial, **info: object) -> None:
        if trial.trial_id in self._attempts:
            attempt = self._forget(trial.trial_id)
            self._source.retire(attempt, _cause_of_death(trial), may_restart=True)

    def on_step_end(self, **info: object) -> None:
        if self._attempts and self._source.stop_requested():
            self._stop_trials()
        else:
            self._check_placements()

    def _stop_trials(self) -> None:
        """Ask the trials to stop, and leave them once none has anything to save or time is up."""
        now = time.monotonic()
        if self._stop_sent_at is None:
            self._stop_sent_at = now
            ray_private.put_value(self._stop_key, b"1")
        has_no_results = self._without_result >= self._attempts.keys()
        if has_no_results or now - self._stop_sent_at > _GRACE_SECONDS:
            self.is_abandoned = True
            raise _AbandonedError

    def _check_placements(self) -> None:
        """Fail the trials that wait for their resources in vain."""
        is_queued = len(self._attempts) > len(self._unplaced)
        for trial_id, pending in list(self._unplaced.items()):
            if failure := pending.check(is_queued):
                self.controller.stop_trial(trial_id)
                self._source.retire(self._forget(trial_id), failure)

    def _forget(self, trial_id: str) -> Attempt:
        self._unplaced.pop(trial_id, None)
        self._without_result.discard(trial_id)
        return self._attempts.pop(trial_id)


class QueueSearcher(Searcher):
    """Gives Tune the next attempt. Tune asks whenever no trial is waiting for resources."""

    def __init__(self, bridge: TuneBridge) -> None:
        super().__init__()
        self._bridge = bridge

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        return self._bridge.next_config(trial_id)

    def on_trial_complete(self, trial_id: str, result: object = None, error: bool = False) -> None:
        pass


class BridgeScheduler(FIFOScheduler):
    """Stops a trial when its attempt has ended in the driver, as when a sweep cuts it."""

    def __init__(self, bridge: TuneBridge) -> None:
        super().__init__()
        self._bridge = bridge

    def on_trial_add(self, tune_controller: object, trial: TuneTrial) -> None:
        self._bridge.controller = ray_private.TuneController(tune_controller)

    def on_trial_result(
        self, tune_controller: object, trial: TuneTrial, result: dict[str, Any]
    ) -> str:
        self._bridge.controller.release_results(trial)  # Each holds an update's weights.
        return str(self.CONTINUE if self._bridge.receive(trial.trial_id, result) else self.STOP)
