"""What `evaluate` is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.spec.draft import Setting


@dataclass(frozen=True)
class EvalRequest:
    """The flags of `evaluate`, parsed."""

    # Folders or URLs, or `random` alone.
    runs: Sequence[str]
    scenarios: Sequence[str]
    episodes: int
    weights: str
    greedy: bool
    seed: int
    video: bool
    cross_play: bool
    max_length: int
    settings: Sequence[Setting]
    bots: str | None
    baselines: str | None
    # For `random`: its game, and where its results go.
    experiment: str | None
    results_dir: str | None
    # None chooses by the amount of work. With 0, this process plays.
    workers: int | None
    address: str | None
    wandb: bool
