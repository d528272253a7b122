"""What an evaluation asks its workers to play, and what they answer."""

import dataclasses
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from envs.meltingpot.scenarios import Scenario
from envs.seeding import derive_seed
from harness.data.plan import Guest, Plan
from harness.metrics.episodes import EpisodeRecord
from harness.spec.environment import Parameter
from harness.spec.reporting import MAX_LENGTH


@dataclass(frozen=True)
class Entrant:
    """One run's policies, and the game as they last knew it."""

    plan: Plan
    # None is uniform play.
    policies: Mapping[str, Guest] | None
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    # Lets a worker keep the networks between matches.
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def in_game_of(self, other: "Entrant") -> "Entrant":
        spec = self.plan.spec.model_copy(update={"env": other.plan.spec.env})
        plan = dataclasses.replace(self.plan, spec=spec)
        return dataclasses.replace(self, plan=plan, parameters=other.parameters)


@dataclass(frozen=True)
class Fixture:
    """A set of episodes whose results belong together."""

    name: str
    episodes: int
    seed: int
    # Indices of entrants. A second one fills half of the slots, as the background.
    sides: tuple[int, ...] = (0,)
    scenario: Scenario | None = None
    models: Path | None = None
    greedy: bool = False
    # Of its first episode.
    video: bool = False
    max_length: int = MAX_LENGTH


@dataclass(frozen=True)
class Match:
    """One episode of a fixture. In Unity, those that one start of a player gives."""

    fixture: Fixture
    number: int
    episodes: int = 1

    @property
    def seed(self) -> int:
        """The same whichever worker plays it, and whoever the entrants are."""
        scenario = self.fixture.scenario
        return derive_seed(self.fixture.seed, "match", scenario and scenario.name, self.number)


@dataclass(frozen=True)
class Standing:
    """A worker answers several times a second, so that a stop or a hang is noticed."""

    episodes: int = 0
    # Once the match is over.
    records: list[EpisodeRecord] | None = None
    video: bytes | None = None
    notes: tuple[str, ...] = ()
    # A crash, after which the match can be played again; and what would only recur.
    fault: str | None = None
    failure: str | None = None


def matches_of(fixture: Fixture, plan: Plan, workers: int) -> list[Match]:
    if not plan.discovers_policies:
        return [Match(fixture, number) for number in range(fixture.episodes)]
    # A player is slow to start. Two entrants change teams between its starts.
    sides = len(fixture.sides)
    count = min(fixture.episodes, -(-workers // sides) * sides)
    share, extra = divmod(fixture.episodes, count)
    return [Match(fixture, number, share + (number < extra)) for number in range(count)]


def for_playing(plan: Plan) -> Plan:
    """Only the run's own policies play, and nothing watches them."""
    env = plan.spec.env
    if env.kind == "unity":  # Training's players may hold its ports.
        env = env.model_copy(update={"base_port": None})
    alone: dict[str, object] = {"env": env, "self_play": None, "population": None, "callbacks": []}
    return dataclasses.replace(plan, spec=plan.spec.model_copy(update=alone), guests={})


def lacking_roles(scenario: Scenario, roles: Sequence[str]) -> list[str]:
    focal = {
        role for role, is_focal in zip(scenario.roles, scenario.is_focal, strict=True) if is_focal
    }
    return sorted(focal - set(roles))
