"""The shaping weights and environment parameters that hold at one point of a run."""

import functools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.metrics.counters import Counters
from harness.metrics.lessons import by_curriculum
from harness.metrics.records import LessonNames, Measures
from harness.spec.blocks.algorithm import AlgorithmSpec
from harness.spec.blocks.environment import EnvSpec
from harness.spec.blocks.learning import ShapingSpec
from harness.spec.blocks.parameter import Parameter
from harness.spec.blocks.preferences import PREFERENCES, Draw
from harness.spec.model import Spec
from harness.spec.patterns import first_match


@dataclass(frozen=True)
class ShapingWeights:
    """A `ShapingSpec` with each schedule replaced by its present value."""

    sharing: float = 0.0
    bonuses: dict[str, float] = field(default_factory=dict)
    svo: float = 0.0
    altruism: float = 0.0
    envy: float = 0.0
    guilt: float = 0.0
    memory: float = 0.0
    # The preferences that each player draws, which are 0 above. A loop adds the values [seats].
    drawn: dict[str, Draw] = field(default_factory=dict)
    by_seat: dict[str, Any] = field(default_factory=dict)
    # Whether the teammates' rewards are added, as the policy's algorithm asks.
    adds_teammates: bool = False
    function: str | None = None
    function_args: dict[str, Any] = field(default_factory=dict)

    @property
    def is_social(self) -> bool:
        """Whether an agent's shaped reward depends on its teammates' rewards."""
        return self.has(*PREFERENCES) or self.adds_teammates

    def has(self, *preferences: str) -> bool:
        """Return whether any of these preferences is drawn, or is not 0."""
        return any(getattr(self, name) or name in self.drawn for name in preferences)

    def weights(self) -> dict[str, float | Measures]:
        """Return the weights for a metrics line, without those that are drawn or an unused 0."""
        social = {name: getattr(self, name) for name in ("svo", "altruism", "envy", "guilt")}
        used = {name: value for name, value in social.items() if value}
        sharing = {} if "sharing" in self.drawn else {"sharing": self.sharing}
        return {**sharing, "bonuses": self.bonuses, **used}


@dataclass(frozen=True)
class EnvSettings:
    """What the runners must know about lessons and schedules in order to play one update."""

    shaping: ShapingWeights = ShapingWeights()
    # By the patterns of `policies.overrides`.
    policy_shaping: dict[str, ShapingWeights] = field(default_factory=dict)
    parameters: dict[str, Parameter] = field(default_factory=dict)
    # The `env` block, if lessons have changed it.
    env: EnvSpec | None = None
    lesson: LessonNames | None = None
    # How many lessons so far have asked for a reset.
    resets: int = 0
    # Whether shaping can pay an agent at a step that has no reward and no event.
    shapes_every_step: bool = False
    # Whether the run draws or shows any social preference.
    has_preferences: bool = False
    # The present value of `population.share`.
    mixed_share: float = 1.0

    @functools.cached_property
    def is_social(self) -> bool:
        """Whether one agent's shaped reward can depend on another's."""
        shapings = [self.shaping, *self.policy_shaping.values()]
        return self.shapes_every_step or any(each.is_social for each in shapings)

    @property
    def shapings_in_use(self) -> list[ShapingWeights]:
        """Those of all the weights that change a reward, apart from their functions."""
        shapings = [self.shaping, *self.policy_shaping.values()]
        return [each for each in shapings if each.is_social or each.bonuses]

    def shaping_for(self, policy: str) -> ShapingWeights:
        """Return the weights that shape this policy's rewards."""
        return (self.policy_shaping and first_match(self.policy_shaping, policy)) or self.shaping


def env_settings_at(
    spec: Spec, lesson_indices: Mapping[str, int], counters: Counters
) -> EnvSettings:
    """Return the settings at these lessons and counters. A lesson keeps what it does not set."""
    begun = {
        name: lessons[: lesson_indices.get(name, 0) + 1]
        for name, lessons in spec.curricula().items()
    }
    lessons = [lesson for so_far in begun.values() for lesson in so_far]
    layers = [spec.shaping, *(lesson.shaping for lesson in lessons)]
    parameters = dict(spec.env.game_parameters())
    env = None
    for lesson in lessons:
        parameters |= lesson.parameters
        if lesson.env:
            env = (env or spec.env).changed_by(lesson.env)
    mixes = [each for each in (spec.population, *(own.population for own in lessons)) if each]
    return EnvSettings(
        shaping=_shaping_weights(layers, spec.algorithm, counters),
        policy_shaping={
            pattern: _shaping_weights(
                [*layers, *filter(None, [override.shaping])],
                override.algorithm or spec.algorithm,
                counters,
            )
            for pattern, override in spec.policies.overrides.items()
        },
        parameters=parameters,
        env=env,
        lesson=by_curriculum({name: so_far[-1].name for name, so_far in begun.items()}),
        resets=sum(lesson.reset for lesson in lessons),
        shapes_every_step=any(s.inequity or s.function for s in spec.blocks("shaping").values()),
        has_preferences=has_preferences(spec),
        mixed_share=mixes[-1].share.at(counters.env_steps, counters.agent_steps) if mixes else 1.0,
    )


def has_preferences(spec: Spec) -> bool:
    """Return whether a spec draws or shows any social preference."""
    blocks = spec.blocks("shaping").values()
    is_drawn = any(isinstance(each, Draw) for own in blocks for each in _preferences(own).values())
    return is_drawn or any(each.preferences for each in spec.blocks("network").values())


def shown_preferences(spec: Spec, policy: str) -> dict[str, Draw]:
    """Return the preferences that a policy is shown, as they are at the end of its training."""
    curricula = spec.curricula()
    stages = [{name: index} for name, own in curricula.items() for index in range(len(own))]
    stages.append({name: len(own) - 1 for name, own in curricula.items()})
    end = Counters(env_steps=sys.maxsize, agent_steps=sys.maxsize)
    *_, last = every = [env_settings_at(spec, each, end).shaping_for(policy) for each in stages]
    if (names := spec.network_for(policy).preferences) is None:
        names = [name for each in every for name in each.drawn]
    shown = [name for name in PREFERENCES if name in names]
    return {name: last.drawn.get(name) or Draw(value=getattr(last, name)) for name in shown}


def _preferences(shaping: ShapingSpec) -> dict[str, Any]:
    """Return the `Schedule` or `Draw` of each preference that a block sets."""
    given = {**dict(shaping), **dict(shaping.inequity or ())}
    return {name: given[name] for name in PREFERENCES if given.get(name) is not None}


def _shaping_weights(
    layers: Sequence[ShapingSpec], algorithm: AlgorithmSpec, counters: Counters
) -> ShapingWeights:
    """Return the present values of the layers' schedules. A later layer overrides an earlier."""
    now = counters.env_steps, counters.agent_steps
    values: dict[str, Any] = {"bonuses": {}, "adds_teammates": algorithm.needs.team_rewards}
    given = {name: each for layer in layers for name, each in _preferences(layer).items()}
    values["drawn"] = {name: each for name, each in given.items() if isinstance(each, Draw)}
    values |= {name: each.at(*now) for name, each in given.items() if name not in values["drawn"]}
    for layer in layers:
        if layer.inequity:
            values["memory"] = layer.inequity.memory
        values["bonuses"] |= {event: bonus.at(*now) for event, bonus in layer.bonuses.items()}
        if layer.function not in (None, values.get("function")):
            values |= {"function": layer.function, "function_args": {}}
        values["function_args"] = values.get("function_args", {}) | (layer.function_args or {})
    return ShapingWeights(**values)
