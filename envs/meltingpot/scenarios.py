"""Melting Pot's test scenarios."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from envs.meltingpot import forks, imports
from envs.meltingpot.forks import Package


@dataclass(frozen=True)
class Scenario:
    """A substrate with a role for each slot, and the bots that may fill the background slots."""

    name: str
    substrate: str
    roles: tuple[str, ...]
    is_focal: tuple[bool, ...]
    bots_by_role: Mapping[str, tuple[str, ...]]

    @property
    def bots(self) -> list[str]:
        """The names of all its bots."""
        return sorted({bot for bots in self.bots_by_role.values() for bot in bots})


def all_scenarios(package: Package | None = None) -> dict[str, Scenario]:
    """Return all scenarios by name, with each substrate's in the order of their numbers."""
    return _scenarios_in(package or forks.package(None))


def scenarios_of(substrate: str, package: Package | None = None) -> list[Scenario]:
    """Return a substrate's scenarios, in the order of their numbers."""
    return [each for each in all_scenarios(package).values() if each.substrate == substrate]


@functools.cache
def _scenarios_in(package: Package) -> dict[str, Scenario]:
    configs = imports.module("configs.scenarios", package).SCENARIO_CONFIGS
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
