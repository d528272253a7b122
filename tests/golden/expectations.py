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
from tests.golden.outcome import differences, read_outcome

FOLDER = Path(__file__).parent / "expected"


def tolerance(where, expected):
    """Return how far another CPU's rounding may move an array or a logged number."""
    return 1e-4 * np.abs(expected).max() + 1e-5


def read(name):
    logs = json.loads((FOLDER / f"{name}.json").read_text())
    return load_file(FOLDER / f"{name}.safetensors") | logs


def write(name):
    with tempfile.TemporaryDirectory() as results:
        outcome = read_outcome(train(CASES[name], results))
    arrays = {key: value for key, value in outcome.items() if isinstance(value, np.ndarray)}
    logs = {key: value for key, value in outcome.items() if key.endswith(".jsonl")}
    FOLDER.mkdir(exist_ok=True)
    save_file(arrays, FOLDER / f"{name}.safetensors")
    (FOLDER / f"{name}.json").write_text(json.dumps(logs, separators=(",", ":")) + "\n")


def departures(name, folder):
    """Return what differs by more than rounding between a run and the case's expectations."""
    return list(differences(read(name), read_outcome(folder), tolerance))


if __name__ == "__main__":
    if not sys.argv[1:] or not set(sys.argv[1:]) <= CASES.keys():
        sys.exit(f"Name one or more of the cases: {' '.join(CASES)}")
    for name in sys.argv[1:]:
        write(name)
