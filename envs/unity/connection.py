"""The connection to one player: the handshake, exchanges, and errors that say why it ended."""

import time
from collections.abc import Callable
from typing import Any

from google.protobuf.message import DecodeError

from envs.unity import schema
from envs.unity.errors import PlayerError, UnityError
from envs.unity.player import Player
from envs.unity.server import Server
from envs.unity.settings import EDITOR_PORT, LOOPBACK, Settings

_POLL_SECONDS = 0.1
# A player that has been silent for longer may hang, and gets only this long to quit.
_SILENCE_SECONDS = 1.5
# Old players refuse a trainer whose version is high, and let one pass that they cannot parse.
_OUR_PACKAGE = "marl-harness"
_CAPABILITIES = dict.fromkeys(
    ["base", "concatenated_pngs", "channel_mapping", "hybrid_actions", "buffers", "groups"], True
)
_FIRST_WITH_HYBRID_ACTIONS = (1, 3)
_NO_DECISION = (
    "Check that the scene has an active agent whose Behavior Type is Default, and that it has a "
    "Decision Requester or calls RequestDecision"
)


class Connection:
    """The trainer's end of a connection. It starts the player, unless the Editor is used.

    The trainer is the server. It listens first, since a player tries to connect only once.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        default_port = EDITOR_PORT if settings.path is None else 0
        address = settings.editor_address if settings.path is None else LOOPBACK
        self._server = Server(default_port if settings.port is None else settings.port, address)
        self.port = self._server.port
        # Called ten times a second during a wait, which it can end by raising.
        self.on_wait: Callable[[], None] = lambda: None
        self.is_open = self._has_stepped = self._is_closed = False
        self._silence = 0.0
        # The game's version of ML-Agents.
        self.package = ""
        self.needs_legacy_actions = False
        try:
            self.player = None if settings.path is None else Player(settings, self.port)
        except BaseException:
            self._server.close()
            raise

    def open(self) -> None:
        """Wait for the player, check its protocol's version, and complete the handshake."""
        greeting = self._receive(self._never_connected).output.greeting
        version = _parse_version(greeting.version)
        if version[:1] != _parse_version(schema.VERSION)[:1]:
            raise self.error(
                f"The game speaks version {greeting.version[:20] or '(none)'} of ML-Agents' "
                f"protocol, and this trainer speaks {schema.VERSION}. Build the game with a "
                "release of the ML-Agents package from 1.0 to 4.x.",
                can_recover=False,
            )
        self.package = greeting.package
        self.needs_legacy_actions = version < _FIRST_WITH_HYBRID_ACTIONS
        welcome = {
            "seed": self._settings.seed % 2**31,
            "version": schema.VERSION,
            "package": _OUR_PACKAGE,
            "capabilities": _CAPABILITIES,
            "num_areas": self._settings.num_areas,
        }
        self.send(schema.Envelope(input={"welcome": welcome}))
        self._receive(self._never_connected)
        self.is_open = True

    def send(self, message: Any) -> None:
        """Answer the player's waiting call with an `Envelope`."""
        message.header.status = schema.GO_ON
        self._server.answer(message.SerializeToString())

    def receive(self) -> Any:
        """Wait for the player's next `Output` message, and return it."""
        while True:
            message = self._receive(self.no_decision)
            if message.HasField("output") and not message.output.greeting.version:
                self._has_stepped = True
                return message.output
            self._server.refuse()  # One of the two calls of a second player's handshake.

    def no_decision(self) -> UnityError:
        """Return the error for a game in which no agent asked for a decision in time."""
        seconds = f"{self._settings.timeout:g}s"
        if self._has_stepped:
            return self.error(
                f"No agent has asked for a decision in {seconds}: the game hangs, is paused, or "
                "has lost its last agent. If it needs longer, raise --timeout-wait."
            )
        return self.error(
            f"The game connected, but no agent asked for a decision in {seconds}. {_NO_DECISION}."
        )

    def error(self, cause: str, can_recover: bool = True) -> UnityError:
        """Return an error with the end of the player's log.

        With `can_recover`, a build's error is a `PlayerError`: a new player may do better.
        """
        if self.player is None:
            return UnityError(f"{cause} The Editor's Console may say more.")
        return (PlayerError if can_recover else UnityError)(f"{cause}\n{self.player.log_tail()}")

    def hang_up(self) -> None:
        """Ask the player to quit without waiting, so that several can quit at the same time."""
        self._server.hang_up()

    def close(self) -> None:
        """End the player and stop the server. A second call does nothing."""
        if self._is_closed:
            return
        self._is_closed = True
        self.hang_up()
        if self.player is not None:
            # Before the handshake has ended, a player ignores the request to quit.
            if self.is_open:
                may_hang = self._silence > min(_SILENCE_SECONDS, self._settings.timeout / 2)
                self.player.wait(_SILENCE_SECONDS if may_hang else self._settings.timeout)
            self.player.close()
        self._server.close()

    def _receive(self, timeout_error: Callable[[], UnityError]) -> Any:
        """Return the next `Envelope`. `timeout_error` makes the error for a silent player."""
        self._silence = 0.0
        while True:
            start = time.monotonic()
            if (request := self._server.receive(_POLL_SECONDS)) is not None:
                self._silence = 0.0
                break
            # A longer pause is ours, as after Ctrl-Z or a closed lid, and not the player's fault.
            self._silence += min(time.monotonic() - start, 10 * _POLL_SECONDS)
            self.on_wait()
            if ending := self.player and self.player.ending():
                when = "" if self.is_open else " before it connected"
                raise self.error(f"The Unity player {ending}{when}. Its log may say why.")
            if self._silence >= self._settings.timeout:
                raise timeout_error()
        try:
            message = schema.Envelope.FromString(request)
        except DecodeError:
            cause = "The game sent malformed data: a message that is not of ML-Agents' protocol."
            raise self.error(cause) from None
        if message.header.status != schema.GO_ON:
            self.hang_up()  # It blocks until it has an answer.
            if self.player is None:
                raise UnityError("The Unity Editor left Play mode.")
            raise self.error("The Unity player quit: its window was closed, or the game ended.")
        return message

    def _never_connected(self) -> UnityError:
        waited = f"port {self.port} in {self._settings.timeout:g}s"
        if self.player is None:
            return UnityError(
                f"The Unity Editor never connected to {waited}. Press Play once the trainer is "
                "listening, or raise --timeout-wait. To train a build instead, name it with --env. "
                "In Docker or WSL, set env.editor_address."
            )
        return self.error(
            f"The Unity player never connected to {waited}. Check that its first scene has an "
            "agent and needs no click. Without a display, use --no-graphics. If it is slow to "
            "start, raise --timeout-wait."
        )


def _parse_version(text: str) -> tuple[int, ...]:
    parts = text[:20].split(".")
    return tuple(map(int, parts)) if all(part.isdecimal() for part in parts) else ()
