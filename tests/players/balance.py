"""Twelve platforms, each tilted to keep a ball on it. Vectors and continuous actions.

Each decision survived pays 0.1, and a fall costs 1. The best score is 100, a tenth of `--steps`.
Its parameters are `mass`, which slows the ball, and `scale`, which widens the platform.
"""

from tests.players import wire
from tests.players.academy import Academy, Agent

SECONDS = 0.1
GRAVITY = 7.0
TURN_PER_STEP = 0.15
MOST_TILT = 0.5


class Platform(Agent):
    """One platform and its ball. The agent is also its training area."""

    behaviour = "Balance"
    continuous = 2

    def reset(self):
        self._steps = 0
        self._mass = self.academy.parameter("mass", 1.0)
        self._reach = 2.0 + self.academy.parameter("scale", 1.0)
        # For each axis: the tilt, and the ball's position and speed.
        uniform = self.rng.uniform
        self._axes = [[uniform(-0.17, 0.17), uniform(-1.5, 1.5), 0.0] for _ in range(2)]
        self._turns = None

    def observe(self):
        (tilt_x, x, speed_x), (tilt_z, z, speed_z) = self._axes
        height = 1 - tilt_x * x - tilt_z * z
        sinking = -tilt_x * speed_x - tilt_z * speed_z
        return [wire.floats([tilt_x, tilt_z, x, height, z, speed_x, sinking, speed_z])]

    def act(self, numbers, choices):
        self._turns = numbers

    def tick(self):
        if self._turns is not None:
            self._move()
        self.request_decision()

    def _move(self):
        for axis, turn in zip(self._axes, self._turns, strict=True):
            tilt = axis[0] + TURN_PER_STEP * max(-1.0, min(1.0, turn))
            axis[0] = max(-MOST_TILT, min(MOST_TILT, tilt))
            axis[2] += SECONDS * GRAVITY * axis[0] / self._mass**0.25
            axis[1] += SECONDS * axis[2]
        self._steps += 1
        has_fallen = max(abs(self._axes[0][1]), abs(self._axes[1][1])) > self._reach
        self.reward += -1.0 if has_fallen else 0.1
        if has_fallen or self._steps >= self.academy.options.steps:
            self.academy.statistic("Balance/Mass", self._mass)
            self.academy.statistic("Balance/Falls", has_fallen, aggregation=2)
            self.end(cut_short=not has_fallen)
            self.reset()


if __name__ == "__main__":
    parser = wire.command_line()
    parser.add_argument("--steps", type=int, default=1000)
    Academy(parser).run(Platform, areas=12)
