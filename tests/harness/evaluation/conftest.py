"""Fixtures for the tests of `evaluate`."""

import json
import math

import pytest

from harness.evaluation import evaluate as evaluating
from tests.support.stored_runs import copy_stored


@pytest.fixture(autouse=True)
def _no_workers_by_the_clock(monkeypatch):
    """Keep a busy machine from making an evaluation start Ray."""
    monkeypatch.setattr(evaluating, "_START_SECONDS", math.inf)
    monkeypatch.setattr(evaluating, "_CERTAINLY_LONG_SECONDS", math.inf)


@pytest.fixture
def evaluate(cli):
    """A function that evaluates, expects success, and returns what `--json` prints."""

    def evaluate(*arguments):
        status, out, err = cli("evaluate", *arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return evaluate


@pytest.fixture
def trained(tmp_path):
    """A run that has learned the identity probe."""
    return copy_stored(tmp_path / "stored" / "good")
