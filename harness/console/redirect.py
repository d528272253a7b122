"""Sends what Ray, Lua and libraries print in this process to a log file."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from harness.redaction import redact_message
from harness.store.storage import writing


class _LogFile:
    """A text stream that never raises.

    Libraries' log handlers may keep it, and print to it after the run or on a full disk.
    """

    encoding = "utf-8"

    def __init__(self, descriptor: int) -> None:
        self.descriptor: int | None = descriptor

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            os.write(self.fileno(), redact_message(text).encode(errors="backslashreplace"))
        return len(text)

    def fileno(self) -> int:
        return 2 if self.descriptor is None else self.descriptor

    def flush(self) -> None:
        pass

    def close(self) -> None:
        """Do nothing. Some handlers close their stream as Python exits."""

    def isatty(self) -> bool:
        return False


@contextlib.contextmanager
def output_to(path: Path, python_stdout: TextIO | None) -> Iterator[None]:
    """Append this process's standard output and error to the file `path`, native code's too.

    `print` goes to `python_stdout` if there is one, so that a debugger can be used.
    """
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    log = _LogFile(descriptor)
    streams = sys.stdout, sys.stderr
    for stream in streams:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    originals = {target: os.dup(target) for target in (1, 2)}
    try:
        for target in originals:
            os.dup2(descriptor, target)
        sys.stdout, sys.stderr = python_stdout or log, log
        yield
    finally:
        sys.stdout, sys.stderr = streams
        for target, original in originals.items():
            os.dup2(original, target)
            os.close(original)
        log.descriptor = None
        os.close(descriptor)
