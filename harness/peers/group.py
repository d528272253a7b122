"""Several workers: each exchange runs within each machine, and once between the machines."""

import contextlib
import hmac
import pickle
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from harness.errors import RunError
from harness.peers.base import PeerLostError, Peers
from harness.peers.leaders import Leaders
from harness.peers.links import Links
from harness.peers.machine import Machine, memory_bytes
from harness.peers.turns import take_long_turns

T = TypeVar("T")


def join(secret: bytes, host: str, timeout: float) -> Peers:
    """Meet the other members of torch's default process group. The arguments are `Group`'s."""
    world = distributed.group.WORLD
    if world is None or world.size() == 1:
        return Peers()
    take_long_turns()
    return Group(world.get_group_store(), world.rank(), world.size(), secret, host, timeout)


class Group(Peers):
    """One of `count` workers, which all make this object at the same time.

    A sum runs over each machine's workers in order of rank, and then over the machines. So its last
    bits depend on which workers share a machine, and on nothing else. GPUs use NCCL's order.

    Args:
        store: Where they meet. Others may be able to read it and write to it.
        secret: Random bytes that only these workers know, new for each group.
        host: This machine's IP address. Workers with the same one share memory.
        timeout: The seconds for which one worker may keep another waiting.
    """

    def __init__(
        self,
        store: distributed.Store,
        rank: int,
        count: int,
        secret: bytes,
        host: str,
        timeout: float,
    ) -> None:
        self.rank, self.count = rank, count
        self._secret, self._timeout = secret, timeout
        self._store = distributed.PrefixStore(self._sign(b"store").hex()[:16], store)
        self._store.set_timeout(timedelta(seconds=timeout))
        self._loss = ""
        self._nccl: Any = None
        self._has_seen_gpu = False
        self._links = Links(timeout)
        self._leaders = Leaders(self._store, 0, 1, host, timeout)
        with self._exchanging():
            try:
                self._meet(host)
            except (RuntimeError, ConnectionError, FileNotFoundError) as error:
                raise PeerLostError(f"The workers could not meet: {error}") from None

    def _meet(self, host: str) -> None:
        store, links = self._store, self._links
        store.set(f"host {self.rank}", host)
        machines: dict[bytes, list[int]] = {}
        for rank, its in enumerate(store.multi_get([f"host {r}" for r in range(self.count)])):
            machines.setdefault(its, []).append(rank)
        self._ranks = ranks = machines[host.encode()]
        key, leads = f"leader {ranks[0]}", self.rank == ranks[0]
        if leads:
            links.accept(ranks[1:], self._secret, lambda at: store.set(key, self._seal(at).hex()))
        else:
            address = self._unseal(bytes.fromhex(store.get(key).decode()))
            links.connect(ranks[0], address, self.rank, self._secret)
        memory = links.share_memory(memory_bytes(len(ranks)), self._sign(key.encode()), leads)
        self._machine = Machine(ranks, self.rank, links, memory)
        if leads:
            index = list(machines).index(host.encode())
            self._leaders = Leaders(store, index, len(machines), host, self._timeout)
        # The store may live in a worker, which must not leave while another still reads it.
        self._wait_for_all()

    def sum(self, tensor: Tensor) -> None:
        if not tensor.numel():
            return
        with self._exchanging():
            flat = tensor.detach().contiguous().view(-1)
            if flat.is_cuda and not self._has_seen_gpu:
                self._has_seen_gpu, self._nccl = True, self._join_nccl()
            if flat.is_cuda and self._nccl is not None:
                # NCCL does not notice a dead peer. Neither line waits for the GPU.
                self._wait_for_all()
                self._nccl.allreduce([flat]).wait()
            elif self.count == len(self._ranks) == 2:
                self._machine.sum_of_pair(flat)
            else:
                self._machine.sum(flat, self._leaders.sum)
            if not tensor.is_contiguous():
                tensor.detach().copy_(flat.view_as(tensor))

    def gather(self, value: T) -> list[T]:
        with self._exchanging():
            return [pickle.loads(each) for each in self._gather(value)]

    def all_gather(self, value: T) -> list[T]:
        return [pickle.loads(each) for each in self.broadcast(self._gather(value))]

    def broadcast(self, value: T) -> T:
        with self._exchanging():
            data = self._leaders.broadcast(self._seal(value) if self.rank == 0 else b"")
            return self._unseal(self._machine.broadcast(data))

    def close(self) -> None:
        self._loss = self._loss or "This worker has left the others."
        self._links.close()
        self._leaders.close()
        nccl, self._nccl = self._nccl, None
        if nccl is not None:
            nccl.abort()

    def _gather(self, value: object) -> list[bytes]:
        """Return all workers' pickled values to rank 0, and [] to the others."""
        with self._exchanging():
            here = self._machine.gather(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
            by_rank = dict(zip(self._ranks, here, strict=False))
            for sealed in self._leaders.gather(self._seal(by_rank) if self.rank else b"")[1:]:
                by_rank |= self._unseal(sealed)
            return [] if self.rank else [by_rank[rank] for rank in range(self.count)]

    def _wait_for_all(self) -> None:
        self._machine.sum(torch.zeros(1), self._leaders.sum)

    def _join_nccl(self) -> Any:
        """Return NCCL's group, or None on Windows and for workers that share a GPU."""
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
        if len(set(self.all_gather(str(gpu)))) < self.count or not distributed.is_nccl_available():
            return None
        store = distributed.PrefixStore("nccl", self._store)
        nccl: Any = distributed.ProcessGroupNCCL  # torch's annotations lack this constructor.
        return nccl(store, self.rank, self.count, timedelta(seconds=self._timeout))

    @contextlib.contextmanager
    def _exchanging(self) -> Iterator[None]:
        """Leave the group if the block fails, so that the others are not left waiting."""
        if self._loss:
            raise PeerLostError(self._loss)
        try:
            yield
        except BaseException as error:
            self._loss = str(error) if isinstance(error, PeerLostError) else ""
            self.close()
            raise

    def _seal(self, value: object) -> bytes:
        """Pickle and sign a value. Neither the store nor gloo asks who is calling."""
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        return self._sign(data) + data

    def _unseal(self, sealed: bytes) -> Any:
        signature, data = sealed[:32], memoryview(sealed)[32:]
        if not hmac.compare_digest(signature, self._sign(data)):
            raise RunError(
                "A worker got a message that no worker of this run has signed. Keep the "
                "cluster's ports closed to others."
            )
        return pickle.loads(data)

    def _sign(self, data: bytes | memoryview) -> bytes:
        return hmac.digest(self._secret, data, "sha256")
