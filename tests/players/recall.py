"""A symbol and a number are shown once, and asked for three decisions later. Hybrid actions.

The right symbol pays 0.5, and the number up to 0.5, by its nearness. The best score is 1.
Without memory it is about 0.4.
"""

from tests.players import wire
from tests.players.academy import Academy, Agent

SYMBOLS = 3
DELAY = 3


class Pupil(Agent):
    """One agent and its cue. The agent is also its training area."""

    behaviour = "Recall"
    continuous = 1
    # The second branch does nothing.
    branches = (SYMBOLS, 2)

    def reset(self):
        self._symbol = self.rng.randrange(SYMBOLS)
        self._number = self.rng.choice([-0.6, 0.6])
        self._step = 0
        self._answer = None

    def observe(self):
        cue = [*(symbol == self._symbol for symbol in range(SYMBOLS)), self._number]
        shown = cue if self._step == 0 else [0] * len(cue)
        return [
            wire.floats([self._step == DELAY], name="Asking"),
            wire.floats(shown, name="Cue"),
        ]

    def act(self, numbers, choices):
        self._answer = numbers[0], choices[0]

    def tick(self):
        if self._answer is not None and self._step == DELAY:
            number, symbol = self._answer
            nearness = max(0.0, 1 - abs(number - self._number))
            self.reward = 0.5 * (symbol == self._symbol) + 0.5 * nearness
            self.end()
            self.reset()
        elif self._answer is not None:
            self._step += 1
        self.request_decision()


if __name__ == "__main__":
    Academy(wire.command_line()).run(Pupil, areas=16)
