"""Unity's own recordings, sent by a player, as the adapter sees them."""

import io
import itertools
import struct

import numpy as np
import pytest
from PIL import Image

from envs.unity import UnityEnv, schema
from tests.players.script import encode
from tests.unity_support import orders_in, replaying, unitys

Announcement, Report = map(schema.message_class, ["Announcement", "AgentReport"])
Action = schema.message_class("AgentAction")
BEHAVIOUR_AT = 33


def varint(file):
    value = 0
    for shift in itertools.count(0, 7):
        (byte,) = file.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value


def delimited(file):
    return file.read(varint(file))


def fields(data):
    """A message's fields by number. The two that only recordings have need no schema."""
    file, found = io.BytesIO(data), {}
    readers = {0: varint, 2: delimited, 5: lambda file: file.read(4)}
    while file.tell() < len(data):
        key = varint(file)
        found[key >> 3] = readers[key & 7](file)
    return found


def read_demo(name):
    file = io.BytesIO(unitys(name).read_bytes())
    count = fields(delimited(file))[3]
    file.seek(BEHAVIOUR_AT)
    behaviour = Announcement.FromString(delimited(file))
    pairs = [fields(delimited(file)) for _ in range(count)]
    reports = [Report.FromString(pair[1]) for pair in pairs]
    return behaviour, reports, [Action.FromString(pair.get(2, b"")) for pair in pairs]


def as_ours(action, behaviour):
    legacy = np.frombuffer(action.legacy, "<f4")
    if behaviour.continuous and behaviour.branches:
        return {"continuous": np.frombuffer(action.continuous, "<f4"), "discrete": action.discrete}
    if not len(legacy):  # The oldest recordings leave some actions out.
        return None
    return legacy.astype(int) if behaviour.branches else legacy


def replay(name, folder):
    """Every observation that the adapter gives, the rewards, the endings and the actions taken."""
    announced, reports, actions = read_demo(name)
    messages = [encode({announced.name: [each]}) for each in reports]
    messages[0] = encode({announced.name: reports[:1]}, [announced])
    # A recording can end in a terminal, and the adapter plays on until the next decision.
    last = Report.FromString(reports[0].SerializeToString())
    last.id, last.reward = reports[-1].id + 1, 0
    game = replaying(folder, [*messages, encode({announced.name: [last]})], "--package", "")
    env = UnityEnv(game, log_folder=str(folder), episode_steps=10**6)
    (behaviour,) = env._behaviours.values()
    seen, rewards, endings, taken = [], [], [], []
    try:
        observations, _ = env.reset()
        seen += observations.values()
        while len(seen) < len(reports):
            taken.append(as_ours(actions[len(seen)], behaviour))
            observations, paid, ended, cut, _ = env.step(dict.fromkeys(observations, taken[-1]))
            seen += observations.values()
            rewards += paid.values()
            if ended["__all__"] or cut["__all__"]:
                endings.append("ended" if ended["__all__"] else "cut short")
                # RLlib's first observations have no reward.
                rewards += [each.reward for each in reports[len(seen) : len(seen) + 1]]
                observations, _ = env.reset()
                seen += observations.values()
    finally:
        env.close()
    assert all(map(behaviour.observation_space.contains, seen))
    return (
        behaviour,
        reports,
        seen[: len(reports)],
        reports[0].reward + sum(rewards),
        endings,
        taken,
    )


@pytest.mark.parametrize(
    ("name", "full_name", "spaces", "records", "endings", "total"),
    [
        ("test", "3DBall?team=0", "8; actions 2 continuous", 2144, ["cut short"] * 21, 213.4),
        ("ExpertBasic", "BasicLearning", "20; actions branches of 3", 73, ["ended"] * 10, 9.28),
        (
            "testdcvis",
            "VisualFoodCollectorLearning",
            "84×84×3, 0; actions branches of 3, 3, 3, 2",
            *(38, [], None),
        ),
        (
            "testhybridvis",
            "VisualFoodCollector?team=0",
            "84×84×3, 1; actions 3 continuous and branches of 2",
            *(25, [], 4.0),
        ),
        (
            "ExpertGridWorld",
            "GridWorld?team=0",
            "64×84×3; actions branches of 5",
            *(53, ["ended"] * 13, 12.74),
        ),
    ],
)
def test_a_recording_replays_to_its_known_values(
    tmp_path, name, full_name, spaces, records, endings, total
):
    behaviour, reports, seen, earned, ends, _ = replay(f"{name}.demo", tmp_path)
    assert (behaviour.full_name, behaviour.describe()) == (full_name, f"observations {spaces}")
    assert (len(seen), ends) == (records, endings)
    assert total is None or earned == pytest.approx(total, abs=0.005)
    for report, observation in zip(reports, seen, strict=True):
        first = observation["obs_0"] if isinstance(observation, dict) else observation
        given = report.observations[0]
        if given.pngs:
            assert np.array_equal(first, Image.open(io.BytesIO(given.pngs)).convert("RGB"))
        else:
            assert first.tobytes() == given.floats.packed


def test_gridworlds_masks_forbid_nothing_that_its_player_did(tmp_path):
    _, reports, seen, _, _, taken = replay("ExpertGridWorld.demo", tmp_path)
    assert sum(bool(report.forbidden) for report in reports) == 35
    assert sum(any(report.forbidden) for report in reports) == 14
    masks = [each["action_mask"] for each, r in zip(seen, reports, strict=True) if not r.done]
    assert sum(not mask.all() for mask in masks) == sum(any(r.forbidden) > r.done for r in reports)
    assert all(mask[action] for mask, (action,) in zip(masks, taken, strict=False))
    answers = [orders for orders in orders_in(tmp_path / "player.log") if orders.behaviours]
    assert [list(each.behaviours[0].agents.each[0].discrete) for each in answers] == [
        list(action) for action in taken
    ]


def test_recorded_numbers_go_back_as_they_were(tmp_path):
    *_, taken = replay("testhybridvis.demo", tmp_path)
    answers = [each.behaviours[0].agents.each[0] for each in orders_in(tmp_path / "player.log")]
    numbers = [struct.unpack("<3f", answer.continuous) for answer in answers]
    assert numbers == [tuple(action["continuous"]) for action in taken]
