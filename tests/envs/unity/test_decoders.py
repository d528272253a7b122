"""Observations, masks, side channels and builds, without a player."""

import io
import struct
import uuid

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from envs.unity import Reader, UnityError, pack, pngs, schema, side_channels
from envs.unity.behaviours import Behaviour
from envs.unity.builds import find_program
from envs.unity.errors import MalformedError
from envs.unity.sensors import Sensor
from envs.unity.statistics import GameStatistics
from tests.players import wire
from tests.players.script import announcement, report
from tests.support.platforms import not_on_windows

Observation = schema.message_class("Observation")
Announcement = schema.message_class("Announcement")
sides = st.integers(1, 7)
floats = st.floats(width=32, allow_nan=False)


def compressed(planes, shape, **fields):
    """Return an observation that holds `planes`, [height, width, 3n], as n PNG files."""
    files = [wire.png(planes[..., at : at + 3].copy()) for at in range(0, planes.shape[2], 3)]
    return Observation(shape=shape, compression=schema.PNG, pngs=b"".join(files), **fields)


def random_planes(seed, height, width, files):
    """Return random bytes of the shape [height, width, 3 * files]."""
    return np.random.default_rng(seed).integers(
        256, size=(height, width, 3 * files), dtype=np.uint8
    )


def from_0_to_1(sensor, observation):
    """Decode one observation, check it against the sensor's space, and scale bytes to [0, 1]."""
    (values,) = sensor.decode([observation])
    assert sensor.space.contains(values)
    return values / 255 if values.dtype == np.uint8 else values


