"""Games on DeepMind's dmlab2d engine, without Melting Pot's wrappers."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from envs.games import WAIT
from envs.meltingpot import imports, jit, pixels, shortcuts
from envs.meltingpot.events import Event, count_events
from envs.meltingpot.games import SubstrateGames, env_seed
from envs.meltingpot.substrate import Substrate

LEVEL = Path(__file__).with_name("lua") / "level.lua"

logger = logging.getLogger(__name__)


class LuaEpisode:
    """One episode of a substrate.

    As in the official reset, each episode gets a new Lua state, since some games keep state there.
    """

    def __init__(self, substrate: Substrate, seed: int, deterministic: bool) -> None:
        dmlab2d = imports.import_dmlab2d()
        self.compiles = jit.has_room_for_compiled_code()
        if not self.compiles:
            logger.warning("LuaJIT has no room for compiled code, so the game runs slower.")
        has_shortcuts = substrate.is_stock_level and shortcuts.are_safe(substrate.package)
        settings = {
            **substrate.lua_settings(seed),
            "levelName": str(LEVEL),
            "levelDirectory": str(substrate.root),
            "env_seed": str(seed),
            "harness.levelFolder": str(substrate.level_folder),
            "harness.deterministic": "on" if deterministic else "off",
            "harness.shortcuts": "on" if has_shortcuts else "off",
            "harness.guard": "off" if substrate.is_standard else "on",
            "harness.jit": "on" if self.compiles else "off",
        }
        try:
            self._lab = dmlab2d.Lab2d(str(Path(str(dmlab2d.__file__)).parents[1]), settings)
            # The official environment starts its episode with this draw from the seed.
            self._lab.start(0, seed=np.random.RandomState(seed).randint(0, 2**31))
        except (RuntimeError, ValueError) as error:
            raise substrate.start_error(error) from error
        self._running = dmlab2d.RUNNING
        self._substrate = substrate
        self._count = len(substrate.agents)
        self._action_bytes = self._engine_actions()
        if not substrate.is_standard:
            self._check_observations()
        # Each returns one observation as [players, ...]. Nothing else is rendered.
        self.readers = {name: self._reader(name) for name in substrate.observation_space}

    def advance(self, actions: Sequence[int]) -> bool:
        """Play one action for each player, and return whether the episode goes on."""
        slots = b"".join([codes[actions[player]] for player, codes in self._action_bytes])
        self._lab.act_discrete(np.frombuffer(slots, np.int32))
        try:
            status, _ = self._lab.advance()
        except (RuntimeError, ValueError) as error:
            raise self._substrate.start_error(error) from error
        return bool(status == self._running)

    def rewards(self) -> list[float]:
        """Return each player's reward for the last step."""
        return list(self._lab.observation("ALL.REWARD").tolist())

    def events(self) -> list[Event]:
        """Return the last step's events."""
        return self._lab.events()

    def read(self, name: str) -> np.ndarray:
        """Return a copy of the observation that has this name in the engine, such as `1.RGB`."""
        return np.array(self._lab.observation(name))

    def steps_out_of_play(self) -> list[int]:
        """Return the number of steps that each player has spent off the map in this episode."""
        return list(self._lab.observation("ALL.STEPS_OUT_OF_PLAY").tolist())

    def official_observations(self, players: Sequence[int]) -> list[dict[str, np.ndarray]]:
        """Return all that the official substrate shows these players, in its shapes and types."""
        read = self._lab.observation
        individual, shared = self._substrate.official_names
        common = {name: np.array(read(name)) for name in shared}
        common["COLLECTIVE_REWARD"] = np.sum(self.rewards())
        return [
            {**common, **{name: np.array(read(f"{player + 1}.{name}")) for name in individual}}
            for player in players
        ]

    def _check_observations(self) -> None:
        """Raise `EnvSetupError` unless the level gives each player what the spaces promise."""
        substrate, offered = self._substrate, set(self._lab.observation_names())
        for name in substrate.observation_space.keys() - {"COLLECTIVE_REWARD"}:
            promised = substrate.shape_of(name)
            for key in (f"{player + 1}.{name}" for player in range(self._count)):
                if key not in offered:
                    raise substrate.build_error(f"no component gives the observation {key}")
                shape = np.shape(self._lab.observation(key))
                if failure := self._lab.observation("FAILURE"):
                    raise substrate.start_error(ValueError(failure.decode(errors="replace")))
                if (shape or (1,)) != (promised or (1,)):
                    raise substrate.build_error(
                        f"{name} has the shape {shape}, but its timestep_spec says {promised}"
                    )

    def _reader(self, name: str) -> Callable[[], np.ndarray]:
        # None of these refers to `self`, so the Lua state is freed as soon as the engine is.
        read = self._lab.observation
        count = self._count
        offered = self._lab.observation_names()
        space = self._substrate.observation_space[name]
        player_keys = [f"{player + 1}.{name}" for player in range(count)]
        shape = (count, *(space.shape or ()))
        if name == "RGB" and self._substrate.downsample:
            if "ALL.SMALL_RGB" in offered:
                return lambda: read("ALL.SMALL_RGB")
            side = self._substrate.sprite_size
            return lambda: pixels.downsample(np.array([read(key) for key in player_keys]), side)
        if (stacked := f"ALL.{name}") in offered:
            return lambda: read(stacked).astype(space.dtype).reshape(shape)
        return lambda: np.array([read(key) for key in player_keys], space.dtype).reshape(shape)

    def _engine_actions(self) -> list[tuple[int, list[bytes]]]:
        """Return (player, the bytes of each of its actions), in the engine's order of players.

        A player's fields lie together, but the players' order differs between Lua states.
        """
        parts: dict[int, list[str]] = {}
        for slot in self._lab.action_discrete_names():
            player, _, part = slot.partition(".")
            parts.setdefault(int(player) - 1, []).append(part)

        def encode(action: Mapping[str, int], names: list[str]) -> bytes:
            return np.array([action.get(name, 0) for name in names], np.int32).tobytes()

        actions = self._substrate.action_set
        return [(player, [encode(a, names) for a in actions]) for player, names in parts.items()]


