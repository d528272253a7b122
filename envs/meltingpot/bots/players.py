"""Plays bots in the slots of a batch of games, with one forward pass for each model."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dm_env
import numpy as np

from envs.errors import EnvSetupError, describe_exception
from envs.meltingpot import imports
from envs.meltingpot.bots.catalogue import NO_OP_BOT, all_bots, network_in
from envs.meltingpot.bots.network import GOAL, BotNetwork, softmax
from envs.meltingpot.games import SubstrateGames
from envs.seeding import borrowed_global_random, derive_seed

_NO_OP_ACTION = 0


@dataclass
class _Seat:
    """One bot in one episode."""

    game: int
    player: int
    seed: int
    # [steps]: the uniform draws that choose its actions.
    noise: np.ndarray
    puppeteer: Any
    puppeteer_state: Any = None
    # The network's memory [memory_size], or TensorFlow's state. None before the first step.
    state: Any = None
    action: int = _NO_OP_ACTION


class BotPlayers:
    """The bots in a batch of games. What one does depends only on its episode and its seed."""

    def __init__(self, games: SubstrateGames, models: Path) -> None:
        self._games = games
        self._models = models
        self._bots = all_bots(games.substrate.package)
        # By the model's folder, which is None for the bot that does nothing.
        self._seats: dict[Path | None, list[_Seat]] = {}
        self._players: dict[Path, _NumPyPlayer | _TensorFlowPlayer] = {}

    def seat(self, game: int, bots: Mapping[int, str], seed: int) -> None:
        """Name the bot of each of these players, for the episode that a game has just started."""
        for seats in self._seats.values():
            seats[:] = [seat for seat in seats if seat.game != game]
        for player, name in bots.items():
            own_seed = derive_seed(seed, "bot", player)
            noise = np.random.default_rng(own_seed).random(self._games.max_steps + 1)
            bot = None if name == NO_OP_BOT else self._bots[name]
            puppeteer = bot.make_puppeteer() if bot and bot.make_puppeteer else None
            seat = _Seat(game, player, own_seed, noise, puppeteer)
            self._seats.setdefault(bot.model if bot else None, []).append(seat)

    def act(self, actions: np.ndarray) -> None:
        """Write the bots' actions into `actions` [games, players], once before each step.

        Games that have ended, and those past its last row, are left out.
        """
        is_playing = self._games.is_running[: len(actions)].tolist()
        for model, every in self._seats.items():
            seats = [s for s in every if s.game < len(is_playing) and is_playing[s.game]]
            if seats and model:
                self._player(model).act(seats)
            for seat in seats:
                actions[seat.game, seat.player] = seat.action

    def _player(self, model: Path) -> "_NumPyPlayer | _TensorFlowPlayer":
        if model not in self._players:
            folder = self._models / model
            network = network_in(folder)
            self._players[model] = (
                _NumPyPlayer(self._games, network)
                if isinstance(network, BotNetwork)
                else _TensorFlowPlayer(self._games, folder)
            )
        return self._players[model]


class _NumPyPlayer:
    """Plays a network that has been recognised."""

    def __init__(self, games: SubstrateGames, network: BotNetwork) -> None:
        self._games = games
        self._network = network
        # [tiles, channels]: the first convolution's output for each of the engine's tiles so far.
        self._seen_tiles = np.zeros((0, len(network.convolutions[0].bias)), np.float32)

    def act(self, seats: Sequence[_Seat]) -> None:
        """Set each seat's `action` and `state`."""
        games, network = self._games, self._network
        where = np.array([(seat.game, seat.player) for seat in seats]).T
        # Puppeteers may read any of a player's observations, privileged ones included.
        names = games.substrate.official_names[0] if network.goal else network.observation_names
        observations = {name: games.official_values(name, *where) for name in names}
        if network.goal:
            rows = [
                {n: values[row] for n, values in observations.items()} for row in range(len(seats))
            ]
            timesteps = _timesteps(games, seats, rows)
            observations[GOAL] = np.array([each.observation[GOAL] for each in timesteps])
        blank = np.zeros(network.memory_size, np.float32)
        logits, memory = network.step(
            self._see(where[0], where[1], observations.get("RGB")),
            observations,
            np.array([seat.action for seat in seats]),
            np.array([blank if seat.state is None else seat.state for seat in seats]),
        )
        steps = games.steps[where[0]].tolist()
        noise = np.array([seat.noise[step] for seat, step in zip(seats, steps, strict=True)])
        chosen = (softmax(logits)[:, :-1].cumsum(axis=1) <= noise[:, None]).sum(axis=1)
        for seat, action, state in zip(seats, chosen.tolist(), memory, strict=True):
            seat.action, seat.state = action, state

    def _see(self, games: np.ndarray, players: np.ndarray, views: np.ndarray | None) -> np.ndarray:
        """Return the first convolution's output, by tile where the engine and the network allow."""
        network = self._network
        numbers = self._games.view_tiles(games, players) if network.sees_by_tile else None
        if numbers is None:
            if views is None:
                views = self._games.official_values("RGB", games, players)
            return network.see(views)
        if len(new := self._games.tiles[len(self._seen_tiles) :]):
            self._seen_tiles = np.concatenate([self._seen_tiles, network.see(new)[:, 0, 0]])
        return self._seen_tiles.take(numbers, axis=0)


class _TensorFlowPlayer:
    """Plays any other model with Melting Pot's own code, one player at a time."""

    def __init__(self, games: SubstrateGames, folder: Path) -> None:
        self._games = games
        try:
            loader = imports.module("utils.policies.saved_model_policy", games.substrate.package)
            self._policy = loader.SavedModelPolicy(str(folder))
        except Exception as error:
            raise EnvSetupError(
                f"The bot's model {folder} does not load: {describe_exception(error)}. "
                "Unpack Melting Pot's assets again."
            ) from error

    def act(self, seats: Sequence[_Seat]) -> None:
        """Set each seat's `action` and `state`."""
        rows = [self._games.official_observations(seat.game, [seat.player])[0] for seat in seats]
        for seat, timestep in zip(seats, _timesteps(self._games, seats, rows), strict=True):
            if seat.state is None:
                with borrowed_global_random():
                    random.seed(seat.seed)
                    seat.state = self._policy.initial_state()
            seat.action, seat.state = self._policy.step(timestep, seat.state)


def _timesteps(
    games: SubstrateGames, seats: Sequence[_Seat], observations: Sequence[Mapping[str, np.ndarray]]
) -> list[dm_env.TimeStep]:
    """Return the timestep that each seat's network gets. A puppeteer adds its goal to that."""
    timesteps = []
    steps = games.steps.tolist()
    with borrowed_global_random():
        for seat, seen in zip(seats, observations, strict=True):
            step = steps[seat.game]
            kind = dm_env.StepType.MID if step else dm_env.StepType.FIRST
            reward = np.array(games.rewards[seat.game, seat.player])
            timestep = dm_env.TimeStep(kind, reward, float(step > 0), seen)
            if seat.puppeteer:
                random.seed(seat.seed << 32 | step)  # Some puppeteers draw from it.
                state = seat.puppeteer_state if step else seat.puppeteer.initial_state()
                timestep, seat.puppeteer_state = seat.puppeteer.step(timestep, state)
            timesteps.append(timestep)
    return timesteps
