"""DeepMind's bots on a device. A puppet cannot be one of them, as Python chooses its goals."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from envs.errors import EnvSetupError
from envs.meltingpot.bots.catalogue import NO_OP_BOT, all_bots, network_in
from envs.meltingpot.bots.network import PREVIOUS_ACTION, BotNetwork, Layer
from envs.meltingpot.device.games import DeviceGames
from envs.meltingpot.pixels import SPRITE

_CHECKED_ROWS, _CHECKED_TILES = 64, 32
# Of the outputs' mean size. A GPU's convolutions round their factors to 11 bits.
_MEAN_ERROR = 0.01


class DeviceBot:
    """A `BotNetwork` in torch. A row's state is its memory and its last action, from zeros on."""

    def __init__(self, name: str, network: BotNetwork, games: DeviceGames) -> None:
        """Raise `EnvSetupError` unless the games' device computes what the CPU does."""
        self._network, self._games, games.draws_views = network, games, True
        self._device = games.error.device
        self.state_size = network.memory_size + 1
        first, *others = network.convolutions
        self._see = self._dense(first)
        self._convolutions = [
            (self._tensor(kernel).permute(3, 2, 0, 1).contiguous(), self._tensor(bias), stride)
            for kernel, bias, stride in others
        ]
        self._torso = list(map(self._dense, network.torso))
        self._lstm = self._dense(network.lstm)
        self._head = list(map(self._dense, network.head))
        if not self._is_as_on_the_cpu():
            raise EnvSetupError(
                f"The GPU does not compute the bot {name} as the CPU does. So it is not used. "
                "Set the device to cpu, and please report this."
            )

    def act(self, seats: slice | Tensor, state: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the actions [rows, 1] and the next states of some seats, with Gumbel `noise`.

        A seat's number is game × players + player. This never waits for the device.
        """
        games, names = self._games, self._network.observation_names
        seen = {name: games.official_values(name).flatten(0, 1)[seats] for name in names}
        views = games.view_tiles().flatten(0, 1)[seats]
        logits, memory = self._step(games.tiles, views, seen, state)
        actions = (logits + noise).argmax(1, keepdim=True).float()
        return actions, torch.cat([memory, actions], dim=1)

    def _step(
        self, tiles: Tensor, views: Tensor, observations: dict[str, Tensor], state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return `BotNetwork.step`."""
        seen = self._see(tiles.flatten(1) / 255).relu_()[views].permute(0, 3, 1, 2)
        for kernel, bias, stride in self._convolutions:
            seen = functional.conv2d(seen, kernel, bias, stride).relu_()
        choices = torch.arange(self._network.action_count, device=self._device)
        named = {PREVIOUS_ACTION: state[:, -1:] == choices, **observations}
        parts = [seen.permute(0, 2, 3, 1), *map(named.__getitem__, self._network.appended)]
        features = torch.cat([part.reshape(len(views), -1).float() for part in parts], dim=1)
        for layer in self._torso:
            features = layer(features).relu_()
        hidden, cell = state[:, :-1].chunk(2, dim=1)
        admit, candidate, forget, emit = self._lstm(torch.cat([features, hidden], 1)).chunk(4, 1)
        cell = (forget + 1).sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        features = hidden = emit.sigmoid() * cell.tanh()
        for layer in self._head[:-1]:
            features = layer(features).relu_()
        return self._head[-1](features), torch.cat([hidden, cell], dim=1)

    def _is_as_on_the_cpu(self) -> bool:
        network, substrate = self._network, self._games.substrate
        rng, rows = np.random.default_rng(0), _CHECKED_ROWS
        tiles = rng.integers(256, size=(_CHECKED_TILES, SPRITE, SPRITE, 3), dtype=np.uint8)
        views = rng.integers(len(tiles), size=(rows, *self._games.view_shape), dtype=np.int32)
        seen = {n: rng.random((rows, *substrate.shape_of(n))) for n in network.observation_names}
        memory = rng.uniform(-1, 1, (rows, network.memory_size)).astype(np.float32)
        previous = rng.integers(network.action_count, size=rows)
        expected = network.step(network.see(tiles)[views, 0, 0], seen, previous, memory)
        state = self._tensor(np.column_stack([memory, previous]).astype(np.float32))
        given = {name: self._tensor(each) for name, each in seen.items()}
        found = self._step(self._tensor(tiles), self._tensor(views), given, state)
        return all(
            np.abs(ours.cpu().numpy() - theirs).mean() <= _MEAN_ERROR * np.abs(theirs).mean()
            for ours, theirs in zip(found, expected, strict=True)
        )

    def _dense(self, layer: Layer) -> Callable[[Tensor], Tensor]:
        kernel, bias = map(self._tensor, (layer.kernel.reshape(-1, len(layer.bias)), layer.bias))
        return lambda rows: torch.addmm(bias, rows, kernel)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self._device)


def bots_in(games: DeviceGames, names: Iterable[str], models: Path) -> dict[str, DeviceBot]:
    """Return those of these bots that have a network, by name. See `why_not_on_device` first."""
    bots, known = {}, all_bots(games.substrate.package)
    for name in sorted(set(names) - {NO_OP_BOT}):
        network = network_in(models / known[name].model)
        assert isinstance(network, BotNetwork)
        bots[name] = DeviceBot(name, network, games)
    return bots
