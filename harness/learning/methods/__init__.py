"""The learning rules. Each is a `Method`, which the one learner runs for each of its policies."""

from harness.learning.methods.dqn import Dqn
from harness.learning.methods.mappo import Mappo
from harness.learning.methods.method import Method
from harness.learning.methods.policy_gradient import PolicyGradient
from harness.learning.methods.sac import Sac

# What sets the first three apart is in their settings: whether samples lag, and `clip`.
METHODS: dict[str, type[Method]] = {
    "ppo": PolicyGradient,
    "appo": PolicyGradient,
    "impala": PolicyGradient,
    "mappo": Mappo,
    "dqn": Dqn,
    "sac": Sac,
}
