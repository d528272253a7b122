"""When a signal becomes an exception."""

import argparse
import contextlib
import importlib
import signal
import sys
import time

import pytest

from harness.commands import COMMANDS
from harness.console import signals
from harness.console.signals import Interrupted, Interrupts

MODULE = """
import signal, time

for _ in range({presses}):
    signal.raise_signal(signal.SIGINT)
    time.sleep(0.3)
"""


@pytest.mark.parametrize(
    ("presses", "patience", "is_imported"), [(1, 60, True), (2, 60, False), (1, 0, False)]
)
def test_a_signal_waits_for_an_import_unless_it_is_repeated_or_overdue(
    tmp_path, monkeypatch, presses, patience, is_imported
):
    (tmp_path / "slow_library.py").write_text(MODULE.format(presses=presses))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(signals, "_IMPORT_SECONDS", patience)

    def import_and_work():
        with Interrupts(owns_process=False):
            importlib.import_module("slow_library")
            time.sleep(30)

    with pytest.raises(Interrupted) as interrupt:
        import_and_work()
    assert interrupt.value.number == signal.SIGINT
    assert bool(sys.modules.pop("slow_library", None)) == is_imported


def test_work_that_defers_signals_does_not_begin_after_one_was_swallowed():
    with Interrupts(owns_process=False) as interrupts:
        with contextlib.suppress(Interrupted):
            signal.raise_signal(signal.SIGTERM)
        with pytest.raises(Interrupted, match="SIGTERM"), interrupts.deferred():
            pass


@pytest.mark.parametrize("name", COMMANDS)
def test_any_command_ends_as_interrupted_when_a_library_wraps_ctrl_c(cli, monkeypatch, name):
    def parse(*_, **__):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt as interrupt:
            raise RuntimeError("A library's own error.") from interrupt

    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", parse)
    status, _, err = cli(name)
    assert status == 130
    assert err.startswith("Interrupted")
