"""Loads a substrate's config, and checks the roles that it is to be built with."""

from collections.abc import Callable, Sequence
from typing import Any

from envs.errors import EnvSetupError, describe_exception, suggest
from envs.meltingpot import forks, imports
from envs.meltingpot.variant import Variant
from envs.references import resolve

MAX_PLAYERS = 100
_CONFIG_KEYS = (
    *("action_set", "individual_observation_names", "global_observation_names"),
    *("timestep_spec", "valid_roles", "default_player_roles"),
)


def load_config(
    name: str | None, module: str | None, package: forks.Package
) -> tuple[Any, Callable[..., Any]]:
    """Return a config and the function that builds its settings: a substrate's, or the user's."""
    # A user's module imports parts of Melting Pot too, and is spared TensorFlow in the same way.
    with imports.substrate_modules(package):
        module = module or f"meltingpot.configs.substrates.{name}"
        get_config, build = resolve(f"{module}:get_config"), resolve(f"{module}:build")
        try:
            config = get_config()
        except Exception as error:
            raise EnvSetupError(
                f"{module}.get_config raised {describe_exception(error)}."
            ) from error
    if lacking := [key for key in _CONFIG_KEYS if not hasattr(config, key)]:
        raise EnvSetupError(f"The config of {module} lacks {lacking[0]}, which Melting Pot's have.")
    return config, build


def checked_roles(
    game: str, config: Any, variant: Variant, roles: Sequence[str] | None
) -> tuple[str, ...]:
    """Return the players' roles: those given, or the standard ones for the variant's players."""
    valid, players = config.valid_roles, variant.players
    if players is not None and not (isinstance(players, int) and 1 <= players <= MAX_PLAYERS):
        raise EnvSetupError(f"players must be from 1 to {MAX_PLAYERS}, not {players!r}.")
    if roles is None:
        return variant.roles(config.default_player_roles)
    if isinstance(roles, str) or not roles:
        raise EnvSetupError("roles must be a list with one role for each player.")
    if players not in (None, len(roles)):
        raise EnvSetupError(f"there are {len(roles)} roles for {players} players. Give one.")
    for role in roles:
        if role not in valid:
            raise EnvSetupError(f"{game} has no role '{role}'. {suggest(role, valid)}")
    return tuple(roles)
