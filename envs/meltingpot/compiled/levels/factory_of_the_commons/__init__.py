"""Factory commons: machines turn a cube into two apples, or into one apple and another cube."""

from envs.meltingpot.compiled.component import Level, layers_with
from envs.meltingpot.compiled.components import COMMON
from envs.meltingpot.compiled.components.avatar import AvatarConnector
from envs.meltingpot.compiled.components.grappling import Grappling
from envs.meltingpot.compiled.components.stamina import STAMINA
from envs.meltingpot.compiled.levels.factory_of_the_commons.dispensers import DISPENSERS
from envs.meltingpot.compiled.levels.factory_of_the_commons.grasping import GRASPING
from envs.meltingpot.compiled.levels.factory_of_the_commons.hoppers import HOPPERS

LEVEL = Level(
    [*COMMON, AvatarConnector, Grappling, *STAMINA, *GRASPING, *HOPPERS, *DISPENSERS],
    layers=layers_with(
        lowestPhysical="lowerPhysical", midPhysical="upperPhysical", appleLayer="midPhysical"
    ),
)
