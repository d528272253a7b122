"""Groups of two runners, who must each pick the baton's lane out of a buffer of lookalikes.

The first runner decides every second tick, and is taken out of the game after its leg. The second
is spawned late, under a new id, and decides every third tick. Each has three picks, and a right
one pays its runner 0.25. At the finish the group gets 0.5 times the share of right picks, which
reaches only the second runner. The best score is 1 per capita, and random play earns 0.25.
"""

from tests.players import wire
from tests.players.academy import Academy, Agent

LANES = 4
ROWS = 24
PICKS = 3
SPAWN_TICK = 3


class Runner(Agent):
    """One leg of the relay, who decides on every `period`-th tick."""

    behaviour = "Relay"
    branches = (LANES,)

    def __init__(self, academy, group, period):
        super().__init__(academy, group)
        self.period = period
        self.picks = self.right = 0
        self._lane = 0
        self._rows = []

    def deal(self):
        """Draw the rows of the next pick. Each is a baton flag and a one-hot lane."""
        lanes = [self.rng.randrange(LANES) for _ in range(self.rng.randint(ROWS // 2, ROWS))]
        baton = self.rng.randrange(len(lanes))
        self._lane = lanes[baton]
        self._rows = [
            value
            for row, lane in enumerate(lanes)
            for value in [row == baton, *(lane == other for other in range(LANES))]
        ]

    def observe(self):
        rows = self._rows + [0] * (ROWS * (1 + LANES) - len(self._rows))
        return [
            wire.floats(rows, [ROWS, 1 + LANES], "BufferSensor", properties=[4, 1]),
            wire.floats([self.period == 3, self.picks / PICKS]),
        ]

    def act(self, numbers, choices):
        self.picks += 1
        self.right += choices[0] == self._lane
        self.reward += 0.25 * (choices[0] == self._lane)


class Track:
    """A training area with one group of two runners."""

    def __init__(self, academy):
        self._academy = academy
        self._group = next(academy.group_ids)

    def reset(self):
        # Tracks start at different times, so that a message has only some of the agents.
        self._tick = -(self._group % 3)
        self._running = []
        self._right = 0

    def tick(self):
        if self._tick in (0, SPAWN_TICK):
            self._running.append(Runner(self._academy, self._group, 3 if self._tick else 2))
        for runner in [each for each in self._running if self._tick % each.period == 0]:
            if runner.picks < PICKS:
                runner.deal()
                runner.request_decision()
                continue
            self._running.remove(runner)
            self._right += runner.right
            if not self._running:
                runner.group_reward = 0.5 * self._right / (2 * PICKS)
                self._tick = -1
                self._right = 0
            runner.end()
        self._tick += 1


if __name__ == "__main__":
    Academy(wire.command_line()).run(Track, areas=18)
