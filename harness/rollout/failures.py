"""Turns an exception into the `failure` of a worker's reply."""

import traceback

from envs.errors import describe_exception
from harness.errors import HarnessError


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
    return f"{activity} raised {describe_exception(error)}."
