"""`Spec`, which joins the blocks. Every default stands once, beside its key."""

from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Field,
    model_validator,
)
from pydantic_core import to_jsonable_python

from harness.migrations import FORMAT_VERSION
from harness.spec import overrides
from harness.spec.blocks.algorithm import AlgorithmSpec
from harness.spec.blocks.algorithms import AnyAlgorithmSpec
from harness.spec.blocks.criteria import Curriculum, Lesson, Statistic, StopSpec
from harness.spec.blocks.environment import AnyEnvSpec, MeltingPotSpec, spec_defaults_for
from harness.spec.blocks.learning import PoliciesSpec, ShapingSpec
from harness.spec.blocks.network import NetworkSpec
from harness.spec.blocks.partners import (
    BACKGROUND,
    LEARNER,
    PAST,
    PopulationSpec,
    SelfPlaySpec,
    past_of,
)
from harness.spec.blocks.reporting import EvaluationSpec, WandbSpec
from harness.spec.blocks.resources import ResourcesSpec
from harness.spec.blocks.running import CallbackSpec, CheckpointsSpec, FaultsSpec, InitSpec
from harness.spec.blocks.stock import StockSpec
from harness.spec.blocks.sweep import Substrates, SweepSpec, with_first_substrate
from harness.spec.draft import expand_shorthand
from harness.spec.patterns import first_match
from harness.spec.quantities import Count, Flag, Name, OneOrMany, Text
from harness.spec.section import (
    PositiveCount,
    Section,
    one_of,
    without_nulls,
)

# The modules of the code that shipped experiments name.
RECIPES = "harness.recipes."


def _check_format(version: int) -> int:
    if version > FORMAT_VERSION:
        raise ValueError(f"{version} is newer than this release reads. Upgrade marl-harness.")
    return version


