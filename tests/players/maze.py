"""A walk to a goal that only a camera shows, over a floor that only the action mask shows.

At each step two of the four moves would break through the floor, which costs 1 and ends the walk.
Waiting is always safe. Reaching the goal pays 1, the best score. `--package 2.3.0` sends its
pictures in the old order of axes.
"""

import functools

import numpy as np

from envs.unity import schema
from tests.players import wire
from tests.players.academy import Academy, Agent

HEIGHT, WIDTH = 3, 4
CELL_PIXELS = 8
MOVES = [(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)]
STEPS = 20


@functools.cache
def picture(place, goal):
    cells = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    if place is None:
        cells[:] = 205  # What Unity's cameras give without graphics.
    else:
        cells[goal][1] = cells[place][0] = 255
    return wire.png(cells.repeat(CELL_PIXELS, 0).repeat(CELL_PIXELS, 1))


class Walker(Agent):
    behaviour = "Maze"
    branches = (len(MOVES),)

    def reset(self):
        cells = [(row, column) for row in range(HEIGHT) for column in range(WIDTH)]
        self._place, self._goal = self.rng.sample(cells, 2)
        self._steps = 0
        self._move = None

    def observe(self):
        options, size = self.academy.options, [HEIGHT * CELL_PIXELS, WIDTH * CELL_PIXELS]
        is_old = options.package < "3"
        camera = {
            "name": "CameraSensor",
            "shape": [*size, 3] if is_old else [3, *size],
            "axis_properties": [2, 2, 1] if is_old else [1, 2, 2],
            "compression": schema.PNG,
            "pngs": picture(None if options.nographics else self._place, self._goal),
        }
        return [camera]

    def forbidden(self):
        self._weak = self.rng.sample(range(1, len(MOVES)), 2)
        return [move in self._weak for move in range(len(MOVES))]

    def act(self, numbers, choices):
        (self._move,) = choices

    def tick(self):
        if self._move is not None:
            self._walk()
        self.request_decision()

    def _walk(self):
        (row, column), (down, right) = self._place, MOVES[self._move]
        self._place = min(max(row + down, 0), HEIGHT - 1), min(max(column + right, 0), WIDTH - 1)
        self._steps += 1
        has_fallen = self._move in self._weak
        is_over = has_fallen or self._place == self._goal
        if is_over or self._steps >= STEPS:
            self.reward = -1.0 if has_fallen else float(is_over)
            self.end(cut_short=not is_over)
            self.reset()


if __name__ == "__main__":
    Academy(wire.command_line()).run(Walker, areas=16)
