"""The interface through which the harness asks about a kind of environment."""

import functools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from envs.description import EnvDescription
from envs.digests import GameIdentity
from envs.games import Games
from envs.meltingpot.scenarios import Scenario
from envs.references import resolve
from harness.data.plan import Plan
from harness.errors import InputError
from harness.rollout.game import Game
from harness.spec.blocks.environment import EnvSpec
from harness.spec.model import Spec
from harness.spec.resolving import Phase
from harness.text import counted

if TYPE_CHECKING:  # Adapters need torch, which checking a spec does not.
    import torch

    from envs.batches.batch import Batch
    from envs.meltingpot.bots.players import BotPlayers
    from envs.meltingpot.device.bots import DeviceBot
    from envs.meltingpot.device.games import DeviceGames
    from harness.rollout.adapters.one_by_one import EnvAdapter
    from harness.rollout.stage import Stage

SpecT = TypeVar("SpecT", bound=EnvSpec)
# The values of `env.parameters` that the run may give the game: one mapping for each lesson.
ParameterSets = Sequence[Mapping[str, Any]]


class EnvKind(ABC, Generic[SpecT]):
    """Everything that differs between kinds of environment, for one `env` block.

    A new kind needs an `EnvSpec` subclass with its keys, a row in `ENV_KINDS`, and a subclass of
    this. Only `inspect` and `make_adapter` are required. The other defaults suit a game that is
    stepped in the runner's process and that declares its agents in advance.
    """

    # Whether each game is a separate process, which takes a core and has its own timeout.
    runs_in_own_process: ClassVar[bool] = False
    # Whether it has `make_games`, through which it is played as arrays.
    has_games: ClassVar[bool] = False
    # Whether every checkpoint also writes ONNX models, because the game's engine loads those.
    exports_with_checkpoints: ClassVar[bool] = False
    # What to tell a user whose image is too small for the convolutions.
    small_image_remedy: str = "Put its channels last"
    # What to add when a spec names an event that the game does not have.
    unknown_event_remedy: str = ""

    def __init__(self, env: SpecT) -> None:
        self.env = env
        # The seconds that `inspect` may wait for one call of the game.
        self.hang_timeout: float | None = None

    @abstractmethod
    def inspect(self, parameter_sets: ParameterSets, with_global_state: bool) -> EnvDescription:
        """Check the game, and return its agents, spaces and events. Raise `EnvSetupError`.

        With `with_global_state`, a game that has one also gives its shape. Its adapter must then
        set its `global_state`.
        """

    @abstractmethod
    def make_adapter(self, stage: "Stage", index: int) -> "EnvAdapter":
        """Return the adapter that plays the stage's game number `index`."""

    def make_batch(self, games: int, runner_index: int) -> "Batch":
        """Return so many games, if `inspect` has said `is_batch`. Raise `EnvSetupError`."""
        raise NotImplementedError

    @property
    def stated_games(self) -> int | None:
        """The number of games that the block itself gives a batch, if it does."""
        return None

    def make_env(self, game: Game, runner_index: int, index: int) -> Any:
        """Return one game as a `MultiAgentEnv`, for RLlib's own runners."""
        raise InputError("RLlib's own algorithms cannot play this kind of game. Use one of ours.")

    def make_games(self, game: Game, count: int) -> Games:
        """Return so many games that step together."""
        raise NotImplementedError

    def why_no_device_games(self) -> str | None:
        """Return why its games cannot play on a GPU, or None if it has `make_device_games`."""
        return "only Melting Pot's compiled engine runs on a GPU"

    def make_device_games(self, count: int, device: "torch.device") -> "DeviceGames":
        """Return so many games on a GPU, or raise `EnvSetupError` if that cannot play them."""
        raise NotImplementedError

    @property
    def can_build_ahead(self) -> bool:
        """Whether its games can prepare their next reset while the learner works."""
        return False

    @property
    def notices_hangs(self) -> bool:
        """Whether a game that hangs is noticed even if its runner has no process of its own."""
        return self.runs_in_own_process

    @property
    def can_run_in_threads(self) -> bool:
        """Whether its games release the GIL, never hang, and keep no state in the process."""
        return False

    # Checks and planning

    def problems(self, phase: Phase) -> Iterator[str]:
        """Yield the settings that this kind cannot work with, as `Phase.problem` words them."""
        return iter(())

    def warnings(self, plan: Plan) -> Iterator[str]:
        """Yield a sentence for each setting that has no effect on this kind."""
        return iter(())

    def missing_program(self) -> str | None:
        """Return why this machine cannot start the program in `env.path`, if it cannot."""
        return None

    def expected_policies(self, plan: Plan) -> list[str] | None:
        """Return the names of the policies that the run will have, or None if that is unknown."""
        return list(plan.policies)

    def possible_policies(self, plan: Plan) -> list[str] | None:
        """Return every policy name that the spec may refer to, or None if any name may occur."""
        return self.expected_policies(plan)

    def slot_names(self, plan: Plan) -> list[str]:
        """Return the names that `population.slots` is matched against."""
        return [str(agent) for agent in plan.assignment if agent not in plan.bot_slots]

    def policy_for_slot(self, plan: Plan, slot: str, team: str) -> str | None:
        """Return the policy that `plan` gives to the slot of this name, on this team."""
        agents = {str(agent): agent for agent in plan.assignment}
        return plan.policy_for(agents.get(slot, slot))

    def describe(self, plan: Plan) -> list[str]:
        """Return the lines that tell the user who will play."""
        agent_counts = Counter(each.policy for each in plan.trained_agents)
        policies = []
        for first, *others in dict.fromkeys(plan.pools.get(n, (n,)) for n in plan.policies):
            agents = counted(agent_counts[first], "agent")
            if others:
                policies.append(f"{first} to {others[-1]} (a pool for {agents})")
            else:
                policies.append(f"{first} ({agents}{', frozen' if plan.is_frozen(first) else ''})")
        lines = [f"Policies: {', '.join(policies)}."]
        if plan.bot_slots:
            lines.append(f"Bots play {counted(len(plan.bot_slots), 'agent')}.")
        return lines

    def describe_changeable(self) -> list[str]:
        """Return the lines with which a dry run shows what the `env` block can change."""
        return []

    def game_identity(self) -> GameIdentity | None:
        """Return which fork or build is played, by its content. Raise `EnvSetupError`.

        None stands for a published game, and for one that is only the user's Python code.
        This may import the modules that the block names.
        """
        return None

    def changeable_keys(self) -> list[str]:
        """Return the keys of the `env` block that may change when a run is resumed."""
        return ["parameters"]

    # Running

    @property
    def timeout(self) -> float:
        """Seconds that the game itself waits for an answer, or 0 if it sets no limit."""
        return 0.0

    @property
    def is_single_instance(self) -> bool:
        """Whether only one copy of the game can exist, as with the Unity Editor."""
        return False

    @property
    def has_fixed_ports(self) -> bool:
        """Whether two runs on one machine would compete for the same ports."""
        return False

    # Clusters

    @classmethod
    def ship(cls, code: Path) -> None:
        """Copy what other nodes need for this kind into `code`, the folder of shipped packages."""

    def level_files(self) -> dict[str, Path]:
        """Return the user's files that the game's engine loads, by their names in the level."""
        return {}

    def node_problems(self) -> Iterator[str]:
        """Yield what keeps the cluster node that this is called on from playing the game."""
        return iter(())

    # Evaluation

    @property
    def game(self) -> Hashable:
        """A value that is equal for two runs if they can play each other in cross-play."""
        return self.env.kind

    def for_evaluation(self) -> SpecT:
        """Return the `env` block for an evaluation, which may run beside training."""
        return self.env

    def why_no_video(self) -> str | None:
        """Return why this kind cannot be recorded, if it cannot."""
        return None

    # Scenarios: test games in which bots fill some slots. A kind overrides all of these or none.

    @property
    def substrate(self) -> str | None:
        """The name of the game whose scenarios the policies can be scored on."""
        return None

    def find_scenarios(self, name: str) -> dict[str, Scenario]:
        """Return the game's scenarios that a name or pattern stands for, or raise `InputError`."""
        raise InputError(f"Only Melting Pot has scenarios, such as '{name}'. Leave it out.")

    def in_scenario(self, plan: Plan, scenario: Scenario) -> Plan:
        """Return the plan with the scenario's agents, roles, teams and bots as its game."""
        raise NotImplementedError

    def with_bots_in(self, named: str) -> SpecT:
        """Return the `env` block with another folder of bots, or raise `InputError`."""
        raise InputError("Only Melting Pot has bots. Leave out their folder.")

    def bot_mismatch(self, bot: str, roles: Collection[str]) -> str | None:
        """Return why the bot of this name cannot play these roles here, or None if it can."""
        return f"Only Melting Pot has bots, such as '{bot}'."

    def why_no_bots(self, bots: Sequence[str], setting: str) -> str | None:
        """Return why these bots do not load, if they do not. `setting` names their folder."""
        raise NotImplementedError

    def why_no_device_bots(self, bots: Sequence[str]) -> str | None:
        """Return why these bots cannot play on a GPU, or None if `make_device_bots` has them."""
        return "bots play in them"

    def make_device_bots(self, bots: Sequence[str], games: "DeviceGames") -> dict[str, "DeviceBot"]:
        """Return these bots by name, but for idle ones. Raise `EnvSetupError` for an unfit GPU."""
        raise NotImplementedError

    def make_bots(self, games: Games) -> "BotPlayers":
        """Return what plays the bots in games from `make_games`, or in an environment's `games`."""
        raise NotImplementedError


def exports_with_checkpoints(spec: Spec) -> bool:
    """Return whether a run writes ONNX models with each checkpoint. RLlib's policies have none."""
    return kind_of(spec.env).exports_with_checkpoints and not spec.algorithm.is_stock


@functools.cache
def kind_class(settings: type[EnvSpec]) -> type[EnvKind[Any]]:
    """Import and return the `EnvKind` that a row of `ENV_KINDS` names."""
    found: type[EnvKind[Any]] = resolve(settings.implementation)
    return found


def kind_of(env: EnvSpec) -> EnvKind[Any]:
    """Return the `EnvKind` for an `env` block."""
    return kind_class(type(env))(env)
