"""Fixtures for the tests of `evaluate`."""

import json

import pytest

from tests.support.stored_runs import copy_stored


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
