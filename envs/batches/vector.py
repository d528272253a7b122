"""One of Gymnasium's vector environments, in any of its modes of autoreset."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from envs.batches.arrays import Leaves, checked_array, checked_leaves, is_tensor, merged, stacked
from envs.batches.batch import Batch, BatchStep
from envs.description import ACTION_MASK, EnvDescription
from envs.step_checks import BreachError


class VectorBatch(Batch):
    """Each game has one agent, named `agent`.

    With next-step autoreset, a game that has ended takes a step to start, which is in no episode.
    """

    def __init__(self, inner: gym.vector.VectorEnv) -> None:
        seen, actions = inner.single_observation_space, inner.single_action_space
        super().__init__(inner, inner.num_envs, EnvDescription({"agent": seen}, {"agent": actions}))
        # Gymnasium's own keep the mode in metadata that all games of a class share, and so the
        # vector environment that was made last would decide for all.
        declared = inner.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(inner.unwrapped, "autoreset_mode", declared))
        self._ended = np.zeros(self.games, bool)

    def reset(self, seed: int) -> list[Leaves]:
        observations, infos = self.inner.reset(seed=seed)
        self._note_device(observations)
        self._ended[:] = False
        self._note_masks(infos)
        return self._observations(observations)

    def step(self, actions: list[Leaves]) -> BatchStep:
        step = self.inner.step(self._in_games_form(self.action_spaces[0], actions[0]))
        final = observations = self._observations(step[0])
        rewards = self._rewards(checked_array(step[1], (self.games,), "rewards")[:, None])
        terminated, truncated = (
            self._flags(step[2], "terminated"),
            self._flags(step[3], "truncated"),
        )
        infos, starting = step[4], terminated | truncated
        self._note_masks(infos.get("final_info", infos))
        if self._mode == AutoresetMode.NEXT_STEP:
            if "final_obs" in infos:
                raise BreachError(
                    "it has infos['final_obs'], so it starts games in the step in which they end. "
                    "Set its metadata['autoreset_mode'] to AutoresetMode.SAME_STEP"
                )
            starting, self._ended = self._ended, starting
        elif starting.any() and self._mode == AutoresetMode.SAME_STEP:
            final = self._with_final(observations, starting, infos)
        elif starting.any():
            final = [{path: array.copy() for path, array in final[0].items()}]
            first = self.inner.reset(options={"reset_mask": self._given(starting.copy())})[0]
            observations = merged(starting, self._observations(first), final)
        return BatchStep(final, rewards, terminated, truncated, starting, observations)

    def render(self, game: int) -> Any:
        return (self.inner.render() or [None] * self.games)[game]

    def _note_masks(self, infos: Any) -> None:
        masks = infos.get(ACTION_MASK)
        self.masks = masks.numpy(force=True) if is_tensor(masks) else masks

    def _observations(self, given: Any) -> list[Leaves]:
        return [checked_leaves(given, self.observation_spaces[0], (self.games,), "observations")]

    def _with_final(
        self, observations: list[Leaves], ended: np.ndarray, infos: Any
    ) -> list[Leaves]:
        """Return the observations with those from the infos, for the games that have ended."""
        if "final_obs" not in infos:
            raise BreachError(
                "a game has ended, but same-step autoreset gave no infos['final_obs']"
            )
        rows = [infos["final_obs"][game] for game in np.flatnonzero(ended)]
        final = {path: array.copy() for path, array in observations[0].items()}
        for path, array in stacked(self.observation_spaces[0], rows, "infos['final_obs']").items():
            final[path][ended] = array
        return [final]
