"""Computes the actions of all players in a batch of games, with one forward pass per actor."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from envs.games import Games
from harness.data.plan import Plan
from harness.kernels.forward import KernelForward
from harness.policy.actor import Actor
from harness.policy.description import AGENT_INDEX, GLOBAL_STATE, PREVIOUS_ACTION, RNN_STATE, TEAM
from harness.policy.forward import Forward, TorchForward, default_forward
from harness.policy.network import PolicyNetwork
from harness.policy.scripted import UserScriptActor
from harness.policy.tiles import TiledImages
from harness.rollout.adapters.kind import kind_of
from harness.rollout.buffer import RolloutBuffer
from harness.rollout.dense.episode import DenseEpisode
from harness.store.formats import Arrays

if TYPE_CHECKING:
    from envs.meltingpot.bots.players import BotPlayers


def fastest_forward(plan: Plan, network: PolicyNetwork, with_values: bool) -> Forward:
    """Return the quickest way to run a network on hundreds of rows. It may move the network."""
    if plan.acts_on_gpu:
        return TorchForward(network.to("cuda"), with_values)
    if plan.uses_tiles:
        return TorchForward(network, with_values)
    if network.description.has_kernels:
        return KernelForward(network, with_values)
    return default_forward(network, with_values)


class Players:
    """The inputs of every player of every game, and who acts for them.

    Each array is [games × players, ...]. It is replaced, not changed, so a `Table` can keep it.
    """

    def __init__(self, plan: Plan, games: Games) -> None:
        self.count = len(plan.assignment)
        self._games = games
        self._size = len(games.steps) * self.count
        descriptions = plan.descriptions
        first = descriptions[0]
        self._logit_count = first.codec().logit_count
        # The name among a network's inputs of each key of an observation.
        self.input_names = {str(part.path[0]): part.name for part in first.observations}
        self._tiled = self.input_names[games.use_tiles()] if plan.uses_tiles else None
        self._inputs: Arrays = {}
        if any(each.network.agent_id for each in descriptions):
            self._inputs[AGENT_INDEX] = np.zeros(self._size, np.int64)
        if any(each.network.previous_action for each in descriptions):
            self._inputs[PREVIOUS_ACTION] = np.zeros((self._size, 1), np.float32)
        if any(each.traits.has_messages for each in descriptions):
            self._inputs[TEAM] = np.zeros(self._size, np.int64)
        self._has_global_state = plan.global_state_shape is not None
        if width := max(each.rnn_state_size for each in descriptions):
            self._inputs[RNN_STATE] = np.zeros((self._size, width), np.float32)
        self._episodes: list[DenseEpisode | None] = [None] * len(games.steps)
        self._rows: dict[RolloutBuffer, np.ndarray] | None = None
        self._states = np.empty(self._size, object)
        self._kind = kind_of(plan.spec.env)
        self._bots: BotPlayers | None = None

    def begin(self, game: int, episode: DenseEpisode, observations: Arrays) -> None:
        """Take in a game's new episode, with its first `observations` [1, players, ...]."""
        self._episodes[game] = episode
        self._rows = None
        self._states[game * self.count : (game + 1) * self.count] = episode.states
        if (bots := episode.episode.bots) or self._bots:
            self._bots = self._bots or self._kind.make_bots(self._games)
            self._bots.seat(game, bots, episode.episode.seed)
        starts = {AGENT_INDEX: episode.agent_indices, PREVIOUS_ACTION: -1, RNN_STATE: 0}
        starts[TEAM] = episode.groups * len(self._episodes) + game
        for key, (values,) in observations.items():
            name = self.input_names[key]
            starts[name] = values
            if name not in self._inputs:
                self._inputs[name] = np.zeros((self._size, *values.shape[1:]), values.dtype)
        self._inputs = {name: column.copy() for name, column in self._inputs.items()}
        for name, column in self._inputs.items():
            column[game * self.count : (game + 1) * self.count] = starts[name]

    def end(self, game: int) -> None:
        """Stop acting for a game, whose rows then have the action 0."""
        self._episodes[game] = None
        self._rows = None

    def observe(self, observations: Arrays) -> None:
        """Take in all games' `observations` [games, players, ...] after a step."""
        for key, values in observations.items():
            self._inputs[self.input_names[key]] = values.reshape(self._size, *values.shape[2:])

    def act(self, games: int) -> Arrays:
        """Return the inputs and outputs of the first games' players, and move their memories on."""
        block = self._block(0, games)
        end = len(block["action"])
        states = self._inputs[RNN_STATE].copy() if RNN_STATE in block else None
        for buffer, rows in self._seats(0, games).items():
            inputs = self._inputs_of(buffer, block, rows)
            if isinstance(buffer.actor, UserScriptActor):
                output = buffer.actor.compute_actions(inputs, list(self._states[:end][rows]))
            else:
                output = buffer.actor.act(inputs, buffer.is_greedy)
            block["action"][rows] = output.actions
            block["logits"][rows] = output.logits
            if output.values is not None:
                block["value"][rows] = output.values
            if states is not None and output.rnn_state is not None:
                states[:end][rows, : buffer.actor.rnn_state_size] = output.rnn_state
        if self._bots:
            self._bots.act(block["action"].reshape(games, self.count))
        if states is not None:
            self._inputs[RNN_STATE] = states
        if PREVIOUS_ACTION in block:
            waiting = self._inputs[PREVIOUS_ACTION][end:]
            self._inputs[PREVIOUS_ACTION] = np.concatenate([block["action"], waiting])
        return block

    def evaluate(self, first: int, end: int) -> Arrays:
        """Return rows like `act`'s for these games, but only with values, to bootstrap from."""
        block = self._block(first, end)
        for buffer, rows in self._seats(first, end).items():
            if isinstance(buffer.actor, Actor) and buffer.actor.gives_values:
                block["value"][rows] = buffer.actor.forward(
                    self._inputs_of(buffer, block, rows)
                ).values
        return block

    def observations_of(self, game: int) -> Arrays:
        """Return a game's present observations by key, each [1, players, ...], with no tiles."""
        rows = slice(game * self.count, (game + 1) * self.count)
        return self.by_key(lambda name: self._inputs[name][None, rows])

    def by_key(self, column_of: Callable[[str], np.ndarray]) -> Arrays:
        """Return observations by key and with no tiles, from the column of each input's name."""
        names = self.input_names.items()
        found = {key: self.as_input(name, column_of(name)) for key, name in names}
        return {k: v.pixels() if isinstance(v, TiledImages) else v for k, v in found.items()}

    def memories(self) -> Arrays:
        """Return the inputs that do not follow from the games."""
        return {n: self._inputs[n] for n in (RNN_STATE, PREVIOUS_ACTION) if n in self._inputs}

    def restore(self, memories: Arrays) -> None:
        """Take in a result of `memories`."""
        self._inputs |= memories

    def as_input(self, name: str, column: np.ndarray) -> Any:
        """Return rows of a column as a network takes them, which for tiles is `TiledImages`."""
        return TiledImages(column, self._games.tiles) if name == self._tiled else column

    def _inputs_of(self, buffer: RolloutBuffer, block: Arrays, rows: np.ndarray | slice) -> Arrays:
        inputs = {name: self.as_input(name, block[name][rows]) for name in buffer.actor.input_names}
        if size := buffer.actor.rnn_state_size:
            inputs[RNN_STATE] = np.ascontiguousarray(block[RNN_STATE][rows, :size])
        return inputs

    def _block(self, first: int, end: int) -> Arrays:
        rows = slice(first * self.count, end * self.count)
        size = (end - first) * self.count
        block = {
            **{name: column[rows] for name, column in self._inputs.items()},
            "action": np.zeros((size, 1), np.float32),
            "logits": np.zeros((size, self._logit_count), np.float32),
            "value": np.zeros(size, np.float32),
        }
        if self._has_global_state:
            block[GLOBAL_STATE] = self._games.global_states(slice(first, end))
        return block

    def _seats(self, first: int, end: int) -> Mapping[RolloutBuffer, np.ndarray | slice]:
        """Return the rows that each actor fills in these games, counted from the first game."""
        is_all = end - first == len(self._episodes)
        if not is_all or self._rows is None:
            rows = _rows_by_buffer(self._episodes[first:end], self.count)
            if not is_all:
                return rows
            self._rows = rows
        # A slice spares the copy of the observations.
        is_alone = [len(rows) for rows in self._rows.values()] == [self._size]
        return dict.fromkeys(self._rows, slice(None)) if is_alone else self._rows


def _rows_by_buffer(
    episodes: Sequence[DenseEpisode | None], players: int
) -> dict[RolloutBuffer, np.ndarray]:
    parts = defaultdict(list)
    for game, episode in enumerate(episodes):
        if episode is None:
            continue
        for buffer, slots in episode.slots.items():
            parts[buffer].append(game * players + slots)
    return {buffer: np.concatenate(each) for buffer, each in parts.items()}
