"""Collectives between machines, through gloo. One worker of each machine takes part."""

import functools
import os
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from harness.peers.base import PeerLostError


class Leaders:
    """The leaders of `count` machines. This one has that `index`, and listens at `host`."""

    def __init__(
        self, store: distributed.Store, index: int, count: int, host: str, timeout: float
    ) -> None:
        self._index, self._count, self._timeout = index, count, timeout
        if count > 1:
            gloo: Any = distributed.ProcessGroupGloo
            options = gloo._Options()
            # By itself, gloo listens where the host's name points, which often is loopback.
            interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
            where = {"interface": interface} if interface else {"hostname": host}
            options._devices = [gloo.create_device(**where, lazy_init=False)]
            options._timeout = timedelta(seconds=timeout)
            self._gloo = gloo(distributed.PrefixStore("leaders", store), index, count, options)

    def sum(self, flat: Tensor) -> None:
        """Add up a vector in place. Each machine adds one slice, in the order of the machines.

        Each sends less than twice the vector's bytes. So does gloo's own ring, but in 2 (n - 1)
        steps that wait for each other, where this has two.
        """
        if self._count == 1:
            return
        slices = functional.pad(flat, (0, -len(flat) % self._count)).view(self._count, -1)
        received = torch.empty_like(slices)
        self._run("alltoall_base", received, slices, [], [])
        slices.copy_(functools.reduce(torch.add, received))
        self._run("alltoall_base", received, slices, [], [])
        flat.copy_(received.view(-1)[: len(flat)])

    def gather(self, data: bytes) -> list[bytes]:
        """Return all machines' bytes to the first, and [] to the others."""
        if self._index:
            self._carry(data, "send", 0, 0)
            return []
        return [data, *(self._carry(None, "recv", index, 0) for index in range(1, self._count))]

    def broadcast(self, data: bytes) -> bytes:
        """Return the first machine's bytes."""
        if self._count == 1:
            return data
        return self._carry(None if self._index else data, "broadcast")

    def close(self) -> None:
        """Close the connections, which wakes whoever waits on one."""
        vars(self).pop("_gloo", None)

    def _carry(self, data: bytes | None, operation: str, *arguments: int) -> bytes:
        """Send `data` with its length ahead of it. With None, receive both and return the bytes."""
        size = torch.tensor([len(data or b"")])
        self._run(operation, [size], *arguments)
        buffer = bytearray(data or int(size))
        self._run(operation, [torch.frombuffer(buffer, dtype=torch.uint8)], *arguments)
        return bytes(buffer)

    def _run(self, operation: str, *arguments: object) -> None:
        try:
            getattr(self._gloo, operation)(*arguments).wait()
            return
        except RuntimeError as error:
            silence = f"has not answered for {self._timeout:g} seconds"
            problem = silence if "Timed out" in str(error) else "has died or has left the others"
        # Raised out here, it keeps no traceback alive that holds gloo's connections open.
        raise PeerLostError(f"A worker on another machine {problem}.")
