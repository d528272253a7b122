"""`superseded/<number>/`: what a resumed run would otherwise cut off or overwrite."""

import contextlib
from collections.abc import Collection

from harness.errors import InputError
from harness.store.evaluations import EVALUATIONS, VIDEOS, evaluations_in
from harness.store.policies import PolicyFiles
from harness.store.run_folder import EPISODES, EXPORTS, METRICS, SUMMARY, RunFolder
from harness.store.storage import Storage

SUPERSEDED = "superseded"


def go_back(
    run: RunFolder, env_steps: int | None, outdated: Collection[str] = ()
) -> Storage | None:
    """Take a run's folder back to these env steps, or with None to before its first checkpoint.

    Whatever came later is kept in a new folder, as are the `outdated` policies. Return that folder,
    if there was anything to keep. Nothing is cut before it has been copied.
    """
    parent = run.storage.child(SUPERSEDED)
    numbers = [int(name) for name in parent.names() if name.isdecimal()]
    kept = parent.child(str(max(numbers, default=0) + 1))
    reached = env_steps or 0
    for name in run.storage.child("policies").names():
        if name in outdated or _has_weights_after(run.policy(name), reached):
            _copy_policy(run, name, kept)
    run.checkpoints.set_aside_after(-1 if env_steps is None else reached, kept.child("checkpoints"))
    videos = run.storage.child(VIDEOS)
    for name in videos.names():
        if name[:12].isdecimal() and int(name[:12]) > reached:
            videos.move(name, kept.child(VIDEOS))
    # Training comes to those steps again, and their scores would pass for the new weights'.
    for evaluation in evaluations_in(run.path):
        if max((evaluation.data.get("env_steps") or {}).values(), default=0) > reached:
            run.storage.child(EVALUATIONS).move(evaluation.folder.name, kept.child(EVALUATIONS))
    for name in (METRICS, EPISODES):
        _cut_log(run, name, reached, kept)
    if not kept.exists():
        return None
    _copy(run.storage, SUMMARY, kept)
    return kept


def _has_weights_after(files: PolicyFiles, env_steps: int) -> bool:
    for which in ("latest", "best"):
        with contextlib.suppress(InputError):
            if files.read_weights(which).notes["env_steps"] > env_steps:
                return True
    return False


def _copy_policy(run: RunFolder, name: str, kept: Storage) -> None:
    folder = run.policy(name).storage
    for file in folder.names():
        _copy(folder, file, kept.child("policies").child(name))
    _copy(run.storage.child(EXPORTS), f"{name}.onnx", kept.child(EXPORTS))


def _cut_log(run: RunFolder, name: str, env_steps: int, kept: Storage) -> None:
    run.storage.append(name, b"")
    size = run.size_up_to(name, env_steps)
    with run.storage.mapped(name) as content, memoryview(content)[size:] as rest:
        if rest:
            kept.write(name, [rest])
    run.storage.truncate(name, size)


def _copy(source: Storage, name: str, target: Storage) -> None:
    if (source.root / name).is_file():
        target.write(name, source.read(name))
