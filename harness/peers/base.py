"""The calls by which the workers of a run exchange gradients, counts and small objects."""

from typing import TypeVar

from torch import Tensor

from harness.errors import RunError

T = TypeVar("T")


class PeerLostError(Exception):
    """Another worker has died, or has kept this one waiting for too long."""


class Peers:
    """One worker's view of all the workers of a run. This class itself serves a lone worker.

    All workers make the same calls in the same order, each from one thread at a time. A call may
    raise `PeerLostError`, and all later ones then do so too.
    """

    rank = 0
    count = 1

    def sum(self, tensor: Tensor) -> None:
        """Replace `tensor` by its sum over the workers. All of them get the same bits."""

    def average(self, tensor: Tensor) -> None:
        """Replace `tensor` by its mean over the workers. All of them get the same bits."""
        if self.count > 1:
            self.sum(tensor)
            tensor.detach().div_(self.count)

    def gather(self, value: T) -> list[T]:
        """Return all workers' values in order of rank. Only rank 0 gets them; others get []."""
        return [value]

    def all_gather(self, value: T) -> list[T]:
        """Return all workers' values in order of rank."""
        return [value]

    def broadcast(self, value: T) -> T:
        """Return the value that rank 0 gives."""
        return value

    def close(self) -> None:
        """Leave the group. Whoever waits for this worker gets `PeerLostError` at once."""


def out_of_step() -> RunError:
    """Return the error for workers that have made different calls."""
    return RunError(
        "The workers are out of step: they exchange different things at the same point. An "
        "algorithm must take the same gradient steps, with the same layers, on every worker. "
        "Mend it, or train with resources.learners: 1."
    )
