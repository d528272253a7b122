"""Predator and prey: prey gather apples and acorns, and are safe only on grass or in a group."""

from envs.meltingpot.compiled.component import Level, layers_with
from envs.meltingpot.compiled.components import COMMON
from envs.meltingpot.compiled.components.avatar import AvatarConnector
from envs.meltingpot.compiled.components.scenery import FixedRateRegrow
from envs.meltingpot.compiled.components.stamina import RESPAWN_KEYS, STAMINA
from envs.meltingpot.compiled.levels.predator_prey.foraging import FORAGING
from envs.meltingpot.compiled.levels.predator_prey.hunting import HUNTING

LEVEL = Level(
    [*COMMON, AvatarConnector, FixedRateRegrow, *STAMINA, *HUNTING, *FORAGING],
    layers=layers_with(midPhysical="upperPhysical"),
    keys=RESPAWN_KEYS,
)
