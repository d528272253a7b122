"""Games for the tests of evaluation, sweeps and reports, as `tests.scored_games:NAME`."""

import time

import numpy as np

from envs.probes import Identity


class Wage(Identity):
    """Pays its parameter `wage` on each of its `length` steps, whatever anyone does.

    If the wage is `crash_at_wage`, it raises halfway through an episode.
    """

    def __init__(self, wage=1.0, crash_at_wage=None, length=10):
        super().__init__()
        self._wage = wage
        self._crash_at_wage = crash_at_wage
        self._length = length

    def set_parameters(self, parameters):
        self._wage = parameters["wage"]

    def step(self, action_dict):
        self._steps += 1
        if self._wage == self._crash_at_wage and self._steps == self._length // 2:
            raise OSError("the bank failed")
        return self._result([0, 0], [self._wage] * 2, self._steps >= self._length)


class Quarrel(Identity):
    """In ten steps, agent_0 gains 3 on the 2nd and 8th, and agent_1 loses 2 and is out for 5."""

    def step(self, action_dict):
        self._steps += 1
        rewards = [3.0 if self._steps in (2, 8) else 0.0, -2.0 if self._steps == 5 else 0.0]
        *step, _ = self._result([0, 0], rewards, self._steps == 10)
        return *step, {"agent_0": {"steps_out_of_play": 0}, "agent_1": {"steps_out_of_play": 5}}


class Drawn(Identity):
    """Renders frames of an odd size, whose red grows by 20 with each step."""

    def render(self):
        frame = np.zeros((33, 45, 3), np.uint8)
        frame[..., 0] = 20 * self._steps
        return frame


class Sluggish(Identity):
    """Sleeps in the part that `slow` names: `reset`, `simulator` or `decoding`."""

    def __init__(self, slow="nothing"):
        super().__init__()
        self._slow = slow
        self.decoding_seconds = 0.0

    def reset(self, *, seed=None, options=None):
        if self._slow == "reset":
            time.sleep(0.05)
        return super().reset(seed=seed)

    def step(self, action_dict):
        start = time.perf_counter()
        if self._slow in ("simulator", "decoding"):
            time.sleep(0.005)
        if self._slow == "decoding":
            self.decoding_seconds += time.perf_counter() - start
        return super().step(action_dict)


class Rude(Identity):
    """Has an event whose name is markup, a formula and mathematics at once."""

    EVENT = "=1+1<script>document.title='x'</script>$\\frac{$"

    def step(self, action_dict):
        *step, _ = super().step(action_dict)
        return *step, {"agent_0": {"events": {self.EVENT: 1}}}

    def render(self):
        return np.full((32, 32, 3), 200, np.uint8)


class Complete(Quarrel):
    """Has every social measure, an event and a picture."""

    render = Rude.render

    def step(self, action_dict):
        *step, infos = super().step(action_dict)
        return *step, {agent: {**info, "events": {"shout": 1}} for agent, info in infos.items()}
