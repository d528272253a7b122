"""The two ways to drive trials to their ends: through Tune, or in this process."""

import time
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import tune
from ray.experimental import internal_kv
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from harness.cluster.local_ray import environment
from harness.runs.execution import placement
from harness.runs.execution.trainable import Trial
from harness.runs.output.attempt import Attempt

if TYPE_CHECKING:
    from harness.runs.execution.supervisor import Supervisor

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


def drive_locally(supervisor: "Supervisor") -> None:
    while (attempt := supervisor.next_attempt()) is not None:
        trial = Trial({"job": attempt.job, "stop_requested": lambda: supervisor.stop_requested()})
        try:
            done = False
            while not done:
                result = trial.train()
                supervisor.receive(attempt, result["report"].open())
                done = result["done"] or attempt.outcome is not None
        finally:
            trial.stop()
        supervisor.retire(attempt)


@environment(_TUNE_VARIABLES)
def drive_with_tune(supervisor: "Supervisor", scratch: Path) -> None:
    """Tune's own files go to `scratch`: the run's folder holds all that is worth keeping."""
    bridge = TuneBridge(supervisor)
    tuner = tune.Tuner(
        tune.with_resources(Trial, placement.request_of),
        tune_config=tune.TuneConfig(
            search_alg=QueueSearcher(bridge), scheduler=_Scheduler(bridge), num_samples=-1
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


class TuneBridge(tune.Callback):
    """Passes jobs and a stop request to the trials, and their reports to the supervisor.

    Jobs go through Ray's key-value store. Ray ends a process that holds anything in the object
    store when that store dies, and this process must live to save the run.
    """

    def __init__(self, supervisor: "Supervisor") -> None:
        self.is_abandoned = False
        # Tune's, which only a scheduler is handed.
        self.controller: Any = None
        self._supervisor = supervisor
        self._stop_key = f"harness-stop-{uuid.uuid4().hex}"
        # By the trial's id.
        self._attempts: dict[str, Attempt] = {}
        self._waiting: dict[str, placement.PendingPlacement] = {}
        self._silent: set[str] = set()
        self._asked_at: float | None = None

    def __reduce__(self) -> Any:
        """Tune stores its settings, for a kind of restoring that we do not use."""
        return tune.Callback, ()

    def __deepcopy__(self, memo: Any) -> "TuneBridge":
        return self

    def next_config(self, trial_id: str) -> Any:
        while (attempt := self._supervisor.next_attempt()) is not None:
            wait = placement.PendingPlacement(attempt.job.plan, self._supervisor.display.say)
            if refusal := wait.refusal():
                self._supervisor.retire(attempt, refusal)
                continue
            self._attempts[trial_id], self._waiting[trial_id] = attempt, wait
            self._silent.add(trial_id)
            internal_kv._internal_kv_put(
                self._job_key(trial_id), ray.cloudpickle.dumps(attempt.job)
            )
            return {"job_key": self._job_key(trial_id), "stop_key": self._stop_key, **wait.config()}
        return None if self._attempts else Searcher.FINISHED

    def take(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Says whether the trial is to go on."""
        attempt = self._attempts[trial_id]
        self._silent.discard(trial_id)
        if report := result["report"].open():
            self._supervisor.receive(attempt, report)
        return attempt.outcome is None

    def on_trial_start(self, trial: Any, **info: Any) -> None:
        self._waiting.pop(trial.trial_id, None)

    def on_trial_result(self, trial: Any, result: dict[str, Any], **info: Any) -> None:
        if not self.take(trial.trial_id, result) and result["done"]:
            self._supervisor.retire(self._forget(trial.trial_id))

    def on_trial_error(self, trial: Any, **info: Any) -> None:
        if trial.trial_id in self._attempts:
            attempt = self._forget(trial.trial_id)
            said = str(trial.get_pickled_error() or "nothing").strip().splitlines()[-1][:300]
            cause = f"The trial's process, which holds the learner, died. Ray says: {said}"
            self._supervisor.retire(attempt, cause, may_restart=True)

    def on_step_end(self, **info: Any) -> None:
        now = time.monotonic()
        if self._attempts and self._supervisor.stop_requested():
            if self._asked_at is None:
                self._asked_at = now
                internal_kv._internal_kv_put(self._stop_key, b"1")
            if self._silent >= self._attempts.keys() or now - self._asked_at > _GRACE_SECONDS:
                self.is_abandoned = True
                raise _AbandonedError
        else:
            is_queued = len(self._attempts) > len(self._waiting)
            for trial_id, wait in list(self._waiting.items()):
                if failure := wait.check(is_queued):
                    self.controller.stop_trial(self.controller.get_trial(trial_id))
                    self._supervisor.retire(self._forget(trial_id), failure)

    def _forget(self, trial_id: str) -> Attempt:
        self._waiting.pop(trial_id, None)
        self._silent.discard(trial_id)
        return self._attempts.pop(trial_id)

    def _job_key(self, trial_id: str) -> str:
        return f"{self._stop_key}-job-{trial_id}"


class QueueSearcher(Searcher):
    """Tune asks it for a trial whenever none is waiting for resources."""

    def __init__(self, bridge: TuneBridge) -> None:
        super().__init__()
        self._bridge = bridge

    def suggest(self, trial_id: str) -> Any:
        return self._bridge.next_config(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass


class _Scheduler(FIFOScheduler):
    def __init__(self, bridge: TuneBridge) -> None:
        super().__init__()
        self._bridge = bridge

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self._bridge.controller = tune_controller._tune_controller

    def on_trial_result(self, tune_controller: Any, trial: Any, result: Any) -> str:
        # Tune holds on to every result of a trial, which would keep each update's weights.
        controller = self._bridge.controller
        controller._actor_manager.clear_actor_task_futures(controller._trial_to_actor[trial])
        return str(self.CONTINUE if self._bridge.take(trial.trial_id, result) else self.STOP)
