"""HAPPO (Kuba et al., 2022): a team's policies learn one after another, in a random order.

Each improves on what those before it have just become, and not on what they were when they played.
"""

import dataclasses
from collections.abc import Mapping

from torch import Tensor

from harness.methods import Mappo, Steps


class Happo(Mappo):
    """MAPPO on the team's reward, with advantages that allow for the earlier policies' changes."""

    class Settings(Mappo.Settings):  # type: ignore[misc,valid-type]
        needs = dataclasses.replace(Mappo.Settings.needs, team_rewards=True, sequential=True)
        sees_all_agents = True

    def adjust_advantages(self, steps: Steps, schedules: Mapping[str, float]) -> Tensor:
        """Return A × Π π_new(a_j) / π_old(a_j), over the teammates j that have had their turn."""
        is_teammate = steps.all.teams == steps.teams[:, None]
        factors = steps.all.ratios.where(is_teammate, 1).prod(1)
        self.log("factor", factors)
        return factors * super().adjust_advantages(steps, schedules)
