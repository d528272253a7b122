"""The gRPC server that a player calls. Each call is held open until the trainer answers it."""

import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, cast

import grpc

from envs.unity import schema
from envs.unity.errors import UnityError
from envs.unity.settings import LOOPBACK

_OPTIONS = [
    # With port sharing, two trainers could receive each other's players.
    ("grpc.so_reuseport", 0),
    # A few cameras pass the default of 4 MiB.
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
]
_HANG_UP = schema.Envelope(header={"status": schema.HANG_UP}).SerializeToString()
_LAST_ANSWER_SECONDS = 1.0


class Server:
    """A server for one player."""

    def __init__(self, port: int, address: str = LOOPBACK) -> None:
        """Start listening. With port 0, the system picks a free one."""
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._is_hanging_up = False
        self._worker = _Worker()
        method: Any = grpc.unary_unary_rpc_method_handler(self._hold)
        service = grpc.method_handlers_generic_handler(schema.SERVICE, {schema.METHOD: method})
        self._server = grpc.server(cast(Any, self._worker), [service], options=_OPTIONS)
        try:
            host = f"[{address}]" if ":" in address else address
            self.port = self._server.add_insecure_port(f"{host}:{port}")
        except RuntimeError:
            other = "" if address == LOOPBACK else f" Check also that {address} is this machine's."
            raise UnityError(
                f"Cannot listen on port {port}. Another trainer may be using it: stop that one, "
                f"or choose another port.{other}"
            ) from None
        self._worker.start()
        self._server.start()

    def receive(self, seconds: float) -> bytes | None:
        """Return the next request, or None after `seconds`. It must be answered before the next."""
        with contextlib.suppress(queue.Empty):
            return self._requests.get(timeout=seconds)
        return None

    def answer(self, message: bytes) -> None:
        """Answer the waiting call."""
        self._answers.put(message)

    def refuse(self) -> None:
        """Answer the waiting call by telling its caller to quit."""
        self.answer(_HANG_UP)

    def hang_up(self) -> None:
        """Tell the caller to quit, now or at its next call."""
        self._is_hanging_up = True
        self.refuse()

    def close(self) -> None:
        """Hang up, and stop the server."""
        self.hang_up()
        self._server.stop(_LAST_ANSWER_SECONDS).wait(2 * _LAST_ANSWER_SECONDS)
        self._worker.jobs.put(None)

    def _hold(self, request: bytes, context: object) -> bytes:
        if self._is_hanging_up:
            return _HANG_UP
        self._requests.put(request)
        return self._answers.get()


class _Worker(threading.Thread):
    """A daemon thread in place of gRPC's pool, whose held call would keep Python from exiting."""

    def __init__(self) -> None:
        super().__init__(name="unity-server", daemon=True)
        self.jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Queue a call, as `Executor.submit` does."""
        future: Future[Any] = Future()
        self.jobs.put((future, function, arguments))
        return future

    def run(self) -> None:
        for future, function, arguments in iter(self.jobs.get, None):
            future.set_result(function(*arguments))
