"""A batch of games on the compiled engine, in a device's tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from envs.cuda.arguments import Records, mapped
from envs.cuda.launching import Body, Launcher
from envs.games import WAIT
from envs.meltingpot.compiled import frame, levels, painting, views
from envs.meltingpot.compiled.games import CompiledGames
from envs.meltingpot.compiled.world import MAX_ACTIONS, NONE, SCREEN
from envs.meltingpot.device import episodes
from envs.meltingpot.device.worlds import all_blueprints, copy_level_part, copy_records, fitted
from envs.meltingpot.pixels import SPRITE
from envs.meltingpot.substrate import Substrate

STACKS = 2**18
# So many threads share the copying of a game's level, and the restacking of its cells.
_PARTS = 64
_FLOAT = torch.float32

Observations = dict[str, torch.Tensor]


class Outcome(NamedTuple):
    """What a step gives besides observations, as in `VectorStep`."""

    rewards: torch.Tensor
    terminated: torch.Tensor
    truncated: torch.Tensor
    events: torch.Tensor


class DeviceGames:
    """Steps its games together, and starts each anew when its episode ends.

    After `reset`, `step` and the observations do the same work on the same memory every time, and
    never wait for the device. So a CUDA graph can capture them, and replay them without end.

    A start takes as long as several steps, for one game as for thousands. So each game has two
    worlds: it plays in one, and its next episode waits in the other. When a game ends and has no
    such spare, all that lack one get it at once, within that step.
    """

    def __init__(
        self, substrate: Substrate, count: int, launcher: Launcher, stacks: int = STACKS
    ) -> None:
        """The compiled engine must be able to play the substrate. `stacks` is a power of two."""
        self.substrate, self.count, self._launcher = substrate, count, launcher
        self._engine = engine = CompiledGames(substrate, 0)
        players = len(substrate.agents)
        device, self.view_shape = launcher.device, engine.view_shape
        blueprints = all_blueprints(engine)
        self.world = fitted(levels.find(substrate.level_name).world, blueprints)
        tables = np.zeros(len(blueprints), self.world["level"])
        for number, blueprint in enumerate(blueprints):
            copy_records(blueprint.tables, tables[number, ...])
        self._levels = Records.of(tables, device).data

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self._worlds = Records(zeros(2 * count, self.world.itemsize, dtype=torch.uint8), self.world)
        self._worlds["level"].data.copy_(self._levels[0])
        # These are parts of the worlds, [worlds, players, ...].
        records = self._worlds["players"]
        records = Records(records.data[:, :players], records.dtype)
        self._rewards, self._values = records["reward"], engine.values_in(records)
        self._events = records["event_counts"][:, :, : len(substrate.event_names)]
        self._absences = records["steps_out_of_play"]
        self.reports_absence = engine.steps_out_of_play is not None
        # For each game: the world in play, and the one in which its last step was played. A game's
        # two worlds lie side by side.
        self._places = torch.arange(0, 2 * count, 2, device=device)
        self._last_places = zeros(count)
        self._has_spare = zeros(count, dtype=torch.bool)
        self._series = episodes.Series.empty(count, substrate.draw_bounds or (), device)
        # For each game: the seed with which `Games.start` starts its episode, and its spare's.
        self.episode_seeds, self._spare_seeds = zeros(count), zeros(count)
        self._actions = zeros(count, players)
        self._tables = mapped(
            lambda array: torch.from_numpy(array).to(device), engine.renderer.empty_tables(stacks)
        )
        # The views as stacks. The second half has the last ones of the games that have just ended.
        self._views = zeros(2 * count, players, *engine.view_shape, dtype=torch.int32)
        self._uses_tiles = False
        # Bots turn this on before a reset, as they have views even where no policy has.
        self.draws_views = "RGB" in substrate.observation_space.spaces
        # Whether a view has been given as tiles although a cell of it had none.
        self._lacked_tiles = zeros(1, dtype=torch.bool)
        # [1]: the number of the error that has stopped the games, or 0.
        self.error = zeros(1)
        # All that a step changes, but for the tables, which keep whatever they have been given.
        self.memory: list[Any] = [self._worlds.data, self._places, self._last_places, self._views]
        self.memory += [self._has_spare, self.episode_seeds, self._spare_seeds, self.error]
        self.memory += [self._lacked_tiles, *self._series]

    def reset(self, seed: int, played: Sequence[int] = (), firsts: Sequence[int] = ()) -> None:
        """Start the first episodes of a seed's `Series`, or those after each game's `played`.

        `firsts` are other seeds for those episodes.
        """
        episodes.begin(self._series, seed, played)
        if firsts:
            self._series.next_seeds[:] = torch.tensor(firsts)
        self.error.zero_()
        self._lacked_tiles.zero_()
        self._has_spare.zero_()
        self._move_on(torch.ones_like(self._has_spare))
        self._last_places.copy_(self._places)
        self.check()

    def step(
        self,
        actions: torch.Tensor,
        is_playing: torch.Tensor | None = None,
        limits: torch.Tensor | None = None,
    ) -> Outcome:
        """Play a step with whole numbers [games, players]. After an error, all rewards are NaN.

        A game waits unless it `is_playing`, and is truncated at its length in `limits` [games].
        """
        # The engine refuses an action that is too large, but has other uses for negative ones.
        self._actions.copy_(actions).masked_fill_(self._actions < 0, MAX_ACTIONS)
        if is_playing is not None:
            self._actions.masked_fill_(~is_playing[:, None], WAIT)
        self._play(self._places)
        steps = self._worlds["steps"][self._places]
        has_ended = self._worlds["is_running"][self._places] == 0
        is_late = steps >= self.substrate.max_steps
        if limits is not None:
            is_cut = (steps >= limits) & ~has_ended
            has_ended, is_late = has_ended | is_cut, is_late | is_cut
        rewards, events = self._rewards[self._places], self._events[self._places]
        if is_playing is not None:
            rewards, events = rewards * is_playing[:, None], events * is_playing[:, None, None]
        self._move_on(has_ended)
        rewards.masked_fill_(self.error != 0, torch.nan)
        return Outcome(rewards, has_ended & ~is_late, has_ended & is_late, events)

    def observations(self) -> Observations:
        """Return new tensors [games, players, ...]. A game that has just ended shows its next."""
        return self._observe(self._places, self._views[: self.count])

    def final_observations(self) -> Observations:
        """Return the same, but for a game that has just ended its last observations."""
        has_ended = (self._last_places != self._places)[:, None, None, None]
        current, last = self._views.chunk(2)
        return self._observe(self._last_places, torch.where(has_ended, last, current))

    def use_tiles(self) -> str:
        """Give views as `view_tiles` from here on, and return that observation's name."""
        self._uses_tiles = True
        return "RGB"

    @property
    def tiles(self) -> torch.Tensor:
        """The pictures of all stacks, uint8 [stacks, 8, 8, 3]. Their order depends on races."""
        return self._tables.pixels

    def view_tiles(self) -> torch.Tensor:
        """Return the views as numbers of `tiles`, int32 [games, players, rows, columns]."""
        return self._as_tiles(self._views[: self.count])

    def official_values(self, name: str) -> torch.Tensor:
        """Return an individual observation [games, players, ...] other than the view."""
        return self._values[name][self._places]

    def make_room(self) -> bool:
        """Wait for the device, and begin the tables anew if they are half full.

        Return whether it has. Any numbers of tiles from before are then void.
        """
        if 2 * int(self._tables.size) < len(self.tiles):
            return False
        empty = self._engine.renderer.empty_tables(len(self.tiles))
        for table, values in zip(self._tables, empty, strict=True):
            table.copy_(torch.from_numpy(values))
        # A spare has not been drawn yet, so only the worlds in play have stacks.
        screens, places = self._worlds["screen"], self._places
        changed = screens["changed"]
        changed["size"][places] = screens["width"][places].long() * screens["height"][places]
        items = changed["items"]
        items[places] = torch.arange(items.shape[1], dtype=items.dtype, device=items.device)
        self._move_on(torch.zeros_like(self._has_spare))
        return True

    def steps_out_of_play(self) -> torch.Tensor:
        """Return those [games, players] of the episodes that have taken the last step."""
        return self._absences[self._last_places]

    def check(self) -> None:
        """Wait for the device, and raise the error that has stopped the games, if there is one."""
        if number := int(self.error):
            message = self._launcher.message_of(number).rstrip(".")
            raise RuntimeError(f"{message}. That has stopped all games, until they are reset.")
        if self._lacked_tiles:
            raise RuntimeError(
                "The games have shown more tiles within one rollout than a GPU has room for. "
                "Play fewer games, or set the device to cpu."
            )

    def world_view(self, game: int) -> np.ndarray:
        """Return a picture of a game's whole world, as uint8 [height, width, 3] on the host."""
        screens, screen = self._worlds["screen"], np.zeros(1, SCREEN)
        copy_records(Records(screens.data[self._places[game, None]], screens.dtype).numpy(), screen)
        # The host numbers its stacks differently, so every cell counts as changed.
        screen["changed"]["size"] = cells = int(screen["width"][0]) * int(screen["height"][0])
        screen["changed"]["items"][0, :cells] = range(cells)
        return self._engine.renderer.paint_world(screen, downsample=False)

    def _launch(self, body: Body, count: int, *arguments: Any, label: str | None = None) -> None:
        self._launcher(body, count, arguments, self.error, label)

    def _play(self, places: torch.Tensor) -> None:
        arguments = self._worlds, places, self._actions, self._series.play_seeds
        self._launch(frame.play, self.count, *arguments, label=self._engine.label)

    def _move_on(self, has_ended: torch.Tensor) -> None:
        """Let the games that have ended change to their other worlds, and draw all views."""
        lacks_spare = ~self._has_spare
        self._start_spares(lacks_spare & (has_ended & lacks_spare).any())
        self._last_places.copy_(self._places)
        self._places ^= has_ended
        self._has_spare &= ~has_ended
        self.episode_seeds.copy_(torch.where(has_ended, self._spare_seeds, self.episode_seeds))
        if not self.draws_views:
            return
        places = torch.cat([self._places, torch.where(has_ended, self._last_places, NONE)])
        screens = self._tables, self._worlds["screen"], places
        rows = self._views.shape[:3].numel()
        self._launch(views.restack_part, len(places) * _PARTS, *screens, _PARTS)
        self._launch(views.look_along_row, rows, *screens, *self._engine.view_place, self._views)

    def _start_spares(self, is_due: torch.Tensor) -> None:
        series, spares = self._series, self._places ^ 1
        next_seeds: Any = series.next_seeds
        self._spare_seeds.copy_(torch.where(is_due, next_seeds, self._spare_seeds))
        self._launch(episodes.prepare, self.count, series, is_due)
        if len(self._levels) > 1:
            offset = self._worlds.offset_of("level") // 8
            source = self._levels.view(torch.int64), series.draws, is_due
            target = self._worlds.data.view(torch.int64), spares, offset
            self._launch(copy_level_part, self.count * _PARTS, *source, *target, _PARTS)
        self._actions.fill_(WAIT).masked_fill_(is_due[:, None], frame.START)
        self._play(spares)
        self._has_spare |= is_due

    def _observe(self, places: torch.Tensor, stacks: torch.Tensor) -> Observations:
        found = {}
        for name, space in self.substrate.observation_space.spaces.items():
            if name == "RGB":
                is_tiled = self._uses_tiles
                found[name] = self._as_tiles(stacks) if is_tiled else self._paint(places, stacks)
                continue
            found[name] = out = stacks.new_empty(
                *stacks.shape[:2], *space.shape or (), dtype=_FLOAT
            )
            if name == "COLLECTIVE_REWARD":
                out.copy_(self._rewards[places].sum(1)[:, None, None])
            else:
                out.copy_(self._values[name][places].reshape(out.shape))
        return found

    def _as_tiles(self, stacks: torch.Tensor) -> torch.Tensor:
        self._lacked_tiles |= stacks.amin() < 0
        return stacks.clamp(min=0)

    def _paint(self, places: torch.Tensor, stacks: torch.Tensor) -> torch.Tensor:
        *leading, rows, columns = stacks.shape
        tables, known, cells = self._tables, stacks.clamp(min=0), stacks.numel()
        if self.substrate.downsample:
            groups = -(-cells // 4)
            words = stacks.new_empty(3 * groups)
            colours = tables.means.view(torch.int32).view(-1)
            self._launch(painting.pack_four_pixels, groups, colours, known.view(-1), words)
            out = words.view(torch.uint8)[: 3 * cells].view(*stacks.shape, 3)
        else:
            out = tables.pixels.new_empty(*leading, SPRITE * rows, SPRITE * columns, 3)
            tiles, words = (each.view(-1).view(torch.int64) for each in (tables.pixels, out))
            lines = SPRITE * cells // columns
            self._launch(painting.copy_line, lines, tiles, known.view(-1, columns), words)
        arguments = tables, self._worlds["screen"], places, stacks, out
        self._launch(views.paint_row_from_sprites, cells // columns, *arguments)
        return out
