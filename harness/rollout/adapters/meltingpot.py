"""DeepMind's Melting Pot substrates."""

import dataclasses
import functools
import itertools
import shutil
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from envs.description import EnvDescription
from envs.errors import EnvSetupError, suggest
from envs.games import Games
from envs.meltingpot import SUBSTRATES, imports, install, scenarios
from envs.meltingpot.engines import choose_engine, make_games
from envs.meltingpot.pixels import SPRITE
from envs.meltingpot.scenarios import Scenario
from envs.meltingpot.substrate import Substrate
from harness.data.plan import Plan
from harness.errors import InputError
from harness.rollout.adapters import meltingpot_sizing as sizing
from harness.rollout.adapters.kind import EnvKind, ParameterSets
from harness.spec.blocks.environment import MeltingPotSpec
from harness.spec.model import ResourcesSpec, Spec
from harness.spec.patterns import matching

if TYPE_CHECKING:
    from envs.meltingpot.env import MeltingPotEnv
    from envs.meltingpot.scenario_env import ScenarioEnv
    from harness.rollout.adapters.adapter import EnvAdapter, RunnerContext

_ALL_SCENARIOS = "all"


class MeltingPotKind(EnvKind[MeltingPotSpec]):
    """The kind `meltingpot`. An engine is loaded only when a substrate is built."""

    has_games = True

    def __init__(self, env: MeltingPotSpec) -> None:
        super().__init__(env)
        if env.downsample:
            self.small_image_remedy = "Set env.downsample: false"

    def inspect(self, parameter_sets: ParameterSets, with_global_state: bool) -> EnvDescription:
        """Describe the substrate. Play one step, which compiles its level or checks its roles."""
        env = self.env
        if any(parameter_sets):
            raise EnvSetupError("Melting Pot takes no parameters. Its lessons can change shaping.")
        substrate = self._substrate()
        engine, note = choose_engine(substrate, env.engine, env.deterministic)
        if env.roles is not None or engine == "compiled":
            games = make_games(substrate, 1, engine, deterministic=engine == "compiled")
            try:  # Only the engine knows whether the map has room for these players.
                games.start([0], [1])
                games.advance(np.zeros((1, len(substrate.agents)), np.int64))
            except (ValueError, RuntimeError) as error:
                raise substrate.roles_error(str(error).split("\n")[0].rpartition(": ")[2]) from None
            games.observations(slice(1))
        else:
            imports.import_dmlab2d()
        side = SPRITE if engine == "compiled" and not env.downsample else None
        return dataclasses.replace(
            substrate.describe(), engine=engine, engine_note=note, tile_side=side
        )

    def make_adapter(self, context: "RunnerContext", index: int, seed: int) -> "EnvAdapter":
        from harness.rollout.adapters.multi_agent_env import MultiAgentEnvAdapter

        make = functools.partial(self._make, context.plan.engine or self.env.engine)
        return MultiAgentEnvAdapter(context, index, seed, make, {})

    def make_games(self, plan: Plan, count: int) -> Games:
        engine = plan.engine or self.env.engine
        return make_games(self._substrate(), count, engine, self.env.deterministic)

    @property
    def can_build_ahead(self) -> bool:
        return self._compiled_episode_length is None

    @property
    def can_run_in_threads(self) -> bool:
        return self._compiled_episode_length is not None

    def default_resources(self, spec: Spec, has_the_machine: bool) -> ResourcesSpec:
        if (length := self._compiled_episode_length) is not None:
            return sizing.for_compiled_engine(spec, has_the_machine, length)
        return sizing.for_lua_engine(spec, has_the_machine)

    def changeable_keys(self) -> list[str]:
        return ["deterministic", "engine"]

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
            if self._compiled_episode_length is None:
                imports.import_dmlab2d()
            self._substrate()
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

    @property
    def _compiled_episode_length(self) -> int | None:
        """The least length of an episode if the compiled engine plays it, and otherwise None."""
        return _compiled_episode_length(self.env.model_dump_json())

    def _substrate(self) -> Substrate:
        return _substrate_of(self.env)

    def _make(self, engine: str) -> "MeltingPotEnv":
        from envs.meltingpot.env import MeltingPotEnv

        return MeltingPotEnv(self.env.model_dump(exclude={"kind"}), engine=engine)


def _substrate_of(env: MeltingPotSpec) -> Substrate:
    return Substrate(env.substrate, env.roles, env.observations, env.downsample)


@functools.cache
def _compiled_episode_length(block: str) -> int | None:
    env = MeltingPotSpec.model_validate_json(block)
    try:
        substrate = _substrate_of(env)
        engine, _ = choose_engine(substrate, env.engine, env.deterministic)
    except EnvSetupError:  # `inspect` reports it, with its place in the spec.
        return None
    return substrate.describe().episode_length if engine == "compiled" else None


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
