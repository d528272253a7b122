"""Recordings of one Unity agent: `.demo` files, and stand-ins in the same forms.

Unity's files are not ours to ship, so the stand-ins cover a checkout that lacks them.
"""

import dataclasses

import numpy as np
from google.protobuf.internal.encoder import _VarintBytes

from envs.unity import demos, schema
from tests.players import lock, wire
from tests.players.script import announcement, report

Announcement = schema.message_class("Announcement")
Report = schema.message_class("AgentReport")
Action = schema.message_class("AgentAction")


@dataclasses.dataclass
class Recording:
    """A behaviour's announcement, and each report with the action that led to that report."""

    announcement: Announcement
    reports: list[Report]
    actions: list[Action]


def read_demo(path):
    """Return the messages in a `.demo` file."""
    announced, records = demos.read_messages(path.read_bytes())
    return Recording(
        announced, [each.report for each in records], [each.action for each in records]
    )


def write_demo(path, recording, count=None):
    """Write a `.demo` file as Unity does, with a copy of its header at the end. Return its path."""
    header = schema.message_class("DemoHeader")(version=1)
    header.records = len(recording.reports) if count is None else count
    record = schema.message_class("DemoRecord")
    pairs = zip(recording.reports, recording.actions, strict=True)
    messages = [recording.announcement, *(record(report=r, action=a) for r, a in pairs)]
    first, *others = (
        _VarintBytes(m.ByteSize()) + m.SerializeToString() for m in [header, *messages]
    )
    path.write_bytes(b"".join([first.ljust(33, b"\0"), *others, header.SerializeToString()]))
    return path


def lock_expert(episodes=4):
    """Return a recording of someone who opens the stand-in `lock`."""
    places = list(range(len(lock.CODE) + 1)) * episodes
    reports = [
        report(0, lock.seen(n), reward=n == places[-1], done=n == places[-1]) for n in places
    ]
    actions = [Action(discrete=[(0, *lock.CODE)[n]]) for n in places]
    return Recording(
        Announcement(**announcement("Lock?team=0", 0, [lock.CHOICES])), reports, actions
    )


def _packed(*numbers):
    return np.array(numbers, "<f4").tobytes()


def stand_in_ball():
    """Return two episodes that are cut short, with continuous actions in the legacy fields."""
    announced = Announcement(name="Ball?team=0", legacy_sizes=[2])
    announced.legacy_kind = schema.LEGACY_CONTINUOUS
    reports = [
        report(n // 3, [n, -n], reward=0.25, done=n % 3 == 2, cut_short=n % 3 == 2)
        for n in range(6)
    ]
    return Recording(announced, reports, [Action(legacy=_packed(0.5, -0.5))] * 6)


def stand_in_grid():
    """Return two episodes with an uncompressed picture, channels last, and one masked branch.

    Of the six masks, two are empty, one forbids nothing, and one is the stale mask of a terminal.
    """
    masks = [[1, 0, 0], [], [0, 1, 0], [0, 0, 0], [0, 0, 1], []]
    reports = [
        report(
            n // 3,
            wire.floats(np.linspace(0, n / 5, 60), [4, 5, 3], properties=()),
            reward=n % 3 == 2,
            done=n % 3 == 2,
            forbidden=bytes(mask),
        )
        for n, mask in enumerate(masks)
    ]
    actions = [Action(legacy=_packed(choice)) for choice in (0, 1, 0, 0, 2, 1)]
    return Recording(Announcement(name="Grid", legacy_sizes=[3]), reports, actions)


def stand_in_collector():
    """Return part of an episode with a PNG, channels first, a vector, and hybrid actions."""
    pictures = np.random.default_rng(0).integers(256, size=(4, 4, 5, 3), dtype=np.uint8)
    camera = {"shape": [3, 4, 5], "axis_properties": [1, 2, 2], "compression": schema.PNG}
    reports = [
        report(0, camera | {"pngs": wire.png(picture)}, [n], reward=n)
        for n, picture in enumerate(pictures)
    ]
    actions = [Action(continuous=_packed(0.1 * n, -0.3, 1), discrete=[n % 2]) for n in range(4)]
    return Recording(Announcement(**announcement("Collector?team=0", 3, [2])), reports, actions)
