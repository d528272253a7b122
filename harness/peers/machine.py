"""Collectives among the workers of one machine, through shared memory.

Each worker has a slot, and one more slot holds the result. In a round, each follower fills its
slot, tells the leader and sleeps until the leader answers. So the slots are read only while their
owners wait, and the result is written only while nobody reads it.

A run of two workers adds up without a leader, so that the later of them never sleeps.
"""

import itertools
import mmap
import zlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from harness.peers.base import out_of_step
from harness.peers.links import Links

# Anything larger takes several rounds. Only the pages that are used take memory.
SLOT_BYTES = 4 << 20
# Waking another worker to help takes about as long as adding up this much.
_BYTES_FOR_EACH_ADDER = 1 << 20
# Each of a pair takes turns between two further slots, as the other may still be reading the last.
_SLOTS_OF_A_PAIR = 4


def memory_bytes(workers: int) -> int:
    """Return the size of the memory that so many workers of a machine share."""
    return (workers + _SLOTS_OF_A_PAIR + 1) * SLOT_BYTES


class Machine:
    """The workers with these `ranks`, of which the first leads. `memory` has all their slots."""

    def __init__(self, ranks: Sequence[int], rank: int, links: Links, memory: mmap.mmap) -> None:
        self._ranks, self._links = ranks, links
        self._index = ranks.index(rank)
        whole = memoryview(memory)
        self._slots = [whole[at : at + SLOT_BYTES] for at in range(0, len(whole), SLOT_BYTES)]
        self._call = self._turn = 0

    def sum(self, flat: Tensor, across: Callable[[Tensor], None]) -> None:
        """Add up a vector in place. The leader calls `across` on the machine's sum meanwhile."""
        self._begin(f"sum {flat.dtype} {len(flat)}")
        everyone = len(self._ranks)
        for piece in flat.split(SLOT_BYTES // flat.itemsize):
            self._view(self._index, piece).copy_(piece)
            self._arrive(everyone)
            adders = min(max(everyone * piece.nbytes // _BYTES_FOR_EACH_ADDER, 1), everyone)
            if self._index < adders:
                self._release(adders)
                start, stop = (len(piece) * (self._index + end) // adders for end in (0, 1))
                self._add_up(piece[start:stop], start)
                self._arrive(adders)
            result = self._view(-1, piece)
            if self._index == 0:
                across(result)
            self._release(everyone)
            piece.copy_(result)

    def sum_of_pair(self, flat: Tensor) -> None:
        """Do as `sum`, for a run whose only two workers are on this machine."""
        self._begin(f"sum {flat.dtype} {len(flat)}")
        other, size = [self._ranks[1 - self._index]], SLOT_BYTES // flat.itemsize
        for piece in flat.split(size) if len(flat) > size else [flat]:
            self._turn = 1 - self._turn
            first = 2 + 2 * self._turn
            self._view(first + self._index, piece).copy_(piece)
            self._links.send(other, self._call, 0)
            self._receive(other)
            piece.add_(self._view(first + 1 - self._index, piece).to(piece.device))

    def gather(self, data: bytes) -> list[bytes]:
        """Return all workers' bytes to the leader, and [] to the others."""
        self._begin("gather")
        rounds = []
        for start in itertools.count(0, SLOT_BYTES):
            sizes = self._arrive(len(self._ranks), self._write(self._index, data, start))
            rounds.append([bytes(self._slots[index][:size]) for index, size in enumerate(sizes)])
            if not self._release(len(self._ranks), SLOT_BYTES in sizes):
                break
        return [b"".join(pieces) for pieces in zip(*rounds, strict=True)]

    def broadcast(self, data: bytes) -> bytes:
        """Return the leader's bytes."""
        self._begin("broadcast")
        pieces = []
        for start in itertools.count(0, SLOT_BYTES):
            self._arrive(len(self._ranks))
            size = self._write(-1, data, start) if self._index == 0 else 0
            size = self._release(len(self._ranks), size)
            pieces.append(bytes(self._slots[-1][:size]))
            if size < SLOT_BYTES:
                break
        return b"".join(pieces)

    def _add_up(self, like: Tensor, start: int) -> None:
        """Put the sum of one slice of all slots into the result, adding in order of rank."""
        total = self._view(-1, like, start).copy_(self._view(0, like, start))
        for index in range(1, len(self._ranks)):
            total.add_(self._view(index, like, start))

    def _view(self, slot: int, like: Tensor, start: int = 0) -> Tensor:
        return torch.frombuffer(
            self._slots[slot], dtype=like.dtype, count=like.numel(), offset=start * like.itemsize
        )

    def _write(self, slot: int, data: bytes, start: int) -> int:
        piece = memoryview(data)[start : start + SLOT_BYTES]
        self._slots[slot][: len(piece)] = piece
        return len(piece)

    def _begin(self, call: str) -> None:
        self._call = zlib.crc32(call.encode())

    def _arrive(self, workers: int, number: int = 0) -> list[int]:
        """Let the leader wait for the first `workers`. It gets their numbers; the others get []."""
        if self._index:
            self._links.send(self._ranks[:1], self._call, number)
            return []
        return [number, *self._receive(self._ranks[1:workers])]

    def _release(self, workers: int, number: int = 0) -> int:
        """Let the first `workers` wait for the leader. All of them get its number."""
        if self._index:
            return self._receive(self._ranks[:1])[0]
        self._links.send(self._ranks[1:workers], self._call, number)
        return number

    def _receive(self, ranks: Sequence[int]) -> list[int]:
        messages = self._links.receive(ranks)
        if any(call != self._call for call, _ in messages):
            raise out_of_step()
        return [number for _, number in messages]
