"""Blocks whose `name` chooses their class: a row of a table, or a user's `module:Class`."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, SupportsIndex, TypeVar

from pydantic import ConfigDict

from envs.errors import EnvSetupError, suggest
from envs.references import extend_search_path, resolve
from harness.spec.quantities import Text, show
from harness.spec.schedule import Schedule
from harness.spec.section import Section, check_reference


class NamedSettings(Section):
    """Base class of the settings of an algorithm or of a reward model."""

    # So that a user's class can give a plain number as the default of a `Schedule`.
    model_config = ConfigDict(validate_default=True)

    # The built-in class that these settings are for, as `module:Class`.
    implementation: ClassVar[str]
    # Whether it reads `Steps.all` or `Steps.all_next`, and whether it reads a global state.
    sees_all_agents: ClassVar[bool] = False
    sees_global_state: ClassVar[bool] = False

    name: Text

    @property
    def is_users(self) -> bool:
        """Whether its name is a `module:Class`."""
        return ":" in self.name

    def load_class(self) -> Any:
        """Import and return the class that these settings are for."""
        return resolve(self.name if self.is_users else self.implementation)

    def schedules_at(self, env_steps: int, agent_steps: int) -> dict[str, float]:
        """Return the value of each key that is a `Schedule`, at this point of the run."""
        return {
            key: value.at(env_steps, agent_steps)
            for key, value in self
            if isinstance(value, Schedule)
        }

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # A worker unpickles the plan before it can read from it where the user's modules are.
        if not self.is_users:
            return super().__reduce_ex__(protocol)
        folders = [str(Path(folder).absolute()) for folder in sys.path]
        return _blank_settings, (folders, self.name), self.__getstate__()


SettingsT = TypeVar("SettingsT", bound=NamedSettings)


def find_settings(
    name: str, table: Mapping[str, type[SettingsT] | str], base: type[SettingsT], parent: str
) -> type[SettingsT]:
    """Return the class of a block with this name, or raise `ValueError` with the remedy.

    A user's class must descend from the one in `harness.methods` that `parent` names. So must any
    that the table has as `module:Class`.
    """
    if ":" not in name:
        if name.lower() not in table:
            raise ValueError(f"{show(name)} is not known. {suggest(name, table)}")
        if not isinstance(row := table[name.lower()], str):
            return row
        name = row
    found = resolve(check_reference(name))
    ancestors = [each.__name__ for each in getattr(found, "__mro__", ())]
    if not isinstance(found, type) or parent not in ancestors:
        raise EnvSetupError(f"'{name}' must be a subclass of harness.methods.{parent}.")
    settings = getattr(found, "Settings", None)
    if not (isinstance(settings, type) and issubclass(settings, base)):
        raise EnvSetupError(
            f"The Settings of '{name}' must be a subclass of its parent's, as in "
            f"`class Settings({found.__mro__[1].__name__}.Settings)`."
        )
    return settings


def stored_name(name: str) -> str:
    """Return a name as specs store it: a built-in one in lower case."""
    return name if ":" in name else name.lower()


def _blank_settings(folders: list[str], name: str) -> NamedSettings:
    extend_search_path(folders)
    settings: type[NamedSettings] = resolve(name).Settings
    return settings.__new__(settings)
