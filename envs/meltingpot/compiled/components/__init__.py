"""The components that several levels use. Every level has those in `COMMON`."""

from envs.meltingpot.compiled.components.avatar import (
    Avatar,
    AvatarMetricReporter,
    ReadyToShootObservation,
)
from envs.meltingpot.compiled.components.scenery import (
    AdditionalSprites,
    Appearance,
    BeamBlocker,
    StochasticIntervalEpisodeEnding,
)

COMMON = (
    Appearance,
    AdditionalSprites,
    BeamBlocker,
    StochasticIntervalEpisodeEnding,
    Avatar,
    AvatarMetricReporter,
    ReadyToShootObservation,
)
