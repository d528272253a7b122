"""Melting Pot's test scenarios."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from envs.meltingpot import imports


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


@functools.cache
def all_scenarios() -> dict[str, Scenario]:
    """Return all scenarios by name, with each substrate's in the order of their numbers."""
    configs = imports.module("configs.scenarios").SCENARIO_CONFIGS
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
