"""What `MeltingPotVectorEnv` steps on a GPU."""

from typing import Any

import numpy as np
import torch

from envs.cuda.launching import Gpu
from envs.errors import EnvSetupError
from envs.meltingpot.device.games import DeviceGames, Observations
from envs.meltingpot.device.self_check import require_equal_games
from envs.meltingpot.substrate import Substrate


class TensorBatch:
    """`DeviceGames` on a card that has passed its check, which notice errors without waiting."""

    def __init__(self, substrate: Substrate, count: int, device: str) -> None:
        gpu = Gpu(device)
        try:
            self._games = DeviceGames(substrate, count, gpu)
            require_equal_games(substrate, gpu, self._games.world)
            # This loads every kernel, which cannot be done during a capture.
            self.reset(seed=0)
        except torch.OutOfMemoryError:
            raise EnvSetupError(
                f"The GPU has too little free memory for {count} games of {substrate.name}, which "
                "take 1 to 2 MB each. Ask for fewer games, or end other programs that use it."
            ) from None
        self._shape = count, len(substrate.agents)
        self._late_error = torch.zeros(1, dtype=torch.int64, pin_memory=gpu.device.type != "cpu")
        self.check, self.world_view = self._games.check, self._games.world_view

    @property
    def episode_seeds(self) -> list[int]:
        """For each game, the seed of the episode that it is playing. This waits for the GPU."""
        return self._games.episode_seeds.tolist()

    def reset(self, seed: int) -> Observations:
        """Start every game, and return the observations."""
        self._games.reset(seed)
        return self._games.observations()

    def step(self, given: Any) -> tuple[Any, ...]:
        """Return the fields of a `VectorStep`. Raise an earlier step's error once that is known."""
        games, is_captured = self._games, torch.cuda.is_current_stream_capturing()
        if not is_captured and self._late_error.item():
            games.check()
        actions = given if isinstance(given, torch.Tensor) else np.asarray(given)
        if actions.shape != self._shape or "int" not in str(actions.dtype):
            raise ValueError(
                f"Actions must be whole numbers of the shape {self._shape}, for games and players. "
                f"These are {actions.dtype} of the shape {tuple(actions.shape)}."
            )
        if isinstance(actions, np.ndarray):
            actions = torch.from_numpy(actions.astype(np.int64))
        outcome = games.step(actions)
        if not is_captured:
            self._late_error.copy_(games.error, non_blocking=True)
        return games.observations(), *outcome, games.final_observations()
