"""Ends every process of a private Ray, also when the run that started it was killed outright.

Run as a script, it waits until its standard input closes, which is when that run's process ends.
"""

import contextlib
import os
import shutil
import sys
import threading
from collections.abc import Iterable

import psutil

# Ray's processes, and whatever they start, inherit this variable. Its value is that Ray's folder.
MARK = "HARNESS_RAY_FOLDER"


def marked_processes(folder: str) -> set[psutil.Process]:
    """Return the processes whose `MARK` is `folder`, and their children.

    The children are needed since Ray's agents overwrite their variables with a title.
    """
    found = set()
    for process in psutil.process_iter():
        # On macOS, psutil raises SystemError now and then for another user's process.
        with contextlib.suppress(psutil.Error, OSError, SystemError):
            if process.pid != os.getpid() and process.environ().get(MARK) == folder:
                found |= {process, *process.children()}
    return found


def kill_all(folder: str, known: Iterable[psutil.Process] = ()) -> set[psutil.Process]:
    """Kill the marked and the `known` processes, remove `folder`, and return those processes.

    It looks again until none is left, since one may be starting another.
    """
    killed: set[psutil.Process] = set()
    while found := (marked_processes(folder) | set(known)) - killed:
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        killed |= found
    shutil.rmtree(folder, ignore_errors=True)
    return killed


def _kill_all_when_orphaned(folder: str) -> None:
    waiting = threading.Thread(target=sys.stdin.read)
    waiting.start()
    # The agents start with Ray, and can be recognised only while their parent lives.
    known: set[psutil.Process] = set()
    for pause in [0.5] * 12 + [2] * 15:
        waiting.join(pause)
        if waiting.is_alive():
            known |= marked_processes(folder)
    waiting.join()
    kill_all(folder, known)


if __name__ == "__main__":
    _kill_all_when_orphaned(sys.argv[1])
