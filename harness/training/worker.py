"""The training loop of every algorithm. A run is N equal workers, which all go through it in step.

Each worker plays its own games and learns from them. Only gradients, counts and the records of
episodes pass between workers. The first one also keeps the run's `Ledger`.
"""

import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from harness.data.experience import Experience
from harness.data.job import DriverLink, Job, Update
from harness.data.messages import Orders
from harness.data.trial_result import TrialResult, outcome_of
from harness.errors import StopRequestedError
from harness.metrics.env_settings import env_settings_at
from harness.metrics.run_state import RunState
from harness.metrics.timers import Stopwatch
from harness.peers import Peers
from harness.policy.description import PolicyDescription
from harness.training import late_policies
from harness.training.accumulator import BatchAccumulator
from harness.training.ahead import RunnersAhead
from harness.training.learning import Learning
from harness.training.ledger import Ledger
from harness.training.rounds import Round, Tally
from harness.training.runners import Handout, Runner, Runners
from harness.training.self_play import SelfPlay

# After a stop request, an update gets so long to end if earlier ones would be lost with it.
_FINISHING_SECONDS = 3.0
# New networks draw from torch's one generator, and with `--local` all workers share a process.
_BUILDING = threading.Lock()

# Makes a worker's runners. Those in its process may act with the networks of the `Learning`.
RunnerFactory = Callable[[Learning], list[Runner]]


