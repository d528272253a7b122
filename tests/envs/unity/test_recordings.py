"""Recordings, sent by a player, as `UnityEnv` sees them. Each test also has a stand-in."""

import contextlib
import dataclasses
import io
import struct

import numpy as np
import pytest
from PIL import Image

from envs.unity import UnityEnv
from envs.unity.behaviours import Behaviour
from tests.envs.unity import recordings
from tests.players.script import encode
from tests.support.unity import orders_in, replaying, unity_file

STAND_INS = {
    "ball": recordings.stand_in_ball,
    "grid": recordings.stand_in_grid,
    "collector": recordings.stand_in_collector,
}


@dataclasses.dataclass
class Replay:
    """What `UnityEnv` made of a recording. There is one observation for each report."""

    reports: list
    behaviour: Behaviour
    observations: list = dataclasses.field(default_factory=list)
    actions: list = dataclasses.field(default_factory=list)
    endings: list[str] = dataclasses.field(default_factory=list)
    total_reward: float = 0.0


def env_action(action, behaviour):
    """Return a recorded action in the form that `UnityEnv.step` takes."""
    legacy = np.frombuffer(action.legacy, "<f4")
    if behaviour.continuous and behaviour.branches:
        return {"continuous": np.frombuffer(action.continuous, "<f4"), "discrete": action.discrete}
    if not len(legacy):  # The oldest recordings leave some actions out.
        return None
    return legacy.astype(int) if behaviour.branches else legacy


def messages_of(recording):
    """Return the messages of a player that sends the recording, one report at a time."""
    first, *rest = recording.reports
    name = recording.announcement.name
    # A recording can end in a terminal, and `UnityEnv` plays on until the next decision.
    extra = recordings.Report.FromString(first.SerializeToString())
    extra.id = rest[-1].id + 1
    extra.reward = 0
    opening = encode({name: [first]}, [recording.announcement])
    return [opening, *(encode({name: [report]}) for report in [*rest, extra])]


def replay(name, folder):
    """Play a stand-in, or one of Unity's `.demo` files, with its recorded actions."""
    recording = STAND_INS[name]() if name in STAND_INS else recordings.read_demo(unity_file(name))
    reports = recording.reports
    game = replaying(folder, messages_of(recording), "--package", "")
    with contextlib.closing(UnityEnv(game, log_folder=str(folder), episode_steps=10**6)) as env:
        (behaviour,) = env._behaviours.values()
        result = Replay(reports, behaviour)
        seen = []
        is_over = True
        while len(seen) < len(reports):
            if is_over:
                # RLlib's first observations have no reward.
                result.total_reward += reports[len(seen)].reward
                observations, _ = env.reset()
                is_over = False
            else:
                action = env_action(recording.actions[len(seen)], behaviour)
                observations, rewards, ended, cut, _ = env.step(dict.fromkeys(observations, action))
                result.actions.append(action)
                result.total_reward += sum(rewards.values())
                if is_over := ended["__all__"] or cut["__all__"]:
                    result.endings.append("ended" if ended["__all__"] else "cut short")
            seen += observations.values()
    assert all(map(behaviour.observation_space.contains, seen))
    result.observations = seen
    return result


def actions_sent(folder):
    """Return each action that reached the player."""
    answers = [orders for orders in orders_in(folder / "player.log") if orders.behaviours]
    return [answer.behaviours[0].agents.each[0] for answer in answers]


