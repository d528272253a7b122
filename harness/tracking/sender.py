"""The process that talks to W&B. It reads JSON requests on standard input until that closes.

So if the run is killed outright, all that it had written is still sent.
"""

import contextlib
import json
import os
import sys
import threading
import traceback
from pathlib import Path

from envs.errors import describe_exception


def main() -> None:
    """Serve a `Tracker`'s requests, with a thread for each run. `argv[1]` is the top folder."""
    # Ray stops a job by signalling all its descendants, which must not include W&B's service.
    if hasattr(os, "fork") and os.fork():
        os._exit(0)
    replies = os.fdopen(os.dup(1), "w")
    lock = threading.Lock()
    os.dup2(2, 1)

    def reply(**message: object) -> None:
        with lock, contextlib.suppress(OSError):
            print(json.dumps(message), file=replies, flush=True)

    reply(pid=os.getpid())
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
            reply(warn=f"W&B raised {describe_exception(error)}. The run's own files are complete.")

    streams: dict[str, Stream] = {}
    threads = []
    for request in map(json.loads, sys.stdin):
        if folder := request.get("follow"):
            streams[folder] = Stream(Path(folder), request["config"], reply, streams)
            threads.append(threading.Thread(target=send, args=[streams[folder]]))
            threads[-1].start()
        else:
            streams.pop(request["release"]).release()
    for stream in streams.values():
        stream.release()
    for thread in threads:
        thread.join()
    wandb.teardown()
    reply(end=True)
