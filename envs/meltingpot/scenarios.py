"""Melting Pot's test scenarios, and the bots that play in their background slots."""

import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envs.errors import EnvSetupError, describe_exception
from envs.meltingpot import imports, install

NO_OP_BOT = "noop_bot"
ASSETS_URL = "https://storage.googleapis.com/dm-meltingpot/meltingpot-assets-2.3.0.tar.gz"
_BOT_LIBRARIES = ("tensorflow", "chex", "reactivex")


@dataclass(frozen=True)
class Scenario:
    """A substrate with a role for each slot, and the bots that may fill the background slots."""

    name: str
    substrate: str
    roles: tuple[str, ...]
    is_focal: tuple[bool, ...]
    bots_by_role: Mapping[str, tuple[str, ...]]

    @property
    def trained_bots(self) -> list[str]:
        """The names of the bots that need a saved model."""
        return sorted({bot for bots in self.bots_by_role.values() for bot in bots} - {NO_OP_BOT})


@functools.cache
def all_scenarios() -> dict[str, Scenario]:
    """Return all scenarios by name, with each substrate's in the order of their numbers."""
    configs = _module("configs.scenarios").SCENARIO_CONFIGS
    return {
        name: Scenario(
            name,
            config.substrate,
            config.roles,
            config.is_focal,
            {role: tuple(sorted(bots)) for role, bots in config.bots_by_role.items()},
        )
        for name, config in sorted(configs.items(), key=lambda s: (s[1].substrate, len(s[0]), s[0]))
    }


def scenarios_of(substrate: str) -> list[Scenario]:
    """Return a substrate's scenarios, in the order of their numbers."""
    return [each for each in all_scenarios().values() if each.substrate == substrate]


def models_folder(named: str | None) -> Path:
    """Return the folder of the bots' saved models, by default the installed package's.

    `named` may be `saved_models` itself, or any of the folders that the assets unpack into.
    """
    if named is None:
        return install.require_package("meltingpot") / "assets" / "saved_models"
    inner = [Path(named, "assets", "saved_models"), Path(named, "saved_models")]
    return next((folder for folder in inner if folder.is_dir()), Path(named))


def why_unplayable(scenario: Scenario, models: Path) -> str | None:
    """Return why a scenario's bots cannot be loaded, with the remedy, or None if they can.

    The text does not name the scenario, so that scenarios with the same cause can be grouped.
    """
    paths = [Path(_bot_config(bot, models).model_path) for bot in scenario.trained_bots]
    if not all((path / "saved_model.pb").exists() for path in paths):
        return f"Their bots are not in {models}. Unpack {ASSETS_URL} and name it with --bots."
    if paths and not all(map(importlib.util.find_spec, _BOT_LIBRARIES)):
        return f"Their bots need TensorFlow. Run: pip install {' '.join(_BOT_LIBRARIES)}"
    return None


def load_bot(name: str, models: Path) -> Any:
    """Return a bot as a Melting Pot `Policy`, built by Melting Pot's code."""
    if name == NO_OP_BOT:
        return _module("utils.policies.fixed_action_policy").FixedActionPolicy(0)
    config = _bot_config(name, models)
    imports.import_dmlab2d()  # Melting Pot's module of bots imports it.
    try:
        return _module("bot").build_from_config(config)
    except Exception as error:
        raise EnvSetupError(
            f"The bot {name} does not load from {config.model_path}: {describe_exception(error)}. "
            "Unpack Melting Pot's assets again."
        ) from error


def _bot_config(name: str, models: Path) -> Any:
    """Return a bot's config with its model under `models`. Melting Pot fixes paths at import."""
    config = _module("configs.bots").BOT_CONFIGS[name]
    substrate_and_model = Path(config.model_path).parts[-2:]
    return dataclasses.replace(config, model_path=str(models.joinpath(*substrate_and_model)))


def _module(name: str) -> Any:
    with imports.substrate_modules():
        return importlib.import_module(f"meltingpot.{name}")
