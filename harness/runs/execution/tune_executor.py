"""Runs trials through Ray Tune, as many at once as there are resources for."""

import pickle
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow.fs
import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from envs.errors import describe_exception
from envs.scratch import temporary
from harness.cluster import ray_private
from harness.cluster.driver_link import StoreLink
from harness.cluster.local_ray import environment
from harness.data.job import LearnerLostError
from harness.data.trial_result import ResultPayload
from harness.runs.execution.executor import AttemptSource
from harness.runs.execution.placement import PendingPlacement, request_of
from harness.runs.execution.trainable import Trial
from harness.runs.output.attempt import Attempt

# How long a trial that is asked to stop may take to send its last updates.
_GRACE_SECONDS = 10.0
_HUNG = "A worker hung for longer than faults.hang_timeout."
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
    if scratch:
        _tune(source, scratch, is_private=True)
    else:
        with temporary() as folder:
            _tune(source, folder, is_private=False)


def _tune(source: AttemptSource, scratch: Path, is_private: bool) -> None:
    _start_pyarrow(scratch)
    bridge = TuneBridge(source)
    tuner = tune.Tuner(
        tune.with_resources(Trial, request_of),
        tune_config=tune.TuneConfig(
            search_alg=QueueSearcher(bridge),
            scheduler=BridgeScheduler(bridge, is_private),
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


@dataclass
class _Running:
    """An attempt that Tune has been given as a trial."""

    attempt: Attempt
    link: StoreLink
    # None once it has its resources.
    placement: PendingPlacement | None
    has_result: bool = False
    has_hung: bool = False
    # A result that is taken in only once Tune has asked the trial for the next.
    deferred: ResultPayload | None = None


class TuneBridge(tune.Callback):
    """Passes jobs to the trials and their results to the supervisor, and watches for hangs.

    Jobs go through Ray's key-value store. Ray ends a process that holds anything in the object
    store when that store dies, and this process must live to save the run.
    """

    # Set by `BridgeScheduler`, since Tune hands it to nothing else.
    controller: ray_private.TuneController

    def __init__(self, source: AttemptSource) -> None:
        self.is_abandoned = False
        self._source = source
        self._stop_sent_at: float | None = None
        # By the trial's id.
        self._running: dict[str, _Running] = {}
        # These ask for their resources anew.
        self._to_repeat: list[Attempt] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickle as an empty callback. Tune stores its settings, which we never restore."""
        return tune.Callback, ()

    def __deepcopy__(self, memo: object) -> "TuneBridge":
        return self

    def next_config(self, trial_id: str) -> dict[str, Any] | str | None:
        """Return a new trial's config, None if there is none yet, or `Searcher.FINISHED`."""
        while attempt := self._to_repeat.pop() if self._to_repeat else self._source.next_attempt():
            pending = PendingPlacement(attempt.job.plan, self._source.say, attempt.is_restarted)
            if refusal := pending.refusal():
                self._source.retire(attempt, refusal)
                continue
            link = StoreLink(attempt.job.plan)
            self._running[trial_id] = _Running(attempt, link, pending)
            key, job = f"{link.key} job", replace(attempt.job, bundles=pending.bundles)
            ray_private.put_value(key, ray.cloudpickle.dumps({"job": job, "link": link}))
            return {"key": key, **pending.config()}
        return None if self._running else Searcher.FINISHED

    def receive(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Pass on a result that the workers wait for, and return whether the trial is to go on.

        After a signal it does, until it has stopped by itself and sent its last updates.
        """
        running, report = self._running[trial_id], result["report"]
        running.has_result = True
        if not report.is_awaited:
            running.deferred = report
        elif self._pass_on(running, report) and not self._source.stop_requested():
            return False
        return not result["done"]

    def on_trial_start(self, trial: TuneTrial, **info: object) -> None:
        self._running[trial.trial_id].placement = None

    def on_trial_result(self, trial: TuneTrial, result: dict[str, Any], **info: object) -> None:
        if result["done"]:  # Tune shows its scheduler no such result, unless that has stopped it.
            self.receive(trial.trial_id, result)
            self._source.retire(self._forget(trial.trial_id))

    def on_trial_error(self, trial: TuneTrial, **info: object) -> None:
        if running := self._running.get(trial.trial_id):
            cause = _HUNG if running.has_hung else _cause_of_death(trial)
            self._source.retire(self._forget(trial.trial_id), cause, may_restart=True)

    def on_step_end(self, **info: object) -> None:
        for running in self._running.values():
            report, running.deferred = running.deferred, None
            if report and self._pass_on(running, report):
                running.link.request_stop()
        if self._running and self._source.stop_requested():
            self._stop_trials()
        else:
            self._check_trials()

    def _pass_on(self, running: _Running, report: ResultPayload) -> bool:
        """Give a result to the supervisor, unless that has been done. Return whether it ends."""
        if result := report.open():
            if result.updates:
                running.link.note_update()
            self._source.receive(running.attempt, result)
            if report.is_awaited:
                running.link.judge_at(running.attempt.judged_at())
        return running.attempt.outcome is not None

    def _stop_trials(self) -> None:
        """Ask the trials to stop, and leave them once none has anything to save or time is up."""
        now = time.monotonic()
        self._stop_sent_at = self._stop_sent_at or now
        for running in self._running.values():
            running.link.request_stop()
        has_results = any(running.has_result for running in self._running.values())
        if not has_results or now - self._stop_sent_at > _GRACE_SECONDS:
            self.is_abandoned = True
            raise _AbandonedError

    def _check_trials(self) -> None:
        """Fail the trials that wait for their resources in vain, and kill those that hang."""
        is_queued = any(running.placement is None for running in self._running.values())
        for trial_id, running in list(self._running.items()):
            if running.placement is None:
                if not running.has_hung and running.link.has_hung():
                    running.has_hung = True
                    self.controller.kill_trial(trial_id)
            elif running.placement.is_outdated():
                self.controller.stop_trial(trial_id)
                self._to_repeat.append(self._forget(trial_id))
            elif failure := running.placement.check(is_queued):
                self.controller.stop_trial(trial_id)
                self._source.retire(self._forget(trial_id), failure)

    def _forget(self, trial_id: str) -> Attempt:
        running = self._running.pop(trial_id)
        running.link.close()
        return running.attempt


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

    def __init__(self, bridge: TuneBridge, is_private: bool) -> None:
        """`is_private` says that we started this Ray, whose workers so have our variables."""
        super().__init__()
        self._bridge = bridge
        self._is_private = is_private

    def on_trial_add(self, tune_controller: object, trial: TuneTrial) -> None:
        self._bridge.controller = ray_private.TuneController(tune_controller)
        if self._is_private:
            self._bridge.controller.use_idle_workers()

    def on_trial_result(
        self, tune_controller: object, trial: TuneTrial, result: dict[str, Any]
    ) -> str:
        self._bridge.controller.release_results(trial)  # Each holds the run's weights.
        return str(self.CONTINUE if self._bridge.receive(trial.trial_id, result) else self.STOP)
