"""The training loop of every algorithm: sample, learn, count."""

import dataclasses
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from envs.unity.statistics import GameStatistics
from harness.data import demonstrations
from harness.data.context import TRAINER
from harness.data.experience import Experience
from harness.data.job import Job, Update
from harness.data.messages import Rollout, SampleRequest
from harness.errors import InputError, RunError
from harness.metrics.env_settings import EnvSettings, env_settings_at
from harness.metrics.run_state import RunState
from harness.metrics.timers import Stopwatch
from harness.policy.description import PolicyDescription
from harness.spec.patterns import matching
from harness.store.checkpoints import TrainingState
from harness.store.formats import Arrays
from harness.training.accumulator import BatchAccumulator
from harness.training.async_sampler import AsyncSampler
from harness.training.learners import LearnerPool, Learners
from harness.training.sampler import RunnerPool, Sampler, episodes_in_order
from harness.training.self_play import SelfPlay


class Trainer:
    """Trains a job's policies, one update for each `step`. It writes no file.

    `run_state` has the counters and recent statistics. `saved_state` is all that a checkpoint of
    the last update holds, or None until a game has reported a behaviour to train.
    """

    def __init__(
        self,
        job: Job,
        runners: RunnerPool,
        start_learners: Callable[[], LearnerPool],
        stop_requested: Callable[[], bool],
    ) -> None:
        """Start the runners, create the policies meanwhile, and wait until both are ready."""
        self._job = job
        self._spec = job.plan.spec
        self._runners_take_turns = runners.takes_turns
        self.run_state = RunState(self._spec, list(job.plan.policies), job.progress)
        self.saved_state: TrainingState | None = None
        counters = self.run_state.counters
        self._accumulator = BatchAccumulator(job.plan, self.run_state)
        in_play = job.experience.in_play
        if "waiting" in in_play:
            self._accumulator.restore(in_play["waiting"])
        self._sampler = Sampler(
            runners,
            self._spec,
            counters,
            stop_requested,
            user_state=self.run_state.user_state,
            saved=in_play.get("runners", ()),
        )
        self._learners = Learners(start_learners(), job.plan, job.policies)
        if not self._learners.restore(job.experience):
            self._note("The replay buffers start empty, and warm up again.")
        job.experience.replay.clear()  # The learners have their own copies now.
        self._self_play = None
        if self._spec.self_play is not None:
            self._self_play = SelfPlay(self._spec, self.run_state, job.policies)
            self._self_play.take_snapshots(self._learners.states)
        self._async_sampler = None
        if self._spec.algorithm.max_lag:
            self._async_sampler = AsyncSampler(self._sampler, self._spec, counters)
        self._sampler.wait_until_started()
        self._save_state()
        self.start_clock()

    def connect(self) -> None:
        """Wait until every game has asked for its first actions, and create their policies.

        The wait does not count as training, since someone may have to press Play in Unity.
        """
        self._sampler.connect(self._make_request)
        patterns = dict.fromkeys(pattern for _, pattern in self._spec.policy_patterns())
        players = self.run_state.players
        if absent := [each for each in patterns if each != "*" and not matching(each, players)]:
            self._note(f"The spec names {', '.join(absent)}, which the game has not shown so far.")
        self._save_state()
        self.start_clock()

    def step(self) -> Update:
        """Sample one round, update each policy that has a full batch, and return what happened."""
        counters = self.run_state.counters
        env_settings = self.env_settings()
        stopwatch = Stopwatch()
        env_steps_left = (self._spec.stop.env_steps or math.inf) - counters.env_steps

        rollouts = self._sample(env_steps_left, stopwatch)
        env_steps = sum(rollout.env_steps for rollout in rollouts)
        with stopwatch.timing("learning"):
            batch = self._accumulator.take_ready(rollouts, is_last=env_steps >= env_steps_left)
            learning = self._learners.learn(batch, counters, stopwatch)

        self._add_runner_times(rollouts, stopwatch)
        agent_steps = Counter[str]()
        game = GameStatistics()
        for rollout in rollouts:
            agent_steps.update(rollout.agent_steps)
            game.take_from(rollout.game)
        update = Update(
            env_steps=env_steps,
            player_steps=dict(agent_steps),
            seconds=time.monotonic() - self._clock_origin - counters.seconds,
            has_samples=any(rollout.has_samples for rollout in rollouts),
            episodes=episodes_in_order(rollouts, counters.env_steps),
            learning=learning,
            game=game.values(),
            pipeline=self._async_sampler.statistics if self._async_sampler else {},
            env_settings=env_settings,
            times=stopwatch.take(),
            runner_metrics=[rollout.metrics for rollout in rollouts],
        )
        self._count(update, rollouts)
        self._save_state()
        in_play = {
            "runners": [rollout.runner_state for rollout in rollouts],
            "waiting": self._accumulator.save(),
            **self._learners.save(),
        }
        experience = Experience(in_play, self._learners.take_replay())
        return dataclasses.replace(update, experience=experience)

    def keep_user_state(self, states: dict[str, str]) -> None:
        """Add the states of the callbacks in this process to `saved_state`."""
        if states:
            self.run_state.user_state[TRAINER] = states
            self._save_state()

    def start_clock(self) -> None:
        """Count training time from now, leaving out the time since the last update."""
        self._clock_origin = time.monotonic() - self.run_state.counters.seconds

    def take_notes(self) -> list[str]:
        """Remove and return the lines that the user has not been shown yet."""
        return self._sampler.take_notes()

    def close(self) -> None:
        """Stop sampling ahead. The caller stops the pools of runners and learners."""
        if self._async_sampler:
            self._async_sampler.close()

    def _sample(self, env_steps_left: float, stopwatch: Stopwatch) -> list[Rollout]:
        env_steps = self._accumulator.env_steps_per_round()
        deadline = self._clock_origin + (self._spec.stop.time or math.inf)
        if self._async_sampler:
            with stopwatch.timing("waiting"):
                return self._async_sampler.collect(self._make_request, env_steps, deadline)
        with stopwatch.timing("sampling"):
            env_steps = int(min(env_steps, env_steps_left))
            build_ahead = self._learners.thread_plan.build_ahead
            return self._sampler.collect(self._make_request, env_steps, deadline, build_ahead)

    def _add_runner_times(self, rollouts: Sequence[Rollout], stopwatch: Stopwatch) -> None:
        times = [rollout.seconds for rollout in rollouts]
        stopwatch.add_workers("sampling", times, self._runners_take_turns)
        if self._async_sampler:  # Then the trainer has timed only its wait.
            parts = [s for name, s in stopwatch.seconds.items() if name.startswith("sampling/")]
            stopwatch.seconds["sampling"] = sum(parts)

    def env_settings(self) -> EnvSettings:
        """Return the shaping, parameters and lessons of the next update."""
        return env_settings_at(self._spec, self.run_state.lesson_indices, self.run_state.counters)

    def _make_request(self, missing_policies: Mapping[str, PolicyDescription]) -> SampleRequest:
        """Create the `missing_policies`, and return the runners' request for the next update."""
        learners = self._learners
        for name, description in missing_policies.items():
            if name not in learners.states:
                self._add_policy(name, description)
        planned = self._job.plan.policies
        runners = self._spec.resources.runner_count
        quotas = self._accumulator.quotas()
        return SampleRequest(
            version=self.run_state.counters.iterations,
            weights={name: state.weights for name, state in learners.states.items()},
            env_settings=self.env_settings(),
            descriptions={n: each for n, each in learners.descriptions.items() if n not in planned},
            agent_quotas={name: math.ceil(quota / runners) for name, quota in quotas.items()},
            exploration={name: self._exploration(name) for name in learners.states},
            opponent_pool=self._self_play.opponent_pool() if self._self_play else None,
            env_steps=self.run_state.counters.env_steps,
        )

    def _exploration(self, policy: str) -> float:
        """Return the policy's present chance of taking a random action."""
        if self._job.plan.is_frozen(policy):
            return 0.0
        position = self.run_state.counters.position_of(policy)
        return self._spec.algorithm_for(policy).schedules_at(*position).get("exploration", 0.0)

    def _add_policy(self, name: str, description: PolicyDescription) -> None:
        """Create a policy for a behaviour that a game has just reported."""
        if clash := [other for other in self.run_state.players if other.lower() == name.lower()]:
            raise RunError(
                f"The names {clash[0]} and {name} are too alike for two players. Rename one, or "
                "map the behaviour to another name in policies.sharing."
            )
        for path in self._spec.algorithm_for(name).demonstrations.values():
            try:
                demonstrations.load(path, description)
            except InputError as error:
                raise RunError(f"{name} cannot learn from its demonstrations. {error}") from None
        state = None
        if self._job.inherit is not None:
            state, origin = self._job.inherit(name, description)
            self._note(origin)
        self._learners.add({name: description}, {name: state} if state else {})
        if description.network.users_class:
            _check_export(description, self._learners.states[name].weights)
        self.run_state.policies.append(name)
        if self._self_play:
            self._self_play.take_snapshots(self._learners.states)

    def _count(self, update: Update, rollouts: Sequence[Rollout]) -> None:
        """Add an update to `run_state`, and move lessons and self-play on."""
        run_state = self.run_state
        counters = run_state.counters
        were_learning = [n for n in run_state.policies if not run_state.budget_exhausted(n)]
        counters.env_steps += update.env_steps
        counters.agent_steps += update.agent_steps
        for name in run_state.policies:
            if name in update.player_steps:
                before = counters.policy_agent_steps.get(name, 0)
                counters.policy_agent_steps[name] = before + update.player_steps[name]
        if update.env_steps:
            counters.iterations += 1
        counters.seconds += update.seconds
        for rollout in rollouts:
            run_state.user_state.update({k: v for k, v in rollout.user_state.items() if v})
        run_state.add_times(update.times)
        run_state.add_episodes(update.episodes)
        self._note(*run_state.advance_lessons())
        if self._self_play:
            self._self_play.take_snapshots(self._learners.states)
            self._note(*self._self_play.count(rollouts, self._job.plan.is_frozen))
        if run_state.stop() is None:
            for name in filter(run_state.budget_exhausted, were_learning):
                self._note(f"{name} has had its budget, and plays on without learning.")

    def _save_state(self) -> None:
        states = self._learners.states
        if not states:
            return
        if self._self_play:
            pools = self._self_play.pools
            states = {n: dataclasses.replace(s, pool=pools.get(n, {})) for n, s in states.items()}
        descriptions = {
            name: description.model_dump(mode="json")
            for name, description in self._learners.descriptions.items()
        }
        self.saved_state = TrainingState(
            states, self.run_state.to_data(), self.run_state.scores(), descriptions
        )

    def _note(self, *lines: str) -> None:
        self._sampler.notes.extend(lines)


def _check_export(description: PolicyDescription, weights: Arrays) -> None:
    """Fail before training, and not at the first checkpoint, if the game's model cannot be made."""
    from harness.exporting import to_onnx

    try:
        to_onnx(description, weights)
    except InputError as error:
        raise RunError(str(error)) from None
