"""A batch of games on the compiled engine."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envs.compiling import Loop
from envs.games import WAIT
from envs.meltingpot.compiled import frame, levels
from envs.meltingpot.compiled.blueprint import Blueprint
from envs.meltingpot.compiled.config import NotCompilableError
from envs.meltingpot.compiled.event_log import official_event
from envs.meltingpot.compiled.views import Renderer
from envs.meltingpot.compiled.world import NONE
from envs.meltingpot.events import Event
from envs.meltingpot.games import SubstrateGames, env_seed
from envs.meltingpot.observations import view_cells
from envs.meltingpot.pixels import SPRITE
from envs.meltingpot.substrate import Substrate

_WORLD_VIEW = "WORLD.RGB"


class CompiledGames(SubstrateGames):
    """Steps all its games in one call, which releases the GIL."""

    engine = "compiled"

    def __init__(self, substrate: Substrate, count: int) -> None:
        """Read the substrate's config, or raise `NotCompilableError`. This compiles nothing yet."""
        super().__init__(substrate)
        self._level = levels.find(substrate.level_name)
        self._players = players = len(substrate.agents)
        self.renderer = Renderer(players + 1)
        blueprint = self._read(substrate.settings(seed=0))
        individual, shared = substrate.official_names
        for name in {*individual, *shared} - {"RGB", _WORLD_VIEW, *blueprint.observations}:
            raise NotCompilableError(f"it has the observation {name}, which is not compiled")
        self._view = blueprint.view
        if not count:  # The caller asks whether it can be played.
            for settings in substrate.other_draws:
                self._read_alike(settings)
        # A view's rows and columns, and the row and column in which its player stands.
        self.view_shape = view_cells(blueprint.view)
        self.view_place = int(blueprint.view["forward"]), int(blueprint.view["left"])
        self._blueprints = [blueprint] * count
        self._worlds = np.zeros(count, self._level.world)
        self._worlds["level"] = blueprint.tables
        self._screens = self._worlds["screen"]
        self._actions = np.empty((count, players), np.int64)
        self._seeds = np.zeros((count, 2), np.int64)
        self._uses_tiles = False
        self._seeder = np.random.RandomState()
        self.label = f"the engine for Melting Pot's level {substrate.level_name}"
        self._play = functools.partial(
            Loop(frame.play, self.label),
            *(count, self._worlds, np.arange(count), self._actions, self._seeds),
        )

        variables = self._worlds["players"][:, :players]
        self.rewards = variables["reward"]
        self.event_counts = variables["event_counts"][:, :, : len(substrate.event_names)]
        if self._reports_absence:
            self.steps_out_of_play = variables["steps_out_of_play"]
        self.is_running = self._worlds["is_running"]
        self.steps = self._worlds["steps"]
        self._fields = {n: field for n, field in blueprint.observations.items() if n in individual}
        self._values = self.values_in(variables)
        for name, values in self._values.items():
            if (values.shape[2:] or (1,)) != (substrate.shape_of(name) or (1,)):
                raise NotCompilableError(f"its observation {name} has another shape")

    def start(self, games: Sequence[int], seeds: Sequence[int]) -> None:
        self._actions[:] = WAIT
        for game, seed in zip(games, map(env_seed, seeds), strict=True):
            if self.substrate.is_random:
                self._blueprints[game] = self.blueprint_for(seed)
                self._worlds["level"][game] = self._blueprints[game].tables
            # The official environment starts its episode with this draw from the seed.
            self._seeder.seed(seed)
            self._seeds[game] = seed, self._seeder.randint(0, 2**31)
            self._actions[game] = frame.START
        self._play()

    def advance(self, actions: np.ndarray) -> None:
        self._check_actions(actions)
        self._actions[: len(actions)] = actions
        self._actions[len(actions) :] = WAIT
        self._play()

    def blueprint_for(self, seed: int) -> Blueprint:
        """Return the blueprint of the episode that has this `env_seed`."""
        try:
            return self._read_alike(self.substrate.settings(seed))
        except NotCompilableError as error:
            cause = f"in some episodes {error}, so it needs the engine lua"
            raise self.substrate.build_error(cause) from None

    def values_in(self, players: Any) -> dict[str, Any]:
        """Return the observations but for views, as parts of players' records [games, players]."""
        # A field has room for the largest shape that its observation can have.
        return {
            name: players[field][
                :, :, *map(slice, self.substrate.shape_of(name)[: players[field].ndim - 2])
            ]
            for name, field in self._fields.items()
        }

    def use_tiles(self) -> str:
        self._uses_tiles = True
        return "RGB"

    @property
    def tiles(self) -> np.ndarray:
        return self.renderer.tiles

    def stacks(self, games: slice) -> np.ndarray:
        """Return views as numbers of `renderer.tiles`, int32 [games, players, rows, columns]."""
        screens = self._screens[games]
        out = np.empty((len(screens), self._players, *self.view_shape), np.int32)
        self.renderer.stacks(screens, *self.view_place, out)
        return out

    def events(self, game: int) -> list[Event]:
        log = self._worlds["events"][game]
        names = self._blueprints[game].names
        events = log["items"][: log["size"]]
        logged = [official_event(each["code"], each["values"], names) for each in events]
        # Lua logs these after the pieces' own starts, which log nothing.
        started = [("AvatarStarted", [b"str", b"success"])] * self._players
        return logged if self.steps[game] else [*started, *logged]

    def world_view(self, game: int) -> np.ndarray:
        return self.renderer.paint_world(self._screens[game : game + 1], downsample=False)

    def official_observations(
        self, game: int, players: Sequence[int]
    ) -> list[dict[str, np.ndarray]]:
        views = self.renderer.paint(self.stacks(slice(game, game + 1))[0, players], False)
        shared = {"COLLECTIVE_REWARD": np.sum(self.rewards[game].tolist())}
        if _WORLD_VIEW in self.substrate.official_names[1]:
            shared[_WORLD_VIEW] = self.world_view(game)
        return [
            {**shared, "RGB": view, **{n: np.array(v[game, p]) for n, v in self._values.items()}}
            for p, view in zip(players, views, strict=True)
        ]

    def player_boxes(self, game: int) -> dict[int, tuple[int, int, int]]:
        cameras = self._screens[game]["cameras"][: self._players].tolist()
        return {
            player: (x * SPRITE, y * SPRITE, SPRITE)
            for player, (x, y, orientation) in enumerate(cameras)
            if orientation != NONE
        }

    def official_values(self, name: str, games: np.ndarray, players: np.ndarray) -> np.ndarray:
        if name == "RGB":
            return self.renderer.paint(self.view_tiles(games, players), downsample=False)
        return self._values[name][games, players]

    def view_tiles(self, games: np.ndarray, players: np.ndarray) -> np.ndarray:
        first = games.min()
        return self.stacks(slice(first, games.max() + 1))[games - first, players]

    def _small_world(self, game: int) -> np.ndarray:
        return self.renderer.paint_world(self._screens[game : game + 1], downsample=True)

    def _observe(self, name: str, games: slice) -> np.ndarray:
        if name == "RGB":
            stacks = self.stacks(games)
            return (
                stacks
                if self._uses_tiles
                else self.renderer.paint(stacks, self.substrate.downsample)
            )
        values = self._values[name][games]
        return values.astype(np.float32).reshape(*values.shape[:2], *(values.shape[2:] or (1,)))

    def _read_alike(self, settings: Mapping[str, Any]) -> Blueprint:
        """Read another episode's settings, which must have the view of the first."""
        if (blueprint := self._read(settings)).view != self._view:
            raise NotCompilableError("its view changes between episodes")
        return blueprint

    def _read(self, settings: Mapping[str, Any]) -> Blueprint:
        substrate = self.substrate
        try:
            return Blueprint(
                settings, self._level, substrate.action_set, substrate.event_names, self.renderer
            )
        except (LookupError, OverflowError, TypeError, ValueError) as error:
            # If the config is at fault, Lua will say so in its own words.
            raise NotCompilableError(f"reading its config raised {error!r}") from error
