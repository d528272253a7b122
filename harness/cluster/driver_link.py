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
# A longer gap was a pause of the driver, as after Ctrl-Z or a closed lid, and no worker's fault.
_LONGEST_GAP_SECONDS = 2.0


def step_timeout(plan: Plan) -> float:
    """Return the seconds after which a runner that has taken no step counts as hung."""
    spec = plan.spec
    return call_timeout(spec, spec.resources.envs_per_runner * kind_of(spec.env).timeout)


class StoreLink(DriverLink):
    """The link of one trial. The driver and each of the trial's processes have a copy.

    Each of those processes asks the store from a thread, so that no worker waits for it. All share
    one heartbeat: if one worker hangs, the others soon wait for it and fall silent too.
    """

    def __init__(self, plan: Plan) -> None:
        self.key = f"harness-{uuid.uuid4().hex}"
        workers = plan.spec.resources.learner_count
        self._asking_seconds = _ASKING_SECONDS * max(1, workers / _WORKERS_AT_THAT_RATE)
        # A game or a runner that hangs is replaced at less cost, so that is noticed first.
        self._timeout = step_timeout(plan) + self._asking_seconds + 1
        self._is_stopping = False
        # In the trial's processes.
        self._has_moved = self._is_excused = False
        # In the driver.
        self._last_beat: bytes | None = None
        self._listened_at = self._silence = 0.0
        self._is_starting = True

    def __setstate__(self, state: dict[str, object]) -> None:
        """Begin to ask and to beat, in a process that lives only as long as the trial."""
        vars(self).update(state, _has_moved=False, _is_excused=False)
        threading.Thread(target=self._keep_in_touch, name="driver-link", daemon=True).start()

    def stop_requested(self) -> bool:
        self._has_moved = True
        return self._is_stopping

    def judged_at(self) -> float:
        return float(ray_private.get_value(f"{self.key} judged at") or "inf")

    @contextlib.contextmanager
    def excused(self, is_excused: bool = True) -> Iterator[None]:
        before, self._is_excused = self._is_excused, is_excused
        try:
            yield
        finally:
            self._is_excused = before

    def request_stop(self) -> None:
        """In the driver: ask the trial to stop."""
        if not self._is_stopping:
            self._is_stopping = True
            ray_private.put_value(f"{self.key} stop", b"1")

    def judge_at(self, env_steps: float) -> None:
        """In the driver: set `judged_at`."""
        ray_private.put_value(f"{self.key} judged at", str(env_steps).encode())

    def note_update(self) -> None:
        """In the driver: count an update as a beat. The first may come before any other beat."""
        self._is_starting, self._silence = False, 0.0

    def has_hung(self) -> bool:
        """In the driver: return whether the trial has been silent for too long. Ask often."""
        now = time.monotonic()
        if (gap := now - self._listened_at) < _LONGEST_GAP_SECONDS / 2:
            return False
        self._listened_at = now
        beat = ray_private.get_value(f"{self.key} beat")
        self._silence += min(gap, _LONGEST_GAP_SECONDS)
        if beat != self._last_beat:
            self._last_beat, self._silence = beat, 0.0
        return self._silence > self._timeout + (START_SECONDS if self._is_starting else 0)

    def close(self) -> None:
        """In the driver: remove the trial's keys, since a cluster's store outlives the run."""
        for name in ("job", "stop", "judged at", "beat"):
            ray_private.pop_value(f"{self.key} {name}")

    def _keep_in_touch(self) -> None:
        while True:
            time.sleep(self._asking_seconds)
            self._ask_and_beat()

    def _ask_and_beat(self) -> None:
        self._is_stopping = self._is_stopping or ray_private.has_value(f"{self.key} stop")
        has_moved, self._has_moved = self._has_moved, False
        if has_moved or self._is_excused:
            ray_private.put_value(f"{self.key} beat", uuid.uuid4().bytes)
