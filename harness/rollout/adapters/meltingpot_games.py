"""The package, the substrate and the scenarios that a Melting Pot `env` block stands for."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from envs.description import EnvDescription
from envs.errors import EnvSetupError, suggest
from envs.meltingpot import SUBSTRATES, forks, scenarios
from envs.meltingpot.engines import choose_engine
from envs.meltingpot.scenarios import Scenario
from envs.meltingpot.substrate import Substrate
from envs.meltingpot.variant import Variant
from harness.errors import InputError
from harness.spec.blocks.environment import MeltingPotSpec
from harness.spec.patterns import matching

_ALL_SCENARIOS = "all"


def package_of(env: MeltingPotSpec) -> forks.Package:
    """Return the block's Melting Pot. It does not depend on what this process could import."""
    return forks.package(env.fork) if env.fork else forks.published()


def root_of(env: MeltingPotSpec) -> str:
    """Return the folder that holds the block's Melting Pot."""
    return str(package_of(env).root)


def substrate_of(env: MeltingPotSpec) -> Substrate:
    """Return the block's substrate, with its changes and its scenario's roles."""
    changes = {each.name: getattr(env, each.name) for each in dataclasses.fields(Variant)}
    changes["fork"] = root_of(env)
    variant = Variant(**{key: value for key, value in changes.items() if value})
    return Substrate(env.substrate, roles_of(env), env.observations, env.downsample, variant)


def spaces_of(game: EnvDescription) -> tuple[object, object]:
    """Return the first player's observation space and action space."""
    first = game.agents[0]
    return game.observation_spaces[first], game.action_spaces[first]


def other_spaces(scenario: Scenario) -> str:
    """Return why a game with other spaces than the official ones cannot play a scenario."""
    return (
        f"This game's changes give other observations or actions than {scenario.name} has, so its "
        "policies cannot play that scenario."
    )


def roles_of(env: MeltingPotSpec) -> Sequence[str] | None:
    """Return the roles that the block or its scenario states, if either does."""
    return _scenario_of(env).roles if env.scenario else env.roles


def _scenario_of(env: MeltingPotSpec) -> Scenario:
    package = package_of(env)
    own = {each.name: each for each in scenarios.scenarios_of(str(env.substrate), package)}
    if env.scenario not in own:
        other = scenarios.all_scenarios(package).get(str(env.scenario))
        remedy = f"Set env.substrate to {other.substrate}." if other else suggest(env.scenario, own)
        raise EnvSetupError(f"'{env.scenario}' is not a scenario of {env.substrate}. {remedy}")
    return own[env.scenario]


def description_of(env: MeltingPotSpec, substrate: Substrate) -> EnvDescription:
    """Return the substrate's description, with the background slots of any scenario."""
    game = substrate.describe()
    if env.scenario is None:
        return game
    scenario = _scenario_of(env)
    slots = zip(game.agents, scenario.roles, scenario.is_focal, strict=True)
    bots = {agent: scenario.bots_by_role[role] for agent, role, is_focal in slots if not is_focal}
    return dataclasses.replace(game, bot_slots=bots)


def models_in(named: str | None) -> Path:
    """Return the folder of the bots' models. `download` fetches them if it has not before."""
    from envs.meltingpot.bots.assets import models_folder

    try:
        return models_folder(named)
    except EnvSetupError as error:
        raise InputError(str(error)) from None


@functools.cache
def compiled_episode_length(block: str, version: forks.Package) -> int | None:
    """Return an episode's least length if the compiled engine plays this JSON of an `env` block."""
    env = MeltingPotSpec.model_validate_json(block)
    substrate = substrate_of(env)
    engine, _ = choose_engine(substrate, env.engine, env.deterministic)
    return substrate.describe().episode_length if engine == "compiled" else None


def find_scenarios(
    name: str, substrate: str | None = None, package: forks.Package | None = None
) -> dict[str, Scenario]:
    """Return the scenarios that `name` stands for: `all`, a substrate, or a name or pattern.

    Only those of `substrate` count, if one is given. Raise `InputError` if there are none.
    """
    every = scenarios.all_scenarios(package)
    fitting = [key for key, each in every.items() if substrate in (None, each.substrate)]
    if name in SUBSTRATES:
        found = [key for key in fitting if every[key].substrate == name]
    else:
        found = fitting if name == _ALL_SCENARIOS else matching(name, fitting)
    if not found:
        where = f" of {substrate}" if substrate else ""
        raise InputError(f"'{name}' is not a scenario{where}. {suggest(name, fitting)}")
    return {key: every[key] for key in found}
