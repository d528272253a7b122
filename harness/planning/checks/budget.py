"""Checks that a run's budget holds enough episodes for its statistics."""

import math
from collections.abc import Iterator

from harness.data.plan import STAGGERED_GAMES, Plan
from harness.spec.blocks.criteria import RECENT_EPISODES


def warnings_about(plan: Plan) -> Iterator[str]:
    """Yield a warning if few episodes can end, and for each statistic that can never be full."""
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
    length = plan.mean_episode_length or plan.episode_length
    # On average, each game is left in the middle of an episode, and a staggered one loses another.
    games = spec.resources.env_count
    is_staggered = plan.path.arrays and not plan.is_batch and games >= STAGGERED_GAMES
    lost = games if is_staggered else games / 2
    if (expected := max(0.0, env_steps / length - lost)) < RECENT_EPISODES / 2:
        few = f"Only about {round(expected)} episodes" if expected > 2 else "Hardly any episode"
        yield (
            f"{few} will end, so the final return is "
            f"over fewer than the usual {RECENT_EPISODES}. Each game gets "
            f"{per_env:,.0f} env steps, and an episode lasts about {length:,}. Raise the "
            "budget, or play fewer games."
        )
    episodes = min(env_steps / plan.episode_length, stop.episodes or math.inf)
    for key, statistic in spec.statistics().items():
        if statistic.over_episodes > episodes:
            yield (
                f"{key} needs {statistic.over_episodes:,} episodes, but the budget holds "
                f"at most {int(episodes):,}."
            )
