"""Acts, steps the games, shapes the rewards and stores the rows, without waiting for the device."""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from harness.data.plan import Plan
from harness.metrics.env_settings import EnvSettings
from harness.policy.actor import MEMBER, Actor, BaseActor
from harness.policy.description import (
    AGENT_INDEX,
    PREVIOUS_ACTION,
    PREVIOUS_REWARD,
    RNN_STATE,
    PolicyDescription,
)
from harness.policy.distributions.sampling import sample
from harness.policy.graphs import Graphed, Results
from harness.policy.network import NetworkOutputs
from harness.policy.scripted import ScriptedActor
from harness.policy.tiles import TiledImages
from harness.rollout.columns import Columns
from harness.rollout.episode import Player
from harness.rollout.seats import Totals
from harness.rollout.shaping import shaped_step
from harness.spec.model import RECIPES

if TYPE_CHECKING:
    from envs.meltingpot.device.bots import DeviceBot
    from envs.meltingpot.device.games import DeviceGames

# The first lines of `Play.totals`. Those of the events follow.
TOTALS = ("ticks", "returns", "gains", "gain_times", "shaped_returns")
# How an episode has ended at a step. It is 0 if it goes on.
TERMINATED, TRUNCATED = 1, 2
_BOT_STATE = "bot_state"
NO_LIMIT = torch.iinfo(torch.int64).max


class FixedTeams:
    """`Teams` for tensors [games × players], where every game has the same teams."""

    def __init__(self, teams: Sequence[int], games: int, device: torch.device) -> None:
        """`teams` has the index of each player's."""
        self._is_mate = torch.tensor(np.equal.outer(teams, teams), device=device)
        self.sizes = self._is_mate.sum(1).repeat(games).double()
        self.others = (self.sizes - 1).clamp(min=1)

    def totals(self, values: Tensor) -> Tensor:
        return self.sums(values.view(-1, 1, len(self._is_mate)))

    def gaps(self, values: Tensor) -> Tensor:
        by_game = values.view(-1, len(self._is_mate))
        return by_game[:, None] - by_game[..., None]

    def sums(self, by_pair: Tensor) -> Tensor:
        return (by_pair * self._is_mate).sum(2).flatten()


class Seating:
    """An actor or a bot on the device. It computes for all seats that it may fill."""

    def __init__(
        self,
        player: Player,
        number: int,
        seats: Any,
        agents: Tensor,
        tiles: Mapping[str, Tensor],
        graphed: Graphed,
    ) -> None:
        """`agents` [all seats] has the index by which the actor knows each one's agent."""
        self.player, self.number, self.seats, self.graphed = player, number, seats, graphed
        self.actor = actor = player.actor
        self.agents, self._tiles = agents, tiles
        self.exploration = torch.zeros((), device=agents.device)
        self.network = actor.network if isinstance(actor, Actor) else None
        self.is_greedy = isinstance(actor, ScriptedActor) and actor.is_idle
        self.explores = False
        if isinstance(actor, Actor):
            has_values = actor.description.style == "greedy"
            self.explores = (has_values or actor.exploration > 0) and not actor.is_greedy
            self.is_greedy = actor.is_greedy or has_values

    def outputs(self, columns: Mapping[str, Tensor], rows: Any, seats: Any) -> NetworkOutputs:
        """Run the network on some `rows` of `columns`, which are of these `seats`."""
        assert self.network is not None
        inputs, size = self.inputs(columns, rows, seats), self.actor.rnn_state_size
        memory = columns[RNN_STATE][rows, :size] if size else None
        return self.network.outputs(inputs, memory, self.actor.gives_values)

    def inputs(self, columns: Mapping[str, Tensor], rows: Any, seats: Any) -> dict[str, Any]:
        """Return what the actor takes for those, without its memory."""
        inputs = {
            name: self.agents[seats] if name == AGENT_INDEX else columns[name][rows]
            for name in self.actor.input_names
        }
        return inputs | {name: TiledImages(inputs[name], own) for name, own in self._tiles.items()}


