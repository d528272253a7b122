"""The process that talks to W&B. It takes orders on standard input, and ends when that closes.

So if the run is killed outright, all that it had written is still sent.
"""

import contextlib
import json
import os
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from envs.errors import describe_exception


def main() -> None:
    # Ray stops a job by signalling all its descendants, which must not include W&B's service.
    if hasattr(os, "fork") and os.fork():
        os._exit(0)
    replies, lock = os.fdopen(os.dup(1), "w"), threading.Lock()
    os.dup2(2, 1)

    def tell(**message: Any) -> None:
        with lock, contextlib.suppress(OSError):
            print(json.dumps(message), file=replies, flush=True)

    tell(pid=os.getpid())
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    # An offline run's artifacts wait here for `wandb sync`.
    os.environ.setdefault("WANDB_DATA_DIR", str(Path(sys.argv[1], "wandb")))
    import wandb

    from harness.tracking.stream import Stream

    def send(stream: Stream) -> None:
        try:
            stream.run()
        except Exception as error:
            traceback.print_exc()
            tell(warn=f"W&B raised {describe_exception(error)}. The run's own files are complete.")

    streams: dict[str, Stream] = {}
    threads = []
    for order in map(json.loads, sys.stdin):
        if folder := order.get("follow"):
            streams[folder] = Stream(Path(folder), order["order"], tell)
            threads.append(threading.Thread(target=send, args=[streams[folder]]))
            threads[-1].start()
        else:
            streams.pop(order["release"]).release()
    for stream in streams.values():
        stream.release()
    for thread in threads:
        thread.join()
    wandb.teardown()
    tell(end=True)