@given(st.integers(0, 99), sides, sides, st.integers(2, 9), st.booleans())
def test_concatenated_pngs_give_their_first_planes(seed, height, width, channels, first):
    planes = random_planes(seed, height, width, -(-channels // 3))
    shape = [channels, height, width] if first else [height, width, channels]
    observation = compressed(planes, shape, axis_properties=[1, 2, 2] if first else [2, 2, 1])
    (values,) = Sensor(observation, 0, "").decode([observation])
    assert values.dtype == np.uint8
    assert np.array_equal(values, planes[..., :channels])


@given(st.integers(0, 99), st.integers(1, 3), st.data())
def test_a_mapping_averages_and_discards_planes(seed, files, data):
    channels = data.draw(st.integers(1, 3 * files))
    rest = data.draw(st.lists(st.integers(-1, channels - 1), min_size=9, max_size=9))
    mapping = data.draw(st.permutations([*range(channels), *rest][: 3 * files]))
    planes = random_planes(seed, 4, 5, files)
    observation = compressed(
        planes, [channels, 4, 5], channel_mapping=mapping, axis_properties=[1, 2, 2]
    )
    expected = [planes[..., np.equal(mapping, c)].mean(2) / 255 for c in range(channels)]
    assert np.allclose(from_0_to_1(Sensor(observation, 0, ""), observation), np.dstack(expected))


@pytest.mark.parametrize("mapping", [[], [0, 0, 0]])
def test_a_grid_with_one_tag_gives_what_the_model_gets_in_unity(mapping):
    fields = {"name": "Eyes-OneHot", "channel_mapping": mapping}
    observation = compressed(np.uint8([[[255, 0, 0]]]), [1, 1, 1], **fields)
    assert from_0_to_1(Sensor(observation, 0, ""), observation).item() == 1


@pytest.mark.parametrize("empty_frames", [0, 1, 2])
def test_a_stacked_grid_has_one_black_file_for_each_empty_frame(empty_frames):
    mapping = [tag + 4 * frame if tag < 4 else -1 for frame in range(3) for tag in range(6)]
    planes = random_planes(0, 4, 5, 6)
    planes[..., : 6 * empty_frames] = 0
    fields = {"channel_mapping": mapping, "axis_properties": [1, 2, 2]}
    observation = compressed(planes[..., 3 * empty_frames :], [12, 4, 5], **fields)
    (values,) = Sensor(observation, 0, "").decode([observation])
    assert np.array_equal(values, planes[..., np.not_equal(mapping, -1)])


def test_one_channel_without_a_mapping_is_grey():
    observation = compressed(np.uint8([[[0, 51, 255]]]), [1, 1, 1])
    assert from_0_to_1(Sensor(observation, 0, ""), observation).item() == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("shape", "properties", "png_size", "package", "expected"),
    [
        ([3, 4, 5], [1, 2, 2], None, "2.0.1", (4, 5, 3)),
        ([3, 4, 5], [2, 2, 1], None, "3.0.0", (3, 4, 5)),
        ([3, 4, 5], [0, 0, 0], (4, 5), "1.0.0", (4, 5, 3)),
        ([4, 5, 3], [], (4, 5), "3.0.0", (4, 5, 3)),
        ([3, 4, 5], [], None, "3.0.0-exp.1", (4, 5, 3)),
        ([3, 4, 5], [1, 2, 2], None, "4.0.0", (4, 5, 3)),
        ([3, 4, 5], [1, 2, 2], None, "4.0.1", (4, 5, 3)),
        ([3, 4, 5], [], None, "2.3.0-exp.3", (3, 4, 5)),
        ([3, 4, 5], [], None, "", (3, 4, 5)),
    ],
)
def test_axis_order_is_told_by_properties_then_png_then_package(
    shape, properties, png_size, package, expected
):
    observation = Observation(**wire.floats(range(60), shape, properties=properties))
    if png_size:
        observation = compressed(random_planes(0, *png_size, 1), shape, axis_properties=properties)
    sensor = Sensor(observation, 0, package)
    assert sensor.space.shape == expected
    if not png_size:
        on_the_wire = np.arange(60).reshape(shape)
        ours = on_the_wire if expected == tuple(shape) else on_the_wire.transpose(1, 2, 0)
        if package in ("3.0.0-exp.1", "4.0.0"):  # Their index is (h × width + w) × channels + c.
            ours = np.arange(60).reshape(expected)
        assert np.array_equal(sensor.decode([observation])[0], ours)


def test_a_signature_inside_a_png_does_not_split_it():
    extra = PngImagePlugin.PngInfo()
    file = io.BytesIO()
    extra.add(b"prVt", b"IEND\xaeB`\x82\x89PNG\r\n\x1a\n")
    Image.new("RGB", (2, 2)).save(file, "PNG", pnginfo=extra)
    assert file.getvalue().count(b"\x89PNG") == 2
    assert pngs.split_files(2 * file.getvalue()) == 2 * [file.getvalue()]


@given(st.integers(0, 2**32), st.booleans())
def test_damage_to_an_observation_is_malformed_or_harmless(seed, cut):
    rng = np.random.default_rng(seed)
    whole = compressed(random_planes(0, 3, 4, 2), [2, 3, 4], channel_mapping=[0, 0, 0, 1, 1, 1])
    damaged = Observation.FromString(whole.SerializeToString())
    data = bytearray(whole.pngs)
    data[rng.integers(len(data))] ^= rng.integers(1, 256)
    damaged.pngs = bytes(data[: rng.integers(len(data))] if cut else data)
    for decode in (lambda: Sensor(damaged, 0, ""), lambda: Sensor(whole, 0, "")):
        try:
            assert decode().decode([damaged]).shape == (1, 3, 4, 2)
        except MalformedError:
            continue


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        (wire.floats([1, 2], [3]), "2 numbers for the shape"),
        (wire.floats([1], [2**30, 2**30]), "1 numbers for the shape"),
        (wire.floats([1, np.inf]), "NaN or infinity"),
        (wire.floats([], [-1]), "the shape"),
        ({"shape": [2, 2, 3], "compression": 5}, "compression 5"),
        ({"shape": [2, 2, 3], "compression": 1}, "not a PNG"),
    ],
)
def test_what_cannot_be_an_observation_is_named(fields, problem):
    with pytest.raises(MalformedError, match=problem):
        Sensor(Observation(**fields), 0, "")


@pytest.mark.parametrize("mapping", [[0, 2, 2], [0, 1], [0, 1, -2], [0, 1, 2**30]])
def test_a_mapping_must_cover_every_plane_and_channel(mapping):
    with pytest.raises(MalformedError, match="channel mapping"):
        Sensor(compressed(random_planes(0, 4, 4, 1), [4, 4, 3], channel_mapping=mapping), 0, "")


def test_masks_are_inverted_and_empty_stale_or_misfit_ones_allow_everything():
    behaviour = Behaviour(Announcement(**announcement("A", branches=[2, 1])), report(0, [1]), "")
    reports = [
        report(0, [1], forbidden=bytes([1, 0, 0])),
        report(1, [1]),
        report(2, [1], forbidden=bytes([1, 0, 0]), done=True),
        report(3, [1], forbidden=bytes([1])),
    ]
    seen = behaviour.observations(behaviour.decode(reports), reports)
    assert [each["action_mask"].tolist() for each in seen] == [[0, 1, 1], *[[1, 1, 1]] * 3]
    assert behaviour.has_misfit_masks


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"legacy_sizes": [2], "legacy_kind": 1}, (2, [])),
        ({"legacy_sizes": [3, 2]}, (0, [3, 2])),
        ({"legacy_sizes": [9], **announcement("", 1, [4])}, (1, [4])),
        ({}, (0, [])),
    ],
)
def test_action_sizes_fall_back_on_the_legacy_fields(fields, expected):
    behaviour = Behaviour(Announcement(**fields), report(0, [1]), "")
    assert (behaviour.continuous, behaviour.branches) == expected


