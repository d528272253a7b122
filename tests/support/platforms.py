"""Marks for tests that cannot run everywhere."""

import os
import sys

import pytest

IS_WINDOWS = sys.platform == "win32"
not_under_wine = pytest.mark.skipif(
    IS_WINDOWS and "WINEPREFIX" in os.environ, reason="Wine lists no process's sockets"
)


def not_on_windows(reason):
    """Return a mark that skips a test on Windows."""
    return pytest.mark.skipif(IS_WINDOWS, reason=reason)
