"""The learning rules. Each is a `Method`, which the one learner runs for each of its policies."""

from harness.algorithms.base import Method
from harness.algorithms.dqn import Dqn
from harness.algorithms.mappo import Mappo
from harness.algorithms.ppo import PolicyGradient
from harness.algorithms.sac import Sac

# What sets the first three apart is in their settings: whether samples lag, and `clip`.
METHODS: dict[str, type[Method]] = {
    "ppo": PolicyGradient,
    "appo": PolicyGradient,
    "impala": PolicyGradient,
    "mappo": Mappo,
    "dqn": Dqn,
    "sac": Sac,
}
