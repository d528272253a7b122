"""A combination lock, which pays 1 for twelve right choices in a row. A wrong one starts again.

Random play opens it about once in 30,000 episodes.
"""

from tests.players import wire
from tests.players.academy import Academy, Agent

CHOICES = 3
CODE = (2, 0, 1, 1, 0, 2, 2, 1, 0, 0, 1, 2)
STEPS = 30


def seen(place):
    """Return the observation of an agent that has made so many right choices."""
    return [float(place == each) for each in range(len(CODE) + 1)]


class Burglar(Agent):
    """One agent and its lock. The agent is also its training area."""

    behaviour = "Lock"
    branches = (CHOICES,)

    def reset(self):
        self._place = self._steps = 0

    def observe(self):
        return [wire.floats(seen(self._place))]

    def act(self, numbers, choices):
        self._place = self._place + 1 if choices[0] == CODE[self._place] else 0
        self._steps += 1

    def tick(self):
        is_open = self._place == len(CODE)
        if is_open or self._steps >= STEPS:
            self.reward = float(is_open)
            self.end(cut_short=not is_open)
            self.reset()
        self.request_decision()


if __name__ == "__main__":
    Academy(wire.command_line()).run(Burglar, areas=32)