@pytest.mark.parametrize(
    ("full_name", "name", "team"),
    [("Soccer?team=1", "Soccer", 1), ("Old", "Old", 0), ("a?team=1?team=-2", "a?team=1", -2)],
)
def test_a_full_name_holds_the_team(full_name, name, team):
    behaviour = Behaviour(Announcement(**announcement(full_name, 1)), report(0, [1]), "")
    assert (behaviour.name, behaviour.team) == (name, team)


def test_a_frame_has_dotnets_layout():
    frame = side_channels.join_frames([(side_channels.ENGINE, pack(2, 20.0))])
    assert frame.hex(" ") == (
        "2c 34 51 e9 7e 4f ea 11 b2 38 78 4f 43 87 d1 f7 08 00 00 00 02 00 00 00 00 00 a0 41"
    )


@given(st.lists(st.tuples(st.uuids(), st.binary(max_size=30))), st.integers(1, 19))
def test_frames_survive_the_wire_and_a_cut_is_noticed(frames, cut):
    data = side_channels.join_frames(frames)
    assert list(side_channels.split_frames(data)) == frames
    if frames:
        with pytest.raises(MalformedError):
            list(side_channels.split_frames(data[:-cut]))


def test_a_negative_length_cannot_make_the_reader_go_round():
    with pytest.raises(MalformedError):
        list(side_channels.split_frames(uuid.UUID(int=1).bytes_le + struct.pack("<i", -20)))


@given(
    st.booleans(),
    st.integers(-(2**31), 2**31 - 1),
    floats,
    st.text(st.characters(codec="ascii")),
    st.lists(floats),
)
def test_values_survive_a_payload(flag, whole, number, text, numbers):
    reader = Reader(pack(flag, whole, number, text, numbers))
    reads = [reader.read_bool, reader.read_int, reader.read_float, reader.read_string]
    reads.append(reader.read_floats)
    assert [read() for read in reads] == [flag, whole, number, text, numbers]
    assert [read() for read in reads] == [False, 0, 0.0, "", []]


@given(st.binary(max_size=40))
def test_any_payload_can_be_read(payload):
    assert len(Reader(payload).read_string()) <= len(payload)
    assert 4 * len(Reader(payload).read_floats()) <= len(payload)


def test_statistics_are_gathered_as_the_game_asks_also_over_players():
    first, second = GameStatistics(), GameStatistics()
    for aggregation, name in enumerate(["mean", "latest", "sum", "spread"]):
        first.add(name, 1, aggregation)
        first.add(name, 6, aggregation)
        second.add(name, 2, aggregation)
    second.add("broken", np.nan, 0)
    first.take_from(second)
    expected = {"mean": 3, "latest": 2, "sum": 9, "spread": 3, "spread min": 1, "spread max": 6}
    assert (first.values(), second.values()) == ({**expected, "broken": None}, {})


@pytest.mark.parametrize(
    ("platform", "given", "files", "expected"),
    [
        ("linux", "my.apps/[v2]/Game", ["my.apps/[v2]/Game.x86_64"], 0),
        ("linux", "Game.x86", ["Game.x86_64", "Game.x86"], 1),
        ("linux", "Game.exe", ["Game.x86_64"], 0),
        ("linux", "Game.v1", ["Game.v1"], 0),
        ("linux", "Build", ["Build/UnityPlayer.so", "Build/Game.x86_64"], 1),
        ("darwin", "Game", ["Game.app/Contents/MacOS/A", "Game.app/Contents/MacOS/Game"], 1),
        ("darwin", "Game.app", ["Game.app/Contents/MacOS/Product Name"], 0),
        ("win32", "Game", ["Game.exe"], 0),
        ("win32", "Build", ["Build/UnityCrashHandler64.exe", "Build/Zoo.exe"], 1),
    ],
)
def test_a_build_is_found_on_each_system(tmp_path, platform, given, files, expected):
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch(0o755)
    assert find_program(str(tmp_path / given), platform) == tmp_path / files[expected]


@pytest.mark.parametrize(
    ("file", "problem"),
    [("Other", "was not found"), ("Game.x86_64", "chmod"), ("Game.exe", "is for Windows")],
)
@not_on_windows("its files have no mode")
def test_an_unusable_build_is_explained(tmp_path, file, problem):
    (tmp_path / file).touch(0o644)
    with pytest.raises(UnityError, match=problem):
        find_program(str(tmp_path / "Game"), "linux")
