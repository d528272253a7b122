"""Copies of the stored runs, for tests that need some finished run."""

import shutil

from tests.support import ROOT

STORED = ROOT / "tests" / "stored_runs"


def copy_stored(to, kind=""):
    """Copy the stored run `format-1-KIND` to the folder `to`, and return that folder.

    Without a kind, it is 1,000 env steps of PPO on the identity probe, whose greedy score is 10.
    """
    return shutil.copytree(STORED / f"format-1-{kind}".rstrip("-"), to)