class Worker:
    """Plays a share of a job's games, and learns from them together with its `peers`.

    Every worker gets the same calls in the same order. It writes no file.
    """

    def __init__(
        self,
        job: Job,
        peers: Peers,
        device: torch.device,
        link: DriverLink,
        make_runners: RunnerFactory,
    ) -> None:
        """Make the parts, without waiting for any. `job.experience` is only this worker's."""
        plan = job.plan
        self._job = job
        self._spec = plan.spec
        self._peers = peers
        self._link = link
        # Only the first worker adds episodes to it. The others take over what follows from them.
        self._run_state = RunState(self._spec, list(plan.policies), job.progress)
        self._lessons = self._run_state.lesson_indices
        waiting = job.experience.in_play.get("waiting", {})
        self._accumulator = BatchAccumulator(plan, self._run_state, waiting)
        self.learning = Learning(plan, device, peers, self._check_for_stop)
        self._self_play = SelfPlay(plan, self._run_state, self.learning.weights)
        self._ledger = Ledger(job, self._run_state, self._self_play, link.stop_requested)
        kind = RunnersAhead if self._spec.algorithm.max_lag else Runners
        self.runners = kind(plan, make_runners(self.learning), self._add_late, self._must_stop)
        # The behaviours that this worker's games have reported since the others were told.
        self._late: dict[str, PolicyDescription] = {}
        self._notes: list[str] = []
        # Held by whichever thread changes the policies. A runner's thread may add a behaviour.
        self.lock = threading.RLock()
        self._has_unreported = False
        self._stop_seen_at = math.inf
        # Whether the last report needs an answer before the next update may begin.
        self.is_waiting = False

    def start(self) -> TrialResult:
        """Create the policies and the games, as the job had them, and return the first report."""
        job, experience = self._job, self._job.experience
        with _BUILDING:
            self.learning.add_policies(job.plan.policies, job.policies)
        self._self_play.restore(job.policies)
        if not self.learning.restore(experience.in_play, experience.replay):
            self._notes.append("The replay buffers start empty, and warm up again.")
        experience.replay.clear()  # The buffers have their own copies.
        self.runners.start(self._handout(), self._run_state, experience.in_play.get("runners", ()))
        return self.report()

    def connect(self) -> TrialResult:
        """Wait until every game has asked for its first actions, and create their policies."""
        self.runners.connect()
        with self.lock:
            self._share_late_policies()
            self._notes += late_policies.absence_notes(self._spec, self._run_state.players)
        return self.report()

    def train(self, judged_at: float) -> TrialResult:
        """Run updates until a report is due, and return that."""
        while not self.update(judged_at).is_reported:
            pass
        return self.report()

    def update(self, judged_at: float) -> Update:
        """Play one round, and update each policy that has a full batch.

        A sweep's scheduler wants to see the run once it has `judged_at` env steps. Only the first
        worker's result has the update's records.
        """
        stop, counters, peers = self._spec.stop, self._run_state.counters, self._peers
        env_steps_left = (stop.env_steps or math.inf) - counters.env_steps
        seconds_left = (stop.time or math.inf) - counters.seconds
        stopwatch, learning_times = Stopwatch(), Stopwatch()
        self._ledger.begin_update()

        # Play this worker's share of the round.
        with stopwatch.timing(self.runners.timer):
            size, handout = self._accumulator.env_steps_per_round(), self._handout()
            rollouts = self.runners.collect(handout, size, env_steps_left, seconds_left)

        with self.lock:
            # Agree on what all have played. This waits for the slowest worker.
            with stopwatch.timing(self.runners.timer):
                records = [replace(each, fragments={}, critic_only={}) for each in rollouts]
                of_all = [each for own in peers.gather(records) for each in own]
                played = Round(of_all, handout.orders.env_settings, counters.env_steps)
                env_steps, player_steps = peers.broadcast((played.env_steps, played.player_steps))
                self._share_late_policies()

            # Learn from its own rows. Each gradient is averaged over the workers.
            with stopwatch.timing("learning"):
                is_last = env_steps >= env_steps_left
                batch = self._accumulator.take_ready(rollouts, player_steps, is_last)
                played.learned = self.learning.learn(batch, counters, learning_times)
            stopwatch.add_workers("learning", [learning_times.take()])
            self.runners.add_times(rollouts, stopwatch)

            # The first worker counts it all, and decides on lessons, snapshots and stopping.
            tallies, update = peers.gather(self._tally(stopwatch)), Update()
            if peers.rank == 0:
                update = self._ledger.count(played, tallies, judged_at)
                self._ledger.keep_peaks(self.learning.weights)
            return self._follow(update)

    def report(self) -> TrialResult:
        """Return all that has happened since the last report, with a copy of the state now.

        The results of the other workers have only their parts of the `experience`.
        """
        with self.lock:
            result = TrialResult()
            if self._peers.rank == 0:
                states = self._self_play.added_to(self.learning.states())
                notes, self._notes = [*self._notes, *self.runners.take_notes()], []
                result = self._ledger.report(states, self.learning.descriptions, notes)
            if self._has_unreported:
                in_play = {
                    "runners": self.runners.save(),
                    "waiting": self._accumulator.save(),
                    **self.learning.save(),
                }
                experience = Experience(in_play, self.learning.take_replay())
                result = replace(result, experience=experience)
            self._has_unreported = False
        return result

    def failure(self, error: Exception) -> TrialResult:
        """Leave the other workers, and return what the driver must know of an error."""
        self._peers.close()
        self.is_waiting = True
        notes = [*self._notes, *self.runners.take_notes()]
        return self._ledger.failure(outcome_of(error), self.runners.take_faults(), notes)

    def close(self) -> None:
        """End the games, and leave the other workers."""
        self._peers.close()
        self.runners.close()

    def _handout(self) -> Handout:
        """Return what the runners need to play the next round."""
        with self.lock:
            spec, counters = self._spec, self._run_state.counters
            runners = spec.resources.runner_count
            quotas = self._accumulator.quotas()
            orders = Orders(
                version=counters.iterations,
                env_settings=env_settings_at(spec, self._lessons, counters),
                agent_quotas={name: math.ceil(quota / runners) for name, quota in quotas.items()},
                exploration={name: self._exploration(name) for name in self._run_state.policies},
                opponent_pool=self._self_play.pool(),
                env_steps=counters.env_steps,
            )
            descriptions = dict(self.learning.descriptions)
            copied = () if self._job.plan.shares_networks else descriptions
            return Handout(orders, descriptions, {n: self.learning.weights(n) for n in copied})

    def _exploration(self, policy: str) -> float:
        """Return the policy's present chance of taking a random action."""
        if self._job.plan.is_frozen(policy):
            return 0.0
        position = self._run_state.counters.position_of(policy)
        return self._spec.algorithm_for(policy).schedules_at(*position).get("exploration", 0.0)

    def _share_late_policies(self) -> None:
        """Give every worker the behaviours that any worker's games have reported."""
        if self._job.plan.has_late_spaces:
            reported, self._late = self._peers.gather(self._late), {}
            late = {name: each for own in reported for name, each in own.items()}
            self._add_policies(self._peers.broadcast(late))

    def _tally(self, stopwatch: Stopwatch) -> Tally:
        runners = self.runners
        notes, faults = runners.take_notes() + self.learning.take_notes(), runners.take_faults()
        return Tally(stopwatch.take(), runners.pipeline, notes, faults, {*runners.nodes.values()})

    def _follow(self, update: Update) -> Update:
        """Take over what the first worker has concluded from an update."""
        state = self._run_state
        verdict = update.is_reported, update.is_awaited
        shared = verdict, state.counters, state.league, state.lesson_indices
        verdict, counters, league, self._lessons = self._peers.broadcast(shared)
        if self._peers.rank > 0:
            state.counters, state.league, update = counters, league, Update(*verdict)
        self._self_play.take_snapshots()
        self._has_unreported, self.is_waiting = True, update.is_awaited
        return update

    def _add_late(self, descriptions: Mapping[str, PolicyDescription]) -> Handout:
        """Create the policies that one of this worker's games needs, and hand them out."""
        with self.lock:
            self._late |= descriptions
            self._add_policies(descriptions)
            return self._handout()

    def _add_policies(self, descriptions: Mapping[str, PolicyDescription]) -> None:
        for name, description in descriptions.items():
            with self.lock, _BUILDING:
                if name not in self._run_state.policies:
                    players = self._run_state.players
                    self._notes += late_policies.add(
                        name, description, self._job, self.learning, players
                    )
                    self._run_state.policies.append(name)
                    self._self_play.take_snapshots()

    def _must_stop(self) -> bool:
        """Return whether to give up the update under way. Asking shows that nothing hangs."""
        if not self._link.stop_requested():
            return False
        self._stop_seen_at = min(self._stop_seen_at, time.monotonic())
        is_overdue = time.monotonic() - self._stop_seen_at > _FINISHING_SECONDS
        return is_overdue or not self._has_unreported

    def _check_for_stop(self) -> None:
        if self._must_stop():
            raise StopRequestedError
