"""The driver's side of tracking. Nothing here waits for W&B until training is over."""

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from harness.paths import IMPORT_ROOT
from harness.spec.blocks.reporting import WandbSpec
from harness.store import remote
from harness.text import shell_command

_FINISH_SECONDS = 60.0
_NOTICE_SECONDS = 10.0
_MAX_LISTED = 4


class Tracker:
    """The driver's link to the sender process, which starts when the first run needs it.

    `top` is the folder of the command's run or sweep. If this process `trains`, the use of its
    machine is logged too.
    """

    def __init__(
        self,
        top: Path,
        say: Callable[[str], None],
        warn: Callable[[str], None],
        trains: bool = False,
    ) -> None:
        self._watched = os.getpid() if trains else None
        self._top = top
        self._say = say
        self._warn = warn
        self._requests: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._listener: threading.Thread | None = None
        self._sender: psutil.Process | None = None
        self._is_closing = False
        self._followed: set[Path] = set()
        self._offline: list[str] = []

    def follow(self, folder: Path, spec: WandbSpec | None) -> None:
        """Start sending a run's folder to W&B, if its spec asks for that."""
        if spec is None or not spec.enabled:
            return
        if self._listener is None:
            self._start()
        parent = self._top.parent
        defaults = {
            "project": os.environ.get("WANDB_PROJECT") or "marl-harness",
            "group": f"{parent.name}-{self._top.name}"[-128:],
            "name": "/".join(folder.relative_to(parent).parts),
        }
        config = {
            "defaults": defaults,
            "stated": spec.model_dump(exclude={"enabled"}, exclude_none=True),
            "is_a_copy": remote.url_of(folder) is not None,
            "watched": self._watched,
        }
        self._followed.add(folder)
        self._requests.put({"follow": str(folder), "config": config})

    def release(self, folder: Path) -> None:
        """Tell the sender that a run's files are complete."""
        if folder in self._followed:
            self._followed.remove(folder)
            self._requests.put({"release": str(folder)})

    def close(self, is_hurried: Callable[[], bool] = lambda: False) -> None:
        """Wait for the sender to finish, and say how to upload whatever it has not sent."""
        if self._listener is None or self._is_closing:
            return
        self._is_closing = True
        start = time.monotonic()
        has_announced = False
        self._requests.put(None)
        while self._listener.is_alive() and not is_hurried():
            self._listener.join(0.1)
            if (waited := time.monotonic() - start) > _FINISH_SECONDS:
                break
            if waited > _NOTICE_SECONDS and not has_announced:
                has_announced = True
                self._say(f"Waiting up to {_FINISH_SECONDS:g}s for W&B.")
        if self._listener.is_alive():
            self._kill()
            command = self._sync_command("--include-online")
            self._warn(f"W&B did not finish in time. To send what it recorded: {command}")
        elif self._offline:
            self._say(f"To upload to W&B: {self._sync_command()}")

    def _sync_command(self, *flags: str) -> str:
        url = remote.url_of(self._top)
        folders = sorted(map(str, self._top.glob("**/wandb/offline-run-*")))
        if len(folders) <= _MAX_LISTED and not url and not flags:
            return shell_command(["wandb", "sync", *folders])
        place = "RUN" if url else str(self._top)
        command = shell_command(["python", "-m", "harness.sync", place, *flags])
        return f"copy {url} to RUN, then: {command}" if url else command

    def _start(self) -> None:
        root = str(IMPORT_ROOT)
        start = (
            f"import sys; sys.path.append({root!r}); import harness.tracking.sender as s; s.main()"
        )
        logs = self._top / "logs"
        self._listener = threading.Thread(target=lambda: None)
        try:
            logs.mkdir(exist_ok=True)
            with (logs / "wandb.log").open("ab") as log:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", start, str(self._top)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                    start_new_session=True,
                    creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
                )
        except OSError as error:
            self._warn(f"W&B is off, as its process did not start: {error}.")
        else:
            threading.Thread(target=self._write_requests, args=[process], daemon=True).start()
            self._listener = threading.Thread(target=self._listen, args=[process], daemon=True)
        self._listener.start()

    def _write_requests(self, process: subprocess.Popen[str]) -> None:
        assert process.stdin is not None
        with contextlib.suppress(OSError), process.stdin as pipe:
            while (request := self._requests.get()) is not None:
                print(json.dumps(request), file=pipe, flush=True)

    def _listen(self, process: subprocess.Popen[str]) -> None:
        """Pass the sender's messages on to the user, each once, until the sender ends."""
        assert process.stdout is not None
        has_ended = False
        heard = set[str]()
        with process.stdout as pipe:
            for message in map(json.loads, pipe):
                if "pid" in message:
                    with contextlib.suppress(psutil.Error):
                        self._sender = psutil.Process(message["pid"])
                    process.poll()
                self._offline += filter(None, [message.get("offline")])
                if (text := message.get("say")) and text not in heard:
                    heard.add(text)
                    self._say(text)
                if "warn" in message:
                    self._warn(message["warn"])
                has_ended |= "end" in message
        process.wait()
        if not has_ended:
            self._warn(
                f"W&B's process died, which costs the run nothing. See {self._top / 'logs'}."
            )

    def _kill(self) -> None:
        if self._sender is None:
            return
        with contextlib.suppress(psutil.Error):
            for process in [*self._sender.children(True), self._sender]:
                process.kill()
