"""A script that runs a player, and kills it when standard input closes as the trainer ends.

A player that never connected plays on alone, and a trainer that is killed outright can end nothing.
The script prints the player's process id, and later its exit status.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading

_SET_PARENT_DEATH_SIGNAL = 1


def end_family(pid: int) -> None:
    """Kill a player and its descendants. A build may be a script that starts the real program."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True)
            os.kill(pid, signal.SIGTERM)  # In case that program is restricted, or lacks /T.
        else:
            os.killpg(pid, signal.SIGKILL)


def _die_with_the_guard() -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, 9, 0, 0, 0)


def _say(line: object) -> None:
    with contextlib.suppress(OSError):  # The trainer may be gone.
        os.write(1, f"{line}\n".encode(errors="replace"))


def _end_when_orphaned(pid: int) -> None:
    os.read(0, 1)
    end_family(pid)


def main(command: list[str]) -> None:
    """Run the command until it exits or the trainer ends."""
    try:
        player = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            start_new_session=True,
            preexec_fn=_die_with_the_guard if sys.platform == "linux" else None,
        )
    except OSError as error:
        _say(error.strerror or error)
        return
    _say(player.pid)
    signal.signal(signal.SIGTERM, lambda *_: end_family(player.pid))
    threading.Thread(target=_end_when_orphaned, args=[player.pid], daemon=True).start()
    _say(player.wait())
    if sys.platform != "win32":  # There, its id could already be another's.
        end_family(player.pid)


if __name__ == "__main__":
    main(sys.argv[1:])
