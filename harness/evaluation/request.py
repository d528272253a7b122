"""What `evaluate` is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.spec.draft import Setting


@dataclass(frozen=True)
class EvalRequest:
    """The flags of `evaluate`, parsed."""

    # Folders or URLs, or `random` alone. In cross-play, `random`, `idle` and bots can join them.
    runs: Sequence[str]
    scenarios: Sequence[str]
    episodes: int
    # `latest`, `best`, a checkpoint's env steps, or `all` for each kept checkpoint.
    weights: str
    greedy: bool
    seed: int
    video: bool
    trajectories: bool
    observations: bool
    cross_play: bool
    # For line-ups: who fills the other slots, and the numbers of slots that the run fills.
    partner: str | None
    players: Sequence[int]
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
