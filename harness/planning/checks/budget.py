"""Checks that a run's budget holds enough episodes for its statistics."""

import math
from collections.abc import Iterator

from harness.data.plan import Plan


def warnings_about(plan: Plan) -> Iterator[str]:
    """Yield a warning if no episode can end, or else for each statistic that can never be full."""
    if plan.has_late_spaces:  # Neither the agents nor the length of an episode are known yet.
        return
    spec, stop = plan.spec, plan.spec.stop
    env_steps = min(
        stop.env_steps or math.inf,
        (stop.iterations or math.inf) * (spec.algorithm.env_steps_per_update or math.inf),
        (stop.agent_steps or math.inf) / len(plan.assignment),
    )
    if (per_env := env_steps / spec.resources.env_count) < plan.episode_length:
        yield (
            "The budget is too small for an episode to end, so there will be no return. Each "
            f"environment gets {per_env:,.0f} env steps, and an episode lasts "
            f"{plan.episode_length:,} or more."
        )
        return
    episodes = min(env_steps / plan.episode_length, stop.episodes or math.inf)
    for key, statistic in spec.statistics().items():
        if statistic.over_episodes > episodes:
            yield (
                f"{key} needs {statistic.over_episodes:,} episodes, but the budget holds "
                f"at most {int(episodes):,}."
            )