class Play:
    """A batch of games with their players. A seat's number is game × players + player.

    Step t writes the rows from 2t × seats on: first each seat's decision, and then what it saw
    next in the same episode, to bootstrap from. Each actor's turn and the games' step are CUDA
    graphs. Storing and shaping are launched eagerly while the device is busy with those, so a
    rollout may have any length, and the weights of shaping may change.
    """

    def __init__(
        self,
        plan: Plan,
        games: "DeviceGames",
        notes: list[str],
        descriptions: Sequence[PolicyDescription],
        bots: Mapping[str, "DeviceBot"],
        uses_tiles: bool,
    ) -> None:
        """`descriptions` are those of all networks that may play, and `bots` are by name."""
        self.games, self._spec, self._notes, self._bots = games, plan.spec, notes, bots
        self.device = device = games.error.device
        self.players = len(plan.assignment)
        self.seats = seats = games.count * self.players
        description = descriptions[0]
        self._codec = codec = description.codec()
        zeros = functools.partial(torch.zeros, device=device)

        # By seat: what the actors take now, what of it they remember, and what they gave last.
        self._keys = {part.name: str(part.path[0]) for part in description.observations}
        tiled = games.use_tiles() if uses_tiles else None
        self._tiles = {name: games.tiles for name, key in self._keys.items() if key == tiled}
        self.inputs = {
            part.name: zeros(seats, *games.view_shape, dtype=torch.int32)
            if part.name in self._tiles
            else zeros(seats, *part.shape, dtype=getattr(torch, part.dtype))
            for part in description.observations
        }
        self.memories: dict[str, Tensor] = {}
        if any(each.network.previous_action for each in descriptions):
            self.memories[PREVIOUS_ACTION] = zeros(seats, codec.width)
        if any(each.network.previous_reward for each in descriptions):
            self.memories[PREVIOUS_REWARD] = zeros(seats, 1)
        if width := max(each.rnn_state_size for each in descriptions):
            self.memories[RNN_STATE] = zeros(seats, width)
        self.inputs |= self.memories
        if bots:
            self.memories[_BOT_STATE] = zeros(seats, max(b.state_size for b in bots.values()))
        self._outputs = {
            "action": zeros(seats, codec.width),
            "logits": zeros(seats, codec.logit_count),
            "value": zeros(seats),
        }
        # Exponential noise for each action, and for the choice to explore.
        self._noise = zeros(seats, codec.logit_count + 1)
        # [2, seats], in this episode and in the next: the seating's number, and its member's.
        self._cast, self._next_cast = zeros(2, 2, seats, dtype=torch.int64)
        # By game: the length at which its episode is cut short.
        self.limits = zeros(games.count, dtype=torch.int64)
        self._is_playing = zeros(games.count, self.players, dtype=torch.bool)
        self._playing = 0

        # [totals, seats], of the episodes in progress. `tally` has its lines by name.
        self.totals = zeros(len(TOTALS) + len(plan.event_names), seats, dtype=torch.float64)
        self.tally = Totals()
        vars(self.tally).update(zip(TOTALS, self.totals, strict=False))
        vars(self.tally).update(
            event_totals=self.totals[len(TOTALS) :].T,
            has_stepped=self._is_playing.view(-1),
            event_names=list(plan.event_names),
            traces={},
        )
        self._teams: Any = FixedTeams(plan.agent_teams, games.count, device)

        # By actor and bot.
        self.seatings: dict[tuple[BaseActor, str | None], Seating] = {}
        self._numbers = itertools.count()
        may_capture = plan.spec.resources.cuda_graphs is not False
        self._stepping = Graphed("The games' step", device, notes, may_capture, is_users=False)
        # The rollout so far. `by_step` has each game's `ending`, and the `totals` and `absences`.
        self.rows, self.by_step, self.steps = Columns(), Columns(), 0

    def seat(self, player: Player, fills: np.ndarray, agents: np.ndarray) -> None:
        """Add a seating for a player's actor and bot.

        [games, players]: the seats that it `fills` at times, and each one's index among `agents`.
        """
        spec, actor = self._spec, player.actor
        if MEMBER in actor.input_names and MEMBER not in self.inputs:
            self.inputs[MEMBER] = self._cast[1]
            self._stepping.renew()
        seats = slice(None) if fills.all() else self.tensor(np.flatnonzero(fills))
        may_capture = spec.graphs_networks
        if own_class := actor.description.network.users_class:  # It may be a guest's.
            may_capture &= bool(spec.resources.cuda_graphs) or own_class.startswith(RECIPES)
        name = f"Acting for {player.bot or player.slot.policy}"
        graphed = Graphed(name, self.device, self._notes, may_capture, self._is_users(actor))
        self.seatings[actor, player.bot] = Seating(
            player, next(self._numbers), seats, self.tensor(agents.ravel()), self._tiles, graphed
        )

    def cast_of(self, players: Collection[Player]) -> list[list[int]]:
        """Return the numbers of some players' seatings, and those of their members."""
        numbers = [self.seatings[each.actor, each.bot].number for each in players]
        return [numbers, [each.member_index for each in players]]

    def tensor(self, array: np.ndarray) -> Tensor:
        """Return a copy of an array on the device."""
        return torch.tensor(array, device=self.device)

    def look(self) -> None:
        """Take in the games' observations."""
        observations = self.games.observations()
        for name, key in self._keys.items():
            self.inputs[name].copy_(observations[key].flatten(0, 1))

    def start(self, limits: Sequence[int | None]) -> None:
        """Take up games that have just been reset, each with any length at which it is cut."""
        self.limits[:] = self.tensor(np.array([each or NO_LIMIT for each in limits]))
        self._forget(torch.ones(self.seats, dtype=torch.bool, device=self.device))
        self.look()

    def begin(self, steps: int, casts: np.ndarray, settings: EnvSettings) -> None:
        """Begin a rollout of at most so many steps.

        `casts` [2, games, 2, players] has `cast_of` the episodes in progress, and any that follow.
        """
        self.steps = 0
        self.rows.reserve(2 * steps * self.seats)
        self.by_step.reserve(steps)
        self._cast[:], self._next_cast[:] = self.tensor(casts).transpose(1, 2).flatten(2)
        present = set(np.flatnonzero(np.bincount(casts[:, :, 0].ravel())).tolist())
        self._acting = [each for each in self.seatings.values() if each.number in present]
        for each in self._acting:
            each.exploration.fill_(getattr(each.actor, "exploration", 0))
            if self._is_users(each.actor):
                each.graphed.renew()
        self._uses = []
        for weights in settings.shapings_in_use:
            users = [
                s for s in self._acting if settings.shaping_for(s.player.slot.policy) is weights
            ]
            self._uses.append((weights, self.tensor(np.array([s.number for s in users], np.int64))))

    def finish(self) -> np.ndarray:
        """Wait for the rollout, raise any error in it, and return `ending` [steps, games]."""
        self.games.check()
        return self.by_step["ending"][: self.steps].cpu().numpy()

    def make_room(self) -> None:
        """Keep the tiles from running out. Those of the last rollout's rows are then void."""
        if self.games.make_room():
            self.look()

    @torch.no_grad()
    def step(self, games: int, generator: torch.Generator | None) -> None:
        """Take one env step in so many of the first games."""
        if games != self._playing:
            self._is_playing[:games], self._is_playing[games:], self._playing = True, False, games
        first, tally = 2 * self.steps * self.seats, self.tally
        decided = slice(first, first + self.seats)
        followed = slice(decided.stop, decided.stop + self.seats)
        for name, values in self.inputs.items():
            self.rows.write(name, decided, values)

        self._noise.exponential_(generator=generator)
        for each in self._acting:
            each.graphed(functools.partial(self._act, each), functools.partial(self._state, each))
        for name, values in self._outputs.items():
            self.rows.write(name, decided, values)

        last = self._stepping(self._advance, self._state, self.games.memory)
        for name in self.inputs:
            self.rows.write(name, followed, last[name])
        tally.rewards, tally.events = last["rewards"], last["events"]
        uses = [(weights, (last["cast"] == numbers).any(1)) for weights, numbers in self._uses]
        shaped = shaped_step(tally, uses, self._teams)
        tally.add_step(shaped)
        self.rows.write("reward", decided, shaped)

        now = slice(self.steps, self.steps + 1)
        self.by_step.write("totals", now, self.totals[None])
        for name in ("ending", "absences"):
            self.by_step.write(name, now, last[name][None])
        for sums in (self.totals, *tally.traces.values()):
            sums.masked_fill_(last["has_ended"], 0)
        self.steps += 1

    def _is_users(self, actor: BaseActor) -> bool:
        """Users' code may change a network between rollouts, in ways that a graph would miss."""
        return bool(self._spec.network_code() or actor.description.network.users_class)

    def _state(self, seating: Seating | None = None) -> object:
        changed = self.inputs, self.memories, self._outputs, self._cast, self.limits
        return seating and seating.network, changed

    def _forget(self, has_begun: Tensor) -> None:
        for name, memory in self.memories.items():
            memory.masked_fill_(has_begun[:, None], -1 if name == PREVIOUS_ACTION else 0)

    def _act(self, seating: Seating) -> Results:
        seats, found = seating.seats, {}
        noise = self._noise[seats]
        gumbel: list[Any] = [-noise[:, :-1].log()]
        logits = torch.zeros_like(gumbel[0])
        if seating.network is not None:
            logits, _, memory, _, values = seating.outputs(self.inputs, seats, seats)
            found = {RNN_STATE: memory, "value": values}
        actions = sample(logits, self._codec, None if seating.is_greedy else gumbel)
        if seating.explores:
            is_random = (-noise[:, -1:]).exp() < seating.exploration
            actions = torch.where(is_random, sample(0 * logits, self._codec, gumbel), actions)
        if bot := self._bots.get(seating.player.bot or ""):
            state = self.memories[_BOT_STATE][seats, : bot.state_size]
            actions, found[_BOT_STATE] = bot.act(seats, state, gumbel[0])
        is_own = ((self._cast[0] == seating.number) & self._is_playing.view(-1))[seats]
        columns = self.memories | self._outputs
        for name, new in (found | {"action": actions, "logits": logits}).items():
            if new is not None:  # A memory may be narrower than its column.
                rows = new.reshape(len(new), -1)
                column = columns[name].view(self.seats, -1)[:, : rows.shape[1]]
                column[seats] = torch.where(is_own[:, None], rows, column[seats])
        return {}

    def _advance(self) -> Results:
        """Step the games, and return all by seat that belongs to the episodes that took it."""
        games, actions = self.games, self._outputs["action"]
        outcome = games.step(actions.view(-1, self.players), self._is_playing[:, 0], self.limits)
        ending = TERMINATED * outcome.terminated + TRUNCATED * outcome.truncated
        has_ended = (ending > 0)[:, None].expand(-1, self.players).flatten()
        for name, new in (PREVIOUS_ACTION, actions), (PREVIOUS_REWARD, outcome.rewards.view(-1, 1)):
            if (previous := self.inputs.get(name)) is not None:
                previous.copy_(torch.where(self._is_playing.view(-1, 1), new, previous))
        final = games.final_observations()
        last = {name: final[key].flatten(0, 1) for name, key in self._keys.items()}
        last |= {name: each.clone() for name, each in self.inputs.items() if name not in last}
        last["cast"] = self._cast[0, :, None].clone()
        self.look()
        self._forget(has_ended)
        self._cast.copy_(torch.where(has_ended, self._next_cast, self._cast))
        self.limits.masked_fill_(ending > 0, NO_LIMIT)
        return last | {
            "rewards": outcome.rewards.flatten(),
            "events": outcome.events.flatten(0, 1).double(),
            "absences": games.steps_out_of_play(),
            "ending": ending,
            "has_ended": has_ended,
        }
