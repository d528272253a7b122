"""The table of algorithms."""

from harness.algorithms.base import Algorithm
from harness.algorithms.dqn import Dqn
from harness.algorithms.mappo import Mappo
from harness.algorithms.ppo import Ppo
from harness.algorithms.sac import Sac

# What sets the first three apart is in their settings: whether samples lag, and `clip`.
METHODS: dict[str, type[Algorithm]] = {
    "ppo": Ppo,
    "appo": Ppo,
    "impala": Ppo,
    "mappo": Mappo,
    "dqn": Dqn,
    "sac": Sac,
}
