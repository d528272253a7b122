"""Stores what each golden run gave, and compares a new run with it.

`python -m tests.golden.expectations NAME...` writes the expectations of the named cases from the
working tree. Use it for a new case, or after a change that is meant to alter what is learned.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.golden.cases import CASES, train
from tests.golden.outcome import differences, read_json, read_outcome

FOLDER = Path(__file__).parent / "expected"
MOST_VALUES = 48


def tolerance(where, expected):
    """Return how far another CPU's rounding may move an array or a logged number.

    Each is at least five times the most that forcing other kernels was seen to move its kind. A
    weight may be off by a hundredth of a usual gradient step, however large the weight itself is.
    """
    size = np.abs(expected).max()
    if where.endswith("/exp_avg"):
        return 5e-4 * size + 1e-7
    if where.endswith("/exp_avg_sq"):
        return 5e-4 * size + 1e-12
    return 1e-5 * size + 2e-5 if ".jsonl/" in where or where.endswith(".totals") else 3e-5


def read_thinned(folder):
    """Return a run's outcome, with evenly spaced values in place of each large array."""
    outcome = read_outcome(folder)
    for key, value in outcome.items():
        if isinstance(value, np.ndarray) and value.size > MOST_VALUES:
            outcome[key] = value.ravel()[np.linspace(0, value.size - 1, MOST_VALUES, dtype=int)]
    return outcome


def read(name):
    """Return a case's stored outcome."""
    logs = read_json(FOLDER / f"{name}.json")
    return load_file(FOLDER / f"{name}.safetensors") | logs


def write(name, folder):
    """Store a run's outcome as the expectations of this name."""
    outcome = read_thinned(folder)
    arrays = {key: value for key, value in outcome.items() if isinstance(value, np.ndarray)}
    logs = {key: value for key, value in outcome.items() if key.endswith(".jsonl")}
    FOLDER.mkdir(exist_ok=True)
    save_file(arrays, FOLDER / f"{name}.safetensors")
    (FOLDER / f"{name}.json").write_text(json.dumps(logs, separators=(",", ":")) + "\n")


def departures(name, folder):
    """Return what differs by more than rounding between a run and the case's expectations."""
    return list(differences(read(name), read_thinned(folder), tolerance))


if __name__ == "__main__":
    if not sys.argv[1:] or not set(sys.argv[1:]) <= CASES.keys():
        sys.exit(f"Name one or more of the cases: {' '.join(CASES)}")
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as results:
            write(name, train(CASES[name], results))
