"""One episode on the dmlab2d engine, without Melting Pot's wrappers."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from envs.meltingpot import imports, jit, pixels
from envs.meltingpot.events import Event
from envs.meltingpot.substrate import Substrate

LEVEL = Path(__file__).with_name("lua") / "level.lua"

logger = logging.getLogger(__name__)


class Engine:
    """Like the official reset, each episode gets a new Lua state: some games keep state in it."""

    def __init__(self, substrate: Substrate, seed: int, deterministic: bool) -> None:
        dmlab2d = imports.import_dmlab2d()
        self.compiles = jit.has_room_for_compiled_code()
        if not self.compiles:
            logger.warning("LuaJIT has no room for compiled code, so the game runs slower.")
        settings = {
            **substrate.engine_settings(seed),
            "levelName": str(LEVEL),
            "levelDirectory": str(substrate.root),
            "env_seed": str(seed),
            "harness.levelFolder": str(substrate.level_folder),
            "harness.deterministic": "on" if deterministic else "off",
            "harness.jit": "on" if self.compiles else "off",
        }
        self._lab = dmlab2d.Lab2d(str(Path(str(dmlab2d.__file__)).parents[1]), settings)
        # The official environment starts its episode with this draw from the seed.
        self._lab.start(0, seed=np.random.RandomState(seed).randint(0, 2**31))
        self._running = dmlab2d.RUNNING
        self._substrate = substrate
        self._players = np.arange(len(substrate.agents))
        self._action_rows = self._engine_actions()
        self._names = {
            name: [f"{player + 1}.{name}" for player in self._players]
            for name in ["REWARD", *substrate.observation_space]
        }

    def advance(self, actions: Sequence[int]) -> bool:
        """Plays one action for each player, and says whether the episode goes on."""
        self._lab.act_discrete(self._action_rows[self._players, actions].sum(0, dtype=np.int32))
        status, _ = self._lab.advance()
        return bool(status == self._running)

    def rewards(self) -> list[float]:
        read = self._lab.observation
        return [float(read(name)) for name in self._names["REWARD"]]

    def events(self) -> list[Event]:
        return self._lab.events()

    def world_view(self) -> np.ndarray:
        return np.array(self._lab.observation("WORLD.RGB"))

    def steps_out_of_play(self) -> list[int]:
        return list(self._lab.observation("HARNESS.STEPS_OUT_OF_PLAY").tolist())

    def official_observations(self, players: Sequence[int]) -> list[dict[str, np.ndarray]]:
        """All that the official substrate shows these players, in its own shapes and types."""
        read, (own, shared) = self._lab.observation, self._substrate.official_names
        common = {name: np.array(read(name)) for name in shared}
        common["COLLECTIVE_REWARD"] = np.sum(self.rewards())
        return [
            {**common, **{name: np.array(read(f"{player + 1}.{name}")) for name in own}}
            for player in players
        ]

    def observations(self, rewards: Sequence[float]) -> dict[str, np.ndarray]:
        """Each observation for all players, as [players, ...]. Nothing else is rendered."""
        read = self._lab.observation
        count = len(self._players)
        arrays = {}
        for name, space in self._substrate.observation_space.items():
            if name == "COLLECTIVE_REWARD":
                arrays[name] = np.full((count, 1), sum(rewards), np.float32)
                continue
            values = np.array([read(key) for key in self._names[name]], space.dtype)
            if name == "RGB":
                arrays[name] = pixels.downsample(values) if self._substrate.downsample else values
            else:
                arrays[name] = values[:, None] if values.ndim == 1 else values
        return arrays

    def _engine_actions(self) -> np.ndarray:
        """[player, action, engine slot]. The slots' order differs between Lua states."""
        slots = {name: slot for slot, name in enumerate(self._lab.action_discrete_names())}
        action_set = self._substrate.action_set
        rows = np.zeros((len(self._players), len(action_set), len(slots)), np.int32)
        for player in self._players:
            for action, parts in enumerate(action_set):
                for part, value in parts.items():
                    rows[player, action, slots[f"{player + 1}.{part}"]] = value
        return rows
