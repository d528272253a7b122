"""A run's progress in words and figures, for the live view and the log alike."""

from collections import deque
from typing import Literal

from harness.metrics.counters import Counters, budget_shares, budget_used
from harness.metrics.records import MetricsLine, RecentStatistics, RunStatistics
from harness.spec.model import Spec
from harness.spec.quantities import format_duration
from harness.text import counted, figure

NO_EPISODE = "no episode has ended yet"

_PARTS = {
    "simulator": ("sampling/simulator", "sampling/reset", "sampling/decoding"),
    "acting": ("sampling/acting",),
    "learning": ("learning",),
}


class Pace:
    """A run's rates over its last 20 updates. A single update varies with the resets in it."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._updates: deque[MetricsLine] = deque(maxlen=20)

    def add(self, metrics: MetricsLine) -> None:
        """Add an update's line of metrics."""
        self._updates.append(metrics)

    @property
    def latest(self) -> MetricsLine:
        """The last update's line of metrics."""
        return self._updates[-1]

    @property
    def done(self) -> float:
        """The share of the run's budget that is used, from 0 to 1."""
        return budget_used(self._spec.stop, Counters.from_data(self.latest))

    def rate(self, name: Literal["env_steps_per_second", "agent_steps_per_second"]) -> float:
        """Return the mean of this rate, with each update weighted by its duration."""
        steps = sum(update[name] * update["update_seconds"]["total"] for update in self._updates)
        return steps / self._seconds("total")

    def seconds_left(self) -> float | None:
        """Return the time until the nearest budget is used up. A target may end the run sooner."""
        now = Counters.from_data(self.latest)
        then = Counters.from_data(self._updates[0]) if len(self._updates) > 1 else Counters()
        before = budget_shares(self._spec.stop, then)
        estimates = [
            max(0, 1 - share) * (now.seconds - then.seconds) / gain
            for name, share in budget_shares(self._spec.stop, now).items()
            if (gain := share - before[name]) > 0
        ]
        return min(estimates, default=None)

    def split(self) -> dict[str, float]:
        """Return the shares of the time that the simulator, acting, learning and the rest took."""
        total = self._seconds("total")
        shares = {part: sum(map(self._seconds, names)) / total for part, names in _PARTS.items()}
        return {**shares, "other": max(0.0, 1 - sum(shares.values()))}

    def _seconds(self, name: str) -> float:
        return float(sum(update["update_seconds"].get(name, 0) for update in self._updates))


def position(pace: Pace) -> str:
    """Return how far the run has come, with its time left, lessons and ratings."""
    latest = pace.latest
    parts = [
        f"{pace.done:.0%}",
        f"{latest['env_steps']:,} env steps",
        counted(latest["episodes"], "episode"),
    ]
    if (left := pace.seconds_left()) is not None:
        parts.append(f"{format_duration(left)} left")
    if lesson := latest.get("lesson"):
        named = lesson if isinstance(lesson, dict) else {"lesson": lesson}
        parts += [f"{curriculum} {name}" for curriculum, name in named.items()]
    ratings = latest["self_play"]["elo"] if "self_play" in latest else {}
    return ", ".join([*parts, *(f"Elo of {name} {elo:,.0f}" for name, elo in ratings.items())])


def speed(pace: Pace) -> str:
    """Return the steps per second, and where the time goes."""
    split = ", ".join(f"{part} {share:.0%}" for part, share in pace.split().items())
    if flow := pace.latest.get("pipeline"):
        idle = f"learner idle {flow['learner_idle']:.0%}, runners idle {flow['runner_idle']:.0%}"
        split = f"{idle}, lag {flow['policy_lag']:.1f}, queue {flow['queue_depth']}"
    env_steps = pace.rate("env_steps_per_second")
    agent_steps = pace.rate("agent_steps_per_second")
    rates = f"{env_steps:,.0f} env steps/s, {agent_steps:,.0f} agent steps/s"
    is_untimed = pace.latest["update_seconds"].keys() == {"total"}  # As RLlib's algorithms are.
    return rates if is_untimed else f"{rates} ({split})"


def returns(statistics: RunStatistics) -> str:
    """Return each policy's recent return per capita."""
    if statistics["return_per_capita"] is None:
        return NO_EPISODE
    policies = statistics["policies"].items()
    return "return " + ", ".join(f"{name} {figure(p['return_per_capita'])}" for name, p in policies)


def behaviour(recent: RecentStatistics) -> str:
    """Return the recent counts of events per capita."""
    return ", ".join(f"{name} {figure(count)}" for name, count in recent["behaviour"].items())


def one_line(pace: Pace) -> str:
    """Return the whole progress as one line, for a log."""
    parts = [position(pace), returns(pace.latest), behaviour(pace.latest), speed(pace)]
    return " | ".join(filter(None, parts))
