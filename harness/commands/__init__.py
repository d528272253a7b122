"""The commands. Each module has a `main(arguments, interrupts)` that returns the exit status."""

import gc
import importlib
import os
import sys
from typing import NoReturn

from harness import redaction
from harness.console.signals import Interrupted, Interrupts
from harness.errors import HarnessError, check_envs_is_ours

COMMANDS = ("train", "evaluate", "play", "report", "export", "submit", "dashboard", "sync")


def run_command(name: str, arguments: list[str] | None = None) -> NoReturn:
    """Run a command and exit with its status. Our errors and Ctrl-C print no traceback."""
    _open_closed_streams()
    # Importing torch and RLlib makes a million lasting objects, which each full collection walks.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    try:
        check_envs_is_ours()
        arguments = sys.argv[1:] if arguments is None else arguments
        redaction.remember(arguments)
        with Interrupts(owns_process=True) as interrupts:
            command = importlib.import_module(f"harness.commands.{name}")
            if interrupts.number:  # It has waited for the import.
                raise Interrupted(interrupts.number)
            status = command.main(arguments, interrupts)
        sys.stdout.flush()
    except HarnessError as error:
        # Only that module makes paths that stand for URLs, and it needs an `envs` that is ours.
        remote = sys.modules.get("harness.store.remote")
        print(f"Error: {remote.shown(error) if remote else error}", file=sys.stderr)
        status = error.exit_status
    except KeyboardInterrupt as interrupt:
        early = " before training began. Nothing was changed" if name == "train" else ""
        print(f"Interrupted{early}.", file=sys.stderr)
        status = 128 + getattr(interrupt, "number", 2)
    except BrokenPipeError:  # As in `--list | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        status = 141
    sys.exit(status)


def _open_closed_streams() -> None:
    """Open each closed standard stream on nothing. A run's file would otherwise get its number."""
    for name, mode in [("stdin", "r"), ("stdout", "w"), ("stderr", "w")]:
        if getattr(sys, name) is None:
            stream = open(os.devnull, mode, encoding="utf-8")  # noqa: PTH123, SIM115
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)
            setattr(sys, f"__{name}__", stream)
