"""Two fencers, one of each team. Each sees the other's guard, and hits in the line after it.

After five passes the one with more hits gets 1 and the other -1; a draw pays 0. So the best score
is 0 against a perfect fencer, and nearly 1 against a random one.
"""

from tests.players import wire
from tests.players.academy import Academy, Agent

LINES = 4
PASSES = 5


class Fencer(Agent):
    """One side of a duel."""

    behaviour = "Duel"
    branches = (LINES,)

    def __init__(self, academy, team):
        super().__init__(academy)
        self.team = team
        self.hits = self.lead = self.passes = self.guard_faced = 0

    def observe(self):
        guard = [line == self.guard_faced for line in range(LINES)]
        return [wire.floats([*guard, self.lead / PASSES, self.passes / PASSES])]

    def act(self, numbers, choices):
        self.passes += 1
        self.hits += choices[0] == (self.guard_faced + 1) % LINES


class Piste:
    """A training area with one fencer of each team."""

    def __init__(self, academy):
        self._rng = academy.rng
        self._fencers = [Fencer(academy, team) for team in (0, 1)]

    def reset(self):
        for fencer in self._fencers:
            fencer.hits = fencer.lead = fencer.passes = 0

    def tick(self):
        for fencer, other in [self._fencers, self._fencers[::-1]]:
            fencer.lead = fencer.hits - other.hits
        if self._fencers[0].passes == PASSES:
            for fencer in self._fencers:
                fencer.reward = (fencer.lead > 0) - (fencer.lead < 0)
                fencer.end()
            self.reset()
        for fencer in self._fencers:
            fencer.guard_faced = self._rng.randrange(LINES)
            fencer.request_decision()


if __name__ == "__main__":
    Academy(wire.command_line()).run(Piste, areas=8)
