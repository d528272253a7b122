"""A hang in the main thread is interrupted, or else the user is told of it."""

import io
import pdb
import time
import types

import pytest

from envs import watchdog


@pytest.fixture
def as_on_windows(monkeypatch):
    watchdog._watchdog.start()
    windows = types.SimpleNamespace(**vars(watchdog.sys) | {"platform": "win32"})
    windows.stderr = io.StringIO()
    monkeypatch.setattr(watchdog, "sys", windows)
    return windows


def test_windows_interrupts_a_loop(as_on_windows):
    with pytest.raises(watchdog.HangError, match=r"\(0\.1s\)"), watchdog.watching(0.1):
        for _ in range(600):
            time.sleep(0.1)


def test_a_call_that_cannot_be_interrupted_is_reported_once(as_on_windows, monkeypatch):
    monkeypatch.setattr(watchdog, "_GRACE_TICKS", 2)
    with pytest.raises(watchdog.HangError), watchdog.watching(0.1):
        time.sleep(3)
    assert as_on_windows.stderr.getvalue().count("cannot be interrupted") == 1


def test_waiting_at_a_debuggers_prompt_is_no_hang():
    class SlowUser:
        def readline(self):
            time.sleep(1.5)
            return "continue\n"

    shown = io.StringIO()
    with watchdog.watching(0.1):
        pdb.Pdb(stdin=SlowUser(), stdout=shown, nosigint=True, readrc=False).set_trace()
        time.sleep(0.6)
    assert shown.getvalue().count("(Pdb)") == 1
    assert "HangError" not in shown.getvalue()
