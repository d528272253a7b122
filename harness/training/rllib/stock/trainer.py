"""Runs a stock `Algorithm` one iteration at a time, and reports as our workers do."""

import contextlib
import functools
import sys
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.utils import force_list
from ray.rllib.utils import metrics as names
from ray.tune.result import AUTO_RESULT_KEYS

from envs.errors import EnvSetupError
from envs.references import added_folders, extend_search_path
from envs.seeding import derive_seed
from harness.cluster import ray_private
from harness.cluster.driver_link import step_timeout
from harness.data.context import Contexts
from harness.data.job import DriverLink, Job, LearnerLostError, Update
from harness.data.messages import Rollout
from harness.data.trial_result import TrialResult
from harness.errors import RunError
from harness.metrics.env_settings import env_settings_at
from harness.metrics.records import MetricsLine
from harness.metrics.run_state import RunState
from harness.planning.stock import settings_of, sized
from harness.policy.description import PolicyDescription
from harness.rllib import stock
from harness.store.checkpoints import PolicyState, TrainingState
from harness.store.formats import Arrays
from harness.store.tensorboard import scalars
from harness.training.ledger import Ledger
from harness.training.rllib.callbacks import finite_numbers
from harness.training.rllib.stock import state
from harness.training.rllib.stock.games import GameOrder, LoggedGame
from harness.training.rllib.stock.records import GameLog
from harness.training.rllib.stock.unity import LoggedUnityEnv
from harness.training.rounds import Round, Tally
from harness.training.self_play import SelfPlay

# The keys of a result that are not a user's.
_RLLIBS_KEYS = {
    *(value for value in vars(names).values() if isinstance(value, str)),
    *AUTO_RESULT_KEYS,
    *("config", "perf", "done", "env_runner_group", "weights_seq_no", "timers"),
    f"{names.NUM_ENV_STEPS_SAMPLED_LIFETIME}_throughput",
}


