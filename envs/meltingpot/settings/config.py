"""Loads a substrate's config, and checks the roles that it is to be built with."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from envs.errors import EnvSetupError, describe_exception, suggest
from envs.meltingpot import forks, imports
from envs.meltingpot.settings.tutorial import completed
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
        get_config = resolve(f"{module}:get_config")
        try:
            config = get_config()
        except Exception as error:
            raise EnvSetupError(
                f"{module}.get_config raised {describe_exception(error)}."
            ) from error
        if hasattr(config, "lab2d_settings") and not hasattr(sys.modules[module], "build"):
            config, build = completed(module, config)
        else:
            build = resolve(f"{module}:build")
    if lacking := [key for key in _CONFIG_KEYS if not hasattr(config, key)]:
        raise EnvSetupError(f"The config of {module} lacks {lacking[0]}, which Melting Pot's have.")
    return config, build


def find_level(game: str, settings: Mapping[str, Any], module: str | None, root: Path) -> Path:
    """Return the folder of a game's Lua level.

    Its `levelDirectory` starts at `root`, which holds Melting Pot, as in DeepMind's builder. With a
    user's config it may also start beside that `module`, or where Python finds modules.
    """
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    starts = [root, *([Path(file).parent, *map(Path, sys.path)] if file else [])]
    level = Path(settings["levelDirectory"], settings["levelName"])
    if start := next((each for each in starts if (each / level / "init.lua").is_file()), None):
        return (start / level).absolute()
    places = f"{root}, beside {file} or in a folder of python_path" if file else root
    where = "" if level.is_absolute() else f" in {places}"
    raise EnvSetupError(
        f"{game} names a level that is not there: it has no {level / 'init.lua'}{where}. "
        "Check its levelDirectory and levelName."
    )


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
