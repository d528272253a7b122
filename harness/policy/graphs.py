"""Replays work on tensors as a CUDA graph, once that has given the same bits as the work itself."""

import contextlib
import gc
import io
import pickle
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from envs.errors import describe_exception

# Tensors and plain values, by name.
Results = dict[Any, Any]
Work = Callable[[], Results]
# Returns objects as they are now.
State = Callable[[], object]

_own = threading.local()


class CudaRecorder:
    """Runs and captures work on this thread's own stream, as the default cannot be captured."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graph: torch.cuda.CUDAGraph | None = None

    def run(self, work: Work) -> Results:
        """Do the work after all that the device has been given, and before all that follows."""
        streams = vars(_own)
        if (name := str(self._device)) not in streams:
            streams[name] = torch.cuda.Stream(self._device)
        usual = torch.cuda.current_stream(self._device)
        streams[name].wait_stream(usual)
        try:
            with torch.cuda.stream(streams[name]):
                return work()
        finally:
            usual.wait_stream(streams[name])

    def capture(self, work: Work) -> Results:
        """Record the work without doing it, and return the results that `replay` will fill."""
        graph = torch.cuda.CUDAGraph()

        def record() -> Results:
            # The last graph is never replayed again, so this one takes over its memory.
            pool = self._graph.pool() if self._graph else None
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                return work()
            finally:
                graph.capture_end()

        with _capturing():
            results = self.run(record)
        self._graph = graph
        return results

    def replay(self) -> None:
        """Do the work that was captured last."""
        assert self._graph is not None
        with torch.cuda.device(self._device):
            self._graph.replay()


@contextlib.contextmanager
def _capturing() -> Iterator[None]:
    """Keep a capture apart from every other graph.

    Freeing a graph within a capture spoils that capture, so no garbage is collected. It also frees
    the workspace that cuBLAS has for its stream, which other graphs would go on writing to. With no
    workspace at hand, a capture makes one in its own memory. torch's compiler does the same.
    """
    forget_workspaces = torch._C._cuda_clearCublasWorkspaces  # noqa: SLF001
    collects = gc.isenabled()
    gc.disable()
    forget_workspaces()
    try:
        yield
    finally:
        forget_workspaces()
        if collects:
            gc.enable()


# By the type of a device. On any other, work is always done eagerly.
RECORDERS: dict[str, Callable[[torch.device], Any]] = {"cuda": CudaRecorder}


class Graphed:
    """Does the same work again and again, on tensors that stay where they are.

    The first call does the work, and then captures it. The next call, which has other inputs, does
    both and compares them. Later calls only replay. If capturing fails or a bit differs, it adds a
    sentence to `notes`, and does the work eagerly from then on.

    A replay runs no Python, and no check can find all that Python keeps. So users' code is given to
    a graph only if they have vouched for it. Work that `is_users` is still first done twice, and is
    captured only if the second time has changed no Python object within reach and drawn no random
    number. It is also compared after each `renew`.
    """

    def __init__(
        self, name: str, device: torch.device, notes: list[str], is_allowed: bool, is_users: bool
    ) -> None:
        self._name, self._device, self._notes, self._is_users = name, device, notes, is_users
        kind = RECORDERS.get(device.type) if is_allowed else None
        self._recorder = kind(device) if kind else None
        self._is_checked = False
        self.is_capturing = False
        self.renew()

    @property
    def is_on(self) -> bool:
        """Whether it captures at all."""
        return self._recorder is not None

    def renew(self) -> None:
        """Capture anew, because the work has other constants, shapes or addresses from here on."""
        self._results: Results | None = None
        self._survey: _Survey | None = None
        self._is_checked &= not self._is_users

    def compare_again(self) -> None:
        """Let the next call that would only replay also do the work, and compare."""
        self._is_checked = False

    def give_up(self, reason: str) -> None:
        """Do the work eagerly from here on, and say why."""
        if self._recorder is not None:
            self._notes.append(f"{self._name} runs without a CUDA graph, because {reason}.")
        self._recorder = self._results = self._survey = None

    def __call__(self, work: Work, state: State, scratch: Sequence[Tensor] = ()) -> Results:
        """Return the work's results, whose tensors the next call may overwrite.

        All that the work changes must be reachable from `state`, or be in `scratch`. That is for
        tensors which two correct runs may leave different.
        """
        if (recorder := self._recorder) is None:
            return work()
        if self._results is None:
            results: Results = recorder.run(work)
            if self.is_on and (not self._is_users or self._has_settled(state)):
                self._capture(recorder, work)
            return results
        if not self._is_checked:
            return self._compare(recorder, work, state, scratch)
        recorder.replay()
        return self._results

    def _has_settled(self, state: State) -> bool:
        earlier, self._survey = self._survey, self._surveyed(state)
        if earlier and self._survey and earlier.text != self._survey.text:
            self.give_up("it changes Python objects or draws random numbers")
        return self.is_on and earlier is not None

    def _surveyed(self, state: State) -> "_Survey | None":
        try:
            return _Survey(state(), self._device)
        except Exception as error:
            self.give_up(f"looking into its objects raised {describe_exception(error)}")
            return None

    def _capture(self, recorder: Any, work: Work) -> None:
        self.is_capturing = True
        try:
            self._results = recorder.capture(work)
        except Exception as error:
            # Ending a capture that has failed raises too, and says less.
            cause = describe_exception(error.__context__ or error).partition("\n")[0]
            self.give_up(f"capturing it raised {cause.rstrip('.')}")
        finally:
            self.is_capturing = False

    def _compare(
        self, recorder: Any, work: Work, state: State, scratch: Sequence[Tensor]
    ) -> Results:
        """Replay, undo that, and do the work eagerly. Only the eager run has any effect."""
        if (survey := self._surveyed(state)) is None:
            return work()
        assert self._results is not None
        compared = [each.detach() for each in survey.tensors]
        before = [each.clone() for each in (*compared, *scratch)]
        recorder.replay()
        replayed = copied(self._results | dict(enumerate(compared)))
        for each, earlier in zip((*compared, *scratch), before, strict=True):
            if not _is_same(each, earlier):
                each.copy_(earlier)
        del before
        results: Results = recorder.run(work)
        expected = results | dict(enumerate(compared))
        self._is_checked = replayed.keys() == expected.keys() and all(
            _is_same(replayed[name], each) for name, each in expected.items()
        )
        if not self._is_checked:
            self.give_up("its replay gave other numbers than the work itself")
        return results


def copied(results: Results) -> Results:
    """Return results that no later call overwrites."""
    return {n: each.clone() if isinstance(each, Tensor) else each for n, each in results.items()}


class _Survey(pickle.Pickler):
    """The `tensors` that some objects hold, and a `text` that changes when anything else does."""

    def __init__(self, state: object, device: torch.device) -> None:
        super().__init__(file := io.BytesIO())
        # These are kept alive, so that no later object has the id of one.
        self._seen: dict[int, object] = {}
        generators = [torch.get_rng_state()]
        generators += [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
        draws = random.getstate(), np.random.get_state(), [bytes(g.numpy()) for g in generators]
        self.dump((state, draws))
        self.text = file.getvalue()
        self.tensors = [each for each in self._seen.values() if isinstance(each, Tensor)]

    def persistent_id(self, value: object) -> object:
        if isinstance(value, torch.Generator):
            return bytes(value.get_state().numpy())
        is_code = isinstance(value, ModuleType) or (callable(value) and hasattr(value, "__name__"))
        if isinstance(value, Tensor) or (is_code and not isinstance(value, nn.Module)):
            self._seen[id(value)] = value
            return id(value) if isinstance(value, Tensor) else getattr(value, "__name__", "")
        return None


def _is_same(first: Any, second: Any) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return type(first) is type(second) and bool(first == second)
    if first.is_floating_point() and (first.shape, first.dtype) == (second.shape, second.dtype):
        return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
    return torch.equal(first, second)
