"""Games for the tests of evaluation, sweeps and reports, as `tests.scored_games:NAME`."""

import time

import numpy as np

from envs.probes import Identity


class Wage(Identity):
    """Pays its parameter `wage` on each of its ten steps, whatever anyone does."""

    def __init__(self, wage=1.0, crash_at_wage=None, length=10):
        super().__init__()
        self._wage, self._crash_at_wage, self._length = wage, crash_at_wage, length

    def set_parameters(self, parameters):
        self._wage = parameters["wage"]

    def step(self, action_dict):
        self._steps += 1
        if self._wage == self._crash_at_wage and self._steps == self._length // 2:
            raise OSError("the bank failed")
        return self._result([0, 0], [self._wage] * 2, self._steps >= self._length)


class Quarrel(Identity):
    """Of ten steps: agent_0 gains 3 on the 2nd and 8th, agent_1 loses 2 and is out for 5."""

    def step(self, action_dict):
        self._steps += 1
        rewards = [3.0 * (self._steps in (2, 8)), -2.0 * (self._steps == 5)]
        *step, _ = self._result([0, 0], rewards, self._steps == 10)
        return *step, {"agent_0": {"steps_out_of_play": 0}, "agent_1": {"steps_out_of_play": 5}}


class Drawn(Identity):
    """An odd size, and a red that grows with each step."""

    def render(self):
        frame = np.zeros((33, 45, 3), np.uint8)
        frame[..., 0] = 20 * self._steps
        return frame


class Sluggish(Identity):
    def __init__(self, slow="nothing"):
        super().__init__()
        self._slow, self.decoding_seconds = slow, 0.0

    def reset(self, *, seed=None, options=None):
        time.sleep(0.05 * (self._slow == "reset"))
        return super().reset(seed=seed)

    def step(self, action_dict):
        start = time.perf_counter()
        time.sleep(0.005 * (self._slow in ("simulator", "decoding")))
        self.decoding_seconds += (time.perf_counter() - start) * (self._slow == "decoding")
        return super().step(action_dict)


class Rude(Identity):
    """Its event's name is markup, a formula and mathematics at once."""

    EVENT = "=1+1<script>document.title='x'</script>$\\frac{$"

    def step(self, action_dict):
        *step, _ = super().step(action_dict)
        return *step, {"agent_0": {"events": {self.EVENT: 1}}}

    def render(self):
        return np.full((32, 32, 3), 200, np.uint8)


class Complete(Quarrel):
    """It has every social measure, an event and a picture."""

    render = Rude.render

    def step(self, action_dict):
        *step, infos = super().step(action_dict)
        return *step, {agent: {**info, "events": {"shout": 1}} for agent, info in infos.items()}