class StockTraining:
    """Stands where `ArrayAlgorithm` does. One update is one of RLlib's iterations."""

    def __init__(self, job: Job, link: DriverLink) -> None:
        self._job, self._plan, self._link = job, job.plan, link
        self._algorithm: Algorithm | None = None
        self._descriptions = dict(job.plan.policies)
        self._notes: list[str] = []
        self._closing = contextlib.ExitStack()

    def start(self) -> TrialResult:
        """Build the algorithm with the job's state, and return the first report."""
        job, spec = self._job, self._plan.spec
        if not ray.is_initialized():  # RLlib would start one that asks the network who hosts it.
            raise RunError("RLlib's own algorithms need Ray, and this process has not joined one.")
        extend_search_path(self._plan.search_path)
        counters = job.counters()
        seed = derive_seed(spec.seed, self._plan.attempt, counters.iterations, counters.restarts)
        with self._running():
            policies = dict(job.policies)
            if self._plan.has_late_spaces:
                self._meet_behaviours(seed, policies)
            self._run_state = RunState(spec, list(self._descriptions), job.progress)
            self._build(seed)
            if policies and state.restore(self.algorithm, policies):
                self.fire("on_checkpoint_loaded")
            # It has no league, since self-play is refused.
            self_play = SelfPlay(self._plan, self._run_state, lambda name: {})
            self._ledger = Ledger(job, self._run_state, self_play, self._link.stop_requested)
            return self._report()

    @property
    def algorithm(self) -> Algorithm:
        """RLlib's, once it is built."""
        assert self._algorithm is not None
        return self._algorithm

    def connect(self) -> TrialResult:
        """Report again, as `start` has connected to the game."""
        with self._running():
            return self._report()

    def train_to_report(self, judged_at: float) -> TrialResult:
        """Run iterations until a report is due, and return that."""
        with self._running():
            while not self._update(judged_at).is_reported:
                pass
            return self._report()

    def add_logged(self, line: MetricsLine, snapshot: TrainingState) -> None:
        """Add what the hooks of an evaluation have logged to its line."""
        if logged := _users_metrics(self.algorithm.metrics.peek()):
            line["custom"] = line.get("custom", {}) | logged

    def fire(self, hook: str, **arguments: Any) -> None:
        """Call one of the hooks that take the algorithm."""
        algorithm = self.algorithm
        if hook != "on_checkpoint_loaded":
            arguments["metrics_logger"] = algorithm.metrics
        functions = getattr(algorithm.config, f"callbacks_{hook}")
        arguments["algorithm"] = algorithm
        make_callback(hook, algorithm.callbacks, functions, kwargs=arguments)

    def stop(self) -> None:
        """Stop the algorithm's actors and games."""
        self._closing.close()

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Let RLlib take any time. If one of its actors dies, the trial starts again."""
        try:
            with self._link.excused():
                yield
        except EnvSetupError as error:
            raise RunError(str(error)) from None
        except ray.exceptions.RayActorError as error:
            if getattr(error, "actor_init_failed", False):
                raise
            print(error)
            raise LearnerLostError(
                "One of RLlib's actors died (a crash in native code, a signal, too little memory, "
                "or a lost node)."
            ) from None

    def _meet_behaviours(self, seed: int, states: dict[str, PolicyState]) -> None:
        """Describe the policies of a Unity game, which RLlib must know before it starts one."""
        network = settings_of(self._plan.spec).network
        with contextlib.closing(LoggedUnityEnv(self._plan, 0, seed, GameLog())) as game:
            found: dict[str, PolicyDescription] = {}
            for agent, name in game.policies.items():
                if agent.endswith("/0"):
                    spaces = game.observation_spaces[agent], game.action_spaces[agent]
                    description = PolicyDescription.for_spaces(network, *spaces, is_for_unity=True)
                    known = found.setdefault(name, self._descriptions.get(name, description))
                    if not description.has_spaces_of(known):
                        raise RunError(
                            f"The behaviour {agent[:-2]} does not have the sensors and actions of "
                            f"its policy, {name}. Use by_role or by_team, or start a new run."
                        )
        self._descriptions = stock.described(found, network, game.policies, game)
        for name in [name for name in found if name not in states and self._job.inherit]:
            assert self._job.inherit is not None
            inherited, origin = self._job.inherit(name, self._descriptions[name])
            states |= {name: inherited} if inherited else {}
            self._notes += filter(None, [origin])

    def _build(self, seed: int) -> None:
        plan, spec = self._plan, self._plan.spec
        config = stock.users_config(settings_of(spec).network)
        stock.with_policies(config, stock.agents_of(next(iter(self._descriptions.values()))))
        sized(config, spec.resources, self._job.local)
        # The planner has checked the game, and RLlib's check would play steps that count.
        config.environment(LoggedGame, disable_env_checking=True)
        config.env_config = {"order": GameOrder(plan, seed, uuid.uuid4().hex)}
        config.debugging(seed=seed // 2, log_sys_usage=False)  # RLlib adds to it.
        # RLlib would hide a runner's errors, and start it again a thousand times.
        config.fault_tolerance(restart_failed_env_runners=False, ignore_env_runner_failures=False)
        ours = [Contexts().bind(each.name, each.args) for each in spec.callbacks]
        config.callbacks([*force_list(config.callbacks_class), *ours])
        self._closing.enter_context(_sending_users_modules())
        kind = type(
            config.algo_class.__name__, (ray_private.WithoutLogFolder, config.algo_class), {}
        )
        meeting = (
            contextlib.nullcontext if plan.on_cluster else ray_private.learners_meeting_in_a_file
        )
        with meeting():
            self._algorithm = kind(config=config)
        self._closing.callback(self.algorithm.stop)
        modules = self.algorithm.learner_group.get_state("learner/rl_module")["learner"][
            "rl_module"
        ]
        asked = config.policies_to_train
        self._trainable = self._learning = list(modules if asked is None else asked)

    def _update(self, judged_at: float) -> Update:
        run_state = self._run_state
        self._ledger.begin_update()
        is_idle = {
            n
            for n in run_state.policies
            if self._plan.is_frozen(n) or run_state.budget_exhausted(n)
        }
        if (
            learning := [name for name in self._trainable if name not in is_idle]
        ) != self._learning:
            self._learning = learning
            state.train_only(self.algorithm, learning)
        result = self.algorithm.train()
        settings = env_settings_at(self._plan.spec, {}, run_state.counters)
        played = Round(self._take_logs(result), settings, run_state.counters.env_steps)
        learned = result.get(names.LEARNER_RESULTS, {})
        played.learned = {
            name: dict(scalars(finite_numbers(learned.get(name, {}))))
            for name in run_state.policies
        }
        update = self._ledger.count(played, [Tally({}, {}, [], [], set())], judged_at)
        if update.metrics and (logged := _users_metrics(result)):
            update.metrics["custom"] = logged
        weights = functools.cache(self._weights)
        self._ledger.keep_peaks(lambda name: weights()[name])
        return update

    def _take_logs(self, result: Mapping[str, Any]) -> list[Rollout]:
        """Return what each game has played since the last call."""
        algorithm, group = self.algorithm, self.algorithm.env_runner_group
        timeout = step_timeout(self._plan)
        if algorithm.eval_env_runner_group:  # Those episodes are no part of training.
            algorithm.eval_env_runner_group.foreach_env_runner(_take, timeout_seconds=timeout)
        logs = group.foreach_env_runner(_take, timeout_seconds=timeout)
        if len(logs) <= algorithm.config.num_env_runners:
            raise LearnerLostError("A runner hung for longer than faults.hang_timeout.")
        if result[names.FAULT_TOLERANCE_STATS]["num_env_runners_dropped_lifetime"]:
            raise RunError(
                "A runner took longer than the config's sample_timeout_s, so RLlib dropped its "
                "samples. Raise that, or lower rollout_fragment_length."
            )
        return [rollout for own in logs for rollout in own]

    def _weights(self) -> dict[str, Arrays]:
        return state.weights(self.algorithm, self._run_state.policies)

    def _report(self) -> TrialResult:
        notes, self._notes = self._notes, []
        policies = state.save(self.algorithm, self._weights())
        return self._ledger.report(policies, self._descriptions, notes)


def _take(runner: Any) -> list[Rollout]:
    return [game.unwrapped.log.take() for game in runner.env.envs] if runner.env else []


def _users_metrics(result: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the user's code has logged, and the results of the config's own evaluation."""
    logged = {**result.get(names.ENV_RUNNER_RESULTS, {}), **result}
    own = {key: value for key, value in logged.items() if key not in _RLLIBS_KEYS}
    evaluated = result.get(names.EVALUATION_RESULTS, {}).get(names.ENV_RUNNER_RESULTS, {})
    own[names.EVALUATION_RESULTS] = {k: v for k, v in evaluated.items() if "episode_" in k}
    return finite_numbers(own)


@contextlib.contextmanager
def _sending_users_modules() -> Iterator[None]:
    """Pickle the user's classes whole, as a script's are.

    RLlib's actors unpickle the config before any code of ours can tell them where modules lie.
    """
    folders = set(map(Path, added_folders()))
    modules = []
    for name, module in sys.modules.copy().items():
        place = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        root = place.parent.parent if place.stem == "__init__" else place.parent
        if "." not in name and name not in ("envs", "harness", "__main__") and root in folders:
            modules.append(module)
    for module in modules:
        ray.cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            ray.cloudpickle.unregister_pickle_by_value(module)
