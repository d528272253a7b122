"""Chooses who plays in each slot of an evaluation's episodes."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from envs.description import AgentId
from envs.seeding import derive_seed
from harness.data.plan import Plan, TrainedAgent
from harness.errors import RunError
from harness.evaluation.tasks import EpisodeJob, PolicySet
from harness.policy.actor import Actor, PolicyOutput
from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork
from harness.policy.scripted import ScriptedActor, UserScriptActor
from harness.policy.spaces import Observation
from harness.rollout.adapters.kind import kind_of
from harness.rollout.buffer import AgentTrajectory, RolloutBuffer
from harness.rollout.matchmaking import ActorFactory, Matchmaker, Matchup, Slot, SlotAssignment
from harness.spec.blocks.partners import IDLE, RANDOM
from harness.spec.section import is_reference


class _NonRecordingBuffer(RolloutBuffer):
    """Acts without keeping rows, since nothing is learned from an evaluation."""

    def compute_actions(
        self,
        trajectories: Sequence[AgentTrajectory],
        observations: Sequence[Observation],
        ticks: Sequence[int],
    ) -> PolicyOutput:
        """Return an action for each observation."""
        states = [trajectory.state for trajectory in trajectories]
        return self.actor.compute_actions(
            self.actor.inputs(observations, states), states, self.is_greedy
        )

    def close(self, *arguments: object, **options: object) -> None:
        """Do nothing, as there are no rows."""


class EvalMatchmaker(Matchmaker):
    """Fills one job's slots from one policy set or from two.

    The second set's agents count as guests, as a scenario's bots do.
    """

    def __init__(
        self,
        job: EpisodeJob,
        plan: Plan,
        policy_sets: Sequence[PolicySet],
        network_of: Callable[[PolicySet, str], PolicyNetwork],
        make_actor: ActorFactory | None = None,
    ) -> None:
        """`plan` has the game that is played: the first set's, or its task's scenario."""
        self._job = job
        self._policy_sets = policy_sets
        self._team_ids: set[str] = set()
        self._agents = {str(agent): agent for agent in plan.assignment}
        # For each policy set: its buffers by policy.
        self._buffers: list[dict[str, RolloutBuffer]] = [{} for _ in policy_sets]
        self._player_names: dict[RolloutBuffer, str] = {}
        # By side and slot.
        self._candidates: dict[tuple[int, str], list[TrainedAgent]] = {}
        self._idle: RolloutBuffer | None = None
        super().__init__(plan, job.seed, make_actor)
        self.learners = self._buffers[0]
        self.begin(job.number)
        for side, policy_set in enumerate(policy_sets):
            for name, saved in (policy_set.policies or {}).items():
                network = network_of(policy_set, name)
                actor = self._actor_for(saved.description, network, self._seed_of(side, name), None)
                self._add(side, name, name, actor)
        if policy_sets[0].policies is None:
            for name, description in plan.policies.items():
                self.add_scripted(name, description)

    def begin(self, number: int) -> None:
        """Make the next draws those of the task's episode with this number."""
        self._number = number
        self._slot_counter = itertools.count(number)
        self._rng.seed(derive_seed(self._job.seed_of(number), "seating"))

    def add_scripted(
        self, policy: str, description: PolicyDescription, side: int = 0
    ) -> str | None:
        """Add a player for a policy that has no weights.

        It follows its set's script. In a set of trained policies it stays idle, and the result is
        a note that says so.
        """
        policy_set = self._policy_sets[side]
        is_missing = policy_set.policies is not None
        script = IDLE if is_missing else policy_set.script
        seed = self._seed_of(side, policy)
        actor = ScriptedActor(description, script != RANDOM, seed)
        if is_reference(script):
            actor = UserScriptActor(description, script, {}, seed)
        self._add(side, policy, script, actor)
        return f"The run has no policy {policy}, so its agents stay idle." if is_missing else None

    def draw_slots(self, agents: Iterable[AgentId]) -> dict[AgentId, Slot]:
        """Return these agents' slots. Only `assign` draws the members of a pool."""
        return {agent: self.slot_of(agent) for agent in agents}

    def register(self, slot: Slot) -> None:
        """Note the slot's team, for dividing the teams between two policy sets."""
        self._team_ids.add(slot.team)

    def assign(
        self, slots: Sequence[Slot], matchup: Matchup | None, min_learners: int = 0
    ) -> list[SlotAssignment]:
        """Return who fills each slot. There is no self-play and no population here."""
        drawn: set[tuple[int, str]] = set()
        return [
            self._bot_in(slot) if slot.name in self._bot_slots else self._fill(side, slot, drawn)
            for side, slot in zip(self._sides(slots), slots, strict=True)
        ]

    def _sides(self, slots: Sequence[Slot]) -> list[int]:
        """Return the index of each slot's policy set: as the task says, by team, or half each."""
        if len(self._policy_sets) == 1:
            return [0] * len(slots)
        if (players := self._job.task.players) is not None:
            chosen = self._rng.sample(range(len(slots)), min(players, len(slots)))
            return [int(index not in chosen) for index in range(len(slots))]
        if (self._plan.teams or self._plan.has_late_spaces) and len(self._team_ids) > 1:
            ranks = sorted(self._team_ids | {slot.team for slot in slots})
            return [(ranks.index(slot.team) + self._number) % 2 for slot in slots]
        sides = [next(self._slot_counter) % 2 for _ in slots]
        if len(slots) > 2:
            self._rng.shuffle(sides)
        return sides

    def _bot_in(self, slot: Slot) -> SlotAssignment:
        """Fill a scenario's background slot with one of its bots."""
        if self._idle is None:
            actor = ScriptedActor(self._plan.policies[slot.policy], is_idle=True, seed=None)
            self._idle = _NonRecordingBuffer(actor, False)
        bot = self._rng.choice(self._bot_slots[slot.name])
        return SlotAssignment(bot, self._idle, is_guest=True, bot=bot)

    def _fill(self, side: int, slot: Slot, drawn: set[tuple[int, str]]) -> SlotAssignment:
        policy_set = self._policy_sets[side]
        policy, plays_as = slot.policy, None
        if policy_set.policies is None:
            if policy not in self._buffers[side]:
                known = self._plan.policies.get(policy) or self.learners[policy].actor.description
                self.add_scripted(policy, known, side)
        elif slot.name in self._agents:
            trained = self._draw(side, slot, drawn)
            policy, plays_as = trained.policy, str(trained.agent)
        elif side:
            plan = policy_set.plan
            policy = str(kind_of(plan.spec.env).policy_for_slot(plan, slot.name, slot.team))
        if (buffer := self._buffers[side].get(policy)) is None:
            raise RunError(f"One of the runs has no policy for {slot.name}. Leave that run out.")
        name = self._player_names[buffer]
        return SlotAssignment(name, buffer, bool(side), plays_as, policy_set.bot)

    def _draw(self, side: int, slot: Slot, drawn: set[tuple[int, str]]) -> TrainedAgent:
        """Draw the trained agent for a slot. `drawn` has the (side, policy) of the earlier slots.

        A scenario draws by role and with replacement, as Melting Pot does. Elsewhere a policy plays
        a second slot only if no other can, as in training.
        """
        policy_set, agent = self._policy_sets[side], self._agents[slot.name]
        if self._job.task.scenario:
            role = self._plan.roles[agent]
            return self._rng.choice([each for each in policy_set.cast if each.role == role])
        if (side, slot.name) not in self._candidates:
            self._candidates[side, slot.name] = policy_set.candidates(agent, self._plan)
        every = self._candidates[side, slot.name]
        trained = self._rng.choice([e for e in every if (side, e.policy) not in drawn] or every)
        drawn.add((side, trained.policy))
        return trained

    def _add(self, side: int, policy: str, label: str, actor: Actor | ScriptedActor) -> None:
        buffer = self._buffers[side][policy] = _NonRecordingBuffer(actor, self._job.task.greedy)
        self._player_names[buffer] = label

    def _seed_of(self, side: int, policy: str) -> int:
        return derive_seed(self._job.seed, side, policy)
