"""Messages that travel beside the steps: engine settings, parameters, statistics and users'."""

import struct
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from envs.errors import describe_exception
from envs.seeding import derive_seed
from envs.unity.errors import MalformedError, UnityError
from envs.unity.payloads import Reader, pack
from envs.unity.settings import Settings
from envs.unity.statistics import GameStatistics

ENGINE = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
PARAMETERS = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400")
STATISTICS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")

Frame = tuple[uuid.UUID, bytes]

_HEADER = struct.Struct("<16si")
_CONSTANT, _SAMPLER = 0, 1
_SAMPLERS = ("uniform", "gaussian", "ranges")


class SideChannel:
    """Base class for the trainer's end of a game's custom channel. Each player gets an instance."""

    # The id that the game's class has.
    channel_id: uuid.UUID | str

    def on_message(self, message: Reader) -> None:
        """Handle one message from the game. By default it is ignored."""

    def send(self, payload: bytes) -> None:
        """Queue a message for the next exchange. One from `__init__` precedes the first episode."""
        vars(self).setdefault("_outbox", []).append(bytes(payload))


def join_frames(frames: Iterable[Frame]) -> bytes:
    """Return (channel id, payload) pairs as the side channel data of one exchange."""
    # .NET writes an id with its first three groups little-endian.
    return b"".join(_HEADER.pack(name.bytes_le, len(data)) + data for name, data in frames)


def split_frames(data: bytes) -> Iterator[Frame]:
    """Yield the (channel id, payload) pairs in the side channel data of one exchange."""
    end = 0
    while end < len(data):
        start = end + _HEADER.size
        name, size = _HEADER.unpack_from(data, end) if start <= len(data) else (b"", -1)
        if size < 0 or (end := start + size) > len(data):
            raise MalformedError("a side channel's message that is cut short")
        yield uuid.UUID(bytes_le=name), data[start:end]


def channel_id_of(channel: object) -> uuid.UUID:
    """Return a user's channel's id. Raise `UnityError` if the object is not a valid channel."""
    name = type(channel).__name__
    if not isinstance(channel, SideChannel):
        raise UnityError(f"The side channel {name} must be a subclass of envs.unity.SideChannel.")
    try:
        return uuid.UUID(str(getattr(channel, "channel_id", "")))
    except ValueError:
        raise UnityError(f"The side channel {name} needs `channel_id`, the game's GUID.") from None


class Channels:
    """All the channels of one connection."""

    def __init__(self, settings: Settings, custom: Iterable[SideChannel], notes: list[str]) -> None:
        self.statistics = GameStatistics()
        self._seed = settings.seed
        self._notes = notes
        self._custom: dict[uuid.UUID, SideChannel] = {}
        for channel in custom:
            if self._custom.setdefault(name := channel_id_of(channel), channel) is not channel:
                raise UnityError(f"Two side channels have the id {name}. Keep one.")
        self._unknown: set[uuid.UUID] = set()
        self._parameters: dict[str, Any] = {}
        engine = [
            pack(0, int(settings.width), int(settings.height)),
            pack(1, int(settings.quality_level)),
            pack(2, float(settings.time_scale)),
            pack(3, int(settings.target_frame_rate)),
            pack(4, int(settings.capture_frame_rate)),
        ]
        self._outbox = [(ENGINE, payload) for payload in engine]

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Queue the parameters that changed. Sending a sampler again would restart its draws."""
        for name, value in parameters.items():
            if name not in self._parameters or self._parameters[name] != value:
                payload = encode_parameter(name, value, derive_seed(self._seed, name))
                self._outbox.append((PARAMETERS, payload))
                self._parameters[name] = value

    def outgoing(self) -> bytes:
        """Return all the queued messages as side channel data, and empty the queues."""
        frames, self._outbox = self._outbox, []
        for name, channel in self._custom.items():
            frames += [(name, payload) for payload in vars(channel).pop("_outbox", ())]
        return join_frames(frames)

    def deliver(self, data: bytes) -> None:
        """Pass each message in the game's side channel data to its channel."""
        for name, payload in split_frames(data):
            if name == STATISTICS:
                message = Reader(payload)
                self.statistics.add(message.read_string(), message.read_float(), message.read_int())
            if channel := self._custom.get(name):
                try:
                    channel.on_message(Reader(payload))
                except Exception as error:
                    hook = f"{type(channel).__name__}.on_message"
                    raise UnityError(f"{hook} raised {describe_exception(error)}.") from error
            elif name != STATISTICS and name not in self._unknown:
                self._unknown.add(name)
                self._notes.append(
                    f"The game sends on the side channel {name}, which nothing reads. "
                    "env.side_channels can name a class that does."
                )


def encode_parameter(name: str, value: Any, seed: int) -> bytes:
    """Return the message that sets an environment parameter.

    `value` is a number, `{uniform: [low, high]}`, `{gaussian: [mean, deviation]}` or
    `{ranges: [...]}`. The game seeds its sampler with `seed`.
    """
    try:
        if not isinstance(value, Mapping):
            return pack(name, _CONSTANT, float(value))
        ((kind, numbers),) = value.items()
        head = pack(name, _SAMPLER, seed, _SAMPLERS.index(kind))
        if kind == "ranges":
            return head + pack([float(bound) for low, high in numbers for bound in (low, high)])
        first, second = numbers
        return head + pack(float(first), float(second))
    except (TypeError, ValueError, OverflowError):
        raise UnityError(
            f"The parameter {name!r} cannot be sent as {value!r}. Unity takes a name in ASCII, and "
            "a 32-bit number or one of uniform, gaussian and ranges."
        ) from None
