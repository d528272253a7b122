"""What tests share. The helpers that most tests need can be imported from here.

`conftest.py` imports this package, so these modules import torch and RLlib only where they use
them. Import `servers`, `ray_cluster`, `unity` and `wandb_files` by name.
"""

from tests.support.commands import Command, signals_not_ignored, wait_until
from tests.support.run_files import (
    assert_curves_are_whole,
    fingerprint,
    last_checkpoint,
    lines,
    same_arrays,
    score,
    stored_episodes,
    summary,
    tensorboard_points,
    weights,
)
from tests.support.specs import (
    QUICK,
    ROOT,
    game,
    method_game,
    phases_of,
    plan_of,
    scored_game,
    spec_of,
)

__all__ = [
    "QUICK",
    "ROOT",
    "Command",
    "assert_curves_are_whole",
    "fingerprint",
    "game",
    "last_checkpoint",
    "lines",
    "method_game",
    "phases_of",
    "plan_of",
    "same_arrays",
    "score",
    "scored_game",
    "signals_not_ignored",
    "spec_of",
    "stored_episodes",
    "summary",
    "tensorboard_points",
    "wait_until",
    "weights",
]
