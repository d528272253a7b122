"""Acts, steps the games, shapes the rewards and stores the rows, without waiting for the device."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from harness.data.plan import Plan
from harness.metrics.env_settings import EnvSettings
from harness.policy.actor import MEMBER, Actor, BaseActor
from harness.policy.description import AGENT_INDEX, PREVIOUS_ACTION, RNN_STATE
from harness.policy.distributions.sampling import sample
from harness.policy.graphs import Graphed, Results
from harness.policy.network import NetworkOutputs
from harness.policy.scripted import ScriptedActor
from harness.rollout.columns import Columns
from harness.rollout.seats import Totals
from harness.rollout.shaping import shaped_step

if TYPE_CHECKING:
    from envs.meltingpot.device.games import DeviceGames

# The first lines of `Play.totals`. Those of the events follow.
TOTALS = ("ticks", "returns", "gains", "gain_times", "shaped_returns")
# How an episode has ended at a step. It is 0 if it goes on.
TERMINATED, TRUNCATED = 1, 2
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
    """One actor on the device. It computes for all seats that it may fill, whoever is in them."""

    def __init__(
        self, actor: BaseActor, number: int, seats: Any, agents: Tensor, graphed: Graphed
    ) -> None:
        """`agents` [all seats] has the index by which the actor knows each one's agent."""
        self.actor, self.number, self.seats, self.graphed = actor, number, seats, graphed
        self.agents = agents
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

    def inputs(self, columns: Mapping[str, Tensor], rows: Any, seats: Any) -> dict[str, Tensor]:
        """Return what the actor takes for those, without its memory."""
        return {
            name: self.agents[seats] if name == AGENT_INDEX else columns[name][rows]
            for name in self.actor.input_names
        }


