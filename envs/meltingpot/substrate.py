"""One substrate with its players' roles: spaces, events and the engine's settings."""

import contextlib
import copy
import dataclasses
import functools
import random
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import gymnasium as gym

from envs.description import AgentId, EnvDescription
from envs.errors import EnvSetupError, suggest
from envs.meltingpot import events, forks, imports
from envs.meltingpot import observations as seen
from envs.meltingpot.checks.placed import UnplayableError
from envs.meltingpot.checks.settings import check_settings
from envs.meltingpot.components import (
    components_in,
    plain_copy,
)
from envs.meltingpot.names import SUBSTRATES
from envs.meltingpot.settings.changes import change_components
from envs.meltingpot.settings.config import checked_roles, find_level, load_config
from envs.meltingpot.settings.declarations import Declarations, read_declarations
from envs.meltingpot.settings.payoffs import fit_payoffs
from envs.meltingpot.variant import Variant, checked_map
from envs.seeding import borrowed_global_random

_DRAWS = 4
# What stands before the message in a line of Lua's: labels, colours, and a file's folders.
_LUA_PREFIX = re.compile(r"^Failed to \w+:|^\[advance\] -|\x1b\[[\d;]*m|ERROR:|\S*/(?=\w+\.lua:)")


class Substrate:
    """A substrate's configuration for the given roles and observations. It runs no engine."""

    def __init__(
        self,
        name: str | None,
        roles: Sequence[str] | None = None,
        observations: Sequence[str] | None = None,
        downsample: bool = True,
        variant: Variant | None = None,
    ) -> None:
        """With a variant that has a `config`, `name` may be None."""
        variant = self.variant = variant or Variant()
        if name not in SUBSTRATES and not (name is None and variant.config):
            raise EnvSetupError(f"'{name}' is not a substrate. {suggest(name, SUBSTRATES)}")
        self.package = forks.package(variant.fork)
        if not self.package.has_stock_wrappers:
            raise EnvSetupError(
                f"The fork in {self.package.root} has edited the Python around its games: "
                "substrate.py, or in utils/substrates the substrate, its factory or the wrappers. "
                "Only configs and Lua are played here, so that would be another game. Restore "
                "those files, or build the game with the fork's own code in env.factory."
            )
        self.root = self.package.root
        self.name = variant.config or str(name)
        self._config, self._build = load_config(name, variant.config, self.package)
        self.downsample = downsample
        self.roles = checked_roles(self.name, self._config, variant, roles)
        self.agents = [f"player_{index}" for index in range(len(self.roles))]
        self.action_set = variant.action_set(self._config.action_set)
        # The names of the individual observations, and of the global ones.
        self.official_names: tuple[Sequence[str], Sequence[str]] = (
            self._config.individual_observation_names,
            self._config.global_observation_names,
        )
        # Whether the settings depend on the episode's seed, as those of `coins` do.
        self._settings, self.is_random = self._draw_settings(seed=0)
        self.level_name: str = self._settings["levelName"]
        self.level_folder = find_level(self.name, self._settings, variant.config, self.root)
        self._map = self._use_map(variant.map) if variant.map is not None else None
        self._settings = self._changed(self._settings)
        self._flat_settings: dict[str, str] | None = None
        self.max_steps = int(self._settings["maxEpisodeLengthFrames"])
        is_users = variant.config is not None
        self._observed = seen.chosen_names(
            self.name, self.official_names[0], observations, is_users
        )
        if not self.is_standard:
            self._check(self._settings)
        # The side of a cell in pixels.
        self.sprite_size = seen.sprite_size(self._settings, self.level_folder)
        specs = self._config.timestep_spec.observation
        self._shapes = self._shapes_in(self._settings)
        scale = self.sprite_size if downsample else 1
        self.observation_space = gym.spaces.Dict(
            {
                each: seen.space_of(each, self.shape_of(each), specs.get(each), scale)
                for each in self._observed
            }
        )
        # Further settings of a changed game that draws them at random, to try before play.
        is_varied = self.is_random and not self.is_standard
        self.other_draws = [self._checked_draw(seed) for seed in range(1, _DRAWS * is_varied)]

    @functools.cached_property
    def event_names(self) -> tuple[str, ...]:
        """The names under which the players' events are counted."""
        components = {each["component"] for each in components_in(self._settings["simulation"])}
        ours = [events.FACTORY_EVENTS] if self.level_name.endswith("factory_of_the_commons") else []
        return events.declared_events([*self._lua_files(), *ours], components)

    @property
    def is_stock_level(self) -> bool:
        """Whether its Lua code is Melting Pot's own."""
        return self.level_folder.resolve().is_relative_to((self.root / "meltingpot").resolve())

    @property
    def has_stock_rules(self) -> bool:
        """Whether its Lua code is Melting Pot's own, as that was published."""
        return self.is_stock_level and self.package.has_stock_rules

    @property
    def is_standard(self) -> bool:
        """Whether it is one of the published games, with its standard roles."""
        is_usual = self.roles == tuple(self._config.default_player_roles)
        return is_usual and self.variant == Variant() and self.package.is_stock

    @property
    def draw_bounds(self) -> tuple[int, ...] | None:
        """The bounds of the whole numbers that its config draws for an episode, if they are known.

        Episodes whose draws from `random` are equal have the same settings.
        """
        if not self.is_random:
            return ()
        if self.name != "coins" or self.variant.config or not self.package.is_stock:
            return None
        # Two of five colours, and the map's width and height.
        config = self._config
        widths, heights = config.max_width - config.min_width, config.max_height - config.min_height
        return 5, 4, widths + 1, heights + 1

    @functools.cached_property
    def state_shape(self) -> tuple[int, int, int]:
        """The shape of the global state: the whole world, with one pixel for each cell."""
        rows = self._settings["simulation"]["map"].strip("\n").split("\n")
        return len(rows), max(map(len, rows)), 3

    @functools.cached_property
    def legend(self) -> dict[str, Any]:
        """What each character of a map stands for: a prefab's name, or a rule with several."""
        # Some configs place objects themselves, and leave those out of the settings' legend.
        placed = getattr(self._build, "__globals__", {}).get("CHAR_PREFAB_MAP", {})
        return {**placed, **self._settings["simulation"].get("charPrefabMap", {})}

    def shape_of(self, observation: str) -> tuple[int, ...]:
        """Return the shape that an observation has in the engine, with a view at its full size."""
        return self._shapes.get(observation, ())

    def settings(self, seed: int) -> Mapping[str, Any]:
        """Return the level's map, objects and limits for an episode, as Melting Pot builds them."""
        if not self.is_random:
            return self._settings
        if self.variant.config or not self.package.is_stock:  # Users' code may draw anything.
            return self._checked_draw(seed)
        return self._changed(self._draw_settings(seed)[0])

    def shortened(self, steps: int) -> Self:
        """Return the same game, but with episodes of at most so many steps."""
        short: Self = copy.copy(self)
        short.max_steps = min(steps, self.max_steps)
        short.variant = dataclasses.replace(self.variant, max_length=short.max_steps)
        short._settings = {**self._settings, "maxEpisodeLengthFrames": short.max_steps}
        short._flat_settings = None
        return short

    def lua_settings(self, seed: int) -> dict[str, str]:
        """Return `settings` as the official builder would give them to dmlab2d."""
        if self.is_random:
            return self._flatten(self.settings(seed))
        if self._flat_settings is None:
            self._flat_settings = self._flatten(self._settings)
        return self._flat_settings

    def describe(self) -> EnvDescription:
        """Return the players' spaces, roles and teams, the events and the shortest length."""
        components = list(components_in(self._settings["simulation"]))
        endings = [
            component["kwargs"]
            for component in components
            if "minimumFramesPerEpisode" in component.get("kwargs", {})
        ]
        earliest_ends = [max(1, int(each["minimumFramesPerEpisode"])) for each in endings]
        agents: list[AgentId] = list(self.agents)
        return EnvDescription(
            observation_spaces=dict.fromkeys(agents, self.observation_space),
            action_spaces=dict.fromkeys(agents, gym.spaces.Discrete(len(self.action_set))),
            roles=dict(zip(agents, self.roles, strict=True)),
            teams=self._teams(),
            event_names=self.event_names,
            episode_length=min([self.max_steps, *earliest_ends]),
            mean_episode_length=min([self.max_steps, *map(_mean_length, endings)]),
        )

    def _teams(self) -> dict[AgentId, str]:
        """Return each player's team, from its avatar. Only the paintball games have teams."""
        teams: dict[AgentId, str] = {}
        for game_object in self._settings["simulation"].get("gameObjects", ()):
            parts = {
                each["component"]: each.get("kwargs", {}) for each in components_in(game_object)
            }
            if "Avatar" in parts and "TeamMember" in parts:
                teams[self.agents[parts["Avatar"]["index"] - 1]] = parts["TeamMember"]["team"]
        return teams

    def _check(self, settings: Mapping[str, Any]) -> None:
        """Raise `EnvSetupError` for settings that either engine would fail on, sooner or later."""
        try:
            check_settings(
                settings, self.declarations, self.action_set, self._observed, self.has_stock_rules
            )
        except UnplayableError as error:
            raise self.build_error(str(error)) from None

    def _checked_draw(self, seed: int) -> Mapping[str, Any]:
        settings = self._changed(self._draw_settings(seed)[0])
        self._check(settings)
        if self._shapes_in(settings) != self._shapes:
            raise self.build_error("its observations have other shapes in some episodes")
        return settings

    def _shapes_in(self, settings: Mapping[str, Any]) -> dict[str, seen.Shape]:
        side = seen.sprite_size(settings, self.level_folder)
        specs = self._config.timestep_spec.observation
        return seen.official_shapes(specs, settings["simulation"], side)

    def _draw_settings(self, seed: int) -> tuple[Mapping[str, Any], bool]:
        """Return the level's settings, and whether they depend on the seed."""
        with borrowed_global_random():
            random.seed(seed)
            seeded_state = random.getstate()
            try:
                settings = self._build(roles=self.roles, config=self._config)
            except (AssertionError, LookupError, ValueError) as error:
                if isinstance(error, IndexError) and (most := self._most_players()):
                    raise EnvSetupError(
                        f"{self.name} can have at most {most} players, not {len(self.roles)}."
                    ) from None
                raise self.build_error(str(error) or type(error).__name__) from None
            return settings, random.getstate() != seeded_state

    def _use_map(self, text: str | Sequence[str]) -> str:
        """Check a map, and build the settings anew if the config derives more from its map."""
        checked = checked_map(text, {*self.legend, *self._settings["simulation"]["map"]} - {"\n"})
        if "ascii_map" in self._config.get("layout", ()):
            self._config.layout.ascii_map = checked
            self._settings, self.is_random = self._draw_settings(seed=0)
        return checked

    def _changed(self, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the settings with the variant's map, length and components."""
        variant = self.variant
        if not variant.changes_settings:
            return settings
        changed = plain_copy(settings)
        simulation = changed["simulation"]
        simulation["map"] = self._map or simulation["map"]
        changed["maxEpisodeLengthFrames"] = variant.max_length or changed["maxEpisodeLengthFrames"]
        if variant.components:
            change_components(simulation, variant.components, self.declarations)
            fit_payoffs(simulation, settings["simulation"], variant.components)
        return dict(changed)

    @functools.cached_property
    def declarations(self) -> Declarations:
        """What its Lua source says of each component's arguments."""
        return read_declarations(self._lua_files())

    def _most_players(self) -> int | None:
        """Return how many players the config has colours and the like for, if that is fewer."""
        for count in range(len(self.roles) - 1, 0, -1):
            with contextlib.suppress(AssertionError, LookupError, ValueError):
                self._build(roles=Variant(players=count).roles(self.roles), config=self._config)
                return count
        return None

    def build_error(self, cause: str) -> EnvSetupError:
        """Return the error for roles or changes with which the level cannot be played."""
        if self.variant.changes_settings or self.variant.config:
            return EnvSetupError(
                f"{self.name} cannot be played like this, with {len(self.roles)} players: "
                f"{cause.rstrip('.!')}."
            )
        standard = list(self._config.default_player_roles)
        return EnvSetupError(
            f"{self.name} cannot be built with these {len(self.roles)} roles: "
            f"{cause.rstrip('.!')}. Its standard roles are {standard}."
        )

    def start_error(self, error: Exception) -> EnvSetupError:
        """Return `build_error` for what an engine has raised, without Lua's traceback."""
        if isinstance(error, EnvSetupError):
            return error
        lines = (_LUA_PREFIX.sub("", line).strip() for line in str(error).splitlines())
        return self.build_error(next(filter(None, lines), repr(error)))

    def _flatten(self, settings: Mapping[str, Any]) -> dict[str, str]:
        imports.import_dmlab2d()
        builder = imports.module("utils.substrates.builder", self.package)
        writable = builder.config_dict.ConfigDict(copy.deepcopy(settings)).unlock()
        builder.apply_prefab_overrides(writable)
        builder.maybe_build_and_add_avatar_objects(writable)
        return builder.parse_python_settings_for_dmlab2d(writable)

    def _lua_files(self) -> list[Path]:
        levels = self.root / "meltingpot/lua/levels"
        entry = (self.level_folder / "init.lua").read_text(encoding="utf-8")
        borrowed = [levels / name for name in re.findall(r"\blevels\.(\w+)\.", entry)]
        folders = [self.level_folder, *borrowed, self.root / "meltingpot/lua/modules"]
        files = [path for folder in folders for path in folder.glob("*.lua")]
        return [path for path in files if not path.stem.endswith("_test")]


def _mean_length(ending: Mapping[str, Any]) -> int:
    """Return the mean length of an episode that may end at random after each further interval."""
    chance = max(ending.get("probabilityTerminationPerInterval", 1), 1e-6)
    further = ending.get("intervalLength", 0) * (1 / chance - 1)
    return max(1, int(ending["minimumFramesPerEpisode"] + further))
