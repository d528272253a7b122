"""What the stand-in games share: ML-Agents' agents, ticks and side channels, in miniature."""

import itertools
import os
import random
import struct
import time
import uuid

from envs.unity import schema, side_channels
from envs.unity.payloads import Reader, pack
from tests.players import wire

# A side channel that sends each message back, reversed.
ECHO = uuid.UUID("621f0a70-4f87-11ea-a6bf-784f4387d1f7")


class Agent:
    """An agent in a game. Subclasses give `behaviour`, action sizes, `observe` and `act`."""

    team = 0
    continuous = 0
    branches = ()

    def __init__(self, academy, group=0):
        self.academy = academy
        self.rng = academy.rng
        self.id = next(academy.ids)
        self.group = group
        self.reward = self.group_reward = 0.0

    def forbidden(self):
        """Return a flag for each discrete choice, true if masked. Empty allows every choice."""
        return ()

    def request_decision(self):
        """Ask the trainer for an action in the next message."""
        self.academy.report(self, forbidden=bytes(self.forbidden()))

    def end(self, cut_short=False):
        """Report the end of this agent's episode in the next message."""
        self.academy.report(self, done=True, cut_short=cut_short)


class Academy:
    """The main loop of a player. A game is a list of areas, each with `reset` and `tick`."""

    def __init__(self, parser):
        parser.add_argument("--crash-after", type=int, metavar="EXCHANGES")
        parser.add_argument("--hang-after", type=int, metavar="EXCHANGES")
        parser.add_argument("--once", metavar="FILE", help="break only if this file is missing")
        parser.add_argument("--frame-seconds", type=float, default=0, help="as if rendering")
        self.options = parser.parse_args()
        self.ids = itertools.count()
        self.group_ids = itertools.count(1)
        self.wire = wire.Wire(self.options)
        self._parameters = {}
        self._outbox = []
        self._reports = {}
        self._asking = {}

    def run(self, make_area, areas=1):
        """Connect, and play `areas` copies of `make_area(academy)` until the trainer hangs up."""
        welcome, orders = self.wire.connect()
        self.rng = random.Random(welcome.seed)
        scene = [make_area(self) for _ in range(areas * max(1, welcome.num_areas))]
        announced = set()
        for exchanges in itertools.count():
            self._fail_if_due(exchanges)
            self._apply_orders(orders, scene)
            while not any(self._reports.values()):
                for area in scene:
                    area.tick()
            if self.options.frame_seconds:
                time.sleep(self.options.frame_seconds)
            orders = self.wire.exchange(self._message(announced).SerializeToString())

    def parameter(self, name, default):
        """Return a draw of an environment parameter, or `default` if the trainer has not set it."""
        return self._parameters[name]() if name in self._parameters else default

    def statistic(self, name, value, aggregation=0):
        """Send a value on the statistics channel."""
        self._outbox.append((side_channels.STATISTICS, pack(name, float(value), aggregation)))

    def report(self, agent, **fields):
        """Queue an agent's observations and rewards for the next message."""
        fields |= {"id": agent.id, "reward": agent.reward, "observations": agent.observe()}
        if agent.group:
            fields |= {"group": agent.group, "group_reward": agent.group_reward}
        agent.reward = agent.group_reward = 0.0
        name = f"{agent.behaviour}?team={agent.team}"
        self._reports.setdefault(name, []).append((agent, fields))

    def _message(self, announced):
        message = wire.message({"step": {"side_channel": side_channels.join_frames(self._outbox)}})
        self._outbox = []
        self._asking = {}
        for name, reports in self._reports.items():
            each = [fields for _, fields in reports]
            message.output.step.behaviours.add(name=name, agents={"each": each})
            self._asking[name] = [agent for agent, fields in reports if "done" not in fields]
            if name not in announced:
                announced.add(name)
                agent = reports[0][0]
                sizes = {"continuous": agent.continuous, "branches": agent.branches}
                sizes["branch_count"] = len(agent.branches)
                message.output.greeting.behaviours.add(name=name, is_live=True, actions=sizes)
            reports.clear()
        return message

    def _apply_orders(self, orders, scene):
        for channel, payload in side_channels.split_frames(orders.side_channel):
            self._read_side_channel(channel, payload)
        if orders.command == schema.RESET:
            self.wire.log("reset")
            for area in scene:
                area.reset()
            return
        given = {listed.name: listed.agents.each for listed in orders.behaviours}
        assert given.keys() <= self._asking.keys(), "actions for an unknown behaviour"
        for name, agents in self._asking.items():
            for position, agent in enumerate(agents):
                if given.get(name):
                    action = given[name][position]
                    numbers = struct.unpack(f"<{agent.continuous}f", action.continuous)
                    agent.act(numbers, list(action.discrete))
                else:
                    agent.act([0.0] * agent.continuous, [0] * len(agent.branches))

    def _read_side_channel(self, channel, payload):
        message = Reader(payload)
        if channel == ECHO:
            self._outbox.append((ECHO, payload[::-1]))
        elif channel == side_channels.ENGINE:
            selector = message.read_int()
            value = message.read_float() if selector == 2 else message.read_int()
            height = [message.read_int()] if selector == 0 else []  # 0 sets the screen's size.
            self.wire.log("engine", selector, value, *height)
        elif channel == side_channels.PARAMETERS:
            name = message.read_string()
            self._parameters[name], *described = _parameter(message)
            self.wire.log("parameter", name, *described)

    def _fail_if_due(self, exchanges):
        options = self.options
        if exchanges not in (options.crash_after, options.hang_after):
            return
        if options.once:
            try:
                os.close(os.open(options.once, os.O_CREAT | os.O_EXCL))
            except FileExistsError:
                return
        self.wire.log("NullReferenceException in the game")
        if exchanges == options.crash_after:
            os._exit(3)
        self.wire.play_alone()


def _parameter(message):
    """Read a parameter, and return (a function that draws it, its kind, its numbers)."""
    if message.read_int() == 0:
        value = message.read_float()
        return lambda: value, "constant", [value]
    rng = random.Random(message.read_int())
    kind = message.read_int()
    if kind == 2:
        bounds = message.read_floats()
        ranges = list(zip(bounds[::2], bounds[1::2], strict=True))
        widths = [high - low for low, high in ranges]
        return lambda: rng.uniform(*rng.choices(ranges, widths)[0]), "ranges", bounds
    numbers = [message.read_float(), message.read_float()]
    draw = [rng.uniform, rng.gauss][kind]
    return lambda: draw(*numbers), ["uniform", "gaussian"][kind], numbers
