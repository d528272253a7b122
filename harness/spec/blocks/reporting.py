"""The `evaluation` and `wandb` blocks, which say how a run is monitored."""

from typing import Annotated

from pydantic import AfterValidator, Field

from harness.spec.quantities import Count, Flag, OneOrMany, Text
from harness.spec.section import PositiveCount, Section

# Stands for the run's own environment wherever scenarios are named.
OWN = "own"
# The number of episodes for each scenario in Melting Pot's evaluation protocol.
PROTOCOL_EPISODES = 100
MAX_LENGTH = 100_000

Episodes = Annotated[Count, Field(gt=0, le=10**6)]


class EvaluationSpec(Section):
    """The `evaluation` block. Training pauses for an evaluation, which is not training time."""

    # An evaluation also runs when training finishes.
    every_env_steps: PositiveCount
    episodes: Episodes = 10
    scenarios: Annotated[list[Text], OneOrMany] = Field(default=[OWN], min_length=1)
    greedy: Flag = False
    # Whether to record each scenario's first episode.
    video: Flag = False
    # Like `env.bots`, and by default that.
    bots: Text | None = None
    # An episode is cut off after so many env steps.
    max_length: PositiveCount = MAX_LENGTH


def _check_project(name: str) -> str:
    if len(name) > 128 or set(name) & set("/\\#?%:"):
        raise ValueError("W&B takes at most 128 characters, and none of / \\ # ? % :")
    return name


_Label = Annotated[Text, Field(min_length=1, max_length=64)]


class WandbSpec(Section):
    """The `wandb` block. The API key stays out of it, in the environment or W&B's login file."""

    # Giving the block is enough to turn tracking on. `--wandb` sets this key.
    enabled: Flag = True
    # By default WANDB_PROJECT, or else marl-harness.
    project: Annotated[Text, Field(min_length=1), AfterValidator(_check_project)] | None = None
    entity: _Label | None = None
    # By default the experiment's name and the run's id.
    group: Annotated[Text, Field(min_length=1, max_length=128)] | None = None
    tags: Annotated[list[_Label], OneOrMany] = Field(default_factory=list)
