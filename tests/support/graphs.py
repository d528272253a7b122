"""Stand-ins under which a run that asks for a GPU takes the GPU's path on a CPU.

`python -m tests.support.graphs FLAGS` is `harness train --local FLAGS` under them.
"""

import contextlib
import sys
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from envs.cuda import cards
from harness.commands import run_command
from harness.planning import devices
from harness.policy import graphs
from harness.rollout.adapters.meltingpot import MeltingPotKind
from harness.training.rllib import learner
from tests.support.devices import OnCpu

ON_A_GPU = {"resources.gpus": 1, "env.device": "cuda"}


class Recorder(TorchDispatchMode):
    """Stands in for `CudaRecorder`. As there, a capture changes no memory and refuses to wait.

    A replay runs none of the Python that made the operations, and uses the same memory.
    """

    # The one that is capturing, and how many replays all have made.
    capturing = None
    replays = 0
    FORBIDDEN = ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "equal")

    def __init__(self, device=None):
        super().__init__()

    def run(self, work):
        with self:  # Under any mode, torch computes some gradients by other formulas.
            return work()

    def capture(self, work):
        self.work, Recorder.capturing = [], self
        try:
            return self.run(work)
        finally:
            Recorder.capturing = None

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options, name = options or {}, function.overloadpacket.__name__
        # A view needs no work, and new memory keeps what it holds.
        is_free = function.is_view or torch.Tag.inplace_view in function.tags or "empty" in name
        if Recorder.capturing is not self or (is_free and name != "lift_fresh"):
            return function(*arguments, **options)
        has_mask = name in ("index", "index_put_") and any(
            each is not None and each.dtype == torch.bool for each in arguments[1]
        )
        if name in self.FORBIDDEN or has_mask:
            raise RuntimeError(f"{name} cannot be captured")
        if function._schema.is_mutable:
            self.work.append((function, arguments, options, None))
            return options.get("out", arguments[0]) if function._schema.returns else None
        result = function(*arguments, **options)
        self.work.append((function, arguments, options, result))
        return result

    @torch.no_grad()
    def replay(self):
        Recorder.replays += 1
        for function, arguments, options, result in self.work:
            found = function(*arguments, **options)
            for old, new in zip(tree_leaves(result), tree_leaves(found), strict=False):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)


class Launcher(OnCpu):
    """Runs the engine's bodies on the CPU, or adds them to the capture."""

    def __call__(self, *arguments):
        if Recorder.capturing:
            Recorder.capturing.work.append((super().__call__, arguments, {}, None))
        else:
            super().__call__(*arguments)


@contextlib.contextmanager
def recording():
    """Within the block, `Graphed` captures on a CPU."""
    # oneDNN's LSTM is one operation, whose results depend on whether gradients are enabled.
    with (
        mock.patch.dict(graphs.RECORDERS, cpu=Recorder),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
    ):
        yield


@contextlib.contextmanager
def cpu_as_gpu():
    """Within the block, the GPU of a local run is the CPU."""

    def make_games(kind, count, device):
        return Launcher().games(kind._substrate(), count, stacks=2**14)

    with (
        mock.patch.object(devices, "GPU", "cpu"),
        mock.patch.object(cards, "problem_for_torch", lambda: None),
        mock.patch.object(learner, "require_cuda", lambda: None),
        mock.patch.object(MeltingPotKind, "make_device_games", make_games),
    ):
        yield


if __name__ == "__main__":
    with cpu_as_gpu(), recording():
        run_command("train", ["--local", *sys.argv[1:]])
