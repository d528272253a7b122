"""Reads what a run folder holds, apart from times, and lists the differences between two runs.

The files are parsed here, so that a fault in the harness's readers cannot hide a difference.
"""

import json

import numpy as np
from safetensors.numpy import load_file

_IGNORED = {
    "format_version",
    "seconds",
    "timers",
    "update_seconds",
    "evaluation_seconds",
    "env_steps_per_second",
    "agent_steps_per_second",
    "learner_idle",
    "runner_idle",
    "queue_depth",
}


def last_checkpoint(run):
    """Return the folder of a run's newest checkpoint."""
    return max(run.glob("checkpoints/*/manifest.json")).parent


def runs_in(folder):
    """Return the folders that hold checkpoints: the run itself, or its phases or trials."""
    runs = [path.parent for path in sorted(folder.rglob("checkpoints"))]
    if not runs:
        raise FileNotFoundError(f"{folder} has no checkpoint.")
    return runs


def read_json(path):
    """Return a JSON file's value, or a JSON Lines file's list, without times and versions."""

    def parse(text):
        return json.loads(text, object_hook=lambda d: {k: d[k] for k in d if k not in _IGNORED})

    text = path.read_text()
    return list(map(parse, text.splitlines())) if path.suffix == ".jsonl" else parse(text)


def read_checkpoint(checkpoint):
    """Return a checkpoint's arrays, by `<policy>/<key>`."""
    files = sorted(checkpoint.glob("*.safetensors"))
    return {f"{file.stem}/{key}": array for file in files for key, array in load_file(file).items()}


def read_outcome(folder):
    """Return a run's logs and its last checkpoint's state and arrays, in one dict by name."""
    outcome = {}
    for run in runs_in(folder):
        checkpoint = last_checkpoint(run)
        found = read_checkpoint(checkpoint)
        for path in (run / "episodes.jsonl", run / "metrics.jsonl", checkpoint / "state.json"):
            found[path.name] = read_json(path) if path.exists() else []
        prefix = "" if run == folder else f"{run.relative_to(folder).as_posix()}/"
        outcome |= {prefix + name: value for name, value in found.items()}
    return outcome


def differences(expected, actual, tolerance=None, where=""):
    """Yield a line for each difference between two nests of dicts, lists, arrays and scalars.

    Without `tolerance`, they must be the same bit for bit. With it, floats may differ by what
    `tolerance(where, expected)` returns, and a dict may have gained keys.
    """
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            place = f"{where}/{key}" if where else key
            if key in actual:
                yield from differences(value, actual[key], tolerance, place)
            else:
                yield f"{place} is missing"
        if tolerance is None:
            yield from (
                f"{where}/{key} is new".lstrip("/") for key in actual if key not in expected
            )
    elif isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            yield f"{where} has {len(actual)} items, not {len(expected)}"
        for index, pair in enumerate(zip(expected, actual, strict=False)):
            yield from differences(*pair, tolerance, f"{where}/{index}")
    elif isinstance(expected, np.ndarray | float) and type(expected) is type(actual):
        old, new = np.asarray(expected), np.asarray(actual)
        if (old.dtype, old.shape) != (new.dtype, new.shape):
            yield f"{where} is {new.dtype}{list(new.shape)}, not {old.dtype}{list(old.shape)}"
        elif old.tobytes() != new.tobytes():
            gap = np.abs(new.astype(float) - old).max()
            if tolerance is None or old.dtype.kind != "f" or not gap <= tolerance(where, old):
                yield f"{where} differs by {gap:.2g}, in values of up to {np.abs(old).max():.3g}"
    elif type(expected) is not type(actual) or expected != actual:
        yield f"{where} is {actual!r}, not {expected!r}"
