"""Sockets and shared memory between the workers of one machine.

Neither has a name in a file system once the workers have met, so a kill leaves nothing behind.
"""

import contextlib
import hmac
import mmap
import os
import selectors
import socket
import struct
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

from harness.peers.base import PeerLostError

# What the sender is doing, as a checksum, and one number.
_MESSAGE = struct.Struct("qq")
_TICK_SECONDS = 0.5
_PASSWORD_BYTES = 32


class Links:
    """A leader's sockets to the other workers of its machine, or a follower's to its leader."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._sockets: dict[int, socket.socket] = {}
        self._selector = selectors.DefaultSelector()

    def accept(self, ranks: Sequence[int], secret: bytes, publish: Callable[[Any], None]) -> None:
        """Give `publish` an address, and wait there for these ranks. Strangers are turned away."""
        expected = {_password(secret, rank): rank for rank in ranks}
        with _listener() as listener, selectors.DefaultSelector() as callers:
            listener.listen(socket.SOMAXCONN)
            callers.register(listener, selectors.EVENT_READ)
            publish(listener.getsockname())
            while expected:
                for key in self._ready(callers, list(expected.values())):
                    if key.fileobj is listener:
                        caller = listener.accept()[0]
                        callers.register(caller, selectors.EVENT_READ, caller)
                        continue
                    callers.unregister(key.data)
                    try:
                        self._add(expected.pop(key.data.recv(_PASSWORD_BYTES)), key.data)
                    except (KeyError, OSError):
                        key.data.close()
            for key in callers.get_map().values():
                if key.data:
                    key.data.close()

    def connect(self, leader: int, address: Any, rank: int, secret: bytes) -> None:
        """Call the address that the leader has published."""
        self._add(leader, link := _socket())
        link.connect(address)
        link.sendall(_password(secret, rank))

    def share_memory(self, size: int, secret: bytes, is_leader: bool) -> mmap.mmap:
        """Return `size` bytes that the leader and all its followers see."""
        if sys.platform == "win32":
            return mmap.mmap(-1, size, tagname=_password(secret, -1).hex())
        if is_leader:
            with _nameless_file() as file:
                file.truncate(size)
                for link in self._sockets.values():
                    socket.send_fds(link, [b"m"], [file.fileno()])
                return mmap.mmap(file.fileno(), size)
        ((leader, link),) = self._sockets.items()
        self._ready(self._selector, [leader])
        descriptors = socket.recv_fds(link, 1, 1)[1]
        if not descriptors:
            raise _gone(leader)
        with os.fdopen(descriptors[0], "r+b") as file:
            return mmap.mmap(file.fileno(), size)

    def send(self, ranks: Sequence[int], call: int, number: int) -> None:
        """Send two numbers to each of these ranks. This never waits, as few are ever unread."""
        message = _MESSAGE.pack(call, number)
        for rank in ranks:
            try:
                self._sockets[rank].sendall(message)
            except OSError:
                raise _gone(rank) from None

    def receive(self, ranks: Sequence[int]) -> list[tuple[int, int]]:
        """Sleep until each of these ranks has sent its two numbers, and return them in order."""
        messages: dict[int, Any] = {}
        while len(messages) < len(ranks):
            for key in self._ready(self._selector, (r for r in ranks if r not in messages)):
                try:
                    data = self._sockets[key.data].recv(_MESSAGE.size, socket.MSG_WAITALL)
                    messages[key.data] = _MESSAGE.unpack(data)
                except (OSError, struct.error):
                    raise _gone(key.data) from None
        return [messages[rank] for rank in ranks]

    def close(self) -> None:
        """Close all sockets, which wakes whoever waits on one."""
        self._selector.close()
        for link in self._sockets.values():
            link.close()

    def _add(self, rank: int, link: socket.socket) -> None:
        link.setblocking(True)  # A user's code may have set a default timeout.
        self._sockets[rank] = link
        self._selector.register(link, selectors.EVENT_READ, rank)

    def _ready(
        self, selector: selectors.BaseSelector, awaited: Iterable[int]
    ) -> list[selectors.SelectorKey]:
        # Counting ticks leaves out the time for which the whole run was suspended, as by Ctrl-Z.
        waited = 0.0
        while not (events := selector.select(min(_TICK_SECONDS, self._timeout))):
            waited += _TICK_SECONDS
            if waited >= self._timeout:
                raise PeerLostError(
                    f"Worker {next(iter(awaited))} has not answered for {self._timeout:g} seconds."
                )
        return [key for key, _ in events]


def _gone(rank: int) -> PeerLostError:
    return PeerLostError(f"Worker {rank} has died or has left the others.")


def _password(secret: bytes, rank: int) -> bytes:
    return hmac.digest(secret, f"worker {rank}".encode(), "sha256")


def _nameless_file() -> IO[bytes]:
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        # This takes no room in /dev/shm, which Docker keeps small.
        return os.fdopen(os.memfd_create("peers"), "r+b")
    return tempfile.TemporaryFile()


def _socket() -> socket.socket:
    if sys.platform == "win32":
        link = socket.socket(socket.AF_INET)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Accepted ones inherit it.
    else:
        link = socket.socket(socket.AF_UNIX)
    return link


@contextlib.contextmanager
def _listener() -> Iterator[socket.socket]:
    """Yield a socket that is bound to a new address, which only this machine can reach."""
    with _socket() as listener, contextlib.ExitStack() as stack:
        if sys.platform == "win32":
            listener.bind(("127.0.0.1", 0))
        elif sys.platform == "linux":
            listener.bind("")  # The kernel picks an abstract name, which is no file.
        else:
            # A socket's path has at most 103 bytes, so TMPDIR may be too long.
            listener.bind(f"{stack.enter_context(tempfile.TemporaryDirectory(dir='/tmp'))}/peers")
        yield listener
