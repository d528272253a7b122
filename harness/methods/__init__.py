"""The public names for writing an algorithm, a reward model or a network. It imports torch."""

from harness.algorithms.base import Algorithm
from harness.algorithms.dqn import Dqn
from harness.algorithms.mappo import Mappo
from harness.algorithms.poca import Poca
from harness.algorithms.ppo import Ppo
from harness.algorithms.qmix import Qmix
from harness.algorithms.rewards.base import RewardModel
from harness.algorithms.sac import Sac
from harness.algorithms.steps import Steps
from harness.algorithms.vdn import Vdn
from harness.policy.distributions.torch_form import HybridDistribution as Distribution
from harness.policy.inputs import Spaces
from harness.policy.user_network import Network, teammate_mask, teammate_mean
from harness.spec.blocks.algorithm import Needs
from harness.spec.schedule import Schedule

__all__ = [
    "Algorithm",
    "Distribution",
    "Dqn",
    "Mappo",
    "Needs",
    "Network",
    "Poca",
    "Ppo",
    "Qmix",
    "RewardModel",
    "Sac",
    "Schedule",
    "Spaces",
    "Steps",
    "Vdn",
    "teammate_mask",
    "teammate_mean",
]
