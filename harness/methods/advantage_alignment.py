"""Advantage alignment (Duque et al., 2025): opponent shaping by a change to PPO's advantages.

An agent whose past has gone better than it expected favours the actions that help the others. One
whose past has gone worse favours those that harm them.
"""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from harness.methods import Ppo, Schedule, Steps


class AdvantageAlignment(Ppo):
    """PPO with the advantage A[t] + β × past[t] × the sum of the others' A[t]."""

    class Settings(Ppo.Settings):  # type: ignore[misc,valid-type]
        sees_all_agents = True

        beta: Schedule = Schedule.constant(1.0)
        # Over an agent's decisions k < t in its episode, `past` is the mean of A[k], as in the
        # authors' code for Melting Pot, or γ Σ γ^(t − k) A[k], as in their paper.
        past: Literal["mean", "discounted"] = "mean"

    spec: Settings

    def adjust_advantages(self, steps: Steps, schedules: Mapping[str, float]) -> Tensor:
        """Return the aligned advantages. The product is of all agents' on one scale."""
        everyones = steps.standardised(
            steps.all.advantages, steps.all.acted, self.spec.advantage_floor
        )
        own = everyones.gather(1, steps.agents[:, None])[:, 0]
        alignment = schedules["beta"] * self._past(steps, own) * (everyones.sum(1) - own)
        self.log("alignment", alignment.abs())
        return super().adjust_advantages(steps, schedules) + alignment

    def _past(self, steps: Steps, own: Tensor) -> Tensor:
        decay = 1.0 if self.spec.past == "mean" else self.spec.gamma
        terms = torch.stack([own, torch.ones_like(own)], 1)
        sums = steps.unroll(self.spec.past, lambda new, old: new.add(old, alpha=decay), terms, 2)
        totals, counts = (sums - terms).unbind(1)
        return totals / counts.clamp(min=1) if self.spec.past == "mean" else decay * totals