class Spec(Section):
    """The checked settings of one run, or of one phase, with every default filled in."""

    format_version: Annotated[PositiveCount, AfterValidator(_check_format)] = FORMAT_VERSION
    # Names the folder of its runs. By default the file's name.
    name: Name
    description: Text | None = None
    seed: Annotated[Count, Field(ge=0)] = 0
    # The number of runs to train, with consecutive seeds from `seed` on.
    seeds: Annotated[Count, Field(gt=0, le=1000)] | None = None
    # Makes it a suite, which has those runs for each of these, in place of `env.substrate`.
    substrates: Substrates | None = None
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
    # Beyond so many, episodes.jsonl has only a sample. By default it has all, except on a GPU.
    log_episodes: PositiveCount | None = None
    # Write report.html when the run finishes.
    report: Flag = True
    init_from: InitSpec | None = None
    # Play without learning, with actions chosen in this way.
    inference: Annotated[Text, one_of("sampled", "greedy")] | None = None
    callbacks: Annotated[list[CallbackSpec], OneOrMany] = Field(default_factory=list)
    # Folders that hold the user's modules.
    python_path: Annotated[list[Text], OneOrMany] = Field(default_factory=list)

    @classmethod
    def with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        data = {"stop": {}, "algorithm": {}, **data}
        if "substrates" in data:
            data = {"seeds": 1, **with_first_substrate(data)}
        for switch in ("self_play", "wandb"):
            if isinstance(data.get(switch), bool):
                data[switch] = {} if data[switch] else None
        for key, defaults in spec_defaults_for(data).items():
            block = without_nulls(expand_shorthand(key, data.get(key)) or data.get(key, {}))
            if isinstance(block, dict):
                data[key] = {**defaults, **block}
        return overrides.fill_in(data)

    @model_validator(mode="after")
    def _lessons_fit_the_game(self) -> Self:
        for lesson in self.lessons().values():
            if lesson.env:
                self.env.changed_by(lesson.env)
        return self

    @model_validator(mode="after")
    def _can_be_a_suite(self) -> Self:
        if self.substrates and self.sweep:
            raise ValueError("a suite has no `sweep`. Train one for each setting, and report all.")
        is_published = isinstance(self.env, MeltingPotSpec) and not self.env.config
        if self.substrates and (not is_published or self.env.has_bot_slots):
            raise ValueError("`env` names another game than `substrates`. Leave one of them out.")
        return self

    @property
    def is_group(self) -> bool:
        """Whether the spec stands for several runs: seeds, a suite or a sweep."""
        return self.seeds is not None or self.sweep is not None

    def network_for(self, policy: str) -> NetworkSpec:
        """Return a policy's `network` block, with its override and its algorithm's fixed keys."""
        override = first_match(self.policies.overrides, policy)
        network = (override and override.network) or self.network
        fixed = self.algorithm_for(policy).needs.fixed_network
        return network.model_copy(update=fixed) if fixed else network

    def algorithm_for(self, policy: str) -> AlgorithmSpec:
        """Return a policy's `algorithm` block, which is its override's if it has one."""
        override = first_match(self.policies.overrides, policy)
        return (override and override.algorithm) or self.algorithm

    def shares_rows(self, policy: str) -> bool:
        """Return whether all that is played in a policy's slots must reach the learners together.

        That includes what guests play, and what the policy plays while it is frozen.
        """
        return self.algorithm_for(policy).needs.team_batches or self.aligns_all_agents

    @property
    def aligns_all_agents(self) -> bool:
        """Whether any algorithm or reward model sees all agents' steps."""
        blocks = self.blocks("algorithm").values()
        return any(part.sees_all_agents for block in blocks for part in block.parts)

    def plays_itself(self, policy: str) -> bool:
        """Return whether a policy takes part in self-play."""
        return self.self_play is not None and self.self_play.includes(policy)

    @property
    def league(self) -> SelfPlaySpec | None:
        """Which policies have snapshots and how many, for self-play or for a mix with `past`."""
        if self.population and self.population.has(PAST):
            return SelfPlaySpec(**self.population.settings_of(PAST))
        return self.self_play

    @property
    def has_bots(self) -> bool:
        """Whether any bot plays in training."""
        return self.env.has_bot_slots or bool(self.population and self.population.bots)

    def guest_names(self, policies: Iterable[str]) -> list[str]:
        """Return the names under which guests appear in statistics, given the run's policies."""
        mixed = [name for name in self.population.mix if name != LEARNER] if self.population else []
        mixed += [BACKGROUND] if self.env.has_bot_slots else []
        return [*mixed, *(past_of(name) for name in policies if self.plays_itself(name))]

    def blocks(self, name: str) -> dict[str, Any]:
        """Return every block of this name, by dotted key: top-level, overrides' and lessons'."""
        owners: dict[str, Section] = {
            f"policies.overrides.{pattern}": override
            for pattern, override in self.policies.overrides.items()
        }
        owners.update(self.lessons())
        blocks = {name: getattr(self, name)}
        for key, owner in owners.items():
            if block := getattr(owner, name, None):
                blocks[f"{key}.{name}"] = block
        return blocks

    def curricula(self) -> dict[str, list[Lesson]]:
        """Return each curriculum's lessons, by name. A plain list of lessons has the name ""."""
        if isinstance(self.curriculum, dict):
            return self.curriculum
        return {"": self.curriculum} if self.curriculum else {}

    def lessons(self) -> dict[str, Lesson]:
        """Return every lesson, by its dotted key."""
        return {
            ".".join(filter(None, ["curriculum", name, str(index)])): lesson
            for name, lessons in self.curricula().items()
            for index, lesson in enumerate(lessons)
        }

    def policy_patterns(self) -> list[tuple[str, str]]:
        """Return (dotted key, name or pattern) for each place where the spec names policies."""
        found = [("policies.frozen", pattern) for pattern in self.policies.frozen]
        found += [("policies.overrides", pattern) for pattern in self.policies.overrides]
        found += [("stop.policy_agent_steps", pattern) for pattern in self.stop.policy_agent_steps]
        if self.self_play:
            found += [("self_play.policies", pattern) for pattern in self.self_play.policies]
        for key, statistic in self.statistics().items():
            if statistic.policy:
                found.append((f"{key}.policy", statistic.policy))
        if self.sweep and self.sweep.policy:
            found.append(("sweep.policy", self.sweep.policy))
        for key, lesson in self.lessons().items():
            if lesson.until and lesson.until.policy:
                found.append((f"{key}.until.policy", lesson.until.policy))
        return found

    def references(self) -> list[str]:
        """Return all the user's code that the spec names, each as `module:name`."""
        return [*self._runner_references(), *self.learner_code()]

    def learner_code(self) -> list[str]:
        """Return the user's algorithms and reward models, which only learners run."""
        blocks = self.blocks("algorithm").values()
        return [part.name for block in blocks for part in block.parts if part.is_users]

    def network_code(self) -> list[str]:
        """Return the user's code that is part of the networks or is given them, and may hook in."""
        classes = [block.users_class for block in self.blocks("network").values()]
        names = [*self.learner_code(), *(each.name for each in self.callbacks), *classes]
        return [name for name in names if name and not name.startswith(RECIPES)]

    @property
    def graphs_networks(self) -> bool:
        """Whether the networks' passes may be CUDA graphs, whose replays run no Python."""
        stated = self.resources.cuda_graphs
        return not self.network_code() if stated is None else stated

    def runner_code(self) -> list[str]:
        """Return the `references` that run in the runners, without the shipped recipes."""
        references = self._runner_references()
        return [each for each in references if not each.startswith(RECIPES)]

    def _runner_references(self) -> list[str]:
        names = [block.users_class for block in self.blocks("network").values()]
        names += [block.function for block in self.blocks("shaping").values()]
        if isinstance(self.algorithm, StockSpec):
            names.append(self.algorithm.config)
        if self.population:
            names += [guest.script for guest in self.population.guests.values()]
        callbacks = [callback.name for callback in self.callbacks]
        return [*callbacks, *self.env.references(), *filter(None, names)]

    def user_packages(self) -> set[str]:
        """Return the top-level modules of the user's code."""
        packages = {reference.replace(":", ".").split(".")[0] for reference in self.references()}
        return packages - {"envs", "harness"}

    def statistics(self) -> dict[str, Statistic]:
        """Return every statistic that a criterion watches, by its dotted key."""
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
        """Return plain data that resolves to this spec again."""
        data: dict[str, Any] = _with_lists(self.model_dump(exclude_none=True))
        overrides.reduce_to_differences(data)
        if self.algorithm.is_stock:  # Its config has the networks.
            del data["network"]
        if self.substrates:  # It only stands in for them, to be checked.
            del data["env"]["substrate"]
        return data


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_lists(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_with_lists(member) for member in value]
    # A user's settings may have paths or enums.
    return value if type(value) in (str, int, float, bool) else to_jsonable_python(value)
