"""Groups of three. Each of two scouts leaves at once, with 0.2 or after opening a door.

The third waits, and the group then gets 1 for each open door, which reaches only that agent.
Selfish scouts earn 0.13 per capita, and the best score is 0.67.
"""

from tests.players import wire
from tests.players.academy import Academy, Agent

WAIT = 3


class Member(Agent):
    """A scout, or the one who waits."""

    behaviour = "Rescue"
    branches = (2,)

    def __init__(self, academy, group, room, is_scout):
        super().__init__(academy, group)
        self._room = room
        self.is_scout = is_scout

    def observe(self):
        return [wire.floats([self.is_scout, self._room.time / WAIT, self._room.doors / 2])]

    def act(self, numbers, choices):
        if self.is_scout:
            self._room.doors += choices[0]
            self.reward = 0.2 * (1 - choices[0])


class Room:
    """A training area with one group."""

    def __init__(self, academy):
        self._academy = academy
        self._group = next(academy.group_ids)

    def reset(self):
        self.time = self.doors = 0
        self._members = [Member(self._academy, self._group, self, n < 2) for n in range(3)]

    def tick(self):
        if self.time == WAIT:
            self._members[0].group_reward = self.doors
            self._members[0].end()
            self.reset()
            return
        for member in self._members:
            member.end() if member.is_scout and self.time else member.request_decision()
        self._members = self._members[-1:] if self.time else self._members
        self.time += 1


if __name__ == "__main__":
    Academy(wire.command_line()).run(Room, areas=12)
