"""Keeps the matrix library to one thread for each call, since our own threads share the cores."""

import contextlib
import importlib

from threadpoolctl import threadpool_limits

_limits = contextlib.ExitStack()


def use_one_thread() -> None:
    """Limit this process's BLAS libraries, until `restore_threads`."""
    importlib.import_module("scipy.linalg.cython_blas")  # Numba multiplies with this one.
    _limits.enter_context(threadpool_limits(1, "blas"))


def restore_threads() -> None:
    """Give the libraries back the threads that they had."""
    _limits.close()