class Play:
    """A batch of games with their players. A seat's number is game × players + player.

    Step t writes the rows from 2t × seats on: first each seat's decision, and then what it saw
    next in the same episode, to bootstrap from. Each actor's turn and the games' step are CUDA
    graphs. Storing and shaping are launched eagerly while the device is busy with those, so a
    rollout may have any length, and the weights of shaping may change.
    """

    def __init__(self, plan: Plan, games: "DeviceGames", notes: list[str]) -> None:
        self.games, self._plan, self._notes = games, plan, notes
        self.device = device = games.error.device
        self.players = len(plan.assignment)
        self.seats = seats = games.count * self.players
        description = plan.descriptions[0]
        self._codec = codec = description.codec()
        zeros = functools.partial(torch.zeros, device=device)

        # By seat: what the actors take now, and what they gave last.
        self._keys = {part.name: str(part.path[0]) for part in description.observations}
        self.inputs = {
            part.name: zeros(seats, *part.shape, dtype=getattr(torch, part.dtype))
            for part in description.observations
        }
        if any(each.network.previous_action for each in plan.descriptions):
            self.inputs[PREVIOUS_ACTION] = zeros(seats, codec.width)
        if width := max(each.rnn_state_size for each in plan.descriptions):
            self.inputs[RNN_STATE] = zeros(seats, width)
        # By seat: which of its actor's members plays in the next episode.
        self._next_members = zeros(seats, dtype=torch.int64)
        if any(len(members) > 1 for members in plan.guests.values()):
            self.inputs[MEMBER] = zeros(seats, dtype=torch.int64)
        self._outputs = {
            "action": zeros(seats, codec.width),
            "logits": zeros(seats, codec.logit_count),
            "value": zeros(seats),
        }
        # Exponential noise for each action, and for the choice to explore.
        self._noise = zeros(seats, codec.logit_count + 1)
        # By seat: the number of the actor in this episode, and in the next.
        self._cast, self._next_cast = zeros(2, seats, dtype=torch.int64)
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

        self.seatings: dict[BaseActor, Seating] = {}
        self._numbers = itertools.count()
        # Users' code may change a network in ways that a graph would miss.
        self._has_users_code = bool(plan.spec.learner_code() or plan.spec.callbacks)
        self._stepping = Graphed("The games' step", device, notes, is_users=False)
        # The rollout so far. `by_step` has each game's `ending`, and the `totals` and `absences`.
        self.rows, self.by_step, self.steps = Columns(), Columns(), 0

    def seat(self, actor: BaseActor, policy: str) -> int:
        """Return the number of an actor that fills a policy's slots."""
        if actor not in self.seatings:
            agents, count = list(self._plan.assignment), self.games.count
            own = {each.agent for each in self._plan.trained_agents if each.policy == policy}
            seats: Any = slice(None)
            if len(own) < len(agents):
                seats = self.tensor(np.flatnonzero([agent in own for agent in agents] * count))
            is_users = bool(actor.description.network.users_class)
            graphed = Graphed(f"Acting for {policy}", self.device, self._notes, is_users)
            indices = self.tensor(np.tile(list(map(actor.index_of, agents)), count))
            self.seatings[actor] = Seating(actor, next(self._numbers), seats, indices, graphed)
        return self.seatings[actor].number

    def tensor(self, array: np.ndarray) -> Tensor:
        """Return a copy of an array on the device."""
        return torch.tensor(array, device=self.device)

    def look(self, has_begun: Tensor) -> None:
        """Take in the games' observations, and clear the memories where an episode has begun."""
        observations = self.games.observations()
        for name, key in self._keys.items():
            self.inputs[name].copy_(observations[key].flatten(0, 1))
        for name, first in ((PREVIOUS_ACTION, -1), (RNN_STATE, 0)):
            if name in self.inputs:
                self.inputs[name].masked_fill_(has_begun[:, None], first)

    def begin(
        self,
        steps: int,
        casts: np.ndarray,
        policies: Mapping[BaseActor, str],
        settings: EnvSettings,
    ) -> None:
        """Begin a rollout of at most so many steps.

        `casts` [2, games, players] are the numbers of the actors in the episodes in progress, and
        in any that follow. `policies` has those actors, each with the policy whose slots it fills.
        """
        self.steps, self._settings = 0, settings
        self.rows.reserve(2 * steps * self.seats)
        self.by_step.reserve(steps)
        self._cast[:], self._next_cast[:] = self.tensor(casts).flatten(1)
        self._acting = [self.seatings[actor] for actor in policies]
        for each in self._acting:
            each.exploration.fill_(getattr(each.actor, "exploration", 0))
            if self._has_users_code or each.actor.description.network.users_class:
                each.graphed.renew()
        self._uses = []
        for weights in settings.shapings_in_use:
            users = [a for a, name in policies.items() if settings.shaping_for(name) is weights]
            numbers = np.array([self.seatings[actor].number for actor in users], np.int64)
            self._uses.append((weights, self.tensor(numbers)))

    def choose_members(self, members: np.ndarray) -> None:
        """Say which of its actor's members each seat has, in the form of `begin`'s `casts`."""
        self.inputs[MEMBER][:], self._next_members[:] = self.tensor(members).flatten(1)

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

    def _state(self, seating: Seating | None = None) -> object:
        return seating and seating.network, self.inputs, self._outputs, self._cast, self.limits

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
        is_own = ((self._cast == seating.number) & self._is_playing.view(-1))[seats]
        columns = self.inputs | self._outputs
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
        if PREVIOUS_ACTION in self.inputs:
            previous = self.inputs[PREVIOUS_ACTION]
            previous.copy_(torch.where(self._is_playing.view(-1, 1), actions, previous))
        final = games.final_observations()
        last = {name: final[key].flatten(0, 1) for name, key in self._keys.items()}
        last |= {name: each.clone() for name, each in self.inputs.items() if name not in last}
        last["cast"] = self._cast[:, None].clone()
        self.look(has_ended)
        self._cast.copy_(torch.where(has_ended, self._next_cast, self._cast))
        if (members := self.inputs.get(MEMBER)) is not None:
            members.copy_(torch.where(has_ended, self._next_members, members))
        self.limits.masked_fill_(ending > 0, NO_LIMIT)
        return last | {
            "rewards": outcome.rewards.flatten(),
            "events": outcome.events.flatten(0, 1).double(),
            "absences": games.steps_out_of_play(),
            "ending": ending,
            "has_ended": has_ended,
        }