# The full name, the spaces, the number of reports, the endings and the total reward.
KNOWN_VALUES = {
    "ball": ("Ball?team=0", "2; actions 2 continuous", 6, ["cut short"] * 2, 1.5),
    "grid": ("Grid", "4×5×3; actions branches of 3", 6, ["ended"] * 2, 2),
    "collector": ("Collector?team=0", "4×5×3, 1; actions 3 continuous and branches of 2", 4, [], 6),
    "test.demo": ("3DBall?team=0", "8; actions 2 continuous", 2144, ["cut short"] * 21, 213.4),
    "ExpertBasic.demo": ("BasicLearning", "20; actions branches of 3", 73, ["ended"] * 10, 9.28),
    "testdcvis.demo": (
        "VisualFoodCollectorLearning",
        "84×84×3, 0; actions branches of 3, 3, 3, 2",
        38,
        [],
        None,
    ),
    "testhybridvis.demo": (
        "VisualFoodCollector?team=0",
        "84×84×3, 1; actions 3 continuous and branches of 2",
        25,
        [],
        4.0,
    ),
    "ExpertGridWorld.demo": (
        "GridWorld?team=0",
        "64×84×3; actions branches of 5",
        53,
        ["ended"] * 13,
        12.74,
    ),
}


def from_unity(*values):
    """Return a case that needs one of Unity's files. The stand-ins are in the quick tier."""
    return pytest.param(*values, marks=pytest.mark.system)


@pytest.mark.parametrize("name", [n if n in STAND_INS else from_unity(n) for n in KNOWN_VALUES])
def test_a_recording_replays_to_its_known_values(tmp_path, name):
    full_name, spaces, report_count, endings, total_reward = KNOWN_VALUES[name]
    result = replay(name, tmp_path)
    assert result.behaviour.full_name == full_name
    assert result.behaviour.describe() == f"observations {spaces}"
    assert len(result.observations) == report_count
    assert result.endings == endings
    if total_reward is not None:
        assert result.total_reward == pytest.approx(total_reward, abs=0.005)
    for report, observation in zip(result.reports, result.observations, strict=True):
        first = observation["obs_0"] if isinstance(observation, dict) else observation
        given = report.observations[0]
        if given.pngs:
            assert np.array_equal(first, Image.open(io.BytesIO(given.pngs)).convert("RGB"))
        else:
            assert first.tobytes() == given.floats.packed


@pytest.mark.parametrize(
    ("name", "with_a_mask", "forbidding"),
    [("grid", 4, 3), from_unity("ExpertGridWorld.demo", 35, 14)],
)
def test_masks_forbid_nothing_that_the_recorded_player_did(tmp_path, name, with_a_mask, forbidding):
    result = replay(name, tmp_path)
    assert sum(bool(report.forbidden) for report in result.reports) == with_a_mask
    assert sum(any(report.forbidden) for report in result.reports) == forbidding
    pairs = zip(result.reports, result.observations, strict=True)
    decisions = [(report, seen["action_mask"]) for report, seen in pairs if not report.done]
    assert all(any(report.forbidden) != mask.all() for report, mask in decisions)
    assert all(
        mask[action] for (_, mask), (action,) in zip(decisions, result.actions, strict=False)
    )
    assert [list(each.discrete) for each in actions_sent(tmp_path)] == list(
        map(list, result.actions)
    )


@pytest.mark.parametrize("name", ["collector", from_unity("testhybridvis.demo")])
def test_recorded_numbers_go_back_as_they_were(tmp_path, name):
    taken = [tuple(action["continuous"]) for action in replay(name, tmp_path).actions]
    assert [struct.unpack("<3f", each.continuous) for each in actions_sent(tmp_path)] == taken


@pytest.mark.parametrize("name", STAND_INS)
def test_a_recording_that_was_never_closed_gives_its_whole_records(tmp_path, name):
    """Its header counts nothing, and it may end anywhere."""
    recording = STAND_INS[name]()
    closed = recordings.write_demo(tmp_path / "closed.demo", recording)
    path = recordings.write_demo(tmp_path / "a.demo", recording, count=0)
    whole = path.read_bytes()[:-2]  # Without the header's copy, which closing adds.
    for lost, records in [(0, len(recording.reports)), (3, len(recording.reports) - 1)]:
        path.write_bytes(whole[: len(whole) - lost])
        assert recordings.read_demo(path).reports == recordings.read_demo(closed).reports[:records]
