"""A whole spec. Every default stands once, beside its key."""

from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from harness.spec import overrides
from harness.spec.algorithm import AlgorithmSpec
from harness.spec.algorithms import AnyAlgorithmSpec
from harness.spec.criteria import Curriculum, Lesson, Statistic, StopSpec
from harness.spec.draft import expand_shorthand
from harness.spec.environment import AnyEnvSpec, spec_defaults_for
from harness.spec.learning import PoliciesSpec, ShapingSpec, without_removed
from harness.spec.network import NetworkSpec
from harness.spec.partners import LEARNER, PopulationSpec, SelfPlaySpec, past_of
from harness.spec.patterns import first_match
from harness.spec.quantities import Count, Flag, Name, Number, OneOrMany, Text
from harness.spec.reporting import EvaluationSpec, WandbSpec
from harness.spec.section import PositiveCount, PositiveDuration, Reference, Section, one_of
from harness.spec.sweep import SweepSpec

SPEC_FORMAT = 1


class CheckpointsSpec(Section):
    # Whichever comes first, counted from the last checkpoint.
    every: PositiveDuration = 60.0
    every_env_steps: PositiveCount | None = None
    every_agent_steps: PositiveCount | None = None
    # Besides each policy's best. The second is what a damaged first falls back on.
    keep: PositiveCount = 3


class ResourcesSpec(Section):
    # Processes that play. With 0, the learner's process plays. The kind of
    # environment may choose other defaults for these two.
    runners: Annotated[Count, Field(ge=0, le=10_000)] = 2
    envs_per_runner: Annotated[Count, Field(gt=0, le=10_000)] = 1
    # By default one for each GPU. A single learner lives in the trial's process.
    learners: Annotated[Count, Field(ge=0, le=1000)] = 0
    # In all, split evenly between the learners. Runners act on the CPU.
    gpus: Annotated[Number, Field(ge=0, le=1000)] = 0.0
    # Seeds or trials that train at once. By default as many as there are cores for.
    concurrent_runs: PositiveCount | None = None
    # How long a cluster that is too small gets to grow.
    wait: PositiveDuration = 900.0

    @model_validator(mode="after")
    def _gpus_can_be_split(self) -> Self:
        share = self.gpus / self.learner_count
        if share not in (0, 1) and (share > 1 or self.learner_count > 1):
            raise ValueError(
                f"{self.gpus:g} GPUs cannot be split between {self.learner_count} learners. "
                "Give each learner one GPU, or a single learner part of one."
            )
        return self

    @property
    def learner_count(self) -> int:
        return self.learners or max(1, int(self.gpus))

    @property
    def runner_count(self) -> int:
        return max(1, self.runners)

    @property
    def env_count(self) -> int:
        return self.runner_count * self.envs_per_runner

    def bundles(self) -> list[dict[str, float]]:
        """What each process needs: the trial, its runners in order, then any separate learners."""
        learner = {"CPU": 1.0, "GPU": self.gpus / self.learner_count}
        runners = [{"CPU": 1.0}] * self.runners
        if self.learner_count == 1:
            return [learner, *runners]
        return [{"CPU": 1.0}, *runners, *[learner] * self.learner_count]


class FaultsSpec(Section):
    # Runners and simulators that may be replaced in any stretch of time as long as `within`.
    max_restarts: Annotated[Count, Field(ge=0)] = 3
    within: PositiveDuration = 3600.0
    # How long one step or reset may take before the simulator counts as hung.
    hang_timeout: PositiveDuration = 120.0


class InitSpec(Section):
    # A run folder. In a phase, by default the phase before.
    run: Text | None = None
    weights: Annotated[Text, one_of("latest", "best")] = "latest"
    # From names or patterns of the new policies to the old ones. Those left out start afresh.
    # By default each takes its namesake, or the only one that there is.
    policies: dict[Text, Text] | None = None
    # Load the layers that fit, and start the others afresh.
    partial: Flag = False

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"run": value} if isinstance(value, str) else value


def _check_format(version: int) -> int:
    if version > SPEC_FORMAT:
        raise ValueError(f"{version} is newer than this release reads. Upgrade marl-harness.")
    return version


