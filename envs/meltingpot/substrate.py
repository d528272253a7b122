"""One substrate with its players' roles: spaces, events and the engine's settings."""

import copy
import functools
import importlib
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from envs.description import AgentId, EnvDescription
from envs.errors import EnvSetupError, suggest
from envs.meltingpot import events, imports, pixels
from envs.meltingpot.names import PERMITTED_OBSERVATIONS, SUBSTRATES
from envs.seeding import borrowed_global_random


class Substrate:
    """A substrate's configuration for the given roles and observations. It runs no engine."""

    def __init__(
        self,
        name: str,
        roles: Sequence[str] | None = None,
        observations: Sequence[str] | None = None,
        downsample: bool = True,
    ) -> None:
        if name not in SUBSTRATES:
            raise EnvSetupError(f"'{name}' is not a substrate. {suggest(name, SUBSTRATES)}")
        with imports.substrate_modules():
            configs = importlib.import_module("meltingpot.configs.substrates")
            self._config = configs.get_config(name)
        self.name = name
        self.downsample = downsample
        self.roles = self._checked_roles(roles)
        self.agents = [f"player_{index}" for index in range(len(self.roles))]
        self.observation_space = self._observation_space(observations)
        self.action_set: Sequence[Mapping[str, int]] = self._config.action_set
        # The names of the individual observations, and of the global ones.
        self.official_names: tuple[Sequence[str], Sequence[str]] = (
            self._config.individual_observation_names,
            self._config.global_observation_names,
        )
        # Whether the settings depend on the episode's seed, as those of `coins` do.
        self._settings, self.is_random = self._draw_settings(seed=0)
        self._flat_settings: dict[str, str] | None = None
        self.max_steps = int(self._settings["maxEpisodeLengthFrames"])
        self.root = Path(str(configs.__file__)).parents[3]
        self.level_name: str = self._settings["levelName"]
        self.level_folder = self.root / self._settings["levelDirectory"] / self.level_name

    @functools.cached_property
    def event_names(self) -> tuple[str, ...]:
        """The names under which the players' events are counted."""
        components = {each["component"] for each in _components(self._settings["simulation"])}
        return events.declared_events(self._lua_files(), components)

    def shape_of(self, observation: str) -> tuple[int, ...]:
        """Return the shape that an observation has in the official substrate."""
        return tuple(self._config.timestep_spec.observation[observation].shape)

    def settings(self, seed: int) -> Mapping[str, Any]:
        """Return the level's map, objects and limits for an episode, as Melting Pot builds them."""
        return self._draw_settings(seed)[0] if self.is_random else self._settings

    def lua_settings(self, seed: int) -> dict[str, str]:
        """Return `settings` as the official builder would give them to dmlab2d."""
        if self.is_random:
            return self._flatten(self.settings(seed))
        if self._flat_settings is None:
            self._flat_settings = self._flatten(self._settings)
        return self._flat_settings

    def describe(self) -> EnvDescription:
        """Return the players' spaces, roles and teams, the events and the shortest length."""
        components = list(_components(self._settings["simulation"]))
        earliest_ends = [
            component["kwargs"]["minimumFramesPerEpisode"]
            for component in components
            if "minimumFramesPerEpisode" in component.get("kwargs", {})
        ]
        agents: list[AgentId] = list(self.agents)
        return EnvDescription(
            observation_spaces=dict.fromkeys(agents, self.observation_space),
            action_spaces=dict.fromkeys(agents, gym.spaces.Discrete(len(self.action_set))),
            roles=dict(zip(agents, self.roles, strict=True)),
            teams=self._teams(),
            event_names=self.event_names,
            episode_length=min([self.max_steps, *earliest_ends]),
        )

    def _teams(self) -> dict[AgentId, str]:
        """Return each player's team, from its avatar. Only the paintball games have teams."""
        teams: dict[AgentId, str] = {}
        for game_object in self._settings["simulation"].get("gameObjects", ()):
            parts = {each["component"]: each.get("kwargs", {}) for each in _components(game_object)}
            if "Avatar" in parts and "TeamMember" in parts:
                teams[self.agents[parts["Avatar"]["index"] - 1]] = parts["TeamMember"]["team"]
        return teams

    def _checked_roles(self, roles: Sequence[str] | None) -> tuple[str, ...]:
        valid = self._config.valid_roles
        if roles is None:
            return tuple(self._config.default_player_roles)
        if isinstance(roles, str) or not roles:
            raise EnvSetupError("roles must be a list with one role for each player.")
        for role in roles:
            if role not in valid:
                raise EnvSetupError(f"{self.name} has no role '{role}'. {suggest(role, valid)}")
        return tuple(roles)

    def _observation_space(self, wanted: Sequence[str] | None) -> gym.spaces.Dict:
        specs = self._config.timestep_spec.observation
        offered = {"COLLECTIVE_REWARD", *self._config.individual_observation_names}
        permitted = [name for name in PERMITTED_OBSERVATIONS if name in offered]
        spaces: dict[str, gym.Space] = {}
        names = permitted if wanted is None else wanted
        for name in names:
            if name not in permitted:
                raise EnvSetupError(
                    f"{self.name} has no observation '{name}' that a policy may see. "
                    + suggest(name, permitted)
                )
            if name == "RGB":
                scale = pixels.SPRITE if self.downsample else 1
                height, width, _ = specs[name].shape
                spaces[name] = gym.spaces.Box(
                    0, 255, (height // scale, width // scale, 3), np.uint8
                )
            else:
                shape = specs[name].shape if name in specs else ()
                spaces[name] = gym.spaces.Box(-np.inf, np.inf, shape or (1,), np.float32)
        if not spaces:
            raise EnvSetupError(f"observations is empty. Choose from: {', '.join(permitted)}.")
        return gym.spaces.Dict(spaces)

    def _draw_settings(self, seed: int) -> tuple[Mapping[str, Any], bool]:
        """Return the level's settings, and whether they depend on the seed."""
        with borrowed_global_random():
            random.seed(seed)
            seeded_state = random.getstate()
            try:
                settings = self._config.lab2d_settings_builder(
                    roles=self.roles, config=self._config
                )
            except (AssertionError, LookupError, ValueError) as error:
                raise self.roles_error(str(error) or type(error).__name__) from None
            return settings, random.getstate() != seeded_state

    def roles_error(self, cause: str) -> EnvSetupError:
        """Return the error for roles with which the level cannot be built."""
        return EnvSetupError(
            f"{self.name} cannot be built with these {len(self.roles)} roles: {cause.rstrip('.')}. "
            f"Its standard roles are {list(self._config.default_player_roles)}."
        )

    def _flatten(self, settings: Mapping[str, Any]) -> dict[str, str]:
        imports.import_dmlab2d()
        with imports.substrate_modules():
            builder = importlib.import_module("meltingpot.utils.substrates.builder")
        writable = builder.config_dict.ConfigDict(copy.deepcopy(settings)).unlock()
        builder.apply_prefab_overrides(writable)
        builder.maybe_build_and_add_avatar_objects(writable)
        return builder.parse_python_settings_for_dmlab2d(writable)

    def _lua_files(self) -> list[Path]:
        levels = self.level_folder.parent
        entry = (self.level_folder / "init.lua").read_text(encoding="utf-8")
        borrowed = [levels / name for name in re.findall(r"\blevels\.(\w+)\.", entry)]
        folders = [self.level_folder, *borrowed, levels.parent / "modules"]
        files = [path for folder in folders for path in folder.glob("*.lua")]
        return [path for path in files if not path.stem.endswith("_test")]


def _components(settings: Any) -> Iterator[Mapping[str, Any]]:
    if hasattr(settings, "items"):
        if "component" in settings:
            yield settings
            return
        settings = list(settings.values())
    if isinstance(settings, list | tuple):
        for member in settings:
            yield from _components(member)