class LuaGames(SubstrateGames):
    """Steps its games one after another, each in a Lua state of its own."""

    engine = "lua"

    def __init__(self, substrate: Substrate, count: int, deterministic: bool) -> None:
        super().__init__(substrate)
        imports.import_dmlab2d()
        self._deterministic = deterministic
        self._columns = {name: column for column, name in enumerate(substrate.event_names)}
        self.episodes: dict[int, LuaEpisode] = {}
        # By game: the seed of its next episode, and that episode.
        self._built_ahead: dict[int, tuple[int, LuaEpisode]] = {}
        players = len(substrate.agents)
        self.is_running = np.zeros(count, bool)
        self.steps = np.zeros(count, np.int64)
        self.rewards = np.zeros((count, players))
        self.event_counts = np.zeros((count, players, len(self._columns)), np.int16)
        if self._reports_absence:
            self.steps_out_of_play = np.zeros((count, players), np.int64)

    def build_ahead(self, game: int, seed: int) -> bool:
        if game in self._built_ahead and self._built_ahead[game][0] == seed:
            return False
        episode = LuaEpisode(self.substrate, env_seed(seed), self._deterministic)
        self._built_ahead[game] = seed, episode
        return True

    def start(self, games: Sequence[int], seeds: Sequence[int]) -> None:
        for game, seed in zip(games, seeds, strict=True):
            self.episodes.pop(game, None)  # This frees the old Lua state before a new one is built.
            self.build_ahead(game, seed)
            _, self.episodes[game] = self._built_ahead.pop(game)
            self.is_running[game] = True
            self.steps[game] = 0
            self._read_frame(game)

    def advance(self, actions: np.ndarray) -> None:
        self._check_actions(actions)
        for game, row in enumerate(actions.tolist()):
            if row[0] == WAIT:
                continue
            self.is_running[game] = self.episodes[game].advance(row)
            self.steps[game] += 1
            self._read_frame(game)

    def events(self, game: int) -> list[Event]:
        return self.episodes[game].events()

    def world_view(self, game: int) -> np.ndarray:
        return self.episodes[game].read("WORLD.RGB")

    def official_observations(
        self, game: int, players: Sequence[int]
    ) -> list[dict[str, np.ndarray]]:
        return self.episodes[game].official_observations(players)

    def player_boxes(self, game: int) -> dict[int, tuple[int, int, int]]:
        cells = self.episodes[game].read("ALL.POSITION").tolist()
        side = self.substrate.sprite_size
        return {player: (x * side, y * side, side) for player, (x, y) in enumerate(cells) if x >= 0}

    def official_values(self, name: str, games: np.ndarray, players: np.ndarray) -> np.ndarray:
        pairs = zip(games.tolist(), players.tolist(), strict=True)
        return np.array([self.episodes[game].read(f"{p + 1}.{name}") for game, p in pairs])

    def _observe(self, name: str, games: slice) -> np.ndarray:
        return np.array([self.episodes[g].readers[name]() for g in range(len(self.steps))[games]])

    def _read_frame(self, game: int) -> None:
        episode = self.episodes[game]
        self.rewards[game] = episode.rewards()
        counts = self.event_counts[game]
        counts[:] = 0
        for player, by_name in count_events(episode.events()).items():
            for name, count in by_name.items():
                if 0 <= player < len(counts) and name in self._columns:
                    counts[player, self._columns[name]] = count
        if self.steps_out_of_play is not None and not self.is_running[game]:
            self.steps_out_of_play[game] = episode.steps_out_of_play()
