"""Turns an exception into the `failure` of a worker's reply."""

import contextlib
import traceback
from collections.abc import Iterator

from harness.errors import HarnessError, RunError, StopRequestedError, describe_failure


def report_failure(
    error: Exception, activity: str, explained: tuple[type[Exception], ...] = ()
) -> str:
    """Print the traceback for the worker's log, and return the sentence that the user is shown.

    A `HarnessError`, or an error of one of the `explained` types, already gives cause and remedy.
    Any other is reported as raised by `activity`, such as "Acting".
    """
    traceback.print_exception(error)
    if isinstance(error, (HarnessError, *explained)):
        return str(error)
    return describe_failure(activity, error)


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Turn any failure of acting in the block into a `RunError` that the user can read."""
    try:
        yield
    except StopRequestedError:
        raise
    except Exception as error:
        raise RunError(report_failure(error, "Acting")) from None
