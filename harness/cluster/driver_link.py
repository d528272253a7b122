"""What passes between the driver and a trial besides results: a stop, a verdict and a heartbeat.

It all goes through Ray's key-value store, which a worker can read in the middle of a long call.
"""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator

from harness.cluster import ray_private
from harness.cluster.worker_pool import START_SECONDS, call_timeout
from harness.data.job import DriverLink
from harness.data.plan import Plan
from harness.rollout.adapters.kind import kind_of

# Each worker asks the store so often. In a larger run than this, they ask more seldom.
_ASKING_SECONDS = 0.5
_WORKERS_AT_THAT_RATE = 100
# So many beats fit into the time that counts as a hang.
_BEATS = 10
# A longer gap was a pause of the driver, as after Ctrl-Z or a closed lid, and no worker's fault.
_LONGEST_GAP_SECONDS = 2.0


def step_timeout(plan: Plan) -> float:
    """Return the seconds after which a runner that has taken no step counts as hung."""
    spec = plan.spec
    return call_timeout(spec, spec.resources.envs_per_runner * kind_of(spec.env).timeout)


class StoreLink(DriverLink):
    """The link of one trial. The driver and each of the trial's processes have a copy.

    All workers share one heartbeat. If one hangs, the others soon wait for it and fall silent too.
    """

    def __init__(self, plan: Plan) -> None:
        self.key = f"harness-{uuid.uuid4().hex}"
        workers = plan.spec.resources.learner_count
        self._asking_seconds = _ASKING_SECONDS * max(1, workers / _WORKERS_AT_THAT_RATE)
        self._beat_seconds = step_timeout(plan) / _BEATS
        # A game or a runner that hangs is replaced at less cost, so that is noticed first.
        self._timeout = step_timeout(plan) + self._beat_seconds + self._asking_seconds + 1
        self._is_stopping = False
        # In the trial's processes.
        self._is_watched = False
        self._asked_at = self._beaten_at = -float("inf")
        # In the driver.
        self._last_beat: bytes | None = None
        self._listened_at = self._silence = 0.0

    def stop_requested(self) -> bool:
        now = time.monotonic()
        if now - self._asked_at >= self._asking_seconds:
            self._asked_at = now
            self._is_stopping = ray_private.has_value(f"{self.key} stop")
            self._beat()
        return self._is_stopping

    def judged_at(self) -> float:
        return float(ray_private.get_value(f"{self.key} judged at") or "inf")

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        is_over = threading.Event()
        self._beat()

        def keep_beating() -> None:
            while not is_over.wait(self._beat_seconds):
                if not self._is_watched:
                    self._beat()

        threading.Thread(target=keep_beating, name="heartbeat", daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        self._is_watched = True
        try:
            yield
        finally:
            self._is_watched = False

    def request_stop(self) -> None:
        """In the driver: ask the trial to stop."""
        if not self._is_stopping:
            self._is_stopping = True
            ray_private.put_value(f"{self.key} stop", b"1")

    def judge_at(self, env_steps: float) -> None:
        """In the driver: set `judged_at`."""
        ray_private.put_value(f"{self.key} judged at", str(env_steps).encode())

    def has_hung(self, is_starting: bool) -> bool:
        """In the driver: return whether the trial has been silent for too long. Ask often."""
        now = time.monotonic()
        if (gap := now - self._listened_at) < _LONGEST_GAP_SECONDS / 2:
            return False
        self._listened_at = now
        beat = ray_private.get_value(f"{self.key} beat")
        self._silence += min(gap, _LONGEST_GAP_SECONDS)
        if beat != self._last_beat:
            self._last_beat, self._silence = beat, 0.0
        return self._silence > self._timeout + (START_SECONDS if is_starting else 0)

    def close(self) -> None:
        """In the driver: remove the trial's keys, since a cluster's store outlives the run."""
        for name in ("job", "stop", "judged at", "beat"):
            ray_private.pop_value(f"{self.key} {name}")

    def _beat(self) -> None:
        if (now := time.monotonic()) - self._beaten_at >= self._beat_seconds / 2:
            self._beaten_at = now
            ray_private.put_value(f"{self.key} beat", uuid.uuid4().bytes)