class Spec(Section):
    format_version: Annotated[PositiveCount, AfterValidator(_check_format)] = SPEC_FORMAT
    # Names the folder of its runs. By default the file's name.
    name: Name
    description: Text | None = None
    seed: Annotated[Count, Field(ge=0)] = 0
    # So many runs, with this seed and those after it.
    seeds: Annotated[Count, Field(gt=0, le=1000)] | None = None
    sweep: SweepSpec | None = None
    env: AnyEnvSpec
    policies: PoliciesSpec = Field(default_factory=PoliciesSpec)
    network: NetworkSpec = Field(default_factory=NetworkSpec)
    algorithm: AnyAlgorithmSpec
    shaping: ShapingSpec = Field(default_factory=ShapingSpec)
    self_play: SelfPlaySpec | None = None
    population: PopulationSpec | None = None
    curriculum: Curriculum = Field(default_factory=list)
    stop: StopSpec
    checkpoints: CheckpointsSpec = Field(default_factory=CheckpointsSpec)
    resources: ResourcesSpec = Field(default_factory=ResourcesSpec)
    faults: FaultsSpec = Field(default_factory=FaultsSpec)
    evaluation: EvaluationSpec | None = None
    wandb: WandbSpec | None = None
    # Write report.html when the run finishes.
    report: Flag = True
    init_from: InitSpec | None = None
    # Play without learning, with actions chosen in this way.
    inference: Annotated[Text, one_of("sampled", "greedy")] | None = None
    callbacks: Annotated[list[Reference], OneOrMany] = Field(default_factory=list)
    # Folders that hold the user's modules.
    python_path: Annotated[list[Text], OneOrMany] = Field(default_factory=list)

    @classmethod
    def with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        data = {"stop": {}, "algorithm": {}, **data}
        for switch in ("self_play", "wandb"):
            if isinstance(data.get(switch), bool):
                data[switch] = {} if data[switch] else None
        for key, defaults in spec_defaults_for(data).items():
            block = without_removed(expand_shorthand(key, data.get(key)) or data.get(key, {}))
            if isinstance(block, dict):
                data[key] = {**defaults, **block}
        return overrides.completed(data)

    @property
    def is_group(self) -> bool:
        """Whether it stands for several runs."""
        return self.seeds is not None or self.sweep is not None

    def network_for(self, policy: str) -> NetworkSpec:
        own = first_match(self.policies.overrides, policy)
        network = (own and own.network) or self.network
        fixed = self.algorithm_for(policy).needs.fixed_network
        return network.model_copy(update=fixed) if fixed else network

    def algorithm_for(self, policy: str) -> AlgorithmSpec:
        own = first_match(self.policies.overrides, policy)
        return (own and own.algorithm) or self.algorithm

    def plays_itself(self, policy: str) -> bool:
        return self.self_play is not None and self.self_play.includes(policy)

    def guest_names(self, policies: Iterable[str]) -> list[str]:
        """Those who play and have statistics, besides these policies."""
        mixed = [name for name in self.population.mix if name != LEARNER] if self.population else []
        return [*mixed, *(past_of(name) for name in policies if self.plays_itself(name))]

    def blocks(self, name: str) -> dict[str, Any]:
        """By key: the spec's own block of that name, and each policy's and lesson's."""
        holders = {f"policies.overrides.{k}": own for k, own in self.policies.overrides.items()}
        owners = {**holders, **self.lessons()}.items()
        found = {f"{key}.{name}": getattr(owner, name, None) for key, owner in owners}
        return {name: getattr(self, name), **{key: own for key, own in found.items() if own}}

    def curricula(self) -> dict[str, list[Lesson]]:
        """A single one, written as a plain list, has the empty name."""
        if isinstance(self.curriculum, dict):
            return self.curriculum
        return {"": self.curriculum} if self.curriculum else {}

    def lessons(self) -> dict[str, Lesson]:
        """Every lesson, by its key."""
        return {
            ".".join(filter(None, ["curriculum", name, str(index)])): lesson
            for name, lessons in self.curricula().items()
            for index, lesson in enumerate(lessons)
        }

    def policy_patterns(self) -> list[tuple[str, str]]:
        """Each key that names policies, with its name or pattern."""
        found = [("policies.frozen", pattern) for pattern in self.policies.frozen]
        found += [("policies.overrides", pattern) for pattern in self.policies.overrides]
        found += [("stop.policy_agent_steps", pattern) for pattern in self.stop.policy_agent_steps]
        found += (
            [("self_play.policies", p) for p in self.self_play.policies] if self.self_play else []
        )
        found += [(f"{key}.policy", s.policy) for key, s in self.statistics().items() if s.policy]
        found += [("sweep.policy", self.sweep.policy)] if self.sweep and self.sweep.policy else []
        ends = {key: lesson.until for key, lesson in self.lessons().items() if lesson.until}
        return found + [(f"{k}.until.policy", end.policy) for k, end in ends.items() if end.policy]

    def references(self) -> list[str]:
        """The user's own code, as `module:name`."""
        parts = [each.encoder for each in self.blocks("network").values()]
        parts += [each.function for each in self.blocks("shaping").values()]
        return [*self.callbacks, *self.env.references(), *filter(None, parts)]

    def user_packages(self) -> set[str]:
        """The top-level modules that `references` name."""
        named = {each.replace(":", ".").split(".")[0] for each in self.references()}
        return named - {"envs", "harness"}

    def statistics(self) -> dict[str, Statistic]:
        """Every statistic that a criterion watches, by its key."""
        found: dict[str, Statistic] = {
            f"stop.target.{index}": target for index, target in enumerate(self.stop.target)
        }
        if self.stop.plateau:
            found["stop.plateau"] = self.stop.plateau
        for key, lesson in self.lessons().items():
            if lesson.until and lesson.until.target:
                found[f"{key}.until.target"] = lesson.until.target
        return found

    def to_data(self) -> dict[str, Any]:
        """Plain data that resolves to this spec again."""
        data: dict[str, Any] = _with_lists(self.model_dump(exclude_none=True))
        overrides.reduce_to_differences(data)
        return data


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_lists(member) for key, member in value.items()}
    return [_with_lists(member) for member in value] if isinstance(value, list | tuple) else value
