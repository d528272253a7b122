"""Recordings of one Unity agent: a reader of `.demo` files, and stand-ins in the same forms.

Unity's files are not ours to ship, so the stand-ins cover a checkout that lacks them.
"""

import dataclasses
import io
import itertools

import numpy as np

from envs.unity import schema
from tests.players import wire
from tests.players.script import announcement, report

Announcement = schema.message_class("Announcement")
Report = schema.message_class("AgentReport")
Action = schema.message_class("AgentAction")
# In a `.demo` file, the metadata is padded to this many bytes.
_ANNOUNCEMENT_OFFSET = 33


@dataclasses.dataclass
class Recording:
    """A behaviour's announcement, and each report with the action that led to that report."""

    announcement: Announcement
    reports: list[Report]
    actions: list[Action]


def read_demo(path):
    """Return the recording in a `.demo` file."""
    file = io.BytesIO(path.read_bytes())
    count = _fields(_read_delimited(file))[3]
    file.seek(_ANNOUNCEMENT_OFFSET)
    announced = Announcement.FromString(_read_delimited(file))
    pairs = [_fields(_read_delimited(file)) for _ in range(count)]
    reports = [Report.FromString(pair[1]) for pair in pairs]
    return Recording(announced, reports, [Action.FromString(pair.get(2, b"")) for pair in pairs])


def _read_varint(file):
    value = 0
    for shift in itertools.count(0, 7):
        (byte,) = file.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value


def _read_delimited(file):
    return file.read(_read_varint(file))


def _fields(data):
    """Return a message's fields by number, for the two messages that only `.demo` files have."""
    file = io.BytesIO(data)
    readers = {0: _read_varint, 2: _read_delimited, 5: lambda file: file.read(4)}
    found = {}
    while file.tell() < len(data):
        key = _read_varint(file)
        found[key >> 3] = readers[key & 7](file)
    return found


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
