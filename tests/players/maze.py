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
# The forms in which a picture can travel: its channels, and their mapping.
CAMERAS = {
    "colour": (3, []),
    "floats": (3, []),
    "grey": (1, []),
    "stacked": (5, []),
    "mapped": (3, [0, 0, 0, 1, 2, -1]),
}


@functools.cache
def camera(place, goal, kind, channels_first):
    """Return the fields of a camera's observation. Without a `place`, the picture is blank."""
    cells = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    if place is None:
        cells[:] = 205  # What Unity's cameras give without graphics.
    else:
        cells[goal][1] = 160
        cells[place][0] = 255
    pixels = cells.repeat(CELL_PIXELS, 0).repeat(CELL_PIXELS, 1)
    channels, mapping = CAMERAS[kind]
    size = pixels.shape[:2]
    shape, properties = (
        ([channels, *size], [1, 2, 2]) if channels_first else ([*size, channels], [2, 2, 1])
    )
    if kind == "floats":
        # Package 3.0.0 writes them with the channels last, whatever the shape says.
        return wire.floats(pixels.ravel() / 255, shape, "CameraSensor", properties)
    files = [pixels, 255 - pixels] if channels > 3 or mapping else [pixels]
    return {
        "name": "CameraSensor",
        "shape": shape,
        "axis_properties": properties,
        "compression": schema.PNG,
        "pngs": b"".join(map(wire.png, files)),
        "channel_mapping": mapping,
    }


class Walker(Agent):
    """One walker and its grid. The agent is also its training area."""

    behaviour = "Maze"
    branches = (len(MOVES),)

    def reset(self):
        cells = [(row, column) for row in range(HEIGHT) for column in range(WIDTH)]
        self._place, self._goal = self.rng.sample(cells, 2)
        self._steps = 0
        self._move = None

    def observe(self):
        options = self.academy.options
        place = None if options.nographics else self._place
        return [camera(place, self._goal, options.camera, channels_first=options.package >= "3")]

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
        row, column = self._place
        down, right = MOVES[self._move]
        self._place = min(max(row + down, 0), HEIGHT - 1), min(max(column + right, 0), WIDTH - 1)
        self._steps += 1
        has_fallen = self._move in self._weak
        is_over = has_fallen or self._place == self._goal
        if is_over or self._steps >= STEPS:
            self.reward = -1.0 if has_fallen else float(is_over)
            self.end(cut_short=not is_over)
            self.reset()


if __name__ == "__main__":
    parser = wire.command_line()
    parser.add_argument("--camera", choices=CAMERAS, default="colour")
    Academy(parser).run(Walker, areas=16)
