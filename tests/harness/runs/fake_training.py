"""A trainer that learns nothing and a supervisor without processes, on a fake clock.

With these, a test runs the driver's real side (preparing, phases, sweeps, writing and resuming)
on returns that the test chooses.
"""

import dataclasses
import itertools
from collections import deque

import numpy as np

from harness.data.job import Update
from harness.data.trial_result import RunOutcome, TrialResult
from harness.metrics.run_state import RunState
from harness.store.checkpoints import PolicyState, TrainingState

EPISODE_LENGTH = 10
SECONDS_PER_UPDATE = 10.0
INTERRUPTED = RunOutcome("interrupted", "interrupted by SIGINT")


class FakeClock:
    """Stands in for the `time` module. Only updates move it on."""

    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now


def wage_of(spec, env_steps=None):
    """Return the spec's `env.parameters.wage`, or 0 without one."""
    parameters = spec.env.game_parameters()
    return parameters["wage"].value if "wage" in parameters else 0


class FakeTrainer:
    """Reports an update of one policy, `shared`, at each step.

    `returns(spec, env_steps)` gives the return of the episodes of the update that ends there, or a
    list that they go through. With None no episode ends, and an `OSError` fails the run. The
    policy's only array, `history`, lists the mean return of each update so far, so it shows where
    any saved weights came from.
    """

    def __init__(self, job, returns):
        self._spec = job.plan.spec
        self._returns = returns
        self._state = RunState(self._spec, ["shared"], job.progress)
        self._history = list(job.policies["shared"].weights["history"]) if job.policies else []

    def step(self):
        """Return the result of one more update."""
        state = self._state
        counters = state.counters
        env_steps = self._spec.algorithm.env_steps_per_update
        try:
            earned = self._returns(self._spec, counters.env_steps + env_steps)
        except OSError as error:
            return TrialResult(outcome=RunOutcome("failed", str(error)))
        ends = range(counters.env_steps, counters.env_steps + env_steps, EPISODE_LENGTH)
        each = itertools.cycle(earned if isinstance(earned, list) else [earned])
        episodes = [_episode(at + EPISODE_LENGTH, next(each)) for at in ends if earned is not None]
        if lesson := state.statistics().get("lesson"):
            episodes = [{**episode, "lesson": lesson} for episode in episodes]
        counters.env_steps += env_steps
        counters.agent_steps += 2 * env_steps
        counters.policy_agent_steps["shared"] = counters.agent_steps
        counters.iterations += 1
        counters.seconds += SECONDS_PER_UPDATE
        state.add_episodes(episodes)
        state.advance_lessons()
        self._history.append(np.mean(earned or 0))

        policy = PolicyState({"history": np.array(self._history, np.float32)})
        snapshot = TrainingState({"shared": policy}, state.to_data(), state.scores())
        statistics = state.statistics()
        metrics = {
            **statistics,
            "env_steps_per_second": env_steps / SECONDS_PER_UPDATE,
            "agent_steps_per_second": 2 * env_steps / SECONDS_PER_UPDATE,
            "update_seconds": {"total": SECONDS_PER_UPDATE},
            "shaping": {},
        }
        update = Update(True, True, counters.env_steps, metrics, episodes)
        result = TrialResult(snapshot, statistics, state.final_statistics(), [update])
        if stop := state.stop():
            outcome = RunOutcome("finished", stop.reason, stop.criterion)
            return dataclasses.replace(result, outcome=outcome)
        return result


def _episode(env_steps, earned):
    agent = {"policy": "shared", "return": earned, "shaped_return": earned, "behaviour": {}}
    return {"env_steps": env_steps, "length": EPISODE_LENGTH, "agents": {"agent_0": agent}}


class FakeSupervisor:
    """Starts every attempt that a queue offers, and gives them one update each in turn.

    After `updates` updates in all, it ends them as Ctrl-C would.
    """

    def __init__(self, clock, returns, updates):
        self._clock = clock
        self._returns = returns
        self._updates_left = updates
        self.most_at_once = 0

    def run(self, queue):
        """Drive the queue until it is empty or interrupted, and return its outcome."""
        active = deque()
        while self._updates_left > 0:
            while attempt := queue.next_attempt():
                active.append((attempt, FakeTrainer(attempt.job, self._returns)))
            if not active:
                break
            self.most_at_once = max(self.most_at_once, len(active))
            attempt, trainer = active.popleft()
            self._clock.now += SECONDS_PER_UPDATE
            self._updates_left -= 1
            attempt.receive(trainer.step())
            if attempt.outcome is None:
                active.append((attempt, trainer))
            else:
                _retire(attempt, queue)
        for attempt, _ in active:
            attempt.end(INTERRUPTED)
            _retire(attempt, queue)
        return queue.conclude(INTERRUPTED)


def _retire(attempt, queue):
    attempt.close()
    queue.done(attempt)
