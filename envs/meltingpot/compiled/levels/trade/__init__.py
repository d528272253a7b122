"""Fruit market: each player harvests one fruit well but prefers the other, and can trade."""

from envs.meltingpot.compiled.component import Level
from envs.meltingpot.compiled.components import COMMON
from envs.meltingpot.compiled.components.grappling import Grappling
from envs.meltingpot.compiled.components.scenery import Animation
from envs.meltingpot.compiled.components.stamina import STAMINA
from envs.meltingpot.compiled.levels.trade.farming import FARMING, TREE_KINDS
from envs.meltingpot.compiled.levels.trade.market import MARKET

LEVEL = Level([*COMMON, Animation, *FARMING, Grappling, *STAMINA, *MARKET], keys=TREE_KINDS)
