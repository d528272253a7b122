"""Opening a W&B run: online if there is a key and a server, and otherwise offline."""

import contextlib
import functools
import netrc
import os
import threading
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import requests
import wandb

_REACH_SECONDS = 10
_SETTINGS: dict[str, Any] = {
    "console": "off",
    "silent": True,
    "symlink": False,
    "init_timeout": 30,
    "x_stats_track_process_tree": True,
    # These would describe the sender, and name the user and the host.
    "x_disable_meta": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_code": True,
    "disable_job_creation": True,
}
_lock = threading.Lock()


class DeletedRunError(Exception):
    """The run was deleted in W&B, which never takes its id again."""


def is_disabled() -> bool:
    """Return whether WANDB_MODE or `wandb disabled` says that nothing is to be recorded."""
    with _lock:
        return wandb.setup().settings.mode == "disabled"


def open_run(
    watched: int | None, on_stop: Callable[[], None], **arguments: Any
) -> tuple[Any, str | None]:
    """Call `wandb.init`, and return the run and the reason why it is offline, if it is.

    With the id of a `watched` process, its family's and its machine's use of CPUs, GPUs and memory
    are logged. `on_stop` is called if someone stops the run in W&B.
    """
    system = {"x_stats_pid": watched} if watched else {"x_disable_stats": True}
    arguments |= {
        "reinit": "create_new",
        "resume": "allow",
        "settings": wandb.Settings(stop_fn=on_stop, **_SETTINGS | system),
    }
    with _lock:
        if (reason := why_offline()) is None:
            try:
                return wandb.init(mode="online", **arguments), None
            except Exception as error:
                reason = f"its server did not take the run ({' '.join(str(error).split())[:200]})"
                # Its service would go on holding the id of the run that failed to open.
                wandb.setup().ensure_service().inform_finish(run_id=arguments["id"])
                if "previously created and deleted" in str(error):
                    raise DeletedRunError from None
        return wandb.init(mode="offline", **arguments), reason


@functools.cache
def why_offline() -> str | None:
    """Return the reason why W&B's server cannot be used, or None if it can."""
    settings = wandb.setup().settings
    if settings.mode != "online":
        return f"its mode is {settings.mode}"
    if not (settings.api_key or settings.identity_token_file or _has_login(settings.base_url)):
        return "this machine has no key (`wandb login`, or WANDB_API_KEY)"
    try:
        # Any answer shows that the server is up. Requests brings its own certificates.
        requests.head(settings.base_url, timeout=_REACH_SECONDS)
    except requests.exceptions.SSLError:
        pass  # W&B's client also trusts the system's certificates, so it may get through.
    except OSError:
        return f"{settings.base_url} does not answer"
    return None


def _has_login(server: str) -> bool:
    """Return whether the file in which `wandb login` keeps keys has one for this server."""
    names = [os.environ["NETRC"]] if os.environ.get("NETRC") else ["~/.netrc", "~/_netrc"]
    paths = [Path(name).expanduser() for name in names]
    with contextlib.suppress(OSError, netrc.NetrcParseError):
        # With a path, Python accepts a file that others can read, as W&B does.
        logins = netrc.netrc(next(filter(Path.exists, paths), paths[0]))
        return logins.authenticators(urllib.parse.urlsplit(server).netloc) is not None
    return False
