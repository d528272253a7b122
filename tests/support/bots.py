"""Where the tests find DeepMind's bots and table, which are not part of the project."""

import pytest

from tests.support.specs import ROOT

DATA = ROOT.parent / "shared" / "data" / "meltingpot"


def published(name):
    """Return the path of one of DeepMind's files. Skip the test if it is not there."""
    if not (DATA / name).exists():
        pytest.skip(f"DeepMind's {name} is not in {DATA}")
    return DATA / name


def real_bots():
    """Return the folder of DeepMind's models."""
    return published("bots/saved_models")


def real_table(edition="2.1.1"):
    """Return the file of DeepMind's baseline results: `2.1.1`, or `later-edition`."""
    return published(f"meltingpot-results-{edition}.feather")
