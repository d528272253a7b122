"""The blocks that say how a run is watched: `evaluation` and `wandb`."""

from typing import Annotated

from pydantic import AfterValidator, Field

from harness.spec.quantities import Count, Flag, OneOrMany, Text
from harness.spec.section import PositiveCount, Section

# Stands for the run's own environment wherever scenarios are named.
OWN = "own"
# Melting Pot's protocol.
PROTOCOL_EPISODES = 100
MAX_LENGTH = 100_000

Episodes = Annotated[Count, Field(gt=0, le=10**6)]


class EvaluationSpec(Section):
    """Training waits for it, and its time is not training time."""

    # It also runs as training finishes.
    every_env_steps: PositiveCount
    episodes: Episodes = 10
    scenarios: Annotated[list[Text], OneOrMany] = Field(default=[OWN], min_length=1)
    greedy: Flag = False
    # Of each scenario's first episode.
    video: Flag = False
    # The folder of Melting Pot's saved models. By default its own assets.
    bots: Text | None = None
    # An episode is cut off after so many env steps.
    max_length: PositiveCount = MAX_LENGTH


def _check_project(name: str) -> str:
    if len(name) > 128 or set(name) & set("/\\#?%:"):
        raise ValueError("W&B takes at most 128 characters, and none of / \\ # ? % :")
    return name


_Label = Annotated[Text, Field(min_length=1, max_length=64)]


class WandbSpec(Section):
    """There is no key for the API key: it stays in the environment or in `wandb login`'s file."""

    # On wherever the block is given. `--wandb` sets it.
    enabled: Flag = True
    # By default WANDB_PROJECT, or else marl-harness.
    project: Annotated[Text, Field(min_length=1), AfterValidator(_check_project)] | None = None
    entity: _Label | None = None
    # By default the experiment's name and the run's id.
    group: Annotated[Text, Field(min_length=1, max_length=128)] | None = None
    tags: Annotated[list[_Label], OneOrMany] = Field(default_factory=list)
