"""The `self_play` and `population` blocks, which fill some slots with guests."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from envs.errors import suggest
from harness.spec.patterns import matches
from harness.spec.quantities import Count, Name, Number, OneOrMany, Text, WeightsChoice
from harness.spec.schedule import Schedule, ShareSchedule
from harness.spec.section import (
    PositiveCount,
    Reference,
    Section,
    Share,
    is_reference,
    one_of,
    without_nulls,
)

# The names in `population.mix` that need no entry under `guests`.
LEARNER, RANDOM, IDLE = "learner", "random", "idle"
# So do the learner with random actions mixed in, and its snapshots. A guest may take these names.
NOISY, PAST = "noisy", "past"
# The keys of `population` that only these have a use for, with their defaults.
_KEYS_OF: dict[str, dict[str, Any]] = {
    NOISY: {"noise": 0.3},
    PAST: {"save_every": 1_000_000, "window": 4},
}
# The name under which the bots of `env.scenario` appear in a run's statistics.
BACKGROUND = "background"


def past_of(policy: str) -> str:
    """Return the name under which a policy's snapshots appear in statistics."""
    return f"{policy} (opponent)"


class SelfPlaySpec(Section):
    """The `self_play` block. Intervals are in agent steps of the policies that are learning."""

    # Names or patterns of the policies that take part. Any other learns, whichever team it is on.
    policies: Annotated[list[Text], OneOrMany] = Field(default=["*"], min_length=1)
    save_every: PositiveCount = 20_000
    # The number of snapshots that are kept of each policy.
    window: Annotated[Count, Field(gt=0, le=1000)] = 10
    # The share of matches against the current weights.
    latest: Share = 0.5
    # `priority` prefers the snapshots that the learner does worst against.
    sampling: Annotated[Text, one_of("uniform", "priority")] = "uniform"
    # How long a game keeps its opponents. With 0 they are drawn for every episode.
    swap_every: Annotated[Count, Field(ge=0)] = 0
    # How long one team learns before the next takes its turn.
    team_change: PositiveCount = 100_000
    initial_elo: Number = 1200.0
    # The most that one match moves a rating.
    elo_k: Annotated[Number, Field(gt=0)] = 16.0

    def includes(self, policy: str) -> bool:
        """Return whether a policy takes part in self-play."""
        return any(matches(pattern, policy) for pattern in self.policies)


class GuestSpec(Section):
    """Frozen policies from other runs, one of Melting Pot's bots, or a user's scripted policy."""

    # A run, or a folder of seeds or trials.
    run: Text | None = None
    bot: Text | None = None
    script: Reference | None = None
    # Keyword arguments for the script's constructor.
    args: dict[Text, Any] | None = None
    # By default that run's only policy.
    policy: Text | None = None
    weights: WeightsChoice = "latest"

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        if is_reference(value):
            return {"script": value}
        return {"run": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(source is not None for source in (self.run, self.bot, self.script)) != 1:
            raise ValueError(
                "needs either `run`, a run's folder, or `bot`, a bot's name, or `script`, a "
                "module:Class."
            )
        if not self.run and (self.policy or self.weights != "latest"):
            what = "a bot" if self.bot else "a script"
            raise ValueError(f"{what} has no `policy` and no `weights`. Leave them out.")
        if self.args and not self.script:
            raise ValueError("only a script takes `args`. Leave them out.")
        return self


class PopulationChange(Section):
    """A lesson's `population` block."""

    share: ShareSchedule


class PopulationSpec(Section):
    """The `population` block: who may fill the agents' slots, and how often."""

    # The weight of `learner`, `random`, `idle`, `noisy`, `past` and each guest, in a slot's draw.
    mix: Annotated[dict[Text, Annotated[Number, Field(ge=0)]], BeforeValidator(without_nulls)]
    # Frozen policies from other runs, and bots.
    guests: Annotated[dict[Name, GuestSpec], BeforeValidator(without_nulls)] = Field(
        default_factory=dict
    )
    # Names or patterns of the agents, or in Unity the behaviours, that are drawn. The rest learn.
    slots: Annotated[list[Text], OneOrMany] = Field(default=["*"], min_length=1)
    # The fewest learners among the agents with which an episode begins.
    min_learners: Annotated[Count, Field(ge=0)] = 1
    # The share of episodes whose slots are drawn. In the others, everyone learns.
    share: ShareSchedule = Schedule.constant(1)
    # The share of `noisy`'s actions that are random.
    noise: Share | None = None
    # For `past`: the agent steps of a policy between its snapshots, and how many are kept.
    save_every: PositiveCount | None = None
    window: Annotated[Count, Field(gt=0, le=1000)] | None = None

    @model_validator(mode="after")
    def _names_agree(self) -> Self:
        known = [LEARNER, RANDOM, IDLE, *self.guests]
        if len({name.lower() for name in known}) < len(known):
            raise ValueError(f"guests need names of their own, and not {', '.join(known[:3])}.")
        for name, keys in _KEYS_OF.items():
            known.append(name)
            for key in keys:
                if getattr(self, key) is not None and not self.has(name):
                    raise ValueError(f"{key} is for `{name}`. Give that a weight in mix.")
        for name in self.mix.keys() - set(known):
            raise ValueError(f"mix has '{name}', which is not a guest. {suggest(name, known)}")
        for name in self.guests.keys() - self.mix.keys():
            raise ValueError(f"the guest '{name}' would never play. Give it a weight in mix.")
        if not 0 < sum(self.mix.values()) < float("inf"):
            raise ValueError("mix needs a weight above 0.")
        return self

    @property
    def bots(self) -> dict[str, str]:
        """The bot that each of the guests is, for those that are one."""
        return {name: guest.bot for name, guest in self.guests.items() if guest.bot}

    @property
    def scripts(self) -> dict[str, GuestSpec]:
        """The guests that are scripted policies."""
        return {name: guest for name, guest in self.guests.items() if guest.script}

    def has(self, name: str) -> bool:
        """Return whether the mix has the built-in partner of this name."""
        return name in self.mix and name not in self.guests

    def settings_of(self, name: str) -> dict[str, Any]:
        """Return the values of the keys that belong to `noisy` or to `past`."""
        return _KEYS_OF[name] | self.model_dump(include=set(_KEYS_OF[name]), exclude_none=True)

    def draws_for(self, slot: str) -> bool:
        """Return whether the slot of this name is filled by a draw from `mix`."""
        return any(matches(pattern, slot) for pattern in self.slots)
