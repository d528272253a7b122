"""DeepMind's Melting Pot substrates."""

import itertools
import shutil
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from envs.description import EnvDescription
from envs.errors import EnvSetupError, suggest
from envs.meltingpot import SUBSTRATES, imports, install, scenarios
from envs.meltingpot.scenarios import Scenario
from harness.data.plan import Plan
from harness.errors import InputError
from harness.rollout.adapters.kind import EnvKind, ParameterSets
from harness.spec import machine
from harness.spec.blocks.environment import MeltingPotSpec
from harness.spec.model import ResourcesSpec, Spec
from harness.spec.patterns import matching

if TYPE_CHECKING:
    from envs.meltingpot.env import MeltingPotEnv
    from envs.meltingpot.scenario_env import ScenarioEnv
    from harness.rollout.adapters.adapter import EnvAdapter, RunnerContext

_ALL_SCENARIOS = "all"
_BYTES_PER_RUNNER = 10**9
_BYTES_BESIDE_RUNNERS = 2 * 10**9
# With less of an update for each environment, most advantages would rest on the critic alone.
_ENV_STEPS_PER_ENV = 128
# Further engines in one process lose more in the CPU's cache than larger batches gain.
_MAX_ENVS_PER_RUNNER = 4


class MeltingPotKind(EnvKind[MeltingPotSpec]):
    """The kind `meltingpot`. The engine is imported only when a substrate is built."""

    can_build_ahead = True

    def __init__(self, env: MeltingPotSpec) -> None:
        super().__init__(env)
        if env.downsample:
            self.small_image_remedy = "Set env.downsample: false"

    def inspect(self, parameter_sets: ParameterSets, with_global_state: bool) -> EnvDescription:
        """Describe the substrate, and build it once if the spec chooses its roles."""
        from envs.meltingpot.engine import Engine
        from envs.meltingpot.substrate import Substrate

        env = self.env
        if any(parameter_sets):
            raise EnvSetupError("Melting Pot takes no parameters. Its lessons can change shaping.")
        substrate = Substrate(env.substrate, env.roles, env.observations, env.downsample)
        if env.roles is not None:
            try:  # Only the engine knows whether the map has room for these players.
                Engine(substrate, seed=1, deterministic=False).advance([0] * len(env.roles))
            except (ValueError, RuntimeError) as error:
                raise substrate.roles_error(str(error).split("\n")[0].rpartition(": ")[2]) from None
        return substrate.describe()

    def make_adapter(self, context: "RunnerContext", index: int, seed: int) -> "EnvAdapter":
        from harness.rollout.adapters.multi_agent_env import MultiAgentEnvAdapter

        return MultiAgentEnvAdapter(context, index, seed, self._make, {})

    def default_resources(self, spec: Spec, has_the_machine: bool) -> ResourcesSpec:
        """Give a lone run a runner for each core, and independent policies several games."""
        resources = spec.resources
        if not spec.algorithm.env_steps_per_update:
            return resources
        given = resources.model_fields_set
        max_envs = spec.algorithm.env_steps_per_update // _ENV_STEPS_PER_ENV
        if has_the_machine and "runners" not in given:
            room = (machine.memory_bytes() - _BYTES_BESIDE_RUNNERS) // _BYTES_PER_RUNNER
            runners = min(machine.available_cores(), room, max_envs // resources.envs_per_runner)
            resources = resources.model_copy(update={"runners": max(1, runners)})
        # One game would give each policy's forward pass a single row.
        if spec.policies.sharing == "independent" and "envs_per_runner" not in given:
            envs = min(_MAX_ENVS_PER_RUNNER, max_envs // resources.runner_count)
            resources = resources.model_copy(update={"envs_per_runner": max(1, envs)})
        return resources

    def changeable_keys(self) -> list[str]:
        return ["deterministic"]

    @classmethod
    def ship(cls, code: Path) -> None:
        """Copy Melting Pot without its bots. A node of another platform installs its own engine."""
        for name in ("meltingpot", "dmlab2d"):
            if (found := install.find_package(name)) is not None:
                target = install.shipped_folder(name, code / "envs" / "meltingpot") / name
                ignore = shutil.ignore_patterns("__pycache__", "assets", "*_test.py")
                shutil.copytree(found, target, ignore=ignore, dirs_exist_ok=True)

    def node_problems(self) -> Iterator[str]:
        try:
            with imports.substrate_modules():
                pass
        except EnvSetupError as error:
            yield str(error)

    @property
    def game(self) -> Hashable:
        return self.env.kind, self.env.substrate

    @property
    def substrate(self) -> str:
        return self.env.substrate

    def find_scenarios(self, name: str) -> dict[str, Scenario]:
        return find_scenarios(name, self.env.substrate)

    def why_unplayable(self, scenario: Scenario, plan: Plan, models: Path) -> str | None:
        """Return the focal roles that no policy was trained in, or else what the bots lack."""
        focal_roles = set(itertools.compress(scenario.roles, scenario.is_focal))
        if lacking := sorted(focal_roles - set(plan.roles.values())):
            return f"No policy was trained as {', '.join(lacking)}. Train with that in env.roles."
        return scenarios.why_unplayable(scenario, models)

    def make_scenario_env(self, scenario: Scenario, models: Path) -> "ScenarioEnv":
        """Return the scenario, with the observations that the policies were trained on."""
        from envs.meltingpot.scenario_env import ScenarioEnv

        settings = self.env.model_dump(exclude={"kind", "substrate", "roles"})
        return ScenarioEnv(scenario, models, **settings)

    def role_in_scenario(self, scenario: Scenario, agent: str) -> str:
        """Return the role of the player whose index ends the agent's id."""
        return scenario.roles[int(agent.rpartition("_")[2])]

    def _make(self) -> "MeltingPotEnv":
        from envs.meltingpot.env import MeltingPotEnv

        return MeltingPotEnv(self.env.model_dump(exclude={"kind"}))


def find_scenarios(name: str, substrate: str | None = None) -> dict[str, Scenario]:
    """Return the scenarios that `name` stands for: `all`, a substrate, or a name or pattern.

    Only those of `substrate` count, if one is given. Raise `InputError` if there are none.
    """
    every = scenarios.all_scenarios()
    fitting = [key for key, each in every.items() if substrate in (None, each.substrate)]
    if name in SUBSTRATES:
        found = [key for key in fitting if every[key].substrate == name]
    else:
        found = fitting if name == _ALL_SCENARIOS else matching(name, fitting)
    if not found:
        where = f" of {substrate}" if substrate else ""
        raise InputError(f"'{name}' is not a scenario{where}. {suggest(name, fitting)}")
    return {key: every[key] for key in found}


def bots_folder(named: str | None) -> Path:
    """Return the folder of the bots' models: within `named`, or else in Melting Pot's package."""
    return scenarios.models_folder(named).absolute()
