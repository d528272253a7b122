import math
import os
import types

import pytest

import harness
from harness.runs import launch
from harness.runs.output import provenance, writer
from tests.harness.runs.fake_training import FakeClock, FakeSupervisor, wage_of
from tests.support import QUICK


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    """A function like `train`, whose run has `FakeTrainer`s in the place of real ones.

    It returns the result however the run ends. `returns` goes to the trainers, and `updates` to
    the `FakeSupervisor`, which afterwards is `simulate.supervisor`.
    """
    clock = FakeClock()

    def simulate(overrides=None, spec=QUICK, returns=wage_of, updates=math.inf, **options):
        supervisor = simulate.supervisor = FakeSupervisor(clock, returns, updates)

        def supervise(queue, *_):
            return types.SimpleNamespace(run=lambda: supervisor.run(queue))

        options = {"results_dir": tmp_path, "local": True, **options}
        with monkeypatch.context() as patch:
            patch.setattr(launch, "Supervisor", supervise)
            patch.setattr(writer, "time", clock)
            # These three would take most of a simulated run's time.
            patch.setattr(os, "fsync", lambda descriptor: None)
            patch.setattr(provenance, "_commit_of", lambda folder: None)
            patch.setattr(provenance, "_versions", dict)
            try:
                return harness.run(spec, overrides=overrides, **options)
            except harness.RunError as error:
                return error.result

    return simulate
