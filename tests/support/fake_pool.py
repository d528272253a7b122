"""A worker pool and a clock that tests script, in place of Ray and of real time."""

from collections import deque


class FakeClock:
    """Stands in for `time.monotonic`. A test moves it by setting `now`."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class FakePool:
    """A `WorkerPool` whose workers are the function `answer(worker, method, *arguments)`.

    Each `poll` ends one call: the oldest, or with `rng` any of them. `calls` records them all as
    (worker, method, *arguments).
    """

    takes_turns = False

    def __init__(self, count, answer, rng=None):
        self.count = count
        self.calls = []
        self.timeouts = {}
        self.built_ahead = []
        self._answer = answer
        self._rng = rng
        self._in_flight = deque()

    def share(self, value):
        return value

    def call(self, worker, timeout, method, *arguments):
        assert worker not in [call[0] for call in self._in_flight], "A worker has two calls."
        self.timeouts[method] = timeout
        self.calls.append((worker, method, *arguments))
        self._in_flight.append(self.calls[-1])

    def build_ahead(self, runner):
        self.built_ahead.append(runner)

    def poll(self):
        if self._rng:
            self._in_flight.rotate(self._rng.randrange(len(self._in_flight)))
        call = self._in_flight.popleft()
        return [(call[0], self._answer(*call))]

    def stop(self):
        self._in_flight.clear()

    def calls_of(self, method):
        """Return the calls of one method so far, as (worker, *arguments)."""
        return [(worker, *rest) for worker, name, *rest in self.calls if name == method]
